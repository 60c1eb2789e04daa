//! One service as a container.

use super::{EXTENSION, Project, only, only_values, storage};
use crate::config::document::{Field, Table, Value};
use crate::control::manifest::fields::{self, RESTARTS, each, flag, named_or_listed, string};
use crate::control::manifest::services;
use crate::protocol::names::ContainerName;
use crate::protocol::spec::{
    Attachment, Container, Dependency, Health, NetworkMode, Port, Restart, Size, Span,
};
use std::collections::BTreeMap;
use std::time::Duration;

/// Each key, in the order of reading, with the manifest's key that its mistakes are found under.
const KEYS: [(&str, &str); 46] = [
    ("image", "image"),
    ("build", ""),
    ("pull_policy", ""),
    ("profiles", ""),
    ("entrypoint", "entrypoint"),
    ("command", "command"),
    ("working_dir", "workdir"),
    ("user", "user"),
    ("group_add", "groups"),
    ("hostname", "hostname"),
    ("env_file", "env"),
    ("environment", "env"),
    ("labels", "labels"),
    ("ports", "ports"),
    ("expose", ""),
    ("tmpfs", "tmpfs"),
    ("volumes", "volumes"),
    ("configs", "files"),
    ("secrets", "secrets"),
    ("network_mode", "network"),
    ("networks", "networks"),
    ("container_name", ""),
    ("dns", "dns"),
    ("extra_hosts", "hosts"),
    ("devices", "devices"),
    ("cap_add", "capabilities"),
    ("cap_drop", "drop_capabilities"),
    ("privileged", "privileged"),
    ("security_opt", ""),
    ("read_only", "read_only"),
    ("init", "init"),
    ("tty", "tty"),
    ("stdin_open", "stdin"),
    ("mem_limit", "memory"),
    ("cpus", "cpus"),
    ("pids_limit", "pids"),
    ("shm_size", "shm_size"),
    ("ulimits", "ulimits"),
    ("sysctls", "sysctls"),
    ("logging", "log_size"),
    ("restart", "restart"),
    ("stop_grace_period", "stop_timeout"),
    ("stop_signal", "stop_signal"),
    ("scale", "replicas"),
    ("depends_on", "depends_on"),
    ("healthcheck", "health"),
];

pub(super) fn read<'a>(
    project: &mut Project<'a, '_>,
    name: &ContainerName,
    whole: &Field<'a>,
) -> Option<Container> {
    if let Some(profiles) =
        whole.map().get("profiles").filter(|profiles| !in_profile(project, profiles))
    {
        project.note(
            &profiles,
            format!("{name} is left out, since COMPOSE_PROFILES names none of its profiles"),
        );
        return None;
    }
    let table = only(whole, &[&KEYS.map(|(key, _)| key)[..], &["deploy", "links"]].concat());
    table.require("image", "devices don't build, so push an image and name it here");
    project.draft.origins.insert((name.clone(), ""), whole.clone());
    // Without a policy it may be a job. If it is a server, nobody is there to start it again.
    let serves = ["ports", "expose", "healthcheck"].iter().any(|key| table.get(key).is_some());
    let restart =
        if serves && !is_awaited(project, name) { Restart::Always } else { Restart::OnFailure };
    let mut one = Container { restart, ..Container::default() };
    for (key, ours) in KEYS {
        let Some(field) = table.get(key).filter(|field| !matches!(field.node.value, Value::Null))
        else {
            continue;
        };
        set(project, &mut one, &table, key, &field);
        if !ours.is_empty() {
            project.draft.origins.insert((name.clone(), ours), field);
        }
    }
    table.get("deploy").iter().for_each(|field| deploy(&mut one, field));
    let ours = table.section(EXTENSION);
    ours.refuse_unknown(
        &[&["registry_secret", "tunnel"][..], &services::EXTENSION_KEYS].concat(),
        |_| None,
    );
    one.registry_secret = ours.get("registry_secret").and_then(|field| field.parse());
    one.tunnel = ours
        .get("tunnel")
        .map(|field| fields::named(&field, |_, port| port.number()))
        .unwrap_or_default();
    one.replicas.take_if(|count| *count == 1);
    let default_name = format!("{name}-{}", project.name);
    if let Some((service_name, service, note)) =
        services::from_labels(whole, &ours, name, &default_name, &mut one)
    {
        note.into_iter().for_each(|note| project.note(whole, note));
        if table.get("restart").is_none() && table.get("deploy").is_none() {
            one.restart = Restart::Always;
        }
        if project.draft.spec.services.insert(service_name.clone(), service).is_some() {
            whole.fail::<()>(format_args!("another service is named {service_name} too"));
        }
        services::limit_services(whole, &project.draft.spec);
    }
    Some(one)
}

