//! Kubernetes objects that run our programs in Pods, under the `restricted` Pod Security level.

pub(crate) mod controller;
pub(crate) mod hub;

use crate::config::Config;
use crate::config::tunnel::Tunnel;
use crate::net::nats::oidc::Grant;
use crate::net::nats::{Credentials, Endpoint, SecretSource};
use crate::protocol::names::DeviceId;
use crate::sys::secret::Secrets;
use crate::sys::{digest, text};
use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy};
use k8s_openapi::api::core::v1::{
    Capabilities, ConfigMap, ConfigMapVolumeSource, Container, ContainerPort, EnvVar,
    HTTPGetAction, PodSecurityContext, PodSpec, PodTemplateSpec, Probe, ResourceRequirements,
    SeccompProfile, Secret, SecretVolumeSource, SecurityContext, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use k8s_openapi::{ByteString, Metadata};
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

const CONFIG_FOLDER: &str = "/etc/fleet-agent";
const SECRET_FOLDER: &str = "/run/secrets/fleet-agent";
/// The key of the tunnel's PEM in its Secret, as cloud-connect's own Secrets have it.
pub const PEM_KEY: &str = "cloud-connect.pem";
const HEALTH_PORT: i32 = 7777;
const USER: i64 = 65532;
const MAX_NAME: usize = 63;
pub(crate) const APP_LABEL: &str = "app.kubernetes.io/name";
/// The values that we give that label.
pub(crate) const APPS: [&str; 4] = ["fleet-agent", "fleet-tunnel", controller::NAME, hub::NAME];

/// The settings that every kind of Pod has.
pub struct Placement {
    pub namespace: Option<String>,
    pub image: String,
    pub pull_policy: String,
    pub log_level: String,
    pub tolerations: Vec<Value>,
}

/// The files of a Secret.
#[derive(Default)]
struct Vault(BTreeMap<String, ByteString>);

impl Vault {
    /// Gives the path at which the Pod finds it.
    fn put(&mut self, key: &'static str, content: &str) -> PathBuf {
        self.0.insert(key.into(), ByteString(content.into()));
        Path::new(SECRET_FOLDER).join(key)
    }

    fn copy(&mut self, key: &'static str, path: &Path) -> io::Result<PathBuf> {
        let content = text::read(path)
            .map_err(|error| io::Error::other(format!("{}: {error}", path.display())))?;
        Ok(self.put(key, &content))
    }

    fn hold(&mut self, key: &'static str, source: &SecretSource) -> io::Result<SecretSource> {
        Ok(SecretSource::File(match source {
            SecretSource::Inline(secret) => self.put(key, secret.expose()),
            SecretSource::File(path) => self.copy(key, path)?,
        }))
    }

    /// Takes every login and file out of `nats`, and leaves paths in their place.
    fn take_from(&mut self, nats: &mut Endpoint) -> io::Result<()> {
        let in_url = nats.urls.iter().find_map(|url| url.login()).cloned();
        if nats.urls.iter().any(|url| url.login() != in_url.as_ref()) {
            return Err(io::Error::other("the URLs must all have the same login, or none"));
        }
        nats.urls.iter_mut().for_each(|url| url.forget_login());
        nats.credentials = match in_url.as_ref().unwrap_or(&nats.credentials) {
            Credentials::None => Credentials::None,
            Credentials::Password { user, password } => Credentials::Password {
                user: user.clone(),
                password: self.hold("password", password)?,
            },
            Credentials::Token(token) => Credentials::Token(self.hold("token", token)?),
            Credentials::Nkey(seed) => Credentials::Nkey(self.hold("nkey", seed)?),
            Credentials::Creds(path) => Credentials::Creds(self.copy("nats.creds", path)?),
            Credentials::Oidc(oidc) => {
                let mut oidc = oidc.clone();
                match &mut oidc.grant {
                    Grant::Zitadel { key, .. } => *key = self.copy("zitadel-key.json", key)?,
                    Grant::Client { secret, .. } => *secret = self.hold("client-secret", secret)?,
                }
                oidc.sentinel =
                    oidc.sentinel.map(|source| self.hold("sentinel", &source)).transpose()?;
                oidc.provider.ca =
                    oidc.provider.ca.map(|path| self.copy("oidc-ca.pem", &path)).transpose()?;
                Credentials::Oidc(oidc)
            }
        };
        for (key, path) in [
            ("ca.pem", &mut nats.tls.ca),
            ("cert.pem", &mut nats.tls.cert),
            ("key.pem", &mut nats.tls.key),
        ] {
            *path = path.as_deref().map(|path| self.copy(key, path)).transpose()?;
        }
        Ok(())
    }
}

/// Whether Kubernetes takes `name` for a namespace, and so for anything.
pub fn is_label(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= MAX_NAME
        && name.starts_with(plain)
        && name.ends_with(plain)
        && name.chars().all(|c| plain(c) || c == '-')
}

/// `PREFIX-ID`. Where the id has to be altered to fit, a hash keeps it apart from others.
fn object_name(prefix: &str, id: &DeviceId) -> String {
    let name = format!("{prefix}-{id}");
    if is_label(&name) {
        return name;
    }
    let mut start = name.to_ascii_lowercase().replace('_', "-");
    start.truncate(MAX_NAME - 9);
    format!("{start}-{}", digest::short(id.as_str().as_bytes(), 8))
}

/// Kubernetes would expand `$(NAME)` in arguments and variables.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

fn http_probe(path: &str) -> Probe {
    let http_get = HTTPGetAction {
        path: Some(path.into()),
        port: IntOrString::Int(HEALTH_PORT),
        ..Default::default()
    };
    Probe {
        http_get: Some(http_get),
        period_seconds: Some(10),
        timeout_seconds: Some(5),
        ..Default::default()
    }
}

fn quantities<const N: usize>(all: [(&str, &str); N]) -> Option<BTreeMap<String, Quantity>> {
    Some(all.map(|(name, amount)| (name.into(), Quantity(amount.into()))).into())
}

/// The objects of one Pod, which share a name.
struct Objects<'a> {
    placement: &'a Placement,
    name: String,
    program: &'static str,
    labels: BTreeMap<String, String>,
    volumes: Vec<Volume>,
    mounts: Vec<VolumeMount>,
    all: Vec<Value>,
}

