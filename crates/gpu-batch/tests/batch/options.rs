use std::cell::Cell;
use std::io;
use std::time::Duration;

use gpu_batch::job::{Job, Next};
use gpu_batch::{Adaptive, Options, Sort, Stop};
use gpu_core::policy::Outcome;

use crate::rig::{Call, Rig};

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
        Job::<(), (), ()>::new(options, vec![Box::new(Adaptive::new())]).err().unwrap().to_string()
    };
    assert!(refusal(|options| options.multiple_of = 0).contains("multiple_of must be at least 1"));
    assert!(refusal(|o| (o.max_size, o.multiple_of) = (7, 8)).contains("multiple of 8"));
}

#[test]
fn an_endless_source_is_read_only_a_bounded_way_ahead() {
    for sort in [Sort::Never, Sort::Window(300)] {
        let options = Rig::items(0).with(|o| (o.look_ahead, o.sort) = (Some(200), sort)).options;
        let mut job =
            Job::<_, _, io::Error>::new(options, vec![Box::new(Adaptive::new())]).unwrap();
        let (read, mut delivered) = (Cell::new(0), 0);
        let mut source = (0..).map(|item| (item, 1 + item % 7)).inspect(|_| read.update(|n| n + 1));
        while delivered < 20_000 {
            let Ok(Next::Run(attempt)) = job.next(0, None, &mut source) else { panic!("no batch") };
            assert!(read.get() - delivered <= 1000);
            let results = attempt.items().to_vec();
            job.succeeded(attempt, results, Outcome::new(Duration::from_millis(1)));
            for pair in job.ready() {
                assert_eq!(pair, (delivered, delivered));
                delivered += 1;
            }
        }
    }
}
