//! `.env` and `env_file`, as compose-go reads them. The `dotenvy` crate reads another dialect, which
//! refuses unquoted spaces. Messages never quote a line, since these hold passwords.

use super::variables::{Dialect, Values, Variables};
use crate::config::document::{Place, Problem, read_source};
use std::path::Path;

/// Within a line.
fn is_space(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\u{b}' | '\u{c}' | '\r' | '\u{85}' | '\u{a0}')
}

impl Variables {
    /// Adds the file's values to `found`. In them, a variable is the project's, or else one of `own`, or
    /// else one found before.
    pub(super) fn read_file(
        &mut self,
        file: &Path,
        own: &Values,
        found: &mut Values,
    ) -> Result<(), Problem> {
        let source = read_source(file)?;
        let (mut rest, mut place) = (source.as_str(), Place { line: 1, ..Place::whole(file) });
        while !rest.is_empty() {
            let after = match rest.trim_start() {
                trimmed if trimmed.len() < rest.len() => trimmed,
                comment if comment.starts_with('#') => comment.trim_start_matches(|c| c != '\n'),
                _ => self.statement(rest, own, found, &place)?,
            };
            place.line += rest[..rest.len() - after.len()].matches('\n').count();
            rest = after;
        }
        Ok(())
    }

    /// Reads one `NAME=value`, and gives what follows it.
    fn statement<'a>(
        &mut self,
        text: &'a str,
        own: &Values,
        found: &mut Values,
        place: &Place,
    ) -> Result<&'a str, Problem> {
        let exported = text.strip_prefix("export").filter(|rest| rest.starts_with(is_space));
        let text = exported.unwrap_or(text);
        let (name, rest) = text.split_at(text.find(['=', ':', '\n']).unwrap_or(text.len()));
        let name = name.trim();
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_.-[]".contains(c)) {
            return Err(place.problem("this line is not NAME=value"));
        }
        let Some(text) = rest.strip_prefix(['=', ':']) else {
            let inherited = self.values.get(name).or(own.get(name));
            found.extend(inherited.map(|value| (name.into(), value.clone())));
            return Ok(rest);
        };
        let local = [own, &*found];
        let (value, rest) = match text.trim_start_matches(is_space) {
            quoted if let Some(mark @ ('"' | '\'')) = quoted.chars().next() => {
                let (inside, rest) = unquote(&quoted[1..], mark, self.dialect)
                    .ok_or_else(|| place.problem("a quote is not closed"))?;
                let value =
                    if mark == '"' { self.fill(&inside, &local, place, 0)? } else { inside };
                // What follows on the line is passed over, unless it sets another.
                let (line, next) = rest.split_at(rest.find('\n').unwrap_or(rest.len()));
                (value, if line.contains('=') { rest } else { next })
            }
            bare => {
                let bare = if self.dialect == Dialect::FirstRelease { text } else { bare };
                let (line, rest) = bare.split_at(bare.find('\n').unwrap_or(bare.len()));
                let line = line.split(" #").next().unwrap_or(line).trim();
                (self.fill(line, &local, place, 0)?, rest)
            }
        };
        if value.contains(char::REPLACEMENT_CHARACTER) {
            return Err(place.problem("this value is not UTF-8; save the file as UTF-8"));
        }
        found.insert(name.into(), value);
        Ok(rest)
    }

    /// `format: raw`, in which a value is all that follows the `=`.
    pub(super) fn read_raw(&self, file: &Path, found: &mut Values) -> Result<(), Problem> {
        let source = read_source(file)?;
        for line in source.lines().map(str::trim_start).filter(|line| !line.starts_with('#')) {
            let given = line.split_once('=').map(|(name, value)| (name.into(), value.into()));
            found.extend(given.or_else(|| Some((line.into(), self.values.get(line)?.clone()))));
        }
        Ok(())
    }
}

/// The text up to the closing `mark`, and what follows that.
fn unquote(text: &str, mark: char, dialect: Dialect) -> Option<(String, &str)> {
    const ESCAPES: [(char, &str); 9] = [
        ('a', "\u{7}"),
        ('b', "\u{8}"),
        ('f', "\u{c}"),
        ('n', "\n"),
        ('r', "\r"),
        ('t', "\t"),
        ('v', "\u{b}"),
        ('\\', "\\"),
        ('$', "$$"),
    ];
    let (mut inside, mut chars) = (String::new(), text.chars());
    loop {
        match chars.next()? {
            c if c == mark => return Some((inside, chars.as_str())),
            '\\' => match (chars.next()?, mark) {
                (c, _) if c == mark => inside.push(c),
                (c @ ('0' | 'a' | 'b' | 'f' | 'v'), _) if dialect == Dialect::FirstRelease => {
                    inside.extend(['\\', c])
                }
                ('0', '"') => {
                    let rest = chars.as_str();
                    let length = rest.bytes().take(3).take_while(u8::is_ascii_digit).count();
                    let (digits, rest) = rest.split_at(length);
                    match u8::from_str_radix(digits, 8).ok().filter(|_| length == 3) {
                        Some(byte) => inside.push(byte.into()),
                        None => inside.extend(["\\", digits]),
                    }
                    chars = rest.chars();
                }
                (c, '"') if let Some((_, meant)) = ESCAPES.iter().find(|(own, _)| *own == c) => {
                    inside.push_str(meant)
                }
                (c, _) => inside.extend(['\\', c]),
            },
            c => inside.push(c),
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
        Variables::load(
            Dialect::Compose,
            dir.path(),
            None,
            &[("SHELL_WINS".into(), "shell".into())].into(),
        )
    }

    #[test]
    fn env_files_read_as_compose_reads_them() {
        let file = "# note\nexport A = two words # why\nB='$A #'\nC=\"$A\\n\\$\nend\" # x\nD=a#b\nSHELL_WINS=file\nE: 1";
        let values: Vec<String> = load(file).unwrap().values.into_values().collect();
        assert_eq!(values, ["two words", "$A #", "two words\n$\nend", "a#b", "1", "shell"]);
        let file = "export\tA=\"\\a\\0101\\08\\x\"\nGRÖSSE='2' H=3";
        let values: Vec<String> = load(file).unwrap().values.into_values().collect();
        assert_eq!(values, ["\u{7}A\\8\\x", "2", "3", "shell"]);
        assert_eq!(load("A='1\n2'\n\nhunter 2").err().unwrap().place.line, 4);
    }

    proptest! {
        #[test]
        fn a_bad_env_file_is_blamed_on_one_of_its_lines(file in "[A0=:'\"\\\\ \n#$é{}]{0,24}") {
            if let Err(problem) = load(&file) {
                prop_assert!((1..=file.lines().count()).contains(&problem.place.line));
            }
        }
    }
}
