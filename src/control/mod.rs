//! The operator's side as a library. It prints nothing, and [`ops`] is the way in.
//!
//! Each module imports only those before it: `error`, `store`, `context`, `state`, `manifest`,
//! `identity`, `rollout`, `deployment`, `provision`, `upgrade`, `ops`.

pub mod context;
pub(crate) mod deployment;
pub(crate) mod error;
pub mod identity;
pub mod manifest;
pub mod ops;
pub(crate) mod provision;
mod released;
pub mod rollout;
pub(crate) mod spreadsheet;
pub(crate) mod state;
pub(crate) mod store;
pub mod upgrade;

pub use released::top::*;
