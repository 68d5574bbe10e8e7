//! Tells words that report something from the same letters in a name, a path, a setting or
//! encoded data. Each function takes a line and the place of a phrase in it.

use std::ops::Range;

use memchr::memmem;

/// No word is this long, and lines of base64 are longer.
const ENCODED_RUN: usize = 60;
/// How far a name or a path is followed from the phrase.
const REACH: usize = 128;
const LONGEST_EXTENSION: usize = 7;
/// What may follow a failure in the name of its status or exception.
const STATUS_ENDINGS: [&str; 7] = ["", "error", "err", "exception", "failure", "khr", "ext"];
const STATUS_WORDS: [&str; 3] = ["status", "error", "result"];
/// A name with one of these before the failure is of something that deals with it.
const DEALING_WORDS: [&str; 22] = [
    "allow", "catch", "check", "count", "detect", "disable", "enable", "fake", "handle", "has",
    "ignore", "is", "max", "mock", "no", "num", "on", "raise", "retry", "simulate", "skip", "test",
];

/// A setting with one of these in its key holds failures to look out for, or a name.
const LISTING_WORDS: [&str; 9] =
    ["catch", "ignore", "keywords", "name", "pattern", "patterns", "regex", "retry", "skip"];

/// `place`, widened over the bytes that `belongs` accepts.
fn widen(line: &[u8], place: &Range<usize>, belongs: impl Fn(u8) -> bool) -> Range<usize> {
    let (before, after) = (line[..place.start].iter().rev(), line[place.end..].iter());
    let start = place.start - before.take(REACH).take_while(|&&byte| belongs(byte)).count();
    let end = place.end + after.take(REACH).take_while(|&&byte| belongs(byte)).count();
    // The letter of an escaped line end is no part of what follows it.
    let escaped = start < place.start && matches!(line[..=start], [.., b'\\', b'n' | b'r' | b't']);
    start + usize::from(escaped)..end
}

fn in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')
}

fn has_capital(text: &[u8]) -> bool {
    text.iter().any(u8::is_ascii_uppercase)
}

/// The words of a name, in lower case.
fn words(name: &[u8]) -> impl Iterator<Item = String> {
    name.split(|byte| !byte.is_ascii_alphabetic())
        .flat_map(|part| part.chunk_by(|a, b| !(a.is_ascii_lowercase() && b.is_ascii_uppercase())))
        .map(|word| String::from_utf8_lossy(word).to_ascii_lowercase())
}

/// Whether it lies in base64, a hash or a mangled symbol.
pub(crate) fn is_encoded(line: &[u8], place: &Range<usize>) -> bool {
    let in_run = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/');
    let run = widen(line, place, in_run);
    run.len() >= ENCODED_RUN && line[run].iter().all(|&byte| in_run(byte))
}

/// Whether it lies in a path, an address or a file's name.
pub(crate) fn in_path(line: &[u8], place: &Range<usize>) -> bool {
    let token = widen(line, place, |byte| in_word(byte) || matches!(byte, b'.' | b'/' | b'\\'));
    let (head, tail) = (&line[token.start..place.start], &line[place.end..token.end]);
    let is_folder = |pair: &[u8]| pair[0] == b'\\' && !b"nrtu\\".contains(&pair[1]);
    let extension = tail.split(|&byte| byte == b'.').skip(1).filter(|part| !part.is_empty()).last();
    let is_file = extension.is_some_and(|text| {
        text.len() <= LONGEST_EXTENSION && text.iter().all(u8::is_ascii_lowercase)
    });
    // A message may follow a progress bar's `3/9` or `it/s` with no space between.
    if line[place.clone()].contains(&b' ') {
        return is_file || head.ends_with(b"/");
    }
    is_file || head.contains(&b'/') || tail.contains(&b'/') || line[token].windows(2).any(is_folder)
}

/// Whether it is written as separate words.
pub(crate) fn is_prose(line: &[u8], place: &Range<usize>) -> bool {
    let is_word = |text: &[u8]| words(text).nth(1).is_none();
    widen(line, place, in_word) == *place && line[place.clone()].split(|&b| b == b' ').all(is_word)
}

/// Whether it is part of a longer name, other than that of a status or an exception:
/// `oom_table` and `OutOfMemoryHandler`, but not `VK_ERROR_OUT_OF_DEVICE_MEMORY`.
pub(crate) fn in_name(line: &[u8], place: &Range<usize>) -> bool {
    let (word, phrase) = (widen(line, place, in_word), &line[place.clone()]);
    let (head, tail) = (&line[word.start..place.start], &line[place.end..word.end]);
    if phrase.contains(&b' ') {
        // Any allocator may be the subject of `malloc failed`.
        let is_joined = head.ends_with(b"_") || tail.starts_with(b"_");
        return is_joined && !words(phrase).any(|word| word.contains("alloc"));
    }
    let names_status = |text| words(text).any(|word| STATUS_WORDS.contains(&word.as_str()));
    let ends_well = STATUS_ENDINGS.contains(&words(tail).collect::<String>().as_str());
    if !has_capital(&line[word.clone()]) {
        let begins_well = head.iter().all(|&byte| byte == b'_') || names_status(head);
        return !(begins_well && tail.iter().all(u8::is_ascii_digit));
    }
    // A status may go on with its detail, as `CUDNN_STATUS_NOT_SUPPORTED_SHAPE` does.
    let has_detail = names_status(&line[word.start..place.end]) && tail.starts_with(b"_");
    words(head).any(|word| DEALING_WORDS.contains(&word.as_str())) || !(ends_well || has_detail)
}

