//! Reads the sizes that a message states.

use std::collections::BTreeMap;

use crate::format::Figure;
use crate::phrase::fold;

/// A smaller number with no unit is taken for a status or a count, as in `allocate: 2`.
const LEAST_BARE_REQUEST: u64 = 1 << 12;
/// A number before one of these words is no size, as in `allocate 8192 tokens`.
const COUNTED: [&str; 8] =
    ["blocks", "elements", "entries", "floats", "items", "pages", "rows", "tokens"];

/// The words around a size, such as `tried to allocate {}`.
pub(crate) struct Template {
    figure: Figure,
    before: String,
    after: String,
    /// Written `{bytes}`: a bare number counts as a size.
    unit_optional: bool,
}

impl Template {
    pub(crate) fn parse(figure: Figure, text: &str) -> Result<Self, String> {
        let bare = text.split_once("{bytes}");
        let (before, after) = bare
            .or_else(|| text.split_once("{}"))
            .ok_or_else(|| format!("the size pattern {text:?} needs a {{}} or a {{bytes}}"))?;
        Ok(Self { figure, before: fold(before), after: fold(after), unit_optional: bare.is_some() })
    }

    fn takes(&self, quantity: &Quantity) -> bool {
        let plausible = self.figure != Figure::Requested || quantity.bytes >= LEAST_BARE_REQUEST;
        quantity.has_unit || (self.unit_optional && plausible)
    }
}

/// A number in a line, with its unit if it has one.
struct Quantity {
    bytes: u64,
    /// The value of its last digit, in bytes.
    precision: u64,
    has_unit: bool,
    /// The length of its text.
    length: usize,
}

impl Quantity {
    /// Reads the one that `text` starts with. All units are binary, as allocators mean them.
    fn parse(text: &str) -> Option<Self> {
        let number = &text[..number_length(text.as_bytes())];
        let after = text[number.len()..]
            .trim_start_matches(|c: char| c.is_whitespace() || matches!(c, '[' | ']'));
        let word = &after[..after.bytes().take_while(u8::is_ascii_alphabetic).count()];
        // Kubernetes writes `4Ti`, whereas `1080 Ti` is a card.
        let apart = number.len() + after.len() < text.len();
        let unit = unit_size(word).filter(|_| !(apart && word == "Ti"));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let counts = COUNTED.iter().any(|counted| counted.eq_ignore_ascii_case(word));
        if unit.is_none() && (counts || !fraction.is_empty()) {
            return None;
        }
        let digits = match whole.strip_prefix("0x") {
            Some(hex) => u128::from_str_radix(hex, 16),
            None => format!("{}{fraction}", whole.replace(',', "")).parse(),
        }
        .ok()?;
        let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        let unit_bytes = u128::from(unit.unwrap_or(1));
        Some(Self {
            bytes: (digits.checked_mul(unit_bytes)? / scale).try_into().ok()?,
            precision: (unit_bytes / scale).max(1) as u64,
            has_unit: unit.is_some(),
            length: unit.map_or(number.len(), |_| text.len() - after.len() + word.len()),
        })
    }

    /// Whether this is `rounded` given more exactly.
    fn refines(&self, rounded: &Self) -> bool {
        self.precision == 1 && self.bytes.abs_diff(rounded.bytes) < rounded.precision
    }
}

