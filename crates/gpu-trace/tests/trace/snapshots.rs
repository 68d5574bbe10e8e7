use base64::prelude::{BASE64_STANDARD, Engine};
use gpu_trace::{Explanation, Replay, Trace};
use serde_json::{Value, json};

use crate::torch::{Torch, at, frame, pickle};
use crate::{GIB, MIB, assert_refused, assert_says, explain, trace, words};

fn figures(e: &Explanation) -> [[u64; 3]; 2] {
    let live = [e.start_live_bytes, e.peak_live_bytes, e.end_live_bytes];
    let reserved = [e.start_reserved_bytes, e.peak_reserved_bytes, e.end_reserved_bytes];
    [live, reserved].map(|figures| figures.map(|bytes| bytes / MIB))
}

#[test]
fn a_recording_from_mid_run_counts_what_was_there_before() {
    let mut torch = Torch::default();
    torch.alloc(100 * MIB, at(1));
    torch.alloc(5 * MIB, json!([]));
    let earlier = torch.alloc(30 * MIB, at(2));
    torch.events.clear();
    let block = torch.alloc(50 * MIB, at(3));
    torch.free(earlier);
    torch.reserve(70 * MIB);
    torch.free(block);

    let explanation = torch.explain();
    assert_eq!(figures(&explanation), [[135, 185, 105], [135, 225, 175]]);
    let held = explanation.lines.iter().map(|l| (l.source.to_string(), l.at_peak_bytes / MIB));
    let expected = [
        ("train.py:1 in main", 100),
        ("train.py:3 in main", 50),
        ("(allocated before the recording)", 35),
    ];
    assert_eq!(held.collect::<Vec<_>>(), expected.map(|(line, mib)| (line.to_owned(), mib)));
    let replay = Replay::new(&trace(torch.dump()));
    assert_eq!((replay.ops(), replay.peak_live()), (6, 185 * MIB));
}

#[test]
fn expandable_segments_grow_and_shrink() {
    let event = |action, at: u64, size: u64| json!({ "action": action, "addr": at * MIB, "size": size * MIB, "stream": u64::MAX, "new": [1.5, null] });
    let explanation = explain(pickle(&json!({
        "segments": [{ "address": 0, "total_size": 20 * MIB, "stream": -1, "blocks": [] }],
        "device_traces": [[
            event("segment_map", 0, 20), event("segment_map", 20, 40), event("alloc", 0, 50),
            event("free_requested", 0, 50), event("free_completed", 0, 50),
            event("segment_unmap", 20, 40), event("a_later_version", 0, 9),
        ]],
        "allocator_settings": { "expandable_segments": true },
    })));
    assert_eq!((figures(&explanation), explanation.streams), ([[0, 50, 0], [0, 60, 20]], 1));
    let page = explanation.to_html("").unwrap();
    assert_says(&page, "(1 in all)");
    assert_says(&page, "10.0 MiB on stream 0: idle");
}

#[test]
fn without_history_the_segments_of_the_older_layout_still_tell_something() {
    let history = json!([{ "addr": 4096, "real_size": 3 * MIB, "frames": at(7) }]);
    let segments = json!([{ "address": 4096, "total_size": 20 * MIB, "blocks": [
        { "size": 12 * MIB, "requested_size": 99, "state": "inactive" },
        { "size": 4 * MIB, "state": "active_allocated", "history": history },
        { "size": 4 * MIB, "state": "inactive" },
    ]}]);
    let marker = json!([[{ "action": "snapshot" }]]);
    for snapshot in [json!({ "segments": segments, "device_traces": marker }), segments] {
        let explanation = explain(pickle(&snapshot));
        assert_eq!(figures(&explanation), [[3; 3], [20; 3]]);
        for phrase in ["no history", "_record_memory_history", "at most 12.0 MiB", "train.py:7"] {
            assert_says(words(&explanation), phrase);
        }
    }
}

#[test]
fn each_device_in_use_has_its_own_figures() {
    let [mut first, mut failing] = [Torch::default(), Torch::default()];
    first.alloc(MIB, at(1));
    failing.alloc(2 * MIB, at(1));
    failing.oom(GIB, 0, at(2));
    let file = pickle(&json!({
        "segments": ([first.segments(0), failing.segments(3)].concat()),
        "device_traces": [first.events, [], [{ "action": "snapshot" }], failing.events],
    }));
    let choose = |device| Trace::choose(gpu_trace::read(&file[..]).unwrap(), device);
    let peak = |device| Explanation::new(&choose(device).unwrap()).unwrap().peak_live_bytes / MIB;
    assert_eq!([Some(0), Some(3), None].map(peak), [1, 2, 2]);
    assert_says(choose(Some(2)).unwrap_err(), "device 2 is not in the file, which has 0, 3");
}

