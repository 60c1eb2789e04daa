//! Published ports: `[[IP:]HOST:]CONTAINER[/udp]`, where either number may be a range.

use super::values::travels_as_text;
use crate::sys::text::quote;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

/// The podman process that watches a container holds a socket for each port.
pub(crate) const MAX_RANGE: u16 = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    /// All of the device's addresses unless given.
    pub ip: Option<IpAddr>,
    /// Chosen on the device unless given.
    pub host: Option<u16>,
    pub container: u16,
    /// How many in a row.
    pub count: u16,
    pub transport: Transport,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    Tcp,
    Udp,
}

travels_as_text!(Port);

impl Port {
    /// Whether the two ask for one port of the device.
    pub fn clashes_with(&self, other: &Self) -> bool {
        let (Some(ours), Some(theirs)) = (self.host, other.host) else { return false };
        let everywhere = |port: &Self| port.ip.is_none_or(|ip| ip.is_unspecified());
        self.transport == other.transport
            && (self.ip == other.ip || everywhere(self) || everywhere(other))
            && if ours < theirs { theirs - ours < self.count } else { ours - theirs < other.count }
    }

    /// Whether this publishes the container's TCP `port`, on any port of the device.
    pub fn publishes(&self, port: u16) -> bool {
        Self { host: Some(1), ..*self }.host_port_of(port).is_some()
    }

    /// Where the container's TCP `port` is on the device, if this publishes it.
    pub fn host_port_of(&self, port: u16) -> Option<u16> {
        let offset = port.checked_sub(self.container).filter(|offset| *offset < self.count)?;
        self.host.filter(|_| self.transport == Transport::Tcp)?.checked_add(offset)
    }
}

/// The first port and how many.
fn range(given: &str) -> Option<(u16, u16)> {
    let (first, last) = given.split_once('-').unwrap_or((given, given));
    let first = first.parse().ok().filter(|first| *first > 0)?;
    Some((first, last.parse::<u16>().ok()?.checked_sub(first)? + 1))
}

impl FromStr for Port {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let bad = |fix: &str| format!("{} is not a port to publish; {fix}", quote(given));
        let malformed = || {
            bad("write \"8080:80\", or \"80\" for an automatic host port, with numbers up to 65535")
        };
        let (ports, transport) = match given.rsplit_once('/') {
            None => (given, Transport::Tcp),
            Some((ports, name)) if name.eq_ignore_ascii_case("tcp") => (ports, Transport::Tcp),
            Some((ports, name)) if name.eq_ignore_ascii_case("udp") => (ports, Transport::Udp),
            Some(_) => return Err(bad("end it with /tcp or /udp")),
        };
        let mut parts = ports.rsplitn(3, ':');
        let (container, count) = parts.next().and_then(range).ok_or_else(malformed)?;
        let host = parts.next().filter(|host| !matches!(*host, "" | "0" | "auto"));
        let host = host.map(|host| range(host).ok_or_else(malformed)).transpose()?;
        let ip = parts.next().map(|ip| ip.trim_matches(['[', ']']).parse());
        let ip = ip.transpose().map_err(|_| bad("the first of three parts is an IP address"))?;
        if host.is_some_and(|(_, length)| length != count) {
            return Err(bad("both ranges must be as long"));
        } else if count > MAX_RANGE {
            return Err(bad(&format!("a range has at most {MAX_RANGE}; use the host's network")));
        }
        Ok(Self { ip, host: host.map(|(first, _)| first), container, count, transport })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let range = |first: u16| match self.count {
            0 | 1 => first.to_string(),
            count => format!("{first}-{}", first.saturating_add(count - 1)),
        };
        match self.ip {
            Some(IpAddr::V4(ip)) => write!(f, "{ip}:")?,
            Some(IpAddr::V6(ip)) => write!(f, "[{ip}]:")?,
            None => {}
        }
        if self.ip.is_some() || self.host.is_some() {
            write!(f, "{}:", self.host.map(range).unwrap_or_default())?;
        }
        let suffix = if self.transport == Transport::Udp { "/udp" } else { "" };
        write!(f, "{}{suffix}", range(self.container))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn port(given: &str) -> Port {
        given.parse().unwrap()
    }

    #[test]
    fn every_form_has_one_spelling() {
        for (given, canonical) in [
            ("8080:80/tcp", "8080:80"),
            ("auto:80", "80"),
            ("127.0.0.1::80/UDP", "127.0.0.1::80/udp"),
            ("::1:81:80", "[::1]:81:80"),
            ("9000-9002:80-82", "9000-9002:80-82"),
        ] {
            assert_eq!(port(given).to_string(), canonical);
        }
        for bad in ["", "0", "70000:80", "80:http", "1-3:80", "9-1", "a:1:1", "80/icmp", "1-65535"]
        {
            assert!(bad.parse::<Port>().is_err(), "{bad}");
        }
    }

    #[test]
    fn ports_clash_only_on_the_same_number_address_and_transport() {
        assert!(port("80-89:80-89").clashes_with(&port("127.0.0.1:89:1")));
        for other in ["90:1", "79:1", "85:1/udp", "85", "127.0.0.2:85:1"] {
            assert!(!port("127.0.0.1:80-89:80-89").clashes_with(&port(other)), "{other}");
        }
    }

    proptest! {
        #[test]
        fn whatever_parses_reads_back_the_same(given in "(::1:)?[0-9:-]{0,12}(/udp)?") {
            if let Ok(port) = given.parse::<Port>() {
                prop_assert_eq!(port.to_string().parse(), Ok(port));
            }
        }
    }
}
