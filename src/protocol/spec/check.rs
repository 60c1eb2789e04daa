//! The rules that span a spec's values. fleetctl checks them for the operator's sake, and each
//! device again for its own.

use super::{
    Container, ContainerPath, DEFAULT_NETWORK, Dependency, Health, NetworkMode, Port, Restart,
    Source, Spec, UpdateLock, advanced, template,
};
use crate::protocol::names::{ContainerName, is_host_name};
use crate::sys::text::{self, quote};
use std::fmt::{self, Display};
use std::net::IpAddr;
use std::time::Duration;

const MAX_CONTAINERS: usize = 32;
pub const MAX_REPLICAS: u32 = 64;
const MAX_INSTANCES: u64 = 128;
/// Of a container's ports, and of its mounts.
const MAX_ITEMS: usize = 512;
const ULIMITS: [&str; 15] = [
    "core",
    "cpu",
    "data",
    "fsize",
    "locks",
    "memlock",
    "msgqueue",
    "nice",
    "nofile",
    "nproc",
    "rss",
    "rtprio",
    "rttime",
    "sigpending",
    "stack",
];

/// A broken rule.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Flaw {
    /// The container and its key, unless it is about the whole spec.
    pub at: Option<(ContainerName, &'static str)>,
    pub message: String,
}

impl Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.at.iter().try_for_each(|(name, key)| write!(f, "containers.{name}.{key}: "))?;
        f.write_str(&self.message)
    }
}

impl Spec {
    pub fn flaws(&self) -> Vec<Flaw> {
        let whole = |message: String| vec![Flaw { at: None, message }];
        let instances: u64 =
            self.containers.values().map(|one| u64::from(one.most_replicas())).sum();
        if let Some((key, words)) = self.host.as_ref().and_then(|host| host.flaw()) {
            return whole(format!("host{}{key}: {words}", if key.is_empty() { "" } else { "." }));
        } else if !(self.host.is_none().into()..=MAX_CONTAINERS).contains(&self.containers.len()) {
            return whole(format!("a deployment has 1 to {MAX_CONTAINERS} containers"));
        }
        let (mut flaws, mut published) = (Vec::new(), Vec::new());
        for (name, container) in &self.containers {
            let mut check = Check { spec: self, name, container, flaws: Vec::new() };
            check.process();
            check.limits();
            check.mounts();
            check.ports(&mut published);
            check.network();
            check.dependencies();
            check.advanced();
            check.schedule();
            container.health.iter().for_each(|health| check.health(health));
            flaws.append(&mut check.flaws);
        }
        for (name, network) in &self.networks {
            let mut own = network.advanced.flaws(advanced::NETWORK);
            if network.isolated && !network.is_own_bridge() {
                own.push("only a deployment's own bridge can be isolated".into());
            }
            flaws.extend(own.iter().flat_map(|flaw| whole(format!("networks.{name}: {flaw}"))));
        }
        if flaws.is_empty() && instances > MAX_INSTANCES {
            return whole(format!("a deployment runs at most {MAX_INSTANCES} copies in all"));
        }
        flaws
    }

    /// Whether `from` waits for `target`, directly or through others.
    fn waits_for(&self, from: &ContainerName, target: &ContainerName) -> bool {
        let (mut seen, mut next) = (vec![from], 0);
        while let Some(name) = seen.get(next) {
            for other in self.containers.get(name).into_iter().flat_map(|one| one.depends_on.keys())
            {
                if other == target {
                    return true;
                } else if self.containers.contains_key(other) && !seen.contains(&other) {
                    seen.push(other);
                }
            }
            next += 1;
        }
        false
    }
}

struct Check<'a> {
    spec: &'a Spec,
    name: &'a ContainerName,
    container: &'a Container,
    flaws: Vec<Flaw>,
}

impl<'a> Check<'a> {
    fn fail(&mut self, key: &'static str, message: impl Display) {
        self.flaws.push(Flaw { at: Some((self.name.clone(), key)), message: message.to_string() });
    }

    fn need(&mut self, holds: bool, key: &'static str, message: impl Display) {
        if !holds {
            self.fail(key, message);
        }
    }

