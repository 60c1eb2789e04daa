//! Reads which of podman's rules the host's firewall still has, and adds those that isolate a bridge.

use super::forwards::{self, Forward};
use super::iptables::run;
use crate::sys::gather::Gather;
use crate::sys::{kernel, netlink};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;

/// NFNLGRP_NFTABLES, as a mask.
const RULE_CHANGES: u32 = 1 << 6;
/// In the `mangle` table, which is passed before any rule of podman's accepts a packet.
const CHAIN: &str = "FLEET-AGENT-ISOLATED";
/// Answers and published ports pass.
const ISOLATION: [&str; 2] =
    ["-m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j RETURN", "-i podman+ -o podman+ -j DROP"];

/// The subnets and addresses that the firewall's rules name, by what the rules are for.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Firewall {
    pub masqueraded: BTreeSet<String>,
    pub published: BTreeSet<String>,
    /// None while it forwards everything.
    pub admitted: Option<BTreeSet<String>>,
    /// Bridges.
    pub isolated: BTreeSet<String>,
    /// podman's own, unless firewalld keeps them.
    pub forwards: Vec<Forward>,
}

/// Whether the agent could have named it.
pub(super) fn is_own_bridge(name: &str) -> bool {
    name.strip_prefix("podman")
        .is_some_and(|rest| rest.len() == 9 && rest.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// None where the legacy tables are in use, which tell of no change.
pub(super) fn alarm() -> Option<OwnedFd> {
    let alarm = netlink::subscribe(Some(rustix::net::netlink::NETFILTER), RULE_CHANGES).ok();
    alarm.filter(|_| !has_legacy_tables())
}

fn has_legacy_tables() -> bool {
    kernel::read_value("/proc/net/ip_tables_names").is_some()
}

/// The rules as they are printed.
pub(super) struct Rules {
    saved: String,
    netavark: String,
    firewalld: String,
}

/// None if no program here can tell.
pub(super) fn read() -> io::Result<Option<Rules>> {
    // A table may go between two commands.
    read_once().or_else(|_| read_once())
}

fn read_once() -> io::Result<Option<Rules>> {
    let if_installed = |program, arguments| match run(program, arguments) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        // The kernel may have no others.
        Err(_) if program == "nft" && has_legacy_tables() => Ok(None),
        said => said.map(Some),
    };
    let (saved, tables) = (if_installed("iptables-save", "")?, if_installed("nft", "list tables")?);
    let list = |table| match tables.iter().flat_map(|all| all.lines()).any(|one| one == table) {
        true => run("nft", &format!("--terse --handle list {table}")),
        false => Ok(String::new()),
    };
    let (netavark, firewalld) = (list("table inet netavark")?, list("table inet firewalld")?);
    let can_tell = saved.is_some() || tables.is_some();
    Ok(can_tell.then(|| Rules { saved: saved.unwrap_or_default(), netavark, firewalld }))
}

impl Rules {
    pub(super) fn forwards(&self) -> Vec<forwards::Rule> {
        forwards::parse(&self.saved, &self.netavark)
    }

    pub(super) fn facts(&self) -> Firewall {
        let forwards = self.forwards().into_iter().map(|(forward, ..)| forward).collect();
        Firewall {
            forwards,
            ..parse(&self.saved, &format!("{}\n{}", self.netavark, self.firewalld))
        }
    }
}

/// The rules of a table that a packet can come to from `root`, out of what `iptables-save` prints.
fn reachable<'a>(saved: &'a str, table: &str, root: &'a str) -> Vec<&'a str> {
    let lines =
        saved.lines().skip_while(|line| *line != table).take_while(|line| *line != "COMMIT");
    let rules: Vec<_> =
        lines.filter_map(|line| line.strip_prefix("-A ")?.split_once(' ')).collect();
    let (mut chains, mut found, mut next) = (vec![root], Vec::new(), 0);
    while let Some(chain) = chains.get(next).copied() {
        for (_, rule) in rules.iter().filter(|(name, _)| *name == chain) {
            let target = rule.split(' ').skip_while(|word| !["-j", "-g"].contains(word)).nth(1);
            chains.extend(target.filter(|target| !chains.contains(target)));
            found.push(*rule);
        }
        next += 1;
    }
    found
}

/// The IPv4 subnets and addresses that rules name.
fn named(rules: &[&str]) -> BTreeSet<String> {
    let words = rules.iter().flat_map(|rule| rule.split([' ', ':', ',', '\n', '\t']));
    let is_address =
        |word: &&str| word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.');
    words.filter(is_address).map(|word| word.trim_end_matches("/32").to_owned()).gather()
}

fn parse(saved: &str, nft: &str) -> Firewall {
    let with_nft = |table, root| named(&[reachable(saved, table, root), vec![nft]].concat());
    let drops = |rule: &&str| rule.contains("-j DROP") || rule.contains("-j REJECT");
    let is_closed = saved.contains("\n:FORWARD DROP")
        || reachable(saved, "*filter", "FORWARD")
            .iter()
            .any(|rule| drops(rule) && rule.starts_with("-j"));
    let isolating = reachable(saved, "*mangle", "FORWARD");
    let is_whole = ISOLATION.iter().all(|rule| isolating.contains(rule));
    let bridges =
        isolating.iter().flat_map(|rule| rule.split(' ')).filter(|word| is_own_bridge(word));
    let has_jumps =
        |bridge: &&str| jumps(bridge).iter().all(|jump| isolating.contains(&jump.as_str()));
    Firewall {
        masqueraded: with_nft("*nat", "POSTROUTING"),
        published: with_nft("*nat", "PREROUTING"),
        admitted: is_closed.then(|| with_nft("*filter", "FORWARD")),
        isolated: bridges.filter(|bridge| is_whole && has_jumps(bridge)).map(Into::into).gather(),
        forwards: Vec::new(),
    }
}

/// For what enters the bridge, and what leaves it.
fn jumps(bridge: &str) -> [String; 2] {
    [
        format!("! -i {bridge} -o {bridge} -j {CHAIN}"),
        format!("-i {bridge} ! -o {bridge} -j {CHAIN}"),
    ]
}

/// Tells whether any rule was missing.
pub(super) fn isolate(bridge: &str, ipv6: bool) -> io::Result<bool> {
    super::require(is_own_bridge(bridge))?;
    let program = if ipv6 { "ip6tables" } else { "iptables" };
    let mangle = |verb, rule: &str| run(program, &format!("-w 10 -t mangle {verb} {rule}"));
    // It fails if the chain is there.
    let _ = mangle("-N", CHAIN);
    let [pass, refuse] = ISOLATION.map(|rule| format!("{CHAIN} {rule}"));
    let [entering, leaving] = jumps(bridge).map(|jump| format!("FORWARD {jump}"));
    let mut was_missing = false;
    for (verb, rule) in [("-I", pass), ("-A", refuse), ("-I", entering), ("-I", leaving)] {
        if mangle("-C", &rule).is_err() {
            mangle(verb, &rule)?;
            was_missing = true;
        }
    }
    Ok(was_missing)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED: &str = "*filter
:FORWARD ACCEPT [0:0]
-A FORWARD -j NETAVARK_FORWARD
-A NETAVARK_FORWARD -s 10.89.0.0/24 -j ACCEPT
COMMIT
*nat
-A PREROUTING -m addrtype --dst-type LOCAL -j NETAVARK-HOSTPORT-DNAT
-A POSTROUTING -s 10.89.0.0/24 -j NETAVARK-9171
-A NETAVARK-DN-9171 -p tcp -m tcp --dport 8080 -j DNAT --to-destination 10.89.0.9:80
-A NETAVARK-HOSTPORT-DNAT -p tcp -m tcp --dport 8080 -j NETAVARK-DN-9171
COMMIT";

    #[test]
    fn a_rule_counts_only_while_a_packet_can_come_to_it() {
        let whole = parse(SAVED, "");
        assert!(
            whole.published.contains("10.89.0.9") && whole.masqueraded.contains("10.89.0.0/24")
        );
        assert_eq!(whole.admitted, None);
        let cut = parse(&SAVED.replace("-A PREROUTING", "#").replace("-A POSTROUTING", "#"), "");
        assert!(cut.published.is_empty() && cut.masqueraded.is_empty());
        let closed = SAVED.replace("FORWARD ACCEPT", "FORWARD DROP");
        assert!(parse(&closed, "").admitted.unwrap().contains("10.89.0.0/24"));
        assert!(parse(&closed.replace("-A FORWARD", "#"), "").admitted.unwrap().is_empty());
    }

    #[test]
    fn rules_of_netavarks_nftables_driver_count_too() {
        let rules =
            parse("", "ip saddr 10.89.0.0/24 jump nv_1\n\ttcp dport 80 dnat ip to 10.89.0.9:80");
        assert!(
            rules.published.contains("10.89.0.9") && rules.masqueraded.contains("10.89.0.0/24")
        );
    }
}
