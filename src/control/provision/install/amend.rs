//! Puts the operator's options into a config that a host has already, and leaves the rest as written.

use crate::control::provision::bundle::DeviceOptions;
use anyhow::{Context, Result, anyhow};
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, Value};

/// The new text, unless it would say the same as the old.
pub(super) fn amend(config: &str, options: &DeviceOptions) -> Result<Option<String>> {
    let urls = options.urls_with_logins();
    let lists = [
        ("nats", "urls", Array::from_iter(urls)),
        ("agent", "allow", Array::from_iter(options.allow.iter().map(|word| word.word()))),
    ];
    let lists = lists.into_iter().filter(|(.., list)| !list.is_empty());
    let mut edits: Vec<(Vec<&str>, &str, Value)> =
        lists.map(|(section, key, list)| (vec![section], key, list.into())).collect();
    edits.extend(
        options.labels.iter().map(|(key, value)| (vec!["labels"], key.as_str(), value.into())),
    );
    edits.extend(
        options.targets.iter().map(|(name, place)| {
            (vec!["tunnel", "targets"], name.as_str(), place.to_string().into())
        }),
    );
    if edits.is_empty() {
        return Ok(None);
    }
    // The parser's message would quote the line, which may hold a password.
    let mut document: DocumentMut = config.parse().map_err(|error: toml_edit::TomlError| {
        anyhow!("the host's config can't be edited: {}", error.message())
    })?;
    let before = document.to_string();
    for (sections, key, mut value) in edits {
        let mut table: &mut dyn TableLike = document.as_table_mut();
        for section in sections {
            let item = table.entry(section).or_insert(Item::Table(Table::new()));
            table = item
                .as_table_like_mut()
                .with_context(|| format!("in the host's config, {section} is not a section"))?;
        }
        match table.get_mut(key).and_then(Item::as_value_mut) {
            Some(old) if texts(old) == texts(&value) => {}
            Some(old) => {
                *value.decor_mut() = old.decor().clone();
                *old = value;
            }
            None => drop(table.insert(key, value.into())),
        }
    }
    Ok(Some(document.to_string()).filter(|after| *after != before))
}

fn texts(value: &Value) -> Vec<Option<&str>> {
    value
        .as_array()
        .map_or_else(|| vec![value.as_str()], |list| list.iter().map(Value::as_str).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_given_changes_and_only_once() {
        let old =
            "# Mine\n[nats]\nurls = 'a' # here\n\n[labels]\nsite = 'paris' # moved\nrack = '7'\n";
        let labels = [("site", "oslo"), ("rack", "7"), ("a.b/c", "x")];
        let options = DeviceOptions {
            labels: labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
            allow: vec!["exec".parse().unwrap()],
            ..DeviceOptions::default()
        };
        let new = amend(old, &options).unwrap().unwrap();
        assert_eq!(
            new,
            "# Mine\n[nats]\nurls = 'a' # here\n\n[labels]\nsite = \"oslo\" # moved\nrack = '7'\n\"a.b/c\" = \"x\"\n\n[agent]\nallow = [\"exec\"]\n"
        );
        assert_eq!(amend(&new, &options).unwrap(), None);
        assert!(!amend("nats_pass = s3cret", &options).unwrap_err().to_string().contains("s3cret"));
    }
}
