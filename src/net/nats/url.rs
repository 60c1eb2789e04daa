//! Server URLs, with any login held apart so that printing one is always safe.

use super::{Credentials, SecretSource};
use crate::net::address::{HostPort, HttpsUrl};
use crate::sys::secret::{HIDDEN, Secret, Secrets};
use async_nats::ServerAddr;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use std::fmt;
use std::str::FromStr;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NatsUrl {
    address: ServerAddr,
    login: Option<Credentials>,
    /// It was written `hub://`, and `address` is the hub's.
    via_hub: bool,
}

impl FromStr for NatsUrl {
    type Err = String;

    /// Errors don't quote the URL: a mistyped one can hold a password anywhere.
    fn from_str(given: &str) -> Result<Self, String> {
        const EXAMPLE: &str = "write it like \"nats://nats.example.com:4222\"";
        let (scheme, rest) = given.trim().split_once("://").unwrap_or(("nats", given.trim()));
        let scheme = scheme.to_ascii_lowercase();
        if !["nats", "tls", "ws", "wss", "hub"].contains(&scheme.as_str()) {
            return Err(format!(
                "a URL starts with nats://, tls://, ws://, wss:// or hub://; {EXAMPLE}"
            ));
        }
        // The last `@`, since people paste passwords without encoding them.
        let (login, place) = match rest.rsplit_once('@') {
            Some((login, place)) => (Some(parse_login(login)), place),
            None => (None, rest),
        };
        let invalid = || format!("a URL has no valid host and port; {EXAMPLE}");
        let via_hub = scheme == "hub";
        let address = match via_hub {
            true => format!("tls://{}", place.parse::<HttpsUrl>().map_err(|_| invalid())?.0),
            false => format!("{scheme}://{place}"),
        };
        let address: ServerAddr = address.parse().map_err(|_| invalid())?;
        let host_char = |c: char| c.is_ascii_alphanumeric() || ".-_:".contains(c);
        let stray_path = !address.is_websocket() && place.trim_end_matches('/').contains('/');
        let host = address.host();
        if host.is_empty() || !host.chars().all(host_char) || address.port() == 0 || stray_path {
            return Err(invalid());
        }
        Ok(Self { address, login, via_hub })
    }
}

fn parse_login(login: &str) -> Credentials {
    let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let secret = |part| SecretSource::Inline(decode(part).into());
    match login.split_once(':') {
        Some((user, password)) => {
            Credentials::Password { user: decode(user), password: secret(password) }
        }
        None => Credentials::Token(secret(login)),
    }
}

impl NatsUrl {
    /// One URL, or several with commas between them as NATS' own tools take.
    pub fn parse_list(given: &str) -> Result<Vec<Self>, String> {
        // With one login in the text, a comma before its `@` and after its `://` is in the password.
        let login = given.rfind('@').filter(|at| given[..*at].matches("://").count() <= 1);
        let start = login.filter(|_| given.matches('@').count() == 1).unwrap_or(0);
        let mut parts = given[start..].split(',');
        let first = &given[..start + parts.next().map_or(0, str::len)];
        let others = parts.filter(|part| !part.trim().is_empty());
        std::iter::once(first).chain(others).map(str::parse).collect()
    }

    pub fn address(&self) -> &ServerAddr {
        &self.address
    }

    pub fn place(&self) -> HostPort {
        HostPort { host: self.address.host().into(), port: self.address.port() }
    }

    /// The hub that passes the connection on, if one does.
    pub fn hub(&self) -> Option<HttpsUrl> {
        self.via_hub.then(|| HttpsUrl(self.place()))
    }

    /// The `user:pass@` or `token@` part.
    pub fn login(&self) -> Option<&Credentials> {
        self.login.as_ref()
    }

    pub fn forget_login(&mut self) {
        self.login = None;
    }

    /// The URL as it would be written in a config.
    pub fn with_login(&self, secrets: Secrets) -> String {
        let encode = |part: &str| utf8_percent_encode(part, NON_ALPHANUMERIC).to_string();
        let show = |secret: &Secret| match secrets {
            Secrets::Hidden => HIDDEN.to_owned(),
            Secrets::Included => encode(secret.expose()),
        };
        let login = match &self.login {
            Some(Credentials::Password { user, password: SecretSource::Inline(password) }) => {
                format!("{}:{}@", encode(user), show(password))
            }
            Some(Credentials::Token(SecretSource::Inline(token))) => format!("{}@", show(token)),
            _ => String::new(),
        };
        self.to_string().replacen("://", &format!("://{login}"), 1)
    }

    pub fn demands_tls(&self) -> bool {
        matches!(self.address.scheme(), "tls" | "wss")
    }
}

impl fmt::Display for NatsUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.via_hub {
            true => write!(f, "hub://{}", self.place()),
            false => f.write_str(self.address.as_url_str()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn password(user: &str, password: &str) -> Credentials {
        let password = SecretSource::Inline(password.to_owned().into());
        Credentials::Password { user: user.into(), password }
    }

    #[test]
    fn a_login_is_taken_out_whether_or_not_it_was_encoded() {
        for (given, expected) in [("p%40ss", "p@ss"), ("p@s/s#?:", "p@s/s#?:"), ("a,b", "a,b")] {
            let urls = NatsUrl::parse_list(&format!("tls://me:{given}@host:1")).unwrap();
            assert_eq!(urls[0].to_string(), "tls://host:1");
            assert_eq!(urls[0].login(), Some(&password("me", expected)));
            assert!(!format!("{urls:?}").contains(expected));
        }
    }

    #[test]
    fn lists_split_at_commas() {
        let urls = NatsUrl::parse_list("nats://u:p@a:1, b:2,NATS://u:q@[::1]:3,").unwrap();
        let shown: Vec<String> = urls.iter().map(NatsUrl::to_string).collect();
        assert_eq!(shown, ["nats://a:1", "nats://b:2", "nats://[::1]:3"]);
        assert_eq!(urls[2].login(), Some(&password("u", "q")));
    }

    #[test]
    fn mistakes_are_refused_without_being_quoted() {
        for bad in ["", "http://hunter2", "nats://", "nats://u:hunter2", "nats://a b", "nats:/x:1"]
        {
            assert!(!NatsUrl::parse_list(bad).unwrap_err().contains("hunter2"), "{bad}");
        }
    }

    proptest::proptest! {
        #[test]
        fn a_printed_url_parses_to_the_same_address(given in "(nats://|wss://)?[a-c0-9:@/,.é%]{0,12}") {
            for url in NatsUrl::parse_list(&given).unwrap_or_default() {
                let again: NatsUrl = url.to_string().parse().unwrap();
                proptest::prop_assert_eq!(again.address(), url.address());
            }
        }
    }
}
