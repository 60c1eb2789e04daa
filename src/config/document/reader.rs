//! Typed values out of the document tree. A getter that meets a mistake records it and gives
//! `None`, so that one run reports everything.

use super::{Node, Place, Problem, Problems, Value};
use crate::sys::text::{self, quote};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

pub struct Reader {
    /// Where relative paths start. Without one, any path is a mistake.
    folder: Option<PathBuf>,
    problems: RefCell<BTreeSet<Problem>>,
}

impl Reader {
    pub fn new(folder: &Path) -> Self {
        Self::within(Some(folder))
    }

    pub(crate) fn within(folder: Option<&Path>) -> Self {
        Self { folder: folder.map(Path::to_owned), problems: RefCell::default() }
    }

    pub fn root<'a>(&'a self, node: &'a Node) -> Field<'a> {
        Field { reader: self, name: String::new(), node }
    }

    pub fn report(&self, problem: Problem) {
        self.problems.borrow_mut().insert(problem);
    }

    pub fn is_sound(&self) -> bool {
        self.problems.borrow().is_empty()
    }

    /// `value`, unless anything was wrong. Whoever gives `None` has recorded why.
    pub fn finish<T>(&self, value: Option<T>) -> Result<T, Problems> {
        let problems = self.problems.take();
        value
            .filter(|_| problems.is_empty())
            .ok_or_else(|| Problems(problems.into_iter().collect()))
    }
}

/// One value, with its dotted name.
#[derive(Clone)]
pub struct Field<'a> {
    reader: &'a Reader,
    name: String,
    pub node: &'a Node,
}

impl<'a> Field<'a> {
    /// Records a mistake in this value.
    pub fn fail<T>(&self, message: impl Display) -> Option<T> {
        let separator = if self.name.is_empty() { "" } else { ": " };
        let name = text::shorten(&self.name, 120);
        self.reader.report(self.node.place.problem(format!("{name}{separator}{message}")));
        None
    }

    /// Records `result`'s error, if it has one.
    pub fn check<T>(&self, result: Result<T, impl Display>) -> Option<T> {
        result.map_or_else(|error| self.fail(error), Some)
    }

    pub fn text(&self) -> Option<&'a str> {
        match &self.node.value {
            Value::Scalar(text) => Some(text),
            Value::Null => self.fail("the value is missing"),
            Value::List(_) => self.fail("expected one value, found a list"),
            Value::Table(_) => self.fail("expected one value, found a table"),
        }
    }

    /// The text, unless this is a list, a table or nothing. That is not a mistake.
    pub fn scalar(&self) -> Option<&'a str> {
        match &self.node.value {
            Value::Scalar(text) => Some(text),
            _ => None,
        }
    }

    pub fn is_table(&self) -> bool {
        matches!(self.node.value, Value::Table(_))
    }

    /// A whole number that fits `T`.
    pub fn number<T: FromStr>(&self) -> Option<T> {
        let given = self.text()?;
        let number = given.trim().replace('_', "").parse().ok();
        number
            .or_else(|| self.fail(format_args!("{} is not a whole number in range", quote(given))))
    }

    /// The meaning of one of some words.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        let given = self.text()?.trim();
        let found = choices.iter().find(|(word, _)| *word == given).map(|(_, meaning)| *meaning);
        let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
        found.or_else(|| self.fail(text::not_one_of(given, &words)))
    }

    /// Parses the text without the spaces around it.
    pub fn parse<T: FromStr<Err: Display>>(&self) -> Option<T> {
        self.check(self.text()?.trim().parse())
    }

    pub fn boolean(&self) -> Option<bool> {
        let given = self.text()?;
        match given.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => self.fail(format_args!("{} is neither true nor false", quote(given))),
        }
    }

    /// `"1m 30s"`, or a bare number of seconds.
    pub fn duration(&self, allowed: RangeInclusive<Duration>) -> Option<Duration> {
        let given = self.text()?;
        let duration = self.check(text::duration(given))?;
        if allowed.contains(&duration) {
            return Some(duration);
        }
        let [least, most] = [*allowed.start(), *allowed.end()].map(humantime::format_duration);
        self.fail(format_args!("{} is out of range; use {least} to {most}", quote(given)))
    }

    pub fn path(&self) -> Option<PathBuf> {
        let Some(folder) = &self.reader.folder else {
            return self.fail("no file can be read here");
        };
        match self.text()?.trim() {
            "" => self.fail("the path is empty; give one, or remove the key"),
            home if home.starts_with("~/") => self.fail("~ is not expanded; write the whole path"),
            path => Some(folder.join(path).components().collect()),
        }
    }

    /// The items of a list. A lone value is a list of one.
    pub fn list(&self) -> Vec<Field<'a>> {
        match &self.node.value {
            Value::List(items) => items.iter().map(|node| Field { node, ..self.clone() }).collect(),
            Value::Null => Vec::new(),
            _ => vec![self.clone()],
        }
    }

    /// A table with any keys. Anything else is a mistake and reads as empty.
    pub fn map(&self) -> Table<'a> {
        let entries: &[_] = match &self.node.value {
            Value::Table(entries) => entries,
            Value::Null => &[],
            _ => self.fail("expected a table of keys and values").unwrap_or_default(),
        };
        Table { reader: self.reader, name: self.name.clone(), place: &self.node.place, entries }
    }

    /// A table with no keys but `known`.
    pub fn table(&self, known: &[&str]) -> Table<'a> {
        let table = self.map();
        table.refuse_unknown(known, |_| None);
        table
    }
}

