//! `fleetctl observe`: what each `get` lists, as one JSON object.

use crate::cli::ui::output;
use crate::cli::ui::tables::{self, DeviceJson};
use crate::cli::workload::deployments;
use crate::cli::workload::resources::{self, Kind};
use crate::control::ops;
use crate::control::ops::query::Overview;
use crate::control::state::events::DatedEvent;
use crate::control::state::health;
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::store::target::Target;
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

impl Args {
    pub async fn overview(&self, target: &Target) -> Result<Overview> {
        Ok(ops::query::overview(target, self.events).await?)
    }

    pub fn snapshot(&self, overview: &Overview) -> Value {
        let fleet @ FleetSnapshot { view, now, .. } = overview.fleet.snapshot();
        let nodes = fleet.members().map(|member| {
            let mut node = json!(DeviceJson::new(&member, &health::of_device(fleet, &member)));
            node["name"] = json!(member.id());
            node
        });
        let pods = view.devices().flat_map(|device| tables::pods_of(device, device.liveness(now)));
        let objects = |kind| resources::list(kind, &overview.containers).0;
        json!({
            "nodes": Value::from_iter(nodes),
            "pods": Value::from_iter(pods.map(|pod| pod.json())),
            "deployments": Value::from_iter(overview.deployments.iter().map(deployments::as_json)),
            "services": objects(Kind::Services),
            "configmaps": objects(Kind::Configs),
            "hpas": objects(Kind::Autoscalers),
            "events": Value::from_iter(overview.events.iter().map(DatedEvent::json)),
            "objective": self.objective,
        })
    }
}

pub(crate) async fn run(target: &Target, args: Args) -> Result<()> {
    output::json_line(&args.snapshot(&args.overview(target).await?))
}
