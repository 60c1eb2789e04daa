//! Compose files. A key is honoured, or noted, or refused by name; see [`fates`].

mod balena;
mod build;
mod env_file;
mod environment;
mod fates;
mod files;
mod lifecycle;
mod limits;
mod load;
mod merge;
mod networks;
mod ports;
mod service;
mod storage;
#[cfg(test)]
mod tests;
mod variables;
mod words;
mod yaml;

use super::fields::{each, flag, policy, string};
use super::folders::Folders;
use super::{ComposeOptions, Draft, Manifest, Options, advanced};
use crate::config::document::{Field, Node, Place, Problem, Problems, Reader, Table, Value};
use crate::protocol::names::{ContainerName, NetworkName};
use crate::protocol::spec::advanced::{CONTAINER, SIBLING};
use crate::protocol::spec::{Advanced, Container, Dependency};
use crate::sys::{digest, text};
use serde_json::json;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use variables::{Dialect, Variables};

/// Holds what Compose has no key for.
const EXTENSION: &str = "x-fleet";
/// Of the services that are read. The spec's own limit is lower, and has the words for it.
const MAX_SERVICES: usize = 200;

/// The file as a whole, for its services to look things up in.
struct Project<'a, 'p> {
    root: Table<'a>,
    /// As given. It is checked later.
    name: String,
    folder: &'p Path,
    variables: Variables,
    /// Where Compose would rewrite a number or a boolean.
    retyped: BTreeSet<Place>,
    builds: bool,
    is_sealed: bool,
    /// Those of all services so far.
    mounts: usize,
    folders: Folders,
    draft: Draft<'a>,
}

impl<'a> Project<'a, '_> {
    fn note(&mut self, field: &Field<'_>, message: impl Into<String>) {
        self.draft.notes.push(field.node.place.problem(message));
    }

    fn is_first_release(&self) -> bool {
        self.variables.dialect == Dialect::FirstRelease
    }

    fn is_in_profile(&self, service: &Field<'_>) -> bool {
        let active = self.variables.values.get("COMPOSE_PROFILES").map_or("", String::as_str);
        let own: Vec<String> =
            service.map().get("profiles").map(|all| each(&all, string)).unwrap_or_default();
        own.is_empty()
            || active.split(',').any(|one| one == "*" || own.iter().any(|name| name == one.trim()))
    }

    /// Those that are to run.
    fn services(&self) -> std::vec::IntoIter<(&'a str, Field<'a>)> {
        let all = self.root.section("services");
        let running = all.entries().take(MAX_SERVICES).filter(|(_, one)| self.is_in_profile(one));
        Vec::from_iter(running).into_iter()
    }

    /// The service that `service:NAME` or `container:NAME` means.
    fn sibling(&self, reference: &str) -> Option<&'a str> {
        let (kind, wanted) = reference.split_once(':')?;
        let is_meant = |(key, service): &(&str, Field<'_>)| match kind {
            "service" => *key == wanted,
            "container" => {
                service.map().get("container_name").and_then(|own| own.scalar()) == Some(wanted)
            }
            _ => false,
        };
        self.services().find(is_meant).map(|(key, _)| key)
    }

    /// The same as the spec names it, which `one` then waits for.
    fn owner(&self, one: &mut Container, at: &Field<'_>, reference: &str) -> Option<String> {
        let key = self.sibling(reference).or_else(|| {
            at.fail(format_args!(
                "{} is no service of this project; add it, or include its file",
                text::quote(reference)
            ))
        })?;
        let name: ContainerName = name(at, key)?;
        one.depends_on.entry(name.clone()).or_insert(Dependency::Started);
        Some(format!("{SIBLING}{name}"))
    }
}

/// The value of `key`, unless it is blank, as an unset variable leaves it.
fn given<'a>(table: &Table<'a>, key: &str) -> Option<Field<'a>> {
    table
        .get(key)
        .filter(|field| !matches!(field.node.value, Value::Null) && field.scalar() != Some(""))
}

/// Refuses any value of `key` but those that mean what we do anyway.
fn only_values(table: &Table<'_>, key: &str, honoured: &[&str]) {
    if let Some(field) = given(table, key)
        && let Some(given) = field.text().filter(|given| !honoured.contains(given))
    {
        field.fail::<()>(format_args!(
            "{} is not supported; use {}",
            text::quote(given),
            honoured.join(" or ")
        ));
    }
}

/// The names in a list, or in a table with each one's settings.
fn names<'a>(field: &Field<'a>) -> Vec<(&'a str, Field<'a>, Option<Table<'a>>)> {
    match field.is_table() {
        true => {
            field.map().entries().map(|(key, one)| (key, one.clone(), Some(one.map()))).collect()
        }
        false => each(field, |item| Some((item.text()?.trim(), item.clone(), None))),
    }
}

