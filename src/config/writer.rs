//! Writes TOML, for configs and saved contexts.

use crate::sys::secret::{HIDDEN, Secret, Secrets};
use std::fmt::{Display, Write};
use std::path::Path;
use toml_writer::{ToTomlKey, ToTomlValue};

/// Writes TOML a line at a time, quoting whatever needs it.
pub struct TomlWriter {
    text: String,
    secrets: Secrets,
}

impl TomlWriter {
    pub fn new(secrets: Secrets) -> Self {
        Self { text: String::new(), secrets }
    }

    pub fn secrets(&self) -> Secrets {
        self.secrets
    }

    pub fn section(&mut self, name: &'static str) {
        let gap = if self.text.is_empty() { "" } else { "\n" };
        let _ = writeln!(self.text, "{gap}[{name}]");
    }

    pub fn text(&mut self, key: &str, value: impl Display) {
        self.line(key, &value.to_string().to_toml_value());
    }

    pub fn boolean(&mut self, key: &str, value: bool) {
        self.line(key, &value.to_toml_value());
    }

    pub fn number(&mut self, key: &str, value: u8) {
        self.line(key, &value.to_toml_value());
    }

    pub fn path(&mut self, key: &str, path: &Path) {
        self.text(key, path.display());
    }

    pub fn secret(&mut self, key: &str, secret: &Secret) {
        self.text(key, if self.secrets == Secrets::Included { secret.expose() } else { HIDDEN });
    }

    pub fn list(&mut self, key: &str, items: impl IntoIterator<Item = impl Display>) {
        let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
        self.line(key, &items.to_toml_value());
    }

    fn line(&mut self, key: &str, value: &str) {
        let _ = writeln!(self.text, "{} = {value}", key.to_toml_key());
    }

    pub fn finish(self) -> String {
        self.text
    }
}
