//! Names that are safe as a subject token, a label value and a file name.

use crate::sys::text;

const MAX_NAME: usize = 63;
/// For the parts of a container's name on a device, which must fit a DNS name together.
const MAX_PART: usize = 40;

/// Whether a host name, or an address with or without brackets, means this machine.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|ip| ip.is_loopback())
}

/// Defines a string that only `$check` lets in, from a user or from the wire.
macro_rules! checked_name {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(given: String) -> Result<Self, String> {
                $check(given.as_str()).map(|()| Self(given))
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(given: &str) -> Result<Self, String> {
                given.to_owned().try_into()
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

pub(super) use checked_name;

checked_name!(DeploymentName, |given| check_within("deployment name", given, MAX_PART));
checked_name!(ContainerName, |given| check_within("container name", given, MAX_PART));
checked_name!(NetworkName, |given| check_within("network name", given, MAX_PART));
checked_name!(
    /// A port that a device's config, or a deployment, offers to the tunnel.
    PortName,
    |given| check("target name", given)
);
checked_name!(
    /// A port of a device's config by its name, or a deployment's as `DEPLOYMENT.NAME`.
    TargetName,
    |given: &str| given.splitn(2, '.').try_for_each(|part| check("target name", part))
);
checked_name!(
    /// A DNS name or an IP address, and nothing more that a URL could hold.
    HostName,
    |given: &str| match given.parse::<std::net::IpAddr>().is_ok() || is_host_name(given) {
        true => Ok(()),
        false => Err(format!("{} is not a host name or an IP address; give no scheme and no port", text::quote(given))),
    }
);
checked_name!(SecretName, |given| check("secret name", given));
checked_name!(VariableName, |given| check("variable name", given));
checked_name!(DeviceId, |given| check("device id", given));
checked_name!(FleetName, |given| check("fleet name", given));

checked_name!(
    /// Names one of fleetctl's saved contexts.
    ContextName, |given| check("context name", given));

impl Default for FleetName {
    fn default() -> Self {
        Self("default".into())
    }
}

/// One to 63 letters, digits and `inner` characters, with a letter or digit at each end.
pub(crate) fn is_word(given: &str, inner: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    given.len() <= MAX_NAME
        && given.starts_with(plain)
        && given.ends_with(plain)
        && given.chars().all(|c| plain(c) || inner.contains(c))
}

pub(crate) fn is_host_name(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(|label| is_word(label, "-_"))
}

pub(crate) fn check(what: &str, given: &str) -> Result<(), String> {
    check_within(what, given, MAX_NAME)
}

fn check_within(what: &str, given: &str, most: usize) -> Result<(), String> {
    if given.len() <= most && is_word(given, "-_") {
        return Ok(());
    }
    Err(format!(
        "{} is not a valid {what}; use 1 to {most} letters, digits, - and _, with a letter or digit at each end",
        text::quote(given)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn nothing_that_means_something_in_a_subject_or_path_is_a_name() {
        for bad in ["", "a.b", "*", ">", "a b", "a\r\nPUB", "../a", "-a", "é", &"a".repeat(64)] {
            assert!(bad.parse::<DeviceId>().is_err(), "{bad:?}");
            assert!(serde_json::from_value::<DeviceId>(bad.into()).is_err(), "{bad:?}");
        }
        assert_eq!("Till_07-a".parse::<DeviceId>().unwrap().as_str(), "Till_07-a");
    }

    #[test]
    fn whatever_parses_reads_back_the_same() {
        mangle::check_round_trip::<DeviceId>(&["till-07"]);
        mangle::check_round_trip::<DeploymentName>(&["shop"]);
        mangle::check_round_trip::<TargetName>(&["shop.web"]);
        mangle::check_round_trip::<HostName>(&["a.example", "::1"]);
        mangle::check_round_trip::<SecretName>(&["db_key"]);
    }
}
