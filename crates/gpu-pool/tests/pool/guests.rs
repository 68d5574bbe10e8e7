//! A buffer that very many streams use forgets some of them, but only where that is safe.

use gpu_core::{Buffer, Stream};
use gpu_headroom_sim::{Access, Progress, SimDevice};

use crate::Rig;

const BYTES: u64 = 4096;

fn rig() -> Rig {
    Rig::new(SimDevice::builder().progress(Progress::Manual), 2)
}

fn read_on_many_streams(rig: &Rig, buffer: &Buffer) {
    for _ in 0..100 {
        buffer.address(&rig.context.stream().unwrap()).unwrap();
    }
}

fn expect_free_to_wait_for(rig: &Rig, buffer: Buffer, late: &Stream) {
    drop(buffer);
    rig.context.trim(0).unwrap();
    assert!(rig.sim.is_idle(late.raw()), "the memory went back under unfinished work");
}

#[test]
fn short_lived_streams_are_let_go() {
    let rig = rig();
    let weights = rig.streams[0].zeros(BYTES as usize).unwrap();
    read_on_many_streams(&rig, &weights);
    assert!(rig.sim.live().streams < 50, "{:?}", rig.sim.live());
    drop(weights);
    rig.finish();
}

#[test]
fn a_stream_that_has_yet_to_queue_its_work_is_kept() {
    let rig = rig();
    let (buffer, late) = (rig.streams[0].zeros(BYTES as usize).unwrap(), &rig.streams[1]);
    let submission = late.submission();
    let address = submission.read(&buffer).unwrap();
    read_on_many_streams(&rig, &buffer);
    rig.sim.touch(address, BYTES, Access::Read, late.raw()).unwrap();
    drop(submission);
    expect_free_to_wait_for(&rig, buffer, late);
    rig.finish();
}

#[test]
fn a_recorded_use_lasts_until_the_buffer_drops() {
    let rig = rig();
    let (buffer, late) = (rig.streams[0].zeros(BYTES as usize).unwrap(), &rig.streams[1]);
    let address = buffer.address(late).unwrap();
    buffer.record_use(late).unwrap();
    read_on_many_streams(&rig, &buffer);
    rig.sim.touch(address, BYTES, Access::Read, late.raw()).unwrap();
    expect_free_to_wait_for(&rig, buffer, late);
    rig.finish();
}

#[test]
fn a_first_recorded_use_outlasts_later_uses_of_any_kind() {
    let later_uses: [fn(&Rig, &mut Buffer); 4] = [
        |_, _| {},
        |rig, buffer| rig.streams[0].fill(buffer, 1).unwrap(),
        |rig, buffer| read_on_many_streams(rig, buffer),
        |rig, buffer| drop(rig.context.capture(|on| on.fill(buffer, 1)).unwrap()),
    ];
    for later_use in later_uses {
        let rig = rig();
        let (mut buffer, late) = (rig.streams[0].alloc(BYTES as usize).unwrap(), &rig.streams[1]);
        buffer.record_use(late).unwrap();
        later_use(&rig, &mut buffer);
        rig.streams[0].synchronize().unwrap();
        rig.sim.touch(buffer.raw_address(), BYTES, Access::Read, late.raw()).unwrap();
        expect_free_to_wait_for(&rig, buffer, late);
        rig.finish();
    }
}
