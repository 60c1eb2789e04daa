//! Manifests in TOML.

use super::fields::{self, RESTARTS, each, flag, named, named_or_listed, string};
use super::{Draft, Manifest, Options, advanced, host, services};
use crate::config::document::{Field, Node, Problems, Reader, Table};
use crate::protocol::names::ContainerName;
use crate::protocol::spec::advanced::{Advanced, CONTAINER, NETWORK, Setting};
use crate::protocol::spec::{
    Attachment, Autoscale, Container, Dependency, File, Health, Network, NetworkMode, Restart,
};
use serde_json::json;
use std::path::Path;

const KEYS: &[&str] = &[
    "name",
    "selector",
    "probation",
    "isolated",
    "delivery",
    "containers",
    "networks",
    "services",
    "host",
    "keep_logs",
    "rollout",
];
/// What Compose and Kubernetes call some keys.
const OTHER_NAMES: [(&str, &str); 10] = [
    ("environment", "env"),
    ("healthcheck", "health"),
    ("args", "command"),
    ("working_dir", "workdir"),
    ("network_mode", "network"),
    ("cap_add", "capabilities"),
    ("cap_drop", "drop_capabilities"),
    ("mem_limit", "memory"),
    ("stop_grace_period", "stop_timeout"),
    ("mounts", "volumes"),
];

pub(super) fn read(
    document: Node,
    folder: Option<&Path>,
    options: &Options,
) -> Result<Manifest, Problems> {
    let reader = Reader::within(folder);
    let root = reader.root(&document);
    let table = root.map();
    table.refuse_unknown(KEYS, advice);
    let mut draft = Draft::default();
    draft.spec.probation = table.get("probation").and_then(|field| field.parse());
    if let Some(field) = table.get("networks") {
        draft.spec.networks = named(&field, |_, value| Some(network(&value.table(Network::KEYS))));
    }
    draft.spec.keep_logs = fields::keep_logs(&table);
    table.get("host").iter().for_each(|field| host::read(&mut draft, field));
    let containers = match draft.spec.host {
        Some(_) => table.get("containers"),
        None => table.require("containers", "add [containers.NAME] with an image"),
    };
    if let Some(field) = containers {
        let checked = |name: &ContainerName| {
            field
                .map()
                .get(name.as_str())
                .is_some_and(|one| one.is_table() && one.map().get("health").is_some())
        };
        draft.spec.containers =
            named(&field, |name, value| Some(container(&mut draft, name, value, &checked)));
    }
    if table.get("isolated").is_some_and(|field| flag(&field)) {
        draft.spec.isolate();
    }
    table.get("services").iter().for_each(|field| services::read(field, &mut draft.spec));
    draft.through_fleet = fields::delivery(&table);
    let sound = reader.is_sound();
    draft.policy = table.get("rollout").map(|field| fields::policy(&field)).unwrap_or_default();
    draft.name = options
        .name
        .clone()
        .or_else(|| table.require("name", "add name = \"…\" at the top")?.parse());
    let fix = "add selector = \"site=paris\" at the top, or \"*\" for every device";
    draft.selector = options.selector.clone().or_else(|| table.require("selector", fix)?.parse());
    reader.finish(draft.finish(&root, sound))
}

fn advice(key: &str) -> Option<String> {
    match OTHER_NAMES.iter().find(|(other, _)| *other == key) {
        Some((_, ours)) => Some(format!("here it is called \"{ours}\"")),
        None if key == "hosts" => {
            Some("did you mean [host]? A container's hosts belong under [containers.NAME]".into())
        }
        None if key == "spec" => {
            Some("write it as a manifest does, such as containers.NAME.replicas".into())
        }
        None if KEYS.contains(&key) => Some("it belongs at the top, before any [section]".into()),
        None if fields::POLICY_KEYS.contains(&key) => Some("it belongs under [rollout]".into()),
        None if Container::KEYS.contains(&key) => Some("it belongs under [containers.NAME]".into()),
        None if CONTAINER.iter().any(|one| one.key == key) => {
            Some("it belongs under [containers.NAME.advanced]".into())
        }
        None => None,
    }
}

fn network(table: &Table<'_>) -> Network {
    Network {
        internal: table.get("internal").is_some_and(|field| flag(&field)),
        isolated: table.get("isolated").is_some_and(|field| flag(&field)),
        subnet: table.get("subnet").and_then(|field| field.parse()),
        gateway: table
            .get("gateway")
            .and_then(|field| table.require("subnet", "a gateway needs one").and(field.parse())),
        advanced: settings(table.get("advanced"), NETWORK),
    }
}

