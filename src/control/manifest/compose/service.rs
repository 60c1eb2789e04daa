//! One service as a container.

use super::variables::Values;
use super::{
    EXTENSION, Project, balena, build, environment, files, given, lifecycle, limits, name,
    networks, ports, storage, words,
};
use crate::config::document::{Field, Table, Value};
use crate::control::manifest::fields::{self, each, flag, string};
use crate::control::manifest::services;
use crate::protocol::names::ContainerName;
use crate::protocol::spec::{Container, Dependency, ImageRef, Restart, Size};

/// The keys that [`set`] reads, in order, and some more. Each has the manifest's key that its mistakes
/// are found under.
const KEYS: [(&str, &str); 36] = [
    ("image", "image"),
    ("pull_policy", ""),
    ("entrypoint", "entrypoint"),
    ("command", "command"),
    ("working_dir", "workdir"),
    ("user", "user"),
    ("group_add", "groups"),
    ("hostname", "hostname"),
    ("env_file", "env"),
    ("environment", "env"),
    ("label_file", "labels"),
    ("labels", "labels"),
    ("ports", "ports"),
    ("tmpfs", "tmpfs"),
    ("volumes", "volumes"),
    ("configs", "files"),
    ("secrets", "secrets"),
    ("depends_on", "depends_on"),
    ("network_mode", "network"),
    ("networks", "networks"),
    ("container_name", ""),
    ("dns", "dns"),
    ("extra_hosts", "hosts"),
    ("devices", "devices"),
    ("cap_add", "capabilities"),
    ("cap_drop", "drop_capabilities"),
    ("mem_limit", "memory"),
    ("pids_limit", "pids"),
    ("ulimits", "ulimits"),
    ("sysctls", "sysctls"),
    ("domainname", ""),
    ("logging", "log_size"),
    ("stop_grace_period", "stop_timeout"),
    ("stop_signal", "stop_signal"),
    ("scale", "replicas"),
    ("healthcheck", "health"),
];

/// Some lists are compared item by item, so a vast one is refused before that.
pub(super) fn is_within_limits(table: &Table<'_>) -> bool {
    const MAX_ITEMS: usize = 1000;
    let length = |field: &Field<'_>| {
        if field.is_table() { field.map().entries().count() } else { field.list().len() }
    };
    let lists = [
        "volumes",
        "volumes_from",
        "ports",
        "devices",
        "gpus",
        "security_opt",
        "depends_on",
        "networks",
        "env_file",
    ];
    let mut lists = lists.iter().filter_map(|key| table.get(key));
    if let Some(field) = lists.find(|field| length(field) > MAX_ITEMS) {
        field.fail::<()>(format_args!("this has more than {MAX_ITEMS} items"));
        return false;
    }
    true
}

/// `key` is its name in the file.
pub(super) fn read<'a>(
    project: &mut Project<'a, '_>,
    key: &str,
    name: &ContainerName,
    whole: &Field<'a>,
) -> Container {
    let (table, mut one) = (whole.map(), Container::default());
    project.draft.origins.insert((name.clone(), ""), whole.clone());
    for (key, ours) in KEYS {
        let Some(field) = table.get(key).filter(|field| !matches!(field.node.value, Value::Null))
        else {
            continue;
        };
        set(project, &mut one, key, &field);
        if !ours.is_empty() {
            project.draft.origins.insert((name.clone(), ours), field);
        }
    }
    let is_on = |key| given(&table, key).is_some_and(|field| flag(&field));
    (one.privileged, one.read_only) = (is_on("privileged"), is_on("read_only"));
    (one.init, one.tty, one.stdin) = (is_on("init"), is_on("tty"), is_on("stdin_open"));
    let replicas = given(&table.section("deploy"), "replicas").and_then(|field| field.number());
    one.replicas = replicas.or(one.replicas).filter(|count| *count != 1);
    image(project, name, &mut one, &table);
    environment::read(project, &mut one, &table);
    storage::read(project, name, &mut one, &table);
    limits::read(project, &mut one, &table);
    lifecycle::health(project, key, &mut one, whole);
    networks::drop_needless(project, &mut one, &table);
    table.get("labels").iter().for_each(|labels| balena::read(project, name, labels));
    if key != name.as_str() {
        project.note(whole, format!("{key} is called {name} here, and others reach it by either"));
        networks::add_alias(&mut one, key);
    }
    let is_routed = extension(project, name, &mut one, whole);
    let scheduled = one.schedule.as_ref().map(|_| Restart::Never);
    one.restart = lifecycle::restart(project, &table).or(scheduled).unwrap_or_else(|| {
        let is_server = is_routed && table.get("restart").or(table.get("deploy")).is_none();
        let chosen = if is_server {
            Restart::Always
        } else {
            lifecycle::likely_restart(project, key, &table)
        };
        let word = if chosen == Restart::Always { "always" } else { "on-failure" };
        project.note(
            whole,
            format!("{key} has no restart, so it gets {word}; Compose never restarts it"),
        );
        chosen
    });
    one
}

