//! TOML into the document tree. Errors never quote the line, which may hold a password.

use super::{Node, Place, Problem, Value};
use crate::sys::text;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use toml::de::{DeTable, DeValue};

pub fn read_toml(path: &Path) -> Result<Node, Problem> {
    parse_toml(path, &read_source(path)?)
}

pub fn read_source(path: &Path) -> Result<String, Problem> {
    text::read(path).map_err(|error| Place::whole(path).problem(unreadable(&error)))
}

fn unreadable(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::NotFound => "no such file; create it, or name another".into(),
        ErrorKind::IsADirectory => "this is a folder; name a file in it".into(),
        ErrorKind::PermissionDenied => "permission denied; let this user read the file".into(),
        _ => error.to_string(),
    }
}

/// Parses `source`, which `file` names in messages.
pub fn parse_toml(file: &Path, source: &str) -> Result<Node, Problem> {
    let source = plain_indentation(source);
    let lines = Lines {
        source: &source,
        file: file.into(),
        ends: source.match_indices('\n').map(|(at, _)| at).collect(),
    };
    let table = DeTable::parse(&source).map_err(|error| lines.syntax_error(&error))?;
    Ok(Node { value: lines.table(table.get_ref())?, place: Place::whole(file) })
}

/// Text copied from a web page is often indented with no-break spaces, which TOML refuses. Files
/// with multi-line strings are left alone, since there the indentation is content.
fn plain_indentation(source: &str) -> String {
    if source.contains("\"\"\"") || source.contains("'''") {
        return source.to_owned();
    }
    let blank = |c: char| c.is_whitespace() || c == '\u{200b}' || c == '\u{feff}';
    source.lines().flat_map(|line| [line.trim_matches(blank), "\n"]).collect()
}

struct Lines<'a> {
    source: &'a str,
    file: Arc<Path>,
    ends: Vec<usize>,
}

impl Lines<'_> {
    fn place(&self, offset: usize) -> Place {
        Place { file: self.file.clone(), line: self.ends.partition_point(|end| *end < offset) + 1 }
    }

    fn table(&self, table: &DeTable<'_>) -> Result<Value, Problem> {
        let entries = table.iter().map(|(key, value)| {
            Ok((key.get_ref().to_string(), self.node(value, key.span().start)?))
        });
        entries.collect::<Result<_, _>>().map(Value::Table)
    }

    fn node(&self, value: &toml::Spanned<DeValue<'_>>, offset: usize) -> Result<Node, Problem> {
        let place = self.place(offset);
        let value = match value.get_ref() {
            DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                return Err(place.problem("this value is not UTF-8; save the file as UTF-8"));
            }
            DeValue::String(text) => Value::Scalar(text.to_string()),
            DeValue::Table(table) => self.table(table)?,
            DeValue::Array(items) => {
                let nodes = items.iter().map(|item| self.node(item, item.span().start));
                Value::List(nodes.collect::<Result<_, _>>()?)
            }
            _ => Value::Scalar(self.source.get(value.span()).unwrap_or_default().to_owned()),
        };
        Ok(Node { value, place })
    }

    fn syntax_error(&self, error: &toml::de::Error) -> Problem {
        let place = self.place(error.span().map_or(0, |span| span.start));
        let line = self.source.lines().nth(place.line - 1).unwrap_or_default();
        let cause = error.message();
        place.problem(match advice(line, cause) {
            Some(fix) => format!("not valid TOML ({cause}); {fix}"),
            None => format!("not valid TOML: {cause}"),
        })
    }
}

/// The usual reasons why a line that looks right isn't TOML.
fn advice(line: &str, cause: &str) -> Option<String> {
    let (key, value) = line.split_once('=').map_or((line, None), |(k, v)| (k, Some(v.trim())));
    let key = key.trim();
    let label_like = key.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    let fix = if line.starts_with("//") || line.starts_with(';') {
        "comments start with #"
    } else if line.starts_with("```") {
        "remove the ``` lines that came with the pasted text"
    } else if value.is_some() && label_like && key.contains('/') {
        return Some(format!("a key with / needs quotes: {} = …", text::quote(key)));
    } else if line.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones"
    } else if line.contains(['\u{a0}', '\u{200b}', '\u{202f}']) {
        "this line has a no-break or zero-width space; retype it"
    } else if line.contains('\0') {
        "the file holds zero bytes, as after a power cut; restore it"
    } else if cause.contains("extend") || (cause.contains("duplicate") && key.contains('.')) {
        "set each key once, and put quotes around a key with dots"
    } else if cause.contains("duplicate") {
        "each key and [section] may appear only once, and an unquoted a.b takes up the key a"
    } else if cause.contains("escape") {
        "put text with a backslash in 'single quotes'"
    } else if value.is_none() && line.contains(':') && !line.starts_with(['"', '[']) {
        "write key = \"value\", with = rather than :"
    } else if matches!(value, Some("True" | "False" | "TRUE" | "FALSE")) {
        "write true or false in lower case"
    } else if value.is_some_and(|value| !value.contains(['"', '\''])) {
        "put text in quotes: key = \"value\""
    } else {
        return None;
    };
    Some(fix.to_owned())
}
