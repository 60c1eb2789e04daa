//! What a device refuses unless its own config allows it.

use crate::sys::text;
use std::fmt;
use std::str::FromStr;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Permission {
    Exec,
    Privileged,
    HostPaths,
    HostNetwork,
    Devices,
    TunnelServices,
    Upgrade,
    Reboot,
    Host,
}

impl Permission {
    const ALL: [Self; 9] = [
        Self::Exec,
        Self::Privileged,
        Self::HostPaths,
        Self::HostNetwork,
        Self::Devices,
        Self::TunnelServices,
        Self::Upgrade,
        Self::Reboot,
        Self::Host,
    ];

    pub fn refusal(self) -> String {
        format!("not allowed here; add \"{self}\" to `allow` under [agent] in the device's config")
    }

    /// The word in `[agent] allow` and in DeviceInfo.
    pub fn word(self) -> &'static str {
        match self {
            Self::Exec => "exec",
            Self::Privileged => "privileged",
            Self::HostPaths => "host-paths",
            Self::HostNetwork => "host-network",
            Self::Devices => "devices",
            Self::TunnelServices => "tunnel-services",
            Self::Upgrade => "upgrade",
            Self::Reboot => "reboot",
            Self::Host => "host",
        }
    }
}

impl FromStr for Permission {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|permission| permission.word() == given);
        found.ok_or_else(|| text::not_one_of(given, &Self::ALL.map(Self::word)))
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn whatever_parses_reads_back_the_same() {
        mangle::check_round_trip::<Permission>(&["exec", "host-paths"]);
    }
}