/// At most `length` characters that any name may have.
fn word(given: &str, length: usize) -> String {
    let plain = given.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
    format!("{plain:.length$}").trim_matches(['-', '_']).into()
}

/// Compose's names may have dots, and be of any length.
fn name<T: FromStr<Err: Display>>(at: &Field<'_>, given: &str) -> Option<T> {
    let is_composes = given.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let marked = || format!("{}-{}", word(given, 33), digest::short(given.as_bytes(), 6));
    let other = || word(given, given.len()).parse().or_else(|_| marked().parse()).ok();
    at.check(given.parse().or_else(|cause| is_composes.then(other).flatten().ok_or(cause)))
}

/// Sets one entry of the table `key` under `advanced`.
fn put(one: &mut Container, key: &str, entry: &str, field: &Field<'_>) {
    let mut table = one.advanced.get(key).clone();
    table[entry] = json!(field.text().unwrap_or_default().trim());
    advanced::set(&mut one.advanced, CONTAINER, key, field, table);
}

/// As they are written, with nothing filled in or merged.
pub(super) fn documents(file: &Path, source: &str) -> Result<Vec<Node>, Problems> {
    Ok(yaml::parse(file, source, &mut Vec::new())?)
}

pub(super) fn read(
    file: &Path,
    source: &str,
    folder: &Path,
    options: &Options,
    compose: &ComposeOptions,
) -> Result<Manifest, Problems> {
    let mut loader = load::Loader::new(compose.is_sealed);
    let mut files = vec![(file.to_owned(), source.to_owned())];
    // Once, since one may be a pipe.
    for file in &compose.overrides {
        files.push((file.clone(), loader.open(file, &Place::whole(file))?));
    }
    let read = |dialect| read_as(dialect, loader.clone(), &files, folder, options, compose);
    let manifest = read(Dialect::Compose)?;
    let earlier = if compose.is_sealed { None } else { read(Dialect::FirstRelease).ok() };
    Ok(Manifest { earlier: earlier.map(Box::new), ..manifest })
}

