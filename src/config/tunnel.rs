//! The `[tunnel]` section, which the agent's config and fleetctl's contexts share in part.

use super::TomlWriter;
use super::document::Table;
use crate::net::address::{HostPort, HttpsUrl};
use crate::net::certificate;
use crate::net::pem::Pem;
use crate::net::tls::{self, Anchors, TlsSetupError, Watch};
use crate::protocol::names::PortName;
use crate::sys::gather::Gather;
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub const ACCESS_KEYS: &[&str] = &["url", "identity", "ca"];
pub const KEYS: &[&str] = &["url", "identity", "ca", "ping_interval", "targets"];
/// Shorter than most NATs keep an idle mapping.
pub const PING_INTERVAL: Duration = Duration::from_secs(30);
/// Mobile carriers mostly keep one for five minutes or more.
const METERED_PING_INTERVAL: Duration = Duration::from_mins(4);
pub const PING_INTERVALS: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_hours(1);
const MAX_TARGETS: usize = 64;

/// Where the gateway is and how to get in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Access {
    pub url: HttpsUrl,
    /// A certificate, its key, and perhaps the authority.
    pub identity: PathBuf,
    pub ca: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tunnel {
    pub access: Access,
    pub ping_interval: Duration,
    /// As `agent.metered` is.
    pub metered: bool,
    pub targets: BTreeMap<PortName, HostPort>,
}

/// What an [`Access`]'s files held when they were read.
#[derive(Clone)]
pub struct Keys {
    pub tls: ClientConfig,
    pub certificate: CertificateDer<'static>,
    /// The same trust, without the certificate.
    pub anonymous: ClientConfig,
    /// The end of the authority's certificate, unless that is the system's.
    pub authority_expires: Option<SystemTime>,
}

impl Access {
    pub fn files(&self) -> impl Iterator<Item = &Path> + Clone {
        [self.identity.as_path()].into_iter().chain(self.ca.as_deref())
    }

    pub fn load(&self) -> Result<Keys, TlsSetupError> {
        self.keys_in(&Pem::read(&self.identity)?)
    }

    /// Trusts `ca`, or else the identity's other certificates, or else the system's authorities.
    pub fn keys_in(&self, file: &Pem) -> Result<Keys, TlsSetupError> {
        let (identity, ca) =
            (tls::identity(file, file)?, self.ca.as_deref().map(Pem::read).transpose()?);
        let certificate = identity.end_entity_cert()?.clone().into_owned();
        let authorities =
            ca.as_ref().map_or_else(|| Ok(identity.cert[1..].to_vec()), Pem::certificates)?;
        let mut roots = RootCertStore::empty();
        for one in &authorities {
            roots.add(one.clone()).map_err(|error| ca.as_ref().unwrap_or(file).error(error))?;
        }
        let anchors =
            || if roots.is_empty() { Anchors::System } else { Anchors::These(roots.clone()) };
        let (tls, anonymous) = (
            tls::client_config(anchors(), Some(identity), Watch::default())?,
            tls::client_config(anchors(), None, Watch::default())?,
        );
        Ok(Keys {
            tls,
            certificate,
            anonymous,
            authority_expires: authorities.iter().filter_map(certificate::not_after).max(),
        })
    }

    pub fn read(table: &Table<'_>) -> Option<Self> {
        let url = table.require("url", "name the gateway").and_then(|field| field.parse());
        let identity = table
            .require("identity", "name the PEM file with the certificate and key")
            .and_then(|field| field.path());
        Some(Self {
            ca: table.get("ca").and_then(|field| field.path()),
            url: url?,
            identity: identity?,
        })
    }

    pub fn write(&self, out: &mut TomlWriter) {
        out.section("tunnel");
        out.text("url", &self.url);
        out.path("identity", &self.identity);
        self.ca.iter().for_each(|path| out.path("ca", path));
    }
}

impl Tunnel {
    /// With `open_files`, an identity that can't be used is a mistake too.
    pub(super) fn read(table: &Table<'_>, metered: bool, open_files: bool) -> Option<Self> {
        let targets = table.section("targets");
        if targets.entries().count() > MAX_TARGETS {
            return targets.fail(format_args!("more than {MAX_TARGETS} tunnel targets"));
        }
        let targets = targets
            .entries()
            .filter_map(|(name, field)| field.check(name.parse()).zip(field.parse()))
            .gather();
        let ping_interval =
            table.get("ping_interval").and_then(|field| field.duration(PING_INTERVALS));
        let access = Access::read(table)?;
        if open_files && let Err(error) = access.load() {
            return table.fail(format_args!("tunnel: {error}"));
        }
        let usual = if metered { METERED_PING_INTERVAL } else { PING_INTERVAL };
        Some(Self { access, ping_interval: ping_interval.unwrap_or(usual), metered, targets })
    }

    pub(super) fn write(&self, out: &mut TomlWriter) {
        self.access.write(out);
        out.text("ping_interval", humantime::format_duration(self.ping_interval));
        out.section("tunnel.targets");
        self.targets.iter().for_each(|(name, place)| out.text(name.as_str(), place));
    }
}

/// A flag's `NAME=HOST:PORT`.
pub fn parse_target(given: &str) -> Result<(PortName, HostPort), String> {
    let (name, place) = given.split_once('=').ok_or("write it like ssh=127.0.0.1:22")?;
    Ok((name.parse()?, place.parse()?))
}

/// A flag's ping interval.
pub fn parse_ping_interval(given: &str) -> Result<Duration, String> {
    let interval = crate::sys::text::duration(given)?;
    if PING_INTERVALS.contains(&interval) { Ok(interval) } else { Err("use 100ms to 1h".into()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn damaged_text_is_read_or_plainly_refused() {
        mangle::check_word(&["ssh=127.0.0.1:22", "web=80"], parse_target, |(name, place)| {
            parse_target(&format!("{name}={place}")) == Ok((name, place))
        });
        mangle::check_word(&["30s"], parse_ping_interval, |span| PING_INTERVALS.contains(&span));
    }
}
