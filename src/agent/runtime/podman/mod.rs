//! podman 4.3 to 5.x, through its API. Containers that its command line started from here would
//! die with the agent's cgroup.

mod api;
mod classify;
mod console;
mod copy;
mod create;
mod files;
mod host;
mod images;
mod listing;
mod loading;
mod mends;
mod naming;
mod networks;
mod routes;
mod tuning;
mod volumes;

use super::facts::{HostFacts, Mend, Needs, Observed, Setup, StoredImage};
use super::{
    ExitInfo, Fault, Instance, InstanceId, ObservedContainer, Reach, ResourceUsage, Runtime, Sink,
};
use crate::agent::helper::Request;
use crate::config::Config;
use crate::protocol::command::{Exec, Input, LogQuery};
use crate::protocol::delivery::Holding;
use crate::protocol::login::Login;
use crate::protocol::names::DeploymentName;
use crate::protocol::spec::{ImageRef, NetworkMode, Port};
use crate::protocol::upgrade::BlobHash;
use crate::sys::kernel;
use api::{Api, SLOW, encode, unless};
use bytes::Bytes;
use classify::classify;
use create::Creation;
use files::Files;
use hyper::{Method, StatusCode};
use naming::Owner;
use serde_json::Value;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;

pub struct Podman {
    api: Arc<Api>,
    owner: Owner,
    files: Files,
    host: host::Host,
    processes: listing::Processes,
    /// Held while a network is looked at and made, since one on a bad subnet is made again.
    networking: tokio::sync::Mutex<()>,
    /// Held while there is a container that does something for the agent.
    errand: tokio::sync::Mutex<()>,
    /// The image that is mounted for its files to be read. Held while they are.
    reading: tokio::sync::Mutex<Option<BlobHash>>,
}

impl Podman {
    pub fn new(config: &Config) -> Self {
        Self {
            api: Arc::new(Api::new(config.runtime_socket.as_deref())),
            host: host::Host::default(),
            processes: listing::Processes::default(),
            networking: tokio::sync::Mutex::default(),
            errand: tokio::sync::Mutex::default(),
            reading: tokio::sync::Mutex::default(),
            owner: Owner { fleet: config.fleet.clone(), device: config.device_id.clone() },
            files: Files { state: config.own_state_dir() },
        }
    }

    /// Which podman this is, in words.
    pub async fn describe(&self) -> Result<String, Fault> {
        let about: Value = self.api.get("version").await?;
        let version = about["Version"].as_str().unwrap_or("podman");
        api::check_version(version)?;
        let peer = self.api.peer().await;
        let kind = if peer.is_rootless { "rootless" } else { "as root" };
        Ok(format!("{version} at {}, {kind}", peer.socket.display()))
    }

    fn is_rootless(&self) -> bool {
        self.api.chosen().is_some_and(|peer| peer.is_rootless)
    }

    async fn inspect(&self, id: &InstanceId) -> Result<Value, Fault> {
        Ok(self.api.get(&self.path(id, "/json")).await?)
    }

    /// A power cut can leave a container in podman's storage and not in its database, holding the name.
    async fn free_name(&self, id: &InstanceId) -> Result<(), Fault> {
        if !unless(StatusCode::NOT_FOUND, self.api.read(&self.path(id, "/exists")).await)? {
            self.api.delete(&self.path(id, "?force=true"), SLOW).await?;
        }
        Ok(())
    }

