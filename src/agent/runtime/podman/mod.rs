//! podman 4.3 to 5.x, through its API. Containers that its command line started from here would
//! die with the agent's cgroup.

mod api;
mod blame;
mod console;
mod create;
mod files;
mod images;
mod naming;
mod networks;

use super::{Fault, Found, Instance, InstanceId, Reach, Remains, Runtime, Sink, Spent};
use crate::config::Config;
use crate::protocol::command::{Exec, Input, LogQuery};
use crate::protocol::labels::Labels;
use crate::protocol::login::Login;
use crate::protocol::names::DeploymentName;
use crate::protocol::spec::{ImageRef, NetworkMode, Source};
use api::{Api, Error, SLOW, encode, unless};
use blame::blame;
use bytes::Bytes;
use create::Creation;
use files::Files;
use hyper::{Method, StatusCode};
use naming::{Listed, Owner};
use serde_json::Value;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;
use tokio::sync::mpsc;

const LAST_LINES: u32 = 10;
/// The events that can call for an action. Health checks make many others.
const TURNS: [&str; 6] = ["start", "died", "stop", "remove", "pause", "unpause"];

pub struct Podman {
    api: Api,
    owner: Owner,
    files: Files,
}

impl Podman {
    pub fn new(config: &Config) -> Self {
        Self {
            api: Api::new(config.runtime_socket.as_deref()),
            owner: Owner { fleet: config.fleet.clone(), device: config.device_id.clone() },
            files: Files { state: config.own_state_dir() },
        }
    }

    /// Which podman this is, in words.
    pub async fn describe(&self) -> Result<String, Fault> {
        let about: Value = self.api.get("version").await?;
        let (socket, rootless) = self.api.chosen().cloned().unwrap_or_default();
        let kind = if rootless { "rootless" } else { "as root" };
        Ok(format!(
            "{} at {}, {kind}",
            about["Version"].as_str().unwrap_or("podman"),
            socket.display()
        ))
    }

    fn is_rootless(&self) -> bool {
        self.api.chosen().is_some_and(|(_, rootless)| *rootless)
    }

    fn path(&self, id: &InstanceId, operation: &str) -> String {
        format!("containers/{}{operation}", self.owner.container(id))
    }

    async fn lay_out_files(&self, instance: &Instance) -> Result<(), Fault> {
        let written = self.files.lay_out(instance).await;
        written.map_err(|error| {
            Fault::Passing(format!(
                "can't write its files in {}: {error}",
                self.files.state.display()
            ))
        })
    }

    /// podman would make an empty one, and the container would seem to have lost its data.
    async fn require_existing_volumes(&self, instance: &Instance) -> Result<(), Fault> {
        for mount in &instance.shape.container.volumes {
            if let Source::Existing(name) = &mount.source
                && !unless(
                    StatusCode::NOT_FOUND,
                    self.api.read(&format!("volumes/{name}/exists")).await,
                )?
            {
                return Err(Fault::Passing(format!(
                    "there is no volume {name}; create it on the device"
                )));
            }
        }
        Ok(())
    }
}

impl Runtime for Podman {
    async fn list(&self, deployment: Option<&DeploymentName>) -> Result<Vec<Found>, Fault> {
        let path = format!("containers/json?all=true&{}", self.owner.filter(deployment));
        let listed: Vec<Listed> = self.api.get(&path).await?;
        let mut found: Vec<Found> =
            listed.into_iter().filter_map(|one| self.owner.recognise(one)).collect();
        found.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(found)
    }

    async fn watch(&self, changed: impl Fn(Option<DeploymentName>) + Send) -> Result<(), Fault> {
        let request = api::request(Method::GET, &format!("events?{}", self.owner.filter(None)));
        let mut events = self.api.open(request, Bytes::new()).await?;
        changed(None);
        while let Some(line) = events.line().await.map_err(Error::from)? {
            let mut event: Value = serde_json::from_slice(&line).unwrap_or_default();
            let attributes = event.pointer_mut("/Actor/Attributes").map(Value::take);
            let labels: Labels =
                serde_json::from_value(attributes.unwrap_or_default()).unwrap_or_default();
            // podman takes an event that has any one of the labels asked for.
            let ours =
                self.owner.labels(None).iter().all(|(name, value)| labels.get(name) == Some(value));
            if ours && TURNS.iter().any(|turn| event["Action"] == *turn) {
                changed(naming::label(&labels, "deployment"));
            }
        }
        Ok(())
    }

    async fn has_image(&self, image: &ImageRef) -> Result<bool, Fault> {
        Ok(unless(
            StatusCode::NOT_FOUND,
            self.api.read(&format!("images/{}/exists", encode(image))).await,
        )?)
    }

    async fn pull(
        &self,
        image: &ImageRef,
        login: Option<&Login>,
        limit: Duration,
    ) -> Result<(), Fault> {
        images::pull(&self.api, image, login, limit).await
    }

    async fn remove_image(&self, image: &ImageRef) -> Result<(), Fault> {
        images::remove(&self.api, image).await
    }

    async fn create(&self, instance: &Instance) -> Result<(), Fault> {
        let image = instance.image();
        let (image_volumes, networks, files, volumes) = tokio::join!(
            images::declared_volumes(&self.api, &image),
            networks::ensure(&self.api, &self.owner, instance),
            self.lay_out_files(instance),
            self.require_existing_volumes(instance),
        );
        let (owner, rootless, image_volumes) = (&self.owner, self.is_rootless(), image_volumes?);
        networks.and(files).and(volumes)?;
        let body = Creation { owner, files: &self.files, instance, image_volumes, rootless }.body();
        let created =
            self.api.call(Method::POST, "containers/create", body, SLOW).await.map_err(blame)?;
        let created: Value = serde_json::from_slice(&created).unwrap_or_default();
        for warning in
            created["Warnings"].as_array().into_iter().flatten().filter_map(Value::as_str)
        {
            tracing::warn!("{}: podman warns: {warning}", instance.id.deployment);
        }
        Ok(())
    }

