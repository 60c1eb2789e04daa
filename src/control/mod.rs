//! The operator's side as a library. It prints nothing.

pub mod authority;
pub mod backup;
pub mod bucket;
pub mod bundle;
pub mod census;
pub mod cloud_init;
pub mod command;
pub mod context;
pub mod deploy;
pub mod edit;
mod error;
pub mod events;
mod feed;
mod fleet;
pub mod goal;
pub mod history;
pub mod identity;
pub mod install;
mod jetstream;
pub mod kubernetes;
pub mod manifest;
pub mod outlook;
pub mod package;
pub mod records;
pub mod registry;
pub mod resolve;
pub mod rollout;
pub mod secrets;
pub mod sweep;
pub mod upgrade;
pub mod view;
pub mod watch;
pub mod why;

pub use error::Error;
pub use feed::Update;
pub use fleet::{Fleet, Target};
