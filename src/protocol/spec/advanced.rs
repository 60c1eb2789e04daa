//! The settings under `advanced`, of a container and of a network. One table describes them for the
//! manifest's reader, the checks and the permissions, since a type for each would cost the agent
//! kilobytes. Where Compose has the key, it has Compose's name and values.

use super::{Container, ContainerPath, Network};
use crate::protocol::names::{ContainerName, is_host_name, is_word};
use crate::sys::text::{self, quote};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

/// What few deployments need. Agents before 0.2.0 refuse a spec that has any.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Advanced(pub(crate) BTreeMap<String, Value>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    Flag,
    /// From and to.
    Number(i32, i32),
    /// Or -1 for no limit.
    Bytes,
    Text,
    List,
    Table,
    /// A table of lists.
    Lists,
    /// A table of files, in which `{}` is a folder.
    Files,
}

pub(crate) struct Setting {
    pub key: &'static str,
    pub shape: Shape,
    /// Of each text in it.
    is_valid: fn(&str) -> bool,
    /// What to write instead of one that isn't.
    example: &'static str,
}

const fn plain(key: &'static str, shape: Shape) -> Setting {
    checked(key, shape, |_| true, "")
}

const fn checked(
    key: &'static str,
    shape: Shape,
    is_valid: fn(&str) -> bool,
    example: &'static str,
) -> Setting {
    Setting { key, shape, is_valid, example }
}

pub(crate) const CONTAINER: &[Setting] = &[
    plain("cpu_shares", Shape::Number(2, 262_144)),
    plain("cpu_quota", Shape::Number(1000, i32::MAX)),
    plain("cpu_period", Shape::Number(1000, 1_000_000)),
    checked("cpuset", Shape::Text, is_cpu_list, "0-2,5"),
    plain("mem_reservation", Shape::Bytes),
    plain("memswap_limit", Shape::Bytes),
    plain("oom_score_adj", Shape::Number(-1000, 1000)),
    plain("blkio_weight", Shape::Number(10, 1000)),
    checked("weight_device", Shape::Table, is_count, "500"),
    checked("device_read_bps", Shape::Table, is_count, "1048576"),
    checked("device_write_bps", Shape::Table, is_count, "1048576"),
    checked("device_read_iops", Shape::Table, is_count, "100"),
    checked("device_write_iops", Shape::Table, is_count, "100"),
    checked("device_cgroup_rules", Shape::List, |rule| device_rule(rule).is_some(), "c 188:* rmw"),
    checked("cdi_devices", Shape::List, is_cdi_name, "nvidia.com/gpu=all"),
    checked("security_opt", Shape::List, is_security_option, "seccomp=unconfined"),
    plain("annotations", Shape::Table),
    plain("cgroup_parent", Shape::Text),
    checked("cgroup", Shape::Text, |mode| matches!(mode, "host" | "private"), "host"),
    checked("uts", Shape::Text, |mode| mode == "host", "host"),
    checked("pid", Shape::Text, |mode| mode == "host" || is_sibling(mode), "host"),
    checked("ipc", Shape::Text, is_ipc_mode, "host"),
    checked("network_mode", Shape::Text, is_sibling, "service:vpn"),
    checked("restart_with", Shape::List, |name| name.parse::<ContainerName>().is_ok(), "db"),
    checked("dns_search", Shape::List, |name| is_host_name(name) || name == ".", "example.com"),
    checked("dns_opt", Shape::List, is_one_word, "ndots:2"),
    checked("mac_address", Shape::Table, is_mac, "02:42:ac:11:00:02"),
    checked("ipv6_address", Shape::Table, |ip| ip.parse::<Ipv6Addr>().is_ok(), "fd00::9"),
    checked("interface_name", Shape::Table, is_interface, "eth1"),
    plain("image_health", Shape::Flag),
    checked("mount_options", Shape::Lists, is_mount_option, "rslave"),
    checked("volume_options", Shape::Lists, is_volume_option, "type=nfs"),
    plain("seeds", Shape::Files),
];

