//! Checks a top-k kernel on 84 shapes, in no more memory than the largest of them needs.

mod case;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use gpu_headroom::batch::sweep::Summary;
use gpu_headroom::{ErrorKind, Gpu, display_size};
use gpu_headroom_examples::topk::TopK;
use gpu_headroom_examples::{DeviceArgs, note};
use indicatif::ProgressBar;

use case::Case;

/// Checks top-k against a reference on 84 shapes, up to 3072 x 131072 floats.
///
/// Exits with 0 if all pass, 3 if the only trouble is that some did not fit, 1 on any other
/// failure of a case, and 2 if the sweep cannot start.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    device: DeviceArgs,
    /// Leave out the cases with more rows than this
    #[arg(long, value_name = "N")]
    max_rows: Option<usize>,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let (gpu, topk) = match args.device.open(|_, builder| builder, TopK::load) {
        Ok(opened) => opened,
        Err(error) => {
            note(format_args!("error: {error:#}"));
            return ExitCode::from(2);
        }
    };
    let cases = Case::grid().filter(|case| args.max_rows.is_none_or(|most| case.rows <= most));
    let summary = sweep(&gpu, &topk, cases.collect());
    summary.write_to(io::stdout());
    report_peak(&gpu, &summary);
    summary.into_result().map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        note(format_args!("error: {error}"));
        ExitCode::from(if error.kind() == ErrorKind::OutOfMemory { 3 } else { 1 })
    })
}

fn sweep(gpu: &Gpu, topk: &TopK, cases: Vec<Case>) -> Summary {
    note(format_args!("{} cases on {gpu:?}", cases.len()));
    let bar = ProgressBar::new(cases.len() as u64);
    let sweep = gpu.sweep().on_progress(|_| bar.inc(1));
    sweep.run(cases, |case, trial| {
        let input = case.input(trial.stream())?;
        let found = topk.largest(trial.stream(), &input, case.width, case.k)?;
        case.check(&found, trial)
    })
}

fn report_peak(gpu: &Gpu, summary: &Summary) {
    let Some(live) = summary.peak().filter(|&live| live > 0) else { return };
    let held = gpu.stats().peak_reserved;
    let (ratio, held, live) = (held as f64 / live as f64, display_size(held), display_size(live));
    note(format_args!("peak memory: {held}, {ratio:.4} times the largest case's {live}"));
}

#[cfg(test)]
mod tests {
    use gpu_headroom::batch::sweep::Status;
    use gpu_headroom::host::{self, HostDevice};

    use super::*;

    fn open() -> (Gpu, TopK) {
        let gpu = Gpu::builder().open_device(HostDevice::with_capacity(1 << 20).unwrap()).unwrap();
        let topk = TopK::load(&gpu).unwrap();
        (gpu, topk)
    }

    #[test]
    fn cases_pass_around_one_that_does_not_fit() {
        let (gpu, topk) = open();
        let shapes = [(3, 4096, 512), (3072, 131_072, 2048), (2, 33, 33), (5, 1000, 1)];
        let cases = shapes.map(|(rows, width, k)| Case { rows, width, k });
        let summary = sweep(&gpu, &topk, cases.into());
        assert_eq!((summary.count(Status::Passed), summary.count(Status::DidNotFit)), (3, 1));
    }

    #[test]
    fn a_wrong_kernel_is_caught() {
        type Damage = fn(&mut [f32], &mut [i64]);
        let damages: [Damage; 4] = [
            |values, _| values[19] = 0.0,
            |_, columns| columns[19] = -1,
            |_, columns| columns.swap(18, 19),
            |values, columns| (values[19], columns[19]) = (values[18], columns[18]),
        ];
        let (gpu, topk) = open();
        let case = Case { rows: 2, width: 100, k: 10 };
        let summary = gpu.sweep().run(0..damages.len(), |&at, trial| {
            let on = trial.stream();
            let mut found = topk.largest(on, &case.input(on)?, case.width, case.k)?;
            host::launch(on, (&mut found.values, &mut found.columns), move |(v, c)| {
                damages[at](v, c)
            })?;
            case.check(&found, trial)
        });
        assert_eq!(summary.count(Status::Wrong), damages.len(), "{summary}");
    }
}
