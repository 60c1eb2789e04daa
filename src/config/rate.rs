//! A limit on how fast the agent downloads.

use crate::protocol::spec::Size;
use crate::sys::text::quote;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// Bytes a second.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate(Size);

impl Rate {
    pub(crate) fn time_for(self, bytes: usize) -> Duration {
        Duration::from_secs_f64(bytes as f64 / self.0.0 as f64)
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        // A small b may mean bits, and would then allow eight times too much.
        let size =
            Some(given.strip_suffix("/s").unwrap_or(given)).filter(|size| !size.ends_with('b'));
        match size.and_then(|size| size.parse().ok()) {
            Some(size @ Size(1024..)) => Ok(Self(size)),
            _ => Err(format!(
                "{} is not a rate of at least 1KiB/s; give bytes, not bits, as in \"200KiB/s\"",
                quote(given)
            )),
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/s", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_in_bytes_and_never_taken_for_bits() {
        for given in ["2MiB/s", "2 MB/s", "2m", "2048k/s"] {
            assert_eq!(given.parse::<Rate>().unwrap().to_string(), "2MiB/s");
        }
        for bad in ["2Mb/s", "2Mbps", "2Mbit/s", "0", "500", "", "fast", "-1m"] {
            assert!(bad.parse::<Rate>().is_err(), "{bad}");
        }
    }
}
