//! The `gpu-headroom` program, as a library so that the Python package can ship it too.

mod classify;
mod devices;
mod explain;
mod replay;
mod run;

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, Parser};

/// Use the accelerator memory that is there, and survive running out
#[derive(Parser)]
#[command(name = "gpu-headroom", version)]
enum Command {
    Devices(devices::Args),
    Classify(classify::Args),
    Run(run::Args),
    Replay(replay::Args),
    Explain(explain::Args),
    /// Print the script that completes this program's arguments in a shell
    Completions {
        shell: clap_complete::Shell,
    },
}

/// Runs the program with `arguments`, its own name first, and returns the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let filter = std::env::var("HEADROOM_LOG").ok().and_then(|level| level.parse().ok());
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).without_time();
    // An embedding program may have a subscriber already, and then that one stays.
    let _ = logger.with_max_level(filter.unwrap_or(tracing::Level::WARN)).try_init();
    let outcome = match Command::parse_from(arguments) {
        Command::Devices(args) => devices::run(args),
        Command::Classify(args) => classify::run(args),
        Command::Run(args) => run::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Completions { shell } => print_completions(shell),
    };
    outcome.unwrap_or_else(|error| {
        let kind = error.root_cause().downcast_ref().map(std::io::Error::kind);
        if kind == Some(std::io::ErrorKind::BrokenPipe) {
            return 0;
        }
        eprintln!("gpu-headroom: {error:#}");
        2
    })
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "gpu-headroom", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(0)
}

#[test]
fn the_manual_lists_every_flag() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference.md");
    let page = std::fs::read_to_string(path).unwrap();
    for command in Command::command().get_subcommands() {
        let (_, rows) = page.split_once(&format!("`{}", command.get_name())).unwrap();
        let mut rows = rows.lines();
        let first = rows.next().into_iter();
        let rows: String = first.chain(rows.take_while(|row| row.starts_with("| |"))).collect();
        for flag in command.get_arguments().filter_map(clap::Arg::get_long) {
            assert!(rows.contains(&format!("`--{flag}")), "{} --{flag}", command.get_name());
        }
    }
}
