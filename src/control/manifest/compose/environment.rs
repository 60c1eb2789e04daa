//! A service's variables.

use super::Project;
use super::variables::Values;
use crate::config::document::{Field, Table};
use crate::control::manifest::fields::{self, flag};
use crate::protocol::spec::Container;
use crate::sys::text::quote;
use std::collections::BTreeSet;

/// `environment`, over each `env_file`.
pub(super) fn read(project: &mut Project<'_, '_>, one: &mut Container, table: &Table<'_>) {
    let (mut own, mut unset) = (Values::new(), BTreeSet::new());
    for (name, value, at) in
        table.get("environment").iter().flat_map(|all| fields::pairs(all, &['=']))
    {
        if name.contains('\u{a0}') {
            at.fail::<()>("there is a no-break space here, so retype it");
        } else if name.is_empty() || name.contains(char::is_whitespace) {
            project.note(&at, format!("{} is no variable's name, so it is left out", quote(&name)));
        } else if let Some(value) = value.or_else(|| project.variables.values.get(&name).cloned()) {
            if project.retyped.contains(&at.node.place) {
                project.note(
                    &at,
                    format!("{name} stays as it is typed, where Compose would respell it"),
                );
            }
            own.insert(name, value);
        } else {
            project.note(&at, format!("{name} is not set, so it is left out"));
            own.remove(&name);
            unset.insert(name);
        }
    }
    for item in table.get("env_file").iter().flat_map(Field::list) {
        if project.is_first_release() {
            let mut found = Values::new();
            env_file(project, &item, &Values::new(), &mut found);
            one.env.append(&mut found);
        } else {
            env_file(project, &item, &own, &mut one.env);
        }
    }
    one.env.retain(|name, _| !unset.contains(name) || project.is_first_release());
    one.env.extend(own);
}

fn env_file(
    project: &mut Project<'_, '_>,
    field: &Field<'_>,
    own: &Values,
    found: &mut Values,
) -> Option<()> {
    let table = field.is_table().then(|| field.map());
    let get = |key| table.as_ref()?.get(key);
    let path = match &table {
        Some(table) => table.require("path", "name the file")?.path()?,
        None => field.path()?,
    };
    if get("required").is_some_and(|field| !flag(&field)) && !path.exists() {
        return None;
    }
    field.check(
        match get("format").map_or(Some(false), |field| field.choice(&[("raw", true)]))? {
            true => project.variables.read_raw(&path, found),
            false => project.variables.read_file(&path, own, found),
        },
    )
}
