use gpu_fit::{Answer, Block, Card, Event, Recording, Role, Site};

use crate::{GIB, MIB, allocate, block, holding};

fn on(card: &str, recording: &Recording) -> Answer {
    Answer::new(recording, Some(Card::named(card).unwrap()))
}

#[test]
fn a_cache_that_can_be_emptied_does_not_count_against_the_card() {
    let mut recording = Recording::default();
    for size in [10, 11, 12] {
        let block = allocate(&mut recording, block(size * GIB));
        recording.events.push(Event::Free(block));
    }
    let answer = on("T4", &recording);
    assert_eq!(
        (answer.fits, answer.tight, answer.needed_bytes),
        (Some(true), Some(false), 12 * GIB)
    );
    assert_eq!(answer.peak_reserved_bytes, 12 * GIB);
    assert_eq!(Answer::new(&recording, None).peak_reserved_bytes, 33 * GIB);
}

#[test]
fn a_segment_that_a_small_block_pins_does_count() {
    let mut recording = holding(&[10 * GIB]);
    recording.events.push(Event::Free(0));
    allocate(&mut recording, block(2 * MIB));
    allocate(&mut recording, block(10 * GIB));
    let answer = on("T4", &recording);
    assert!(answer.peak_live_bytes < answer.available_bytes.unwrap());
    assert_eq!((answer.fits, answer.smallest_card), (Some(false), Some("L4")));
}

#[test]
fn an_optional_workspace_is_reserved_but_not_needed() {
    let mut recording = holding(&[10 * GIB]);
    allocate(&mut recording, Block { optional: true, ..block(8 * GIB) });
    assert_eq!(on("L4", &recording).peak_reserved_bytes, 18 * GIB);
    let answer = on("T4", &recording);
    assert_eq!((answer.fits, answer.needed_bytes), (Some(true), 10 * GIB));
}

#[test]
fn near_the_line_is_tight_on_both_sides() {
    let line = Card::named("L4").unwrap().available_bytes();
    for (percent, fits, tight) in
        [(94, true, false), (96, true, true), (104, false, true), (106, false, false)]
    {
        let answer = on("L4", &holding(&[line * percent / 100]));
        assert_eq!((answer.fits, answer.tight), (Some(fits), Some(tight)), "{percent}%");
    }
}

#[test]
fn a_card_without_flash_attention_is_not_offered_in_place_of_one_with() {
    assert_eq!(on("RTX-3060", &holding(&[13 * GIB])).smallest_card, Some("L4"));
    assert_eq!(on("T4", &holding(&[13 * GIB])).smallest_card, Some("T4"));
    assert_eq!(on("T4", &holding(&[500 * GIB])).smallest_card, None);
}

#[test]
fn the_scripts_own_memory_fraction_is_a_limit() {
    let recording = Recording { memory_fraction: Some(0.5), ..holding(&[12 * GIB]) };
    assert_eq!(on("L4", &recording).fits, Some(false));
}

#[test]
fn the_peak_is_split_by_role_and_line() {
    let site = |line| Site { file: "train.py".into(), line, ..Site::default() };
    let mut recording = Recording { sites: vec![site(3), site(7)], ..Recording::default() };
    allocate(&mut recording, Block { role: Role::Weights, ..block(100) });
    let early = allocate(&mut recording, Block { role: Role::Gradients, ..block(50) });
    recording.events.push(Event::Free(early));
    for _ in 0..2 {
        allocate(&mut recording, Block { role: Role::Activations, site: 1, ..block(300) });
    }
    let answer = Answer::new(&recording, None);
    assert_eq!(answer.at_peak, [(Role::Weights, 100), (Role::Activations, 600)].into());
    let lines: Vec<_> = answer.lines.iter().map(|line| (&line.at[..], line.bytes)).collect();
    assert_eq!(lines, [("train.py:7", 600), ("train.py:3", 100)]);
}
