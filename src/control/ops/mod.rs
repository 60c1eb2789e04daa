//! One function for each thing that an operator does. `fleetctl`, `act` and the hub are fronts on
//! these, and `examples/deploy.rs` shows another program using them.
//!
//! An operation takes a [`Target`] and a request, reads the fleet afresh, and returns a value. On the
//! way it tells an [`Observer`] of its progress, and asks it before anything is lost. Its error has an
//! [`ErrorKind`], which says whether to try again.

pub(crate) mod access;
pub(crate) mod audit;
pub(crate) mod backup;
pub(crate) mod context;
pub mod deploy;
pub(crate) mod describe;
pub(crate) mod device;
pub(crate) mod export;
pub(crate) mod gc;
pub(crate) mod images;
mod lookup;
pub(crate) mod notice;
mod observer;
pub(crate) mod owned;
pub(crate) mod provision;
pub(crate) mod query;
pub(crate) mod remote;
pub(crate) mod rollout;
pub(crate) mod secrets;
pub(crate) mod upgrade;
pub(crate) mod variables;
pub mod wait;

pub use super::deployment::delivery::{Cost, DeliveryOptions, ImageSource, Shipping};
pub use super::deployment::edit::Edit;
pub use super::deployment::preview::{Effect, Preview};
pub use super::deployment::resolve::Pinning;
pub use super::error::{ErrorKind, OpError, StoreError};
pub use super::rollout::propose::RolloutOptions;
pub use super::rollout::report::{Ending, RolloutReport, WaveStatus};
pub use super::rollout::subject::RolloutSubject;
pub use super::state::settle::DeploymentProgress;
pub use super::state::status::{DeploymentState, DeploymentStatus, Phase};
pub use super::store::target::Target;
pub use observer::{Event, Observer, Risk};
