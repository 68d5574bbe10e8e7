use gpu_batch::Doubling;

use crate::rig::{Call, Rig};

#[test]
fn doubling_doubles_halves_and_never_returns_to_a_size_that_failed() {
    let run = Rig::items(12_000).policy(Doubling::new()).run(|call| call.oom_if(call.size > 3000));
    assert_eq!(run.sizes(), [1024, 2048, 4096, 2048, 2048, 2048, 2048, 736]);
}

#[test]
fn doubling_budgets_items_times_the_greatest_length() {
    let run =
        Rig::lengths([vec![10; 69], vec![100]].concat()).policy(Doubling::new()).run(Call::ok);
    assert_eq!(run.sizes(), [10, 20, 40]);
}

#[test]
fn a_fixed_size_shrinks_on_failure_and_comes_back() {
    let rig = Rig::items(5000).with(|options| options.fixed_size = Some(100));
    let run = rig.run(|call| call.oom_if(call.size > 30 && (2..10).contains(&call.number)));
    run.assert_delivered(5000);
    assert_eq!(run.sizes()[..6], [100, 100, 100, 70, 23, 23]);
    assert_eq!(run.usual_size(2000..5000), 100);
}
