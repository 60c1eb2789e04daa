//! Compose's rules for laying one file, or one service, over another. Pure.

use super::yaml::{OVERRIDE, RESET};
use crate::config::document::{Node, Value};
use crate::protocol::spec::template;
use std::collections::HashMap;
use std::mem::replace;

/// The keys that lead to a value.
pub(super) type Keys = Vec<String>;

/// Those that are a table or a list of `KEY=VALUE`.
const PAIRS: [&str; 6] =
    ["environment", "labels", "annotations", "sysctls", "args", "additional_contexts"];
/// Those that are a list, or one value.
const LISTS: [&str; 7] =
    ["dns", "dns_opt", "dns_search", "env_file", "label_file", "tmpfs", "extra_hosts"];
/// Of these, even one file may have an item twice, and the last counts.
const MOUNTS: [&str; 5] = ["volumes", "devices", "configs", "secrets", "tmpfs"];

pub(super) fn child<'a>(node: &'a Node, key: &str) -> Option<&'a Node> {
    let Value::Table(entries) = &node.value else { return None };
    entries.iter().find(|(name, _)| name == key).map(|(_, node)| node)
}

pub(super) fn scalar(node: &Node) -> Option<&str> {
    if let Value::Scalar(text) = &node.value { Some(text) } else { None }
}

pub(super) fn take(node: &mut Node, key: &str) -> Option<Node> {
    let Value::Table(entries) = &mut node.value else { return None };
    Some(entries.remove(entries.iter().position(|(name, _)| name == key)?).1)
}