/// `files` has the main file and then its overrides, each with its text.
fn read_as(
    dialect: Dialect,
    mut loader: load::Loader,
    files: &[(PathBuf, String)],
    folder: &Path,
    options: &Options,
    compose: &ComposeOptions,
) -> Result<Manifest, Problems> {
    let (file, source) = &files[0];
    let mut variables = Variables::load(dialect, folder, None, &options.environment)?;
    if dialect == Dialect::Compose
        && let Some(name) =
            options.name.as_ref().map(ToString::to_string).or_else(|| yaml::name(file, source))
    {
        variables.values.entry("COMPOSE_PROJECT_NAME".into()).or_insert(name);
    }
    let document = loader.project(files, folder, &mut variables)?;
    let reader = Reader::within((!compose.is_sealed).then_some(folder));
    let whole = reader.root(&document);
    let root = whole.map();
    let name = options.name.as_ref().map(|name| name.as_str());
    let name =
        name.or(root.get("name").and_then(|field| field.scalar())).unwrap_or("x").trim().into();
    let mut project = Project {
        root: root.clone(),
        name,
        folder,
        variables,
        retyped: loader.retyped.into_iter().collect(),
        builds: compose.build,
        is_sealed: compose.is_sealed,
        mounts: 0,
        folders: Folders::default(),
        draft: Draft::default(),
    };
    fates::check(&whole, "", &|place| place == "services", &mut project.draft.notes);
    read_services(&mut project);
    read_networks(&mut project);
    let Project { mut draft, mut folders, variables, .. } = project;
    let sound = reader.is_sound();
    draft.notes.extend(variables.blanks.iter().cloned());
    if !compose.is_sealed {
        draft.notes.extend(unread(file, &variables, compose));
    }
    draft.carrier.paths.extend(loader.opened);
    let ours = root.section(EXTENSION);
    ours.refuse_unknown(
        &[
            "selector",
            "probation",
            "isolated",
            "delivery",
            "rollout",
            "folders",
            "host",
            "keep_logs",
        ],
        |_| None,
    );
    if let Some(field) = ours.get("selector").filter(|_| compose.is_sealed) {
        field.fail::<()>("remove it, since the resource says which devices run this");
    }
    if let Some(field) = ours.get("isolated").filter(flag) {
        draft.spec.isolate();
        let open = draft.spec.networks.iter().filter(|(_, one)| !one.is_own_bridge());
        draft.notes.extend(open.map(|(name, _)| {
            field.node.place.problem(format!("others still reach it on the network {name}"))
        }));
    }
    folders.is_writable = ours
        .get("folders")
        .and_then(|field| field.choice(&[("writable", true), ("read-only", false)]));
    folders.base = draft.spec.containers.clone();
    draft.folders = Some(folders);
    draft.spec.probation = ours.get("probation").and_then(|field| field.parse());
    draft.spec.keep_logs = super::fields::keep_logs(&ours);
    ours.get("host").iter().for_each(|field| super::host::read(&mut draft, field));
    draft.through_fleet = super::fields::delivery(&ours) || !draft.recipes.is_empty();
    draft.policy = ours.get("rollout").map(|field| policy(&field)).unwrap_or_default();
    draft.name = options
        .name
        .clone()
        .or_else(|| root.require("name", "add it, or pass --name NAME")?.parse());
    draft.selector = options.selector.clone().or_else(|| match ours.get("selector") {
        Some(field) => field.parse(),
        None => whole
            .fail("a Compose file has no selector; pass -l SELECTOR, or -l '*' for every device, or set x-fleet.selector"),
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

fn read_services(project: &mut Project<'_, '_>) {
    let Some(all) = project.root.require("services", "is this a Compose file?") else { return };
    if all.map().entries().nth(MAX_SERVICES).is_some() {
        all.fail::<()>(format_args!("a project has at most {MAX_SERVICES} services"));
        return;
    }
    for (key, service) in all.map().entries() {
        if let Some(profiles) =
            service.map().get("profiles").filter(|_| !project.is_in_profile(&service))
        {
            let why = "since COMPOSE_PROFILES names none of its profiles";
            project.note(&profiles, format!("{key} is left out, {why}"));
        }
    }
    let mut read = std::collections::BTreeMap::new();
    for (key, service) in project.services() {
        let builds = project.builds;
        let is_unread = |place: &str| place == "services.*.build" && !builds;
        fates::check(&service, "services.*", &is_unread, &mut project.draft.notes);
        let Some(name) = name::<ContainerName>(&service, key) else { continue };
        if !service::is_within_limits(&service.map()) {
            continue;
        }
        let container = service::read(project, key, &name, &service);
        if project.draft.spec.containers.insert(name.clone(), container).is_some() {
            service
                .fail::<()>(format_args!("another service is called {name} here too; rename one"));
        }
        read.insert(name, service.map());
    }
    read.iter().for_each(|(name, service)| service::link(project, name, service));
}

fn read_networks(project: &mut Project<'_, '_>) {
    let containers = project.draft.spec.containers.values();
    let used: BTreeSet<NetworkName> =
        containers.flat_map(|one| one.attachments().into_keys()).collect();
    for (key, field) in project.root.section("networks").entries() {
        let Some(name) = name::<NetworkName>(&field, key) else { continue };
        let network = networks::declared(project, key, &field);
        if let Some(shared) = network
            .shared_name()
            .filter(|_| network.advanced.has("external") && used.contains(&name))
        {
            project.note(&field, format!("a device that lacks the network {shared} makes it, for its deployments to share"));
        }
        // One that nobody joins must not take a permission, or a newer agent.
        if (used.contains(&name) || network.advanced == Advanced::default())
            && project.draft.spec.networks.insert(name.clone(), network).is_some()
        {
            field.fail::<()>(format_args!("another network is called {name} here too; rename one"));
        }
    }
}

/// What Compose would read by itself, and we don't.
fn unread(file: &Path, variables: &Variables, compose: &ComposeOptions) -> Vec<Problem> {
    let is_usual = super::COMPOSE_FILES.iter().any(|name| file.ends_with(name));
    let stems = ["compose", "docker-compose"]
        .into_iter()
        .filter(|_| is_usual)
        .map(|stem| file.with_file_name(stem));
    let others = stems
        .chain([file.to_owned()])
        .flat_map(|one| ["override.yaml", "override.yml"].map(|end| one.with_extension(end)));
    let is_read = |other: &Path| {
        compose.overrides.iter().any(|one| one.canonicalize().ok() == other.canonicalize().ok())
    };
    let others = others.filter(|other| other.exists() && !is_read(other));
    let mut notes = Vec::from_iter(
        others.map(|other| Place::whole(&other).problem("not read; name it with --override")),
    );
    if variables.values.contains_key("COMPOSE_FILE") && compose.overrides.is_empty() {
        notes.push(
            Place::whole(file)
                .problem("COMPOSE_FILE is not read; name further files with --override"),
        );
    }
    notes
}
