//! Turns a record of a JSON log into the lines that a plain log would have had.

use std::fmt::Write;

use serde_json::{Map, Value};

/// A key that has one of these holds what was logged. Other strings are settings or samples.
const MESSAGE_KEYS: [&str; 14] = [
    "cause", "detail", "err", "event", "exc", "line", "log", "message", "msg", "reason", "stack",
    "status", "text", "trace",
];
const LEVEL_KEYS: [&str; 3] = ["level", "levelname", "severity"];

/// The plain form of `line`, if it is a JSON object with a message.
pub(crate) fn unfold(line: &[u8]) -> Option<String> {
    let [b'{', b'"', .., b'}'] = line.trim_ascii() else { return None };
    let record: Map<String, Value> = serde_json::from_slice(line).ok()?;
    let mut parts = Parts::default();
    record.iter().for_each(|(key, value)| parts.add(key, value, false));
    let Parts { prefix, messages, tracebacks, figures } = parts;
    if messages.is_empty() && tracebacks.is_empty() {
        return None;
    }
    let mut text = String::new();
    for line in messages.iter().chain(&tracebacks).flat_map(|message| message.lines()) {
        text.extend([&prefix, line, "\n"]);
    }
    Some(if figures.is_empty() { text } else { text + &prefix + &figures })
}

#[derive(Default)]
struct Parts<'a> {
    /// The level and the rank, if they change how a line is read.
    prefix: String,
    messages: Vec<&'a str>,
    tracebacks: Vec<&'a str>,
    figures: String,
}

impl<'a> Parts<'a> {
    /// `in_message` is whether `value` lies within a key that holds what was logged.
    fn add(&mut self, key: &str, value: &'a Value, in_message: bool) {
        let key = key.to_ascii_lowercase();
        let is_message = in_message || MESSAGE_KEYS.iter().any(|part| key.contains(part));
        match value {
            Value::String(level) if LEVEL_KEYS.contains(&key.as_str()) => {
                if level.starts_with(['W', 'w', 'D', 'd', 'I', 'i']) {
                    _ = write!(self.prefix, "[{level}] ");
                }
            }
            Value::String(text) if text.contains("most recent call last") => {
                self.tracebacks.push(text);
            }
            Value::String(text) => self.messages.extend(is_message.then_some(text.as_str())),
            Value::Number(rank) if key == "rank" => _ = write!(self.prefix, "[rank{rank}] "),
            Value::Number(_) | Value::Bool(_) => _ = write!(self.figures, "{key}={value} "),
            Value::Array(items) => items.iter().for_each(|item| self.add(&key, item, in_message)),
            Value::Object(fields) => {
                let is_error = in_message || key.contains("err") || key.contains("exc");
                fields.iter().for_each(|(key, value)| self.add(key, value, is_error));
            }
            Value::Null => {}
        }
    }
}
