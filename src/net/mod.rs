//! Network plumbing that both the device and the operator need.

pub mod address;
pub mod backoff;
pub mod budget;
pub mod certificate;
pub mod expiry;
pub mod http;
pub mod http_client;
pub mod nats;
pub mod pem;
pub(crate) mod provider;
pub mod proxy;
pub mod redial;
pub mod system_roots;
pub mod tls;
