//! One action, done by the same calls as the verb that it stands for.

use super::Args;
use crate::cli::flags::words;
use crate::cli::ui::changes;
use crate::cli::ui::outcome;
use crate::cli::ui::terminal::{self, Terminal};
use crate::cli::workload::edit::given_keys;
use crate::cli::workload::pods;
use crate::control::deployment::edit::Edit;
use crate::control::ops::device::{CordonAction, Devices};
use crate::control::ops::{self, Event, Observer, Risk};
use crate::control::state::explain::explain;
use crate::control::state::wait::{Condition, DeviceCondition};
use crate::control::store::target::{Rights, Target};
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::sys::text;
use anyhow::{Context, Error, Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Type {
    Scale,
    DeletePod,
    Patch,
    RolloutRestart,
    SetHpa,
    DrainNode,
    Describe,
    Wait,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Action {
    action_type: Type,
    deployment: Option<String>,
    replicas: Option<u32>,
    pod_name: Option<String>,
    resource_type: Option<String>,
    name: Option<String>,
    patch: Option<Value>,
    min_replicas: Option<u32>,
    max_replicas: Option<u32>,
    cpu_target_percent: Option<u32>,
    node_name: Option<String>,
}

/// Each list of a snapshot, and the words for one of its items.
const LISTS: [(&str, &[&str]); 6] = [
    ("nodes", &["node", "device"]),
    ("pods", &["pod"]),
    ("deployments", &["deployment", "deploy"]),
    ("services", &["service", "svc"]),
    ("configmaps", &["configmap", "config", "cm"]),
    ("hpas", &["hpa", "autoscaler"]),
];

fn need<'a, T>(field: &'a Option<T>, name: &str) -> Result<&'a T> {
    field.as_ref().with_context(|| format!("this action needs {name}"))
}

/// Prints nothing but warnings about what is stored, and takes a risk only with `--yes`.
struct Unattended {
    yes: bool,
}

impl Observer for Unattended {
    fn notify(&mut self, event: Event<'_>) -> Result<()> {
        match event {
            Event::PlanDamaged(_)
            | Event::NearlyFull(_)
            | Event::UnsafeServer(_)
            | Event::GcFailed(_) => Terminal::default().notify(event),
            _ => Ok(()),
        }
    }

    fn approve(&mut self, risks: &[Risk]) -> Result<()> {
        match risks.first().filter(|_| !self.yes) {
            None => Ok(()),
            Some(Risk::Deselects(name, ids)) => bail!(
                "that would remove {name} from {} devices, which needs `act --yes`",
                ids.len()
            ),
            Some(risk) => bail!("{} It needs `act --yes`", terminal::describe(risk)),
        }
    }
}

impl Action {
    pub(super) async fn perform(&self, target: &Target, args: &Args) -> Result<Value> {
        let deployment = || need(&self.deployment, "deployment");
        let observer = &mut Unattended { yes: args.yes };
        let (name, edit) = match self.action_type {
            Type::Scale => {
                let (name, container) = words::container(deployment()?)?;
                (name, Edit::Scale(container, *need(&self.replicas, "replicas")?))
            }
            Type::SetHpa => {
                let (name, container) = words::container(deployment()?)?;
                let keys = json!({
                    "min": self.min_replicas,
                    "max": self.max_replicas,
                    "cpu_percent": self.cpu_target_percent,
                });
                (name, Edit::Autoscale(container, given_keys(keys)))
            }
            Type::Patch => self.edit()?,
            Type::RolloutRestart => {
                let name = words::deployment(deployment()?).map_err(Error::msg)?;
                if let Rights::Support(_) = target.rights() {
                    ops::remote::recreate_in_turn(target, &name, |_| Ok(()), observer).await?;
                } else {
                    let pending =
                        ops::deploy::restart(target, &name, &Default::default(), observer).await?;
                    outcome::conclude(
                        ops::wait::drive(pending, Some(args.timeout), observer).await?,
                    )?;
                }
                return Ok(json!({ "deployment": name, "effect": "restarted" }));
            }
            Type::DeletePod => {
                let (id, pods) =
                    pods::parse(std::slice::from_ref(need(&self.pod_name, "pod_name")?))?;
                return Ok(json!({ "deleted": ops::remote::recreate(target, &id, pods).await? }));
            }
            Type::DrainNode => return self.drain(target, args).await,
            Type::Describe => return self.describe(target, args).await,
            Type::Wait => return self.wait(target, args).await,
        };
        let applied =
            ops::deploy::edit(target, &name, &edit, &Default::default(), observer).await?;
        outcome::conclude(ops::wait::drive(applied.pending, Some(args.timeout), observer).await?)?;
        let preview = &applied.deployments[0].preview;
        Ok(json!({
            "deployment": name,
            "effect": changes::effect(preview),
            "spec_hash": preview.hash,
            "notes": changes::remarks(&applied.deployments[0]),
        }))
    }

