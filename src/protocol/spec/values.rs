//! A spec's small values. Each travels as the text that a manifest would hold.

use crate::protocol::names::checked_name;
use crate::sys::text::{self, quote};
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

/// Lets a type travel as its `Display` text.
macro_rules! travels_as_text {
    ($($name:ident),*) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(&self.to_string())
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}
pub(super) use travels_as_text;

travels_as_text!(Span, Size, Cpus, Limit, Subnet, Capability);

/// At most a week.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span(pub Duration);

impl Span {
    pub fn or(given: Option<Self>, seconds: u64) -> Duration {
        given.map_or(Duration::from_secs(seconds), |span| span.0)
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        match text::duration(given)? {
            span if span <= Duration::from_hours(7 * 24) => Ok(Self(span)),
            _ => Err(format!("{} is too long; the limit is 7 days", quote(given))),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// Bytes. As in Docker, `m`, `MB` and `MiB` all mean 2^20.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size(pub u64);

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

impl FromStr for Size {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let (number, unit) = given.split_at(given.find(char::is_alphabetic).unwrap_or(given.len()));
        let unit = unit.to_ascii_lowercase();
        let unit = unit.strip_suffix('b').unwrap_or(&unit);
        let power = ["", "k", "m", "g", "t"]
            .iter()
            .position(|letter| unit.strip_suffix('i').unwrap_or(unit) == *letter);
        let bytes = power.zip(number.trim().parse::<f64>().ok());
        let bytes = bytes.map(|(power, number)| number * (1u64 << (10 * power)) as f64);
        match bytes.filter(|bytes| (1.0..1e15).contains(bytes)) {
            Some(bytes) => Ok(Self(bytes as u64)),
            None => Err(format!("{} is not a size; write it like \"256MiB\"", quote(given))),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.trailing_zeros() as usize / 10).min(UNITS.len() - 1);
        write!(f, "{}{}", self.0 >> (10 * power), UNITS[power])
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cpus {
    pub thousandths: u32,
}

impl FromStr for Cpus {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let (number, scale) = given.strip_suffix('m').map_or((given, 1000.0), |rest| (rest, 1.0));
        match number.parse::<f64>().map(|number| (number * scale).round()) {
            Ok(count @ 10.0..=1_024_000.0) => Ok(Self { thousandths: count as u32 }),
            _ => Err(format!("{} is not a number of CPUs; use 0.01 to 1024", quote(given))),
        }
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f64::from(self.thousandths) / 1000.0).fmt(f)
    }
}

/// A resource limit, `N` or `SOFT:HARD`. -1 is no limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limit {
    pub soft: u64,
    pub hard: u64,
}

impl FromStr for Limit {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let (soft, hard) = given.split_once(':').unwrap_or((given, given));
        let number =
            |text: &str| text.parse::<i64>().ok().filter(|n| *n >= -1).map(i64::cast_unsigned);
        match number(soft).zip(number(hard)) {
            Some((soft, hard)) if soft <= hard => Ok(Self { soft, hard }),
            _ => Err(format!("{} is not a limit; write a number, or \"SOFT:HARD\"", quote(given))),
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.soft.cast_signed(), self.hard.cast_signed())
    }
}

/// A private range only: a bridge's route would take a public one away from the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Subnet(pub ipnet::IpNet);

impl Subnet {
    pub(crate) fn is_private(net: ipnet::IpNet) -> bool {
        let private = |address| match address {
            IpAddr::V4(v4) => v4.is_private(),
            IpAddr::V6(v6) => v6.is_unique_local(),
        };
        private(net.network()) && private(net.broadcast())
    }
}

impl FromStr for Subnet {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        match given.parse::<ipnet::IpNet>() {
            Ok(net) if Self::is_private(net) => Ok(Self(net.trunc())),
            _ => {
                Err(format!("{} is not a private subnet, such as \"172.20.0.0/24\"", quote(given)))
            }
        }
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One of Linux's capabilities, without `CAP_`, or `ALL`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Capability(&'static str);

/// Docker's defaults, and two more that end at the container's own namespaces and limits.
const CONFINED: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID IPC_LOCK KILL MKNOD NET_ADMIN \
    NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_CHROOT";
