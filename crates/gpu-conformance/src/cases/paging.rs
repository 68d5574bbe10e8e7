//! Raw virtual memory.

use gpu_core::ErrorKind::{OutOfMemory, TooLarge};

use super::memory::reading_follows;
use crate::check::{Check, KIB, all_bytes, disjoint, ensure, pattern, refused, same_bytes};
use crate::rig::Rig;

cases![
    reservations_are_aligned_and_disjoint,
    a_reservation_takes_no_memory,
    a_mapped_page_holds_data,
    pages_are_distinct,
    adjacent_pages_act_as_one_allocation,
    a_page_can_move_to_another_address,
    an_address_can_take_another_page,
    unmapping_spares_the_neighbours,
    mapping_does_not_disturb_running_work,
    a_page_larger_than_the_device_is_refused,
    destroying_a_page_gives_the_memory_back,
];

fn reservations_are_aligned_and_disjoint(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let pages = device.pages()?;
    ensure!(pages.size.is_power_of_two(), "a granularity of {}", pages.size);
    let reservations = [pages.reserve(1)?, pages.reserve(3)?, pages.reserve(64)?];
    for span in reservations {
        ensure!(span.address % pages.size as u64 == 0, "a reservation at {:#x}", span.address);
    }
    let all = reservations.into_iter().chain([device.span(KIB)?]);
    disjoint(all.map(|span| (span.address, span.bytes)))
}

fn a_reservation_takes_no_memory(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let pages = device.pages()?;
    let count = 2 * device.info().total_memory as usize / pages.size;
    let (reservation, queue) = (pages.reserve(count)?, device.queue()?);
    let last = pages.map(pages.page(1)?, reservation, count - 1)?;
    queue.fill(last.span, 1)?;
    all_bytes(&queue.read(last.span)?, 1)
}

fn a_mapped_page_holds_data(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (pages, queue) = (device.pages()?, device.queue()?);
    let (mapping, data) =
        (pages.map(pages.page(1)?, pages.reserve(1)?, 0)?, pattern(1, pages.size));
    queue.write(&data, mapping.span)?;
    same_bytes(&queue.read(mapping.span)?, &data)
}

fn pages_are_distinct(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (pages, queue) = (device.pages()?, device.queue()?);
    let first = pages.map(pages.page(1)?, pages.reserve(1)?, 0)?;
    let second = pages.map(pages.page(1)?, pages.reserve(1)?, 0)?;
    queue.fill(first.span, 1)?;
    queue.fill(second.span, 2)?;
    all_bytes(&queue.read(first.span)?, 1)?;
    all_bytes(&queue.read(second.span)?, 2)
}

fn adjacent_pages_act_as_one_allocation(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (pages, queue) = (device.pages()?, device.queue()?);
    let (whole, small, large) = (pages.reserve(3)?, pages.page(1)?, pages.page(2)?);
    let _mappings = [pages.map(large, whole, 0)?, pages.map(small, whole, 2)?];
    let (across, elsewhere) = (whole.part(2 * pages.size - KIB, 2 * KIB), device.span(2 * KIB)?);
    let data = pattern(2, 2 * KIB);
    queue.write(&data, across)?;
    queue.copy(across, elsewhere)?;
    queue.fill(across, 3)?;
    same_bytes(&queue.read(elsewhere)?, &data)?;
    all_bytes(&queue.read(across)?, 3)
}

fn a_page_can_move_to_another_address(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (pages, queue) = (device.pages()?, device.queue()?);
    let (reservation, page) = (pages.reserve(4)?, pages.page(1)?);
    [(0, 1), (3, 2), (0, 3)].into_iter().try_for_each(|(slot, value)| {
        let mapping = pages.map(page, reservation, slot)?;
        queue.fill(mapping.span, value)?;
        all_bytes(&queue.read(mapping.span)?, value)
    })
}

/// A stale translation would send the second page's writes to the first.
fn an_address_can_take_another_page(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (pages, queue) = (device.pages()?, device.queue()?);
    let (reservation, first) = (pages.reserve(2)?, pages.page(1)?);
    let old = pages.map(first, reservation, 0)?;
    queue.fill(old.span, 1)?;
    queue.synchronize()?;
    drop(old);
    let (moved, new) =
        (pages.map(first, reservation, 1)?, pages.map(pages.page(1)?, reservation, 0)?);
    queue.fill(moved.span, 2)?;
    queue.fill(new.span, 3)?;
    all_bytes(&queue.read(moved.span)?, 2)?;
    all_bytes(&queue.read(new.span)?, 3)
}

fn unmapping_spares_the_neighbours(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (pages, queue) = (device.pages()?, device.queue()?);
    let whole = pages.reserve(3)?;
    let map = |slot| pages.map(pages.page(1)?, whole, slot);
    let (left, middle, right) = (map(0)?, map(1)?, map(2)?);
    queue.fill(whole, 4)?;
    queue.synchronize()?;
    drop(middle);
    all_bytes(&queue.read(left.span)?, 4)?;
    all_bytes(&queue.read(right.span)?, 4)
}

fn mapping_does_not_disturb_running_work(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let pages = device.pages()?;
    let (whole, spare) = (pages.reserve(2)?, pages.page(1)?);
    let (used, queue) = (pages.map(pages.page(1)?, whole, 0)?, device.busy_queue()?);
    queue.fill(used.span, 5)?;
    drop(pages.map(spare, whole, 1)?);
    all_bytes(&queue.read(used.span)?, 5)
}

fn a_page_larger_than_the_device_is_refused(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let pages = device.pages()?;
    let count = 2 * device.info().total_memory as usize / pages.size;
    refused(pages.page(count), &[OutOfMemory, TooLarge])?;
    Ok(pages.page(1).map(drop)?)
}

/// Some drivers keep the memory until its addresses are given back too, which defeats a pool.
fn destroying_a_page_gives_the_memory_back(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (pages, queue) = (device.pages()?, device.queue()?);
    let reservation = pages.reserve((64 << 20) / pages.size)?;
    let take = |bytes| {
        let page = pages.paging.create_page(bytes)?;
        let mapping = pages.map((page, bytes as usize), reservation, 0)?;
        queue.fill(mapping.span.part(0, KIB), 1)?;
        queue.synchronize().and(Ok((page, mapping)))
    };
    reading_follows(&device, take, |(page, mapping), bytes| {
        drop(mapping);
        // SAFETY: the page is alive, and no longer mapped.
        unsafe { pages.paging.destroy_page(page, bytes) }
    })
}