    fn process(&mut self) {
        let one = self.container;
        self.need(one.image != Default::default(), "image", "missing; name the image to run");
        for (key, text) in one.clone().templates() {
            if let Err(cause) = template::expand(text, |_, _| Ok(String::new())) {
                self.fail(key, cause);
            }
            self.need(key == "files" || !text.contains('\0'), key, "a value holds a NUL character");
        }
        let variables = one.secrets.keys().filter(|target| !target.starts_with('/'));
        for (key, name) in
            one.env.keys().map(|n| ("env", n)).chain(variables.map(|n| ("secrets", n)))
        {
            let odd = |c: char| c == '=' || c.is_whitespace() || text::is_unprintable(c);
            let valid = !name.is_empty() && !name.contains(odd);
            self.need(valid, key, format_args!("{} is not a variable's name", quote(name)));
            let twice = key == "secrets" && one.env.contains_key(name);
            self.need(!twice, key, format_args!("{name} is under env too; keep one"));
        }
        let reserved =
            one.labels.keys().any(|key| key.is_empty() || key.starts_with("fleet-agent."));
        self.need(
            !reserved,
            "labels",
            "a key is empty or starts with the agent's own \"fleet-agent.\"",
        );
        let absolute = one.workdir.as_ref().is_none_or(|path| path.starts_with(['/', '$']));
        self.need(absolute, "workdir", "give an absolute path");
        let signal = one.stop_signal.is_none_or(|number| (1..=64).contains(&number));
        self.need(signal, "stop_signal", "signals go from 1 to 64");
    }

    fn limits(&mut self) {
        let one = self.container;
        self.need(
            one.replicas() <= MAX_REPLICAS,
            "replicas",
            format_args!("use 0 to {MAX_REPLICAS}"),
        );
        if let Some(autoscale) = &one.autoscale {
            let is_range = 1 <= autoscale.min
                && autoscale.min <= autoscale.max
                && autoscale.max <= MAX_REPLICAS;
            self.need(
                is_range,
                "autoscale",
                format_args!("min and max go from 1 to {MAX_REPLICAS}, with max no less than min"),
            );
            let most = if one.cpus.is_some() { 100 } else { 6400 };
            self.need(
                (1..=most).contains(&autoscale.cpu_percent),
                "autoscale",
                format_args!("cpu_percent goes from 1 to {most}"),
            );
            self.need(
                autoscale.interval() >= Duration::from_secs(1),
                "autoscale",
                "interval is at least 1s",
            );
            self.need(one.restart == Restart::Always, "autoscale", "a job can't be autoscaled");
        }
        let memory = one.memory.is_none_or(|size| size.0 >= 6 << 20);
        self.need(
            memory,
            "memory",
            "no container starts in less than 6MiB; give a unit, as in \"256MiB\"",
        );
        self.need(one.log_size() >= 16 << 10, "log_size", "use at least 16KiB");
        self.need(one.pids != Some(0), "pids", "use at least 1");
        self.need(one.stop_timeout() <= Duration::from_hours(1), "stop_timeout", "use at most 1h");
        for name in one.ulimits.keys().filter(|name| !ULIMITS.contains(&name.as_str())) {
            self.fail("ulimits", text::not_one_of(name, &ULIMITS));
        }
    }

