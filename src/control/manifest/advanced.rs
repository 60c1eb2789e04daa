//! Reads the settings under `advanced`, by the table that describes them.

use super::fields::{self, each, string};
use crate::config::document::Field;
use crate::protocol::spec::Size;
use crate::protocol::spec::advanced::{Advanced, Setting, Shape};
use serde_json::{Value, json};

fn value(field: &Field<'_>, shape: Shape) -> Option<Value> {
    let list = |field: &Field<'_>| json!(each::<_, Vec<_>>(field, string));
    Some(match shape {
        Shape::Flag => json!(field.boolean()?),
        Shape::Number(..) => json!(field.number::<i64>()?),
        Shape::Bytes if field.scalar() == Some("-1") => json!(-1),
        Shape::Bytes => json!(field.parse::<Size>()?.0),
        Shape::Text => json!(field.text()?.trim()),
        Shape::List => list(field),
        Shape::Table => json!(fields::settings(field, &['='])),
        Shape::Lists => field.map().entries().map(|(key, items)| (key, list(&items))).collect(),
        Shape::Files => return None,
    })
}

/// Sets `key` to what `field` says. Files take a reader of their own.
pub(super) fn read(advanced: &mut Advanced, known: &[Setting], key: &str, field: &Field<'_>) {
    let setting = known.iter().find(|setting| setting.key == key);
    let value = setting.and_then(|setting| value(field, setting.shape));
    value.into_iter().for_each(|value| set(advanced, known, key, field, value));
}

/// A value that asks nothing is left out, so that it doesn't take a newer agent.
pub(super) fn set(
    advanced: &mut Advanced,
    known: &[Setting],
    key: &str,
    at: &Field<'_>,
    value: Value,
) {
    match known.iter().find(|setting| setting.key == key).and_then(|setting| setting.flaw(&value)) {
        Some(flaw) => drop(at.fail::<()>(flaw)),
        None if [json!(false), json!(0), json!([]), json!({})].contains(&value) => {}
        None => drop(advanced.0.insert(key.into(), value)),
    }
}

fn push_to(list: &mut Value, item: String) {
    match list {
        Value::Array(items) if items.contains(&json!(item)) => {}
        Value::Array(items) => items.push(item.into()),
        _ => *list = json!([item]),
    }
}

pub(super) fn push(advanced: &mut Advanced, key: &str, item: String) {
    push_to(advanced.0.entry(key.into()).or_default(), item);
}

/// To the list `name` of the table `key`.
pub(super) fn push_under(advanced: &mut Advanced, key: &str, name: &str, item: String) {
    push_to(&mut advanced.0.entry(key.into()).or_default()[name], item);
}