/// Whether another service waits for this one to complete.
fn is_awaited(project: &Project<'_, '_>, name: &ContainerName) -> bool {
    project.root.section("services").entries().any(|(_, service)| {
        let path = ["depends_on", name.as_str(), "condition"];
        let condition = path
            .iter()
            .try_fold(service, |field, key| field.is_table().then(|| field.map().get(key))?);
        condition.and_then(|field| field.scalar()) == Some("service_completed_successfully")
    })
}

fn in_profile(project: &Project<'_, '_>, profiles: &Field<'_>) -> bool {
    let active = project.variables.values.get("COMPOSE_PROFILES").map_or("", String::as_str);
    let profiles: Vec<String> = each(profiles, string);
    profiles.is_empty()
        || active.split(',').any(|one| one == "*" || profiles.iter().any(|name| name == one.trim()))
}

fn set(
    project: &mut Project<'_, '_>,
    one: &mut Container,
    table: &Table<'_>,
    key: &str,
    field: &Field<'_>,
) {
    match key {
        "image" => one.image = field.parse().unwrap_or_default(),
        "build" => {
            project.note(field, "build is not run; devices pull the image, so push it first")
        }
        "pull_policy" => only_values(table, key, &["missing", "if_not_present", "always"]),
        // A deployment's containers reach all of each other's ports.
        "expose" | "profiles" => {}
        "entrypoint" => one.entrypoint = Some(fields::arguments(field)),
        "command" => one.command = fields::arguments(field),
        "working_dir" => one.workdir = string(field),
        "user" => one.user = string(field),
        "group_add" => one.groups = each(field, string),
        "hostname" => one.hostname = string(field),
        "env_file" => field
            .list()
            .iter()
            .for_each(|item| one.env.extend(env_file(project, item).unwrap_or_default())),
        "environment" => {
            for (name, value, at) in fields::pairs(field, &['=']) {
                match value.or_else(|| project.variables.values.get(&name).cloned()) {
                    Some(value) => drop(one.env.insert(name, value)),
                    None => project.note(&at, format!("{name} is not set, so it is left out")),
                }
            }
        }
        "labels" => {
            one.labels = fields::pairs(field, &['='])
                .into_iter()
                .map(|(key, value, _)| (key, value.unwrap_or_default()))
                .collect()
        }
        "ports" => one.ports = each(field, port),
        "tmpfs" => one.tmpfs = each(field, fields::tmpfs),
        "volumes" => field.list().iter().for_each(|item| _ = storage::volume(project, one, item)),
        "configs" => field.list().iter().for_each(|item| _ = storage::config(project, one, item)),
        "secrets" => one.secrets = each(field, |item| storage::secret(project, item)),
        "network_mode" => {
            only_values(table, key, &["host", "none", "bridge"]);
            one.network = match field.scalar() {
                Some("host") => NetworkMode::Host,
                Some("none") => NetworkMode::None,
                _ => NetworkMode::Bridge,
            };
        }
        "networks" => {
            one.networks =
                named_or_listed(field, |_, given| Some(given.map(attachment).unwrap_or_default()))
        }
        // podman's name for it holds the device's; other containers find it by this one.
        "container_name" => string(field).into_iter().for_each(|name| add_alias(one, &name)),
        "dns" => one.dns = each(field, Field::parse),
        "extra_hosts" => one.hosts = fields::hosts(field),
        "devices" => one.devices = each(field, storage::device),
        "cap_add" => one.capabilities = each(field, Field::parse),
        "cap_drop" => one.drop_capabilities = each(field, Field::parse),
        "privileged" => one.privileged = flag(field),
        "security_opt" => {
            one.no_new_privileges = each::<_, Vec<_>>(field, security_option).contains(&true)
        }
        "read_only" => one.read_only = flag(field),
        "init" => one.init = flag(field),
        "tty" => one.tty = flag(field),
        "stdin_open" => one.stdin = flag(field),
        "mem_limit" => one.memory = field.parse(),
        "cpus" => one.cpus = field.parse(),
        "pids_limit" => one.pids = field.number(),
        "shm_size" => one.shm_size = field.parse(),
        "ulimits" => one.ulimits = fields::ulimits(field),
        "sysctls" => one.sysctls = fields::settings(field, &['=']),
        "logging" => one.log_size = log_size(field),
        "restart" if field.scalar().is_some_and(|policy| policy.starts_with("on-failure:")) => {
            field.fail::<()>(
                "a limit on restarts is not supported; use on-failure, which backs off",
            );
        }
        "restart" => one.restart = field.choice(&RESTARTS).unwrap_or_default(),
        "stop_grace_period" => one.stop_timeout = field.parse(),
        "stop_signal" => one.stop_signal = fields::signal(field),
        "scale" => one.replicas = field.number(),
        "depends_on" => {
            one.depends_on = named_or_listed(field, |_, given| {
                given.map_or(Some(Dependency::Started), dependency)
            })
        }
        "healthcheck" => one.health = health(field),
        _ => drop(field.fail::<()>("this key is not supported")),
    }
}