/// Whether it is one word of a kind that users choose as a name.
pub(crate) fn could_be_name(line: &[u8], place: &Range<usize>) -> bool {
    let phrase = &line[place.clone()];
    let is_plain = !has_capital(phrase) && !phrase.contains(&b' ');
    let is_qualified = line[..place.start].ends_with(b"::");
    (is_plain && !is_qualified) || phrase.eq_ignore_ascii_case(b"oom")
}

/// Whether it lies in the key of `key: true`, `'key': 30` or `KEY=1`.
pub(crate) fn is_setting(line: &[u8], place: &Range<usize>) -> bool {
    let key = widen(line, place, in_word);
    let rest = &line[key.end..];
    let gap = rest.iter().take_while(|byte| b"'\" :=.".contains(byte)).count();
    let (separator, value) = rest.split_at(gap);
    let is = |word: &str| {
        value.split_at_checked(word.len()).is_some_and(|(start, rest)| {
            start.eq_ignore_ascii_case(word.as_bytes())
                && rest.first().is_none_or(|&byte| !in_word(byte))
        })
    };
    let key = &line[key];
    let is_assigned = separator.iter().any(|byte| b":=".contains(byte))
        || memmem::find(separator, b"....").is_some();
    let is_key = !key.contains(&b' ') && (!has_capital(key) || separator == b"=");
    let is_figure = value.first().is_some_and(u8::is_ascii_digit) || is("none") || is("null");
    is_assigned && (is("true") || is("false") || (is_key && is_figure))
}

/// Whether it lies in the value of a setting such as `retry_on: ['OutOfMemoryError']`.
pub(crate) fn is_listed(line: &[u8], place: &Range<usize>) -> bool {
    let before = &line[place.start.saturating_sub(REACH)..place.start];
    memchr::memrchr2(b':', b'=', before).is_some_and(|at| {
        let end = at - usize::from(matches!(before[..at], [.., b'\'' | b'"']));
        let key = &before[widen(before, &(end..end), in_word).start..end];
        let value = before[at + 1..].trim_ascii_start();
        let is_value = matches!(value, [b'[' | b'\'' | b'"', ..]) || !value.contains(&b' ');
        is_value && key.contains(&b'_') && words(key).any(|word| LISTING_WORDS.contains(&&*word))
    })
}

/// Whether `line` has a negative number of nine or ten digits, as a 32-bit count that overflowed is.
pub(crate) fn has_wrapped_number(line: &[u8]) -> bool {
    memchr::memchr_iter(b'-', line).any(|at| {
        let digits = line[at + 1..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        matches!(digits, 9 | 10) && !line[..at].last().copied().is_some_and(in_word)
    })
}

/// Whether `line` has a number that no `i32` holds. Times in milliseconds are larger still.
pub(crate) fn has_count_past_32_bits(line: &[u8]) -> bool {
    let words = line.split(|&byte| !in_word(byte)).filter(|word| word.len() >= 10);
    let mut numbers = words.filter_map(|word| str::from_utf8(word).ok()?.parse::<u64>().ok());
    numbers.any(|number| (1 << 31..1 << 40).contains(&number))
}

/// The quoted parts of `line`, with their quotes. One that is never closed is none.
pub(crate) fn quotations(line: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let is_letter = |at: usize| line.get(at).is_some_and(u8::is_ascii_alphanumeric);
    let mut open: Option<usize> = None;
    memchr::memchr3_iter(b'\'', b'"', b'`', line).filter_map(move |at| {
        let before = at.wrapping_sub(1);
        match open {
            Some(start)
                if line[start] == line[at] && line[before] != b'\\' && !is_letter(at + 1) =>
            {
                open = None;
                return Some(start..at + 1);
            }
            // A letter before it makes an apostrophe, unless it is the `b` or `f` of a literal.
            None if !is_letter(before) || !is_letter(at.wrapping_sub(2)) => open = Some(at),
            _ => {}
        }
        None
    })
}

/// What stands before a quotation.
#[derive(PartialEq, Eq)]
pub(crate) enum Lead {
    /// `print(`: the quotation is source code.
    Call,
    /// `RuntimeError(` or `'message': `: it is the text of an error.
    Error,
    Other,
}

pub(crate) fn lead(line: &[u8], quotation: &Range<usize>) -> Lead {
    let before = &line[..quotation.start];
    let gap = before.iter().rev().take_while(|byte| b"'\" :=(f".contains(byte)).count();
    let (name, separator) = before.split_at(before.len() - gap);
    let name = &line[widen(line, &(name.len()..name.len()), in_word).start..name.len()];
    let last = words(name).last().unwrap_or_default();
    match separator {
        [b'('] | [b'(', b'f'] if !name.is_empty() && !has_capital(name) => Lead::Call,
        [b'(' | b'=' | b'\'' | b'"', ..] if ["error", "message", "msg"].contains(&&*last) => {
            Lead::Error
        }
        _ => Lead::Other,
    }
}
