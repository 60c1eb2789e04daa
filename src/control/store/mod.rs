//! The operator's access to NATS: the connection, the streams of reports, the signed bucket, and
//! commands to single devices.

pub(crate) mod audit;
pub(crate) mod bucket;
pub(crate) mod command;
pub(crate) mod connection;
pub(crate) mod jetstream;
pub(crate) mod kept_logs;
mod line;
pub(crate) mod records;
pub(crate) mod signer;
pub(crate) mod stream_reader;
pub(crate) mod streams;
pub(crate) mod target;
pub(crate) mod value;