/// The length of the `1,234.5` or `0x4d2` that `text` starts with.
fn number_length(text: &[u8]) -> usize {
    if let Some(hex) = text.strip_prefix(b"0x") {
        return 2 + hex.iter().take_while(|byte| byte.is_ascii_hexdigit()).count();
    }
    let digits = |at: usize| text[at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let mut end = digits(0);
    while text.get(end) == Some(&b',') && digits(end + 1) == 3 {
        end += 4;
    }
    if text.get(end) == Some(&b'.') && digits(end + 1) > 0 {
        end += 1 + digits(end + 1);
    }
    end
}

fn unit_size(word: &str) -> Option<u64> {
    let word = word.to_ascii_lowercase();
    if matches!(word.as_str(), "b" | "byte" | "bytes") {
        return Some(1);
    }
    let (prefix, rest) = word.split_at_checked(1)?;
    let power = "kmgtpe".find(prefix)? + 1;
    matches!(rest, "" | "b" | "i" | "ib" | "bytes").then_some(1 << (10 * power))
}

/// The sizes that a failure states, in bytes.
#[derive(Default)]
pub(crate) struct Sizes(BTreeMap<Figure, u64>);

impl Sizes {
    /// The first statement of each figure in `passage` counts, unless a later one is more exact.
    pub(crate) fn stated(templates: &[Template], passage: &str) -> Self {
        let mut found = BTreeMap::<Figure, Quantity>::new();
        for (figure, quantity) in passage.lines().flat_map(|line| statements(templates, line)) {
            if let Some(figure) = figure
                && found.get(&figure).is_none_or(|first| quantity.refines(first))
            {
                found.insert(figure, quantity);
            }
        }
        let mut failures = passage
            .lines()
            .take(1)
            .chain(passage.lines().filter(|line| fold(line).contains("fail")));
        if let Some(quantity) = failures.find_map(|line| only_size(templates, line)) {
            found.entry(Figure::Requested).or_insert(quantity);
        }
        found.into_iter().map(|(figure, quantity)| (figure, quantity.bytes)).collect()
    }

    pub(crate) fn get(&self, figure: Figure) -> Option<u64> {
        self.0.get(&figure).copied()
    }
}

impl FromIterator<(Figure, u64)> for Sizes {
    fn from_iter<I: IntoIterator<Item = (Figure, u64)>>(figures: I) -> Self {
        Self(figures.into_iter().collect())
    }
}

/// The one size that no template explains, on a line about an allocation.
fn only_size(templates: &[Template], line: &str) -> Option<Quantity> {
    let mut unexplained = statements(templates, line).into_iter().filter(|(f, _)| f.is_none());
    let (_, only) = unexplained.next()?;
    (fold(line).contains("alloc") && unexplained.next().is_none()).then_some(only)
}

/// The sizes in `line`, each with the figure of the template that has the most words around it.
fn statements(templates: &[Template], line: &str) -> Vec<(Option<Figure>, Quantity)> {
    let folded = fold(line);
    let mut found = Vec::<(Option<Figure>, Quantity)>::new();
    let (mut rest, mut position, mut last_end) = (line, 0, None);
    while let Some(at) = rest.find(|c: char| c.is_ascii_digit()) {
        // The `7B` of `Qwen2-7B` is part of a name.
        let prefix = &line[..line.len() - rest.len() + at];
        let in_name = prefix.trim_end_matches(['-', '_']).ends_with(char::is_alphanumeric);
        let quantity = Quantity::parse(&rest[at..]);
        let end =
            at + quantity.as_ref().map_or(number_length(&rest.as_bytes()[at..]), |q| q.length);
        let start = position + fold(&rest[..at]).len();
        position = start + fold(&rest[at..end]).len();
        rest = &rest[end..];
        let Some(quantity) = quantity else { continue };
        let (before, after) = (&folded[..start], &folded[position..]);
        // As in `1.50 GiB (1610612736 bytes)`.
        let restates =
            |(_, last): &mut (_, Quantity)| last_end == Some(start) && quantity.refines(last);
        let restated = found.pop_if(restates).map(|(figure, _)| figure);
        let fitting = templates.iter().filter(|template| {
            template.takes(&quantity)
                && before.ends_with(&template.before)
                && after.starts_with(&template.after)
        });
        let best = fitting.max_by_key(|template| template.before.len() + template.after.len());
        let figure = restated.flatten().or(best.map(|template| template.figure));
        let named = before.ends_with("size") || before.ends_with("bytes");
        let is_size = if quantity.has_unit {
            !in_name
        } else {
            named && quantity.bytes >= LEAST_BARE_REQUEST
        };
        if figure.is_some() || is_size {
            found.push((figure, quantity));
            last_end = Some(position);
        }
    }
    found
}