fn image(
    project: &mut Project<'_, '_>,
    name: &ContainerName,
    one: &mut Container,
    table: &Table<'_>,
) {
    let has_name = table.get("image").is_some_and(|field| !matches!(field.node.value, Value::Null));
    match given(table, "build") {
        Some(field) if project.builds => {
            if !has_name {
                let parts = [&project.name, name.as_str()]
                    .map(|part| part.to_lowercase().replace('_', "-"));
                let own = format!("localhost/{}", parts.join("-")).parse::<ImageRef>();
                one.image = field.check(own).unwrap_or_default();
            }
            project.draft.recipes.extend(build::recipe(project, one.image.clone(), &field));
        }
        Some(field) if has_name => project.note(
            &field,
            "build is not run without --build, so devices must be able to get the image",
        ),
        Some(field) => drop(field.fail::<()>(
            "there is no image; pass --build to build it here and send it through the fleet",
        )),
        None => drop(table.require(
            "image",
            "name the image to run, or lay this file over another with --override",
        )),
    }
}

/// Reads `x-fleet`, and tells whether Traefik routes to the service.
fn extension(
    project: &mut Project<'_, '_>,
    name: &ContainerName,
    one: &mut Container,
    whole: &Field<'_>,
) -> bool {
    let ours = whole.map().section(EXTENSION);
    ours.refuse_unknown(
        &[&["registry_secret", "tunnel", "schedule", "update_lock"][..], &services::EXTENSION_KEYS]
            .concat(),
        |_| None,
    );
    fields::timing(&ours, one);
    one.registry_secret = ours.get("registry_secret").and_then(|field| field.parse());
    one.tunnel = ours
        .get("tunnel")
        .map(|field| fields::named(&field, |_, port| port.number()))
        .unwrap_or_default();
    let (default_name, notes) = (format!("{name}-{}", project.name), &mut project.draft.notes);
    let Some((service_name, service)) =
        services::from_labels(whole, &ours, name, &default_name, one, notes)
    else {
        return false;
    };
    if project.draft.spec.services.insert(service_name.clone(), service).is_some() {
        whole.fail::<()>(format_args!("another service is named {service_name} too"));
    }
    services::limit_services(whole, &project.draft.spec);
    true
}

fn set(project: &mut Project<'_, '_>, one: &mut Container, key: &str, field: &Field<'_>) {
    // As an unset variable leaves it.
    let filled = |field: &Field<'_>| field.scalar() != Some("");
    let items = || field.list().into_iter().filter(filled);
    match key {
        "image" => one.image = field.parse().unwrap_or_default(),
        "pull_policy"
            if !matches!(field.scalar(), Some("missing" | "if_not_present" | "always")) =>
        {
            project.note(field, "pull_policy is ignored; a device gets the image if it lacks it")
        }
        "entrypoint" => one.entrypoint = Some(arguments(project, field)),
        "command" => one.command = arguments(project, field),
        "working_dir" if filled(field) => one.workdir = string(field),
        "user" => one.user = string(field),
        "group_add" => one.groups = each(field, string),
        "hostname" => one.hostname = string(field),
        "label_file" => {
            for item in items() {
                let read = item.path().map(|path| {
                    project.variables.read_file(&path, &Values::new(), &mut one.labels)
                });
                read.and_then(|read| item.check(read));
            }
        }
        "labels" => {
            let pairs =
                fields::pairs(field, &['=']).into_iter().filter(|(key, ..)| !key.is_empty());
            one.labels.extend(pairs.map(|(key, value, _)| (key, value.unwrap_or_default())));
        }
        "ports" if project.is_first_release() && items().all(|item| !item.is_table()) => {
            one.ports = each(field, Field::parse)
        }
        "ports" => items().for_each(|item| _ = ports::read(project, one, &item)),
        "tmpfs" => {
            one.tmpfs = items().filter_map(|item| storage::tmpfs(project, one, &item)).collect()
        }
        "configs" => items().for_each(|item| _ = files::config(project, one, &item)),
        "secrets" => one.secrets = each(field, |item| files::secret(project, item)),
        "depends_on" => lifecycle::depends_on(project, one, field),
        "network_mode" => _ = networks::mode(project, one, field),
        "networks" => networks::attach(one, field),
        // podman's name for it holds the device's; other containers find it by this one.
        "container_name" if filled(field) => {
            string(field).into_iter().for_each(|name| networks::add_alias(one, &name))
        }
        "dns" => one.dns = items().filter_map(|item| item.parse()).collect(),
        "extra_hosts" => hosts(project, one, field),
        "devices" => items().for_each(|item| _ = limits::device(one, &item)),
        "cap_add" => one.capabilities = each(field, Field::parse),
        "cap_drop" => one.drop_capabilities = each(field, Field::parse),
        "ulimits" => one.ulimits = fields::ulimits(field),
        "sysctls" => one.sysctls = fields::settings(field, &['=']),
        "domainname" if filled(field) => {
            one.sysctls.extend(string(field).map(|name| ("kernel.domainname".into(), name)))
        }
        "logging" => one.log_size = log_size(project, field),
        "stop_grace_period" => one.stop_timeout = field.parse(),
        "stop_signal" if filled(field) => one.stop_signal = fields::signal(field),
        "scale" => one.replicas = field.number(),
        _ => {}
    }
}

