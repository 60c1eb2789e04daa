//! What a spec asks of a device. The agent refuses by these rules, and fleetctl foretells by them.

use super::keys::Key;
use super::labels::Labels;
use super::names::{DeviceId, SecretName};
use super::permission::Permission;
use super::plan::SecretVersions;
use super::record::DeviceRecord;
use super::spec::{Container, Network, NetworkMode, Source, Spec, template};
use crate::sys::gather::Gather;
use std::collections::{BTreeMap, BTreeSet};

/// One device, as far as a spec can tell.
pub struct Surroundings<'a> {
    pub id: &'a DeviceId,
    /// With the record's laid over them.
    pub labels: &'a Labels,
    pub record: &'a DeviceRecord,
}

impl Container {
    /// Every text that may hold placeholders, with its key.
    pub fn templates(&mut self) -> Vec<(&'static str, &mut String)> {
        let mut all = Vec::new();
        let host_paths = self.volumes.iter_mut().filter_map(|mount| match &mut mount.source {
            Source::Host(path) => Some(path),
            _ => None,
        });
        let files =
            self.files.values_mut().filter(|file| file.template).flat_map(|file| &mut file.text);
        let checks = self.health.iter_mut().flat_map(|health| &mut health.exec);
        let groups: [(_, &mut dyn Iterator<Item = &mut String>); 12] = [
            ("entrypoint", &mut self.entrypoint.iter_mut().flatten()),
            ("command", &mut self.command.iter_mut()),
            ("workdir", &mut self.workdir.iter_mut()),
            ("user", &mut self.user.iter_mut()),
            ("hostname", &mut self.hostname.iter_mut()),
            ("env", &mut self.env.values_mut()),
            ("labels", &mut self.labels.values_mut()),
            ("hosts", &mut self.hosts.values_mut()),
            ("devices", &mut self.devices.iter_mut().map(|node| &mut node.0)),
            ("volumes", &mut { host_paths }),
            ("files", &mut { files }),
            ("health", &mut { checks }),
        ];
        for (key, texts) in groups {
            all.extend(texts.map(|text| (key, text)));
        }
        all
    }

    fn permissions(&self) -> impl Iterator<Item = Permission> {
        let powerful = self.capabilities.iter().any(|capability| capability.reaches_the_host());
        // A volume that we didn't make may be bound to any path.
        let outside = |source: &Source| matches!(source, Source::Host(_) | Source::Existing(_));
        [
            (
                Permission::Privileged,
                self.privileged || powerful || self.advanced.reaches_the_host(),
            ),
            (Permission::HostPaths, self.volumes.iter().any(|mount| outside(&mount.source))),
            (Permission::HostPaths, self.advanced.has("volume_options")),
            (Permission::HostNetwork, self.network == NetworkMode::Host),
            (Permission::Devices, !self.devices.is_empty() || self.advanced.has("cdi_devices")),
        ]
        .into_iter()
        .filter_map(|(permission, needed)| needed.then_some(permission))
    }
}

impl Spec {
    pub fn permissions(&self) -> BTreeSet<Permission> {
        let on_host = self.networks.values().any(Network::reaches_the_host);
        let own = self.containers.values().flat_map(Container::permissions);
        let own = own.chain(self.has_movable_part().then_some(Permission::HostPaths));
        let own = own.chain(self.host.as_ref().map(|_| Permission::Host));
        own.chain(on_host.then_some(Permission::HostNetwork)).gather()
    }

    /// A part of a volume is mounted by its path on the host. Whoever writes to a folder above it could
    /// swap it for a link at that moment, and so reach any path.
    fn has_movable_part(&self) -> bool {
        let mounts = || {
            let each = self.containers.values();
            each.flat_map(|one| one.volumes.iter().map(|mount| (mount, one.subpath(&mount.target))))
        };
        mounts().any(|(mount, part)| {
            let Some(part) = part else { return false };
            let is_above =
                |folder: &str| part.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'));
            !matches!(mount.source, Source::Volume(_))
                || mounts().any(|(other, theirs)| {
                    other.source == mount.source && !other.read_only && theirs.is_none_or(is_above)
                })
        })
    }

