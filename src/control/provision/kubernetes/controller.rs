//! The objects that install the controller, with no right that it doesn't use.

use super::{Objects, Placement, SECRET_FOLDER, Vault};
use crate::control::context::{self, Context};
use crate::control::identity::signer::SIGNING_KEY;
use crate::control::provision::bundle::CONTEXT;
use crate::control::store::target::Target;
use crate::sys::secret::Secrets;
use serde_json::{Value, json};
use std::io;

pub(crate) const GROUP: &str = "fleet-agent.internal";
pub(crate) const VERSION: &str = "v1alpha1";
/// Of the `FleetDeployment`.
pub(crate) const DEFINITION: &str = "fleetdeployments.fleet-agent.internal";
/// Of its Deployment, its Secret and its Lease.
pub(crate) const NAME: &str = "fleet-controller";
pub(crate) const CRDS: &str = include_str!("crds.yaml");

const RBAC: &str = "rbac.authorization.k8s.io";

pub(crate) struct Installation {
    /// Without one, the user makes the Secret.
    pub login: Option<Target>,
    /// Where it runs.
    pub home: String,
    /// Where its resources are. None is everywhere.
    pub served: Option<String>,
    /// Further flags of `fleetctl controller`.
    pub flags: Vec<String>,
}

fn rule(group: &str, resource: &str, name: Option<&str>, verbs: &[&str]) -> Value {
    let mut rule = json!({ "apiGroups": [group], "resources": [resource], "verbs": verbs });
    name.into_iter().for_each(|name| rule["resourceNames"] = json!([name]));
    rule
}

/// A role in `namespace`, or else in the cluster, and its binding to the controller.
fn grant(objects: &mut Objects<'_>, home: &str, namespace: Option<&str>, rules: Vec<Value>) {
    let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
    // Two controllers must not share one.
    let name = if namespace == Some(home) { NAME.into() } else { format!("{NAME}-{home}") };
    let mut metadata = json!({ "name": name, "labels": objects.labels });
    namespace.into_iter().for_each(|namespace| metadata["namespace"] = namespace.into());
    let version = format!("{RBAC}/v1");
    objects
        .all
        .push(json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules }));
    objects.all.push(json!({
        "apiVersion": version,
        "kind": format!("{kind}Binding"),
        "metadata": metadata,
        "roleRef": { "apiGroup": RBAC, "kind": kind, "name": name },
        "subjects": [{ "kind": "ServiceAccount", "name": NAME, "namespace": home }],
    }));
}

fn grant_all(objects: &mut Objects<'_>, home: &str, served: Option<&str>) {
    let mut own = vec![
        rule("coordination.k8s.io", "leases", None, &["create"]),
        rule("coordination.k8s.io", "leases", Some(NAME), &["get", "update"]),
    ];
    let mut everywhere = vec![
        rule(GROUP, "devices", None, &["list", "watch", "create", "patch", "delete"]),
        // A Role goes with its namespace, before the finalizers there have been released.
        rule(GROUP, "fleetdeployments", None, &["list", "watch", "patch"]),
        rule("", "namespaces", served, &["get"]),
        rule("apiextensions.k8s.io", "customresourcedefinitions", Some(DEFINITION), &["get"]),
    ];
    let serving = vec![
        rule(GROUP, "fleetdeployments", None, &["get"]),
        rule(GROUP, "fleetdeployments/status", None, &["patch"]),
        rule("", "secrets", None, &["get"]),
        rule("", "events", None, &["create"]),
    ];
    match served {
        None => everywhere.extend(serving),
        Some(same) if same == home => own.extend(serving),
        Some(_) => grant(objects, home, served, serving),
    }
    grant(objects, home, Some(home), own);
    grant(objects, home, None, everywhere);
}

/// The files of the login, with a context that names them.
fn vault(mut target: Target) -> io::Result<Vault> {
    let mut vault = Vault::default();
    vault.take_from(&mut target.nats)?;
    target.signing_key =
        target.signing_key.map(|path| vault.copy(SIGNING_KEY, &path)).transpose()?;
    let context = Context { target, gateway: None, authority: None };
    vault.put(CONTEXT, &context::render(&context, Secrets::Hidden));
    Ok(vault)
}

pub(crate) fn objects(installation: Installation, placement: &Placement) -> io::Result<Vec<Value>> {
    let Installation { login, home, served, flags } = installation;
    let mut objects = Objects::of_fleetctl(placement, NAME);
    objects.add(k8s_openapi::api::core::v1::ServiceAccount::default());
    grant_all(&mut objects, &home, served.as_deref());
    objects.add_secret(login.map(vault).transpose()?.unwrap_or_default(), Some(NAME));
    // For the layers of images that the fleet delivers.
    objects.mount_writable("tmp", json!({ "emptyDir": {} }), "/tmp")?;
    let mut args = ["controller", "--dir", SECRET_FOLDER, "--lease-namespace", &home]
        .map(String::from)
        .to_vec();
    args.extend(served.into_iter().flat_map(|name| ["--namespace".into(), name]));
    args.extend(flags);
    let mut deployment = objects.deployment(args, "2Gi")?;
    // The Lease keeps two copies apart.
    deployment.strategy = None;
    if let Some(pod) = &mut deployment.template.spec {
        pod.service_account_name = Some(NAME.into());
        pod.automount_service_account_token = Some(true);
    }
    Ok(objects.finish_with(deployment))
}
