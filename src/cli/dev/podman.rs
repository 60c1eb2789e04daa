//! A podman of the demo's own, with its storage in the demo's folder, and an image made on the spot.

use super::process::{Processes, find};
use anyhow::{Context, Result, bail};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use tokio::process::Command;

pub(super) const IMAGE: &str = "localhost/fleet-demo:1";
/// For hosts where podman's defaults don't work.
const RESTRICTED: &str = include_str!("../../../scripts/containers.conf");

pub(super) struct Podman {
    folder: PathBuf,
    /// The demo's fleet, which labels its networks. podman shares networks among all of a user's
    /// storage.
    fleet: String,
}

impl Podman {
    pub(super) fn new(folder: &Path, fleet: &str) -> Self {
        // podman takes no more than 50 bytes for the path of its run folder.
        Self { folder: folder.join("p"), fleet: fleet.into() }
    }

    pub(super) fn socket(&self) -> PathBuf {
        self.folder.join("socket")
    }

    fn command(&self, args: &[&str]) -> Result<Command> {
        let mut command = Command::new(find("podman").context("podman is not installed")?);
        for (flag, name) in [("--root", "root"), ("--runroot", "run"), ("--tmpdir", "tmp")] {
            command.arg(flag).arg(self.folder.join(name));
        }
        command.envs(
            Some(self.folder.join("containers.conf"))
                .filter(|file| file.exists())
                .map(|file| ("CONTAINERS_CONF", file)),
        );
        // In a group of its own, Ctrl-C can't cut its tidying short.
        command
            .args(args)
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .process_group(0);
        Ok(command)
    }

    async fn run(&self, args: &[&str]) -> Result<String> {
        let output = self.command(args)?.output().await?;
        if !output.status.success() {
            bail!(
                "{}",
                String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or("podman failed")
            );
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Fails, saying why, where podman can't run a container.
    pub(super) async fn start(&self, processes: &mut Processes) -> Result<()> {
        if self.try_out().await.is_err() {
            self.clear().await;
            fs::create_dir_all(&self.folder)?;
            fs::write(self.folder.join("containers.conf"), RESTRICTED)?;
            self.try_out().await?;
        }
        let address = format!("unix://{}", self.socket().display());
        processes.spawn("podman", self.command(&["system", "service", "--time=0", &address])?)?;
        while !self.socket().exists() {
            processes.check()?;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    async fn try_out(&self) -> Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut image = tar::Builder::new(File::create(self.folder.join("image.tar"))?);
        let busybox = find("busybox").context("busybox-static is not installed")?;
        for name in ["bin/busybox", "bin/sh", "bin/httpd", "bin/cat"] {
            image.append_path_with_name(&busybox, name)?;
        }
        image.into_inner()?;
        self.run(&["import", "image.tar", IMAGE]).await?;
        self.run(&["run", "--rm", "--network=none", IMAGE, "sh", "-c", ":"]).await.map(drop)
    }

    /// Removes the containers, their networks and the storage. `podman system reset` would take
    /// other networks along.
    pub(super) async fn clear(&self) {
        let _ = self.run(&["rm", "--all", "--force", "--time=0"]).await;
        let ours = format!("--filter=label=fleet-agent.fleet={}", self.fleet);
        for network in self
            .run(&["network", "ls", "--format={{.Name}}", &ours])
            .await
            .unwrap_or_default()
            .lines()
        {
            let _ = self.run(&["network", "rm", network]).await;
        }
        if rustix::process::geteuid().is_root() {
            let _ = Command::new("umount").arg(self.folder.join("root/overlay")).output().await;
        } else {
            // Files of a container's other users can be removed only from inside its namespace.
            let _ =
                self.run(&["unshare", "sh", "-c", "umount root/overlay; rm -rf root run"]).await;
            let pause = fs::read_to_string(self.folder.join("tmp/pause.pid"))
                .ok()
                .and_then(|pid| pid.trim().parse().ok());
            if let Some(pid) = pause.and_then(rustix::process::Pid::from_raw) {
                let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
            }
        }
        let _ = fs::remove_dir_all(&self.folder);
    }
}
