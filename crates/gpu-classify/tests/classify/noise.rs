//! How a log is written, and how it arrives, do not change the verdict.

use gpu_core::classify::Class;

use crate::{NEUTRAL, OOM, progress, verdict};

#[test]
fn prefixes_colours_bars_and_stray_bytes_do_not_matter() {
    let logs: [&[u8]; 7] = [
        b"[rank3]: (Worker pid=71) ERROR 03-11 10:05:37 GPU out of memory. Tried to allocate 2.00 GiB",
        b"\x1b[1;31mGPU \x1b[0mout of memory\x1b(B. Tried to allocate \x1b[1m2.00\x1b[0m GiB\n",
        b"\r 41%|\xe2\x96\x88 | 41/100 [2.1it/s]\r 42%| 42/100 [2.1it/s]GPU out of memory. Tried to allocate 2 GiB",
        b"\xff\xfe\x80\0\0GPU out\xc2\xa0of\0 memory.\xff Tried to allocate 2.00\xc2\xa0GiB\r\n",
        br#"{"msg":"Traceback:\nGPU out of memory. Tried to allocate 2.00 GiB\n"}"#,
        b"GPU_OUT_OF_MEMORY: TRIED TO ALLOCATE 2048 MB",
        b"GpuOutOfMemory { requested_bytes: 2147483648 }",
    ];
    for log in logs {
        let verdict = verdict(log);
        let found = (verdict.class, verdict.requested_bytes);
        assert_eq!(found, (Class::DeviceOom, Some(2 << 30)), "{}", log.escape_ascii());
        assert!(!verdict.evidence.contains(char::is_control), "{:?}", verdict.evidence);
    }
}

#[test]
fn a_phrase_is_made_of_whole_words_on_one_line() {
    for log in
        ["error in the zoom room", "layout of memory", "timed out\nof memory fame", "显示完毕不再"]
    {
        assert!(!verdict(log).class.smaller_batch_can_help(), "{log}");
    }
    assert_eq!(verdict("训练中止：显存不足").class, Class::DeviceOom);
}

#[test]
fn a_number_is_matched_with_its_sign_and_its_power() {
    for (log, class) in [
        ("ended with exit code -9", Class::SuspectedOom),
        ("ended with exit code 9", Class::Other),
        ("error: more than 2**31 entries", Class::TooLarge),
        ("error: more than 2.31 entries", Class::Other),
    ] {
        assert_eq!(verdict(log).class, class, "{log}");
    }
}

#[test]
fn lines_are_counted_as_an_editor_counts_them() {
    assert_eq!(verdict(format!("a\r\n\r\n1%\r2%\r3%\n{OOM}")).line, Some(4));
}

#[test]
fn a_message_is_found_anywhere_in_an_endless_line() {
    for before in (15_000..17_000).step_by(37).chain([100_000]) {
        let verdict = verdict(format!("{} {OOM} {}", ".".repeat(before), ".".repeat(20_000)));
        assert_eq!(verdict.requested_bytes, Some(2 << 30), "after {before} bytes");
        assert!(verdict.evidence.len() < 1024);
    }
}

#[test]
fn a_log_may_be_cut_anywhere() {
    let log = format!("{}\n\x1b[31m{OOM}\x1b[0m\r\n{}", progress(300), "x".repeat(40_000));
    let whole = verdict(&log);
    assert_eq!((whole.class, whole.line), (Class::DeviceOom, Some(301)));
    for piece in [1, 2, 7, 64, 4095, 16 << 10] {
        let mut scanner = NEUTRAL.scanner();
        log.as_bytes().chunks(piece).for_each(|bytes| scanner.feed(bytes));
        assert_eq!(scanner.verdict(None), whole, "in pieces of {piece}");
    }
}

#[test]
fn stdout_does_not_break_a_line_of_stderr() {
    let mut scanner = NEUTRAL.scanner();
    scanner.feed(b"GPU out of");
    scanner.feed_stdout(b"wrote a shard\n");
    scanner.feed(b" memory\n");
    assert_eq!(scanner.verdict(None).evidence, "GPU out of memory");
}