pub(crate) const NETWORK: &[Setting] = &[
    checked("name", Shape::Text, is_network_name, "proxy"),
    plain("external", Shape::Flag),
    checked("driver", Shape::Text, |name| matches!(name, "macvlan" | "ipvlan"), "macvlan"),
    checked("parent", Shape::Text, is_interface, "eth0"),
    checked("mode", Shape::Text, |mode| is_word(mode, ""), "bridge"),
    plain("mtu", Shape::Number(68, 65_535)),
    plain("ipv6", Shape::Flag),
    checked("subnets", Shape::List, |net| net.parse::<IpNet>().is_ok(), "192.168.1.0/24"),
    checked("gateways", Shape::List, |ip| ip.parse::<IpAddr>().is_ok(), "192.168.1.1"),
    checked("ranges", Shape::List, |net| net.parse::<IpNet>().is_ok(), "192.168.1.128/28"),
];

/// The namespaces that a container can share with a sibling, as `service:NAME`.
pub(crate) const SHAREABLE: [&str; 3] = ["network_mode", "pid", "ipc"];
pub(crate) const SIBLING: &str = "service:";
pub(crate) const PROPAGATIONS: [&str; 6] =
    ["shared", "slave", "private", "rshared", "rslave", "rprivate"];
/// Stands for the device's address among a container's `hosts`.
pub(crate) const HOST_GATEWAY: &str = "host-gateway";
/// The label that lists, between colons, the mounts whose paths the device may create. It is a label
/// so that an earlier agent still runs the container where the paths exist.
pub(crate) const CREATES: &str = "io.fleet-agent.create";

fn is_count(given: &str) -> bool {
    given.parse::<u64>().is_ok()
}

fn is_cpu_list(given: &str) -> bool {
    given.split([',', '-']).all(is_count)
}

fn is_one_word(given: &str) -> bool {
    !given.is_empty() && given.bytes().all(|byte| byte.is_ascii_graphic())
}

fn is_sibling(mode: &str) -> bool {
    mode.starts_with(SIBLING)
}

fn is_ipc_mode(mode: &str) -> bool {
    matches!(mode, "host" | "private" | "shareable" | "none") || is_sibling(mode)
}

fn is_cdi_name(given: &str) -> bool {
    let vendor = given.split_once('=').and_then(|(kind, _)| kind.split_once('/'));
    is_one_word(given) && vendor.is_some_and(|(vendor, _)| is_host_name(vendor))
}

fn is_security_option(given: &str) -> bool {
    matches!(given, "seccomp=unconfined" | "systempaths=unconfined")
        || matches!(given.split_once('='), Some(("apparmor" | "label", rest)) if is_one_word(rest))
}

fn is_mac(given: &str) -> bool {
    let is_byte = |part: &str| part.len() == 2 && u8::from_str_radix(part, 16).is_ok();
    given.len() == 17 && given.split(':').all(is_byte)
}

fn is_interface(name: &str) -> bool {
    name.len() < 16 && is_host_name(name)
}

/// podman takes the others for modes.
fn is_network_name(name: &str) -> bool {
    const MODES: &str = "bridge container default host none ns pasta private slirp4netns";
    is_host_name(name) && !MODES.split(' ').any(|mode| mode == name)
}

fn is_relative_path(path: &str) -> bool {
    format!("/{path}").parse::<ContainerPath>().is_ok()
}

fn is_mount_option(given: &str) -> bool {
    PROPAGATIONS.contains(&given)
        || matches!(given, "nocopy" | "bind")
        || given.strip_prefix("subpath=").is_some_and(is_relative_path)
}

fn is_volume_option(given: &str) -> bool {
    matches!(given.split_once('='), Some(("type" | "device" | "o", _)))
}

/// The kind, the major and minor numbers unless they are `*`, and the access.
pub(crate) fn device_rule(rule: &str) -> Option<(&str, [Option<u32>; 2], &str)> {
    let (kind, rest) = rule.split_once(' ')?;
    let (numbers, access) = rest.split_once(' ')?;
    let (major, minor) = numbers.split_once(':')?;
    let number = |given: &str| if given == "*" { Some(None) } else { given.parse().ok().map(Some) };
    let is_access = !access.is_empty() && access.chars().all(|c| "rwm".contains(c));
    (matches!(kind, "a" | "b" | "c") && is_access).then_some((
        kind,
        [number(major)?, number(minor)?],
        access,
    ))
}

pub(crate) fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

