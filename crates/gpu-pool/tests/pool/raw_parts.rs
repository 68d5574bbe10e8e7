//! Buffers that are handed to another library as plain data, and taken back.

use gpu_core::Buffer;
use gpu_headroom_sim::{Access, Progress, SimDevice};

use crate::Rig;

#[test]
fn raw_memory_stays_allocated_and_is_ordered_both_ways() {
    for is_used_elsewhere in [false, true] {
        let rig = Rig::new(SimDevice::builder().progress(Progress::Manual), 2);
        let (home, other) = (&rig.streams[0], &rig.streams[1]);
        let mut buffer = home.alloc::<u32>(64).unwrap();
        if is_used_elsewhere { other } else { home }.fill(&mut buffer, 1).unwrap();
        let (address, raw) = (buffer.raw_address(), buffer.into_raw().unwrap());
        assert_eq!((raw.address, raw.len, rig.context.stats().live), (address, 64, 256));

        // The simulator reports a race if this is not ordered against the fill and the read.
        rig.sim.touch(raw.address, 256, Access::Write, home.raw()).unwrap();
        // SAFETY: it is taken back once, and was used on its own stream only.
        let buffer = unsafe { Buffer::<u32>::from_raw(raw) };
        assert_eq!(other.read(&buffer).unwrap(), [0x0101_0101; 64]);
        drop(buffer);
        assert_eq!(rig.context.stats().live, 0);
        rig.finish();
    }
}
