//! Compose's `${…}` and its `.env` files. The `dotenvy` crate reads another dialect, which
//! refuses unquoted spaces.

use crate::config::document::{Node, Place, Problem, Value, read_source};
use crate::protocol::spec::template;
use crate::sys::text::{MAX_FILE_BYTES, quote};
use std::collections::BTreeMap;
use std::path::Path;

const MAX_NESTING: usize = 16;

pub(super) struct Variables {
    /// The shell's, over those of `.env`.
    pub values: BTreeMap<String, String>,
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
    pub(super) fn load(folder: &Path, shell: &BTreeMap<String, String>) -> Result<Self, Problem> {
        let mut variables =
            Self { values: shell.clone(), blanks: Vec::new(), room: 4 * MAX_FILE_BYTES as usize };
        let file = folder.join(".env");
        // A folder of that name is usually Python's.
        if file.is_file() {
            let own = variables
                .read_file(&file)?
                .into_iter()
                .filter(|(name, _)| !shell.contains_key(name));
            variables.values.extend(own);
        }
        Ok(variables)
    }

    /// Fills in every value under `node`.
    pub(super) fn fill_all(&mut self, node: &mut Node, problems: &mut Vec<Problem>) {
        match &mut node.value {
            Value::Scalar(text) => match self.fill(text, &BTreeMap::new(), &node.place, 0) {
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

    fn fill(
        &mut self,
        text: &str,
        local: &BTreeMap<String, String>,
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
        local: &BTreeMap<String, String>,
        place: &Place,
        depth: usize,
    ) -> Result<String, Problem> {
        let (name, rest) = expression.split_at(name_length(expression));
        let (strict, rest) = rest.strip_prefix(':').map_or((false, rest), |rest| (true, rest));
        let value = self
            .values
            .get(name)
            .or(local.get(name))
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

    /// `NAME=value` lines. Messages never quote them, since they hold passwords.
    pub(super) fn read_file(&mut self, file: &Path) -> Result<BTreeMap<String, String>, Problem> {
        let source = read_source(file)?;
        let mut found = BTreeMap::new();
        let mut rest = source.as_str();
        let mut place = Place { line: 1, ..Place::whole(file) };
        while !rest.is_empty() {
            let line = rest.split_inclusive('\n').next().unwrap_or(rest);
            let mut length = line.len();
            if !line.trim().is_empty() && !line.trim_start().starts_with('#') {
                let split = line.find(['=', ':']);
                let name = line[..split.unwrap_or(line.len())].trim();
                let name = name.strip_prefix("export ").unwrap_or(name).trim_start();
                if name.is_empty()
                    || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-[]".contains(c))
                {
                    return Err(place.problem("this line is not NAME=value"));
                }
                let value = match split {
                    Some(at) => {
                        let (value, used) = self.value(&rest[at + 1..], &found, &place)?;
                        length = at + 1 + used;
                        Some(value)
                    }
                    None => self.values.get(name).cloned(),
                };
                found.extend(value.map(|value| (name.to_owned(), value)));
            }
            place.line += rest[..length].matches('\n').count();
            rest = &rest[length..];
        }
        Ok(found)
    }

    /// The value at the start of `text`, and the length of the lines that it takes up.
    fn value(
        &mut self,
        text: &str,
        local: &BTreeMap<String, String>,
        place: &Place,
    ) -> Result<(String, usize), Problem> {
        let line_end = |from: usize| text[from..].find('\n').map_or(text.len(), |at| from + at + 1);
        let start = text.len() - text.trim_start_matches([' ', '\t']).len();
        let (value, end) = match text[start..].chars().next() {
            Some(mark @ ('"' | '\'')) => {
                let (inside, length) = unquote(&text[start + 1..], mark)
                    .ok_or_else(|| place.problem("a quote is not closed"))?;
                (
                    if mark == '"' { self.fill(&inside, local, place, 0)? } else { inside },
                    line_end(start + 1 + length),
                )
            }
            _ => {
                let line = &text[..line_end(0)];
                let bare = line.split(" #").next().unwrap_or(line).trim();
                (self.fill(bare, local, place, 0)?, line.len())
            }
        };
        match value.contains(char::REPLACEMENT_CHARACTER) {
            true => Err(place.problem("this value is not UTF-8; save the file as UTF-8")),
            false => Ok((value, end)),
        }
    }
}

/// The text up to the closing `mark`, and the length with that.
fn unquote(text: &str, mark: char) -> Option<(String, usize)> {
    let mut inside = String::new();
    let mut chars = text.char_indices();
    loop {
        match chars.next()? {
            (at, c) if c == mark => return Some((inside, at + 1)),
            (_, '\\') => match (chars.next()?.1, mark) {
                ('n', '"') => inside.push('\n'),
                ('r', '"') => inside.push('\r'),
                ('t', '"') => inside.push('\t'),
                ('$', '"') => inside.push_str("$$"),
                ('\\', '"') => inside.push('\\'),
                (c, _) if c == mark => inside.push(c),
                (c, _) => inside.extend(['\\', c]),
            },
            (_, c) => inside.push(c),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn load(file: &str) -> Result<Variables, Problem> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(".env"), file).unwrap();
        Variables::load(dir.path(), &[("SHELL_WINS".into(), "shell".into())].into())
    }

    fn fill(text: &str) -> Result<String, String> {
        let place = Place::whole(Path::new("f"));
        load("A=a\nEMPTY=")
            .unwrap()
            .fill(text, &BTreeMap::new(), &place, 0)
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

    #[test]
    fn env_files_read_as_compose_reads_them() {
        let file = "# note\nexport A = two words # why\nB='$A #'\nC=\"$A\\n\\$\nend\" # x\nD=a#b\nSHELL_WINS=file\nE: 1";
        let values: Vec<String> = load(file).unwrap().values.into_values().collect();
        assert_eq!(values, ["two words", "$A #", "two words\n$\nend", "a#b", "1", "shell"]);
        assert_eq!(load("A='1\n2'\n\nhunter 2").err().unwrap().place.line, 4);
    }

    proptest! {
        #[test]
        fn escaping_each_dollar_keeps_any_text(text in "[${}A:?é-]{0,16}") {
            let _ = fill(&text);
            prop_assert_eq!(fill(&text.replace('$', "$$")), Ok(text));
        }

        #[test]
        fn a_bad_env_file_is_blamed_on_one_of_its_lines(file in "[A=:'\"\\\\ \n#$é{}]{0,24}") {
            if let Err(problem) = load(&file) {
                prop_assert!((1..=file.lines().count()).contains(&problem.place.line));
            }
        }
    }
}