    pub fn check_allowed(&self, allows: impl Fn(Permission) -> bool) -> Result<(), String> {
        let lacking = self.permissions().into_iter().filter(|needed| !allows(*needed));
        match lacking.map(|needed| format!("\"{needed}\"")).collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => Ok(()),
            words => Err(format!(
                "not allowed here; add {words} to `allow` under [agent] in the device's config"
            )),
        }
    }

    pub fn secrets(&self) -> BTreeSet<&SecretName> {
        let containers = self.containers.values();
        let own = containers.flat_map(|one| one.secrets.values().chain(one.pull_secret()));
        let files = self.host.iter().flat_map(|host| host.files.values());
        own.chain(files.filter_map(|file| file.secret.as_ref())).gather()
    }

    /// Where each secret is for `device`: its own, or else the one in `fleet_wide`.
    pub fn secret_keys(
        &self,
        device: &Surroundings<'_>,
        fleet_wide: &SecretVersions,
    ) -> Result<BTreeMap<SecretName, Key>, String> {
        let keys = self.secrets().into_iter().map(|name| {
            let own =
                device.record.secrets.get(name).map(|version| (Some(device.id.clone()), version));
            match own.or(fleet_wide
                .get(name)
                .filter(|version| **version > 0)
                .map(|version| (None, version)))
            {
                Some((owner, version)) => {
                    Ok((name.clone(), Key::Secret(owner, name.clone(), *version)))
                }
                None => Err(format!("the secret {name} is not set; `fleetctl secret set` sets it")),
            }
        });
        keys.collect::<Result<Vec<_>, _>>().map(|all| all.into_iter().gather())
    }

    /// Names its `[host]` as one device has it, and is empty if there is none. `self` must be filled in,
    /// and `key` gives where each secret is.
    pub(crate) fn host_digest(&self, key: &dyn Fn(&SecretName) -> Option<String>) -> String {
        let Some(host) = &self.host else { return String::new() };
        let mut bytes = serde_json::to_vec(host).unwrap_or_default();
        for secret in host.files.values().filter_map(|file| key(file.secret.as_ref()?)) {
            bytes.extend(secret.bytes().chain([0]));
        }
        crate::sys::digest::short(&bytes, 32)
    }

    /// What `device` has for the placeholders. Those that fall back on a default are absent.
    pub fn values(&self, device: &Surroundings<'_>) -> Result<BTreeMap<String, String>, String> {
        let mut values = BTreeMap::new();
        self.fill(|name| {
            let value = match name.split_once('.')? {
                ("label", key) => device.labels.get(key)?.clone(),
                ("var", key) => device.record.vars.get(&key.parse().ok()?)?.clone(),
                _ => device.id.to_string(),
            };
            values.insert(name.to_owned(), value.clone());
            Some(value)
        })?;
        Ok(values)
    }

    /// The spec with its placeholders filled in.
    pub fn fill(&self, mut value: impl FnMut(&str) -> Option<String>) -> Result<Self, String> {
        let mut filled = self.clone();
        let mut room = 2 * <Self as crate::protocol::stored::Stored>::MAX_BYTES;
        let own = filled.containers.values_mut().flat_map(Container::templates);
        let hosts = filled.host.as_mut().map(|host| host.templates()).unwrap_or_default();
        for text in own.map(|(_, text)| text).chain(hosts) {
            *text = template::expand(text, |name, default| {
                let found = value(name).or(default.map(Into::into)).ok_or_else(|| unset(name))?;
                room = room.checked_sub(found.len()).ok_or("the values filled in exceed 1 MiB")?;
                Ok(found)
            })?;
        }
        for node in filled.containers.values().flat_map(|container| &container.devices) {
            node.0.parse::<super::spec::DeviceNode>()?;
        }
        Ok(filled)
    }
}

fn unset(placeholder: &str) -> String {
    match placeholder.split_once('.') {
        Some(("label", key)) => {
            format!("the label {key} is not set; `fleetctl label device` sets it")
        }
        Some((_, name)) => format!("the variable {name} is not set; `fleetctl var set` sets it"),
        None => format!("{placeholder} is not set"),
    }
}
