//! The child processes of `fleetctl dev`. The first is the server.

use anyhow::{Context, Error, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use tokio::process::{Child, Command};
use tokio::time::timeout;

const STOP_DEADLINE: Duration = Duration::from_secs(5);

pub(super) struct Processes {
    folder: PathBuf,
    children: Vec<(String, Child)>,
}

impl Processes {
    pub(super) fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), children: Vec::new() }
    }

    /// Runs `program` in the folder with its output in `NAME.log`.
    pub(super) fn start(&mut self, name: &str, program: &str, args: &[&str]) -> Result<()> {
        let path = find(program).with_context(|| {
            format!("{program} is not installed; `make demo` installs what is missing")
        })?;
        let mut command = Command::new(path);
        command.args(args).current_dir(&self.folder);
        self.spawn(name, command)
    }

    pub(super) fn spawn(&mut self, name: &str, mut command: Command) -> Result<()> {
        let log = File::create(self.log(name))?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
        let child = command.spawn().with_context(|| format!("can't run {name}"))?;
        self.children.push((name.to_owned(), child));
        Ok(())
    }

    fn log(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.log"))
    }

    fn failure(&self, index: usize) -> Error {
        let name = &self.children[index].0;
        let log = fs::read_to_string(self.log(name)).unwrap_or_default();
        anyhow!("{name} ended: {}", log.lines().last().unwrap_or("it logged nothing"))
    }

    /// Fails if any has ended.
    pub(super) fn check(&mut self) -> Result<()> {
        let ended =
            self.children.iter_mut().position(|(_, child)| !matches!(child.try_wait(), Ok(None)));
        ended.map_or(Ok(()), |index| Err(self.failure(index)))
    }

    /// Waits for the server to end. Agents may: killing one is a fair thing to try.
    pub(super) async fn server_failure(&mut self) -> Error {
        let _ = self.children[0].1.wait().await;
        self.failure(0)
    }

    /// The newest first, so that the agents can say goodbye to the server.
    pub(super) async fn stop(&mut self) {
        while let Some((_, mut child)) = self.children.pop() {
            if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
                let _ = kill_process(pid, Signal::TERM);
            }
            if timeout(STOP_DEADLINE, child.wait()).await.is_err() {
                let _ = child.kill().await;
            }
        }
    }
}

/// Beside this program, on `PATH`, or in `/usr/sbin`, where Debian puts nats-server.
pub(super) fn find(program: &str) -> Option<PathBuf> {
    let beside = std::env::current_exe().ok().and_then(|own| Some(own.parent()?.to_owned()));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders =
        beside.into_iter().chain(std::env::split_paths(&path)).chain(["/usr/sbin".into()]);
    std::path::absolute(folders.map(|folder| folder.join(program)).find(|file| file.is_file())?)
        .ok()
}
