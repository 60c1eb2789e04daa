use super::*;
use std::process::Command;

/// A podman with storage of its own, emptied when dropped.
pub struct Podman {
    pub dir: Dir,
}

impl Podman {
    pub fn new() -> Self {
        let dir = Dir::new();
        dir.write("containers.conf", include_str!("../../../scripts/containers.conf"));
        Self { dir }
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let [root, run, tmp] = ["root", "run", "tmp"].map(|name| self.dir.join(name));
        let mut command =
            command("podman", &["--root", &root, "--runroot", &run, "--tmpdir", &tmp]);
        command.args(args).env("CONTAINERS_CONF", self.dir.join("containers.conf"));
        command
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> String {
        run(&mut self.command(args)).ok()
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        let _ = self.command(&["rm", "--all", "--force", "--time", "0"]).output();
        let _ = command("umount", &[&self.dir.join("root/overlay")]).output();
    }
}