    async fn start(&self, instance: &Instance) -> Result<(), Fault> {
        self.lay_out_files(instance).await?;
        let path = self.path(&instance.id, "/start");
        self.api.call(Method::POST, &path, Value::Null, SLOW).await.map(drop).map_err(blame)
    }

    async fn stop(&self, found: &Found) -> Result<(), Fault> {
        let path = self.path(&found.id, "/stop");
        let stopped =
            self.api.call(Method::POST, &path, Value::Null, found.stop_timeout + SLOW).await;
        Ok(unless(StatusCode::NOT_FOUND, stopped).map(drop)?)
    }

    async fn remove(&self, found: &Found) -> Result<(), Fault> {
        Ok(self.api.delete(&self.path(&found.id, "?force=true"), found.stop_timeout + SLOW).await?)
    }

    async fn tidy(&self, deployment: &DeploymentName, keep: &[Instance]) -> Result<(), Fault> {
        let files = self.files.tidy(deployment, keep).await;
        networks::tidy(&self.api, &self.owner, deployment, keep).await?;
        files.map_err(|error| Fault::Passing(format!("can't remove old files: {error}")))
    }

    async fn remains(&self, id: &InstanceId) -> Result<Remains, Fault> {
        let about: Value = self.api.get(&self.path(id, "/json")).await?;
        let logs = self.path(id, &format!("/logs?stdout=true&stderr=true&tail={LAST_LINES}"));
        let (frames, mut output) =
            (self.api.read(&logs).await.unwrap_or_default(), Vec::<u8>::new());
        let (mut unframer, mut rest) = (console::Unframer::default(), &frames[..]);
        while let Some((_, text)) = unframer.next(&mut rest) {
            output.extend(text);
        }
        let last_output = String::from_utf8_lossy(&output).into_owned();
        Ok(Remains { out_of_memory: about["State"]["OOMKilled"] == true, last_output })
    }

    async fn reach(&self, instance: &Instance, port: u16) -> Result<Reach, Fault> {
        let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
        let address = if instance.shape.container.network == NetworkMode::Host {
            return Ok(Reach { address: (loopback, port).into(), proxied: false });
        } else if self.is_rootless() {
            let all = self.list(Some(&instance.id.deployment)).await?;
            let mut ports =
                all.iter().filter(|found| found.id == instance.id).flat_map(|found| &found.ports);
            ports.find_map(|bound| Some((bound.ip.unwrap_or(loopback), bound.host_port_of(port)?)))
        } else {
            let about: Value = self.api.get(&self.path(&instance.id, "/json")).await?;
            let mut networks =
                about["NetworkSettings"]["Networks"].as_object().into_iter().flatten();
            networks
                .find_map(|(_, network)| Some((network["IPAddress"].as_str()?.parse().ok()?, port)))
        };
        let address =
            address.ok_or_else(|| Fault::Passing("the container has no address".into()))?;
        Ok(Reach { address: address.into(), proxied: self.is_rootless() })
    }

    async fn check(&self, id: &InstanceId) -> Result<bool, Fault> {
        let answer =
            self.api.call(Method::GET, &self.path(id, "/healthcheck"), Value::Null, SLOW).await?;
        Ok(serde_json::from_slice::<Value>(&answer)
            .is_ok_and(|answer| answer["Status"] == "healthy"))
    }

    async fn spent(&self, id: &InstanceId) -> Result<Spent, Fault> {
        let path = format!("containers/stats?stream=false&containers={}", self.owner.container(id));
        let answer: Value = self.api.get(&path).await?;
        let number = |name| {
            answer["Stats"][0][name]
                .as_u64()
                .ok_or_else(|| Fault::Passing("podman has no figures for it".into()))
        };
        Ok(Spent {
            cpu: Duration::from_nanos(number("CPUNano")?),
            memory_bytes: number("MemUsage")?,
            pids: number("PIDs")? as u32,
        })
    }

    async fn logs(&self, id: &InstanceId, query: &LogQuery, sink: &Sink) -> Result<(), Fault> {
        Ok(console::logs(&self.api, &self.path(id, "/logs"), query, sink).await?)
    }

    async fn exec(
        &self,
        id: &InstanceId,
        exec: &Exec,
        input: mpsc::Receiver<Input>,
        sink: &Sink,
    ) -> Result<i32, Fault> {
        Ok(console::exec(&self.api, &self.path(id, "/exec"), exec, input, sink).await?)
    }

    async fn volumes(&self, deployment: &DeploymentName) -> Result<Vec<String>, Fault> {
        let (all, prefix): (Value, _) =
            (self.api.get("volumes/json").await?, self.owner.volume_prefix(deployment));
        let names =
            all.as_array().into_iter().flatten().filter_map(|volume| volume["Name"].as_str());
        Ok(names.filter(|name| name.starts_with(&prefix)).map(Into::into).collect())
    }

    async fn remove_volume(&self, name: &str) -> Result<(), Fault> {
        Ok(self.api.delete(&format!("volumes/{}", encode(name)), SLOW).await?)
    }
}
