//! One version of a deployment as this device runs it: a spec, with the values and secrets that
//! it takes here. It needs nothing more from the server, so a rollback works offline.

use super::autoscale::{self, Scales};
use crate::agent::runtime::{Instance, InstanceId, Shape};
use crate::protocol::delivery::own_platform;
use crate::protocol::is_default;
use crate::protocol::login::Login;
use crate::protocol::names::{DeploymentName, NetworkName, SecretName};
use crate::protocol::permission::Permission;
use crate::protocol::spec::advanced::{SHAREABLE, SIBLING};
use crate::protocol::spec::{Container, Health, ImageRef, Network, Restart, Spec, SpecHash};
use crate::protocol::stored::Blob;
use crate::sys::digest;
use crate::sys::gather::Gather;
use crate::sys::secret::HIDDEN;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

/// Shorter text is too common to hide.
const SHORTEST_SECRET: usize = 4;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HeldSecret {
    /// Names this version. Hashes cover it rather than the value, which could be guessed from them.
    pub key: String,
    pub value: Blob,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Release {
    pub id: String,
    pub hash: SpecHash,
    pub spec: Arc<Spec>,
    values: BTreeMap<String, String>,
    pub secrets: BTreeMap<SecretName, HeldSecret>,
    #[serde(default, skip_serializing_if = "is_default")]
    restarted: u64,
    #[serde(skip)]
    permissions: Permissions,
}

/// What the spec needs, once that has been asked. A workload asks at every step.
#[derive(Debug, Clone, Default)]
struct Permissions(OnceLock<BTreeSet<Permission>>);

impl PartialEq for Permissions {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// A hash that differs after each `rollout restart`, and is the plain one if there was none.
fn digest_of(mut bytes: Vec<u8>, restarted: u64, digits: usize) -> String {
    if restarted != 0 {
        bytes.extend(restarted.to_be_bytes());
    }
    digest::short(&bytes, digits)
}

impl Release {
    pub(crate) fn new(
        hash: SpecHash,
        spec: Arc<Spec>,
        values: BTreeMap<String, String>,
        secrets: BTreeMap<SecretName, HeldSecret>,
        restarted: u64,
    ) -> Self {
        let keys: Vec<&String> = secrets.values().map(|secret| &secret.key).collect();
        let id = digest_of(json!([hash, values, keys]).to_string().into(), restarted, 16);
        Self { id, hash, spec, values, secrets, restarted, permissions: Permissions::default() }
    }

    /// Why a device that allows only `allow` can't run it.
    pub(crate) fn refusal(&self, allow: &BTreeSet<Permission>) -> Option<String> {
        let is_allowed = self
            .permissions
            .0
            .get_or_init(|| self.spec.permissions())
            .iter()
            .all(|one| allow.contains(one));
        (!is_allowed).then(|| self.spec.check_allowed(|needed| allow.contains(&needed)).err())?
    }

    /// Fails if a secret doesn't suit its use.
    pub(crate) fn instances(&self, deployment: &DeploymentName) -> Result<Vec<Instance>, String> {
        self.scaled_instances(deployment, &Scales::new())
    }

    pub(crate) fn scaled_instances(
        &self,
        deployment: &DeploymentName,
        scales: &Scales,
    ) -> Result<Vec<Instance>, String> {
        let mut spec = self.spec.fill(|name| self.values.get(name).cloned())?;
        for one in spec.containers.values_mut().filter(|one| !one.image.builds().is_empty()) {
            (one.image, one.registry_secret) = (one.image.on_device(&own_platform())?, None);
        }
        self.link(&mut spec);
        let depths = spec.depths().ok_or("containers wait for each other")?;
        let mut instances = Vec::new();
        for (name, container) in &spec.containers {
            let shape = Arc::new(Shape {
                container: container.clone(),
                depth: depths.get(name).copied().unwrap_or(0),
                networks: networks_of(&spec, container),
                secrets: self.secrets_of(container)?,
                login: self.login_of(container)?,
            });
            let hash = self.hash_of(container, &shape.networks);
            instances.extend((0..autoscale::replicas(scales, name, container)).map(|replica| {
                Instance {
                    id: InstanceId {
                        deployment: deployment.clone(),
                        container: name.clone(),
                        replica,
                        hash: hash.clone(),
                    },
                    shape: shape.clone(),
                }
            }));
        }
        Ok(instances)
    }

    /// Where a container names a sibling to share a namespace with or to restart with, puts that one's
    /// [`InstanceId`] in place of the name. So it is made anew whenever the sibling is.
    fn link(&self, spec: &mut Spec) {
        let is_linked =
            |one: &Container| one.owners().count() > 0 || one.advanced.has("restart_with");
        let Some(depths) = spec.depths().filter(|_| spec.containers.values().any(is_linked)) else {
            return;
        };
        let in_line = (0..depths.len() as u32)
            .flat_map(|depth| depths.iter().filter(move |(_, own)| **own == depth));
        for name in Vec::from_iter(in_line.map(|(name, _)| (*name).clone())) {
            let one = &spec.containers[&name];
            let id = format!("{name}.0.{}", self.hash_of(one, &networks_of(spec, one)));
            for (key, value) in spec.containers.values_mut().flat_map(|other| &mut other.advanced.0)
            {
                match value {
                    Value::Array(names) if key == "restart_with" => names
                        .iter_mut()
                        .filter(|other| *other == name.as_str())
                        .for_each(|other| *other = id.as_str().into()),
                    _ if SHAREABLE.contains(&key.as_str())
                        && *value == format!("{SIBLING}{name}") =>
                    {
                        *value = format!("{SIBLING}{id}").into()
                    }
                    _ => {}
                }
            }
        }
    }

    /// Empty if it has no `[host]`.
    pub(crate) fn host_digest(&self) -> String {
        let filled = self
            .spec
            .host
            .as_ref()
            .and_then(|_| self.spec.fill(|name| self.values.get(name).cloned()).ok());
        let key = |name: &SecretName| Some(self.secrets.get(name)?.key.clone());
        filled.map(|spec| spec.host_digest(&key)).unwrap_or_default()
    }

    /// Its images, each with what it is pulled with.
    pub(crate) fn logins(&self) -> impl Iterator<Item = (ImageRef, Option<Login>)> {
        let containers = self.spec.containers.values();
        let platform = own_platform();
        containers.filter_map(move |one| {
            Some((one.image.on_device(&platform).ok()?, self.login_of(one).ok().flatten()))
        })
    }

    fn secret(&self, name: &SecretName) -> Result<&Blob, String> {
        self.secrets
            .get(name)
            .map(|held| &held.value)
            .ok_or_else(|| format!("the secret {name} is missing"))
    }

    fn secrets_of(&self, container: &Container) -> Result<BTreeMap<String, Blob>, String> {
        let secrets = container.secrets.iter().map(|(target, name)| {
            let value = self.secret(name)?;
            match target.starts_with('/') || str::from_utf8(&value.0).is_ok_and(|text| !text.contains('\0')) {
                true => Ok((target.clone(), value.clone())),
                false => Err(format!("the secret {name} is not text, so it can be a file but not the variable {target}")),
            }
        });
        secrets.collect::<Result<Vec<_>, _>>().map(|all| all.into_iter().gather())
    }

    fn login_of(&self, container: &Container) -> Result<Option<Login>, String> {
        let Some(name) = container.pull_secret() else { return Ok(None) };
        let login = Login::parse(&self.secret(name)?.0, &container.image.place());
        login.map(Some).map_err(|cause| format!("the secret {name} {cause}"))
    }

    /// Covers only what podman is told, and nothing at its default. Any change to this restarts
    /// containers on every device that upgrades.
    fn hash_of(&self, container: &Container, networks: &BTreeMap<NetworkName, Network>) -> String {
        let health = container.health.clone().map(|Health { port, tcp, exec, timeout, .. }| {
            let timeout = timeout.filter(|_| !exec.is_empty());
            Health { port: port.or(tcp), exec, timeout, ..Health::default() }
        });
        let shaping = Container {
            image: container.image.exact(),
            registry_secret: None,
            restart: Restart::default(),
            replicas: None,
            autoscale: None,
            schedule: None,
            update_lock: container.update_lock.as_ref().map(|_| Default::default()),
            depends_on: BTreeMap::new(),
            health,
            ..container.clone()
        };
        let secrets =
            container.secrets.values().filter_map(|name| Some(&self.secrets.get(name)?.key));
        let all = serde_json::to_vec(&(shaping, secrets.collect::<Vec<_>>(), networks));
        digest_of(all.unwrap_or_default(), self.restarted, 10)
    }
}

fn networks_of(spec: &Spec, container: &Container) -> BTreeMap<NetworkName, Network> {
    let names = container.attachments().into_keys();
    names.map(|name| (name.clone(), spec.networks.get(&name).cloned().unwrap_or_default())).gather()
}

/// `text` without any line of these releases' secrets.
pub(super) fn redact(releases: &[Arc<Release>], text: String) -> String {
    let held = releases.iter().flat_map(|release| release.secrets.values());
    let values: Vec<_> = held.map(|held| String::from_utf8_lossy(&held.value.0)).collect();
    let mut lines: Vec<&str> =
        values.iter().flat_map(|value| value.lines()).map(str::trim).collect();
    // One secret can be part of another, or of its own next version.
    lines.sort_unstable_by_key(|line| std::cmp::Reverse(line.len()));
    let telling = lines.into_iter().filter(|line| line.len() >= SHORTEST_SECRET);
    telling.fold(text, |text, line| text.replace(line, HIDDEN))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(crate) fn release(spec: Value) -> Release {
        let hash = SpecHash::of(spec.to_string().as_bytes());
        let secret =
            HeldSecret { key: "secret.fleet.db.1".into(), value: Blob(b"hunter2\n".into()) };
        let values = [("var.mode".into(), "fast".into())].into();
        Release::new(
            hash,
            serde_json::from_value(spec).unwrap(),
            values,
            [("db".parse().unwrap(), secret)].into(),
            0,
        )
    }

    fn hash(changes: Value) -> String {
        let mut web = json!({
            "image": format!("a.io/web:1@sha256:{}", "0".repeat(64)),
            "env": { "MODE": "${var.mode}" },
            "secrets": { "PASSWORD": "db" },
            "ports": ["80"],
            "health": { "http": "/", "port": 80 },
        });
        web.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let instances =
            release(json!({ "containers": { "web": web } })).instances(&"d".parse().unwrap());
        instances.unwrap()[0].id.hash.clone()
    }

    #[test]
    fn the_hash_of_a_container_never_changes_between_versions_of_the_agent() {
        assert_eq!(hash(json!({})), "0f890fd0ba");
    }

    #[test]
    fn only_what_shapes_a_container_changes_its_hash() {
        for same in [
            json!({ "replicas": 3, "restart": "never", "read_only": false }),
            json!({ "autoscale": { "min": 1, "max": 2, "cpu_percent": 50 } }),
            json!({ "image": format!("a.io/web:2@sha256:{}", "0".repeat(64)) }),
            json!({ "health": { "http": "/up", "port": 80, "interval": "1s" } }),
            json!({ "env": { "MODE": "fast" } }),
        ] {
            assert_eq!(hash(same.clone()), hash(json!({})), "{same}");
        }
        for other in
            [json!({ "image": "a.io/web:1" }), json!({ "env": {} }), json!({ "memory": "9m" })]
        {
            assert_ne!(hash(other.clone()), hash(json!({})), "{other}");
        }
    }

    #[test]
    fn a_secret_that_extends_its_old_value_is_hidden_whole() {
        let (old, mut new) = (release(json!({})), release(json!({})));
        new.secrets.values_mut().for_each(|held| held.value = Blob(b"hunter2-more".into()));
        assert_eq!(redact(&[old.into(), new.into()], "a hunter2-more b".into()), "a <hidden> b");
    }
}