fn add_alias(container: &mut Container, alias: &str) {
    container.networks = container.attachments();
    container.networks.values_mut().for_each(|attachment| attachment.aliases.push(alias.into()));
}

/// `links`, which give another service a name and wait for it.
pub(super) fn link(project: &mut Project<'_, '_>, services: &Table<'_>) {
    let containers = &mut project.draft.spec.containers;
    for name in containers.keys().cloned().collect::<Vec<_>>() {
        let links = services
            .section(name.as_str())
            .get("links")
            .map(|links| links.list())
            .unwrap_or_default();
        for item in links {
            let mut parts = item.text().unwrap_or_default().splitn(2, ':');
            let Some(other) = item.check(parts.next().unwrap_or_default().parse::<ContainerName>())
            else {
                continue;
            };
            containers
                .get_mut(&other)
                .zip(parts.next())
                .into_iter()
                .for_each(|(other, alias)| add_alias(other, alias));
            containers
                .entry(name.clone())
                .or_default()
                .depends_on
                .entry(other)
                .or_insert(Dependency::Started);
        }
    }
}

fn env_file(project: &mut Project<'_, '_>, field: &Field<'_>) -> Option<BTreeMap<String, String>> {
    let (path, required) = match field.is_table() {
        false => (field.path()?, true),
        true => {
            let table = only(field, &["path", "required"]);
            (
                table.require("path", "name the file")?.path()?,
                table.get("required").is_none_or(|field| flag(&field)),
            )
        }
    };
    if required || path.exists() { field.check(project.variables.read_file(&path)) } else { None }
}

fn port(field: &Field<'_>) -> Option<Port> {
    if !field.is_table() {
        return field.parse();
    }
    let table = only(
        field,
        &["target", "published", "host_ip", "protocol", "mode", "name", "app_protocol"],
    );
    let get = |key| table.get(key).and_then(|field| field.text());
    let ip = get("host_ip").map(|ip| format!("{ip}:")).unwrap_or_default();
    let target = table.require("target", "name the container's port")?.text()?;
    field.check(
        format!(
            "{ip}{}:{target}/{}",
            get("published").unwrap_or(""),
            get("protocol").unwrap_or("tcp")
        )
        .parse(),
    )
}

fn attachment(field: &Field<'_>) -> Attachment {
    let table = only(field, &["aliases", "ipv4_address"]);
    Attachment {
        aliases: table.get("aliases").map(|field| each(&field, string)).unwrap_or_default(),
        ip: table.get("ipv4_address").and_then(|field| field.parse()),
    }
}

