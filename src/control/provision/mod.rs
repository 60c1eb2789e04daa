//! Gets an agent onto a device: its bundle of config and keys, and ways to deliver that by SSH,
//! cloud-init or Kubernetes.

pub(crate) mod bundle;
pub(crate) mod cloud_init;
pub(crate) mod install;
pub(crate) mod issue;
pub(crate) mod kubernetes;
pub(crate) mod options;
pub(crate) mod package;