    /// Without the memory controller, podman has no figure but its processes' own.
    async fn resident_bytes(&self, id: &InstanceId) -> u64 {
        let top: Value = self.api.get(&self.path(id, "/top?ps_args=rss")).await.unwrap_or_default();
        let rows = top["Processes"].as_array().into_iter().flatten();
        rows.filter_map(|row| row[0].as_str()?.trim().parse::<u64>().ok()).sum::<u64>() * 1024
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

    /// Asks again after each missing folder of the host that it has created.
    async fn post_creating_paths(
        &self,
        instance: &Instance,
        path: &str,
        body: Value,
    ) -> Result<Result<Vec<u8>, api::Error>, Fault> {
        let mut last = String::new();
        loop {
            match self.api.call(Method::POST, path, body.clone(), SLOW).await {
                Err(api::Error::Refused(_, words))
                    if words != last && self.create_missing(instance, &words).await? =>
                {
                    last = words
                }
                outcome => return Ok(outcome),
            }
        }
    }
}

impl Runtime for Podman {
    async fn list(
        &self,
        deployment: Option<&DeploymentName>,
    ) -> Result<Vec<ObservedContainer>, Fault> {
        Ok(self.listing(deployment).await?.into_iter().map(|one| one.found).collect())
    }

    async fn observe(&self, deployment: &DeploymentName) -> Result<Vec<Observed>, Fault> {
        self.with_details(deployment).await
    }

    async fn watch(&self, changed: impl Fn(Option<DeploymentName>) + Send) -> Result<(), Fault> {
        match self.sees_processes().await {
            true => self.follow_processes(changed).await,
            false => self.follow_events(changed).await,
        }
    }

    async fn look(&self, needs: &Needs) -> HostFacts {
        self.host.look(&self.api, needs).await
    }

    async fn host_changed(&self) {
        self.host.changed().await
    }

    fn first_taken(&self, ports: &[Port]) -> Option<Port> {
        self.api.chosen().filter(|peer| peer.shares_host).and_then(|_| host::first_taken(ports))
    }

    async fn mend(&self, instance: &Instance, mend: &Mend) -> Result<bool, Fault> {
        match mend {
            Mend::Resolver => self.refresh_resolver(instance).await,
            Mend::Reconnect(slots) => self.reconnect(instance, slots).await,
            Mend::Isolate => self.isolate(instance).await,
            Mend::Leftovers => self.drop_leftovers(instance).await,
            Mend::Flows => self.redirect_flows(instance).await,
        }
    }

    async fn flush(&self) -> Result<(), Fault> {
        self.host.flush(&self.api).await
    }

    async fn free_bytes(&self) -> Option<u64> {
        self.host.free_bytes(&self.api).await
    }

    async fn stored_image(&self, image: &ImageRef) -> Result<StoredImage, Fault> {
        images::stored(&self.api, image).await
    }

    async fn damage(&self, image: &ImageRef) -> Result<Option<String>, Fault> {
        images::damage(&self.api, image).await
    }

    async fn containers_of(&self, image: &ImageRef) -> Result<Vec<ObservedContainer>, Fault> {
        let is_of = |name: &str| name.parse::<ImageRef>().is_ok_and(|name| name.exact() == *image);
        let all = self.listing(None).await?.into_iter();
        Ok(all.filter(|one| is_of(&one.listed.image)).map(|one| one.found).collect())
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
        self.pull_telling(image, login, limit, &|_| {}).await
    }

    async fn pull_telling(
        &self,
        image: &ImageRef,
        login: Option<&Login>,
        limit: Duration,
        is_waiting: &(dyn Fn(bool) + Sync),
    ) -> Result<(), Fault> {
        images::pull(&self.api, image, login, limit, is_waiting).await
    }

    async fn remove_image(&self, image: &ImageRef) -> Result<(), Fault> {
        let removed = images::remove(&self.api, image).await;
        if removed.is_err() {
            self.remove_idle_reader().await;
            self.remove_idle_errand().await;
        }
        removed
    }

    async fn holdings(&self) -> Result<Vec<Holding>, Fault> {
        self.held_images().await
    }

    async fn name_image(&self, id: &BlobHash, name: &ImageRef) -> Result<(), Fault> {
        self.tag(id, name).await
    }

