//! Pages, segments and graphs under the pool.

use gpu_core::ErrorKind::OutOfMemory;
use gpu_core::{Buffer, Result, Stream};

use crate::{MANUAL, MIB, SMALL, assert_error, kernel, launch, on_device};

/// Fills the device with blocks of 4 MiB, and frees every other one.
fn fragment(stream: &Stream) -> Result<Vec<Buffer>> {
    let blocks: Result<Vec<Buffer>> = (0..16).map(|_| stream.alloc(4 * MIB)).collect();
    Ok(blocks?.into_iter().step_by(2).collect())
}

#[test]
fn pages_move_to_serve_a_block_that_fits_in_no_hole() {
    on_device(&[SMALL, MANUAL], |gpu, driver| {
        let stream = gpu.stream()?;
        let mut kept = fragment(&stream)?;
        kept.iter_mut().try_for_each(|block| stream.fill(block, 1))?;
        let pages = driver.calls(0, "CreatePage");

        let mut large = stream.alloc::<u8>(32 * MIB)?;
        stream.fill(&mut large, 2)?;
        assert_eq!(stream.read(large.slice(2 * MIB - 1..2 * MIB + 1)?)?, [2, 2]);
        assert_eq!(stream.read(kept[7].slice(..2)?)?, [1, 1]);
        assert_eq!((driver.calls(0, "CreatePage"), driver.calls(0, "Allocate")), (pages, 0));

        drop((kept, large));
        gpu.trim(0)?;
        assert_eq!(driver.live_bytes(0), 0);
        Ok(())
    });
}

#[test]
fn a_device_with_no_virtual_memory_gets_segments() {
    on_device(&[SMALL, ("HEADROOM_STAND_IN_PAGING", "0")], |gpu, driver| {
        let stream = gpu.stream()?;
        assert_eq!(stream.read(&stream.alloc_from(&[1, 2, 3])?)?, [1, 2, 3]);
        assert_eq!((gpu.stats().page_size, driver.calls(0, "Allocate")), (None, 1));
        Ok(())
    });
}

#[test]
fn a_shortfall_names_what_others_hold() {
    on_device(&[SMALL], |gpu, driver| {
        let stream = gpu.stream()?;
        driver.co_tenant_take(0, 40 << 20);
        let error = assert_error(stream.alloc::<u8>(32 * MIB), OutOfMemory, "held by others");
        assert_eq!(error.shortfall().unwrap().held_by_others, 40 << 20);
        driver.co_tenant_return(0, 40 << 20);
        stream.alloc::<u8>(32 * MIB).map(drop)
    });
}

#[test]
fn a_graph_replays_kernels_on_memory_that_was_mapped_during_the_capture() {
    on_device(&[MANUAL], |gpu, driver| {
        let (stream, copy) = (gpu.stream()?, kernel(gpu, "stand_in_copy")?);
        let mut input = stream.alloc_from(&[0_u32; 3])?;
        let maps = driver.calls(0, "Map");
        let (mut graph, output) = gpu.capture(|on| -> Result<_> {
            let (mut scratch, mut output) = (on.alloc(4 * MIB)?, on.alloc(3)?);
            launch(&copy, on, (&input).into(), scratch.slice_mut(..3)?)?;
            launch(&copy, on, scratch.slice(..3)?, (&mut output).into())?;
            Ok(output)
        })?;
        assert!(driver.calls(0, "Map") > maps);

        for values in [[1, 2, 3], [4, 5, 6]] {
            stream.write(&values, &mut input)?;
            gpu.trim(0)?;
            graph.launch(&stream)?;
            assert_eq!(stream.read(&output)?, values);
        }
        Ok(())
    });
}
