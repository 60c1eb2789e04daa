//! An instance as the body of podman's request to create a container. Pure.

use super::files::Files;
use super::images::Declared;
use super::naming::Owner;
use super::networks::{self, Subnets};
use super::tuning;
use super::volumes::Places;
use crate::agent::runtime::Instance;
use crate::agent::runtime::facts::Setup;
use crate::protocol::spec::advanced::HOST_GATEWAY;
use crate::protocol::spec::{Container, NetworkMode, Port, Source, Transport, UpdateLock};
use crate::sys::gather::Gather;
use serde_json::{Map, Value, json};
use std::net::{IpAddr, Ipv4Addr};

/// What podman's own command line keeps writable in a read-only container.
const SCRATCH: [&str; 3] = ["/run", "/tmp", "/var/tmp"];

pub(super) struct Creation<'a> {
    pub owner: &'a Owner,
    pub files: &'a Files,
    pub instance: &'a Instance,
    pub image: Declared,
    pub places: Places,
    pub rootless: bool,
    /// podman is neither rootless, nor in a user namespace such as LXC's.
    pub has_all_groups: bool,
    pub setup: &'a Setup,
    pub subnets: &'a Subnets,
}

fn object<'a>(entries: impl Iterator<Item = (&'a str, Value)>) -> Value {
    Value::Object(entries.map(|(key, value)| (key.into(), value)).gather())
}

