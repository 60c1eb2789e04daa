//! Places to connect to, as people write them.

use crate::sys::text::quote;
use rustls::pki_types::ServerName;
use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

/// For each of a host's addresses but the last, so that a dead IPv6 route can't use up the deadline.
const NEXT_ADDRESS_AFTER: Duration = Duration::from_secs(5);

/// `HOST:PORT`, or a port alone for one on loopback.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostPort {
    /// An IP address or a DNS name.
    pub host: String,
    pub port: u16,
}

impl HostPort {
    fn new(host: &str, port: &str) -> Option<Self> {
        let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let valid = match bare {
            Some(address) => address.parse::<Ipv6Addr>().is_ok(),
            None => !host.contains(':') && ServerName::try_from(host).is_ok(),
        };
        let port = port.parse().ok().filter(|port| valid && *port > 0)?;
        Some(Self { host: bare.unwrap_or(host).to_ascii_lowercase(), port })
    }

    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let at = |ip: IpAddr| SocketAddr::new(ip, self.port);
        match self.host.parse() {
            Ok(ip) => Ok(vec![at(ip)]),
            // A lookup takes a thread, and an image may have no /etc/hosts.
            Err(_) if self.host == "localhost" => {
                Ok(vec![at(Ipv4Addr::LOCALHOST.into()), at(Ipv6Addr::LOCALHOST.into())])
            }
            Err(_) => Ok(lookup_host((self.host.as_str(), self.port)).await?.collect()),
        }
    }

    /// Looks the name up afresh. The deadline is the caller's.
    pub async fn connect(&self) -> io::Result<TcpStream> {
        connect_any(&self.resolve().await?).await
    }
}

/// The first that answers, or else the first error.
pub async fn connect_any(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut failure = None;
    for (index, address) in addresses.iter().enumerate() {
        let connecting = TcpStream::connect(address);
        let outcome = match index + 1 == addresses.len() {
            true => connecting.await,
            false => timeout(NEXT_ADDRESS_AFTER, connecting)
                .await
                .unwrap_or(Err(io::ErrorKind::TimedOut.into())),
        };
        match outcome {
            Ok(socket) => return socket.set_nodelay(true).map(|()| socket),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    Err(failure.unwrap_or_else(|| io::Error::other("it has no address")))
}

impl FromStr for HostPort {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let (host, port) = given.rsplit_once(':').unwrap_or(("", given));
        Self::new(if host.is_empty() { "localhost" } else { host }, port)
            .ok_or_else(|| format!("{} is not HOST:PORT, such as \"127.0.0.1:22\"", quote(given)))
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// `https://HOST[:PORT]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HttpsUrl(pub HostPort);

impl FromStr for HttpsUrl {
    type Err = String;

    /// Errors don't quote the URL, which may hold a password.
    fn from_str(given: &str) -> Result<Self, String> {
        let (scheme, rest) = given.trim().split_once("://").unwrap_or(("https", given.trim()));
        let rest = rest.trim_end_matches('/');
        let (host, port) =
            rest.rsplit_once(':').filter(|_| !rest.ends_with(']')).unwrap_or((rest, "443"));
        let place = HostPort::new(host, port).filter(|_| scheme.eq_ignore_ascii_case("https"));
        place.map(Self).ok_or(
            "write the gateway's URL like \"https://hub.example.com:8443\", with no path".into(),
        )
    }
}

impl fmt::Display for HttpsUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "https://{}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn short_forms_are_filled_in_and_wrong_ones_refused() {
        assert_eq!("22".parse::<HostPort>().unwrap().to_string(), "localhost:22");
        assert_eq!(
            "Hub.example/".parse::<HttpsUrl>().unwrap().to_string(),
            "https://hub.example:443"
        );
        assert_eq!("https://[::1]".parse::<HttpsUrl>().unwrap().to_string(), "https://[::1]:443");
        for bad in [
            "",
            "http://a",
            "https://a/b",
            "https://u:p@a",
            "https://a:0",
            "https://a\r\nb:1",
            "::1:22",
        ] {
            assert!(bad.parse::<HttpsUrl>().is_err(), "{bad}");
        }
    }

    proptest! {
        #[test]
        fn whatever_parses_reads_back_the_same(given in "[aB1.:\\[\\]-]{0,10}") {
            if let Ok(place) = given.parse::<HostPort>() {
                prop_assert_eq!(place.to_string().parse(), Ok(place));
            }
        }
    }
}
