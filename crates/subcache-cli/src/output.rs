//! Printing. Text from the store is never allowed to drive a terminal.

use std::fmt::Write;

use serde_json::Value;

/// Also the exit status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Success = 0,
    Miss = 1,
    Failure = 2,
}

/// A command's result in both forms.
pub struct Report {
    pub status: Status,
    pub lines: Vec<String>,
    pub json: String,
}

impl Report {
    pub fn line(text: impl ToString, json: Value) -> Self {
        Self { status: Status::Success, lines: vec![text.to_string()], json: json.to_string() }
    }
}

/// Control characters, and those that reorder text.
fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

/// Writes active characters as JSON escapes, which leaves a one-line JSON text's value the same.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match is_active(c) {
            true => {
                write!(escaped, "\\u{:04x}", u32::from(c)).expect("writing to a string cannot fail")
            }
            false => escaped.push(c),
        }
    }
    escaped
}

/// In valid JSON these stand only between tokens.
pub fn on_one_line(json: &str) -> String {
    json.replace(['\r', '\n', '\t'], " ")
}

/// Pads each column but the last to its widest cell.
pub fn table<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let padded =
            row[..N - 1].iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        padded.collect::<String>() + &row[N - 1]
    };
    rows.iter().map(line).collect()
}
