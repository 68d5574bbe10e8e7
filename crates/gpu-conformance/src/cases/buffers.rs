//! Safe buffers and slices.

use std::ops::Bound;

use gpu_core::ErrorKind::InvalidInput;

use crate::check::{Check, KIB, MIB, all_bytes, ensure, pattern, refused, same_bytes};
use crate::rig::{Rig, filled};

cases![
    typed_values_survive_a_round_trip,
    data_larger_than_the_staging_area_survives,
    zeros_are_zero_in_reused_memory,
    slices_reach_only_their_elements,
    a_slice_of_a_slice_counts_from_its_start,
    a_range_outside_the_buffer_is_refused,
    unequal_lengths_are_refused,
    empty_work_never_reaches_the_driver,
    things_of_another_context_are_refused,
    a_buffer_keeps_its_stream_and_context_alive,
];

fn typed_values_survive_a_round_trip(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let (floats, triples) = ([1.5_f64, -0.25, f64::MAX], [[1_u16, 2, 3], [4, 5, 6]]);
    ensure!(stream.read(&stream.alloc_from(&floats)?)? == floats, "the floats changed");
    ensure!(stream.read(&stream.alloc_from(&triples)?)? == triples, "the triples changed");
    Ok(())
}

/// With elements of three bytes, whose size does not divide the staging area's.
fn data_larger_than_the_staging_area_survives(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (stream, data) = (gpu.held_stream()?, pattern(1, 9 * MIB + 3));
    let buffer = stream.alloc_from(data.as_chunks::<3>().0)?;
    same_bytes(stream.read(&buffer)?.as_flattened(), &data)
}

fn zeros_are_zero_in_reused_memory(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    drop(filled(&stream, 4 * KIB, 0xFF)?);
    ensure!(stream.read(&stream.zeros::<u32>(KIB)?)? == [0; KIB], "they are not zero");
    Ok(())
}

fn slices_reach_only_their_elements(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let (source, mut target) = (stream.alloc_from(&[1_u16, 2, 3, 4])?, stream.zeros::<u16>(8)?);
    stream.copy(source.slice(1..3)?, target.slice_mut(1..=2)?)?;
    stream.write(&[9], target.slice_mut(4..5)?)?;
    stream.fill(target.slice_mut(6..)?, 1)?;
    let found = stream.read(&target)?;
    ensure!(found == [0, 2, 3, 0, 9, 0, 0x0101, 0x0101], "the buffer holds {found:?}");
    Ok(())
}

fn a_slice_of_a_slice_counts_from_its_start(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let buffer = stream.alloc_from(&[0_u64, 1, 2, 3, 4, 5])?;
    let inner = buffer.slice(2..)?.slice((Bound::Excluded(0), Bound::Included(2)))?;
    let offset = inner.address(&stream)? - buffer.address(&stream)?;
    ensure!(offset == 24, "element 3 is {offset} bytes in");
    ensure!(stream.read(inner)? == [3, 4], "it holds other elements");
    Ok(())
}

fn a_range_outside_the_buffer_is_refused(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let mut buffer = gpu.stream()?.alloc::<u32>(8)?;
    for (start, end) in [(0, 9), (9, 9), (5, 4), (usize::MAX, usize::MAX)] {
        refused(buffer.slice(start..end), &[InvalidInput])?;
        refused(buffer.slice_mut(start..end), &[InvalidInput])?;
    }
    refused(buffer.slice(..=usize::MAX), &[InvalidInput])?;
    refused(buffer.slice(..4)?.slice(..5), &[InvalidInput])?;
    ensure!(buffer.slice(8..)?.is_empty(), "the range at the very end is not empty");
    Ok(())
}

fn unequal_lengths_are_refused(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let (mut short, mut long) = (filled(&stream, 8, 1)?, filled(&stream, 9, 2)?);
    refused(stream.copy(&long, &mut short), &[InvalidInput])?;
    refused(stream.copy(&short, &mut long), &[InvalidInput])?;
    refused(stream.write(&[0; 9], &mut short), &[InvalidInput])?;
    refused(stream.upload(gpu.pinned(9)?, &mut short), &[InvalidInput])?;
    refused(stream.download(&long, gpu.pinned(8)?), &[InvalidInput])?;
    all_bytes(&stream.read(&short)?, 1)
}

/// Some drivers take a size of zero for an error.
fn empty_work_never_reaches_the_driver(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let (source, mut target) = (stream.alloc::<u32>(0)?, stream.alloc::<u32>(0)?);
    let (mut weightless, host) = (stream.alloc::<()>(5)?, gpu.pinned(0)?);
    let (values, calls) = gpu.watch(|| {
        stream.fill(&mut target, 1)?;
        stream.fill(&mut weightless, 1)?;
        stream.copy(&source, &mut target)?;
        stream.write(&[], &mut target)?;
        stream.download(&source, stream.upload(host, &mut target)?.wait()?)?.wait()?;
        stream.read(&source)
    })?;
    ensure!(values.is_empty() && calls.is_empty(), "it gave {values:?} and called {calls:?}");
    Ok(())
}

fn things_of_another_context_are_refused(rig: &Rig) -> Check {
    let (gpu, foreign) = (rig.gpu()?, rig.gpu()?);
    let (stream, theirs) = (gpu.stream()?, foreign.stream()?);
    let (mut ours, mut buffer) = (stream.alloc::<u8>(KIB)?, filled(&theirs, KIB, 1)?);
    refused(stream.fill(&mut buffer, 2), &[InvalidInput])?;
    refused(stream.copy(&buffer, &mut ours), &[InvalidInput])?;
    refused(stream.read(&buffer), &[InvalidInput])?;
    refused(buffer.address(&stream), &[InvalidInput])?;
    refused(buffer.record_use(&stream), &[InvalidInput])?;
    refused(stream.wait_for(&theirs.record()?), &[InvalidInput])?;
    refused(stream.upload(foreign.pinned(KIB)?, &mut ours), &[InvalidInput])?;
    all_bytes(&theirs.read(&buffer)?, 1)
}

fn a_buffer_keeps_its_stream_and_context_alive(rig: &Rig) -> Check {
    let buffer = rig.gpu()?.stream()?.alloc_from(&[3_u8; KIB])?;
    all_bytes(&buffer.stream().context().stream()?.read(&buffer)?, 3)
}
