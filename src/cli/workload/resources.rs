//! `fleetctl get services`, `configs` and `autoscalers`: three views of the deployments' specs.

use crate::cli::ui::output::{self, Format, Table};
use crate::cli::ui::terminal::Terminal;
use crate::control::ops;
use crate::control::ops::query::ContainerSummary;
use crate::control::store::target::Target;
use crate::protocol::names::DeploymentName;
use crate::protocol::spec::{Container, NetworkMode};
use anyhow::Result;
use serde_json::{Value, json};

#[derive(Debug, clap::Args)]
pub struct GetArgs {
    /// Only this deployment's
    deployment: Option<DeploymentName>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Kind {
    Services,
    Configs,
    Autoscalers,
}

fn service(one: &ContainerSummary) -> Option<(Value, Vec<String>)> {
    let Container { ports, tunnel, network, .. } = &one.container;
    let pods: usize = one.copies.iter().sum();
    let on_host = *network == NetworkMode::Host;
    let row = vec![
        if on_host { "(the host's)".into() } else { output::join(ports) },
        output::join(tunnel.iter().map(|(name, port)| format!("{name}={port}"))),
        output::join(one.services.keys()),
        format!("{}/{pods}", one.ready),
    ];
    let object = json!({
        "ports": ports,
        "tunnel": tunnel,
        "host_network": on_host,
        "services": one.services,
        "ready": one.ready,
        "pods": pods,
    });
    (on_host || !ports.is_empty() || !tunnel.is_empty()).then_some((object, row))
}

/// Variables by name and files by path. A file that is not text has null.
fn config(one: &ContainerSummary) -> Option<(Value, Vec<String>)> {
    let Container { env, files, secrets, .. } = &one.container;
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

fn autoscaler(one: &ContainerSummary) -> Option<(Value, Vec<String>)> {
    let autoscale = one.container.autoscale.as_ref()?;
    let fewest = one.copies.iter().min();
    let most = one.copies.iter().max();
    let replicas = fewest.zip(most).map(|(fewest, most)| {
        if fewest == most { most.to_string() } else { format!("{fewest}-{most}") }
    });
    let row = vec![
        format!("{}%", autoscale.cpu_percent),
        autoscale.min.to_string(),
        autoscale.max.to_string(),
        replicas.unwrap_or_default(),
        one.copies.len().to_string(),
    ];
    let object = json!({
        "min_replicas": autoscale.min,
        "max_replicas": autoscale.max,
        "cpu_target_percent": autoscale.cpu_percent,
        "fewest_replicas": fewest,
        "most_replicas": most,
        "devices": one.copies.len(),
    });
    Some((object, row))
}

/// The containers that have something of this kind, as JSON and as rows.
pub(crate) fn list(kind: Kind, containers: &[ContainerSummary]) -> (Vec<Value>, Vec<Vec<String>>) {
    let listed = containers.iter().filter_map(|one| {
        let (mut object, row) = match kind {
            Kind::Services => service(one),
            Kind::Configs => config(one),
            Kind::Autoscalers => autoscaler(one),
        }?;
        let name = format!("{}/{}", one.deployment, one.name);
        object["name"] = json!(name);
        object["deployment"] = json!(one.deployment);
        object["container"] = json!(one.name);
        Some((object, [vec![name], row].concat()))
    });
    listed.unzip()
}

pub(crate) async fn get(target: &Target, kind: Kind, args: GetArgs) -> Result<()> {
    let containers =
        ops::query::containers(target, args.deployment.as_ref(), &mut Terminal::default()).await?;
    let (objects, rows) = list(kind, &containers);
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
    let mut table = Table::listing(args.output, header);
    rows.into_iter().for_each(|row| table.row(row));
    table.print_or(none)
}
