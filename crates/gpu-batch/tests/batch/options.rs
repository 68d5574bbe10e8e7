use std::cell::Cell;
use std::io;

use gpu_batch::job::{Job, Next, Settled};
use gpu_batch::{Options, Sizer, Sort, Stop};
use gpu_core::policy::Outcome;

use crate::rig::{Call, Rig, Run, fill};

#[test]
fn sizes_keep_to_the_least_the_greatest_and_the_multiple() {
    let rig = Rig::items(5003).with(|o| (o.min_size, o.max_size, o.multiple_of) = (20, 100, 8));
    let sizes = rig.run(Call::ok).sizes();
    let full = &sizes[..sizes.len() - 1];
    assert!(full.iter().all(|size| size % 8 == 0), "{sizes:?}");
    assert_eq!((full.iter().min(), full.iter().max()), (Some(&24), Some(&96)));
}

#[test]
fn the_multiple_gives_way_when_it_does_not_fit_but_the_least_size_does_not() {
    let device = |call: &Call| call.oom_if(call.size > 5);
    Rig::items(200).with(|options| options.multiple_of = 8).run(device).assert_delivered(200);
    let run = Rig::items(200).with(|options| options.min_size = 8).run(device);
    assert!(matches!(run.stop(), Some(Stop::NothingFits { .. })));
    assert!(run.calls.iter().all(|call| call.size == 8));
}

#[test]
fn options_that_contradict_each_other_are_refused() {
    let refusal = |change: fn(&mut Options)| {
        let options = Rig::items(0).with(change).options;
        Job::<(), (), ()>::new(options, [&mut Sizer::default()]).err().unwrap().to_string()
    };
    assert!(refusal(|options| options.multiple_of = 0).contains("multiple_of must be at least 1"));
    assert!(refusal(|o| (o.max_size, o.multiple_of) = (7, 8)).contains("multiple of 8"));
}

#[test]
fn an_endless_source_is_read_only_a_bounded_way_ahead() {
    for sort in [Sort::Never, Sort::Window(300)] {
        let options = Rig::items(0).with(|o| (o.look_ahead, o.sort) = (Some(200), sort)).options;
        let mut sizer = Sizer::default();
        let mut job = Job::<_, _, io::Error>::new(options, [&mut sizer]).unwrap();
        let (read, mut delivered) = (Cell::new(0), 0);
        let mut source = (0..).map(|item| (item, 1 + item % 7)).inspect(|_| read.update(|n| n + 1));
        while delivered < 20_000 {
            fill(&mut job, &sizer, &mut source);
            let Ok(Next::Run(attempt)) = job.next(0, &mut sizer, None) else { panic!("no batch") };
            assert!(read.get() - delivered <= 1000);
            let call =
                Settled { results: Ok(attempt.items().to_vec()), outcome: Outcome::default() };
            assert!(!job.finish(attempt, &mut sizer, call));
            while let Some((index, result)) = job.pop() {
                assert_eq!((index, result.unwrap()), (delivered, delivered));
                delivered += 1;
            }
        }
    }
}

#[test]
fn the_last_batch_keeps_to_the_least_size_too() {
    for (items, least) in (2..80).flat_map(|items| [(items, 2), (items + 3, 5)]) {
        let run = Rig::items(items).with(|options| options.min_size = least).run(Call::ok);
        assert!(run.sizes().iter().all(|&size| size >= least), "{:?}", run.sizes());
    }
}

#[test]
fn only_the_named_sizes_run() {
    let rig = Rig::items(5003).with(|options| options.sizes = vec![256, 4, 64]);
    let sizes = rig.run(|call| call.oom_if(call.size > 100)).sizes();
    let (last, full) = sizes.split_last().unwrap();
    assert!(full.iter().all(|size| [4, 64, 256].contains(size)) && *last <= 64, "{sizes:?}");
    assert!(sizes.len() < 90, "{sizes:?}");
}

#[test]
fn a_replay_cuts_the_recorded_batches_or_refuses() {
    let lengths: Vec<_> = (0..3000).map(|item| 1 + item * 7 % 50).collect();
    let rig = || Rig::lengths(lengths.clone()).with(|options| options.sort = Sort::Window(500));
    let batches = |run: &Run| {
        Vec::from_iter(run.calls.iter().filter(|call| !call.failed).map(|it| it.indices.clone()))
    };
    let first = rig().with(|options| options.record = true).run(|call| call.oom_if(call.size > 70));
    let replay = || rig().with(|options| options.replay = first.report.cuts.clone());
    assert_eq!(batches(&replay().run(Call::ok)), batches(&first));
    let refused = replay().run(|call| call.oom_if(call.size > 20));
    assert_eq!(refused.stop(), Some(Stop::GaveUp { reason: "a recorded batch does not fit" }));
}

#[test]
fn a_pause_in_the_items_is_not_their_end_and_keys_are_kept_apart() {
    let mut sizer = Sizer::default();
    let mut job = Job::<u64, u64, io::Error>::new(Options::default(), [&mut sizer]).unwrap();
    for round in 0..20 {
        (0..10).for_each(|item| _ = job.push_keyed(item, 1, item % 3));
        while let Next::Run(attempt) = job.next(0, &mut sizer, None).unwrap() {
            assert!(attempt.items().iter().all(|item| item % 3 == attempt.items()[0] % 3));
            let call =
                Settled { results: Ok(attempt.items().to_vec()), outcome: Outcome::default() };
            assert!(!job.finish(attempt, &mut sizer, call));
        }
        assert!(std::iter::from_fn(|| job.pop()).map(|(_, it)| it.unwrap()).eq(0..10), "{round}");
    }
    assert!(job.report().batches < 70);
}
