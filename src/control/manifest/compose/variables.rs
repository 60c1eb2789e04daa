//! Compose's `${…}`.

use crate::config::document::{Node, Place, Problem, Value};
use crate::protocol::spec::template;
use crate::sys::text::{MAX_FILE_BYTES, quote};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const MAX_NESTING: usize = 16;

pub(super) type Values = BTreeMap<String, String>;

/// Whose rules a file is read by.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    Compose,
    /// Those of version 0.1, which differed in a few corners. What runs by them stays as it is.
    FirstRelease,
}

pub(super) struct Variables {
    pub dialect: Dialect,
    /// The shell's, over those of `.env`.
    pub values: Values,
    /// A note for each use of a variable that has no value.
    pub blanks: Vec<Problem>,
    /// Bytes that values may still add.
    room: usize,
}

fn name_length(text: &str) -> usize {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    if text.starts_with(|c: char| c.is_ascii_digit()) { 0 } else { end }
}

/// What stands inside the braces that `text` is in, and what follows them.
fn braced(text: &str) -> Option<(&str, &str)> {
    let mut depth = 1;
    let end = text.find(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}

impl Variables {
    /// From `files`, or else from the folder's `.env`.
    pub(super) fn load(
        dialect: Dialect,
        folder: &Path,
        files: Option<Vec<PathBuf>>,
        shell: &Values,
    ) -> Result<Self, Problem> {
        let mut variables = Self {
            dialect,
            values: shell.clone(),
            blanks: Vec::new(),
            room: 4 * MAX_FILE_BYTES as usize,
        };
        // A folder of that name is usually Python's.
        let usual = || Vec::from_iter(Some(folder.join(".env")).filter(|file| file.is_file()));
        let mut found = Values::new();
        for file in files.unwrap_or_else(usual) {
            variables.read_file(&file, &Values::new(), &mut found)?;
        }
        found.append(&mut variables.values);
        Ok(Self { values: found, ..variables })
    }

    /// Fills in every value under `node`.
    pub(super) fn fill_all(&mut self, node: &mut Node, problems: &mut Vec<Problem>) {
        match &mut node.value {
            Value::Scalar(text) => match self.fill(text, &[], &node.place, 0) {
                Ok(filled) => *text = filled,
                Err(problem) => problems.push(problem),
            },
            Value::List(items) => items.iter_mut().for_each(|item| self.fill_all(item, problems)),
            Value::Table(entries) => {
                entries.iter_mut().for_each(|(_, item)| self.fill_all(item, problems))
            }
            Value::Null => {}
        }
    }

    /// A variable that the project lacks is looked for in each of `local`.
    pub(super) fn fill(
        &mut self,
        text: &str,
        local: &[&Values],
        place: &Place,
        depth: usize,
    ) -> Result<String, Problem> {
        let mut filled = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once('$') {
            filled.push_str(before);
            let expression;
            (expression, rest) = match (after.strip_prefix('$'), after.strip_prefix('{')) {
                // The device takes one $ off an escaped placeholder of its own.
                (Some(rest), _) if rest.strip_prefix('{').is_some_and(template::is_placeholder) => {
                    (Err("$$"), rest)
                }
                (Some(rest), _) => (Err("$"), rest),
                (_, Some(inside)) if template::is_placeholder(inside) => (Err("$"), after),
                (_, Some(inside)) => {
                    let (inside, rest) = braced(inside).ok_or_else(|| {
                        place.problem("a ${ has no closing }; write $$ for a plain $")
                    })?;
                    (Ok(inside), rest)
                }
                _ => match after.split_at(name_length(after)) {
                    ("", rest) => (Err("$"), rest),
                    (name, rest) => (Ok(name), rest),
                },
            };
            match expression {
                Ok(expression) => filled.push_str(&self.evaluate(expression, local, place, depth)?),
                Err(literal) => filled.push_str(literal),
            }
        }
        Ok(filled + rest)
    }

    fn evaluate(
        &mut self,
        expression: &str,
        local: &[&Values],
        place: &Place,
        depth: usize,
    ) -> Result<String, Problem> {
        let (name, rest) = expression.split_at(name_length(expression));
        let (strict, rest) = rest.strip_prefix(':').map_or((false, rest), |rest| (true, rest));
        let value = self
            .values
            .get(name)
            .or_else(|| local.iter().find_map(|one| one.get(name)))
            .filter(|value| !(strict && value.is_empty()))
            .cloned();
        let room = self
            .room
            .checked_sub(value.as_ref().map_or(0, String::len))
            .filter(|_| depth < MAX_NESTING);
        self.room = room.ok_or_else(|| {
            place.problem("the variables here are too large or too deeply nested")
        })?;
        match (rest.split_at_checked(1).filter(|_| !name.is_empty()), value) {
            (Some(("-" | "?", _)), Some(value)) => Ok(value),
            (Some(("-", other)), None) | (Some(("+", other)), Some(_)) => {
                self.fill(other, local, place, depth + 1)
            }
            (Some(("+", _)), None) => Ok(String::new()),
            (Some(("?", why)), None) => Err(place.problem(format!(
                "{name} is needed; set it in .env or the shell ({})",
                quote(why)
            ))),
            (None, value) if rest.is_empty() && !strict && !name.is_empty() => Ok(value
                .unwrap_or_else(|| {
                    self.blanks.push(place.problem(format!("{name} is not set, so it is blank")));
                    String::new()
                })),
            _ => Err(place.problem(
                "a ${…} here is not valid; write ${NAME} or ${NAME:-default}, or $$ for a plain $",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn fill(text: &str) -> Result<String, String> {
        let place = Place::whole(Path::new("f"));
        let shell = [("A".into(), "a".into()), ("EMPTY".into(), String::new())].into();
        Variables::load(Dialect::Compose, Path::new(""), Some(Vec::new()), &shell)
            .unwrap()
            .fill(text, &[], &place, 0)
            .map_err(|problem| problem.message)
    }

    #[test]
    fn each_operator_tells_unset_from_empty_as_compose_does() {
        assert_eq!(fill("$A/${A}/$$A/$/$1/${NONE}").unwrap(), "a/a/$A/$/$1/");
        assert_eq!(fill("${EMPTY:-x}/${EMPTY-x}/${NONE-x}/${NONE:-${A}b}").unwrap(), "x//x/ab");
        assert_eq!(fill("${A:+x}/${EMPTY:+x}/${EMPTY+x}/${EMPTY?no}").unwrap(), "x//x/");
        assert_eq!(fill("${var.x:-y} $${device.id}").unwrap(), "${var.x:-y} $${device.id}");
        assert!(fill("${EMPTY:?the host}").unwrap_err().contains("EMPTY is needed"));
        for bad in ["${A", "${}", "${A:}", "${A%x}", "${Aé}"] {
            assert!(fill(bad).is_err(), "{bad}");
        }
    }

    proptest! {
        #[test]
        fn escaping_each_dollar_keeps_any_text(text in "[${}A:?é-]{0,16}") {
            let _ = fill(&text);
            prop_assert_eq!(fill(&text.replace('$', "$$")), Ok(text));
        }
    }
}