#[test]
fn a_block_is_charged_to_the_innermost_line_of_the_users_own() {
    let charged = |frames: &[&Value]| {
        let mut torch = Torch::default();
        torch.alloc(MIB, json!(frames));
        torch.explain().lines[0].source.to_string()
    };
    let native = frame("CUDACachingAllocator.cpp", 0, "malloc");
    let library = frame(r"C:\env\Lib\site-packages\torch\functional.py", 2, "einsum");
    let [inner, outer] = [frame("model.py", 3, "forward"), frame("train.py", 4, "main")];
    let engine = frame("??", 0, "torch::autograd::Engine::thread_main()");
    assert_eq!(charged(&[&native, &library, &inner, &outer]), "model.py:3 in forward");
    assert_says(charged(&[&native, &library]), "functional.py:2 in einsum");
    assert_eq!(charged(&[&native, &engine]), "(backward pass)");
    for file in ["thread48.o", "../x86_64/clone3.S", "/usr/include/c++/9/thread", "python3.11"] {
        assert_eq!(charged(&[&engine, &frame(file, 81, "start")]), "(backward pass)");
    }
    for file in ["/work/torch/train.py", "/opt/bin/train", "<ipython-input-3>"] {
        assert_eq!(charged(&[&library, &frame(file, 1, "f")]), format!("{file}:1 in f"));
    }
    assert_eq!(charged(&[]), "(no stack recorded)");
    for home in [r"C:\Programs\Python311", r"D:\miniconda3", r"D:\miniconda3\envs\vision"] {
        let standard = frame(&format!(r"{home}\Lib\copy.py"), 5, "deepcopy");
        assert_eq!(charged(&[&standard, &outer]), "train.py:4 in main");
    }
    assert_eq!(charged(&[&frame("job/lib/net.py", 6, "f"), &outer]), "job/lib/net.py:6 in f");
}

#[test]
fn a_history_that_dropped_events_does_not_vouch_for_the_run() {
    let mut torch = Torch::default();
    torch.alloc(GIB, at(1));
    torch.oom(GIB, 0, at(2));
    torch.alloc(MIB, at(3));
    assert!(!torch.explain().is_truncated);
    torch.events.drain(..torch.events.len() - 1);
    let answer = words(&torch.explain());
    assert_says(&answer, "only its latest 1 event. To keep them all, pass a larger max_entries");
    assert!(!answer.contains("No request failed") && !answer.contains("completes"), "{answer}");
}

#[test]
fn the_page_of_torchs_viewer_reads_as_its_snapshot() {
    let mut torch = Torch::default();
    torch.alloc(GIB, at(1));
    let files =
        format!(r#"[{{"name": "a", "base64": "{}"}}]"#, BASE64_STANDARD.encode(torch.dump()));
    let page = format!("\n<!DOCTYPE html>\n<script type=\"module\">const local_files = {files}");
    assert_eq!(explain(page).lines, torch.explain().lines);
}

#[test]
fn the_page_names_no_user() {
    let mut torch = Torch::default();
    for file in [
        "/home/ada/a.py",
        r"C:\Users\ada\b.py",
        "/scratch/g7/ada/job/c.py",
        "../ada/d.py",
        "/tmp/torchinductor_ada/x/e.py",
        "/home/ada/env/site-packages/pkg/f.py",
    ] {
        torch.alloc(MIB, json!([frame(file, 1, "main")]));
        torch.oom(GIB, 0, json!([frame(file, 1, "main")]));
    }
    let page = torch.explain().to_html("").unwrap();
    assert!(!page.contains("ada/") && !page.contains("ada\\"));
    [">a.py:1", ">b.py:1", ">pkg/f.py:1"].iter().for_each(|name| assert_says(&page, name));
}

#[test]
fn names_stay_text() {
    let mut torch = Torch::default();
    torch.alloc(MIB, json!([frame("<b>\"é.py", 1, "\x1b[2J\n</script>")]));
    let explanation = torch.explain();
    assert_says(&explanation, "<b>\"é.py:1 in \u{fffd}[2J\u{fffd}</script>");
    let page = explanation.to_html("<u>").unwrap();
    assert_says(&page, "&lt;b&gt;&quot;é.py");
    assert!(!page.contains("<u>") && page.matches("</script>").count() == 1);
}

#[test]
fn a_malformed_snapshot_names_the_place() {
    let with = |event| pickle(&json!({ "segments": [], "device_traces": [[], [event]] }));
    assert_refused(with(json!({ "action": "alloc", "size": 1 })), "event 0 of device 1: \"addr\"");
    assert_refused(with(json!({ "action": "alloc", "addr": 0, "size": -1 })), "\"size\" is not");
    assert_refused(pickle(&json!({ "weights": [] })), "not a memory snapshot");
    assert_refused(pickle(&json!({ "segments": [] })), "no segments and no history");
}