    async fn drain(&self, target: &Target, args: &Args) -> Result<Value> {
        let id: DeviceId = need(&self.node_name, "node_name")?.parse().map_err(Error::msg)?;
        let device = Devices::Named(vec![id.clone()]);
        let drained =
            ops::device::cordon(target, CordonAction::Drain, device, args.timeout, |_| Ok(()))
                .await?;
        let effect = if drained.offline.is_empty() { "drained" } else { "drains when back online" };
        Ok(json!({ "node": id, "effect": effect }))
    }

    async fn wait(&self, target: &Target, args: &Args) -> Result<Value> {
        match self.subject()? {
            Some(("nodes", id)) => {
                let ids = vec![id.parse().map_err(Error::msg)?];
                let condition = Condition::Devices(ids, DeviceCondition::Online);
                ops::wait::until(target, &condition, args.timeout).await?;
            }
            Some(("deployments", name)) => {
                ops::wait::until_ready(target, Some(words::container(name)?.0), args.timeout)
                    .await?
            }
            Some(_) => bail!("only a node or a deployment can be waited for"),
            None => ops::wait::until_ready(target, None, args.timeout).await?,
        }
        Ok(json!({ "effect": "reached" }))
    }

    /// The list and the name that `resource_type` and `name` give, or else the field that is set.
    fn subject(&self) -> Result<Option<(&'static str, &str)>> {
        let fields = [
            ("pods", &self.pod_name),
            ("deployments", &self.deployment),
            ("nodes", &self.node_name),
        ];
        let implied = fields.into_iter().find_map(|(list, name)| Some((list, name.as_deref()?)));
        let Some(kind) = &self.resource_type else {
            return Ok(implied.or(self.name.as_deref().map(|name| ("deployments", name))));
        };
        let word = kind.to_ascii_lowercase();
        let list = LISTS
            .iter()
            .find(|(_, words)| words.contains(&word.strip_suffix('s').unwrap_or(&word)));
        let (list, _) = list.with_context(|| {
            format!("resource_type: {}", text::not_one_of(kind, &LISTS.map(|(_, words)| words[0])))
        })?;
        Ok(Some((
            list,
            self.name
                .as_deref()
                .or(implied.map(|(_, name)| name))
                .context("this action needs name")?,
        )))
    }

    fn edit(&self) -> Result<(DeploymentName, Edit)> {
        let (list, name) = self.subject()?.context("this action needs resource_type and name")?;
        let patch = match need(&self.patch, "patch")? {
            Value::String(text) => serde_json::from_str(text).context("the patch is not JSON")?,
            patch => patch.clone(),
        };
        let (name, container) = words::container(name)?;
        let edit = match list {
            "deployments" if container.is_none() => Edit::Patch(patch),
            "deployments" => Edit::Container(container, patch),
            "configmaps" => {
                let Some(data) = patch["data"].as_object() else {
                    bail!(
                        "a configmap's patch is {{\"data\": {{…}}}}, with variables by name and files by path"
                    );
                };
                let mut keys = json!({ "env": {}, "files": {} });
                for (key, value) in data {
                    match value {
                        _ if !key.starts_with('/') => keys["env"][key] = value.clone(),
                        Value::Null => keys["files"][key] = Value::Null,
                        text => keys["files"][key] = json!({ "text": text, "base64": null }),
                    }
                }
                Edit::Container(container, keys)
            }
            _ => bail!("only a deployment or a configmap can be patched"),
        };
        Ok((name, edit))
    }

    /// The snapshot's item, with its events and with why each deployment is or isn't running.
    async fn describe(&self, target: &Target, args: &Args) -> Result<Value> {
        let (list, name) = self.subject()?.context("this action needs resource_type and name")?;
        let overview = args.snapshot.overview(target).await?;
        let snapshot = args.snapshot.snapshot(&overview);
        let items = |list: &str| snapshot[list].as_array().into_iter().flatten();
        let item = items(list)
            .find(|item| item["name"] == name)
            .or_else(|| items(list).find(|item| item["deployment"] == name));
        let mut item =
            item.with_context(|| format!("{list} has no {}", text::quote(name)))?.clone();
        let device = item["device_id"].as_str().map(String::from);
        let deployment = item[if list == "deployments" { "name" } else { "deployment" }]
            .as_str()
            .map(String::from);
        let is_about = |id: &str, name: Option<&str>| {
            device.as_deref().is_none_or(|own| own == id)
                && deployment.as_deref().is_none_or(|own| Some(own) == name)
        };
        item["events"] = items("events")
            .filter(|event| {
                is_about(
                    event["device_id"].as_str().unwrap_or_default(),
                    event["deployment"].as_str(),
                )
            })
            .cloned()
            .collect();
        let fleet = overview.fleet.snapshot();
        let names = fleet.deployments();
        let mut reasons = Vec::new();
        for member in fleet.members() {
            let id = member.id();
            for name in names.iter().filter(|name| is_about(id.as_str(), Some(name.as_str()))) {
                let why = explain(fleet, &member, name);
                reasons.push(json!({
                    "device_id": id,
                    "deployment": name,
                    "state": why.word(),
                    "reason": why.reason,
                }));
            }
        }
        item["why"] = reasons.into();
        Ok(item)
    }
}