impl Creation<'_> {
    fn container(&self) -> &Container {
        &self.instance.shape.container
    }

    pub(super) fn body(&self) -> Value {
        let one = self.container();
        let (mounts, volumes) = self.storage();
        let mode = match one.network {
            NetworkMode::Bridge => "bridge",
            NetworkMode::Host => "host",
            NetworkMode::None => "none",
        };
        let ulimits = one
            .ulimits
            .iter()
            .map(|(name, limit)| json!({ "type": name, "soft": limit.soft, "hard": limit.hard }));
        let fields = [
            ("name", self.owner.container(&self.instance.id).into()),
            ("labels", json!(self.owner.container_labels(self.instance, self.setup))),
            ("image", one.image.exact().to_string().into()),
            ("entrypoint", one.entrypoint.clone().into()),
            ("command", one.command.clone().into()),
            ("work_dir", one.workdir.clone().into()),
            ("create_working_dir", one.workdir.is_some().into()),
            ("user", one.user.clone().into()),
            ("groups", one.groups.clone().into()),
            ("hostname", one.hostname.clone().into()),
            ("env", self.environment()),
            // A proxy's address can hold the device's password for it.
            ("httpproxy", false.into()),
            ("mounts", mounts.into()),
            ("volumes", volumes.into()),
            ("netns", json!({ "nsmode": mode })),
            ("Networks", self.networks()),
            ("portmappings", self.ports()),
            ("dns_server", one.dns.iter().map(ToString::to_string).collect()),
            ("hostadd", self.hosts()),
            ("devices", one.devices.iter().map(|node| json!({ "path": node.0 })).collect()),
            ("cap_add", json!(one.capabilities)),
            ("cap_drop", json!(one.drop_capabilities)),
            ("privileged", one.privileged.into()),
            ("no_new_privileges", one.no_new_privileges.into()),
            ("read_only_filesystem", one.read_only.into()),
            // Or podman 5 makes /dev/shm read-only too.
            ("read_write_tmpfs", one.read_only.into()),
            ("init", one.init.into()),
            ("terminal", one.tty.into()),
            ("stdin", one.stdin.into()),
            ("shm_size", one.shm_size.map(|size| size.0).into()),
            ("r_limits", Some(ulimits.collect::<Vec<_>>()).filter(|all| !all.is_empty()).into()),
            ("sysctl", self.sysctls()),
            // journald's limits are the host's business; this one we can set.
            ("log_configuration", json!({ "driver": "k8s-file", "size": one.log_size() })),
            ("stop_timeout", (one.stop_timeout().as_secs_f64().ceil() as u64).into()),
            ("stop_signal", one.stop_signal.into()),
            ("healthconfig", self.health()),
            ("restart_policy", "no".into()),
            ("sdnotifyMode", "ignore".into()),
        ];
        // Absent, a field takes podman's configured default.
        let mut body =
            object(fields.into_iter().filter(|(_, value): &(_, Value)| !value.is_null()));
        tuning::add(&mut body, self.owner, self.instance, self.setup);
        body
    }

    fn environment(&self) -> Value {
        let secrets =
            self.instance.shape.secrets.iter().filter(|(target, _)| !target.starts_with('/'));
        let secrets =
            secrets.map(|(name, value)| (name, String::from_utf8_lossy(&value.0).into_owned()));
        let all =
            self.container().env.iter().map(|(name, value)| (name, value.clone())).chain(secrets);
        object(all.map(|(name, value)| (name.as_str(), value.into())))
    }

    /// As under Docker, any user may listen on a low port, and ping.
    fn sysctls(&self) -> Value {
        let one = self.container();
        let low_ports = Some(("net.ipv4.ip_unprivileged_port_start", "0"));
        let ping = self.has_all_groups.then_some(("net.ipv4.ping_group_range", "0 2147483647"));
        let has_own = one.network != NetworkMode::Host && one.joined("network_mode").is_none();
        let defaults = low_ports.into_iter().chain(ping).filter(|_| has_own);
        let given = one.sysctls.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        object(defaults.chain(given).map(|(name, value)| (name, value.into())))
    }

    /// Bind and tmpfs mounts, and volumes.
    fn storage(&self) -> (Vec<Value>, Vec<Value>) {
        let (one, id) = (self.container(), &self.instance.id);
        let mount = |kind: &str, source: &str, target: &str, options: &[&str]| json!({ "type": kind, "source": source, "destination": target, "options": options });
        let volume = |source, target: &str, options: &[&str]| json!({ "Name": self.owner.volume(id, source, target), "Dest": target, "Options": options });
        let (mut mounts, mut volumes) = (Vec::new(), Vec::new());
        for given in &one.volumes {
            let access = if given.read_only { "ro" } else { "rw" };
            let target = given.target.as_str();
            let own = one.mount_options(&given.target).filter(|one| !one.starts_with("subpath="));
            let mut options = Vec::from_iter(own.chain([access]));
            let part =
                one.subpath(&given.target).zip(self.places.get(target).and_then(Value::as_str));
            let path = match (&given.source, part) {
                (Source::Host(path), _) => path.clone(),
                // podman 4.3 can't mount a part of a volume itself.
                (_, Some((part, place))) => format!("{place}/{part}"),
                (source, None) => {
                    options.retain(|option| *option == access || *option == "nocopy");
                    volumes.push(volume(source, target, &options));
                    continue;
                }
            };
            options.retain(|option| *option != "nocopy");
            options.extend((!options.contains(&"bind")).then_some("rbind"));
            options.extend((given.relabel || part.is_some()).then_some("z"));
            mounts.push(mount("bind", &path, target, &options));
        }
        for (source, target) in self.files.mounts(self.instance) {
            mounts.push(mount("bind", &source.to_string_lossy(), target, &["rbind", "ro", "z"]));
        }
        if one.update_lock.is_some() {
            let source = id.lock_folder(&self.files.state);
            let options = ["rbind", "rw", "z", "nosuid", "nodev", "noexec"];
            mounts.push(mount("bind", &source.to_string_lossy(), UpdateLock::FOLDER, &options));
        }
        for given in &one.tmpfs {
            let mut parts = given.splitn(2, ':');
            let target = parts.next().unwrap_or_default();
            let (owners, mut options): (Vec<&str>, Vec<&str>) = parts
                .flat_map(|all| all.split(','))
                // podman 4 refuses it, and it changes nothing that a program needs.
                .filter(|option| *option != "noatime")
                .partition(|option| option.starts_with("uid=") || option.starts_with("gid="));
            // podman can give it only to the container's user. `apply` refuses any other.
            options.extend(owners.iter().any(|owner| !owner.ends_with("=0")).then_some("U"));
            mounts.push(mount("tmpfs", "tmpfs", target, &options));
        }
        let is_free = |mounts: &[Value], volumes: &[Value], path: &str| {
            !mounts
                .iter()
                .chain(volumes)
                .any(|taken| taken["destination"] == path || taken["Dest"] == path)
        };
        // podman would give each new container an empty one, and so lose the data at an update.
        for path in &self.image.volumes {
            if is_free(&mounts, &volumes, path.as_str()) {
                volumes.push(volume(&Source::Unnamed, path.as_str(), &["rw"]));
            }
        }
        for path in SCRATCH {
            if one.read_only && is_free(&mounts, &volumes, path) {
                mounts.push(mount("tmpfs", "tmpfs", path, &["tmpcopyup", "mode=1777"]));
            }
        }
        (mounts, volumes)
    }

    fn networks(&self) -> Value {
        let mut joined = Map::new();
        for (name, in_podman, _) in networks::of(self.owner, self.instance) {
            let slot = self.subnets.get(name).zip(self.setup.slots.get(name));
            let address = slot.and_then(|(subnet, slot)| networks::address(*subnet, *slot));
            joined.insert(in_podman, networks::attachment(self.instance, name, address));
        }
        Some(joined).filter(|joined| !joined.is_empty()).into()
    }

    fn ports(&self) -> Value {
        let one = self.container();
        // A rootless container's address can't be reached from the host.
        let reached = one
            .reached_ports()
            .into_iter()
            .filter(|_| self.rootless && one.network == NetworkMode::Bridge);
        let covers = |port: u16| one.ports.iter().any(|given| given.publishes(port));
        let ours = reached.filter(|port| !covers(*port)).map(|container| Port {
            ip: Some(Ipv4Addr::LOCALHOST.into()),
            host: None,
            container,
            count: 1,
            transport: Transport::Tcp,
        });
        let mapping = |port: Port| {
            json!({
                "host_ip": port.ip.filter(|ip| *ip != Ipv4Addr::UNSPECIFIED).map(|ip| ip.to_string()),
                "host_port": port.host.unwrap_or(0),
                "container_port": port.container,
                "range": port.count,
                "protocol": if port.transport == Transport::Udp { "udp" } else { "tcp" },
            })
        };
        self.setup.publish(&one.ports).into_iter().chain(ours).map(mapping).collect()
    }

    /// The device is at the gateway of the container's bridge.
    fn hosts(&self) -> Value {
        let (one, networks) = (self.container(), &self.instance.shape.networks);
        let gateway = self.subnets.iter().find_map(|(name, subnet)| {
            let network = networks.get(name)?;
            let given = network.gateway.filter(IpAddr::is_ipv4);
            given.or(networks::address(*subnet, 1).map(IpAddr::V4)).filter(|_| !network.internal)
        });
        let device = match gateway {
            _ if one.network == NetworkMode::Host => Ipv4Addr::LOCALHOST.to_string(),
            Some(gateway) if !self.rootless => gateway.to_string(),
            // podman knows the word from 5.3.
            _ if self.rootless => HOST_GATEWAY.into(),
            _ => String::new(),
        };
        let line = |(name, address): (&String, &String)| {
            let address = if address == HOST_GATEWAY { &device } else { address };
            (!address.is_empty()).then(|| format!("{name}:{address}"))
        };
        one.hosts.iter().filter_map(line).collect()
    }

    /// With no interval, podman sets no timer, and runs the check only when the agent asks.
    fn health(&self) -> Value {
        let one = self.container();
        let test = match &one.health {
            Some(_) if one.advanced.has("image_health") => self.image.check.clone(),
            Some(health) if !health.exec.is_empty() => {
                ["CMD"].into_iter().chain(health.exec.iter().map(String::as_str)).collect()
            }
            _ => Value::Null,
        };
        match one.health.as_ref().filter(|_| !test.is_null()) {
            Some(health) => {
                json!({ "Test": test, "Interval": 0, "Retries": 1, "Timeout": health.timeout().as_nanos() as u64 })
            }
            None => json!({ "Test": ["NONE"] }),
        }
    }
}