fn container<'a>(
    draft: &mut Draft<'a>,
    name: &ContainerName,
    whole: &Field<'a>,
    has_check: &dyn Fn(&ContainerName) -> bool,
) -> Container {
    let table = whole.map();
    table.refuse_unknown(Container::KEYS, advice);
    table.require("image", "name the image to run");
    draft.origins.insert((name.clone(), ""), whole.clone());
    let mut one = Container::default();
    for (key, field) in Container::KEYS.iter().filter_map(|key| Some((*key, table.get(key)?))) {
        let field = &field;
        match key {
            "image" => one.image = field.parse().unwrap_or_default(),
            "registry_secret" => one.registry_secret = field.parse(),
            "entrypoint" => one.entrypoint = Some(arguments(field)),
            "command" => one.command = arguments(field),
            "workdir" => one.workdir = string(field),
            "user" => one.user = string(field),
            "groups" => one.groups = each(field, string),
            "hostname" => one.hostname = string(field),
            "env" => one.env = fields::settings(field, &['=']),
            "labels" => one.labels = fields::settings(field, &['=']),
            "secrets" if field.is_table() => one.secrets = named(field, |_, secret| secret.parse()),
            "secrets" => {
                one.secrets = each(field, |item| {
                    item.parse().map(|name| (format!("/run/secrets/{name}"), name))
                })
            }
            "files" => field
                .map()
                .entries()
                .for_each(|(path, value)| _ = file(draft, &mut one, path, &value, &[])),
            "folders" => {
                one.folders.append(&mut each(field, |item| fields::target(item, item.text()?)))
            }
            "ports" => one.ports = each(field, Field::parse),
            "tunnel" => one.tunnel = named(field, |_, port| port.number()),
            "volumes" => one.volumes = each(field, Field::parse),
            "tmpfs" => one.tmpfs = each(field, fields::tmpfs),
            "network" => {
                let modes = [
                    ("bridge", NetworkMode::Bridge),
                    ("host", NetworkMode::Host),
                    ("none", NetworkMode::None),
                ];
                one.network = field.choice(&modes).unwrap_or_default();
            }
            "networks" => {
                one.networks = named_or_listed(field, |_, given| {
                    Some(given.map(attachment).unwrap_or_default())
                })
            }
            "dns" => one.dns = each(field, Field::parse),
            "hosts" => one.hosts = fields::hosts(field),
            "devices" => one.devices = each(field, Field::parse),
            "capabilities" => one.capabilities = each(field, Field::parse),
            "drop_capabilities" => one.drop_capabilities = each(field, Field::parse),
            "privileged" => one.privileged = flag(field),
            "no_new_privileges" => one.no_new_privileges = flag(field),
            "read_only" => one.read_only = flag(field),
            "init" => one.init = flag(field),
            "tty" => one.tty = flag(field),
            "stdin" => one.stdin = flag(field),
            "memory" => one.memory = field.parse(),
            "cpus" => one.cpus = field.parse(),
            "pids" => one.pids = field.number(),
            "shm_size" => one.shm_size = field.parse(),
            "ulimits" => one.ulimits = fields::ulimits(field),
            "sysctls" => one.sysctls = fields::settings(field, &['=']),
            "log_size" => one.log_size = field.parse(),
            "restart" => one.restart = field.choice(&RESTARTS).unwrap_or_default(),
            "stop_timeout" => one.stop_timeout = field.parse(),
            "stop_signal" => one.stop_signal = fields::signal(field),
            "replicas" => one.replicas = field.number().filter(|count| *count != 1),
            "autoscale" => one.autoscale = Some(autoscale(field)),
            "depends_on" => {
                one.depends_on =
                    named_or_listed(field, |other, until| dependency(until, has_check(other)))
            }
            "health" => one.health = Some(health(field)),
            "schedule" | "update_lock" => {}
            "advanced" => {
                one.advanced = settings(Some(field.clone()), CONTAINER);
                field.map().get("seeds").iter().for_each(|all| seeds(draft, &mut one, all));
            }
            _ => drop(field.fail::<()>("this key can't be set in a manifest")),
        }
        draft.origins.insert((name.clone(), key), field.clone());
    }
    fields::timing(&table, &mut one);
    if one.schedule.is_some() && table.get("restart").is_none() {
        one.restart = Restart::Never;
    }
    one
}

fn settings(field: Option<Field<'_>>, known: &[Setting]) -> Advanced {
    let (keys, mut all) = (Vec::from_iter(known.iter().map(|one| one.key)), Advanced::default());
    if let Some(field) = field {
        field
            .table(&keys)
            .entries()
            .for_each(|(key, value)| advanced::read(&mut all, known, key, &value));
    }
    all
}