    async fn read_files(
        &self,
        image: &BlobHash,
        folder: &str,
        tar: mpsc::Sender<Bytes>,
    ) -> Result<(), Fault> {
        self.send_files(image, folder, tar).await
    }

    async fn load_image(&self, tar: mpsc::Receiver<Bytes>) -> Result<(), Fault> {
        self.load_archive(tar).await
    }

    async fn create(&self, instance: &Instance) -> Result<(), Fault> {
        self.create_with(instance, &Setup::default(), &HostFacts::default()).await
    }

    async fn create_with(
        &self,
        instance: &Instance,
        setup: &Setup,
        host: &HostFacts,
    ) -> Result<(), Fault> {
        let image = instance.image();
        let networks = async {
            let _turn = self.networking.lock().await;
            networks::ensure(&self.api, &self.owner, instance, setup, host).await
        };
        let (declared, subnets, files, places) = tokio::join!(
            images::declared(&self.api, &image),
            networks,
            self.lay_out_files(instance),
            self.prepare_volumes(instance),
        );
        let creation = Creation {
            owner: &self.owner,
            files: &self.files,
            instance,
            image: declared?,
            places: files.and(places)?,
            rootless: self.is_rootless(),
            has_all_groups: !self.is_rootless()
                && kernel::read_value("/proc/self/gid_map")
                    .is_none_or(|map| map.ends_with(" 4294967295")),
            setup,
            subnets: &subnets?,
        };
        if !creation.places.is_empty() {
            self.seed(instance, true).await?;
        }
        let create = || self.post_creating_paths(instance, "containers/create", creation.body());
        let created = match create().await? {
            Err(api::Error::Refused(_, words)) if words.contains("name is already in use") => {
                self.free_name(&instance.id).await?;
                create().await?
            }
            created => created,
        };
        let created = created.map_err(classify)?;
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
        self.seed(instance, false).await?;
        self.isolate(instance).await?;
        self.undo_half_start(&instance.id).await?;
        let path = self.path(&instance.id, "/start");
        let started = self.post_creating_paths(instance, &path, Value::Null).await?;
        if matches!(&started, Err(api::Error::Refused(_, words)) if !words.contains("address already in use"))
        {
            self.reclaim_ports(&instance.shape.container.ports).await;
        }
        started.map(drop).map_err(classify)
    }

    async fn stop(&self, found: &ObservedContainer) -> Result<(), Fault> {
        let path = self.path(&found.id, "/stop");
        let stopped =
            self.api.call(Method::POST, &path, Value::Null, found.stop_timeout + SLOW).await;
        unless(StatusCode::NOT_FOUND, stopped)?;
        self.release_flows(found).await;
        Ok(())
    }

    async fn remove(&self, found: &ObservedContainer) -> Result<(), Fault> {
        // With those that are in its namespaces, or podman would refuse.
        let path = self.path(&found.id, "?force=true&depend=true");
        let remove = || self.api.delete(&path, found.stop_timeout + SLOW);
        match remove().await {
            // podman 4.3 can be surprised to find it ended, if its monitor died. It knows by then.
            Err(api::Error::Refused(_, words)) if words.contains("state improper") => {
                remove().await?
            }
            removed => removed?,
        }
        self.release_flows(found).await;
        Ok(())
    }

    async fn tidy(&self, deployment: &DeploymentName, keep: &[Instance]) -> Result<(), Fault> {
        let files = self.files.tidy(deployment, keep).await;
        networks::tidy(&self.api, &self.owner, deployment, keep).await?;
        files.map_err(|error| Fault::Passing(format!("can't remove old files: {error}")))
    }

    async fn remains(&self, id: &InstanceId) -> Result<ExitInfo, Fault> {
        let about = self.inspect(id).await?;
        let last_output = console::last_output(&self.api, &self.path(id, "")).await;
        Ok(ExitInfo { out_of_memory: about["State"]["OOMKilled"] == true, last_output })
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
            let about = self.inspect(&instance.id).await?;
            listing::addresses(&about).into_values().next().map(|ip| (ip.into(), port))
        };
        let address =
            address.ok_or_else(|| Fault::Passing("the container has no address".into()))?;
        Ok(Reach { address: address.into(), proxied: self.is_rootless() })
    }

