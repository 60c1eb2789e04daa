//! Everything that fleetctl prints goes through here, so that devices' text is escaped and a
//! closed pipe ends the command quietly.

use crate::sys::text;
use anyhow::Result;
use comfy_table::{ColumnConstraint, Width, presets};
use serde::Serialize;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

/// One device's long text must not make every row as wide.
const MAX_CELL_BYTES: usize = 80;
const GAP: u16 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Wide,
    Json,
}

#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct PipeClosed;

/// Prints lines to standard output. Any control character but the line end is spelt out.
pub fn print(lines: impl Display) -> Result<()> {
    let lines = lines.to_string();
    let escaped: String =
        lines.split('\n').flat_map(|line| [text::escape(line), "\n".into()]).collect();
    match io::stdout().write_all(escaped.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(PipeClosed.into()),
        written => Ok(written?),
    }
}

/// A remark on standard error, where it can't disturb a script.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", text::escape(&line.to_string()));
}

pub fn json(value: &impl Serialize) -> Result<()> {
    print(text::escape_json(&serde_json::to_string_pretty(value)?))
}

pub fn json_line(value: &impl Serialize) -> Result<()> {
    print(text::escape_json(&serde_json::to_string(value)?))
}

/// Columns without borders, like kubectl's.
pub struct Table {
    header: Vec<&'static str>,
    rows: Vec<Vec<String>>,
    /// Set by the first printing, so that rows printed later line up.
    widths: Option<Vec<u16>>,
}

impl Table {
    pub fn new(header: &[&'static str]) -> Self {
        Self { header: header.to_vec(), rows: Vec::new(), widths: None }
    }

    /// Cells past the header's are left out, and an empty one shows as `-`.
    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let columns = self.header.len();
        let cells = cells.into_iter().take(columns).enumerate().map(|(index, cell)| match cell {
            _ if cell.is_empty() => "-".into(),
            _ if index + 1 == columns => text::escape(&cell).into_owned(),
            _ => text::escape(&text::shorten(&cell, MAX_CELL_BYTES)).into_owned(),
        });
        self.rows.push(cells.collect());
    }

    /// The rows added since the last call, under the header if this is the first.
    pub fn render(&mut self) -> String {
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

    pub fn print(&mut self) -> Result<()> {
        if self.rows.is_empty() { Ok(()) } else { print(self.render()) }
    }

    /// Prints the table, or says why it is empty.
    pub fn print_or(&mut self, if_empty: impl Display) -> Result<()> {
        if self.rows.is_empty() {
            note(if_empty);
        }
        self.print()
    }
}

pub fn join(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

/// A span in its one largest useful unit: `90s`, `12m`, `30h`, `4d`.
pub fn span(span: Duration) -> String {
    match span.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn age(then: SystemTime, now: SystemTime) -> String {
    span(now.duration_since(then).unwrap_or_default())
}

pub fn size(mib: u64) -> String {
    if mib < 1024 { format!("{mib} MiB") } else { format!("{:.1} GiB", mib as f64 / 1024.0) }
}

pub fn bytes(count: u64) -> String {
    if count < 10 << 20 { format!("{} KiB", count.div_ceil(1024)) } else { size(count >> 20) }
}

pub fn share(part: u64, whole: u64) -> String {
    if whole == 0 { String::new() } else { format!("{:.0}%", part as f64 * 100.0 / whole as f64) }
}

/// `1 device`, `2 devices`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// `3 devices (a, b, c)`, naming only the first few.
pub fn devices(ids: &[impl Display]) -> String {
    const NAMED: usize = 8;
    let names: Vec<String> = ids.iter().take(NAMED).map(ToString::to_string).collect();
    let more = if ids.len() > NAMED { ", …" } else { "" };
    match ids.len() {
        0 => "no device".into(),
        all => format!("{} ({}{more})", count(all, "device"), names.join(", ")),
    }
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
