//! Both ends of the tunnel, as `docs/tunnel.md` describes it. It knows nothing of NATS.
//!
//! A device dials one mutual-TLS connection and then acts as the HTTP/2 server, so that the
//! gateway can open a CONNECT stream for each visitor.

mod backlog;
mod carry;
mod chunk;
pub mod device;
pub mod dial;
#[cfg(feature = "operator")]
pub mod gateway;
#[cfg(feature = "operator")]
pub mod operator;
mod socket;
pub mod wire;

pub use carry::Traffic;