    async fn check(&self, id: &InstanceId) -> Result<bool, Fault> {
        match self.api.call(Method::GET, &self.path(id, "/healthcheck"), Value::Null, SLOW).await {
            // It was to have its image's check, and that has none.
            Err(api::Error::Refused(_, words)) if words.contains("no defined healthcheck") => {
                Ok(true)
            }
            answer => Ok(serde_json::from_slice::<Value>(&answer?)
                .is_ok_and(|answer| answer["Status"] == "healthy")),
        }
    }

    async fn spent(&self, id: &InstanceId) -> Result<ResourceUsage, Fault> {
        let path = format!("containers/stats?stream=false&containers={}", self.owner.container(id));
        let answer: Value = self.api.get(&path).await?;
        let number = |name| {
            answer["Stats"][0][name]
                .as_u64()
                .ok_or_else(|| Fault::Passing("podman has no figures for it".into()))
        };
        Ok(ResourceUsage {
            cpu: Duration::from_nanos(number("CPUNano")?),
            memory_bytes: match number("MemUsage")? {
                0 => self.resident_bytes(id).await,
                bytes => bytes,
            },
            pids: number("PIDs")? as u32,
        })
    }

    async fn logs(&self, id: &InstanceId, query: &LogQuery, sink: &Sink) -> Result<(), Fault> {
        let mut folder = None;
        if query.follow && self.api.peer().await.shares_host {
            let about = self.inspect(id).await?;
            let file = about["HostConfig"]["LogConfig"]["Path"].as_str().unwrap_or_default();
            let watched = self.ask::<()>(Request::WatchLog(file.into())).await;
            folder = watched.ok().and_then(|(_, alarm)| alarm);
        }
        Ok(console::logs(&self.api, &self.path(id, "/logs"), query, folder, sink).await?)
    }

    async fn exec(
        &self,
        id: &InstanceId,
        exec: &Exec,
        input: mpsc::Receiver<Input>,
        sink: &Sink,
    ) -> Result<i32, Fault> {
        let session = console::prepare(&self.api, &self.path(id, "/exec"), exec).await?;
        let monitor = console::Monitor { api: self.api.clone(), session };
        Ok(console::exec(&self.api, &monitor.session, exec, input, sink).await?)
    }

    async fn copy_out(&self, id: &InstanceId, path: &str, tar: &Sink) -> Result<(), Fault> {
        Ok(copy::out_of(&self.api, &self.path(id, "/archive"), path, tar).await?)
    }

    async fn copy_in(
        &self,
        id: &InstanceId,
        path: &str,
        name: &str,
        tar: mpsc::Receiver<Input>,
    ) -> Result<(), Fault> {
        Ok(copy::into(&self.api, &self.path(id, "/archive"), path, name, tar).await?)
    }

    async fn volumes(&self, deployment: &DeploymentName) -> Result<Vec<String>, Fault> {
        let all: Value = match self.api.get("volumes/json").await {
            // The whole listing fails if any volume is removed meanwhile.
            Err(api::Error::Refused(..)) => self.api.get("volumes/json").await?,
            all => all?,
        };
        let prefix = self.owner.volume_prefix(deployment);
        let names =
            all.as_array().into_iter().flatten().filter_map(|volume| volume["Name"].as_str());
        Ok(names.filter(|name| name.starts_with(&prefix)).map(Into::into).collect())
    }

    async fn remove_volume(&self, name: &str) -> Result<(), Fault> {
        self.remove_idle_errand().await;
        Ok(self.api.delete(&format!("volumes/{}", encode(name)), SLOW).await?)
    }
}
