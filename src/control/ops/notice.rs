//! Progress of the operations on identities, keys and backups, which take several steps that can
//! each fail.

use super::observer::cancelled;
use crate::control::error::OpResult;
use crate::control::identity::register::Principal;
use crate::control::identity::signer::Audited;
use crate::control::provision::options::SavedOptions;
use crate::protocol::enroll::TokenId;
use crate::protocol::names::{DeviceId, SecretName};
use crate::protocol::signature::PublicKey;
use std::path::Path;

pub(crate) enum Notice<'a> {
    /// With how many NATS logins that ended.
    Revoked(&'a Principal, usize),
    /// The device's earlier identity was revoked for a new token, with that many NATS logins.
    Replaced(&'a DeviceId, usize),
    /// What the new card of a replaced device is to have.
    Inherited {
        options: &'a SavedOptions,
        /// Otherwise some of what the old one had is not known.
        is_whole: bool,
        /// Otherwise there is only the token, which carries the labels and the URLs.
        has_config: bool,
    },
    /// These were valid in the backup, and come back revoked.
    TokensNotRestored(&'a [TokenId]),
    /// Two deployers may use the same names for deployments.
    SharedNames(&'a DeviceId, &'a DeviceId),
    /// The fleet has secrets whose names make them a new deployer's.
    InheritedSecrets(&'a DeviceId, &'a [SecretName]),
    /// They were revoked after the backup.
    DeployerNotRestored(&'a DeviceId),
    TokenRevoked(&'a TokenId),
    KeysWithdrawn(&'a [PublicKey]),
    /// No trusted key has signed these, so devices refuse them.
    Unsigned(&'a [Audited]),
    /// As many restored values are signed by no key that is trusted today.
    RestoredUnsigned(usize),
    /// Only a restore beside the fleet's folder can give NATS its revocations back.
    RevocationsNotRestored,
    /// The operator's key file still has the earlier list of keys.
    KeyFileStale(&'a Path, &'a anyhow::Error),
    /// NATS can't be reached, so only the fleet's folder knows that this id is taken.
    NotRegistered(&'a DeviceId),
    /// The device has an earlier identity, which stays valid.
    EarlierIdentity(&'a DeviceId),
    /// The operator logs in to NATS, but the device's bundle has no login.
    NoLogin,
    /// A Pod's Secret holds the login that the operator gave.
    LoginInSecret,
}

/// The caller's callback for notices.
#[derive(Clone, Copy)]
pub(crate) struct Notices(pub fn(Notice<'_>) -> anyhow::Result<()>);

impl Notices {
    pub(crate) fn send(self, notice: Notice<'_>) -> OpResult<()> {
        (self.0)(notice).map_err(cancelled)
    }
}
