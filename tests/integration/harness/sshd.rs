use super::*;
use std::process::Command;

/// For a client that asks nothing, and remembers no host.
pub const SSH_OPTIONS: [&str; 4] =
    ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "BatchMode=yes", "LogLevel=error"];

/// A real OpenSSH server that lets in one key.
pub struct Sshd {
    pub port: u16,
    dir: Dir,
    _process: Process,
}

impl Sshd {
    pub fn start(host: &str) -> Self {
        let (port, dir) = (free_port(), Dir::new());
        for key in ["host", "user"] {
            run(&mut command(
                "ssh-keygen",
                &["-q", "-t", "ed25519", "-N", "", "-f", &dir.join(key)],
            ))
            .ok();
        }
        std::fs::create_dir_all("/run/sshd").unwrap();
        let (host_key, user_key) = (dir.join("host"), dir.join("user.pub"));
        let settings = format!(
            "ListenAddress {host}:{port}\nHostKey {host_key}\nAuthorizedKeysFile {user_key}\nStrictModes no\nPidFile none\nUsePAM yes\nAuthenticationMethods publickey\n"
        );
        let mut sshd = command(
            "sh",
            &[
                "-c",
                "ulimit -n $(ulimit -Hn); exec $(command -v sshd) -D -e -f $0",
                &dir.write("config", settings),
            ],
        );
        let process = Process::spawn(&mut sshd);
        process.wait_log("Server listening");
        Self { port, dir, _process: process }
    }

    /// A client that knows the key, and nothing of the developer's own.
    pub fn client(&self, args: &[&str]) -> Command {
        let mut ssh = command("ssh", &["-F", "none", "-i", &self.dir.join("user")]);
        ssh.args(SSH_OPTIONS.iter().flat_map(|option| ["-o", option])).args(args);
        ssh
    }
}
