//! Runs steps of `host.sh` as root on a host, through the system's `ssh`.
//!
//! The command line is the same for every host. All else, passwords and keys included, goes
//! through standard input.

use crate::sys::secret::Secret;
use crate::sys::text;
use anyhow::{Context, Result, bail};
use std::ffi::OsString;
use std::process::{Output, Stdio};
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

const SCRIPT: &str = include_str!("host.sh");
/// On one line and without single quotes or `!`, so that any login shell passes it on. It works in
/// `/run`, so that keys in transit never reach the card.
const UNPACK: &str = r#"umask 077; d=$(mktemp -d /run/fleetctl.XXXXXX) && trap "rm -rf $d" EXIT && trap exit HUP PIPE TERM && cd $d && tar -xmof - && sh host.sh $0"#;
/// ssh's own failures, as opposed to the command's.
const SSH_FAILED: i32 = 255;
const MAX_ANSWER_BYTES: u64 = 2 << 20;

/// The connection failed, so how far the step got is not known.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Lost(String);

enum Elevation {
    Root,
    Sudo,
    SudoWith(Secret),
}

pub struct Ssh {
    pub destination: String,
    options: Vec<OsString>,
    elevation: Elevation,
    /// Holds the socket of the one connection that all steps share, so that ssh asks nothing twice.
    shared: TempDir,
}

impl Ssh {
    /// `password` is asked only if sudo needs one.
    pub async fn open(
        destination: &str,
        mut options: Vec<OsString>,
        password: impl FnOnce() -> Result<Secret>,
    ) -> Result<Self> {
        // A socket's path must be short, which TMPDIR need not be.
        let shared = tempfile::tempdir_in("/tmp").context("/tmp")?;
        let path = format!("ControlPath={}/ssh", shared.path().display());
        // The first value of an option counts, so the user's own come before these.
        let own = [
            "ControlMaster=auto",
            "ControlPersist=60",
            &path,
            "ConnectTimeout=30",
            "ServerAliveInterval=15",
            "RemoteCommand=none",
            "ClearAllForwardings=yes",
        ];
        options.extend(own.into_iter().flat_map(|option| ["-o".into(), option.into()]));
        let mut ssh =
            Self { destination: destination.into(), options, elevation: Elevation::Root, shared };
        let probe = "sh -c 'echo; test $(id -u) = 0 && echo root && exit; command -v sudo || exit 0; sudo -k -n true && echo free'";
        let answer = text::decode(&ssh.run(probe, &[]).await?.stdout);
        ssh.elevation = match answer.lines().last().unwrap_or_default() {
            "root" => Elevation::Root,
            "free" => Elevation::Sudo,
            "" => bail!("{destination} is not root, and has no sudo"),
            _ => {
                // Tried alone, since after a wrong one sudo would take what follows for more tries.
                let password = password()?;
                let line = format!("{}\n", password.expose());
                let tried = ssh.run("sudo -k -S -p '' true", line.as_bytes()).await?;
                if !tried.status.success() {
                    bail!("sudo on {destination} refused: {}", words(&tried));
                }
                Elevation::SudoWith(password)
            }
        };
        Ok(ssh)
    }

    /// Gives what the step printed.
    pub async fn step(&self, name: &'static str, files: &[(&str, &[u8])]) -> Result<Vec<u8>> {
        let (sudo, first_line) = match &self.elevation {
            Elevation::Root => ("", String::new()),
            Elevation::Sudo => ("sudo -n ", String::new()),
            Elevation::SudoWith(password) => {
                ("sudo -k -S -p '' ", format!("{}\n", password.expose()))
            }
        };
        let mut archive = tar::Builder::new(first_line.into_bytes());
        // The script comes last, so that a transfer that breaks off runs nothing.
        for (path, content) in files.iter().chain([&("host.sh", SCRIPT.as_bytes())]) {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            header.set_mode(0o600);
            header.set_uid(0);
            header.set_gid(0);
            archive.append_data(&mut header, path, *content)?;
        }
        // A login script may print things of its own.
        const MARK: &str = "==fleetctl==";
        let command = format!("{sudo}sh -c 'echo {MARK}; {UNPACK}' {name}");
        let output = self.run(&command, &archive.into_inner()?).await?;
        let start = output.stdout.windows(MARK.len()).position(|at| at == MARK.as_bytes());
        match start.and_then(|start| output.stdout.get(start + MARK.len() + 1..)) {
            Some(answer) if output.status.success() => Ok(answer.into()),
            _ => bail!("on {}: {}", self.destination, words(&output)),
        }
    }

    async fn run(&self, command: &str, input: &[u8]) -> Result<Output> {
        let mut child = Command::new("ssh")
            .args(&self.options)
            .args(["-T", "--", &self.destination, command])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context("can't run ssh; install an OpenSSH client")?;
        let stdin = child.stdin.take();
        // If the other side stops reading, its own words say why.
        let feed = async { stdin?.write_all(input).await.ok() };
        let (_, stdout, stderr) =
            tokio::join!(feed, drain(child.stdout.take()), drain(child.stderr.take()));
        let output = Output { status: child.wait().await?, stdout, stderr };
        if output.status.code() == Some(SSH_FAILED) {
            return Err(
                Lost(format!("ssh to {} failed: {}", self.destination, words(&output))).into()
            );
        }
        Ok(output)
    }
}

impl Drop for Ssh {
    fn drop(&mut self) {
        let socket = self.shared.path().join("ssh");
        if socket.exists() {
            let mut ssh = std::process::Command::new("ssh");
            let _ =
                ssh.arg("-S").arg(socket).args(["-O", "exit", "--", &self.destination]).output();
        }
    }
}

async fn drain(pipe: Option<impl AsyncRead + Unpin>) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        let _ = pipe.take(MAX_ANSWER_BYTES).read_to_end(&mut bytes).await;
    }
    bytes
}

fn words(output: &Output) -> String {
    let said = text::decode(&output.stderr);
    let lines: Vec<&str> =
        said.trim().lines().map(|line| line.trim_start_matches("error: ")).collect();
    if lines.is_empty() { output.status.to_string() } else { text::ending(&lines.join("\n"), 4000) }
}
