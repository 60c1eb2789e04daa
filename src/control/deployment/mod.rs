//! Changes to deployments: what one would do, writing it into the plan, edits, secrets, and
//! pinning images.

pub(crate) mod change;
pub(crate) mod edit;
pub(crate) mod preview;
pub(crate) mod registry;
pub(crate) mod resolve;
pub(crate) mod secrets;
