//! What each command does.

use crate::agent::runtime::{ContainerState, ObservedContainer, Runtime, Sink};
use crate::agent::workloads::{Handle, milli_cores};
use crate::agent::{LiveConfig, Status, reboot};
use crate::protocol::command::{Command, Exec, Input, LogQuery, Mode, Pods, Usage};
use crate::protocol::event::Level;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::permission::Permission;
use crate::sys::{recent_log, text};
use futures_util::future::join_all;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::Instant;

/// Between the two readings that tell a pod's CPU use.
const SAMPLE: Duration = Duration::from_secs(1);

/// On top of its stop timeout.
const DELETION: Duration = Duration::from_mins(2);

pub(super) struct Verbs<R> {
    pub config: LiveConfig,
    pub status: Status,
    pub workloads: Option<Handle<R>>,
}

fn pod(ObservedContainer { id, .. }: &ObservedContainer) -> Pods {
    Pods::one(&id.deployment, &id.container, id.replica)
}

/// One that is being restarted counts as created for a moment.
fn has_run(one: &ObservedContainer) -> bool {
    one.life != ContainerState::Created || one.started_at > 0
}

fn some_of(found: Vec<ObservedContainer>, pods: &Pods) -> Result<Vec<ObservedContainer>, String> {
    if found.is_empty() {
        Err(format!("no container of {pods} has started there"))
    } else {
        Ok(found)
    }
}

impl<R: Runtime> Verbs<R> {
    /// Gives the exit code.
    pub(super) async fn run(
        &self,
        command: Command,
        mode: Option<Mode>,
        signer: Option<DeviceId>,
        input: mpsc::Receiver<Input>,
        sink: Sink,
    ) -> Result<i32, String> {
        let who = signer.as_ref().map_or("an operator", DeviceId::as_str);
        match command {
            Command::Ping => {}
            Command::Logs(None, query) => own_log(&query, &sink).await,
            Command::Logs(Some(pods), query) if mode.is_some() => {
                self.previous(&pods, query.tail, &sink).await?
            }
            Command::Logs(Some(pods), query) => self.logs(&pods, &query, &sink).await?,
            Command::Exec(pods, exec) if mode.is_some() => {
                let found = self.one_container(&pods, who).await?;
                let one = found
                    .iter()
                    .find(|one| one.life == ContainerState::Running)
                    .unwrap_or(&found[0]);
                let runtime = self.workloads()?.runtime();
                match (mode, &exec.argv[..]) {
                    (Some(Mode::CopyIn), [path, name]) => {
                        runtime.copy_in(&one.id, path, name, input).await
                    }
                    (Some(Mode::CopyOut), [path]) => runtime.copy_out(&one.id, path, &sink).await,
                    _ => return Err("there is no path".into()),
                }
                .map_err(|fault| fault.to_string())?
            }
            Command::Exec(pods, exec) => return self.exec(&pods, &exec, who, input, &sink).await,
            Command::Recreate(pods) => {
                // That starts the first run of one with a schedule too.
                let mut found = self.all(&pods).await?;
                found.retain(|one| has_run(one) || self.status.has_schedule(&pod(one)));
                for one in some_of(found, &pods)? {
                    let deleting = tokio::time::timeout(
                        one.stop_timeout + DELETION,
                        self.workloads()?.recreate(&one.id),
                    );
                    deleting
                        .await
                        .unwrap_or(Err("podman has not removed it yet"))
                        .map_err(|cause| format!("{} stays: {cause}", pod(&one)))?;
                    self.status.workload_event(
                        &pods.deployment,
                        Level::Info,
                        "pod-deleted",
                        &format!("{who} deleted {}", pod(&one)),
                    );
                    sink.write(false, format!("{}\n", pod(&one)).as_bytes()).await;
                }
            }
            Command::Stats => self.stats(&sink).await?,
            Command::Volumes(name) => self.volumes(&name, None, &sink).await?,
            Command::RemoveVolumes(name) => self.volumes(&name, Some(who), &sink).await?,
            Command::Reboot => {
                self.require(Permission::Reboot, who)?;
                let tell = async |wait: String| {
                    sink.write(false, format!("{wait}\n").as_bytes()).await;
                    self.status.event(Level::Info, "reboot-deferred", wait);
                };
                match self.workloads.as_ref().filter(|_| mode.is_none()) {
                    Some(workloads) => workloads.with_all_locks(tell, reboot::request()).await?,
                    None => reboot::request().await?,
                }
                self.status.event(Level::Info, "reboot", format!("{who} asked for a reboot"));
            }
        }
        Ok(0)
    }

