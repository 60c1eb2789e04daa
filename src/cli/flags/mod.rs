//! The flags and words that several commands take.

pub(super) mod connection;
pub(super) mod device;
pub(super) mod gateway;
pub(crate) mod job;
pub(super) mod rollout;
pub(super) mod wait;
pub(super) mod words;
