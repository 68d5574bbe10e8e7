//! The `gpu-headroom` program, as a library so that the Python package can ship it too.

mod classify;
mod devices;
mod explain;
mod fit;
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
    Fit(fit::Args),
    /// Print the script that completes this program's arguments in a shell
    Completions {
        shell: clap_complete::Shell,
    },
}

/// Runs the program with `arguments`, its own name first, and returns the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let filter = std::env::var("HEADROOM_LOG").ok().and_then(|level| level.parse().ok());
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).without_time();
    // It would report a full disk with `eprintln!`, which panics on one.
    let logger = logger.log_internal_errors(false);
    // An embedding program may have a subscriber already, and then that one stays.
    let _ = logger.with_max_level(filter.unwrap_or(tracing::Level::WARN)).try_init();
    let outcome = match Command::try_parse_from(arguments) {
        Ok(Command::Devices(args)) => devices::run(args),
        Ok(Command::Classify(args)) => classify::run(args),
        Ok(Command::Run(args)) => run::run(args),
        Ok(Command::Replay(args)) => replay::run(args),
        Ok(Command::Explain(args)) => explain::run(args),
        Ok(Command::Fit(args)) => fit::run(args),
        Ok(Command::Completions { shell }) => print_completions(shell),
        // Help, the version or a complaint. clap's own exit would overlook a failure to print it.
        Err(usage) => usage.print().map(|()| usage.exit_code() as u8).map_err(Into::into),
    };
    outcome.unwrap_or_else(|error| {
        let kind = error.root_cause().downcast_ref().map(std::io::Error::kind);
        if kind == Some(std::io::ErrorKind::BrokenPipe) {
            return 0;
        }
        say(&format_args!("{error:#}"));
        2
    })
}

/// Tells the user something on stderr, if that is open and has room. File names and rules are
/// part of messages, so their control characters are kept from the terminal.
fn say(message: &dyn std::fmt::Display) {
    let mut line = String::from("gpu-headroom: ");
    for character in format!("{message}\n").chars() {
        match character.is_control() && !matches!(character, '\n' | '\t') {
            true => line.extend(character.escape_default()),
            false => line.push(character),
        }
    }
    let _ = std::io::stderr().write_all(line.as_bytes());
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "gpu-headroom", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(0)
}

#[test]
fn each_command_has_its_flags_on_its_page() {
    for command in Command::command().get_subcommands() {
        let page = match command.get_name() {
            "devices" | "completions" => "reference",
            "replay" => "traces",
            name => name,
        };
        let path = format!("{}/../../docs/{page}.md", env!("CARGO_MANIFEST_DIR"));
        let text = std::fs::read_to_string(path).unwrap();
        let words = Vec::from_iter(text.split(|c: char| !c.is_alphanumeric() && c != '-'));
        for flag in command.get_arguments().filter_map(clap::Arg::get_long) {
            assert!(words.contains(&&*format!("--{flag}")), "docs/{page}.md lacks --{flag}");
        }
    }
}
