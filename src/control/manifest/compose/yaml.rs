//! YAML into the document tree, with anchors and merge keys resolved.

use crate::config::document::{Node, Place, Problem, Value};
use saphyr_parser::{Event, Parser, ScalarStyle, Tag};
use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

const MAX_DEPTH: usize = 32;
/// Roughly in bytes. Aliases of aliases can make a small file stand for a vast one.
const MAX_WEIGHT: usize = 8 << 20;

pub(super) fn parse(file: &Path, source: &str) -> Result<Node, Problem> {
    let plain = plain_indentation(source);
    let mut builder = Builder {
        events: Parser::new_from_str(&plain),
        source,
        file: file.into(),
        anchors: HashMap::new(),
        weight: 0,
    };
    let mut root = None;
    loop {
        let (event, place) = builder.next()?;
        match event {
            Event::StreamEnd => break,
            Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd => {}
            event => match builder.node(event, place, 0)? {
                Node { value: Value::Null, .. } => {}
                Node { place, .. } if root.is_some() => {
                    return Err(place.problem("a second YAML document starts here; keep one"));
                }
                Node { value, .. } => root = Some(value),
            },
        }
    }
    Ok(Node { value: root.unwrap_or(Value::Null), place: Place::whole(file) })
}

/// Text copied from a web page is often indented with no-break spaces.
fn plain_indentation(source: &str) -> String {
    let lines = source.split_inclusive('\n').flat_map(|line| {
        let (indent, rest) =
            line.split_at(line.len() - line.trim_start_matches([' ', '\u{a0}']).len());
        [indent.replace('\u{a0}', " "), rest.to_owned()]
    });
    lines.collect()
}

struct Builder<'a, I> {
    events: I,
    /// As it was written, for advice on a syntax error.
    source: &'a str,
    file: Arc<Path>,
    anchors: HashMap<usize, (Node, usize)>,
    weight: usize,
}

impl<'a, I: Iterator<Item = Result<(Event<'a>, saphyr_parser::Span), saphyr_parser::ScanError>>>
    Builder<'a, I>
{
    fn syntax_error(&self, line: usize, cause: impl Display) -> Problem {
        // The parser may notice only on the next line.
        let near = || self.source.lines().take(line).skip(line.saturating_sub(2));
        let advice = if near().any(|line| line.starts_with("```")) {
            "; remove the ``` lines that came with the pasted text"
        } else if near().any(|line| line.trim_start().contains('\u{a0}')) {
            "; there is a no-break space here, so retype it"
        } else {
            ""
        };
        Place { file: self.file.clone(), line }.problem(format!("not valid YAML: {cause}{advice}"))
    }

    fn next(&mut self) -> Result<(Event<'a>, Place), Problem> {
        let place = |line| Place { file: self.file.clone(), line };
        match self.events.next() {
            Some(Ok((event, span))) => Ok((event, place(span.start.line()))),
            Some(Err(error)) => Err(self.syntax_error(error.marker().line(), error.info())),
            None => Ok((Event::StreamEnd, place(0))),
        }
    }

    fn node(&mut self, event: Event<'a>, place: Place, depth: usize) -> Result<Node, Problem> {
        if depth > MAX_DEPTH {
            return Err(place.problem(format!("nested more than {MAX_DEPTH} deep")));
        }
        let before = self.weight;
        let (value, anchor, tag) = match event {
            Event::Alias(id) => {
                let (node, weight) = self
                    .anchors
                    .get(&id)
                    .ok_or_else(|| place.problem("this alias is inside its own anchor"))?;
                self.weight += weight;
                return self.within_limit(&place).map(|()| node.clone());
            }
            Event::Scalar(text, style, anchor, tag) => {
                self.weight += text.len();
                (scalar(&text, style, tag.is_some(), &place)?, anchor, tag)
            }
            Event::SequenceStart(anchor, tag) => (self.sequence(depth)?, anchor, tag),
            Event::MappingStart(anchor, tag) => (self.mapping(depth)?, anchor, tag),
            _ => return Err(self.syntax_error(place.line, "it ends too soon")),
        };
        if let Some(Tag { suffix, .. }) = tag.as_deref().filter(|tag| !tag.is_yaml_core_schema()) {
            return Err(place.problem(format!("the tag !{suffix} is not supported; `docker compose config` prints a file without it")));
        }
        self.weight += 64;
        let node = Node { value, place };
        if anchor > 0 {
            self.anchors.insert(anchor, (node.clone(), self.weight - before));
        }
        self.within_limit(&node.place).map(|()| node)
    }

    fn within_limit(&self, place: &Place) -> Result<(), Problem> {
        match self.weight > MAX_WEIGHT {
            true => Err(place.problem("the file is too large with its aliases written out")),
            false => Ok(()),
        }
    }

    fn sequence(&mut self, depth: usize) -> Result<Value, Problem> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Ok(Value::List(items)),
                (event, place) => items.push(self.node(event, place, depth + 1)?),
            }
        }
    }

    fn mapping(&mut self, depth: usize) -> Result<Value, Problem> {
        let mut entries = Vec::new();
        let mut merged = Vec::new();
        let mut seen = HashSet::new();
        loop {
            let (key, place) = match self.next()? {
                (Event::MappingEnd, _) => break,
                (event, place) => match self.node(event, place.clone(), depth + 1)?.value {
                    Value::Scalar(key) => (key, place),
                    _ => return Err(place.problem("a key must be text; put it in quotes")),
                },
            };
            let (event, start) = self.next()?;
            let value = self.node(event, start, depth + 1)?.value;
            match value {
                Value::List(tables) if key == "<<" => merged.extend(tables),
                value if key == "<<" => merged.push(Node { value, place }),
                _ if !seen.insert(key.clone()) => {
                    return Err(place.problem(format!(
                        "{} is set twice; keep one",
                        crate::sys::text::quote(&key)
                    )));
                }
                value => entries.push((key, Node { value, place })),
            }
        }
        for Node { value, place } in merged {
            let Value::Table(inherited) = value else {
                return Err(place.problem("<< takes a mapping, or a list of them"));
            };
            entries.extend(inherited.into_iter().filter(|(key, _)| seen.insert(key.clone())));
        }
        Ok(Value::Table(entries))
    }
}

fn scalar(text: &str, style: ScalarStyle, tagged: bool, place: &Place) -> Result<Value, Problem> {
    match text {
        "" | "~" | "null" | "Null" | "NULL" if style == ScalarStyle::Plain && !tagged => {
            Ok(Value::Null)
        }
        _ if text.contains(char::REPLACEMENT_CHARACTER) => {
            Err(place.problem("this value is not UTF-8; save the file as UTF-8"))
        }
        _ => Ok(Value::Scalar(text.into())),
    }
}
