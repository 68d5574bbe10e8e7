//! What it takes for a phrase of a rule to match.

use crate::automaton::Automaton;

/// What must stand next to one end of a phrase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Edge {
    /// The end of a word.
    Word,
    /// A number, written `#`.
    Number,
    /// More of the same word, written `*`.
    Letter,
    /// A colon, written `:`.
    Colon,
    /// No more letters or digits on the line, written `^` or `$`.
    End,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Phrase {
    /// The first byte of each letter and digit, in lower case. Leaving out the others keeps the
    /// automaton small, and lets it pass over most stray bytes.
    pub(crate) key: Vec<u8>,
    /// The letters and digits in full, if the key does not hold them whole.
    wide: Option<String>,
    /// How many numbers it has, so that `507015` does not match `50.7015`.
    numbers: usize,
    /// Whether one of them is negative, so that `exit code -9` does not match `exit code 9`.
    negative: bool,
    /// Whether one of them is a power, so that `2^31` does not match `2.31`.
    power: bool,
    before: Edge,
    after: Edge,
}

/// The letters and digits of `text`, in lower case.
pub(crate) fn fold(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase()).collect()
}

impl Phrase {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let letters = fold(text);
        let key: Vec<_> = letters.bytes().filter(|&byte| !continues_letter(byte)).collect();
        if key.is_empty() {
            return Err(format!("the phrase {text:?} has no letter or digit"));
        }
        let edge = |end: Option<u8>| match end {
            Some(b'#') => Edge::Number,
            Some(b'*') => Edge::Letter,
            Some(b':') => Edge::Colon,
            Some(b'^' | b'$') => Edge::End,
            _ => Edge::Word,
        };
        let (before, after) = (edge(text.bytes().next()), edge(text.bytes().next_back()));
        let wide = (!letters.is_ascii()).then_some(letters);
        Ok(Self {
            key,
            wide,
            numbers: count_numbers(text.as_bytes()),
            negative: has_negative(text.as_bytes()),
            power: has_power(text.as_bytes()),
            before,
            after,
        })
    }

    /// Where the phrase starts, given that its key ends at `end`, if it is really there.
    pub(crate) fn confirm(
        &self,
        automaton: &Automaton,
        line: &[u8],
        mut end: usize,
    ) -> Option<usize> {
        if self.wide.is_some() {
            end += line[end..].iter().take_while(|&&byte| continues_letter(byte)).count();
        }
        if !self.after.fits(is_boundary(line, end), line[end..].iter()) {
            return None;
        }
        let mut start = end - self.key.len();
        let mut missing = line[start..end].iter().filter(|&&byte| automaton.skips(byte)).count();
        while missing > 0 {
            start -= 1;
            missing -= usize::from(!automaton.skips(line[start]));
        }
        let begins_word = is_boundary(line, start) || is_contraction(&line[start..]);
        let fits = self.before.fits(begins_word, line[..start].iter().rev());
        (fits && self.is_spelled(&line[start..end])).then_some(start)
    }

    /// Whether `text`, which has the key, also has what the key leaves out.
    fn is_spelled(&self, text: &[u8]) -> bool {
        (self.numbers == 0 || self.numbers == count_numbers(text))
            && (!self.negative || has_negative(text))
            && (!self.power || has_power(text))
            && self.wide.as_ref().is_none_or(|wide| *wide == fold(&String::from_utf8_lossy(text)))
    }
}

impl Edge {
    /// `outward` is the text beyond this edge, nearest byte first.
    fn fits<'a>(self, at_boundary: bool, mut outward: impl Iterator<Item = &'a u8>) -> bool {
        match self {
            Self::Word => at_boundary,
            Self::Letter => outward.next().is_some_and(u8::is_ascii_alphabetic),
            Self::Colon => outward.find(|&&byte| byte != b' ') == Some(&b':'),
            Self::End => !outward.any(u8::is_ascii_alphanumeric),
            Self::Number => {
                let mut near = outward.take(5);
                near.find(|byte| byte.is_ascii_alphanumeric()).is_some_and(u8::is_ascii_digit)
            }
        }
    }
}

/// Whether `byte` is one of those after the first in a character of UTF-8.
fn continues_letter(byte: u8) -> bool {
    matches!(byte, 0x80..0xc0)
}

/// Whether `text` starts with the `n't` of `doesn't`, which counts as a word of its own.
fn is_contraction(text: &[u8]) -> bool {
    text.starts_with(b"n't") || text.starts_with("n’t".as_bytes())
}

fn has_negative(text: &[u8]) -> bool {
    text.windows(3).any(|w| matches!(w, [b' ' | b':' | b'=' | b'(' | b'[', b'-', b'0'..=b'9']))
}

fn has_power(text: &[u8]) -> bool {
    text.windows(2).any(|w| matches!(w, [b'0'..=b'9', b'^'] | b"**" | b"<<"))
}

fn count_numbers(text: &[u8]) -> usize {
    text.split(|byte| !byte.is_ascii_digit()).filter(|digits| !digits.is_empty()).count()
}

/// Whether a word or a number ends just before `at`. The humps of `camelCase` are words.
fn is_boundary(line: &[u8], at: usize) -> bool {
    match line.split_at(at) {
        // An escaped line end or colour, as in a log that holds JSON.
        ([.., b'\\', b'n' | b'r' | b't'] | [.., b'0'..=b'9', b'm'], _) => true,
        ([.., b'A'..=b'Z'], [b'A'..=b'Z', b'a'..=b'z', ..]) => true,
        ([.., b'a'..=b'z'], [b'a'..=b'z', ..])
        | ([.., b'A'..=b'Z'], [b'a'..=b'z' | b'A'..=b'Z', ..])
        | ([.., b'0'..=b'9'] | [.., b'0'..=b'9', b'.'], [b'0'..=b'9', ..])
        | ([.., b'0'..=b'9'], [b'.', b'0'..=b'9', ..])
        | ([.., b'0'], [b'x', b'0'..=b'9' | b'a'..=b'f' | b'A'..=b'F', ..]) => false,
        _ => true,
    }
}
