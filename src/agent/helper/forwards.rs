//! podman's rules that pass a published port on to a container. One outlives its container if podman
//! is killed during a start, or a saved firewall is loaded, and then comes before the live one.

use super::iptables::run;
use crate::protocol::spec::{MAX_RANGE, Port};
use serde::{Deserialize, Serialize};
use std::io;
use std::net::Ipv4Addr;

/// A rule that passes a published port on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Forward {
    pub port: Port,
    pub to: Ipv4Addr,
}

impl Forward {
    /// Whether it takes a port of the container at `addresses`, and leads elsewhere.
    pub fn leads_astray(&self, ports: &[Port], addresses: &[Ipv4Addr]) -> bool {
        let shift = |port: &Port| port.host.map(|host| host.wrapping_sub(port.container));
        let mut taken = ports.iter().filter(|port| port.clashes_with(&self.port)).peekable();
        taken.peek().is_some()
            && !(addresses.contains(&self.to) && taken.any(|port| shift(port) == shift(&self.port)))
    }
}

/// With the program and the arguments that remove it.
pub(super) type Rule = (Forward, &'static str, String);

/// The word after `name`.
fn value<'a>(rule: &'a str, name: &str) -> Option<&'a str> {
    rule.split_whitespace().skip_while(|word| *word != name).nth(1)
}

fn forward(ip: Option<&str>, transport: &str, host: &str, to: &str) -> Option<Forward> {
    let (to, container) = to.split_once(':')?;
    let (first, last) = host.split_once(':').unwrap_or((host, host));
    let (ip, container) =
        (ip.unwrap_or("0.0.0.0").split('/').next()?, container.split('-').next()?);
    let port: Port = format!("{ip}:{first}:{container}/{transport}").parse().ok()?;
    let count = last.parse::<u16>().ok()?.checked_sub(port.host?)? + 1;
    // podman joins ranges that touch.
    Some(Forward { port: Port { count: count.min(MAX_RANGE), ..port }, to: to.parse().ok()? })
}

fn of_iptables(line: &str) -> Option<Rule> {
    let rule = line.strip_prefix("-A ")?;
    ["NETAVARK-DN-", "CNI-DN-"].iter().find(|chain| rule.starts_with(**chain))?;
    let get = |name| value(rule, name);
    let forward = forward(get("-d"), get("-p")?, get("--dport")?, get("--to-destination")?)?;
    Some((forward, "iptables", format!("-w 10 -t nat -D {rule}")))
}

fn of_nft(chain: &str, line: &str) -> Option<Rule> {
    // Another chain leads port 53 to an aardvark-dns that listens elsewhere.
    let get = |name| value(line, name).filter(|_| chain.starts_with("nv_"));
    let transport = get("udp").map_or("tcp", |_| "udp");
    let forward = forward(get("daddr"), transport, get("dport")?, get("to")?)?;
    Some((forward, "nft", format!("delete rule inet netavark {chain} handle {}", get("handle")?)))
}

/// Out of what `iptables-save` and `nft` print.
pub(super) fn parse(saved: &str, netavark: &str) -> Vec<Rule> {
    let mut all: Vec<_> = saved.lines().filter_map(of_iptables).collect();
    let mut chain = "";
    for line in netavark.lines() {
        chain = value(line, "chain").unwrap_or(chain);
        all.extend(of_nft(chain, line));
    }
    all
}

/// Removes those that lead a container's ports elsewhere, and tells whether there were any.
pub(super) fn remove_astray(
    rules: &[Rule],
    ports: &[Port],
    addresses: &[Ipv4Addr],
) -> io::Result<bool> {
    let mut astray = rules.iter().filter(|(one, ..)| one.leads_astray(ports, addresses));
    astray.try_fold(false, |_, (_, program, removal)| run(program, removal).map(|_| true))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED: &str = "\
-A NETAVARK-DN-91 -p tcp -m tcp --dport 8080 -j DNAT --to-destination 10.89.0.2:80
-A NETAVARK-DN-91 -p tcp -m tcp --dport 8080 -j DNAT --to-destination 10.89.0.3:81
-A NETAVARK-DN-91 -p tcp -m tcp --dport 8080 -j DNAT --to-destination 10.89.0.3:80
-A NETAVARK-DN-91 -p tcp -m tcp --dport 9081 -j DNAT --to-destination 10.89.0.4:80
-A NETAVARK-DN-91 -d 192.0.2.2/32 -p udp -m udp --dport 9080:9081 -j DNAT --to-destination 10.89.0.3:90-91/9080
-A MINE -p tcp -m tcp --dport 8080 -j DNAT --to-destination 192.0.2.9:80";
    const NFT: &str = "\tchain nv_57_dnat { # handle 27
\t\tip daddr 192.0.2.2 udp dport 9081 dnat ip to 10.89.0.2:91 # handle 31
\t\tip daddr 192.0.2.3 udp dport 9081 dnat ip to 10.89.0.5:91 # handle 32
\tchain NETAVARK-HOSTPORT-DNAT { # handle 6
\t\tip daddr 192.0.2.2 udp dport 9081 dnat ip to 10.89.0.1:1153 # handle 33";

    #[test]
    fn only_podmans_rules_that_lead_the_same_port_elsewhere_are_removed() {
        let ports = ["8080:80", "192.0.2.2:9080-9081:90-91/udp"].map(|port| port.parse().unwrap());
        let mut rules = parse(SAVED, NFT);
        rules.retain(|(one, ..)| one.leads_astray(&ports, &["10.89.0.3".parse().unwrap()]));
        let rule = |index| SAVED.lines().nth(index).unwrap().replace("-A ", "-w 10 -t nat -D ");
        assert_eq!(
            Vec::from_iter(rules.into_iter().map(|(.., removal)| removal)),
            [rule(0), rule(1), "delete rule inet netavark nv_57_dnat handle 31".into()]
        );
    }
}
