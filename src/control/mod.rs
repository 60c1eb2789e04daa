//! The operator's side as a library. It prints nothing.

pub mod context;
mod error;
pub mod events;
mod feed;
mod fleet;
mod jetstream;
pub mod view;
pub mod watch;

pub use error::Error;
pub use feed::Update;
pub use fleet::{Fleet, Target};
