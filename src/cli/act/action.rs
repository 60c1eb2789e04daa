//! One action, done by the same calls as the verb that it stands for.

use super::Args;
use crate::cli::cordon::Verb;
use crate::cli::rollout::drive;
use crate::cli::{apply, deployments, devices, edit, observe, pods, remote};
use crate::control::census::Census;
use crate::control::edit::Edit;
use crate::control::goal::{DeploymentGoal, DeviceGoal, Goal};
use crate::control::resolve::Pinning;
use crate::control::rollout::Manner;
use crate::control::{Target, deploy, why};
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Entry;
use crate::sys::text;
use anyhow::{Context, Error, Result, bail, ensure};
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
pub struct Action {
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

impl Action {
    pub async fn perform(&self, target: &Target, args: &Args) -> Result<Value> {
        let deployment = || edit::part(need(&self.deployment, "deployment")?);
        match self.action_type {
            Type::Scale => {
                let (name, container) = deployment()?;
                change(
                    target,
                    &name,
                    Edit::Scale(container, *need(&self.replicas, "replicas")?),
                    args,
                )
                .await
            }
            Type::SetHpa => {
                let (name, container) = deployment()?;
                let keys = edit::given_keys(
                    json!({ "min": self.min_replicas, "max": self.max_replicas, "cpu_percent": self.cpu_target_percent }),
                );
                change(target, &name, Edit::Autoscale(container, keys), args).await
            }
            Type::Patch => {
                let (name, edit) = self.edit()?;
                change(target, &name, edit, args).await
            }
            Type::RolloutRestart => {
                let name =
                    deployments::name(need(&self.deployment, "deployment")?).map_err(Error::msg)?;
                let mut census = deployments::census_with(target, &name).await?;
                deploy::restart(&mut census, std::slice::from_ref(&name), &Manner::default())
                    .await?;
                drive::quietly(&mut census, &name, args.timeout).await?;
                Ok(json!({ "deployment": name, "effect": "restarted" }))
            }
            Type::DeletePod => {
                let (id, pods) =
                    remote::place(std::slice::from_ref(need(&self.pod_name, "pod_name")?))?;
                Ok(json!({ "deleted": pods::recreate(target, &id, pods).await? }))
            }
            Type::DrainNode => {
                let id: DeviceId =
                    need(&self.node_name, "node_name")?.parse().map_err(Error::msg)?;
                let mut census = Census::of(target, Some(&id)).await?;
                if census.find(&id).is_none() {
                    return Err(devices::unknown(target, &id).await);
                }
                let away =
                    Verb::Drain.apply(&mut census, std::slice::from_ref(&id), args.timeout).await?;
                Ok(
                    json!({ "node": id, "effect": if away.is_empty() { "drained" } else { "drains when back online" } }),
                )
            }
            Type::Describe => self.describe(target, args).await,
            Type::Wait => self.wait(target, args).await,
        }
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
        let (name, container) = edit::part(name)?;
        let edit = match list {
            "deployments" if container.is_none() => Edit::Patch(patch),
            "deployments" => Edit::Container(container, patch),
            "configmaps" => {
                let data = patch["data"].as_object().context("a configmap's patch is {\"data\": {…}}, with variables by name and files by path")?;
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
        let snapshot = observe::snapshot(target, &args.snapshot).await?;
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
        let (census, mut reasons) = (Census::take(target).await?, Vec::new());
        let names = census.deployments();
        for member in census.members() {
            for name in
                names.iter().filter(|name| is_about(member.id().as_str(), Some(name.as_str())))
            {
                let (state, reason) = why::explain(&census, &member, name);
                reasons.push(json!({ "device_id": member.id(), "deployment": name, "state": state, "reason": reason }));
            }
        }
        item["why"] = reasons.into();
        Ok(item)
    }

    async fn wait(&self, target: &Target, args: &Args) -> Result<Value> {
        let mut census = Census::take(target).await?;
        let goal = match self.subject()? {
            Some(("nodes", id)) => {
                Goal::Devices(vec![id.parse().map_err(Error::msg)?], DeviceGoal::Online)
            }
            Some(("deployments", name)) => {
                let (name, _) = edit::part(name)?;
                deployments::require(&census, &name)?;
                Goal::Deployments(vec![name], DeploymentGoal::Ready)
            }
            Some(_) => bail!("only a node or a deployment can be waited for"),
            None => {
                let is_somewhere =
                    |entry: &Entry| census.selected(&entry.selector).any(|member| member.can_run());
                Goal::Deployments(
                    census
                        .plan
                        .entries()
                        .filter(|(_, entry)| is_somewhere(entry))
                        .map(|(name, _)| name.clone())
                        .collect(),
                    DeploymentGoal::Ready,
                )
            }
        };
        goal.wait(&mut census, args.timeout).await?;
        Ok(json!({ "effect": "reached" }))
    }
}

async fn change(target: &Target, name: &DeploymentName, edit: Edit, args: &Args) -> Result<Value> {
    let mut census = deployments::census_with(target, name).await?;
    let (preview, manner) =
        edit.preview(&mut census, name, Manner::default(), &Pinning::default()).await?;
    ensure!(
        args.yes || preview.lose.is_empty(),
        "that would remove {name} from {} devices, which needs `act --yes`",
        preview.lose.len()
    );
    if let Some(hazard) = edit.hazard(&census, name).filter(|_| !args.yes) {
        bail!("{hazard} It needs `act --yes`");
    }
    deploy::apply(&mut census, std::slice::from_ref(&preview), &manner, &edit.cause()).await?;
    drive::quietly(&mut census, name, args.timeout).await?;
    Ok(
        json!({ "deployment": name, "effect": apply::effect(&preview), "spec_hash": preview.hash, "notes": apply::remarks(&preview) }),
    )
}
