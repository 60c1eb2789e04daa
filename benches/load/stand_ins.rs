//! What a simulated device has in place of podman, a disk and hardware. Everything works at once.

use fleet_agent::agent::host::{Host, Sample};
use fleet_agent::agent::runtime::{
    ContainerState, ExitInfo, Fault, Instance, InstanceId, ObservedContainer, Reach, ResourceUsage,
    Runtime, Sink,
};
use fleet_agent::agent::store::Store;
use fleet_agent::config::Config;
use fleet_agent::protocol::command::{Exec, Input, LogQuery};
use fleet_agent::protocol::device_info::{Inventory, Usage};
use fleet_agent::protocol::login::Login;
use fleet_agent::protocol::names::DeploymentName;
use fleet_agent::protocol::spec::ImageRef;
use fleet_agent::sys::task::lock;
use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use tokio::sync::mpsc;

pub struct Board {
    inventory: Inventory,
    booted: Instant,
}

impl Board {
    pub fn new(config: &Config) -> Self {
        let inventory = Inventory {
            hostname: config.device_id.to_string(),
            os: "Debian GNU/Linux 12".into(),
            kernel: "6.6.51+rpt-rpi-v8".into(),
            arch: "arm64".into(),
            model: Some("Raspberry Pi 4 Model B Rev 1.5".into()),
            cpus: 4.0,
            memory_mib: 3792,
            disk_mib: 29_645,
            addresses: vec![[192, 0, 2, fastrand::u8(1..255)].into()],
        };
        Self { inventory, booted: Instant::now() }
    }
}

impl Host for Board {
    fn sample(&mut self) -> Sample {
        let usage = Usage {
            cpu_percent: Some(fastrand::u8(1..40).into()),
            memory_mib: fastrand::u64(300..900),
            disk_mib: 4200,
            temperature_c: Some(fastrand::u8(45..65).into()),
            uptime_s: self.booted.elapsed().as_secs(),
        };
        Sample { inventory: self.inventory.clone(), usage, conditions: Vec::new() }
    }
}

#[derive(Default)]
pub struct Memory(Mutex<BTreeMap<String, Vec<u8>>>);

impl Store for Memory {
    fn names(&self) -> io::Result<Vec<String>> {
        Ok(lock(&self.0).keys().cloned().collect())
    }

    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(lock(&self.0).get(name).cloned())
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        lock(&self.0).insert(name.into(), bytes.into());
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        lock(&self.0).remove(name);
        Ok(())
    }
}

#[derive(Default)]
pub struct Containers(Mutex<BTreeMap<InstanceId, ObservedContainer>>);

impl Containers {
    fn set(&self, id: &InstanceId, life: ContainerState) -> Result<(), Fault> {
        let mut all = lock(&self.0);
        all.get_mut(id).ok_or(Fault::Passing("no such container".into()))?.life = life;
        Ok(())
    }
}

fn unsupported<T>() -> Result<T, Fault> {
    Err(Fault::Passing("a simulated device runs nothing".into()))
}

impl Runtime for Containers {
    async fn list(
        &self,
        deployment: Option<&DeploymentName>,
    ) -> Result<Vec<ObservedContainer>, Fault> {
        let is_meant =
            |one: &&ObservedContainer| deployment.is_none_or(|name| *name == one.id.deployment);
        Ok(lock(&self.0).values().filter(is_meant).cloned().collect())
    }

    /// Nothing changes but by the agent's own doing.
    async fn watch(&self, changed: impl Fn(Option<DeploymentName>) + Send) -> Result<(), Fault> {
        changed(None);
        std::future::pending().await
    }

    async fn has_image(&self, _: &ImageRef) -> Result<bool, Fault> {
        Ok(true)
    }

    async fn pull(&self, _: &ImageRef, _: Option<&Login>, _: Duration) -> Result<(), Fault> {
        unsupported()
    }

    async fn remove_image(&self, _: &ImageRef) -> Result<(), Fault> {
        unsupported()
    }

    async fn create(&self, instance: &Instance) -> Result<(), Fault> {
        lock(&self.0).insert(instance.id.clone(), ObservedContainer::created(instance));
        Ok(())
    }

    async fn start(&self, instance: &Instance) -> Result<(), Fault> {
        self.set(&instance.id, ContainerState::Running)
    }

    async fn stop(&self, found: &ObservedContainer) -> Result<(), Fault> {
        self.set(&found.id, ContainerState::Exited(143))
    }

    async fn remove(&self, found: &ObservedContainer) -> Result<(), Fault> {
        lock(&self.0).remove(&found.id);
        Ok(())
    }

    async fn tidy(&self, _: &DeploymentName, _: &[Instance]) -> Result<(), Fault> {
        Ok(())
    }

    async fn remains(&self, _: &InstanceId) -> Result<ExitInfo, Fault> {
        unsupported()
    }

    async fn reach(&self, _: &Instance, _: u16) -> Result<Reach, Fault> {
        unsupported()
    }

    async fn check(&self, _: &InstanceId) -> Result<bool, Fault> {
        unsupported()
    }

    async fn spent(&self, _: &InstanceId) -> Result<ResourceUsage, Fault> {
        unsupported()
    }

    async fn logs(&self, _: &InstanceId, _: &LogQuery, _: &Sink) -> Result<(), Fault> {
        unsupported()
    }

    async fn exec(
        &self,
        _: &InstanceId,
        _: &Exec,
        _: mpsc::Receiver<Input>,
        _: &Sink,
    ) -> Result<i32, Fault> {
        unsupported()
    }

    async fn volumes(&self, _: &DeploymentName) -> Result<Vec<String>, Fault> {
        unsupported()
    }

    async fn remove_volume(&self, _: &str) -> Result<(), Fault> {
        unsupported()
    }
}
