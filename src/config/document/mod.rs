//! Files that people write, as a tree that remembers each value's line, and a reader that turns
//! the tree into typed values while collecting every mistake.

mod reader;
mod toml;

pub use self::toml::{parse_toml, read_source, read_toml};
pub use reader::{Field, Reader, Table};

use crate::sys::text;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: Arc<Path>,
    /// From 1. Zero is the file as a whole.
    pub line: usize,
}

impl Place {
    pub fn whole(file: &Path) -> Self {
        Self { file: file.into(), line: 0 }
    }

    pub fn problem(&self, message: impl Into<String>) -> Problem {
        Problem { place: self.clone(), message: message.into() }
    }
}

#[derive(Debug, Clone)]
pub struct Node {
    pub value: Value,
    pub place: Place,
}

#[derive(Debug, Clone)]
pub enum Value {
    /// A string, or a number, boolean or date exactly as typed. The reader decides what it means.
    Scalar(String),
    /// YAML's key without a value.
    Null,
    List(Vec<Node>),
    Table(Vec<(String, Node)>),
}

impl Node {
    /// This table's entry for `key`.
    pub fn child_mut(&mut self, key: &str) -> Option<&mut Node> {
        let Value::Table(entries) = &mut self.value else { return None };
        entries.iter_mut().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    /// Lays `other` over this: tables combine key by key, and anything else is replaced.
    pub fn merge(&mut self, other: Node) {
        match (&mut self.value, other.value) {
            (Value::Table(ours), Value::Table(theirs)) => {
                for (key, node) in theirs {
                    match ours.iter_mut().find(|(name, _)| *name == key) {
                        Some((_, existing)) => existing.merge(node),
                        None => ours.push((key, node)),
                    }
                }
            }
            (_, value) => *self = Node { value, place: other.place },
        }
    }

    /// Turns nested tables back into dotted keys: unquoted, `example.com = 1` arrives nested.
    pub fn flatten(&mut self) {
        let Value::Table(entries) = &mut self.value else { return };
        for (key, mut node) in std::mem::take(entries) {
            node.flatten();
            match node.value {
                Value::Table(inner) => {
                    entries.extend(inner.into_iter().map(|(rest, n)| (format!("{key}.{rest}"), n)));
                }
                _ => entries.push((key, node)),
            }
        }
    }
}

/// One mistake: where it is, what is wrong, and what to do.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub place: Place,
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::escape(&self.place.file.to_string_lossy()))?;
        if self.place.line > 0 {
            write!(f, ":{}", self.place.line)?;
        }
        write!(f, ": {}", text::escape(&self.message))
    }
}

/// Every mistake found, one a line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problems(pub Vec<Problem>);

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 20;
        let lines: Vec<String> = self.0.iter().take(SHOWN).map(Problem::to_string).collect();
        f.write_str(&lines.join("\n"))?;
        match self.0.len().saturating_sub(SHOWN) {
            0 => Ok(()),
            more => write!(f, "\nand {more} more"),
        }
    }
}

impl std::error::Error for Problems {}
