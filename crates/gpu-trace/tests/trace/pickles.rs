use crate::torch::{Torch, at};
use crate::{MIB, assert_refused, explain};

fn pickle(parts: &[&[u8]]) -> Vec<u8> {
    [b"\x80\x04", &parts.concat()[..], b"."].concat()
}

fn text(text: &str) -> Vec<u8> {
    [&[0x8c, text.len() as u8], text.as_bytes()].concat()
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let mut torch = Torch::default();
    torch.alloc(MIB, at(1));
    let whole = torch.dump();
    (1..whole.len()).for_each(|length| assert_refused(&whole[..length], "truncated"));
    assert_refused(b"", "empty");
    assert_refused(b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7fshort", "truncated");
}

#[test]
fn a_checkpoint_is_called_one() {
    let files: [&[u8]; 6] = [
        b"PK\x03\x04\0\0\x08\x08\0\0archive/data.pkl",
        b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.",
        b"\x80\x02ccollections\nOrderedDict\n)R.",
        &pickle(&[&text("torch._utils"), &text("_rebuild_tensor_v2"), b"\x93"]),
        b"\x40\0\0\0\0\0\0\0{\"weight\":",
        b"GGUF\x03\0\0\0\0",
    ];
    files.iter().for_each(|file| assert_refused(file, "model checkpoint"));
}

#[test]
fn nesting_past_the_limit_is_refused_however_it_is_written() {
    let lists = |depth| pickle(&[&b"]".repeat(depth), &b"a".repeat(depth - 1)]);
    assert_refused(lists(65), "not a memory snapshot");
    let marks = pickle(&[&b"](".repeat(100_000)]);
    let tuples = pickle(&[b"N", &b"\x85".repeat(100_000)]);
    for file in [lists(66), lists(100_000), marks, tuples] {
        assert_refused(file, "deeper than the limit of 64");
    }
}

#[test]
fn a_pickle_that_refers_to_itself_is_refused() {
    assert_refused(pickle(&[b"]\x94h\0a"]), "refers to itself");
    assert_refused(pickle(&[b"}\x94", &text("segments"), b"]h\0as"]), "refers to itself");
}

#[test]
fn memoised_values_are_shared_not_copied() {
    // Each list holds the one before twice, so copies would number 2^60.
    let doubling: Vec<u8> =
        (0..60).flat_map(|n| [b']', 0x94, b'(', b'h', n, b'h', n, b'e']).collect();
    let segment = [&b"}("[..], &text("address"), b"K\0", &text("total_size"), b"K\x07u"].concat();
    let file = [b"}(", &text("junk")[..], b"](]\x94", &doubling, b"e", &text("segments"), b"]"];
    assert_eq!(explain(pickle(&[&file.concat(), &segment, b"au"])).peak_reserved_bytes, 7);
}

#[test]
fn a_small_file_cannot_stand_for_a_huge_history() {
    let event = [&b"}"[..], &text("action"), &text("other"), b"s\x94"].concat();
    let events = [&b"]\x94("[..], &b"h\0".repeat(1000), b"e"].concat();
    let devices = [&b"]("[..], &events, &b"h\x01".repeat(1000), b"e"].concat();
    let file =
        [b"}(N", &event[..], &text("segments"), b"]", &text("device_traces"), &devices, b"u"];
    assert_refused(pickle(&file), "repeats its lists");
}

#[test]
fn damage_is_an_error() {
    for body in [&b"h\x05"[..], b"a", b"e", b"K\0K\0a", b"}(K\0u", b"Nr\xff\xff\xff\xff", b"", b"R"]
    {
        assert_refused(pickle(&[body]), "damaged");
    }
}
