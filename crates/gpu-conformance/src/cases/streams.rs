//! Safe operations order themselves across streams. The earlier stream is held, so that without a
//! wait the later one would always run first.

use gpu_core::pool::Sharing;
use gpu_core::{Buffer, Stream};

use super::reuse::{MOST, expect_stamp, stamp};
use crate::check::{Check, KIB, all_bytes, ensure};
use crate::rig::{Gpu, Rig, filled};
use crate::spy::Call;

cases![
    a_read_follows_a_write,
    a_write_follows_a_read,
    a_write_follows_a_write,
    a_write_follows_a_hundred_readers,
    a_first_use_follows_the_memorys_last_tenant,
    reads_do_not_wait_for_each_other,
    a_read_waits_for_the_write_alone,
    a_write_waits_for_the_read_alone,
    a_raw_address_covers_later_work,
    events_are_recycled,
    ordering_never_blocks_the_host,
    one_stream_needs_no_events,
    a_raw_address_is_ordered_too,
    a_recorded_use_keeps_the_memory,
    an_event_is_pending_until_the_work_is_done,
    a_dropped_stream_finishes_its_work,
    an_adopted_stream_works_and_is_not_destroyed,
    a_failed_wait_stops_the_operation,
];

/// Queues a copy of `source` on `reader`, into a new buffer.
fn snapshot(reader: &Stream, source: &Buffer) -> Check<Buffer> {
    let mut copy = reader.alloc(source.len())?;
    reader.copy(source, &mut copy)?;
    Ok(copy)
}

/// A buffer of ones with a fill of twos yet to run on it.
fn being_written(gpu: &Gpu) -> Check<(Buffer, Stream)> {
    let (mut buffer, writer) = (filled(&gpu.stream()?, KIB, 1)?, gpu.held_stream()?);
    writer.fill(&mut buffer, 2)?;
    Ok((buffer, writer))
}

fn a_read_follows_a_write(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    for on_home in [true, false] {
        let (buffer, _writer) = being_written(&gpu)?;
        let reader = if on_home { buffer.stream().clone() } else { gpu.stream()? };
        all_bytes(&reader.read(&buffer)?, 2)?;
    }
    Ok(())
}

fn a_write_follows_a_read(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (writer, reader) = (gpu.stream()?, gpu.held_stream()?);
    let mut buffer = filled(&writer, KIB, 1)?;
    let copy = snapshot(&reader, &buffer)?;
    writer.fill(&mut buffer, 2)?;
    writer.synchronize()?;
    all_bytes(&reader.read(&copy)?, 1)
}

fn a_write_follows_a_write(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let ((mut buffer, first), second) = (being_written(&gpu)?, gpu.stream()?);
    second.fill(&mut buffer, 3)?;
    second.synchronize()?;
    first.synchronize()?;
    all_bytes(&second.read(&buffer)?, 3)
}

/// More readers than a buffer remembers. Only the first is slow, and it is forgotten first.
fn a_write_follows_a_hundred_readers(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (mut buffer, slow) = (filled(&gpu.stream()?, KIB, 1)?, gpu.held_stream()?);
    let (copy, writer) = (snapshot(&slow, &buffer)?, gpu.stream()?);
    for _ in 1..100 {
        buffer.address(&gpu.stream()?)?;
    }
    writer.fill(&mut buffer, 2)?;
    writer.synchronize()?;
    all_bytes(&slow.read(&copy)?, 1)
}

fn a_first_use_follows_the_memorys_last_tenant(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (home, guest) = (gpu.held_stream()?, gpu.stream()?);
    stamp(&home, &mut home.alloc(MOST)?, 1)?;
    let mut buffer = home.alloc(MOST)?;
    stamp(&guest, &mut buffer, 2)?;
    guest.synchronize()?;
    home.synchronize()?;
    expect_stamp(&guest, &buffer, 2)
}

fn reads_do_not_wait_for_each_other(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (buffer, slow) = (filled(&gpu.stream()?, KIB, 1)?, gpu.held_stream()?);
    let _copy = snapshot(&slow, &buffer)?;
    all_bytes(&gpu.stream()?.read(&buffer)?, 1)?;
    ensure!(gpu.spy()?.is_holding_work(), "one reader waited for another");
    Ok(())
}

/// Holds `busy` and gives it unrelated work, which `other` must then finish `work` without.
fn overtakes(gpu: &Gpu, busy: &Stream, other: &Stream, work: impl FnOnce() -> Check) -> Check {
    let mut unrelated = busy.alloc::<u8>(KIB)?;
    gpu.hold(busy)?;
    busy.fill(&mut unrelated, 0)?;
    work()?;
    other.synchronize()?;
    ensure!(gpu.spy()?.is_holding_work(), "it waited for work that came after the buffer's use");
    Ok(())
}

fn a_read_waits_for_the_write_alone(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (writer, reader) = (gpu.stream()?, gpu.stream()?);
    let (mut buffer, mut copy) = (writer.alloc::<u8>(KIB)?, reader.alloc(KIB)?);
    writer.fill(&mut buffer, 1)?;
    overtakes(&gpu, &writer, &reader, || Ok(reader.copy(&buffer, &mut copy)?))?;
    all_bytes(&reader.read(&copy)?, 1)
}

fn a_write_waits_for_the_read_alone(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (writer, reader) = (gpu.stream()?, gpu.stream()?);
    let mut buffer = filled(&writer, KIB, 1)?;
    let copy = snapshot(&reader, &buffer)?;
    overtakes(&gpu, &reader, &writer, || Ok(writer.fill(&mut buffer, 2)?))?;
    all_bytes(&reader.read(&copy)?, 1)
}

