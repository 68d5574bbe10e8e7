//! Development tasks: `cargo xtask --help`.

mod bench_batch;
mod bench_driver;
mod bench_pool;
mod bindgen;
mod bundle;
mod conformance;
mod sanitize;
mod stress;

use std::process::ExitCode;

use clap::Parser;

/// Development tasks
#[derive(Parser)]
#[command(name = "xtask")]
enum Command {
    Conformance(conformance::Args),
    Stress(stress::Args),
    Sanitize(sanitize::Args),
    BenchPool(bench_pool::Args),
    BenchBatch(bench_batch::Args),
    BenchDriver(bench_driver::Args),
    Bindgen(bindgen::Args),
    Bundle(bundle::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Conformance(args) => conformance::run(args),
        Command::Stress(args) => stress::run(args),
        Command::Sanitize(args) => sanitize::run(args),
        Command::BenchPool(args) => bench_pool::run(args),
        Command::BenchBatch(args) => bench_batch::run(args),
        Command::BenchDriver(args) => bench_driver::run(args),
        Command::Bindgen(args) => bindgen::run(args),
        Command::Bundle(args) => bundle::run(args),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        2
    }))
}
