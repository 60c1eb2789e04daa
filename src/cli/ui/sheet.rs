//! The layout of `describe`.

use super::output::{self, Table};
use crate::sys::text;
use anyhow::Result;
use std::fmt::{Display, Write};

/// Named values, one under another.
#[derive(Default)]
pub(crate) struct Sheet(String);

impl Sheet {
    /// Left out if empty.
    pub(crate) fn field(&mut self, name: &str, value: impl Display) {
        let value = value.to_string();
        if !value.is_empty() {
            self.list(name, [value]);
        }
    }

    pub(crate) fn list(&mut self, name: &str, values: impl IntoIterator<Item = String>) {
        let mut values = values.into_iter();
        let first = values.next().unwrap_or_else(|| "none".into());
        let _ = writeln!(self.0, "{:<14}{}", format!("{name}:"), text::escape(&first));
        for value in values {
            let _ = writeln!(self.0, "{:<14}{}", "", text::escape(&value));
        }
    }

    pub(crate) fn table(&mut self, name: &str, mut table: Table) {
        self.block(name, &table.render());
    }

    pub(crate) fn block(&mut self, name: &str, lines: &str) {
        if lines.is_empty() {
            return self.list(name, []);
        }
        let _ = writeln!(self.0, "{name}:\n  {}", lines.replace('\n', "\n  "));
    }

    pub(crate) fn print(self) -> Result<()> {
        output::print(self.0.trim_end())
    }
}
