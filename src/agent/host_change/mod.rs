//! Carrying out deployments' `[host]` sections, by two processes. The `client`, in the sandboxed agent,
//! says when, and shows that NATS can still be reached. The `applier`, as root, checks the signatures
//! for itself, makes the change, and undoes it unless it is confirmed.
//!
//! They talk through the files that `handover` names.

mod applier;
mod client;
mod handover;

pub(super) use applier::{apply, settle_at_boot};
pub(super) use client::{Ask, Client, Setback};
pub(super) use handover::{Outcome, Pending, Report};
