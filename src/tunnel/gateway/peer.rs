//! Who is at the other end of a connection, by a certificate that has been verified.

use crate::net::certificate::{self, Attribute};
use crate::protocol::names::DeviceId;
use rustls::pki_types::CertificateDer;
use std::fmt;
use std::time::SystemTime;
use tokio::sync::watch;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Device,
    Operator,
}

impl Role {
    /// The subject's organisational unit. Any certificate without the operator's is a device's.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Device => "fleet-device",
            Self::Operator => "fleet-operator",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.unit().trim_start_matches("fleet-"))
    }
}

/// Starts the common name in a scoped operator's certificate. That makes it no valid name, so whatever
/// knows nothing of scopes refuses it, rather than taking it for an operator's or a device's.
pub(crate) const SCOPED_MARK: &str = "scoped:";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Peer {
    pub role: Role,
    /// An operator's follows the same rule.
    pub name: DeviceId,
    /// Tells this identity from earlier ones of its name, and stays through renewals. 0 if it has none.
    pub generation: u64,
    pub issued: SystemTime,
    pub expires: SystemTime,
}

impl Peer {
    /// As it would be with a certificate that is yet to be issued.
    pub fn newest(role: Role, name: DeviceId) -> Self {
        Self {
            role,
            name,
            generation: u64::MAX,
            issued: SystemTime::now(),
            expires: SystemTime::now(),
        }
    }

    /// It refuses a scoped operator's.
    pub fn of(certificate: &CertificateDer<'_>) -> Result<Self, String> {
        Self::read(certificate, "")
    }

    pub(super) fn scoped(certificate: &CertificateDer<'_>) -> Option<Self> {
        Self::read(certificate, SCOPED_MARK).ok().filter(|peer| peer.role == Role::Operator)
    }

    fn read(certificate: &CertificateDer<'_>, mark: &str) -> Result<Self, String> {
        let [name] = &certificate::subject(certificate, Attribute::CommonName)[..] else {
            return Err("its subject needs exactly one common name".into());
        };
        let is_operator =
            certificate::subject(certificate, Attribute::Unit) == [Role::Operator.unit()];
        let dates = certificate::not_before(certificate).zip(certificate::not_after(certificate));
        let (issued, expires) = dates.ok_or("its dates can't be read")?;
        Ok(Self {
            role: if is_operator { Role::Operator } else { Role::Device },
            name: name.strip_prefix(mark).unwrap_or_default().parse()?,
            generation: certificate::subject(certificate, Attribute::Qualifier)
                .concat()
                .parse()
                .unwrap_or(0),
            issued,
            expires,
        })
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.role, self.name)
    }
}

/// Decides who may stay, of those whom the authority has certified.
pub trait Policy: Send + Sync {
    fn admit(&self, peer: &Peer) -> Result<(), String>;
}

/// Each new policy is applied to the live sessions too.
pub type LivePolicy = watch::Receiver<Box<dyn Policy>>;

/// Resolves, with the reason, once `peer` may no longer stay.
pub(super) async fn dismissed(mut policy: LivePolicy, peer: &Peer) -> String {
    loop {
        if let Err(reason) = policy.borrow_and_update().admit(peer) {
            return reason;
        }
        let Ok(left) = peer.expires.duration_since(SystemTime::now()) else {
            return "it has expired".into();
        };
        tokio::select! {
            Ok(()) = policy.changed() => {}
            // The wall clock may be set meanwhile.
            () = tokio::time::sleep(left.min(std::time::Duration::from_hours(1))) => {}
        }
    }
}
