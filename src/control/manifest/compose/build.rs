//! A service's `build`, as the arguments that podman and Docker both take.

use super::load::is_remote;
use super::{Project, given, storage};
use crate::config::document::{Field, Table};
use crate::control::manifest::fields::{self, flag, string};
use crate::control::manifest::recipe::{Dockerfile, Recipe};
use crate::protocol::spec::{ImageRef, Size};
use std::path::PathBuf;

pub(super) fn recipe(
    project: &Project<'_, '_>,
    image: ImageRef,
    field: &Field<'_>,
) -> Option<Recipe> {
    let table = field.is_table().then(|| field.map());
    let get = |key| given(table.as_ref()?, key);
    let at = if field.is_table() { get("context") } else { Some(field.clone()) };
    let context = at.as_ref().map_or(Some("."), Field::text)?;
    let named = get("dockerfile").and_then(|field| string(&field));
    let inline = get("dockerfile_inline").and_then(|field| string(&field));
    let (context, dockerfile) = match is_remote(context) {
        true => (PathBuf::from(context), named.map(|name| Dockerfile::At(name.into()))),
        false => {
            let folder: PathBuf = project.folder.join(".").join(context).components().collect();
            let found = match named {
                Some(name) => {
                    Some(folder.join(name)).filter(|file| file.is_file()).map(Dockerfile::At)
                }
                None => Dockerfile::find(&folder),
            };
            if found.is_none() && inline.is_none() {
                let fault = if folder.is_dir() { "lacks that Dockerfile" } else { "is no folder" };
                return field.fail(format_args!("{} {fault}", folder.display()));
            }
            (folder, found)
        }
    };
    Some(Recipe {
        image,
        context,
        dockerfile: inline.map(Dockerfile::Text).or(dockerfile),
        flags: table.map(|table| flags(project, &table)).unwrap_or_default(),
        place: field.node.place.clone(),
    })
}

fn flags(project: &Project<'_, '_>, table: &Table<'_>) -> Vec<String> {
    let mut all = Vec::new();
    for (key, field) in table.entries().filter(|(key, _)| given(table, key).is_some()) {
        let pairs = |separators| fields::pairs(&field, separators).into_iter();
        let (name, values): (_, Vec<String>) = match key {
            "target" | "network" => (key, string(&field).into_iter().collect()),
            "no_cache" if flag(&field) => ("no-cache", vec!["true".into()]),
            // podman can only leave out the cache for all stages.
            "no_cache_filter" => ("no-cache", vec!["true".into()]),
            "pull" if flag(&field) => ("pull", vec!["true".into()]),
            "shm_size" => {
                ("shm-size", field.parse().map(|Size(n)| n.to_string()).into_iter().collect())
            }
            "args" => {
                let set = pairs(&['=']).filter_map(|(name, value, _)| {
                    let value = value.or_else(|| project.variables.values.get(&name).cloned())?;
                    Some(format!("{name}={value}"))
                });
                ("build-arg", set.collect())
            }
            "labels" | "ssh" => {
                let both = |(name, value, _)| match value {
                    Some(value) => format!("{name}={value}"),
                    None => name,
                };
                (if key == "ssh" { key } else { "label" }, pairs(&['=']).map(both).collect())
            }
            "extra_hosts" => (
                "add-host",
                fields::hosts(&field).iter().map(|(name, ip)| format!("{name}:{ip}")).collect(),
            ),
            "ulimits" => (
                "ulimit",
                fields::ulimits(&field).iter().map(|(name, n)| format!("{name}={n}")).collect(),
            ),
            "additional_contexts" => {
                let context = |(name, value, at): (String, Option<String>, Field<'_>)| match value?
                {
                    other if other.starts_with("service:") => {
                        at.fail("make that service a stage of this Dockerfile")
                    }
                    other if is_remote(&other) => Some(format!("{name}={other}")),
                    path => Some(format!("{name}={}", project.folder.join(path).display())),
                };
                ("build-context", pairs(&['=']).filter_map(context).collect())
            }
            "secrets" => ("secret", fields::each(&field, |item| secret(project, item))),
            _ => continue,
        };
        all.extend(values.iter().map(|value| format!("--{name}={value}")));
    }
    all
}

fn secret(project: &Project<'_, '_>, field: &Field<'_>) -> Option<String> {
    let (key, target) = storage::reference(field)?;
    let (id, declaration) =
        (target.unwrap_or(key), storage::declared(project, "secrets", key, field)?);
    match declaration.get("environment") {
        Some(variable) => Some(format!("id={id},env={}", variable.text()?)),
        None => {
            let file = declaration.require("file", "a build reads it on this machine")?.path()?;
            Some(format!("id={id},src={}", file.display()))
        }
    }
}
