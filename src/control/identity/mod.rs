//! Who belongs to a fleet: the keys that `init` makes, the identities that they issue, and the
//! register in the bucket of what has been issued and revoked. `docs/security.md` has the reasons.

pub(crate) mod access_token;
pub mod accounts;
pub(crate) mod authority;
pub(crate) mod callout;
pub mod init;
mod jwt;
pub mod keyring;
pub mod register;
pub(crate) mod resolver;
pub mod revocation;
pub(crate) mod scopes;
pub mod server;
pub mod signer;
pub mod tokens;

pub use super::released::identity::*;