/// The event after the safe fill must not be taken to cover the raw one.
fn a_raw_address_covers_later_work(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (writer, reader) = (gpu.stream()?, gpu.stream()?);
    let mut buffer = writer.alloc::<u8>(KIB)?;
    let address = buffer.address_mut(&writer)?;
    writer.fill(&mut buffer, 1)?;
    gpu.hold(&writer)?;
    // SAFETY: the range is the buffer's, which knows that this stream writes it.
    unsafe { gpu.device().fill(address, 2, KIB as u64, writer.raw()) }?;
    all_bytes(&reader.read(&buffer)?, 2)
}

fn events_are_recycled(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (writer, reader) = (gpu.stream()?, gpu.stream()?);
    let mut buffer = writer.alloc::<u8>(KIB)?;
    let mut rounds = |count: usize| {
        (0..count).try_for_each(|_| {
            writer.fill(&mut buffer, 1)?;
            reader.read(&buffer)?;
            writer.synchronize()
        })
    };
    rounds(4)?;
    let ((), calls) = gpu.watch(|| rounds(20))?;
    ensure!(!calls.contains(&Call::CreateEvent), "work that repeats called {calls:?}");
    Ok(())
}

fn ordering_never_blocks_the_host(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let ((mut buffer, _first), second) = (being_written(&gpu)?, gpu.stream()?);
    let ((), calls) = gpu.watch(|| second.fill(&mut buffer, 3))?;
    ensure!(!calls.iter().any(|call| call.blocks()), "a fill called {calls:?}");
    Ok(())
}

fn one_stream_needs_no_events(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let (mut source, mut target) = (stream.alloc::<u8>(KIB)?, stream.alloc(KIB)?);
    let ((), calls) = gpu.watch(|| {
        stream.fill(&mut source, 1)?;
        stream.copy(&source, &mut target)
    })?;
    ensure!(calls == [Call::Fill, Call::Copy], "a fill and a copy called {calls:?}");
    Ok(())
}

fn a_raw_address_is_ordered_too(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let ((mut buffer, first), second) = (being_written(&gpu)?, gpu.stream()?);
    let address = buffer.address_mut(&second)?;
    // SAFETY: the range is the buffer's, which knows that this stream writes it.
    unsafe { gpu.device().fill(address, 3, KIB as u64, second.raw()) }?;
    second.synchronize()?;
    all_bytes(&first.read(&buffer)?, 3)
}

fn a_recorded_use_keeps_the_memory(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (home, guest) = (gpu.stream()?, gpu.held_stream()?);
    let mut buffer = home.alloc::<u8>(MOST)?;
    let address = buffer.address_mut(&home)?;
    buffer.record_use(&guest)?;
    // SAFETY: the memory is new, and is kept for what this stream has queued when it drops.
    unsafe { gpu.device().fill(address, 1, KIB as u64, guest.raw()) }?;
    drop(buffer);
    let mut next = home.alloc(MOST)?;
    stamp(&home, &mut next, 2)?;
    home.synchronize()?;
    guest.synchronize()?;
    expect_stamp(&home, &next, 2)
}

fn an_event_is_pending_until_the_work_is_done(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let ((_buffer, writer), follower) = (being_written(&gpu)?, gpu.stream()?);
    let written = writer.record()?;
    follower.wait_for(&written)?;
    let followed = follower.record()?;
    ensure!(!written.is_complete()? && !followed.is_complete()?, "an event completed early");
    followed.wait()?;
    ensure!(written.is_complete()?, "an event completed before the one that it followed");
    Ok(())
}

fn a_dropped_stream_finishes_its_work(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.held_stream()?;
    let buffer = stream.alloc_from(&[4_u8; KIB])?;
    let transfer = stream.download(&buffer, gpu.pinned(KIB)?)?;
    let ((), calls) = gpu.spy()?.watch(|| drop((stream, buffer)));
    ensure!(!calls.iter().any(|call| call.blocks()), "dropping a stream called {calls:?}");
    all_bytes(&transfer.wait()?, 4)
}

/// Had the stream been destroyed, the spy would report destroying it here.
fn an_adopted_stream_works_and_is_not_destroyed(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let foreign = gpu.device().create_stream()?;
    for value in [1, 2] {
        // SAFETY: the stream is this device's, and is destroyed after all that is made here.
        let adopted = unsafe { gpu.adopt_stream(foreign, Sharing::Shared) }?;
        gpu.hold(&adopted)?;
        let mut buffer = adopted.alloc(MOST)?;
        stamp(&adopted, &mut buffer, value)?;
        expect_stamp(&gpu.stream()?, &buffer, value)?;
    }
    // SAFETY: nothing names the stream any more.
    Ok(unsafe { gpu.device().destroy_stream(foreign) }?)
}

fn a_failed_wait_stops_the_operation(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    for victim in [Call::Record, Call::QueueWait] {
        let ((mut buffer, first), second) = (being_written(&gpu)?, gpu.stream()?);
        // After a raw address, the event is recorded only when it is needed.
        buffer.address(&first)?;
        gpu.spy()?.fail_once(victim, 0);
        ensure!(second.fill(&mut buffer, 3).is_err(), "a failed {victim:?} went unreported");
        // The next try must not take the wait for done.
        second.fill(&mut buffer, 4)?;
        second.synchronize()?;
        first.synchronize()?;
        all_bytes(&second.read(&buffer)?, 4)?;
    }
    Ok(())
}
