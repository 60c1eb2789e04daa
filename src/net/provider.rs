//! Requests to an OpenID Connect provider, for a device that wants a token and for the hub that checks it.

use super::address::HttpsUrl;
use super::pem::Pem;
use super::tls::{self, Anchors, TlsFault, Watch};
use super::{http_client, proxy};
use crate::sys::{clock, local_time, task, text};
use bytes::Bytes;
use hyper::header::{ACCEPT, HOST};
use hyper::http::request::Builder;
use hyper::{Request, StatusCode};
use rustls::pki_types::ServerName;
use serde_json::Value;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, io};
use tokio_rustls::TlsConnector;

const DEADLINE: Duration = Duration::from_secs(20);
const MAX_BYTES: usize = 256 * 1024;

/// `http` or `https`, with a path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct WebUrl {
    whole: String,
    pub is_secure: bool,
    pub place: HttpsUrl,
}

impl WebUrl {
    /// The host with any port, and all that follows.
    fn parts(&self) -> (&str, &str) {
        let rest = self.whole.split_once("://").unwrap_or_default().1;
        rest.find('/').map_or((rest, "/"), |at| rest.split_at(at))
    }
}

impl FromStr for WebUrl {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let whole = given.trim();
        let (scheme, rest) = whole.split_once("://").unwrap_or_default();
        let host = rest.split('/').next().unwrap_or_default();
        let has_port = host.contains(':') && !host.ends_with(']');
        let port = if scheme == "http" && !has_port { ":80" } else { "" };
        let is_sound =
            matches!(scheme, "http" | "https") && whole.bytes().all(|c| c.is_ascii_graphic());
        match format!("{host}{port}").parse() {
            Ok(place) if is_sound => {
                Ok(Self { whole: whole.into(), is_secure: scheme == "https", place })
            }
            _ => Err("write the provider's URL like \"https://login.example.com\"".into()),
        }
    }
}

impl fmt::Display for WebUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.whole)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Provider {
    pub issuer: WebUrl,
    /// The only authorities to trust. Without it, the system's.
    pub ca: Option<PathBuf>,
}

pub(crate) struct Answer {
    pub status: StatusCode,
    /// Null unless it is JSON.
    pub body: Value,
    /// By the provider's clock.
    pub date: Option<SystemTime>,
}

impl Provider {
    async fn exchange(&self, url: &WebUrl, request: Builder, body: String) -> io::Result<Answer> {
        let (host, path) = url.parts();
        let request = request.uri(path).header(HOST, host).header(ACCEPT, "application/json");
        let request = request.body(Bytes::from(body)).map_err(io::Error::other)?;
        let watch = Watch::default();
        let reply = if url.is_secure {
            let roots = self.ca.as_deref().map(|path| tls::roots(&Pem::read(path)?));
            let anchors = roots
                .transpose()
                .map_err(io::Error::other)?
                .map_or(Anchors::System, Anchors::These);
            let trusts_clock = task::blocking(|| Ok(local_time::is_synchronised())).await?;
            let config = tls::config_by_clock(anchors, None, watch.clone(), trusts_clock)
                .map_err(io::Error::other)?;
            let name = ServerName::try_from(url.place.0.host.clone()).map_err(io::Error::other)?;
            let socket = proxy::connect(&url.place).await?;
            http_client::send(
                TlsConnector::from(Arc::new(config)).connect(name, socket).await?,
                request,
            )
            .await?
        } else {
            http_client::send(url.place.0.connect().await?, request).await?
        };
        let date = reply.header("date").and_then(|date| httpdate::parse_http_date(date).ok());
        if let Some(end) = watch.expires.get().filter(|end| date > Some(**end)) {
            return Err(io::Error::other(format!(
                "its certificate expired at {}",
                clock::rfc3339(*end)
            )));
        }
        let status = reply.status;
        let body = serde_json::from_slice(&reply.whole(MAX_BYTES).await?).unwrap_or_default();
        Ok(Answer { status, body, date })
    }

    pub(crate) async fn ask(
        &self,
        url: &WebUrl,
        request: Builder,
        body: String,
    ) -> Result<Answer, String> {
        let cause =
            match tokio::time::timeout(DEADLINE, Box::pin(self.exchange(url, request, body))).await
            {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(error)) => {
                    TlsFault::find(&error).map_or_else(|| text::chain(&error), |tls| tls.cause)
                }
                Err(_) => "no answer in time".into(),
            };
        Err(format!("{url}: {cause}"))
    }

    /// The provider's description of itself, and the URL that this has under `key`.
    pub(crate) async fn discover(&self, key: &str) -> Result<(Answer, WebUrl), String> {
        let issuer = self.issuer.whole.trim_end_matches('/');
        let url = format!("{issuer}/.well-known/openid-configuration").parse()?;
        let answer = self.ask(&url, Request::builder(), String::new()).await?;
        let Some(named) = answer.body["issuer"].as_str() else {
            return Err(format!(
                "{url}: {}, and no description of an OIDC provider",
                answer.status
            ));
        };
        if named.trim_end_matches('/') != issuer {
            return Err(format!("{issuer} calls itself {}", text::quote(named)));
        }
        let found = answer.body[key].as_str().and_then(|one| one.parse::<WebUrl>().ok());
        let found = found.filter(|one| one.is_secure || !url.is_secure);
        Ok((
            answer,
            found.ok_or_else(|| format!("{issuer} has no {key} that is as secure as it is"))?,
        ))
    }
}