    fn require(&self, permission: Permission, who: &str) -> Result<(), String> {
        if self.config.borrow().allow.contains(&permission) {
            return Ok(());
        }
        self.status.event(
            Level::Warning,
            "command-refused",
            format!("{who} tried {permission}, which is not allowed here"),
        );
        Err(permission.refusal())
    }

    fn workloads(&self) -> Result<&Handle<R>, String> {
        self.workloads
            .as_ref()
            .filter(|_| self.config.borrow().runtime_enabled)
            .ok_or_else(|| "it runs no containers, since runtime_enabled is false".into())
    }

    async fn all(&self, pods: &Pods) -> Result<Vec<ObservedContainer>, String> {
        let listed = self.workloads()?.runtime().list(Some(&pods.deployment)).await;
        let mut found = listed.map_err(|fault| fault.to_string())?;
        found.retain(|one| pods.covers(&one.id.container, one.id.replica));
        Ok(found)
    }

    /// Those that have been started. The others may be of a version that is not in place yet.
    async fn find(&self, pods: &Pods) -> Result<Vec<ObservedContainer>, String> {
        some_of(self.all(pods).await?.into_iter().filter(has_run).collect(), pods)
    }

    async fn logs(&self, pods: &Pods, query: &LogQuery, sink: &Sink) -> Result<(), String> {
        let (runtime, found) = (self.workloads()?.runtime(), self.find(pods).await?);
        for together in found.chunks(if query.follow { found.len() } else { 1 }) {
            let each = together.iter().map(|one| async {
                let sink = Sink {
                    pod: format!("{}/{}", one.id.container, one.id.replica),
                    ..sink.clone()
                };
                runtime.logs(&one.id, query, &sink).await.map_err(|fault| fault.to_string())
            });
            join_all(each).await.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }

    async fn previous(&self, pods: &Pods, tail: Option<u32>, sink: &Sink) -> Result<(), String> {
        let files = std::fs::read_dir(self.workloads()?.last_words(&pods.deployment));
        let mut found = false;
        for file in files.into_iter().flatten().flatten() {
            let pod = file.file_name().to_string_lossy().replace('.', "/");
            let Ok(Pods { container: Some(name), replica: Some(replica), .. }) =
                format!("{}/{pod}", pods.deployment).parse()
            else {
                continue;
            };
            if pods.covers(&name, replica)
                && let Ok(words) = std::fs::read_to_string(file.path())
            {
                let lines = Vec::from_iter(words.split_inclusive('\n'));
                // The last is the agent's own.
                let from = tail.map_or(0, |tail| lines.len().saturating_sub(tail as usize + 1));
                Sink { pod, ..sink.clone() }.write(false, lines[from..].concat().as_bytes()).await;
                found = true;
            }
        }
        if !found {
            sink.write(
                true,
                format!("fleet-agent: no container of {pods} has died here\n").as_bytes(),
            )
            .await;
        }
        Ok(())
    }

    /// The copies of the one container that `exec` and `cp` work in.
    async fn one_container(
        &self,
        pods: &Pods,
        who: &str,
    ) -> Result<Vec<ObservedContainer>, String> {
        self.require(Permission::Exec, who)?;
        let found = self.find(pods).await?;
        if found.iter().any(|one| one.id.container != found[0].id.container) {
            return Err(format!(
                "{pods} has several containers; name one, as in {pods}/{}",
                found[0].id.container
            ));
        }
        Ok(found)
    }

    async fn exec(
        &self,
        pods: &Pods,
        exec: &Exec,
        who: &str,
        input: mpsc::Receiver<Input>,
        sink: &Sink,
    ) -> Result<i32, String> {
        let found = self.one_container(pods, who).await?;
        let one = found.iter().find(|one| one.life == ContainerState::Running).ok_or_else(
            || match found.iter().any(|one| one.life == ContainerState::Changing) {
                true => format!("{pods} is stopping, and podman runs no command in it meanwhile"),
                false => format!("{pods} is not running"),
            },
        )?;
        // Events are open to read-only operators, and arguments may hold a password.
        let program = text::quote(exec.argv.first().ok_or("there is no command")?);
        self.status.workload_event(
            &pods.deployment,
            Level::Info,
            "exec",
            &format!("{who} ran {program} in {}", pod(one)),
        );
        let mut config = self.config.clone();
        tokio::select! {
            code = self.workloads()?.runtime().exec(&one.id, exec, input, sink) => code.map_err(|fault| fault.to_string()),
            Ok(()) = async { config.wait_for(|new| !new.allow.contains(&Permission::Exec)).await.map(drop) } => Err(Permission::Exec.refusal()),
        }
    }

    async fn stats(&self, sink: &Sink) -> Result<(), String> {
        let runtime = self.workloads()?.runtime();
        let found = runtime.list(None).await.map_err(|fault| fault.to_string())?;
        let mut first = Vec::new();
        // One that stops meanwhile is left out.
        for one in found.iter().filter(|one| one.life == ContainerState::Running) {
            first.extend(
                runtime.spent(&one.id).await.map(|spent| (one, (spent.cpu, Instant::now()))),
            );
        }
        for (one, before) in first {
            tokio::time::sleep_until(before.1 + SAMPLE).await;
            if let Ok(spent) = runtime.spent(&one.id).await {
                let cpu_milli = milli_cores(before, (spent.cpu, Instant::now())).unwrap_or(0);
                let usage = Usage {
                    pod: pod(one),
                    cpu_milli,
                    memory_bytes: spent.memory_bytes,
                    pids: spent.pids,
                };
                sink.write(
                    false,
                    &[&serde_json::to_vec(&usage).unwrap_or_default()[..], b"\n"].concat(),
                )
                .await;
            }
        }
        Ok(())
    }

    async fn volumes(
        &self,
        name: &DeploymentName,
        remover: Option<&str>,
        sink: &Sink,
    ) -> Result<(), String> {
        let workloads = self.workloads()?;
        for volume in workloads.runtime().volumes(name).await.map_err(|fault| fault.to_string())? {
            if !workloads.is_rid_of(name) {
                return Err(format!("it has not removed {name}, so its volumes stay"));
            } else if let Some(who) = remover {
                workloads
                    .runtime()
                    .remove_volume(&volume)
                    .await
                    .map_err(|fault| fault.to_string())?;
                self.status.workload_event(
                    name,
                    Level::Info,
                    "volume-removed",
                    &format!("{who} removed {volume}"),
                );
            }
            sink.write(false, format!("{volume}\n").as_bytes()).await;
        }
        Ok(())
    }
}

async fn own_log(query: &LogQuery, sink: &Sink) {
    let mut recent = recent_log::subscribe();
    let mut next = recent
        .borrow()
        .start(query.tail, query.since_s.map(|seconds| Duration::from_secs(seconds.into())));
    loop {
        let lines = recent.borrow_and_update().read(&mut next);
        sink.write(false, lines.as_bytes()).await;
        if !query.follow || recent.changed().await.is_err() {
            return;
        }
    }
}
