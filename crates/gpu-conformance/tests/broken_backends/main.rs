//! The suite can fail: each deliberately broken backend is caught by the case named beside it.

mod backend;
mod device;
mod late_reclaim;
mod pool;

use gpu_conformance::{Outcome, Subject, case, stress};

use backend::Broken;

/// What is wrong with a backend. Apart from that it is the simulator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flaw {
    None,
    EventCompletesEarly,
    WaitReturnsEarly,
    SynchronizeReturnsEarly,
    StreamIgnoresWaits,
    AllocationsOverlap,
    AllocationsAreMisaligned,
    RefusalIsSwallowed,
    RefusalHasTheWrongKind,
    FreeDoesNothing,
    FillRoundsUpToWords,
    UploadStopsAtOneMebibyte,
    FillNeedsTheOpeningThread,
    LossIsSwallowed,
    OpenIgnoresTheIndex,
    PoolBlocksOverlap,
    PoolForgetsOtherStreams,
    PoolIgnoresItsBudget,
    PoolNeverTrims,
    PoolReclaimsAfterChoosing,
    ClassifierSeesOomEverywhere,
    PolicyNeverShrinks,
}

impl Flaw {
    fn subject(self) -> Subject {
        Subject::new(Box::leak(Box::new(Broken(self)))).with_loss(device::lose)
    }
}

/// The case must pass without the flaw, or its failure would prove nothing.
fn assert_caught(flaw: Flaw, name: &str, symptom: &str) {
    let case = case(name).expect("the case exists");
    assert_eq!(case.run(&Flaw::None.subject()), Outcome::Passed);
    match case.run(&flaw.subject()) {
        Outcome::Failed(why) => assert!(why.contains(symptom), "{name} failed otherwise: {why}"),
        outcome => panic!("{name} did not catch {flaw:?}: {outcome:?}"),
    }
}

macro_rules! caught {
    ($($flaw:ident => $case:literal, $symptom:literal;)+) => {$(
        #[test]
        #[allow(non_snake_case, reason = "each test is named after its flaw")]
        fn $flaw() {
            assert_caught(Flaw::$flaw, $case, $symptom);
        }
    )+};
}

caught! {
    EventCompletesEarly => "ordering::a_poll_says_yes_only_after_the_work", "is 0xee, not 0x01";
    WaitReturnsEarly => "ordering::waiting_for_an_event_waits_for_the_work", "is 0xee, not 0x01";
    SynchronizeReturnsEarly => "ordering::synchronizing_waits_for_the_work", "is 0xee, not 0x01";
    StreamIgnoresWaits => "ordering::a_stream_waits_for_an_event", "is 0x01, not 0x02";
    AllocationsOverlap => "memory::allocations_are_disjoint", "overlap";
    AllocationsAreMisaligned => "memory::allocations_are_aligned", "not on 256";
    RefusalIsSwallowed => "memory::more_than_the_device_has_is_refused", "the call succeeded";
    RefusalHasTheWrongKind => "memory::more_than_the_device_has_is_refused", "got Other";
    FreeDoesNothing => "memory::freeing_gives_the_memory_back", "free bytes";
    FillRoundsUpToWords => "copies::a_fill_keeps_to_its_range", "is 0x09, not 0x00";
    UploadStopsAtOneMebibyte => "copies::a_large_copy_arrives_whole", "byte 1048576 of";
    FillNeedsTheOpeningThread => "threads::any_call_can_be_a_threads_first", "no current context";
    LossIsSwallowed => "loss::the_driver_reports_a_loss_for_good", "the call succeeded";
    OpenIgnoresTheIndex => "registry::a_device_past_the_last_is_refused", "the call succeeded";
    PoolBlocksOverlap => "pool::blocks_and_their_padding_are_disjoint", "overlap";
    PoolForgetsOtherStreams => "reuse::a_block_used_elsewhere_is_reused_only_in_order", "is 0x01, not 0x02";
    PoolIgnoresItsBudget => "pressure::the_budget_can_be_used_and_is_not_passed", "taken pass";
    PoolNeverTrims => "pool::trimming_gives_everything_back", "bytes came back";
    PoolReclaimsAfterChoosing => "reclaim::failure_3_a_chosen_block_is_not_merged_away", "overlap";
    ClassifierSeesOomEverywhere => "classifier::an_unrelated_failure_is_never_retried", "expected other";
    PolicyNeverShrinks => "policy::it_shrinks_after_running_out", "it tried [64, 64";
}

#[test]
fn stress_catches_races_and_overlaps() {
    const OPS: u64 = 5_000;
    assert_eq!(stress(&Flaw::None.subject(), 0, OPS).outcome, Outcome::Passed);
    for flaw in [Flaw::WaitReturnsEarly, Flaw::PoolBlocksOverlap, Flaw::PoolForgetsOtherStreams] {
        let report = stress(&flaw.subject(), 0, OPS);
        assert!(matches!(report.outcome, Outcome::Failed(_)), "{flaw:?} gave {report:?}");
    }
}

#[test]
fn an_even_seed_repeats_its_round() {
    let round = || stress(&Flaw::None.subject(), 2, 5_000);
    let first = round();
    assert!(first.faults > 0 && first.comparisons > 0, "the round tested nothing: {first:?}");
    assert_eq!(round(), first);
}
