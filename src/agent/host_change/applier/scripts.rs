//! Runs a program for a limited time, and keeps the end of what it prints.

use crate::protocol::spec::Host;
use crate::sys::text;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

const KEPT_BYTES: usize = 4096;
const QUOTED_BYTES: usize = 300;

/// The status is none if time ran out. A program that it leaves behind may keep its output open, so
/// the end of that is not waited for.
fn execute(command: &mut Command, limit: Duration) -> io::Result<(Option<ExitStatus>, String)> {
    let (mut output, writer) = io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let mut child = command.current_dir("/").process_group(0).spawn()?;
    let (deadline, mut kept, mut piece) = (Instant::now() + limit, Vec::new(), vec![0; 64 * 1024]);
    loop {
        let status = child.try_wait()?;
        let pause = Timespec { tv_sec: 0, tv_nsec: if status.is_some() { 0 } else { 20_000_000 } };
        if poll(&mut [PollFd::new(&output, PollFlags::IN)], Some(&pause))
            .is_ok_and(|ready| ready > 0)
        {
            let length = output.read(&mut piece)?;
            kept.extend(&piece[..length]);
            kept.drain(..kept.len().saturating_sub(KEPT_BYTES));
        }
        if status.is_none() && Instant::now() > deadline {
            kill_process_group(Pid::from_child(&child), Signal::KILL)?;
            child.wait()?;
        } else if status.is_none() {
            continue;
        }
        return Ok((status, String::from_utf8_lossy(&kept).into()));
    }
}

/// Gives what it printed.
fn succeed(name: &str, command: &mut Command, limit: Duration) -> Result<String, String> {
    let (status, output) =
        execute(command, limit).map_err(|error| format!("can't start {name}: {error}"))?;
    let what = match status.map(|status| status.code()) {
        Some(Some(0)) => return Ok(output),
        Some(Some(code)) => format!("exited with code {code}"),
        Some(None) => "was killed".into(),
        None => "did not end within `confirm_within`".into(),
    };
    Err(match text::last_words(&output, QUOTED_BYTES) {
        none if none.is_empty() => format!("{name} {what}"),
        output => format!("{name} {what}: {output}"),
    })
}

pub(super) fn run(name: &str, script: &str, host: &Host, limit: Duration) -> Result<(), String> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-ec", script]).env("HOME", "/root").envs(&host.env);
    succeed(name, &mut shell, limit).map(drop)
}

pub(super) fn systemctl(args: &[&str], limit: Duration) -> Result<String, String> {
    succeed(&format!("systemctl {}", args.join(" ")), Command::new("systemctl").args(args), limit)
}
