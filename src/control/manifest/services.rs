//! `[services.NAME]`, and the services that Compose's `traefik.*` labels stand for.

use super::fields::{each, flag, named};
use crate::config::document::{Field, Problem, Table};
use crate::protocol::names::{ContainerName, PortName};
use crate::protocol::spec::{Container, NetworkMode, Port, Service, Spec, Transport, Via};
use crate::sys::text;

const MAX_SERVICES: usize = 64;
const MAX_TAGS: usize = 128;
const MAX_TAG_BYTES: usize = 4096;
const PREFIX: &str = "traefik.";
/// In Docker that is the container's port. Traefik would take it for the port to dial on the device.
const PORT_SUFFIX: &str = ".loadbalancer.server.port";

fn check_tag(tag: &str) -> Result<String, String> {
    if tag.is_empty() || tag.len() > MAX_TAG_BYTES {
        Err(format!("a tag has 1 to {MAX_TAG_BYTES} bytes"))
    } else if ["${device.", "${label.", "${var."].iter().any(|start| tag.contains(start)) {
        Err("a tag is the same on every device, so it can't hold a placeholder".into())
    } else {
        Ok(tag.into())
    }
}

fn limit_tags(field: &Field<'_>, tags: Vec<String>) -> Vec<String> {
    if tags.len() > MAX_TAGS {
        field.fail::<()>(format_args!("a service has at most {MAX_TAGS} tags"));
    }
    tags
}

pub(super) fn limit_services(field: &Field<'_>, spec: &Spec) {
    if spec.services.len() > MAX_SERVICES {
        field.fail::<()>(format_args!("a deployment has at most {MAX_SERVICES} services"));
    }
}

fn tags(table: &Table<'_>, key: &str) -> Vec<String> {
    let Some(field) = table.get(key) else { return Vec::new() };
    limit_tags(&field, each(&field, |item| item.check(check_tag(item.text()?.trim()))))
}

/// All but `container` and `port`.
fn settings(table: &Table<'_>) -> Service {
    let canary_tags = tags(table, "canary_tags");
    Service {
        via: table
            .get("via")
            .and_then(|field| field.choice(&[("address", Via::Address), ("tunnel", Via::Tunnel)]))
            .unwrap_or_default(),
        tags: tags(table, "tags"),
        canary: table.get("canary").map_or(!canary_tags.is_empty(), |field| flag(&field)),
        canary_tags,
        ..Service::default()
    }
}

fn routers(tags: &[String]) -> impl Iterator<Item = &str> {
    tags.iter()
        .filter_map(|tag| tag.split('=').next()?.split_once(".routers.")?.1.split('.').next())
}

/// Opens the way to the service's port where that is the tunnel, and otherwise checks that there is
/// one.
fn connect(name: &PortName, service: &Service, container: &mut Container) -> Result<(), String> {
    let port = service.port;
    let own = service.tags_of_canaries();
    if port == 0 {
        return Err("ports start at 1".into());
    } else if let Some(router) = routers(own)
        .find(|router| service.canary && routers(&service.tags).any(|stable| stable == *router))
    {
        return Err(format!(
            "Traefik drops a router that canaries and the others both define; name another than {router} in canary_tags"
        ));
    }
    match service.via {
        Via::Tunnel if *container.tunnel.entry(name.clone()).or_insert(port) != port => {
            Err(format!("the container's tunnel has another port under the name {name}"))
        }
        Via::Address if !is_open(container, port) => Err(format!(
            "nothing leads to port {port}; add \"{port}\" to the container's ports, or set via = \"tunnel\""
        )),
        _ => Ok(()),
    }
}

fn is_open(container: &Container, port: u16) -> bool {
    container.network == NetworkMode::Host
        || container.ports.iter().any(|given| given.publishes(port))
}

/// The port, if the container publishes just one.
fn only_port(container: &Container) -> Option<u16> {
    match container.ports[..] {
        [Port { container, count: 1, transport: Transport::Tcp, .. }] => Some(container),
        _ => None,
    }
}

