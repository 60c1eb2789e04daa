//! Everything that fleetctl prints goes through here, so that devices' text is escaped and a
//! closed pipe ends the command quietly.

pub(crate) use crate::sys::text::{bytes, mebibytes as size};

use crate::control::spreadsheet;
use crate::sys::{clock, text};
use anyhow::Result;
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use comfy_table::{ColumnConstraint, Width, presets};
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// One device's long text must not make every row as wide.
const MAX_CELL_BYTES: usize = 80;
const GAP: u16 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Wide,
    Json,
    Csv,
}

impl Format {
    /// Whether it has every column, in full.
    pub(crate) fn is_wide(self) -> bool {
        matches!(self, Self::Wide | Self::Csv)
    }
}

/// The formats of a command whose output is no table.
pub(crate) fn no_listing() -> impl TypedValueParser<Value = Format> {
    PossibleValuesParser::new(["table", "wide", "json"])
        .try_map(|word| Format::from_str(&word, false))
}

#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub(crate) struct PipeClosed;

static IS_KEPT_FOR_JSON: AtomicBool = AtomicBool::new(false);

/// From now on, all else goes to standard error.
pub(crate) fn keep_for_json() {
    IS_KEPT_FOR_JSON.store(true, Ordering::Relaxed);
}

/// Prints lines to standard output. Any control character but the line end is spelt out.
pub(crate) fn print(lines: impl Display) -> Result<()> {
    let lines = lines.to_string();
    match IS_KEPT_FOR_JSON.load(Ordering::Relaxed) {
        true => lines.split('\n').for_each(note),
        false => write(&lines)?,
    }
    Ok(())
}

fn write(lines: &str) -> Result<()> {
    let escaped: String =
        lines.split('\n').flat_map(|line| [text::escape(line), "\n".into()]).collect();
    write_bytes(escaped.as_bytes())
}

fn write_bytes(bytes: &[u8]) -> Result<()> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(PipeClosed.into()),
        written => Ok(written?),
    }
}

/// A remark on standard error, where it can't disturb a script.
pub(crate) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", text::escape(&line.to_string()));
}

pub(crate) fn json(value: &impl Serialize) -> Result<()> {
    write(&text::escape_json(&serde_json::to_string_pretty(value)?))
}

pub(crate) fn json_line(value: &impl Serialize) -> Result<()> {
    write(&text::escape_json(&serde_json::to_string(value)?))
}

/// Columns without borders, like kubectl's.
pub(crate) struct Table {
    header: Vec<&'static str>,
    rows: Vec<Vec<String>>,
    /// Set by the first printing, so that rows printed later line up.
    widths: Option<Vec<u16>>,
    is_csv: bool,
}

impl Table {
    pub(crate) fn new(header: &[&'static str]) -> Self {
        Self::listing(Format::Table, header)
    }

    pub(crate) fn listing(format: Format, header: &[&'static str]) -> Self {
        Self {
            header: header.to_vec(),
            rows: Vec::new(),
            widths: None,
            is_csv: format == Format::Csv,
        }
    }

    /// Cells past the header's are left out, and an empty one shows as `-`.
    pub(crate) fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let columns = self.header.len();
        let cells = cells.into_iter().take(columns).enumerate().map(|(index, cell)| match cell {
            _ if self.is_csv => cell,
            _ if cell.is_empty() => "-".into(),
            _ if index + 1 == columns => text::escape(&cell).into_owned(),
            _ => text::escape(&text::shorten(&cell, MAX_CELL_BYTES)).into_owned(),
        });
        self.rows.push(cells.collect());
    }

    /// The rows added since the last call, under the header if this is the first.
    pub(crate) fn render(&mut self) -> String {
        if self.rows.is_empty() {
            return String::new();
        }
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING);
        if self.widths.is_none() {
            table.set_header(&self.header);
        }
        table.add_rows(self.rows.drain(..));
        let widths = self.widths.get_or_insert_with(|| table.column_max_content_widths());
        for (column, width) in table.column_iter_mut().zip(widths) {
            column.set_padding((0, GAP));
            column.set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(
                width.saturating_add(GAP),
            )));
        }
        table.trim_fmt()
    }

    pub(crate) fn print(&mut self) -> Result<()> {
        if self.is_csv {
            let header = self
                .widths
                .replace(Vec::new())
                .is_none()
                .then(|| self.header.iter().map(ToString::to_string).collect());
            return write_bytes(&spreadsheet::write(
                header.into_iter().chain(self.rows.drain(..)),
            )?);
        }
        if self.rows.is_empty() { Ok(()) } else { print(self.render()) }
    }

    /// Prints the table, or says why it is empty.
    pub(crate) fn print_or(&mut self, if_empty: impl Display) -> Result<()> {
        if self.rows.is_empty() {
            note(if_empty);
        }
        self.print()
    }
}

/// Spaces out the lines of progress in a log, since a large fleet's counts change all the time.
pub(crate) struct Throttle<K>(BTreeMap<K, (String, Instant)>);

impl<K> Default for Throttle<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Throttle<K> {
    /// Whether to print `line` about `key` now. One that `is_final` is not held back.
    pub(crate) fn is_due(&mut self, key: K, line: &str, is_final: bool) -> bool {
        let is_due = self.0.get(&key).is_none_or(|(shown, at)| {
            shown != line && (is_final || at.elapsed() > Duration::from_secs(1))
        });
        if is_due {
            self.0.insert(key, (line.into(), Instant::now()));
        }
        is_due
    }
}

pub(crate) fn join(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

pub(crate) fn age(then: SystemTime, now: SystemTime) -> String {
    match now.duration_since(then) {
        // The server's clock has been put back since.
        Err(ahead) if ahead.duration() > Duration::from_mins(1) => "unknown".into(),
        age => text::span(age.unwrap_or_default()),
    }
}

/// A generation or a version, which is usually the server's time at its writing.
pub(crate) fn timestamp(millis: u64) -> String {
    clock::rfc3339(UNIX_EPOCH + Duration::from_millis(millis))
}

pub(crate) fn progress(done: u64, total: u64) -> String {
    format!("{} of {}", bytes(done), bytes(total))
}

pub(crate) fn share(part: u64, whole: u64) -> String {
    if whole == 0 { String::new() } else { format!("{:.0}%", part as f64 * 100.0 / whole as f64) }
}

/// `word`, or `word: reason`.
pub(crate) fn with_reason(word: impl Display, reason: Option<&str>) -> String {
    reason.map_or_else(|| word.to_string(), |reason| format!("{word}: {reason}"))
}

/// `1 device`, `2 devices`.
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(crate) fn devices(ids: &[impl Display]) -> String {
    text::counted(ids, "device")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_rows_line_up_with_the_first() {
        let mut table = Table::new(&["DEVICE", "NOTE"]);
        table.row(["a".into(), "two\nlines".into(), "extra".into()]);
        assert_eq!(table.render(), "DEVICE   NOTE\na        two\\nlines");
        table.row(["b".into(), String::new()]);
        assert_eq!(table.render(), "b        -");
    }
}
