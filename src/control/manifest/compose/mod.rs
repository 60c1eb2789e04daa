//! Compose files. A key is honoured, or noted, or refused by name.

mod service;
mod storage;
mod variables;
mod yaml;

use super::fields::{flag, named, policy};
use super::{Draft, Manifest, Options};
use crate::config::document::{Field, Place, Problems, Reader, Table};
use crate::protocol::spec::Network;
use crate::sys::text;
use std::path::Path;
use variables::Variables;

const KEYS: &[&str] = &["version", "name", "services", "volumes", "networks", "configs", "secrets"];
/// Holds what Compose has no key for.
const EXTENSION: &str = "x-fleet";

/// The file as a whole, for its services to look things up in.
struct Project<'a, 'p> {
    root: Table<'a>,
    /// As given. It is checked later.
    name: String,
    folder: &'p Path,
    variables: Variables,
    draft: Draft<'a>,
}

impl Project<'_, '_> {
    fn note(&mut self, field: &Field<'_>, message: impl Into<String>) {
        self.draft.notes.push(field.node.place.problem(message));
    }
}

/// A mapping with no keys but `honoured`, and extensions.
fn only<'a>(field: &Field<'a>, honoured: &[&str]) -> Table<'a> {
    let table = field.map();
    let others =
        table.entries().filter(|(key, _)| !honoured.contains(key) && !key.starts_with("x-"));
    for (key, value) in others.take(100) {
        let fix = match key {
            "extends" | "include" => "`docker compose config` prints one file without it".into(),
            _ => match text::closest(key, honoured.iter().copied())
                .filter(|meant| strsim::osa_distance(key, meant) <= 2)
            {
                Some(meant) => format!("did you mean \"{meant}\"?"),
                None => "remove it if the deployment works without".into(),
            },
        };
        value.fail::<()>(format_args!("this key is not supported; {fix}"));
    }
    table
}

/// Refuses any value of `key` but those that mean what we do anyway.
fn only_values(table: &Table<'_>, key: &str, honoured: &[&str]) {
    if let Some(field) = table.get(key)
        && let Some(given) = field.text().filter(|given| !honoured.contains(given))
    {
        field.fail::<()>(format_args!(
            "{} is not supported; use {}",
            text::quote(given),
            honoured.join(" or ")
        ));
    }
}

pub(super) fn read(
    file: &Path,
    source: &str,
    folder: &Path,
    options: &Options,
) -> Result<Manifest, Problems> {
    let mut document = yaml::parse(file, source)?;
    let mut problems = Vec::new();
    let mut variables = Variables::load(folder, &options.environment)?;
    variables.fill_all(&mut document, &mut problems);
    if !problems.is_empty() {
        return Err(Problems(problems));
    }
    let reader = Reader::new(folder);
    let whole = reader.root(&document);
    let root = only(&whole, KEYS);
    let name = options
        .name
        .as_ref()
        .map(|name| name.as_str())
        .or(root.get("name").and_then(|field| field.scalar()))
        .unwrap_or("x")
        .trim()
        .into();
    let mut project =
        Project { root: root.clone(), name, folder, variables, draft: Draft::default() };
    if let Some(field) = root.get("networks") {
        project.draft.spec.networks = named(&field, |_, value| Some(network(value)));
    }
    storage::check_declarations(&root);
    if let Some(field) = root.require("services", "is this a Compose file?") {
        project.draft.spec.containers =
            named(&field, |name, value| service::read(&mut project, name, value));
        service::link(&mut project, &field.map());
    }
    let Project { mut draft, variables, .. } = project;
    let sound = reader.is_sound();
    draft.notes.extend(variables.blanks.iter().cloned());
    for extension in ["override.yaml", "override.yml"]
        .map(|end| file.with_extension(end))
        .iter()
        .filter(|other| other.exists())
    {
        draft.notes.push(
            Place::whole(extension)
                .problem("not read; `docker compose config` prints the two merged"),
        );
    }
    let ours = root.section(EXTENSION);
    ours.refuse_unknown(&["selector", "probation", "isolated", "delivery", "rollout"], |_| None);
    if ours.get("isolated").is_some_and(|field| flag(&field)) {
        draft.spec.isolate();
    }
    draft.spec.probation = ours.get("probation").and_then(|field| field.parse());
    draft.through_fleet = super::fields::delivery(&ours);
    draft.policy = ours.get("rollout").map(|field| policy(&field)).unwrap_or_default();
    draft.name = options.name.clone().or_else(|| root.require("name", "pass --name NAME")?.parse());
    draft.selector = options.selector.clone().or_else(|| match ours.get("selector") {
        Some(field) => field.parse(),
        None => whole
            .fail("a Compose file has no selector; pass -l SELECTOR, or -l '*' for every device"),
    });
    // A blank variable is the likeliest cause of whatever else is wrong.

    reader.finish(draft.finish(&whole, sound)).map_err(|Problems(problems)| {
        let causes = variables
            .blanks
            .into_iter()
            .filter(|blank| problems.iter().any(|problem| problem.place == blank.place));
        Problems([causes.collect(), problems].concat())
    })
}

fn network(field: &Field<'_>) -> Network {
    let table = only(field, &["driver", "internal", "ipam"]);
    only_values(&table, "driver", &["bridge"]);
    let ipam = table.get("ipam").map(|ipam| only(&ipam, &["driver", "config"]));
    ipam.iter().for_each(|ipam| only_values(ipam, "driver", &["default"]));
    let pools =
        ipam.and_then(|ipam| ipam.get("config")).map(|config| config.list()).unwrap_or_default();
    pools.iter().skip(1).for_each(|second| _ = second.fail::<()>("only one subnet is supported"));
    let pool = pools.first().map(|pool| only(pool, &["subnet", "gateway"]));
    let get = |key| pool.as_ref()?.get(key);
    Network {
        internal: table.get("internal").is_some_and(|field| flag(&field)),
        subnet: get("subnet").and_then(|field| field.parse()),
        gateway: get("gateway").and_then(|field| field.parse()),
        isolated: false,
    }
}
