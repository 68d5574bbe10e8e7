use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use gpu_core::pool::PoolOptions;
use gpu_core::{Context, Device};
use gpu_headroom_sim::SimDevice;
use gpu_pool::Pool;
use gpu_trace::{Cause, Explanation, Recorder, Replay};
use tempfile::TempDir;

use crate::{assert_says, explain, trace};

const MIB: usize = 1 << 20;

/// A recorded pool on a device of 1 GiB.
struct Rig {
    context: Context,
    sim: Arc<SimDevice>,
    recorder: Arc<Recorder>,
    path: PathBuf,
    _folder: TempDir,
}

impl Rig {
    fn new(name: &str, limit: usize) -> Self {
        let (folder, sim) =
            (TempDir::new().unwrap(), SimDevice::builder().capacity(1 << 30).build());
        let path = folder.path().join(name);
        let recorder = Arc::new(Recorder::create(&path, sim.info()).unwrap().limit(limit));
        let pool = Pool::new(sim.clone(), &PoolOptions::default()).unwrap();
        let context = Context::observed(Arc::new(pool), recorder.clone());
        Self { context, sim, recorder, path, _folder: folder }
    }

    fn file(&self) -> Vec<u8> {
        fs::read(&self.path).unwrap()
    }

    fn causes(&self) -> Vec<Cause> {
        explain(self.file()).diagnoses.iter().map(|diagnosis| diagnosis.cause).collect()
    }

    fn flushed(&self) -> Explanation {
        self.recorder.flush().unwrap();
        explain(self.file())
    }
}

#[test]
fn a_recording_has_each_call_site_and_the_pools_figures() {
    let rig = Rig::new("run.csv", 100);
    let [main, side] = [(); 2].map(|()| rig.context.stream().unwrap());
    let (large, line) = (main.zeros::<f32>(25 * MIB).unwrap(), line!());
    let _small = side.alloc::<u8>(1000).unwrap();
    large.record_use(&side).unwrap();
    drop(large);
    side.synchronize().unwrap();

    let explanation = rig.flushed();
    assert_eq!(explanation.lines[0].source.to_string(), format!("{}:{line}", file!()));
    assert_eq!(explanation.peak_live_bytes, 100 * MIB as u64 + 1000);
    assert_eq!(explanation.peak_reserved_bytes, rig.context.stats().peak_reserved);
    let text = String::from_utf8(rig.file()).unwrap();
    let rows: Vec<_> = text.lines().filter(|row| !row.starts_with('#')).collect();
    let expected =
        "op,id,bytes,stream alloc,0,104857600,0 alloc,1,1000,1 use,0,,1 free,0,, sync,,,1";
    assert_eq!(rows.join(" "), expected);
}

#[test]
fn each_failure_is_written_at_once_with_its_cause() {
    for name in ["run.csv", "run.csv.gz"] {
        let rig = Rig::new(name, 1000);
        let stream = rig.context.stream().unwrap();
        let _held = stream.alloc::<u8>(300 * MIB).unwrap();
        stream.alloc::<u8>(800 * MIB).unwrap_err();
        assert_eq!(rig.causes(), [Cause::TooBig]);
        rig.sim.co_tenant_take(600 << 20);
        stream.alloc::<u8>(400 * MIB).unwrap_err();
        assert_eq!(rig.causes(), [Cause::TooBig, Cause::HeldOutside]);
        assert_eq!(rig.file().starts_with(b"\x1f\x8b"), name.ends_with(".gz"));
    }
}

#[test]
fn pages_pinned_by_small_blocks_are_fragmentation() {
    let rig = Rig::new("run.csv", 10_000);
    let stream = rig.context.stream().unwrap();
    let mut blocks: Vec<_> = (0..1800).map(|_| stream.alloc::<u8>(MIB / 2).ok()).collect();
    blocks.iter_mut().step_by(2).for_each(|block| *block = None);
    stream.alloc::<u8>(300 * MIB).unwrap_err();
    assert_eq!(rig.causes(), [Cause::Fragmented]);
}

#[test]
fn a_leak_is_traced_to_its_line() {
    let rig = Rig::new("run.csv", 1000);
    let (stream, mut kept, mut line) = (rig.context.stream().unwrap(), Vec::new(), 0);
    for step in 1..10 {
        let _scratch = stream.alloc::<u8>(step * MIB).unwrap();
        line = (kept.push(stream.alloc::<u8>(4 * MIB).unwrap()), line!()).1;
    }
    drop(kept);
    assert_says(rig.flushed(), &format!("{}:{line}: 4.0 MiB a step", file!()));
}

#[test]
fn the_buffer_is_bounded_but_forgets_no_live_block() {
    let rig = Rig::new("run.csv", 20);
    let stream = rig.context.stream().unwrap();
    let _weights = stream.alloc::<u8>(100 * MIB).unwrap();
    for step in 0..500 {
        drop(stream.alloc::<u8>(MIB).unwrap());
        if step % 7 == 0 {
            stream.alloc::<u8>(2000 * MIB).unwrap_err();
            assert!(Replay::new(&trace(rig.file())).ops() <= 42);
        }
    }
    let explanation = rig.flushed();
    assert_eq!(explanation.end_live_bytes, 100 * MIB as u64);
    assert_eq!(explanation.end_reserved_bytes, rig.context.stats().reserved);
    assert!(explanation.start_live_bytes >= 100 * MIB as u64);
}

#[test]
fn the_buffer_does_not_grow_with_the_streams_that_read_one_block() {
    let rig = Rig::new("run.csv", 20);
    let weights = rig.context.stream().unwrap().alloc::<u8>(MIB).unwrap();
    for _ in 0..500 {
        weights.record_use(&rig.context.stream().unwrap()).unwrap();
    }
    assert_eq!(rig.flushed().end_live_bytes, MIB as u64);
    assert!(Replay::new(&trace(rig.file())).ops() < 60);
}

#[test]
fn a_stream_for_each_request_replays_as_the_few_that_were_open_at_once() {
    let rig = Rig::new("run.csv", 10_000);
    for _ in 0..200 {
        let stream = rig.context.stream().unwrap();
        drop(stream.alloc::<u8>(8 * MIB).unwrap());
        stream.synchronize().unwrap();
    }
    assert!(rig.flushed().streams <= 2);
}

#[test]
fn dropping_the_pool_writes_the_file() {
    let Rig { context, recorder, path, _folder, .. } = Rig::new("run.csv", 10);
    drop(context.stream().unwrap().alloc::<u8>(77).unwrap());
    drop((context, recorder));
    assert_eq!(explain(fs::read(path).unwrap()).peak_live_bytes, 77);
}