impl<'a> Objects<'a> {
    fn new(placement: &'a Placement, app: &str, id: &DeviceId) -> Self {
        let mut objects = Self::of_fleetctl(placement, app);
        objects.labels.insert("app.kubernetes.io/instance".into(), id.to_string());
        Self { name: object_name(app, id), program: "fleet-agent", ..objects }
    }

    fn of_fleetctl(placement: &'a Placement, app: &str) -> Self {
        Self {
            placement,
            name: app.into(),
            program: "fleetctl",
            labels: [(APP_LABEL.into(), app.into())].into(),
            volumes: Vec::new(),
            mounts: Vec::new(),
            all: Vec::new(),
        }
    }

    fn add(&mut self, object: impl Metadata<Ty = ObjectMeta> + Serialize) {
        self.add_as("", object);
    }

    fn add_as(&mut self, suffix: &str, mut object: impl Metadata<Ty = ObjectMeta> + Serialize) {
        *object.metadata_mut() = ObjectMeta {
            name: Some(format!("{}{suffix}", self.name)),
            namespace: self.placement.namespace.clone(),
            labels: Some(self.labels.clone()),
            ..Default::default()
        };
        self.all.push(json!(object));
    }

    fn mount_writable(&mut self, name: &str, source: Value, path: &str) -> io::Result<()> {
        let name = String::from(name);
        self.volumes.push(Volume { name: name.clone(), ..serde_json::from_value(source)? });
        self.mounts.push(VolumeMount { name, mount_path: path.into(), ..Default::default() });
        Ok(())
    }

    fn mount(&mut self, volume: Volume, path: &str) {
        let name = volume.name.clone();
        self.mounts.push(VolumeMount {
            name,
            mount_path: path.into(),
            read_only: Some(true),
            ..Default::default()
        });
        self.volumes.push(volume);
    }

    /// Makes a Secret if there is anything to hold, and mounts that or the `existing` one.
    fn add_secret(&mut self, vault: Vault, existing: Option<&str>) {
        let own = (!vault.0.is_empty()).then(|| self.name.clone());
        if own.is_some() {
            self.add(Secret { data: Some(vault.0), ..Default::default() });
        }
        if let Some(name) = existing.map(String::from).or(own) {
            // The agent is the container's only user, and `podman kube play` ignores `fsGroup`. Its
            // version 4.3 also crashes unless `optional` is spelt out.
            let source = SecretVolumeSource {
                secret_name: Some(name),
                default_mode: Some(0o444),
                optional: Some(false),
                items: None,
            };
            self.mount(
                Volume { name: "secret".into(), secret: Some(source), ..Default::default() },
                SECRET_FOLDER,
            );
        }
    }

    fn container(&self, args: Vec<String>, memory: &str) -> Container {
        let Placement { image, pull_policy, log_level, .. } = self.placement;
        let health = ["--debug-addr".into(), format!(":{HEALTH_PORT}")];
        Container {
            name: self.program.into(),
            image: Some(image.clone()),
            image_pull_policy: Some(pull_policy.clone()),
            args: Some(args.iter().chain(&health).map(|arg| literal(arg)).collect()),
            env: Some(vec![EnvVar {
                name: "RUST_LOG".into(),
                value: Some(literal(log_level)),
                value_from: None,
            }]),
            ports: Some(vec![ContainerPort {
                name: Some("health".into()),
                container_port: HEALTH_PORT,
                ..Default::default()
            }]),
            liveness_probe: Some(http_probe("/healthz")),
            readiness_probe: Some(http_probe("/readyz")),
            resources: Some(ResourceRequirements {
                requests: quantities(match self.program {
                    "fleetctl" => [("cpu", "50m"), ("memory", "64Mi")],
                    _ => [("cpu", "5m"), ("memory", "16Mi")],
                }),
                limits: quantities([("memory", memory)]),
                claims: None,
            }),
            security_context: Some(SecurityContext {
                allow_privilege_escalation: Some(false),
                read_only_root_filesystem: Some(true),
                capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
                ..Default::default()
            }),
            volume_mounts: Some(self.mounts.clone()),
            ..Default::default()
        }
    }