    fn mounts(&mut self) {
        let one = self.container;
        // Each path with its key, and whether it is a file.
        let mut targets: Vec<(&'static str, ContainerPath, bool)> = Vec::new();
        targets.extend(one.volumes.iter().map(|mount| ("volumes", mount.target.clone(), false)));
        targets.extend(one.folders.iter().map(|path| ("folders", path.clone(), false)));
        targets.extend(one.files.keys().map(|path| ("files", path.clone(), true)));
        let tmpfs = one.tmpfs.iter().filter_map(|given| Some(("tmpfs", given.split(':').next()?)));
        let secrets = one.secrets.keys().filter(|target| target.starts_with('/'));
        let lock = one.update_lock.as_ref().map(|_| ("update_lock", UpdateLock::FOLDER));
        for (key, path) in tmpfs.chain(secrets.map(|path| ("secrets", path.as_str()))).chain(lock) {
            match path.parse() {
                Ok(path) => targets.push((key, path, key == "secrets")),
                Err(cause) => self.fail(key, cause),
            }
        }
        if targets.len() > MAX_ITEMS {
            return self.fail(
                "files",
                format_args!("a container has at most {MAX_ITEMS} files and mounts"),
            );
        }
        for (index, (key, path, _)) in targets.iter().enumerate() {
            let taken = targets[..index].iter().any(|(_, other, _)| other == path);
            self.need(!taken, key, format_args!("{path} is given twice"));
            let in_file =
                targets.iter().any(|(_, other, is_file)| *is_file && path.is_under(other));
            self.need(!in_file, key, format_args!("{path} lies under a file"));
        }
        for (path, file) in &one.files {
            let plain = file.text.is_some() != file.base64.is_some();
            self.need(plain, "files", format_args!("{path} needs one of source, text and base64"));
            let text = !file.template || file.text.is_some();
            self.need(
                text,
                "files",
                format_args!("{path} is not UTF-8, so it can't be a template"),
            );
        }
        for option in one
            .tmpfs
            .iter()
            .filter_map(|given| given.split_once(':'))
            .flat_map(|(_, all)| all.split(','))
        {
            const OPTIONS: [&str; 12] = [
                "size", "mode", "uid", "gid", "ro", "rw", "exec", "noexec", "suid", "nosuid",
                "nodev", "noatime",
            ];
            let name = option.split('=').next().unwrap_or_default();
            self.need(OPTIONS.contains(&name), "tmpfs", text::not_one_of(name, &OPTIONS));
        }
    }

    fn ports(&mut self, published: &mut Vec<(&'a ContainerName, &'a Port)>) {
        let one = self.container;
        if one.ports.len() > MAX_ITEMS {
            return self.fail(
                "ports",
                format_args!("a container publishes at most {MAX_ITEMS}; use a range"),
            );
        }
        for port in one.ports.iter().filter(|port| port.host.is_some() && one.replicas() > 0) {
            if one.most_replicas() > 1 {
                let automatic = Port { host: None, ..*port };
                self.fail("ports", format_args!("replicas can't share the host port of {port}; \"{automatic}\" gives each its own"));
            } else if let Some((owner, _)) =
                published.iter().find(|(_, other)| other.clashes_with(port))
            {
                self.fail("ports", format_args!("the host port of {port} is taken by {owner}"));
            }
            published.push((self.name, port));
        }
    }

    fn network(&mut self) {
        let one = self.container;
        if one.network != NetworkMode::Bridge {
            let why = "has no effect with the host's network or none; remove it";
            self.need(one.ports.is_empty(), "ports", why);
            self.need(one.networks.is_empty(), "networks", why);
        }
        for (name, port) in &one.tunnel {
            self.need(
                *port > 0 && one.network != NetworkMode::None,
                "tunnel",
                format_args!("{name} needs a network, and a port from 1"),
            );
            let shared = self
                .spec
                .containers
                .iter()
                .any(|(other, theirs)| other < self.name && theirs.tunnel.contains_key(name));
            self.need(!shared, "tunnel", format_args!("another container has the name {name} too"));
        }
        for (name, attachment) in &one.networks {
            let network = self.spec.networks.get(name);
            let known = network.is_some() || name.as_str() == DEFAULT_NETWORK;
            self.need(
                known,
                "networks",
                format_args!("{name} is not among the top-level networks"),
            );
            for alias in attachment.aliases.iter().filter(|alias| !is_host_name(alias)) {
                self.fail("networks", format_args!("{} is not a host name", quote(alias)));
            }
            if let Some(ip) = attachment.ip {
                let inside = network.is_some_and(|network| {
                    network.advanced.has("external")
                        || network.subnets().any(|net| net.contains(&ip))
                });
                self.need(
                    inside,
                    "networks",
                    format_args!("{ip} is not in a subnet given for {name}"),
                );
                self.need(one.most_replicas() <= 1, "networks", "replicas can't share an address");
            }
        }
        for (name, address) in &one.hosts {
            let is_found_there = address.contains("${") || address == advanced::HOST_GATEWAY;
            let valid = is_host_name(name) && (address.parse::<IpAddr>().is_ok() || is_found_there);
            self.need(
                valid,
                "hosts",
                format_args!("{} needs to be a host name with an IP address", quote(name)),
            );
        }
    }

    fn dependencies(&mut self) {
        let names: Vec<&str> = self.spec.containers.keys().map(ContainerName::as_str).collect();
        for (name, until) in self.container.depends_on.iter().take(2 * MAX_CONTAINERS) {
            match self.spec.containers.get(name) {
                None => self.fail("depends_on", text::not_one_of(name.as_str(), &names)),
                Some(other) if other.schedule.is_some() => {
                    self.fail(
                        "depends_on",
                        format_args!("nothing can wait for {name}, which has a schedule"),
                    );
                }
                Some(other)
                    if *until == Dependency::Completed && other.restart == Restart::Always =>
                {
                    self.fail(
                        "depends_on",
                        format_args!("{name} always restarts, so it never completes"),
                    );
                }
                Some(other) if *until == Dependency::Healthy && other.health.is_none() => {
                    self.fail(
                        "depends_on",
                        format_args!("{name} has no health check to wait for; give it one"),
                    );
                }
                Some(_) => {}
            }
        }
        let circular = self.spec.waits_for(self.name, self.name);
        self.need(!circular, "depends_on", format!("{} would wait for itself", self.name));
    }

    fn schedule(&mut self) {
        let one = self.container;
        if one.schedule.is_some() {
            self.need(
                one.restart == Restart::Never,
                "restart",
                "only its schedule starts it; remove its restart policy",
            );
            self.need(
                one.health.is_none(),
                "health",
                "a scheduled run is judged by its exit code; remove its health check",
            );
        }
    }

    fn advanced(&mut self) {
        let one = self.container;
        for flaw in one.advanced.flaws(advanced::CONTAINER) {
            self.fail("advanced", flaw);
        }
        for name in one.owners().chain(one.advanced.list("restart_with")) {
            let other = one.depends_on.keys().find(|other| other.as_str() == name);
            let other = other.and_then(|other| self.spec.containers.get(other));
            self.need(
                other.is_some(),
                "advanced",
                format_args!("add {} to depends_on", quote(name)),
            );
            let is_single = other.is_none_or(|other| other.most_replicas() == 1);
            self.need(
                is_single || one.replicas() == 0 || one.owners().all(|owner| owner != name),
                "advanced",
                format_args!("to share a namespace, {name} must have one replica"),
            );
        }
        self.need(
            one.joined("network_mode").is_none() || one.network == NetworkMode::None,
            "advanced",
            "network_mode goes with network = \"none\"",
        );
        for mount in one.volumes.iter().filter(|mount| one.subpath(&mount.target).is_some()) {
            let is_named = !matches!(mount.source, Source::Host(_) | Source::Unnamed);
            self.need(is_named, "advanced", "only a named volume has a subpath");
        }
    }

    fn health(&mut self, health: &Health) {
        let is_images = self.container.advanced.has("image_health");
        let reachable =
            self.container.network != NetworkMode::None || !health.exec.is_empty() || is_images;
        let mut need = |holds, message: &str| self.need(holds, "health", message);
        let kinds =
            [health.http.is_some(), health.tcp.is_some(), !health.exec.is_empty(), is_images];
        need(
            kinds.iter().filter(|given| **given).count() == 1,
            "give one of http = \"/path\", tcp = PORT and exec = [\"command\"]",
        );
        need(health.http.is_some() == health.port.is_some(), "http and port go together");
        need(health.port.or(health.tcp) != Some(0), "ports start at 1");
        let is_path = |path: &String| {
            path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic())
        };
        need(
            health.http.as_ref().is_none_or(is_path),
            "http is a path such as \"/healthz\", without spaces",
        );
        let least = Duration::from_millis(100);
        need(
            health.interval().min(health.timeout()) >= least,
            "interval and timeout are at least 100ms",
        );
        need(health.retries() > 0, "retries is at least 1");
        need(reachable, "with no network, only exec can check it");
    }
}
