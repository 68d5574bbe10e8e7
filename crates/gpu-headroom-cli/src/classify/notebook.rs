//! What a Jupyter notebook printed and raised. Its code, prose and pictures are no evidence.

use std::io::Read;

use serde::Deserialize;

/// How many bytes it takes to know a notebook.
pub(super) const HEAD: u64 = 4 << 10;

#[derive(Deserialize)]
struct Notebook {
    cells: Vec<Cell>,
}

#[derive(Deserialize)]
struct Cell {
    execution_count: Option<u64>,
    #[serde(default)]
    outputs: Vec<Output>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Output {
    text: Option<Text>,
    ename: Option<String>,
    evalue: String,
    traceback: Vec<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Text {
    Whole(String),
    Lines(Vec<String>),
}

/// Whether a file that starts with `head` is one. Jupyter, Colab and Kaggle order its keys apart.
pub(super) fn begins(head: &[u8]) -> bool {
    let has = |key: &[u8]| head.windows(key.len()).any(|window| window == key);
    head.trim_ascii_start().strip_prefix(b"{").is_some_and(|rest| {
        let starts = |key: &[u8]| rest.trim_ascii_start().starts_with(key);
        (starts(b"\"cells\"") && (has(b"\"cell_type\"") || has(b"\"outputs\"") || has(b"nbformat")))
            || starts(b"\"nbformat")
            || (starts(b"\"metadata\"") && (has(b"\"kernelspec\"") || has(b"\"language_info\"")))
    })
}

/// The outputs as one log, in the order in which their cells ran.
pub(super) fn outputs(file: impl Read) -> serde_json::Result<String> {
    let Notebook { mut cells } = serde_json::from_reader(file)?;
    // A cell has no count if the kernel died in it.
    cells.sort_by_key(|cell| cell.execution_count.unwrap_or(u64::MAX));
    let outputs = cells.into_iter().flat_map(|cell| cell.outputs);
    Ok(outputs.map(|output| output.into_log() + "\n").collect())
}

impl Output {
    fn into_log(self) -> String {
        let (traceback, value) = (self.traceback.join("\n"), self.evalue);
        match (self.ename, self.text) {
            (Some(_), _) if traceback.contains("most recent call last") => traceback,
            // Editors report a dead kernel as an error with only a traceback.
            (Some(name), _) if value.is_empty() && !traceback.contains(&name) => traceback,
            (Some(name), _) => {
                format!("Traceback (most recent call last):\n{name}: {value}\n{traceback}")
            }
            (None, Some(Text::Whole(text))) => text,
            (None, Some(Text::Lines(lines))) => lines.concat(),
            (None, None) => String::new(),
        }
    }
}
