//! Changes to deployments: what one would do, writing it into the plan, edits, secrets,
//! devices' own settings, pinning and delivering images, and dropping tombstones.

pub(crate) mod change;
pub(crate) mod delivery;
pub(crate) mod edit;
pub(crate) mod foresee;
pub(crate) mod owners;
pub(crate) mod preview;
pub(crate) mod registry;
pub(crate) mod resolve;
pub(crate) mod scoped;
pub(crate) mod secrets;
pub(crate) mod settings;
pub(crate) mod stake;
pub(crate) mod tombstones;
