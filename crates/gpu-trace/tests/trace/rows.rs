use std::io::Write;

use flate2::write::GzEncoder;
use gpu_trace::Replay;

use crate::{assert_refused, explain, trace};

const CLEAN: &str = "# made by hand\nop,id,bytes,stream\nalloc,a,1000,0\nalloc,b,24,7\nuse,a,,7\n\
    # a remark\nfree,a,,\nsync,,,7\nalloc,a,5,0\nsync,,,\n";

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_trace_reads_the_same_however_it_was_saved() {
    let quoted = CLEAN.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\",\"")));
    let reordered = CLEAN.lines().filter_map(|line| line.split_once(','));
    let texts = [
        CLEAN.to_owned(),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace('\n', "\n\n,,,\n"),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , ").to_uppercase(),
        CLEAN.replace(",1000,", ",1000.0,"),
        CLEAN.replace(",1000,", ",1e+03,"),
        CLEAN.replace('\n', "\r"),
        CLEAN.trim_end().to_owned(),
        CLEAN.replace(",a,", ",\"w[64, \"\"x\"\"\n# 128]\","),
        quoted.collect(),
        reordered.map(|(op, rest)| format!("{rest},extra,{op}\n")).collect(),
    ];
    let members = [gzip(&CLEAN[..40]), gzip(&CLEAN[40..])].concat();
    let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in texts.map(String::into_bytes).into_iter().chain([gzip(CLEAN), members, utf16]) {
        let replay = Replay::new(&trace(&file));
        let figures = (replay.ops(), replay.allocs(), replay.streams(), replay.peak_live());
        assert_eq!(figures, (7, 3, 2, 1024), "{}", String::from_utf8_lossy(&file));
    }
}

#[test]
fn a_malformed_row_gets_its_line_and_cause() {
    let long = "x".repeat(70_000);
    for (row, cause) in [
        ("alloc,b,1,0", "id \"b\" is already live"),
        ("free,c,,", "id \"c\" is not live"),
        ("use,b,,", "missing stream"),
        ("alloc,,1,0", "missing id"),
        ("alloc,c,3.000,0", "expected a whole number of bytes"),
        ("alloc,c,1.5,0", "expected a whole number of bytes"),
        ("alloc,c,17592186044417,0", "expected a whole number of bytes up to 2^44"),
        ("alloc,c,1", "expected 4 fields, found 3"),
        ("alloc,\"c,1,0", "a quote is never closed"),
        ("grow,b,1,0", "unknown op \"grow\""),
        (&long, "the line is longer than 64 KiB"),
    ] {
        assert_refused(format!("{CLEAN}{row}\n"), &format!("line 11: {cause}"));
        assert_refused(format!("{CLEAN}{row}").replace('\n', "\r\n"), "line 11: ");
    }
}

#[test]
fn a_file_that_is_no_trace_is_named() {
    assert_refused("alloc,a,1,0\n", "line 1: expected the header");
    assert_refused("op,id,bytes,stream\n", "no allocations");
    assert_refused("# gpu-headroom trace 2\n", "in format \"2\", and this version reads format 1");
    assert_refused("\n{\"traceEvents\": []}", "JSON");
    assert_refused("[rank0]: CUDA out of memory\n", "use `gpu-headroom classify`");
    assert_refused("<!DOCTYPE html>", "a web page with no memory snapshot");
    assert_refused(&gzip(CLEAN)[..40], "truncated");
    assert_refused(format!("{CLEAN}alloc,c,17592186044416,0\n"), "more than 16 TiB");
}

#[test]
fn a_plain_trace_is_explained_with_our_pools_reserve() {
    let explanation = explain(CLEAN);
    let reserved = Replay::new(&trace(CLEAN)).unlimited().unwrap().peak_reserved;
    assert_eq!((explanation.peak_live_bytes, explanation.end_live_bytes), (1024, 29));
    assert_eq!(explanation.peak_reserved_bytes, reserved);
}

#[test]
fn unknown_notes_are_skipped_and_rewritten_ones_refused() {
    let file = "# gpu-headroom trace 1\nop,id,bytes,stream\n#@colour,red\n#@site,0,9,a,b.rs\n\
        #@at,0,4096,more\nalloc,0,10,0\n";
    assert_eq!(explain(file).lines[0].source.to_string(), "a,b.rs:9");
    assert_eq!(explain(file.replace('\n', ",\r\n")).lines, explain(file).lines);
    assert_refused(file.replace(',', ";"), "line 3: a recording's notes must keep their commas");
}

/// The pool's search grows with both, so `explain` would otherwise take quadratic time.
#[test]
fn unfinished_work_and_streams_are_bounded_in_an_explanation() {
    let reserved = |blocks: u32, row: fn(u32) -> String| {
        let rows: String = (0..blocks).map(row).collect();
        explain(format!("op,id,bytes,stream\n{rows}")).peak_reserved_bytes
    };
    let never_synced = |id| format!("alloc,{id},65536,0\nuse,{id},,1\nfree,{id},,\n");
    assert!(reserved(800, never_synced) < 600 * 65536);
    let a_stream_each = |id| format!("alloc,{id},512,{id}\nfree,{id},,\n");
    assert_eq!(reserved(64, a_stream_each), reserved(66, a_stream_each));
}