/// A table's values, or a list's items.
pub(super) fn children(node: &mut Node) -> Vec<&mut Node> {
    match &mut node.value {
        Value::Table(entries) => entries.iter_mut().map(|(_, node)| node).collect(),
        Value::List(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    }
}

/// Takes `!reset` and `!override` out of a file, and adds to `cleared` what they clear in those before.
pub(super) fn take_tags(node: &mut Node, at: &mut Keys, cleared: &mut Vec<Keys>) {
    let mut stays = |node: &mut Node, at: &mut Keys| {
        let (is_reset, inner) = (child(node, RESET).is_some(), take(node, OVERRIDE));
        cleared.extend((is_reset || inner.is_some()).then(|| at.clone()));
        inner.into_iter().for_each(|inner| node.value = inner.value);
        take_tags(node, at, cleared);
        at.pop();
        !is_reset
    };
    match &mut node.value {
        Value::Table(entries) => entries.retain_mut(|(key, node)| {
            at.push(key.clone());
            stays(node, at)
        }),
        Value::List(items) => items.retain_mut(|node| {
            at.push("[]".into());
            stays(node, at)
        }),
        _ => {}
    }
}

pub(super) fn clear(node: &mut Node, keys: &[String]) {
    match keys {
        [] => {}
        [last] => drop(take(node, last)),
        [first, rest @ ..] => node.child_mut(first).into_iter().for_each(|node| clear(node, rest)),
    }
}

/// What two items of the list `key` have in common if the second replaces the first.
fn identity(key: &str, item: &Node) -> Option<String> {
    let own = |name| child(item, name).and_then(scalar);
    let identity = match (key, scalar(item)) {
        ("volumes" | "devices", Some(short)) => {
            let parts = template::split(short, ':');
            let is_path = |part: &&&str| key == "volumes" || part.starts_with('/');
            parts.get(1).filter(is_path).unwrap_or(&parts[0]).trim_end_matches('/')
        }
        ("volumes" | "devices", None) => own("target").or(own("source"))?.trim_end_matches('/'),
        ("configs" | "secrets", short) => short.or(own("target")).or(own("source"))?,
        ("tmpfs", Some(short)) => short.split(':').next()?,
        ("env_file", None) => own("path")?,
        ("config", None) => own("subnet")?,
        (_, text) if PAIRS.contains(&key) => text?.split('=').next()?,
        (_, text) => text?,
    };
    Some(identity.into())
}

fn unique(key: &str, all: impl IntoIterator<Item = Node>) -> Value {
    let (mut items, mut seen) = (Vec::<Node>::new(), HashMap::new());
    for item in all {
        let next = items.len();
        match identity(key, &item).map_or(next, |one| *seen.entry(one).or_insert(next)) {
            index if index == next => items.push(item),
            index if key == "config" => items[index].merge(item),
            index => items[index] = item,
        }
    }
    Value::List(items)
}

pub(super) fn drop_repeated_mounts(service: &mut Node) {
    for key in MOUNTS {
        if let Some(node) = service.child_mut(key)
            && let Value::List(items) = &mut node.value
        {
            node.value = unique(key, std::mem::take(items));
        }
    }
}

/// With a table's entries as `KEY=VALUE`.
pub(super) fn as_list(node: Node) -> Vec<Node> {
    let pair = |key: &str, node: Node| match &node.value {
        Value::Null => Node { value: Value::Scalar(key.into()), ..node },
        Value::Scalar(text) => Node { value: Value::Scalar(format!("{key}={text}")), ..node },
        _ => node,
    };
    let pairs = |(key, node): (String, Node)| match node.value {
        Value::List(items) => items.into_iter().map(|item| pair(&key, item)).collect(),
        _ => vec![pair(&key, node)],
    };
    match node.value {
        Value::Null => Vec::new(),
        Value::Scalar(_) => vec![node],
        Value::List(items) => items,
        Value::Table(entries) => entries.into_iter().flat_map(pairs).collect(),
    }
}

fn table(entries: impl IntoIterator<Item = (&'static str, &'static str)>, like: &Node) -> Value {
    let text = |text: &str| Node { value: Value::Scalar(text.into()), place: like.place.clone() };
    Value::Table(entries.into_iter().map(|(key, value)| (key.into(), text(value))).collect())
}

/// Turns the short form of `key` into the long one.
fn lengthen(node: &mut Node, key: &str) {
    const STARTED: [(&str, &str); 2] = [("condition", "service_started"), ("required", "true")];
    let named = |item: &Node| {
        let value = if key == "depends_on" { table(STARTED, item) } else { Value::Null };
        Some((scalar(item)?.to_owned(), Node { value, place: item.place.clone() }))
    };
    node.value = match (key, &node.value) {
        ("build", Value::Scalar(_)) => Value::Table(vec![("context".into(), node.clone())]),
        ("depends_on" | "networks", Value::List(items)) => {
            let Some(entries) = items.iter().map(named).collect() else { return };
            Value::Table(entries)
        }
        _ => return,
    }
}

/// Lays `over` on `base`, which both stand at `at`.
pub(super) fn merge(base: &mut Node, mut over: Node, at: &[&str]) {
    let key = match at {
        ["services", _, key] | ["services", _, "build" | "deploy" | "healthcheck", key] => key,
        ["services", _, "networks", _, key] | ["networks", _, "ipam", key] => key,
        _ => "",
    };
    let driver = |node| child(node, "driver").and_then(scalar);
    let is_replaced = match (key, at) {
        ("command" | "entrypoint" | "test", _) | (_, ["services", _, "ulimits", _]) => true,
        ("logging", _) => driver(base).zip(driver(&over)).is_some_and(|(old, new)| old != new),
        _ => false,
    };
    if is_replaced {
        return *base = over;
    } else if PAIRS.contains(&key) || LISTS.contains(&key) {
        let old = Node { value: replace(&mut base.value, Value::Null), place: base.place.clone() };
        return base.value = unique(key, as_list(old).into_iter().chain(as_list(over)));
    }
    lengthen(base, key);
    lengthen(&mut over, key);
    match (&mut base.value, over.value) {
        (_, Value::Null) => {}
        (Value::List(old), Value::List(new)) => base.value = unique(key, old.drain(..).chain(new)),
        (Value::Table(old), Value::Table(new)) => {
            let places: HashMap<String, usize> =
                old.iter().enumerate().map(|(index, (name, _))| (name.clone(), index)).collect();
            for (name, node) in new {
                match places.get(&name) {
                    Some(index) => merge(&mut old[*index].1, node, &[at, &[&name]].concat()),
                    None => old.push((name, node)),
                }
            }
        }
        (_, value) => *base = Node { value, place: over.place },
    }
}
