//! aardvark-dns, which gives containers each other's names and the world's.

use crate::sys::{alarm, kernel, text};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

/// It has a file for each network, with a line for each container: `ID IPV4 IPV6 NAME,ALIASES`.
pub(super) const FOLDER: &str = "/run/containers/networks/aardvark-dns";
const PID: &str = "/run/containers/networks/aardvark-dns/aardvark.pid";
/// netavark holds it while it adds to those.
const LOCK: &str = "/run/containers/networks/aardvark.lock";
const DRAFT: &str = "/run/containers/networks/fleet-agent.new";

fn server() -> Option<Pid> {
    super::process(&kernel::read_value(PID)?, "aardvark-dns", FOLDER)
}

pub(super) fn reload() {
    // If it has just ended, the next one reads the files anyway.
    let _ = server().map(|server| kill_process(server, Signal::HUP));
}

/// It has died if it left its id behind.
pub(super) fn watch() -> io::Result<(bool, OwnedFd)> {
    let is_dead = || server().is_none() && kernel::read_value(PID).is_some();
    // A new one may not have written its id yet.
    (0..20).take_while(|_| is_dead()).for_each(|_| std::thread::sleep(Duration::from_millis(100)));
    let next = alarm::on_paths(&[PID])?;
    Ok(match server() {
        Some(server) => (false, pidfd_open(server, PidfdFlags::empty()).unwrap_or(next)),
        None => (kernel::read_value(PID).is_some(), next),
    })
}

fn networks() -> impl Iterator<Item = (PathBuf, String)> {
    let files = std::fs::read_dir(FOLDER).into_iter().flatten().flatten().map(|one| one.path());
    files.filter_map(|path| text::read_leniently(&path).ok().map(|lines| (path, lines)))
}

/// Its file would otherwise give the next network of that name the old gateway.
pub(super) fn forget(network: &str) {
    // An internal one's is marked.
    let is_its = |name: &OsStr| name.to_string_lossy().trim_end_matches("%int") == network;
    for (path, _) in networks().filter(|(path, _)| path.file_name().is_some_and(is_its)) {
        let _ = std::fs::remove_file(path);
        reload();
    }
}

/// The lines that a start which broke off left behind, each with the address in that container's last.
fn twins(network: &str) -> impl Iterator<Item = (&str, Ipv4Addr)> {
    /// Without its end, which differs between versions.
    fn name(line: &str) -> Option<&str> {
        Some(line.split(' ').nth(3)?.split(',').next()?.rsplit_once('.')?.0)
    }
    network.lines().enumerate().filter_map(move |(at, line)| {
        let own = Some(name(line)?);
        let later = network.lines().skip(at + 1).filter(|other| name(other) == own).last();
        Some((line, later.filter(|later| *later != line)?.split([' ', ',']).nth(1)?.parse().ok()?))
    })
}

/// The addresses of containers whose names lead to another address too.
pub(super) fn twinned() -> Vec<Ipv4Addr> {
    networks().flat_map(|(_, lines)| Vec::from_iter(twins(&lines).map(|(_, live)| live))).collect()
}

/// Those of the container at `addresses`. Tells whether there were any.
pub(super) fn drop_twins(addresses: &[Ipv4Addr]) -> io::Result<bool> {
    if !twinned().iter().any(|live| addresses.contains(live)) {
        return Ok(false);
    }
    let turn = File::open(LOCK)?;
    turn.lock()?;
    for (path, lines) in networks() {
        let stale = Vec::from_iter(twins(&lines).filter(|(_, live)| addresses.contains(live)));
        if !stale.is_empty() {
            let kept = lines.lines().filter(|line| stale.iter().all(|(stale, _)| stale != line));
            std::fs::write(DRAFT, kept.flat_map(|line| [line, "\n"]).collect::<String>())?;
            std::fs::rename(DRAFT, path)?;
        }
    }
    reload();
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_share_an_alias_and_only_a_containers_own_name_makes_a_twin() {
        let lines = [
            "10.89.0.1",
            "a 10.89.0.2  web.0.v1,web",
            "b 10.89.0.3  web.1.v1,web",
            "c 10.89.0.4  web.0.v2,web",
        ];
        assert_eq!(Vec::from_iter(twins(&lines.join("\n"))), [(lines[1], [10, 89, 0, 4].into())]);
    }
}