fn arguments(project: &mut Project<'_, '_>, field: &Field<'_>) -> Vec<String> {
    match field.scalar().filter(|_| !project.is_first_release()).and_then(words::split) {
        Some((words, is_cut)) => {
            if is_cut {
                project.note(
                    field,
                    "as in Compose, no shell runs this, and it ends at the first ; & | < or >",
                );
            }
            words
        }
        // Some that Compose refuses have always been taken here.
        None => fields::arguments(field),
    }
}

fn hosts(project: &mut Project<'_, '_>, one: &mut Container, field: &Field<'_>) {
    let listed = super::merge::as_list(field.node.clone());
    for item in &listed {
        let pair = super::merge::scalar(item).and_then(|text| text.split_once(['=', ':']));
        let Some((name, address)) = pair else {
            field.fail::<()>("write each like nas=192.168.1.9");
            continue;
        };
        let address = address.trim().trim_matches(['[', ']']);
        if one.hosts.insert(name.into(), address.into()).is_some_and(|first| first != address) {
            project.draft.notes.push(item.place.problem(format!("{name} gets only this address")));
        }
    }
}

/// `links`, which give another service a name and wait for it.
pub(super) fn link(project: &mut Project<'_, '_>, own: &ContainerName, service: &Table<'_>) {
    let containers = &mut project.draft.spec.containers;
    for item in service.get("links").iter().flat_map(Field::list) {
        let mut parts = item.text().unwrap_or_default().splitn(2, ':');
        let Some(other) = name::<ContainerName>(&item, parts.next().unwrap_or_default()) else {
            continue;
        };
        if let Some((other, alias)) = containers.get_mut(&other).zip(parts.next()) {
            networks::add_alias(other, alias);
        }
        let own = containers.entry(own.clone()).or_default();
        own.depends_on.entry(other).or_insert(Dependency::Started);
    }
}

/// podman keeps one file, so it gets the room of all of Docker's.
fn log_size(project: &mut Project<'_, '_>, field: &Field<'_>) -> Option<Size> {
    let table = field.map();
    if let Some(driver) =
        given(&table, "driver").filter(|one| !matches!(one.scalar(), Some("json-file" | "local")))
    {
        project.note(
            &driver,
            "the driver is ignored; the log stays on the device, for `fleetctl logs`",
        );
        return None;
    }
    let options = table.section("options");
    for (key, field) in
        options.entries().filter(|(key, _)| !matches!(*key, "max-size" | "max-file"))
    {
        project.note(&field, format!("{key} is ignored; only a log's size can be set"));
    }
    let files: u16 = given(&options, "max-file").map_or(Some(1), |field| field.number())?;
    let Size(bytes) =
        given(&options, "max-size").filter(|size| size.scalar() != Some("-1"))?.parse()?;
    Some(Size((bytes.min(1 << 40) * u64::from(files.max(1))).max(16 << 10)))
}