impl Setting {
    /// What is wrong with `value`.
    pub(crate) fn flaw(&self, value: &Value) -> Option<String> {
        let text = |one: &Value| match one.as_str() {
            Some(given) if (self.is_valid)(given) => None,
            given => Some(format!(
                "{} is not valid; write it like \"{}\"",
                quote(given.unwrap_or_default()),
                self.example
            )),
        };
        match (self.shape, value) {
            (Shape::Flag, Value::Bool(_)) => None,
            (Shape::Number(least, most), _) => {
                let fits =
                    value.as_i64().is_some_and(|n| (least.into()..=most.into()).contains(&n));
                (!fits).then(|| format!("use {least} to {most}"))
            }
            (Shape::Bytes, _) if value.as_i64() >= Some(-1) => None,
            (Shape::Text, _) => text(value),
            (Shape::List, Value::Array(all)) => all.iter().find_map(text),
            (Shape::Table, Value::Object(all)) => all.values().find_map(text),
            (Shape::Lists, Value::Object(all)) => {
                all.values().filter_map(Value::as_array).flatten().find_map(text)
            }
            (Shape::Files, Value::Object(all)) => {
                let odd = all.keys().find(|path| !is_relative_path(path));
                odd.map(|path| format!("{} is not a path such as \"data/app.ini\"", quote(path)))
            }
            _ => Some("this is another kind of value than it takes".into()),
        }
    }
}

impl Advanced {
    /// Null if it is not set.
    pub(crate) fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub(crate) fn text(&self, key: &str) -> Option<&str> {
        self.get(key).as_str()
    }

    pub(crate) fn list(&self, key: &str) -> impl Iterator<Item = &str> + use<'_> {
        texts(self.get(key))
    }

    pub(crate) fn table(&self, key: &str) -> impl Iterator<Item = (&String, &Value)> + use<'_> {
        self.get(key).as_object().into_iter().flatten()
    }

    pub(super) fn flaws(&self, known: &[Setting]) -> Vec<String> {
        let flaw = |(key, value): (&String, &Value)| {
            let flaw = match known.iter().find(|setting| setting.key == key) {
                Some(setting) => setting.flaw(value)?,
                None => "this needs a newer version of this program".into(),
            };
            Some(format!("{}: {flaw}", text::shorten(key, 40)))
        };
        self.0.iter().filter_map(flaw).collect()
    }

    /// Whether it lifts a barrier between the container and the host.
    pub(crate) fn reaches_the_host(&self) -> bool {
        let powerful = ["device_cgroup_rules", "security_opt", "annotations", "cgroup_parent"];
        powerful.iter().any(|key| self.has(key))
            || ["pid", "ipc", "uts", "cgroup"].iter().any(|key| self.text(key) == Some("host"))
    }
}

impl Container {
    /// The sibling whose namespace of this kind it is in.
    pub(crate) fn joined(&self, key: &str) -> Option<&str> {
        self.advanced.text(key)?.strip_prefix(SIBLING)
    }

    /// The siblings that it has any namespace of.
    pub(crate) fn owners(&self) -> impl Iterator<Item = &str> {
        SHAREABLE.iter().filter_map(|key| self.joined(key))
    }

    pub(crate) fn mount_options(&self, target: &ContainerPath) -> impl Iterator<Item = &str> {
        texts(&self.advanced.get("mount_options")[target.as_str()])
    }

    /// The part of its volume that is mounted at `target`, unless that is all of it.
    pub(crate) fn subpath(&self, target: &ContainerPath) -> Option<&str> {
        self.mount_options(target).find_map(|option| option.strip_prefix("subpath="))
    }

    /// Whether the device may create the path that is mounted at `target`.
    pub(crate) fn creates(&self, target: &ContainerPath) -> bool {
        self.labels.get(CREATES).is_some_and(|all| all.split(':').any(|one| one == target.as_str()))
    }
}

impl Network {
    pub(crate) fn subnets(&self) -> impl Iterator<Item = IpNet> {
        let further = self.advanced.list("subnets").filter_map(|net| net.parse().ok());
        self.subnet.map(|subnet| subnet.0).into_iter().chain(further)
    }

    /// The name under which the device's deployments share it.
    pub(crate) fn shared_name(&self) -> Option<&str> {
        self.advanced.text("name")
    }

    pub(crate) fn is_bridge(&self) -> bool {
        !self.advanced.has("driver")
    }

    /// Whether only its deployment is on it, so that it can be isolated.
    pub(crate) fn is_own_bridge(&self) -> bool {
        self.is_bridge() && self.shared_name().is_none()
    }

    /// Whether it puts containers on the device's own network, or takes public addresses from it.
    pub(crate) fn reaches_the_host(&self) -> bool {
        !self.is_bridge() || !self.subnets().all(super::Subnet::is_private)
    }
}
