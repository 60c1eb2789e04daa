//! YAML into the document tree, with anchors and merge keys resolved.

use crate::config::document::{Node, Place, Problem, Value};
use granit_parser::{Event, Parser, ScalarStyle, ScanError, Span};
use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

const MAX_DEPTH: usize = 32;
/// Roughly in bytes. Aliases of aliases can make a small file stand for a vast one.
const MAX_WEIGHT: usize = 8 << 20;

/// A value with one of these tags becomes a table with only this key, which no file can have.
pub(super) const RESET: &str = "\0reset";
pub(super) const OVERRIDE: &str = "\0override";

/// Its documents. It adds to `retyped` where Compose would rewrite a number or a boolean.
pub(super) fn parse(
    file: &Path,
    source: &str,
    retyped: &mut Vec<Place>,
) -> Result<Vec<Node>, Problem> {
    let plain = plain_indentation(source);
    let mut builder = Builder {
        events: Parser::new_from_str(&plain),
        source,
        file: file.into(),
        anchors: HashMap::new(),
        weight: 0,
        retyped,
    };
    let mut documents = Vec::new();
    while let Some((event, place)) = builder.next()? {
        if event.is_node() {
            match builder.node(event, place.clone(), 0)?.value {
                Value::Null => {}
                value @ Value::Table(_) => {
                    documents.push(Node { value, place: Place::whole(file) })
                }
                _ => {
                    return Err(place
                        .problem("expected a table of keys and values; is this a Compose file?"));
                }
            }
        }
    }
    Ok(documents)
}

/// The project's `name`, unless that takes variables.
pub(super) fn name(file: &Path, source: &str) -> Option<String> {
    let Value::Scalar(name) =
        &parse(file, source, &mut Vec::new()).ok()?.first_mut()?.child_mut("name")?.value.clone()
    else {
        return None;
    };
    Some(name.clone()).filter(|name| !name.contains('$'))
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
    retyped: &'a mut Vec<Place>,
}

impl<'a, I: Iterator<Item = Result<(Event<'a>, Span), ScanError>>> Builder<'a, I> {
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

    fn next(&mut self) -> Result<Option<(Event<'a>, Place)>, Problem> {
        match self.events.next().transpose() {
            Ok(next) => Ok(next.map(|(event, span)| {
                (event, Place { file: self.file.clone(), line: span.start.line() })
            })),
            Err(error) => Err(self.syntax_error(error.marker().line(), error.info())),
        }
    }

    /// The next item of a list or a mapping, unless that ends.
    fn item(&mut self, depth: usize) -> Result<Option<(Node, Place)>, Problem> {
        loop {
            match self.next()? {
                None | Some((Event::SequenceEnd { .. } | Event::MappingEnd { .. }, _)) => {
                    return Ok(None);
                }
                Some((event, place)) if event.is_node() => {
                    return Ok(Some((self.node(event, place.clone(), depth + 1)?, place)));
                }
                Some(_) => {}
            }
        }
    }

    fn node(&mut self, event: Event<'a>, place: Place, depth: usize) -> Result<Node, Problem> {
        if depth > MAX_DEPTH {
            return Err(place.problem(format!("nested more than {MAX_DEPTH} deep")));
        }
        let before = self.weight;
        let (value, anchor, tag) = match event {
            Event::Alias { anchor_id: id, .. } => {
                let (node, weight) = self
                    .anchors
                    .get(&id)
                    .ok_or_else(|| place.problem("this alias is inside its own anchor"))?;
                self.weight += weight;
                return self.within_limit(&place).map(|()| node.clone());
            }
            Event::Scalar { value: text, style, anchor_id, tag, .. } => {
                self.weight += text.len();
                let is_bare = matches!(style, ScalarStyle::Plain { .. })
                    && tag.as_ref().is_none_or(|tag| !tag.is_yaml_core_schema_tag("str"));
                self.retyped.extend((is_bare && is_respelled(&text)).then(|| place.clone()));
                (scalar(&text, is_bare, &place)?, anchor_id, tag)
            }
            Event::SequenceStart { anchor_id, tag, .. } => (self.sequence(depth)?, anchor_id, tag),
            Event::MappingStart { anchor_id, tag, .. } => (self.mapping(depth)?, anchor_id, tag),
            _ => return Err(self.syntax_error(place.line, "it ends too soon")),
        };
        let tagged = |key: &str, value| {
            Value::Table(vec![(key.into(), Node { value, place: place.clone() })])
        };
        let value =
            match tag.as_deref().filter(|tag| !tag.is_yaml_core_schema()).map(|tag| tag.suffix()) {
                None => value,
                Some("reset") => tagged(RESET, Value::Null),
                Some("override") => tagged(OVERRIDE, value),
                Some(other) => {
                    return Err(place.problem(format!(
                        "the tag !{other} is unknown; quote a text that starts with !"
                    )));
                }
            };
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
        while let Some((item, _)) = self.item(depth)? {
            items.push(item);
        }
        Ok(Value::List(items))
    }

    fn mapping(&mut self, depth: usize) -> Result<Value, Problem> {
        let mut entries = Vec::new();
        let mut merged = Vec::new();
        let mut seen = HashSet::new();
        while let Some((key, place)) = self.item(depth)? {
            let key = match key.value {
                Value::Scalar(key) if !key.contains('\0') => key,
                _ => return Err(place.problem("a key must be text; put it in quotes")),
            };
            let value = self.item(depth)?.map_or(Value::Null, |(node, _)| node.value);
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

/// Whether Compose reads it as a number or a boolean, and writes that another way, as with `022`.
fn is_respelled(text: &str) -> bool {
    let is_number = text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c));
    let number = text.replace('_', "").parse::<f64>().ok().filter(|_| is_number);
    let is_whole = text.parse::<i128>().is_ok_and(|whole| whole.to_string() == text);
    let has_base = |base, radix| {
        text.strip_prefix(base).is_some_and(|n| u64::from_str_radix(n, radix).is_ok())
    };
    matches!(text, "True" | "TRUE" | "False" | "FALSE")
        || has_base("0x", 16)
        || has_base("0o", 8)
        || (!is_whole && number.is_some_and(|number| number.to_string() != text))
}

fn scalar(text: &str, is_bare: bool, place: &Place) -> Result<Value, Problem> {
    match text {
        "" | "~" | "null" | "Null" | "NULL" if is_bare => Ok(Value::Null),
        _ if text.contains(char::REPLACEMENT_CHARACTER) => {
            Err(place.problem("this value is not UTF-8; save the file as UTF-8"))
        }
        _ => Ok(Value::Scalar(text.into())),
    }
}
