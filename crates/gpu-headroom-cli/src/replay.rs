//! `gpu-headroom replay`.

use std::io::Write;

use anyhow::ensure;
use gpu_core::{display_size, parse_size};
use gpu_trace::{MinCapacity, Outcome, Replay};
use serde::Serialize;

use crate::explain::{Input, Loaded};

/// Replay an allocation trace through the pool
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    input: Input,
    /// Also replay on a device of this size, such as 24GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    capacity: Option<u64>,
    /// Also find the smallest device on which the trace completes
    #[arg(long)]
    min_capacity: bool,
    /// Further capacities to try on each side of the smallest
    #[arg(long, value_name = "N", default_value_t = 32, requires = "min_capacity")]
    probes: u64,
    /// Use plain segments, as on a device without paging
    #[arg(long)]
    segments: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    expandable: bool,
    ops: u64,
    allocs: u64,
    streams: usize,
    peak_live: u64,
    peak_reserved: u64,
    warm_ns_per_pair: f64,
    unlimited: Outcome,
    warm_repeat: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    capacity: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    at_capacity: Option<Outcome>,
    #[serde(flatten)]
    smallest: Option<MinCapacity>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<u8> {
    let is_possible = |capacity| (1..=Replay::UNLIMITED).contains(&capacity);
    ensure!(args.capacity.is_none_or(is_possible), "--capacity must be above 0 and at most 16 TiB");
    let Loaded { trace, progress, .. } = args.input.load("replaying")?;
    let replay = Replay::new(&trace).segments(args.segments);
    drop(trace);
    ensure!(replay.allocs() > 0, "the trace has no allocations");
    let unlimited = replay.unlimited()?;
    let report = Report {
        expandable: !args.segments,
        ops: replay.ops(),
        allocs: replay.allocs(),
        streams: replay.streams(),
        peak_live: replay.peak_live(),
        peak_reserved: unlimited.peak_reserved,
        warm_ns_per_pair: replay.warm_ns_per_pair()?,
        unlimited,
        warm_repeat: replay.warm_repeat()?,
        capacity: args.capacity,
        at_capacity: args.capacity.map(|capacity| replay.at(capacity)).transpose()?,
        smallest: args.min_capacity.then(|| replay.min_capacity(args.probes)).transpose()?,
    };
    drop(progress);
    let mut out = std::io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    } else {
        report.print(&mut out)?;
    }
    Ok(0)
}

impl Report {
    fn print(&self, out: &mut impl Write) -> std::io::Result<()> {
        let size = |bytes: u64| {
            format!(
                "{} ({:.3} x live)",
                display_size(bytes),
                bytes as f64 / self.peak_live.max(1) as f64
            )
        };
        writeln!(out, "rows           {}", self.ops)?;
        writeln!(out, "allocations    {}", self.allocs)?;
        writeln!(out, "streams        {}", self.streams)?;
        writeln!(out, "peak live      {}", display_size(self.peak_live))?;
        writeln!(out, "peak reserved  {}", size(self.peak_reserved))?;
        if let Some(smallest) = &self.smallest {
            writeln!(out, "min capacity   {}", size(smallest.min_capacity))?;
            if smallest.non_monotonic {
                let (fit, oom) = (smallest.lowest_fit >> 20, smallest.highest_oom >> 20);
                writeln!(out, "               but {fit} MiB completes and {oom} MiB fails")?;
            }
        }
        writeln!(
            out,
            "warm time      {} ns for an allocation and its free\n",
            self.warm_ns_per_pair
        )?;

        let headings =
            ["device", "page", "mallocs", "maps", "unmaps", "queries", "waits", "result"];
        print_row(out, headings.map(String::from))?;
        print_outcome(out, "unlimited".into(), &self.unlimited)?;
        print_outcome(out, "warm repeat".into(), &self.warm_repeat)?;
        let smallest = self.smallest.map(|found| (found.min_capacity, found.at_min_capacity));
        for (capacity, outcome) in self.capacity.zip(self.at_capacity).into_iter().chain(smallest) {
            print_outcome(out, display_size(capacity).to_string(), &outcome)?;
        }
        Ok(())
    }
}

fn print_outcome(out: &mut impl Write, device: String, outcome: &Outcome) -> std::io::Result<()> {
    let page = outcome.page_size.map_or("none".into(), |bytes| display_size(bytes).to_string());
    let result = match outcome.oom {
        true => format!("out of memory after {} rows", outcome.ops_done),
        false => "completes".into(),
    };
    let calls = &outcome.calls;
    let [mallocs, maps, unmaps, queries, waits] =
        [calls.malloc, calls.map, calls.unmap, calls.event_query, calls.sync]
            .map(|n| n.to_string());
    print_row(out, [device, page, mallocs, maps, unmaps, queries, waits, result])
}

fn print_row(
    out: &mut impl Write,
    [device, figures @ .., result]: [String; 8],
) -> std::io::Result<()> {
    write!(out, "{device:<12}")?;
    figures.iter().try_for_each(|figure| write!(out, "{figure:>10}"))?;
    writeln!(out, "  {result}")
}
