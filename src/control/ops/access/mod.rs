//! Who may be in the fleet, and who may change it.

pub(crate) mod enroll;
pub(crate) mod keys;
pub(crate) mod oidc;
pub(crate) mod operators;
pub(crate) mod revoke;
pub(crate) mod tokens;