#[derive(Clone)]
pub struct Table<'a> {
    reader: &'a Reader,
    name: String,
    place: &'a Place,
    entries: &'a [(String, Node)],
}

impl<'a> Table<'a> {
    fn dotted(&self, key: &str) -> String {
        if self.name.is_empty() { key.to_owned() } else { format!("{}.{key}", self.name) }
    }

    fn field(&self, (key, node): &'a (String, Node)) -> Field<'a> {
        Field { reader: self.reader, name: self.dotted(key), node }
    }

    pub fn entries(&self) -> impl Iterator<Item = (&'a str, Field<'a>)> {
        self.entries.iter().map(|entry| (entry.0.as_str(), self.field(entry)))
    }

    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        self.entries.iter().find(|(name, _)| name == key).map(|entry| self.field(entry))
    }

    /// The value of `key`, whose absence is a mistake that `fix` mends.
    pub fn require(&self, key: &str, fix: &str) -> Option<Field<'a>> {
        self.get(key).or_else(|| self.fail(format_args!("{} is missing; {fix}", self.dotted(key))))
    }

    /// The table under `key`, empty if there is none.
    pub fn section(&self, key: &str) -> Table<'a> {
        let absent = || Table { name: self.dotted(key), entries: &[], ..*self };
        self.get(key).map_or_else(absent, |field| field.map())
    }

    /// Records a mistake in the table as a whole.
    pub fn fail<T>(&self, message: impl Display) -> Option<T> {
        self.reader.report(self.place.problem(message.to_string()));
        None
    }

    /// Checks this table's keys against `known` and each dotted section's against its list, and
    /// tells where a key that stands in the wrong section belongs.
    pub fn refuse_unknown_in(&self, known: &[&str], sections: &[(&str, &[&str])]) {
        let home = |key: &str| {
            let nested = sections.iter().find(|(path, _)| path.ends_with(&format!(".{key}")));
            let (path, _) =
                nested.or_else(|| sections.iter().find(|(_, keys)| keys.contains(&key)))?;
            Some(format!("it belongs under [{path}]"))
        };
        self.refuse_unknown(known, home);
        for (path, keys) in sections {
            path.split('.')
                .fold(self.clone(), |table, key| table.section(key))
                .refuse_unknown(keys, home);
        }
    }

    /// Records each key that isn't `known`, with `advice` for it or else the likeliest correction.
    pub fn refuse_unknown(&self, known: &[&str], advice: impl Fn(&str) -> Option<String>) {
        for (key, field) in self.entries().filter(|(key, _)| !known.contains(key)).take(100) {
            let fix = advice(key).unwrap_or_else(|| text::suggest(key, known));
            field.fail::<()>(format_args!("unknown key; {fix}"));
        }
    }
}
