//! `fleetctl get services`, `configs` and `autoscalers`: three views of the deployments' specs.

use super::deployments;
use super::output::{self, Format, Table};
use crate::control::Target;
use crate::control::bucket::for_each;
use crate::control::census::Census;
use crate::control::deploy::{self, Deployment};
use crate::control::view::Liveness;
use crate::protocol::names::{ContainerName, DeploymentName, PortName};
use crate::protocol::spec::{Container, NetworkMode, Service};
use crate::protocol::workload::{Pod, PodState};
use anyhow::Result;
use serde_json::{Value, json};
use std::collections::BTreeMap;

#[derive(Debug, clap::Args)]
pub struct GetArgs {
    /// Only this deployment's
    deployment: Option<DeploymentName>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Services,
    Configs,
    Autoscalers,
}

/// Every deployment whose spec is there, or one.
pub async fn load(census: &Census, only: Option<&DeploymentName>) -> Result<Vec<Deployment>> {
    let names = census
        .plan
        .entries()
        .map(|(name, _)| name)
        .filter(|name| only.is_none_or(|only| only == *name));
    Ok(for_each(names, |name| deploy::current(census, name)).await?.into_iter().flatten().collect())
}

/// One container of a deployment, and its copies on each online device that has the deployment.
struct Item<'a> {
    name: String,
    container: &'a Container,
    services: BTreeMap<&'a PortName, &'a Service>,
    copies: Vec<Vec<&'a Pod>>,
}

impl<'a> Item<'a> {
    fn new(
        census: &'a Census,
        Deployment { name: deployment, spec, .. }: &'a Deployment,
        name: &ContainerName,
        container: &'a Container,
    ) -> Self {
        let online = census.watch.view.devices().filter(|device| {
            device.liveness(census.watch.now()) == Liveness::Online
                && !device.info.has_lost_runtime()
        });
        let workloads =
            online.flat_map(|device| &device.info.workloads).filter(|one| one.name == *deployment);
        let copies = workloads
            .map(|one| one.pods.iter().filter(|pod| pod.name == *name).collect())
            .collect();
        let services =
            spec.services.iter().filter(|(_, one)| one.container.as_ref() == Some(name)).collect();
        Self { name: format!("{deployment}/{name}"), container, services, copies }
    }

    fn service(&self) -> Option<(Value, Vec<String>)> {
        let Container { ports, tunnel, network, .. } = self.container;
        let (ready, all) = (
            self.copies.iter().flatten().filter(|pod| pod.state == PodState::Running).count(),
            self.copies.iter().flatten().count(),
        );
        let on_host = *network == NetworkMode::Host;
        let row = vec![
            if on_host { "(the host's)".into() } else { output::join(ports) },
            output::join(tunnel.iter().map(|(name, port)| format!("{name}={port}"))),
            output::join(self.services.keys()),
            format!("{ready}/{all}"),
        ];
        let object = json!({ "ports": ports, "tunnel": tunnel, "host_network": on_host, "services": self.services, "ready": ready, "pods": all });
        (on_host || !ports.is_empty() || !tunnel.is_empty()).then_some((object, row))
    }

    /// Variables by name and files by path. A file that is not text has null.
    fn config(&self) -> Option<(Value, Vec<String>)> {
        let Container { env, files, secrets, .. } = self.container;
        let data: Value = env
            .iter()
            .map(|(name, value)| (name.as_str(), json!(value)))
            .chain(files.iter().map(|(path, file)| (path.as_str(), json!(file.text))))
            .collect();
        let row =
            vec![env.len().to_string(), output::join(secrets.values()), output::join(files.keys())];
        (env.len() + files.len() + secrets.len() > 0)
            .then_some((json!({ "data": data, "secrets": secrets }), row))
    }

    fn autoscaler(&self) -> Option<(Value, Vec<String>)> {
        let (autoscale, counts) =
            (self.container.autoscale.as_ref()?, self.copies.iter().map(Vec::len));
        let (fewest, most) = (counts.clone().min(), counts.clone().max());
        let replicas = fewest.zip(most).map(|(fewest, most)| {
            if fewest == most { most.to_string() } else { format!("{fewest}-{most}") }
        });
        let row = vec![
            format!("{}%", autoscale.cpu_percent),
            autoscale.min.to_string(),
            autoscale.max.to_string(),
            replicas.unwrap_or_default(),
            self.copies.len().to_string(),
        ];
        let object = json!({
            "min_replicas": autoscale.min, "max_replicas": autoscale.max, "cpu_target_percent": autoscale.cpu_percent,
            "fewest_replicas": fewest, "most_replicas": most, "devices": self.copies.len(),
        });
        Some((object, row))
    }
}

/// Each as JSON, and as a row.
pub fn list(kind: Kind, census: &Census, deployments: &[Deployment]) -> Vec<(Value, Vec<String>)> {
    let containers = deployments
        .iter()
        .flat_map(|one| one.spec.containers.iter().map(move |container| (one, container)));
    let listed = containers.filter_map(|(deployment, (name, container))| {
        let item = Item::new(census, deployment, name, container);
        let (mut object, row) = match kind {
            Kind::Services => item.service(),
            Kind::Configs => item.config(),
            Kind::Autoscalers => item.autoscaler(),
        }?;
        (object["name"], object["deployment"], object["container"]) =
            (json!(item.name), json!(deployment.name), json!(name));
        Some((object, [vec![item.name], row].concat()))
    });
    listed.collect()
}

pub async fn get(target: &Target, kind: Kind, args: GetArgs) -> Result<()> {
    let census = Census::take(target).await?;
    deployments::warn_of_damage(&census);
    args.deployment.iter().try_for_each(|name| deployments::require(&census, name))?;
    let (objects, rows): (Vec<_>, Vec<_>) =
        list(kind, &census, &load(&census, args.deployment.as_ref()).await?).into_iter().unzip();
    if args.output == Format::Json {
        return output::json(&objects);
    }
    let (header, none): (&[_], _) = match kind {
        Kind::Services => {
            (&["NAME", "PORTS", "TUNNEL", "SERVICES", "READY"], "No container has ports.")
        }
        Kind::Configs => (
            &["NAME", "VARIABLES", "SECRETS", "FILES"],
            "No container has variables, secrets or files.",
        ),
        Kind::Autoscalers => (
            &["NAME", "CPU", "MIN", "MAX", "REPLICAS", "DEVICES"],
            "No autoscalers. `fleetctl autoscale` makes one.",
        ),
    };
    let mut table = Table::new(header);
    rows.into_iter().for_each(|row| table.row(row));
    table.print_or(none)
}
