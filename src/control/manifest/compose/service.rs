//! One service as a container.

use super::variables::Values;
use super::{
    EXTENSION, Project, balena, build, files, given, lifecycle, limits, name, networks, storage,
    words,
};
use crate::config::document::{Field, Table, Value};
use crate::control::manifest::fields::{self, each, flag, string};
use crate::control::manifest::{EarlierSplit, services};
use crate::protocol::names::ContainerName;
use crate::protocol::spec::{Container, Dependency, ImageRef, Port, Restart, Size};
use crate::sys::text::quote;
use std::net::IpAddr;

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
        set(project, name, &mut one, key, &field);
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
    environment(project, &mut one, &table);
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
    one.restart = lifecycle::restart(project, &table).unwrap_or_else(|| {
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
        Some(field) if has_name => project
            .note(&field, "build is not run without --build, so devices get the image as it is"),
        Some(field) => drop(field.fail::<()>(
            "there is no image; pass --build to build it here and send it through the fleet",
        )),
        None => drop(table.require("image", "name the image to run")),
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
        &[&["registry_secret", "tunnel"][..], &services::EXTENSION_KEYS].concat(),
        |_| None,
    );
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

fn set(
    project: &mut Project<'_, '_>,
    name: &ContainerName,
    one: &mut Container,
    key: &str,
    field: &Field<'_>,
) {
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
        "entrypoint" => one.entrypoint = Some(arguments(project, name, true, field)),
        "command" => one.command = arguments(project, name, false, field),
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
        "ports" => items().for_each(|item| _ = port(project, one, &item)),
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

fn arguments(
    project: &mut Project<'_, '_>,
    name: &ContainerName,
    is_entrypoint: bool,
    field: &Field<'_>,
) -> Vec<String> {
    let Some(line) = field.scalar() else { return each(field, string) };
    let as_shell = fields::shell_words(line);
    // What Compose refuses has always been taken here.
    let read = words::split(line)
        .or_else(|cause| as_shell.clone().map(|words| (words, false)).ok_or(cause));
    let (words, is_cut) = field.check(read).unwrap_or_default();
    let place = field.node.place.clone();
    let cut = is_cut.then(|| {
        place.problem("as in Compose, no shell runs this, and it ends at the first ; & | < or >")
    });
    project.draft.notes.extend(cut.clone());
    if let Some(words) = as_shell.filter(|other| *other != words) {
        project.draft.splits.push(EarlierSplit {
            container: name.clone(),
            is_entrypoint,
            words,
            place,
            cut,
        });
    }
    words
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

/// `environment`, over each `env_file`.
fn environment(project: &mut Project<'_, '_>, one: &mut Container, table: &Table<'_>) {
    let (mut own, mut unset) = (Values::new(), Vec::new());
    for (name, value, at) in
        table.get("environment").iter().flat_map(|all| fields::pairs(all, &['=']))
    {
        if name.is_empty() || name.contains(char::is_whitespace) {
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
            unset.push(name);
        }
    }
    for item in table.get("env_file").iter().flat_map(Field::list) {
        env_file(project, &item, &own, &mut one.env);
    }
    one.env.retain(|name, _| !unset.contains(name));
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

fn port(project: &mut Project<'_, '_>, one: &mut Container, field: &Field<'_>) -> Option<()> {
    let mut text = field.scalar().map(|text| text.trim().trim_start_matches(':').to_owned());
    if field.scalar().is_some_and(|text| text.matches(':').count() > 2) {
        text = string(field);
    } else if field.is_table() {
        let table = field.map();
        let get = |key| given(&table, key).and_then(|field| field.text());
        let ip = get("host_ip").map(|ip| format!("{ip}:")).unwrap_or_default();
        let target = table.require("target", "name the container's port")?.text()?;
        let (published, protocol) =
            (get("published").unwrap_or(""), get("protocol").unwrap_or("tcp"));
        text = Some(format!("{ip}{published}:{target}/{protocol}"));
    }
    let mut text = text.or_else(|| string(field))?;
    // Docker picks a free one.
    if let Some((host, inside)) = text.rsplit_once(':').filter(|(_, inside)| !inside.contains('-'))
        && let Some((first, _)) = host.rsplit_once('-').filter(|_| !text.contains("${"))
    {
        text = format!("{first}:{inside}");
        project.note(field, "it is published on the first port of that range");
    }
    let mut port: Port = field.check(text.parse())?;
    // Compose publishes once what it is told twice, even in ranges that overlap.
    let is_everywhere = |port: &Port| port.ip.is_none_or(|ip| ip.is_unspecified());
    let shift = |port: &Port| port.host.map(|host| i32::from(host) - i32::from(port.container));
    let end = |port: &Port| u32::from(port.container) + u32::from(port.count);
    for other in one
        .ports
        .extract_if(.., |other| {
            (other.ip == port.ip || (is_everywhere(other) && is_everywhere(&port)))
                && (other.transport, shift(other)) == (port.transport, shift(&port))
                && u32::from(other.container.max(port.container)) < end(other).min(end(&port))
        })
        .collect::<Vec<_>>()
    {
        let ips = [other.ip, port.ip];
        let is_six = |ip: &Option<IpAddr>| ip.is_some_and(|ip| ip.is_ipv6());
        if is_six(&ips[0]) != is_six(&ips[1]) {
            project.note(field, format!("{port} is published on IPv4 only"));
        }
        let first = if other.container <= port.container { other } else { port };
        let count = (end(&other).max(end(&port)) - u32::from(first.container)) as u16;
        port = Port { count, ip: ips[usize::from(is_six(&ips[0]))], ..first };
    }
    one.ports.push(field.check(port.to_string().parse())?);
    Some(())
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