fn security_option(field: &Field<'_>) -> Option<bool> {
    match field.text()?.replace('=', ":").as_str() {
        "no-new-privileges" | "no-new-privileges:true" => Some(true),
        "no-new-privileges:false" => Some(false),
        other => field.fail(format_args!(
            "{} is not supported; only no-new-privileges is",
            crate::sys::text::quote(other)
        )),
    }
}

/// podman keeps one file, so it gets the room of all of Docker's.
fn log_size(field: &Field<'_>) -> Option<Size> {
    let table = only(field, &["driver", "options"]);
    only_values(&table, "driver", &["json-file", "local"]);
    let options = only(&table.get("options")?, &["max-size", "max-file"]);
    let files: u8 = options.get("max-file").map_or(Some(1), |field| field.number())?;
    options
        .get("max-size")?
        .parse()
        .map(|Size(bytes)| Size(bytes.min(1 << 40) * u64::from(files.max(1))))
}

fn dependency(field: &Field<'_>) -> Option<Dependency> {
    let table = only(field, &["condition", "required", "restart"]);
    only_values(&table, "required", &["true"]);
    only_values(&table, "restart", &["false"]);
    table.get("condition").map_or(Some(Dependency::Started), |condition| {
        condition.choice(&[
            ("service_started", Dependency::Started),
            ("service_healthy", Dependency::Healthy),
            ("service_completed_successfully", Dependency::Completed),
        ])
    })
}

fn health(field: &Field<'_>) -> Option<Health> {
    let table = only(
        field,
        &["test", "interval", "timeout", "retries", "start_period", "start_interval", "disable"],
    );
    if table.get("disable").is_some_and(|field| flag(&field)) {
        return None;
    }
    let test = table.require("test", "the image's own check is not run, so give the command")?;
    let words: Vec<String> = each(&test, string);
    let exec = match (test.scalar(), words.split_first()) {
        (Some(line), _) => fields::shell(line),
        (_, Some((kind, _))) if kind == "NONE" => return None,
        (_, Some((kind, command))) if kind == "CMD" => command.to_vec(),
        (_, Some((kind, command))) if kind == "CMD-SHELL" => fields::shell(&command.join(" ")),
        _ => return test.fail("start the list with CMD, CMD-SHELL or NONE"),
    };
    let span = |key, seconds| Span::or(table.get(key).and_then(|field| field.parse()), seconds);
    let interval = span("interval", 30);
    let retries = table.get("retries").and_then(|field| field.number());
    // Docker gives a starting container its retries on top of the start period.
    let start = span("start_period", 0) + interval.saturating_mul(retries.unwrap_or(3).min(10_000));
    Some(Health {
        exec,
        interval: Some(Span(interval)),
        timeout: Some(Span(span("timeout", 30))),
        retries,
        start_period: Some(Span(start.min(Duration::from_hours(24)))),
        ..Health::default()
    })
}

fn deploy(one: &mut Container, field: &Field<'_>) {
    let table = only(field, &["mode", "replicas", "resources", "restart_policy"]);
    only_values(&table, "mode", &["replicated", "global"]);
    one.replicas = table.get("replicas").and_then(|field| field.number()).or(one.replicas);
    if let Some(limits) =
        table.get("resources").and_then(|resources| only(&resources, &["limits"]).get("limits"))
    {
        let limits = only(&limits, &["cpus", "memory", "pids"]);
        one.cpus = limits.get("cpus").and_then(|field| field.parse()).or(one.cpus);
        one.memory = limits.get("memory").and_then(|field| field.parse()).or(one.memory);
        one.pids = limits.get("pids").and_then(|field| field.number()).or(one.pids);
    }
    if let Some(condition) = table
        .get("restart_policy")
        .and_then(|policy| only(&policy, &["condition"]).get("condition"))
    {
        let conditions = [
            ("any", Restart::Always),
            ("on-failure", Restart::OnFailure),
            ("none", Restart::Never),
        ];
        one.restart = condition.choice(&conditions).unwrap_or_default();
    }
}
