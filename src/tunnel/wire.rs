//! What the two ends of a connection agree on.

use crate::config::tunnel::PING_INTERVALS;
use crate::sys::text;
use hyper::http::{HeaderValue, Response, StatusCode};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The ALPN names of a device's connection, an operator's, and plain HTTPS.
pub const DEVICE: &[u8] = b"fleet-tunnel/1";
pub const OPERATOR: &[u8] = b"fleet-visit/1";
pub const HTTPS: &[u8] = b"http/1.1";
/// That of another hub of the fleet.
#[cfg(feature = "operator")]
pub(super) const HUB: &[u8] = b"fleet-hub/1";

/// The gateway's first line, unless it says why it refuses. HTTP/2 follows.
pub const WELCOME: &str = "OK";

/// The device answers with a line of [`About`] now and at each change, until it starts to drain.
pub const ABOUT: &str = "/about";
/// The device tries its targets.
pub const READY: &str = "/ready";
/// On a CONNECT: only say whether the target exists.
pub const PROBE: &str = "fleet-probe";
/// On an operator's or another hub's request: whose target is meant.
pub const WHOSE: &str = "fleet-device";
const REASON: &str = "fleet-reason";

/// Enough for 200 Mbit/s at a round trip of 100 ms. The crate's default would give 4.
pub const STREAM_WINDOW: u32 = 4 << 20;
/// Far more than stalled readers are ever allowed to hold, so they can't freeze the others.
pub const CONNECTION_WINDOW: u32 = 1 << 30;
pub const MAX_FRAME: u32 = 128 * 1024;
/// Visitors on one connection.
pub const MAX_STREAMS: u32 = 4096;
/// From one hub to all the devices of another.
#[cfg(feature = "operator")]
pub(super) const MAX_HUB_STREAMS: u32 = 16 * MAX_STREAMS;
/// From asking for a stream to its answer.
pub const OPEN_DEADLINE: Duration = Duration::from_secs(15);

/// Gives either of `h2`'s builders the settings that both ends use.
macro_rules! tuned {
    ($builder:expr) => {{
        use $crate::tunnel::wire;
        let mut builder = $builder;
        builder
            .initial_window_size(wire::STREAM_WINDOW)
            .initial_connection_window_size(wire::CONNECTION_WINDOW)
            .max_frame_size(wire::MAX_FRAME)
            .max_send_buffer_size(2 * wire::MAX_FRAME as usize)
            .max_header_list_size(16 * 1024)
            // With room for the gateway's own requests.
            .max_concurrent_streams(wire::MAX_STREAMS + 64)
            // Visitors that come and go in bursts are no attack: the peer has a certificate.
            .max_pending_accept_reset_streams(wire::MAX_STREAMS as usize)
            .max_local_error_reset_streams(None);
        builder
    }};
}
pub(super) use tuned;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct About {
    pub version: String,
    pub targets: Vec<String>,
    /// From a device on a metered link: the silence after which it pings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quiet_s: Option<u32>,
}

impl About {
    /// The gateway's interval for this device. It is the longer one, so that only the device pings.
    pub fn ping_interval(&self, usual: Duration) -> Duration {
        let quiet = Duration::from_secs(self.quiet_s.unwrap_or(0).into());
        usual.max(quiet.min(*PING_INTERVALS.end()) * 3 / 2)
    }
}

/// Why a stream was not opened.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    /// 403 not allowed, 404 unknown target, 429 too many, 502 refused port, 503 offline, 504 no answer.
    pub status: StatusCode,
    pub reason: String,
}

impl Refusal {
    pub fn new(status: StatusCode, reason: impl ToString) -> Self {
        Self { status, reason: reason.to_string() }
    }

    pub fn response(&self) -> Response<()> {
        let mut response = Response::new(());
        *response.status_mut() = self.status;
        let reason =
            HeaderValue::from_bytes(text::escape(&text::shorten(&self.reason, 1000)).as_bytes());
        response
            .headers_mut()
            .extend(reason.map(|reason| (hyper::header::HeaderName::from_static(REASON), reason)));
        response
    }

    /// The body of a successful response.
    pub fn unless_ok<T>(response: Response<T>) -> Result<T, Self> {
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let reason =
            response.headers().get(REASON).map(|reason| String::from_utf8_lossy(reason.as_bytes()));
        Err(Self::new(
            status,
            text::escape(&text::shorten(&reason.unwrap_or(status.as_str().into()), 1000)),
        ))
    }
}