/// Written as `files` are, by `VOLUME/PATH`.
fn seeds(draft: &mut Draft<'_>, container: &mut Container, field: &Field<'_>) {
    let mut read = Container::default();
    field.map().entries().for_each(|(path, value)| {
        _ = file(draft, &mut read, &format!("/{path}"), &value, &["private"])
    });
    if read.files.values().any(|file| file.template) {
        field.fail::<()>("a seed can't be a template");
    }
    let folders = read.folders.iter().map(|path| (path, json!({})));
    let all = folders.chain(read.files.iter().map(|(path, file)| (path, json!(file))));
    let mut all: serde_json::Value = all.map(|(path, seed)| (&path.as_str()[1..], seed)).collect();
    for (path, value) in field.map().entries().filter(|(_, value)| value.is_table()) {
        if let Some(seed) = all
            .get_mut(path)
            .filter(|_| value.map().get("private").is_some_and(|field| flag(&field)))
        {
            seed["private"] = json!(true);
        }
    }
    advanced::set(&mut container.advanced, CONTAINER, "seeds", field, all);
}

/// No shell runs a command, so its operators would reach the program as arguments.
fn arguments(field: &Field<'_>) -> Vec<String> {
    let words = fields::arguments(field);
    let operator =
        words.iter().find(|word| ["&&", "||", "|", ";", ">", ">>"].contains(&word.as_str()));
    if let Some(operator) = operator.filter(|_| field.scalar().is_some()) {
        field.fail::<()>(format_args!("{operator} needs a shell; write [\"sh\", \"-c\", \"…\"]"));
    }
    words
}

fn dependency(until: Option<&Field<'_>>, has_check: bool) -> Option<Dependency> {
    use Dependency::*;
    match until {
        Some(field) => {
            field.choice(&[("started", Started), ("healthy", Healthy), ("completed", Completed)])
        }
        None => Some(if has_check { Healthy } else { Started }),
    }
}

fn attachment(field: &Field<'_>) -> Attachment {
    let table = field.table(Attachment::KEYS);
    Attachment {
        aliases: table.get("aliases").map(|field| each(&field, string)).unwrap_or_default(),
        ip: table.get("ip").and_then(|field| field.parse()),
    }
}

fn autoscale(field: &Field<'_>) -> Autoscale {
    let table = field.table(Autoscale::KEYS);
    let number = |key| table.get(key).and_then(|field| field.number());
    Autoscale {
        min: number("min").unwrap_or(1),
        max: table
            .require("max", "give the most copies that a device may run")
            .and_then(|field| field.number())
            .unwrap_or(0),
        cpu_percent: number("cpu_percent").unwrap_or(Autoscale::DEFAULT_CPU_PERCENT),
        interval: table.get("interval").and_then(|field| field.parse()),
        cooldown: table.get("cooldown").and_then(|field| field.parse()),
    }
}

fn health(field: &Field<'_>) -> Health {
    let table = field.table(Health::KEYS);
    let span = |key| table.get(key).and_then(|field| field.parse());
    let exec =
        |field: Field<'_>| field.scalar().map_or_else(|| each(&field, string), fields::shell);
    let mut health = Health {
        http: table.get("http").and_then(|field| string(&field)),
        port: table.get("port").and_then(|field| field.number()),
        tcp: table
            .get("tcp")
            .filter(|field| field.scalar() != Some("true"))
            .and_then(|field| field.number()),
        exec: table.get("exec").map(exec).unwrap_or_default(),
        interval: span("interval"),
        timeout: span("timeout"),
        retries: table.get("retries").and_then(|field| field.number()),
        start_period: span("start_period"),
    };
    // A port alone is a TCP check.
    if health.http.is_none() && health.exec.is_empty() && health.tcp.is_none() {
        health.tcp = health.port.take();
    }
    health
}

/// `"/path" = "source"`, or a table.
fn file(
    draft: &mut Draft<'_>,
    container: &mut Container,
    path: &str,
    field: &Field<'_>,
    further_keys: &[&str],
) -> Option<()> {
    let target = fields::target(field, path)?;
    if !field.is_table() {
        if field.text()?.contains('\n') {
            return field
                .fail("this names a file to send; for its content, write { text = \"…\" }");
        }
        return field.check(draft.carrier.carry(container, &field.path()?, &target, false));
    }
    let table = field.table(&[&["source"], File::KEYS, further_keys].concat());
    let on = |key| table.get(key).map(|field| flag(&field));
    let template = on("template").unwrap_or_default();
    match table.get("source") {
        Some(source) if table.get("text").or(table.get("base64")).is_some() => {
            source.fail("the content is given too; keep one")?
        }
        Some(source) => {
            source.check(draft.carrier.carry(container, &source.path()?, &target, template))?
        }
        None => {
            let text = table.get("text").and_then(|field| string(&field));
            let binary = |field: Field<'_>| field.check(string(&field)?.try_into());
            let base64 = table.get("base64").and_then(binary);
            container
                .files
                .insert(target.clone(), File { text, base64, executable: false, template });
        }
    }
    container.files.get_mut(&target)?.executable = on("executable")?;
    Some(())
}
