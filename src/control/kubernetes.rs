//! Kubernetes objects that run the agent in a Pod, under the `restricted` Pod Security level.

use crate::config::Config;
use crate::config::tunnel::Tunnel;
use crate::net::nats::{Credentials, Endpoint, SecretSource};
use crate::protocol::names::DeviceId;
use crate::protocol::stored::Blob;
use crate::sys::secret::Secrets;
use crate::sys::{digest, text};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

const CONFIG_FOLDER: &str = "/etc/fleet-agent";
const SECRET_FOLDER: &str = "/run/secrets/fleet-agent";
/// The key of the tunnel's PEM in its Secret, as cloud-connect's own Secrets have it.
pub const PEM_KEY: &str = "cloud-connect.pem";
const HEALTH_PORT: u16 = 7777;
const USER: u32 = 65532;
const MAX_NAME: usize = 63;

/// What both kinds of Pod take.
pub struct Placement {
    pub namespace: Option<String>,
    pub image: String,
    pub pull_policy: String,
    pub log_level: String,
    pub tolerations: Vec<Value>,
}

/// The files of a Secret.
#[derive(Default)]
struct Vault(BTreeMap<&'static str, Blob>);

impl Vault {
    /// Gives the path at which the Pod finds it.
    fn put(&mut self, key: &'static str, content: &str) -> PathBuf {
        self.0.insert(key, Blob(content.into()));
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

struct Objects<'a> {
    placement: &'a Placement,
    name: String,
    labels: Value,
    /// Each volume with its place in the container.
    volumes: Vec<(Value, &'static str)>,
    all: Vec<Value>,
}

impl<'a> Objects<'a> {
    fn new(placement: &'a Placement, app: &str, id: &DeviceId) -> Self {
        let labels = json!({ "app.kubernetes.io/name": app, "app.kubernetes.io/instance": id });
        Self { placement, name: object_name(app, id), labels, volumes: Vec::new(), all: Vec::new() }
    }

    fn add(&mut self, version: &str, kind: &str, (key, content): (&str, Value)) {
        let mut metadata = json!({ "name": self.name, "labels": self.labels });
        self.placement
            .namespace
            .iter()
            .for_each(|namespace| metadata["namespace"] = json!(namespace));
        self.all.push(
            json!({ "apiVersion": version, "kind": kind, "metadata": metadata, key: content }),
        );
    }

    /// Makes a Secret if there is anything to hold, and mounts that or the `existing` one.
    fn add_secret(&mut self, vault: Vault, existing: Option<&str>) {
        if !vault.0.is_empty() {
            self.add("v1", "Secret", ("data", json!(vault.0)));
        }
        if let Some(name) = existing.or((!vault.0.is_empty()).then_some(&self.name)) {
            // The agent is the container's only user, and `podman kube play` ignores `fsGroup`. Its
            // version 4.3 also crashes unless `optional` is spelt out.
            self.volumes.push((
                json!({ "name": "secret", "secret": { "secretName": name, "defaultMode": 0o444, "optional": false } }),
                SECRET_FOLDER,
            ));
        }
    }

    fn finish(mut self, args: Vec<String>, memory: &str) -> Vec<Value> {
        let Placement { image, pull_policy, log_level, tolerations, .. } = self.placement;
        let probe = |path: &str| json!({ "httpGet": { "path": path, "port": HEALTH_PORT }, "periodSeconds": 10, "timeoutSeconds": 5 });
        let health = ["--debug-addr".into(), format!(":{HEALTH_PORT}")];
        let mounts = self.volumes.iter().map(
            |(volume, path)| json!({ "name": volume["name"], "mountPath": path, "readOnly": true }),
        );
        let container = json!({
            "name": "fleet-agent",
            "image": image,
            "imagePullPolicy": pull_policy,
            "args": args.iter().chain(&health).map(|arg| literal(arg)).collect::<Value>(),
            "env": [{ "name": "RUST_LOG", "value": literal(log_level) }],
            "ports": [{ "name": "health", "containerPort": HEALTH_PORT }],
            "livenessProbe": probe("/healthz"),
            "readinessProbe": probe("/readyz"),
            "resources": { "requests": { "cpu": "5m", "memory": "16Mi" }, "limits": { "memory": memory } },
            "securityContext": { "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": { "drop": ["ALL"] } },
            "volumeMounts": mounts.collect::<Value>(),
        });
        let pod = json!({
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": USER,
                "runAsGroup": USER,
                "fsGroup": USER,
                "seccompProfile": { "type": "RuntimeDefault" },
            },
            "tolerations": tolerations,
            "containers": [container],
            "volumes": self.volumes.iter().map(|(volume, _)| volume.clone()).collect::<Value>(),
        });
        let annotations = json!({ "prometheus.io/scrape": "true", "prometheus.io/port": HEALTH_PORT.to_string() });
        let spec = json!({
            "replicas": 1,
            // A rolling update would run two Pods under one id.
            "strategy": { "type": "Recreate" },
            "selector": { "matchLabels": self.labels },
            "template": { "metadata": { "labels": self.labels, "annotations": annotations }, "spec": pod },
        });
        self.add("apps/v1", "Deployment", ("spec", spec));
        self.all
    }
}

/// An agent that only reports. What `config` holds in confidence goes into a Secret.
pub fn pod(mut config: Config, placement: &Placement) -> io::Result<Vec<Value>> {
    let (mut objects, mut vault) =
        (Objects::new(placement, "fleet-agent", &config.device_id), Vault::default());
    config.runtime_enabled = false;
    vault.take_from(&mut config.nats)?;
    objects.add_secret(vault, None);
    objects.add(
        "v1",
        "ConfigMap",
        ("data", json!({ "config.toml": config.render(Secrets::Hidden) })),
    );
    objects
        .volumes
        .push((json!({ "name": "config", "configMap": { "name": objects.name } }), CONFIG_FOLDER));
    Ok(objects.finish(vec!["--config".into(), format!("{CONFIG_FOLDER}/config.toml")], "64Mi"))
}

/// The tunnel alone. With `existing`, that Secret has the PEM, and no file is read.
pub fn tunnel(
    id: &DeviceId,
    tunnel: &Tunnel,
    existing: Option<&str>,
    placement: &Placement,
) -> io::Result<Vec<Value>> {
    let (mut objects, mut vault, access) =
        (Objects::new(placement, "fleet-tunnel", id), Vault::default(), &tunnel.access);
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
    // With room for all that readers who are behind may hold.
    Ok(objects.finish(args, "128Mi"))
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
