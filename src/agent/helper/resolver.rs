//! podman copies the host's `resolv.conf` into a container when it starts, and aardvark-dns before
//! 1.17 reads it only when it is signalled. This brings both up to date, with no restart.

use crate::sys::text;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::Path;

pub(crate) const FILE: &str = "/etc/resolv.conf";
/// The domain of a container's siblings.
const PODMAN_DOMAIN: &str = "dns.podman";

/// The host's settings without comments, or none while it has no name server.
pub(crate) fn settings() -> Option<String> {
    let file = text::read_leniently(Path::new(FILE)).ok()?;
    let lines = file.lines().map(str::trim).filter(|line| line.starts_with(char::is_alphabetic));
    let settings: String = lines.flat_map(|line| [line, "\n"]).collect();
    let has_server = values(&settings, "nameserver").next().is_some();
    has_server.then_some(settings)
}

fn values<'a>(file: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    let lines = file.lines().map(str::split_whitespace);
    lines.filter_map(move |mut words| (words.next()? == key).then_some(words)).flatten()
}

pub(crate) fn servers(file: &str) -> impl Iterator<Item = IpAddr> {
    values(file, "nameserver").filter_map(|word| word.parse().ok())
}

/// For a container on bridges: podman's own server, or without one, those of the host that it can reach.
/// With both, musl would ask all at once, and might take the host's word that a sibling doesn't exist.
fn bridged(old: &str, host: &str, gateways: &[IpAddr]) -> Option<String> {
    let mut chosen: Vec<_> = servers(old).filter(|server| gateways.contains(server)).collect();
    if chosen.is_empty() {
        chosen.extend(servers(host).filter(|server| server.is_ipv4() && !server.is_loopback()));
    }
    let servers: String = chosen.iter().map(|one| format!("nameserver {one}\n")).collect();
    let own = values(old, "search").filter(|domain| *domain == PODMAN_DOMAIN);
    let search: Vec<_> = own.chain(values(host, "search")).chain(values(host, "domain")).collect();
    let line = |key, words: Vec<&str>| match words.is_empty() {
        true => String::new(),
        false => format!("{key} {}\n", words.join(" ")),
    };
    let options = line("options", values(host, "options").collect());
    (!servers.is_empty()).then(|| line("search", search) + &servers + &options)
}

/// The lines that start with one of `own` are the spec's, and stay.
pub(super) fn refresh(file: &Path, gateways: Option<&[IpAddr]>, own: &[String]) -> io::Result<()> {
    let Some(host) = settings() else { return Ok(()) };
    let old = text::read_leniently(file)?;
    let new = match gateways {
        Some(gateways) => {
            super::aardvark::reload();
            bridged(&old, &host, gateways)
        }
        None => Some(host),
    };
    let is_own = |line: &&str| own.iter().any(|key| line.starts_with(key));
    let new = new.map(|new| {
        let hosts = new.split_inclusive('\n').filter(|line| !is_own(line));
        hosts.chain(old.split_inclusive('\n').filter(is_own)).collect::<String>()
    });
    let Some(new) = new.filter(|new| *new != old) else { return Ok(()) };
    // In place, since it is mounted, and never empty on the way.
    let mut file = OpenOptions::new().write(true).open(file)?;
    file.write_all(new.as_bytes())?;
    file.set_len(new.len() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bridged_container_keeps_podmans_server_or_else_gets_the_hosts_that_it_can_reach() {
        let old = "search dns.podman old\nnameserver 10.89.0.1\nnameserver 8.8.8.8\n";
        let host = "domain lan\nnameserver 127.0.0.53\nnameserver\t192.0.2.1\noptions ndots:2\n";
        assert_eq!(
            bridged(old, host, &["10.89.0.1".parse().unwrap()]).unwrap(),
            "search dns.podman lan\nnameserver 10.89.0.1\noptions ndots:2\n"
        );
        assert!(bridged(old, host, &[]).unwrap().contains("lan\nnameserver 192.0.2.1\noptions"));
        assert_eq!(bridged(old, "nameserver 127.0.0.53\n", &[]), None);
    }
}
