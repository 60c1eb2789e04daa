//! The commands that set a fleet up, and manage who has access to it.

pub(super) mod audit;
pub(super) mod backup;
pub(super) mod context;
pub(super) mod controller;
pub(super) mod export;
pub(super) mod gc;
pub(super) mod init;
pub(super) mod install;
pub(super) mod keys;
pub(super) mod oidc;
pub(super) mod operators;
pub(super) mod provision;
pub(super) mod render;
pub(super) mod serve;
pub(super) mod tokens;
