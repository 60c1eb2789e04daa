//! Network plumbing that both the device and the operator need.

pub mod backoff;
pub mod http;
pub mod http_client;
pub mod nats;
pub mod pem;
pub mod tls;
