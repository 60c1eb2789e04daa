//! Has systemd run the new agent, and judges it.

use super::verify::Warrant;
use crate::agent::systemd::systemctl;
use crate::agent::upgrade::handover::CONFIRMED;
use crate::config::Source;
use humantime::format_duration;
use rustix::fs::MemfdFlags;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

const UNIT: &str = "fleet-agent.service";
const POLL: Duration = Duration::from_millis(500);
const INTRODUCTION: Duration = Duration::from_secs(30);

/// What it prints, if it succeeds in time.
fn ask(program: &mut Command, input: &[u8]) -> io::Result<String> {
    // A pipe would hold us up if the program didn't read it.
    let mut file = File::from(rustix::fs::memfd_create("input", MemfdFlags::CLOEXEC)?);
    file.write_all(input).and_then(|()| file.rewind())?;
    let mut child = program.stdin(file).stdout(Stdio::piped()).spawn()?;
    let (deadline, mut answer) = (Instant::now() + INTRODUCTION, String::new());
    while child.try_wait()?.is_none() && Instant::now() < deadline {
        sleep(POLL / 10);
    }
    let _ = child.kill();
    match (child.wait()?, child.stdout) {
        (status, Some(stdout)) if status.success() => {
            stdout.take(100).read_to_string(&mut answer).map(|_| answer)
        }
        (status, _) => Err(io::Error::other(status.to_string())),
    }
}

/// Whether the program runs here at all, is the version that it was sent as, and could be upgraded in turn.
pub(super) fn introduce(
    program: &Path,
    version: &str,
    source: &Source,
    request: &[u8],
) -> Result<(), String> {
    let answer = ask(Command::new(program).arg("--version"), b"")
        .map_err(|error| format!("does not run on this device: {error}"))?;
    if answer.trim().strip_prefix("fleet-agent ") != Some(version) {
        return Err(format!("is not what its package's name says, but {}", answer.trim()));
    }
    let rehearsal = ask(
        Command::new(program)
            .args(["install-upgrade", "--rehearse", "--config"])
            .arg(source.path()),
        request,
    );
    rehearsal.map(drop).map_err(|error| {
        format!(
            "could not check an upgrade itself ({error}); see `journalctl -u fleet-agent-upgrade`"
        )
    })
}

/// The agent's unit pulls the watcher in, but that unit may be what a release breaks.
pub(super) fn watch_at_boot(on: bool) -> io::Result<()> {
    systemctl(&[if on { "enable" } else { "disable" }, "--quiet", "fleet-agent-upgrade.path"])?;
    rustix::fs::sync();
    Ok(())
}

/// Starts it with a clean record, and without the last run's confirmation.
pub(super) fn restart() -> io::Result<()> {
    systemctl(&["daemon-reload"])?;
    // Both fail for a unit whose file is broken, and then starting it says so.
    let _ = systemctl(&["stop", UNIT]);
    let _ = systemctl(&["reset-failed", UNIT]);
    let _ = std::fs::remove_file(CONFIRMED);
    systemctl(&["start", "--no-block", UNIT]).map(drop)
}

/// Passes an agent that reaches NATS in time, and then stays connected for the probation.
pub(super) fn watch(Warrant { connect_within, probation, .. }: &Warrant) -> Result<(), String> {
    let (mut deadline, mut confirmed_at, mut ending) =
        (Instant::now() + *connect_within, None, String::new());
    let last_chance = Instant::now() + (*connect_within + *probation) * 3;
    loop {
        sleep(POLL);
        let shown =
            systemctl(&["show", "--property=Result,NRestarts,StatusText,ExecMainStatus", UNIT])
                .unwrap_or_default();
        let property = |name| {
            shown
                .lines()
                .find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
                .unwrap_or_default()
        };
        let status = Some(property("StatusText"))
            .filter(|text| !text.is_empty())
            .map(|text| format!(": {text}"))
            .unwrap_or_default();
        match (property("Result"), property("NRestarts")) {
            ("success" | "", "0" | "") => {}
            ("success", _) => return Err("exited".into()),
            ("exit-code", _) => {
                return Err(format!("exited with code {}{status}", property("ExecMainStatus")));
            }
            ("signal" | "core-dump", _) => {
                return Err(format!("was killed by signal {}", property("ExecMainStatus")));
            }
            (result, _) => return Err(format!("failed to run ({result}){status}")),
        }
        ending = if status.is_empty() { ending } else { status };
        match (Path::new(CONFIRMED).exists(), confirmed_at) {
            (true, None) => confirmed_at = Some(Instant::now()),
            (true, Some(since)) if since.elapsed() >= *probation => return Ok(()),
            (false, _) if Instant::now() > last_chance => {
                return Err(format!("kept losing NATS{ending}"));
            }
            // It has lost NATS, or someone has restarted it.
            (false, Some(_)) => (deadline, confirmed_at) = (Instant::now() + *connect_within, None),
            (false, None) if Instant::now() > deadline => {
                return Err(format!(
                    "did not reach NATS within {}{ending}",
                    format_duration(*connect_within)
                ));
            }
            _ => {}
        }
    }
}
