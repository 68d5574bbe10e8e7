//! The single-threaded rows of `cargo xtask bench-pool`, with criterion's statistics.

#[path = "../src/bench_pool/work.rs"]
mod work;

use criterion::{Criterion, Throughput};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("pairs");
    group.throughput(Throughput::Elements(work::PAIRS.into()));
    for (name, set_up) in work::ROWS {
        let mut work = set_up().expect("the simulated device opens");
        group.bench_function(name, |bencher| bencher.iter(|| work().expect("memory is plentiful")));
    }
    group.finish();
    criterion.final_summary();
}
