use std::time::Duration;

use gpu_batch::{OnError, Sort, Stop};
use gpu_core::BatchPolicy;
use gpu_core::classify::Class;
use gpu_core::policy::{BatchShape, Death, Decision, Headroom, Items, Outcome};

use crate::rig::{Call, Reply, Rig};

fn poisoned(items: &[usize]) -> impl Fn(&Call) -> Reply {
    |call| call.oom_if(call.size > 100 || items.iter().any(|item| call.indices.contains(item)))
}

#[test]
fn an_empty_job_makes_no_call() {
    let run = Rig::items(0).run(|_| unreachable!());
    run.assert_delivered(0);
}

#[test]
fn four_classes_shrink_release_and_resume_at_the_failed_offset() {
    for class in [Class::DeviceOom, Class::HostOom, Class::SuspectedOom, Class::TooLarge] {
        let run = Rig::items(3000).run(|call| call.fail_if(call.size > 20, class));
        run.assert_delivered(3000);
        assert!(run.releases > 0 && run.releases as u64 == run.report.failures);
        for pair in run.calls.windows(2).filter(|pair| pair[0].failed) {
            assert!(pair[1].indices[0] == pair[0].indices[0] && pair[1].size < pair[0].size);
        }
    }
}

#[test]
fn the_other_classes_stop_at_once_and_release_nothing() {
    for class in [Class::DeviceLost, Class::Unsupported, Class::Other] {
        let run = Rig::items(3000).run(|call| call.fail_if(call.number == 2, class));
        assert_eq!((run.calls.len(), run.releases, run.stop()), (3, 0, Some(Stop::Failed)));
        let error = run.error.unwrap();
        assert_eq!(error.class(), class);
        assert_eq!(error.into_step_error().unwrap().to_string(), "call 2");
    }
}

#[test]
fn a_suspected_failure_that_persists_stays_suspected_and_is_never_skipped() {
    let rig = Rig::items(3000).with(|options| options.max_skipped = 10);
    let run = rig.run(|call| call.fail_if(call.indices.contains(&777), Class::SuspectedOom));
    assert_eq!(run.stop(), Some(Stop::StillSuspected { index: 777 }));
    assert_eq!(run.error.unwrap().class(), Class::SuspectedOom);
}

#[test]
fn an_item_that_never_fits_is_named_after_failing_alone_around_a_success() {
    let run = Rig::items(3000).run(poisoned(&[1234]));
    assert_eq!(run.stop(), Some(Stop::ItemNeverFits { index: 1234 }));
    assert!(run.delivered.iter().copied().eq(0..1234));
    let alone = |call: &Call| call.indices == [1234];
    let blamed = |calls: &[Call]| alone(&calls[0]) && !calls[1].failed && alone(&calls[2]);
    assert!(run.calls.windows(3).any(blamed));
}

#[test]
fn such_items_are_skipped_and_listed_wherever_they_are() {
    for bad in [&[0][..], &[2999], &[0, 1, 2], &[500, 501, 2000]] {
        let run = Rig::items(3000).with(|options| options.max_skipped = 3).run(poisoned(bad));
        assert_eq!((run.stop(), &run.skipped()[..]), (None, bad));
        assert!(run.delivered.iter().copied().eq((0..3000).filter(|item| !bad.contains(item))));
    }
}

#[test]
fn skipping_ends_at_the_cap() {
    let run = Rig::items(3000).with(|options| options.max_skipped = 2).run(poisoned(&[5, 50, 500]));
    assert_eq!(
        (run.stop(), run.skipped()),
        (Some(Stop::ItemNeverFits { index: 500 }), vec![5, 50])
    );
}

#[test]
fn an_outage_of_any_length_drops_no_item() {
    for (from, calls) in [0, 1, 9].into_iter().flat_map(|from| (1..25).map(move |n| (from, n))) {
        let rig = Rig::items(1000).with(|options| options.max_skipped = 100);
        let out = from..from + calls;
        rig.run(|call| call.oom_if(call.size > 50 || out.contains(&call.number)))
            .assert_delivered(1000);
    }
}

#[test]
fn when_nothing_fits_the_job_waits_until_its_deadline() {
    let patience = Duration::from_secs(30);
    let run = |outage| {
        let rig = Rig::items(500).with(|o| (o.patience, o.max_skipped) = (Some(patience), 100));
        rig.run(|call| call.oom_if(call.number > 1 && call.waited < Duration::from_secs(outage)))
    };
    run(29).assert_delivered(500);
    let run = run(31);
    assert_eq!((run.stop(), run.skipped()), (Some(Stop::NothingFits { waited: patience }), vec![]));
    assert_eq!(run.error.unwrap().class(), Class::DeviceOom);
}

struct Stubborn(Decision);

impl BatchPolicy for Stubborn {
    fn next(&mut self, _: &Items<'_>, _: Option<&Headroom>) -> Decision {
        self.0
    }

    fn observe(&mut self, _: &BatchShape, _: &Outcome) {}
}

#[test]
fn the_job_ends_whatever_the_policy_says() {
    let run = |decision| {
        Rig::items(100).policy(Stubborn(decision)).run(|call| call.oom_if(call.size > 9))
    };
    run(Decision::run(usize::MAX, "all")).assert_delivered(100);
    run(Decision::run(0, "none")).assert_delivered(100);
}

fn buggy(items: &[usize]) -> impl Fn(&Call) -> Reply {
    |call| call.fail_if(items.iter().any(|item| call.indices.contains(item)), Class::Other)
}

#[test]
fn the_item_that_raises_is_found_and_all_before_it_is_delivered() {
    for sort in [Sort::Never, Sort::Window(700)] {
        let rig = Rig::lengths((0..3000).map(|item| 1 + item * 7 % 50).collect());
        let run =
            rig.with(|o| (o.on_error, o.sort) = (OnError::Find, sort)).run(buggy(&[2000, 1990]));
        assert_eq!((run.stop(), run.releases), (Some(Stop::ItemFailed { index: 1990 }), 0));
        assert!(run.delivered.iter().copied().eq(0..1990));
    }
}

#[test]
fn items_that_raise_can_be_skipped() {
    let rig = Rig::items(3000).with(|o| (o.on_error, o.max_skipped) = (OnError::Skip, 9));
    let run = rig.run(buggy(&[0, 77, 78, 2999]));
    assert_eq!((run.stop(), run.skipped()), (None, vec![0, 77, 78, 2999]));
    assert_eq!(run.delivered.len(), 2996);
}

#[test]
fn an_error_that_no_item_causes_alone_still_ends_the_job() {
    let rig = Rig::items(3000).with(|options| options.on_error = OnError::Find);
    let run = rig.run(|call| call.fail_if(call.size > 1, Class::Other));
    assert_eq!(run.stop(), Some(Stop::Failed));
}

#[test]
fn a_size_that_kills_the_worker_is_left_alone() {
    let run = Rig::items(5000).run(|call| {
        let mut reply = call.fail_if(call.size > 300, Class::DeviceLost);
        reply.outcome.death = reply.outcome.failure.and(Some(Death::WhileRunning));
        reply
    });
    run.assert_delivered(5000);
    assert!(run.report.failures <= 2, "{:?}", run.sizes());
}
