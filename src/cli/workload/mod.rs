//! The commands about deployments and their pods.

pub(super) mod apply;
pub(super) mod cp;
pub(super) mod deployments;
pub(super) mod describe;
pub(super) mod edit;
pub(super) mod exec;
pub(super) mod history;
pub(super) mod images;
pub(super) mod logs;
pub(super) mod pods;
pub(super) mod resources;
pub(super) mod rollout;
pub(super) mod secrets;
pub(super) mod top;
pub(super) mod volumes;
pub(super) mod wait;
