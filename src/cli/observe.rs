//! `fleetctl observe`: what each `get` lists, as one JSON object.

use super::resources::{self, Kind};
use super::{deployments, devices, output, pods};
use crate::control::Target;
use crate::control::census::Census;
use crate::control::events::{DatedEvent, EventLog};
use anyhow::Result;
use serde_json::{Value, json};

#[derive(Debug, Clone, clap::Args)]
#[group(id = "observing")]
pub struct Args {
    /// Free text that each snapshot repeats
    #[arg(long, value_name = "TEXT", default_value = "")]
    objective: String,
    /// How many of the latest events it has
    #[arg(long, value_name = "N", default_value_t = 50)]
    events: usize,
}

pub async fn snapshot(target: &Target, args: &Args) -> Result<Value> {
    let census = Census::take(target).await?;
    let (now, specs) = (census.watch.now(), resources::load(&census, None).await?);
    let all = || census.watch.view.devices();
    let nodes = all().map(|device| {
        let mut node = devices::as_json(device, now);
        node["name"] = json!(device.info.device_id);
        node
    });
    let listed = |kind| {
        Value::from_iter(
            resources::list(kind, &census, &specs).into_iter().map(|(object, _)| object),
        )
    };
    let (_, latest) = EventLog::load(target, None, args.events, |_| true).await?;
    Ok(json!({
        "nodes": Value::from_iter(nodes),
        "pods": Value::from_iter(all().flat_map(|device| pods::of(device, device.liveness(now))).map(|pod| pod.json())),
        "deployments": deployments::all_as_json(&census, &specs).await?,
        "services": listed(Kind::Services),
        "configmaps": listed(Kind::Configs),
        "hpas": listed(Kind::Autoscalers),
        "events": Value::from_iter(latest.iter().map(DatedEvent::json)),
        "objective": args.objective,
    }))
}

pub async fn run(target: &Target, args: Args) -> Result<()> {
    output::json_line(&snapshot(target, &args).await?)
}