const UNCONFINED: &str = "ALL AUDIT_CONTROL AUDIT_READ BLOCK_SUSPEND BPF CHECKPOINT_RESTORE \
    DAC_READ_SEARCH IPC_OWNER LEASE LINUX_IMMUTABLE MAC_ADMIN MAC_OVERRIDE NET_BROADCAST PERFMON \
    SYSLOG SYS_ADMIN SYS_BOOT SYS_MODULE SYS_NICE SYS_PACCT SYS_PTRACE SYS_RAWIO SYS_RESOURCE \
    SYS_TIME SYS_TTY_CONFIG WAKE_ALARM";

impl Capability {
    pub fn reaches_the_host(self) -> bool {
        !CONFINED.split(' ').any(|name| name == self.0)
    }
}

impl FromStr for Capability {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let upper = given.to_ascii_uppercase();
        let bare = upper.strip_prefix("CAP_").unwrap_or(&upper);
        let all: Vec<&str> = CONFINED.split(' ').chain(UNCONFINED.split(' ')).collect();
        let found = all.iter().copied().find(|name| *name == bare);
        found.map(Self).ok_or_else(|| text::not_one_of(bare, &all))
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

checked_name!(
    /// An absolute path in a container. It has no `..`, so it can be laid under a folder safely.
    ContainerPath,
    |given: &str| {
        let plain = |part: &str| !matches!(part, "" | "." | "..") && part.len() <= 240;
        match given.strip_prefix('/') {
            Some(rest) if rest.split('/').all(plain) && given.len() <= 1024 && !given.contains(char::is_control) => Ok(()),
            _ => Err(format!("{} is not a plain absolute path, such as \"/data\"", quote(given))),
        }
    }
);

impl ContainerPath {
    /// Reads a path that may have a closing or a doubled `/`.
    pub fn tidy(given: &str) -> Result<Self, String> {
        let parts = given.split('/').filter(|part| !matches!(*part, "" | "."));
        let tidied: String = parts.flat_map(|part| ["/", part]).collect();
        if given.starts_with('/') && !tidied.is_empty() { tidied.try_into() } else { given.parse() }
    }

    pub fn is_under(&self, folder: &Self) -> bool {
        self.0.strip_prefix(&folder.0).is_some_and(|rest| rest.starts_with('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    fn canonical<T: FromStr + ToString>(given: &str) -> Option<String> {
        given.parse::<T>().ok().map(|value| value.to_string())
    }

    #[test]
    fn values_have_one_spelling() {
        for (given, size) in
            [("512m", "512MiB"), ("1.5 GB", "1536MiB"), ("1Gi", "1GiB"), ("1000", "1000B")]
        {
            assert_eq!(canonical::<Size>(given).unwrap(), size);
        }
        assert_eq!(canonical::<Cpus>("250m").unwrap(), "0.25");
        assert_eq!(canonical::<Limit>("-1").unwrap(), "-1:-1");
        assert_eq!(canonical::<Capability>("cap_net_raw").unwrap(), "NET_RAW");
        assert_eq!(ContainerPath::tidy("/etc//app/").unwrap().as_str(), "/etc/app");
    }

    #[test]
    fn nonsense_is_refused() {
        for size in ["", "0", "-1m", "5 parsecs", "inf", "NaN"] {
            assert_eq!(canonical::<Size>(size), None, "{size}");
        }
        for path in ["", "/", "data", "/a/../b", "/a\n"] {
            assert!(ContainerPath::tidy(path).is_err(), "{path}");
        }
        assert_eq!(canonical::<Cpus>("NaN"), None);
        assert_eq!(canonical::<Limit>("9:1"), None);
        assert_eq!(canonical::<Subnet>("10.0.0.0/7"), None);
        assert!("NET_ADMN".parse::<Capability>().unwrap_err().contains("mean \"NET_ADMIN\""));
    }

    #[test]
    fn whatever_parses_reads_back_the_same() {
        mangle::check_round_trip::<Span>(&["90s", "1h 5m", "2.5"]);
        mangle::check_round_trip::<Size>(&["512m", "1.5 GiB"]);
        mangle::check_round_trip::<Cpus>(&["250m", "1.5"]);
        mangle::check_round_trip::<Limit>(&["1024:4096", "-1"]);
        mangle::check_round_trip::<Subnet>(&["172.20.0.0/24", "fd00::/64"]);
        mangle::check_round_trip::<Capability>(&["cap_net_raw"]);
        mangle::check_round_trip::<ContainerPath>(&["/etc/app"]);
    }
}
