//! What we read in a project, against what `docker-compose config` does. `make test-compose` runs this.

use super::generated::Generator;
use crate::harness::*;
use fleet_agent::control::manifest::{self, ComposeOptions, Options};
use fleet_agent::protocol::spec::{Container, Dependency, ImageRef, Source};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Umbrel sets these for its apps.
const SHELL: [(&str, &str); 2] = [("APP_DATA_DIR", "/srv/app"), ("UMBREL_ROOT", "/srv")];

fn theirs(files: &[String]) -> Result<Value, String> {
    let mut config = command(&std::env::var("COMPOSE").unwrap(), &["-p", "shop"]);
    config.args(files.iter().flat_map(|file| ["-f", file])).args(["config", "--format", "json"]);
    let outcome = run(config.env_clear().envs(SHELL).env("HOME", "/home/nobody"));
    // It writes each $ twice, so that it can read its own output.
    serde_json::from_str(&outcome.out.replace("$$", "$")).map_err(|_| outcome.err)
}

fn ours(files: &[String]) -> Result<manifest::Manifest, String> {
    let environment = SHELL.into_iter().chain([("HOME", "/home/nobody")]);
    let environment = environment.map(|(name, value)| (name.into(), value.into())).collect();
    let options = Options { name: "shop".parse().ok(), selector: "*".parse().ok(), environment };
    let mut compose = ComposeOptions::default();
    compose.overrides = files[1..].iter().map(Into::into).collect();
    let read = manifest::load_with(Path::new(&files[0]), &options, &compose);
    read.map(|mut all| all.remove(0)).map_err(|problems| problems.to_string())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn entries(table: &Value) -> impl Iterator<Item = (&String, &Value)> {
    table.as_object().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The bytes that the container finds at `target` at first, and the volume and path that they are in.
fn found_at(one: &Container, target: &str) -> (Option<Vec<u8>>, Option<String>) {
    let advanced = json!(one.advanced);
    let mounts =
        one.volumes.iter().filter(|mount| Path::new(target).starts_with(mount.target.as_str()));
    let sent = one.files.iter().find(|(path, _)| path.as_str() == target);
    match (sent, mounts.max_by_key(|mount| mount.target.as_str().len())) {
        (Some((_, file)), _) => (Some(file.bytes().into()), None),
        (_, Some(mount)) if let Source::Volume(volume) = &mount.source => {
            let mut options = items(&advanced["mount_options"][mount.target.as_str()]);
            let part = options.find_map(|option| text(option).strip_prefix("subpath="));
            let rest = &target[mount.target.as_str().len()..];
            let place = format!(
                "{volume}{}{rest}",
                part.map(|part| format!("/{part}")).unwrap_or_default()
            );
            let seed = serde_json::from_value::<fleet_agent::protocol::spec::File>(
                advanced["seeds"][&place].clone(),
            );
            (seed.ok().map(|file| file.bytes().into()), Some(place))
        }
        _ => (None, None),
    }
}

/// Compares one project, and collects where the two differ.
#[derive(Default)]
struct Comparison {
    differences: Vec<String>,
    /// By each path on this machine that is in a volume, where it is there.
    places: BTreeMap<String, String>,
}

impl Comparison {
    fn expect(&mut self, what: &str, ours: Value, theirs: Value) {
        if ours != theirs {
            self.differences.push(format!("{what}: we have {ours}, and Compose {theirs}"));
        }
    }

    /// `is_noted` tells whether we have said that something differs.
    fn service(
        &mut self,
        one: &Container,
        service: &Value,
        project: &Value,
        is_noted: &dyn Fn(&str) -> bool,
    ) {
        self.expect(
            "image",
            json!(one.image),
            json!(text(&service["image"]).parse::<ImageRef>().ok()),
        );
        self.expect("command", json!(one.command), items(&service["command"]).cloned().collect());
        self.expect("entrypoint", json!(one.entrypoint), service["entrypoint"].clone());
        let is_plain = |name: &str| !is_noted(&format!("{name} stays as")) && !name.contains(' ');
        let set = entries(&service["environment"])
            .filter(|(name, value)| !value.is_null() && is_plain(name));
        let own = one.env.iter().filter(|(name, _)| is_plain(name));
        self.expect(
            "environment",
            own.map(|(name, value)| (name, &**value)).collect(),
            set.map(|(name, value)| (name, value.clone())).collect(),
        );
        if !["ports is ignored", "is published on"].iter().any(|words| is_noted(words)) {
            self.ports(one, service);
        }
        let condition = |until: &Dependency| match until {
            Dependency::Started => "service_started",
            Dependency::Healthy => "service_healthy",
            Dependency::Completed => "service_completed_successfully",
        };
        let mut own = BTreeMap::from_iter(
            one.depends_on.iter().map(|(name, until)| (name.to_string(), condition(until))),
        );
        let awaited = BTreeMap::from_iter(
            entries(&service["depends_on"])
                .map(|(name, one)| (name.replace('.', "-"), text(&one["condition"]))),
        );
        // Compose doesn't know that this is one of its own.
        own.retain(|name, _| {
            awaited.contains_key(name) || !text(&service["network_mode"]).starts_with("container:")
        });
        self.expect("depends_on", json!(own), json!(awaited));
        let listed = || items(&service["volumes"]).filter(|volume| volume["type"] != "tmpfs");
        listed().for_each(|volume| self.volume(one, volume, project));
        let is_listed = |target: &str| {
            listed().any(|volume| Path::new(target).starts_with(text(&volume["target"])))
        };
        let further = one.volumes.iter().filter(|mount| !is_listed(mount.target.as_str()));
        if service["volumes_from"].is_null() && !service["labels"].to_string().contains("io.balena")
        {
            self.expect("further mounts", json!(Vec::from_iter(further)), json!([]));
        }
    }

    fn ports(&mut self, one: &Container, service: &Value) {
        let each = one.ports.iter().flat_map(|port| {
            (0..port.count).map(move |offset| {
                let ip = port
                    .ip
                    .filter(|ip| !ip.is_unspecified())
                    .map(|ip| ip.to_string())
                    .unwrap_or_default();
                let host = port.host.map(|first| (first + offset).to_string()).unwrap_or_default();
                format!("{ip} {host} {} {:?}", port.container + offset, port.transport)
                    .to_lowercase()
            })
        });
        let listed = items(&service["ports"]).map(|port| {
            let [ip, host, protocol] =
                ["host_ip", "published", "protocol"].map(|key| text(&port[key]));
            let ip = if ["0.0.0.0", "::"].contains(&ip) { "" } else { ip };
            format!("{ip} {} {} {protocol}", host.trim_start_matches('0'), port["target"])
                .to_lowercase()
        });
        self.expect("ports", json!(BTreeSet::from_iter(each)), json!(BTreeSet::from_iter(listed)));
    }

    fn volume(&mut self, one: &Container, volume: &Value, project: &Value) {
        let (source, target) =
            (text(&volume["source"]), text(&volume["target"]).trim_end_matches('/'));
        let what = &format!("the mount at {target}");
        let mount = one.volumes.iter().find(|mount| mount.target.as_str() == target);
        let is_sent =
            one.folders.iter().chain(one.files.keys()).any(|path| path.as_str() == target);
        let read_only = mount.map(|mount| mount.read_only).or(is_sent.then_some(true));
        self.expect(what, json!(read_only), json!(volume["read_only"] == true));
        let declared = &project["volumes"][source];
        let name = match mount.map(|mount| &mount.source) {
            _ if !declared["driver_opts"].is_null() => return,
            Some(Source::Host(path)) => {
                return self.expect(what, json!(Path::new(path) == Path::new(source)), json!(true));
            }
            Some(Source::Unnamed) => return self.expect(what, json!(""), json!(source)),
            Some(Source::Volume(name)) if volume["type"] == "volume" => format!("shop_{name}"),
            Some(Source::Shared(name) | Source::Existing(name)) => name.clone(),
            _ => return self.folder(one, source, target),
        };
        self.expect(what, json!(name), declared["name"].clone());
    }

    /// The container has the files of `source`, and shares them with the others that mount it.
    fn folder(&mut self, one: &Container, source: &str, target: &str) {
        let (bytes, place) = found_at(one, target);
        if let Some(place) = place {
            let first = self.places.entry(source.into()).or_insert(place.clone()).clone();
            self.expect(&format!("the place of {source}"), json!(place), json!(first));
            let sharers = self.places.iter().filter(|(_, other)| **other == place).count();
            self.expect(&format!("the folders in {place}"), json!(sharers), json!(1));
        }
        if Path::new(source).is_file() {
            self.expect(
                &format!("{target} is {source}"),
                json!(bytes == std::fs::read(source).ok()),
                json!(true),
            );
        }
        for name in Path::new(source)
            .read_dir()
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().file_name())
        {
            let (name, own) = (name.to_str().unwrap(), format!("{target}/{}", name.display()));
            let is_covered = one
                .volumes
                .iter()
                .map(|mount| &mount.target)
                .chain(&one.folders)
                .any(|path| path.as_str() == own);
            if !name.starts_with(".git") && name != ".keep" && !is_covered {
                self.folder(one, &format!("{source}/{name}"), &own);
            }
        }
    }
}

fn differences(read: &manifest::Manifest, project: &Value) -> Vec<String> {
    let (mut all, containers) = (Comparison::default(), &read.deployment.spec.containers);
    let is_noted = |words: &str| read.notes.iter().any(|note| note.message.contains(words));
    all.expect("services", json!(containers.len()), json!(entries(&project["services"]).count()));
    for (key, service) in entries(&project["services"]) {
        let has_alias =
            |one: &Container| one.networks.values().any(|joined| joined.aliases.contains(key));
        let named = containers.iter().find(|(name, _)| name.as_str() == key.replace('.', "-"));
        let (_, one) = named.or(containers.iter().find(|(_, one)| has_alias(one))).expect(key);
        all.service(one, service, project, &is_noted);
    }
    all.differences
}

fn generated(seed: u64, count: u64) {
    let mut compared = 0;
    for seed in seed..seed + count {
        let dir = Dir::new();
        let files = Generator { random: fastrand::Rng::with_seed(seed), dir: &dir }.project();
        let Ok(project) = theirs(&files) else { continue };
        let found =
            ours(&files).map_or_else(|refusal| vec![refusal], |read| differences(&read, &project));
        let shown = || sh(&format!("cd {}; tail -n 999 */*.yaml */*/*.yaml", dir.path().display()));
        assert!(found.is_empty(), "SEED={seed} PROJECTS=1\n{}\n{}", shown(), found.join("\n"));
        compared += 1;
    }
    eprintln!("{compared} of {count} projects were valid, and read alike");
    assert!(2 * compared > count);
}

/// Of the files that Compose takes and that name each image, we must take 97%, and misread none.
fn corpus(folder: &str) {
    let found = sh(&format!(
        "find '{folder}' -regextype egrep -regex '.*/(docker-)?compose[^/]*\\.ya?ml' | sort"
    ));
    let (mut valid, mut refused, mut misread) = (0, 0, 0);
    for file in found.lines().map(|file| [file.to_owned()]) {
        let Ok(project) = theirs(&file) else { continue };
        let services = Vec::from_iter(entries(&project["services"]));
        if services.is_empty() || services.iter().any(|(_, one)| one["image"].is_null()) {
            continue;
        }
        valid += 1;
        match ours(&file).map(|read| differences(&read, &project)) {
            Ok(found) => {
                found.iter().for_each(|line| eprintln!("{}: {line}", file[0]));
                misread += usize::from(!found.is_empty());
            }
            Err(refusal) => {
                eprintln!("{}", refusal.lines().last().unwrap());
                refused += 1;
            }
        }
    }
    eprintln!("of {valid} files, {refused} are refused and {misread} misread");
    assert!(valid > 0 && 100 * refused <= 3 * valid && misread == 0);
}

#[test]
fn slow_projects_read_as_docker_compose_reads_them() {
    let number = |name| std::env::var(name).unwrap().parse().unwrap();
    match std::env::var("CORPUS").ok().filter(|folder| !folder.is_empty()) {
        Some(folder) => corpus(&folder),
        None => generated(number("SEED"), number("PROJECTS")),
    }
}
