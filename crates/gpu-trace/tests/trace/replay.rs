use std::fmt::Write;

use gpu_trace::Replay;

use crate::{GIB, MIB, explain, trace};

fn replay(rows: &str) -> Replay {
    Replay::new(&trace(format!("op,id,bytes,stream\n{rows}")))
}

#[test]
fn running_out_is_an_outcome_that_counts_the_rows_done() {
    let replay = replay(&format!("alloc,a,{GIB},0\nsync,,,\nalloc,b,{GIB},0\nfree,a,,\n"));
    let (tight, ample) = (replay.at(GIB + 512 * MIB).unwrap(), replay.at(3 * GIB).unwrap());
    assert_eq!((tight.oom, tight.ops_done, ample.oom, ample.ops_done), (true, 2, false, 4));
    assert!(ample.peak_reserved >= 2 * GIB && ample.calls.map > 0 && ample.calls.malloc == 0);
    let calls = replay.segments(true).at(3 * GIB).unwrap().calls;
    assert!(calls.map == 0 && calls.malloc > 0);
}

#[test]
fn a_block_used_on_another_stream_is_pending_until_that_streams_sync() {
    let peak = |sync: &str| {
        let rows = format!("alloc,a,{GIB},0\nuse,a,,1\nfree,a,,\n{sync}\nalloc,b,{GIB},0\n");
        // The pool records its event as late as it can, so give it a second round to find out.
        let rows = format!("{rows}use,b,,1\nfree,b,,\n{sync}\nalloc,c,{GIB},0\n");
        replay(&rows).unlimited().unwrap().peak_reserved / GIB
    };
    assert_eq!((peak(""), peak("sync,,,0")), (3, 3));
    assert!(peak("sync,,,1") < 3 && peak("sync,,,") < 3);
}

#[test]
fn the_smallest_capacity_completes_and_two_mib_less_does_not() {
    let (mut random, mut rows, mut live) = (fastrand::Rng::with_seed(3), String::new(), Vec::new());
    for id in 0..200 {
        writeln!(rows, "alloc,{id},{},0", random.u64(1..64 * MIB)).unwrap();
        live.push(id);
        if live.len() > 20 {
            writeln!(rows, "free,{},,", live.swap_remove(random.usize(..20))).unwrap();
        }
    }
    for segments in [false, true] {
        let replay = replay(&rows).segments(segments);
        let found = replay.min_capacity(4).unwrap();
        assert!(!found.at_min_capacity.oom && replay.at(found.min_capacity - 2 * MIB).unwrap().oom);
        assert!((replay.peak_live()..=found.min_capacity).contains(&found.lowest_fit));
    }
    let explained = explain(format!("op,id,bytes,stream\n{rows}")).smallest_device_bytes;
    assert_eq!(explained, Some(replay(&rows).min_capacity(0).unwrap().min_capacity));
}