    fn finish(self, args: Vec<String>, memory: &str) -> io::Result<Vec<Value>> {
        let spec = self.deployment(args, memory)?;
        Ok(self.finish_with(spec))
    }

    fn finish_with(mut self, spec: DeploymentSpec) -> Vec<Value> {
        self.add(Deployment { spec: Some(spec), ..Default::default() });
        self.all
    }

    fn deployment(&self, args: Vec<String>, memory: &str) -> io::Result<DeploymentSpec> {
        let pod = PodSpec {
            automount_service_account_token: Some(false),
            enable_service_links: Some(false),
            security_context: Some(PodSecurityContext {
                run_as_non_root: Some(true),
                run_as_user: Some(USER),
                run_as_group: Some(USER),
                fs_group: Some(USER),
                seccomp_profile: Some(SeccompProfile {
                    type_: "RuntimeDefault".into(),
                    localhost_profile: None,
                }),
                ..Default::default()
            }),
            tolerations: Some(serde_json::from_value(json!(self.placement.tolerations))?),
            containers: vec![self.container(args, memory)],
            volumes: Some(self.volumes.clone()),
            ..Default::default()
        };
        let annotations = [
            ("prometheus.io/scrape".into(), "true".into()),
            ("prometheus.io/port".into(), HEALTH_PORT.to_string()),
        ];
        let metadata = ObjectMeta {
            labels: Some(self.labels.clone()),
            annotations: Some(annotations.into()),
            ..Default::default()
        };
        Ok(DeploymentSpec {
            replicas: Some(1),
            // A rolling update would run two Pods under one id.
            strategy: Some(DeploymentStrategy {
                type_: Some("Recreate".into()),
                rolling_update: None,
            }),
            selector: LabelSelector {
                match_labels: Some(self.labels.clone()),
                match_expressions: None,
            },
            template: PodTemplateSpec { metadata: Some(metadata), spec: Some(pod) },
            ..Default::default()
        })
    }
}

/// An agent that only reports. What `config` holds in confidence goes into a Secret.
pub fn pod(mut config: Config, placement: &Placement) -> io::Result<Vec<Value>> {
    let mut objects = Objects::new(placement, "fleet-agent", &config.device_id);
    let mut vault = Vault::default();
    config.runtime_enabled = false;
    vault.take_from(&mut config.nats)?;
    objects.add_secret(vault, None);
    let data = [("config.toml".into(), config.render(Secrets::Hidden))];
    objects.add(ConfigMap { data: Some(data.into()), ..Default::default() });
    let source = ConfigMapVolumeSource { name: objects.name.clone(), ..Default::default() };
    objects.mount(
        Volume { name: "config".into(), config_map: Some(source), ..Default::default() },
        CONFIG_FOLDER,
    );
    objects.finish(vec!["--config".into(), format!("{CONFIG_FOLDER}/config.toml")], "64Mi")
}

/// The tunnel alone. With `existing`, that Secret has the PEM, and no file is read.
pub fn tunnel(
    id: &DeviceId,
    tunnel: &Tunnel,
    existing: Option<&str>,
    placement: &Placement,
) -> io::Result<Vec<Value>> {
    let mut objects = Objects::new(placement, "fleet-tunnel", id);
    let mut vault = Vault::default();
    let access = &tunnel.access;
    let mut args = vec![
        "-u".into(),
        access.url.to_string(),
        "-i".into(),
        format!("{SECRET_FOLDER}/{PEM_KEY}"),
    ];
    if existing.is_none() {
        vault.copy(PEM_KEY, &access.identity)?;
        if let Some(ca) = &access.ca {
            args.extend(["--ca-crt".into(), vault.copy("ca.pem", ca)?.display().to_string()]);
        }
    }
    args.extend(
        tunnel
            .targets
            .iter()
            .flat_map(|(name, place)| ["--target".into(), format!("{name}={place}")]),
    );
    objects.add_secret(vault, existing);
    // It has room for the data that the tunnel holds for slow readers.
    objects.finish(args, "128Mi")
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn any_device_id_gives_a_valid_name_of_its_own(id in "[aA1]([aA_-]{0,61}[aA1])?") {
            let [name, twin] = [id.clone(), id.to_lowercase().replace('_', "-")].map(|id| object_name("fleet-tunnel", &id.parse().unwrap()));
            prop_assert!(is_label(&name), "{}", name);
            prop_assert_eq!(name == twin, !id.contains(['A', '_']));
        }
    }
}
