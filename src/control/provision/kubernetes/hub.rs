//! The objects that install the hub. Its Secret has the hub's own files, and no other key of the fleet.

use super::{Objects, Placement, SECRET_FOLDER, Vault};
use crate::control::context::{self, Context};
use crate::control::identity::callout;
use crate::control::identity::init::hub_target;
use crate::sys::secret::Secrets;
use anyhow::Result;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Service};
use serde_json::{Value, json};
use std::path::Path;

pub(super) const NAME: &str = "fleet-hub";
const GATEWAY_PORT: u16 = 8443;
const HTTP_PORT: u16 = 4646;
const STATE_FOLDER: &str = "/var/lib/fleet-hub";
/// With only these it is just the tunnel's gateway.
const NEEDED: [&str; 2] = ["gateway.pem", "ca.pem"];
const OPTIONAL: [&str; 7] = [
    "ca.key",
    "nats-accounts.json",
    "nats-devices.nk",
    callout::SETTINGS,
    callout::KEY,
    callout::CREDS,
    callout::CA,
];

pub(crate) struct Installation<'a> {
    /// The folder that `fleetctl init` made.
    pub folder: &'a Path,
    /// The one that devices dial.
    pub port: u16,
    pub service_type: &'a str,
    /// Without one, the web page stays on the Pod's loopback.
    pub http_token: Option<&'a Path>,
}

fn vault(folder: &Path) -> Result<Vault> {
    let mut vault = Vault::default();
    for name in
        NEEDED.into_iter().chain(OPTIONAL.into_iter().filter(|name| folder.join(name).exists()))
    {
        vault.copy(name, &folder.join(name))?;
    }
    if let Some(mut target) = hub_target(folder)? {
        // It may trust another authority for NATS than the fleet's own.
        let ca =
            target.nats.tls.ca.take().map(|path| vault.copy("nats-ca.pem", &path)).transpose()?;
        vault.take_from(&mut target.nats)?;
        target.nats.tls.ca = ca;
        target.signing_key = None;
        let context = Context { target, gateway: None, authority: None };
        vault.put("hub.toml", &context::render(&context, Secrets::Hidden));
    }
    Ok(vault)
}

fn add_service(
    objects: &mut Objects<'_>,
    suffix: &str,
    kind: &str,
    port: u16,
    to: u16,
) -> Result<()> {
    let ports = json!([{ "port": port, "targetPort": to }]);
    let spec = json!({ "type": kind, "selector": objects.labels, "ports": ports });
    objects.add_as(suffix, Service { spec: serde_json::from_value(spec)?, ..Default::default() });
    Ok(())
}

pub(crate) fn objects(
    installation: &Installation<'_>,
    placement: &Placement,
) -> Result<Vec<Value>> {
    let mut objects = Objects::of_fleetctl(placement, NAME);
    let mut vault = vault(installation.folder)?;
    let gateway = format!(":{GATEWAY_PORT}");
    let args =
        ["serve", "--dir", SECRET_FOLDER, "--state-dir", STATE_FOLDER, "--gateway", &gateway];
    let mut args = args.map(String::from).to_vec();
    add_service(&mut objects, "", installation.service_type, installation.port, GATEWAY_PORT)?;
    if let Some(path) = installation.http_token {
        let token = vault.copy("http-token", path)?.display().to_string();
        args.extend(["--http".into(), format!(":{HTTP_PORT}"), "--http-token-file".into(), token]);
        add_service(&mut objects, "-http", "ClusterIP", HTTP_PORT, HTTP_PORT)?;
    } else if vault.0.contains_key("hub.toml") {
        args.extend(["--http".into(), format!("127.0.0.1:{HTTP_PORT}")]);
    }
    objects.add_secret(vault, None);
    // Without its saved revocations, a hub that starts while NATS is down would let revoked devices in.
    let claim = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Gi" } } });
    objects
        .add(PersistentVolumeClaim { spec: serde_json::from_value(claim)?, ..Default::default() });
    objects.mount_writable(
        "state",
        json!({ "persistentVolumeClaim": { "claimName": NAME } }),
        STATE_FOLDER,
    )?;
    let mut deployment = objects.deployment(args, "2Gi")?;
    // Devices may reach NATS through the gateway, so it takes traffic while the hub has lost NATS.
    for container in deployment.template.spec.iter_mut().flat_map(|pod| &mut pod.containers) {
        container.readiness_probe = container.liveness_probe.clone();
    }
    Ok(objects.finish_with(deployment))
}