pub(super) fn read(field: &Field<'_>, spec: &mut Spec) {
    let names: Vec<ContainerName> = spec.containers.keys().cloned().collect();
    spec.services = named(field, |name, whole| {
        let table = whole.map();
        table.refuse_unknown(Service::KEYS, |key| {
            Container::KEYS
                .contains(&key)
                .then(|| "a container goes under [containers.NAME]".into())
        });
        let chosen = match (table.get("container"), &names[..]) {
            (None, [only]) => only.clone(),
            (None, []) => return None,
            _ => table.require("container", "name the one that serves it")?.parse()?,
        };
        let Some(container) = spec.containers.get_mut(&chosen) else {
            return table.get("container")?.fail(text::not_one_of(
                chosen.as_str(),
                &Vec::from_iter(names.iter().map(ContainerName::as_str)),
            ));
        };
        let port = only_port(container)
            .filter(|_| table.get("port").is_none())
            .or_else(|| table.require("port", "give the container's own")?.number())?;
        let service = Service { container: Some(chosen), port, ..settings(&table) };
        whole.check(connect(name, &service, container)).map(|()| service)
    });
    limit_services(field, spec);
}

/// The keys of a Compose service's `x-fleet` that go with its labels.
pub(super) const EXTENSION_KEYS: [&str; 4] = ["service", "via", "canary", "canary_tags"];

/// Moves a Compose service's `traefik.*` labels into a service, so that changing one restarts nothing.
/// `default_name` is the one that Traefik would give it under Docker.
pub(super) fn from_labels(
    whole: &Field<'_>,
    ours: &Table<'_>,
    name: &ContainerName,
    default_name: &str,
    container: &mut Container,
    notes: &mut Vec<Problem>,
) -> Option<(PortName, Service)> {
    let all_labels = container.labels.clone();
    let labels = container.labels.extract_if(.., |key, _| key.starts_with(PREFIX));
    // These are Docker's own, and make Traefik drop an instance from any other provider.
    let labels = labels.filter(|(key, _)| {
        !key.starts_with("traefik.docker.") && !key.starts_with("traefik.swarm.")
    });
    let (ports, others): (Vec<_>, Vec<_>) =
        labels.partition(|(key, _)| key.to_ascii_lowercase().ends_with(PORT_SUFFIX));
    let is_off = others
        .iter()
        .any(|(key, value)| key == "traefik.enable" && !value.eq_ignore_ascii_case("true"));
    if is_off
        || (ports.is_empty()
            && others.is_empty()
            && EXTENSION_KEYS.iter().all(|key| ours.get(key).is_none()))
    {
        return None;
    }
    let at = whole.map().get("labels").unwrap_or(whole.clone());
    let exposed = whole
        .map()
        .get("expose")
        .map(|field| field.list())
        .filter(|all| all.len() == 1)
        .and_then(|all| all[0].scalar()?.parse().ok());
    let port = match &ports[..] {
        _ if container.network == NetworkMode::None => Err("it has no network of its own".into()),
        [] => only_port(container).or(exposed).ok_or_else(|| format!("say which port it is to reach, with traefik.http.services.{name}{PORT_SUFFIX}")),
        [(_, first), rest @ ..] if rest.iter().all(|(_, other)| other == first) => first.trim().parse().map_err(|_| format!("{} is not a port", text::quote(first))),
        _ => Err("these name several ports, and a service has one; write a manifest with a [services.NAME] for each".into()),
    };
    let port = match port {
        Ok(port) => port,
        Err(why) if EXTENSION_KEYS.iter().any(|key| ours.get(key).is_some()) => {
            return at.fail(why);
        }
        Err(why) => {
            container.labels = all_labels;
            notes.push(
                at.node.place.problem(format!("the hub does not list {name} for Traefik: {why}")),
            );
            return None;
        }
    };
    let mut service = Service { container: Some(name.clone()), port, ..settings(ours) };
    // A router may name that Traefik service, so it must still be defined. An empty port is the
    // instance's own.
    let tags = others
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .chain(ports.iter().map(|(key, _)| format!("{key}=")));
    service.tags =
        limit_tags(&at, tags.filter_map(|tag| at.check(check_tag(tag.trim()))).collect());
    let must_publish = service.via == Via::Address && !is_open(container, port);
    container.ports.extend(must_publish.then_some(Port {
        ip: None,
        host: None,
        container: port,
        count: 1,
        transport: Transport::Tcp,
    }));
    notes.extend(must_publish.then(|| whole.node.place.problem(format!("port {port} of {name} is published on a port that each device picks, so that Traefik can reach it; x-fleet: {{ via: tunnel }} publishes nothing"))));
    let fallback =
        || {
            at.check(default_name.parse().map_err(
                |_| "the names are too long together; give one as x-fleet: { service: NAME }",
            ))
        };
    let service_name = ours.get("service").map_or_else(fallback, |field| field.parse())?;
    at.check(connect(&service_name, &service, container)).map(|()| (service_name, service))
}
