//! Raw copies and fills: every byte that was named, and no other.

use crate::check::{Check, KIB, MIB, all_bytes, pattern, same_bytes};
use crate::raw::UNWRITTEN;
use crate::rig::Rig;

cases![
    bytes_survive_a_round_trip,
    a_large_copy_arrives_whole,
    an_upload_keeps_to_its_range,
    a_download_keeps_to_its_range,
    a_fill_keeps_to_its_range,
    a_fill_takes_any_value,
    a_device_copy_leaves_its_source,
    a_device_copy_takes_any_offset_and_length,
    a_device_copy_works_within_one_allocation,
];

const ROOM: usize = 8 * KIB;

/// Offsets and lengths on both sides of the word, line and page sizes that drivers care about.
const RANGES: [(usize, usize); 7] =
    [(0, 1), (1, 1), (3, 61), (64, 64), (63, 130), (255, 4097), (ROOM - 5, 5)];

/// [`ROOM`] bytes of `background`, with `contents` at `offset`.
fn inlaid(background: u8, offset: usize, contents: &[u8]) -> Vec<u8> {
    let mut bytes = vec![background; ROOM];
    bytes[offset..][..contents.len()].copy_from_slice(contents);
    bytes
}

fn round_trip(rig: &Rig, sizes: &[usize]) -> Check {
    let device = rig.raw()?;
    let queue = device.queue()?;
    sizes.iter().try_for_each(|&bytes| {
        let (data, first, second) =
            (pattern(bytes, bytes), device.span(bytes)?, device.span(bytes)?);
        queue.write(&data, first)?;
        queue.copy(first, second)?;
        same_bytes(&queue.read(second)?, &data)
    })
}

fn bytes_survive_a_round_trip(rig: &Rig) -> Check {
    round_trip(rig, &[1, 2, 7, 64, 4095, 4096, 65_537])
}

fn a_large_copy_arrives_whole(rig: &Rig) -> Check {
    round_trip(rig, &[9 * MIB + 3])
}

fn an_upload_keeps_to_its_range(rig: &Rig) -> Check {
    let (device, data) = (rig.raw()?, pattern(1, ROOM));
    let (host, queue) = (device.host(&data)?, device.queue()?);
    RANGES.into_iter().try_for_each(|(offset, len)| {
        let span = device.span_of(ROOM, 0)?;
        queue.upload(host.part(1, len), span.part(offset, len))?;
        same_bytes(&queue.read(span)?, &inlaid(0, offset, &data[1..][..len]))
    })
}

fn a_download_keeps_to_its_range(rig: &Rig) -> Check {
    let (device, data) = (rig.raw()?, pattern(2, ROOM));
    let (span, queue) = (device.span(ROOM)?, device.queue()?);
    queue.write(&data, span)?;
    RANGES.into_iter().try_for_each(|(offset, len)| {
        let host = device.host(&[UNWRITTEN; ROOM])?;
        queue.download(span.part(1, len), host.part(offset, len))?;
        queue.synchronize()?;
        same_bytes(&host.contents(), &inlaid(UNWRITTEN, offset, &data[1..][..len]))
    })
}

fn a_fill_keeps_to_its_range(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (span, queue) = (device.span(ROOM)?, device.queue()?);
    RANGES.into_iter().try_for_each(|(offset, len)| {
        queue.write(&[0; ROOM], span)?;
        queue.fill(span.part(offset, len), 9)?;
        same_bytes(&queue.read(span)?, &inlaid(0, offset, &vec![9; len]))
    })
}

fn a_fill_takes_any_value(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (span, queue) = (device.span(KIB + 1)?, device.queue()?);
    [0xFF, 0x00, 0x7F, 0x80, 0x01].into_iter().try_for_each(|value| {
        queue.fill(span, value)?;
        all_bytes(&queue.read(span)?, value)
    })
}

fn a_device_copy_leaves_its_source(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (source, target) = (device.span_of(ROOM, 1)?, device.span_of(ROOM, 2)?);
    let queue = device.queue()?;
    queue.copy(source, target)?;
    all_bytes(&queue.read(source)?, 1)?;
    all_bytes(&queue.read(target)?, 1)
}

/// Slices of buffers start anywhere, so a driver that needs alignment must be worked around.
fn a_device_copy_takes_any_offset_and_length(rig: &Rig) -> Check {
    let (device, data) = (rig.raw()?, pattern(3, ROOM));
    let (source, queue) = (device.span(ROOM)?, device.queue()?);
    queue.write(&data, source)?;
    for (offset, len) in RANGES {
        for from in [0, 5, offset] {
            let target = device.span_of(ROOM, 0)?;
            queue.copy(source.part(from, len), target.part(offset, len))?;
            same_bytes(&queue.read(target)?, &inlaid(0, offset, &data[from..][..len]))?;
        }
    }
    Ok(())
}

fn a_device_copy_works_within_one_allocation(rig: &Rig) -> Check {
    let (device, data) = (rig.raw()?, pattern(4, ROOM));
    let (span, queue) = (device.span(2 * ROOM)?, device.queue()?);
    queue.write(&data, span.part(0, ROOM))?;
    queue.copy(span.part(0, ROOM), span.part(ROOM, ROOM))?;
    same_bytes(&queue.read(span)?, &data.repeat(2))
}
