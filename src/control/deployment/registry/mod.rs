//! Asks an image registry which bytes a tag stands for now, and on what they run. The calls block.
//!
//! `docs/architecture.md` says why this is not left to an OCI client crate.

pub(crate) mod logins;
mod repository;

pub use logins::local_login;
pub(crate) use repository::Repository;

use crate::control::error::ErrorKind;
use crate::net::tls;
use crate::protocol::login::Login;
use crate::protocol::spec::ImageRef;
use crate::sys::digest;
use data_encoding::BASE64;
use serde_json::Value;
use std::time::Duration;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

/// Advice that only some callers can pass on.
pub(crate) const OR_NO_PIN: &str = ", or apply with --no-pin";
const DEADLINE: Duration = Duration::from_secs(30);
/// For a question whose answer is only a warning.
const SHORT_DEADLINE: Duration = Duration::from_secs(5);
/// After a 429, unless the registry names a time. These are podman's.
const WAITS: [u64; 4] = [2, 4, 8, 16];
const LONGEST_WAIT: u64 = 60;
const MAX_ANSWER_BYTES: u64 = 4 << 20;
/// The multi-platform types come first, so that one digest serves every architecture.
const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json";

#[derive(Debug, thiserror::Error)]
pub enum PinError {
    #[error("{0}; check the name and the network{OR_NO_PIN}")]
    Unreachable(String),
    #[error("the registry has no such image or tag")]
    NotFound,
    #[error(
        "the registry refused access; check the name, and for a private image that registry_secret names a login that it takes"
    )]
    Denied,
    #[error("{0}")]
    Odd(String),
}

impl PinError {
    pub(super) fn kind(&self) -> ErrorKind {
        match self {
            Self::Unreachable(_) | Self::Odd(_) => ErrorKind::Unavailable,
            Self::NotFound => ErrorKind::NotFound,
            Self::Denied => ErrorKind::Forbidden,
        }
    }
}

impl From<ureq::Error> for PinError {
    fn from(error: ureq::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}

/// With `insecure`, or on loopback, the registry may have any certificate or none.
pub fn pin(image: &ImageRef, login: Option<&Login>, insecure: bool) -> Result<ImageRef, PinError> {
    let digest =
        Client::new(image, login, insecure, DEADLINE, &WAITS).by_any_scheme(Client::digest)?;
    image
        .pinned_to(&digest)
        .map_err(|_| PinError::Odd("the registry's digest is not a SHA-256".into()))
}

/// The Linux platforms that an image has.
#[derive(Debug, Default)]
pub(crate) struct Platforms {
    /// Such as `amd64` and `arm/v7`.
    pub names: Vec<String>,
    /// Otherwise it is one image, which podman pulls whatever it is for.
    pub is_index: bool,
}

impl Platforms {
    /// `machine` is the kernel's word, which tells the generations of 32-bit ARM apart.
    pub(crate) fn run_on(&self, arch: &str, machine: &str) -> bool {
        self.names.is_empty()
            || self.names.iter().any(|name| {
                match (arch, name.split('/').next().unwrap_or_default()) {
                    ("arm", "arm") => !machine.starts_with("armv6") || name.as_str() <= "arm/v6",
                    ("arm64", "arm") | ("amd64", "386") => !self.is_index,
                    (own, built) => own == built,
                }
            })
    }
}

/// Of an index's entry or an image's config, if it is for Linux.
pub(crate) fn platform_name(platform: &Value) -> Option<String> {
    match (platform["architecture"].as_str()?, platform["variant"].as_str()) {
        _ if platform["os"] != "linux" => None,
        ("arm", Some(variant)) => Some(format!("arm/{variant}")),
        (architecture, _) => Some(architecture.into()),
    }
}

pub(crate) fn platforms(
    image: &ImageRef,
    login: Option<&Login>,
    insecure: bool,
) -> Result<Platforms, PinError> {
    Client::new(image, login, insecure, SHORT_DEADLINE, &[]).by_any_scheme(Client::platforms)
}

fn agent(image: &ImageRef, insecure: bool, deadline: Duration) -> Agent {
    let system = if insecure { Vec::new() } else { crate::net::system_roots::load() };
    let roots: Vec<_> = system.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(tls::provider())
        .root_certs(RootCerts::new_with_certs(&roots))
        .disable_verification(insecure);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(Proxy::try_from_env().filter(|_| !image.is_on_loopback()))
        .user_agent(concat!("fleetctl/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_resolve(Some(DEADLINE))
        .timeout_connect(Some(DEADLINE))
        .timeout_recv_response(Some(DEADLINE))
        .timeout_global(Some(deadline));
    config.build().into()
}

struct Client<'a> {
    agent: Agent,
    image: &'a ImageRef,
    login: Option<&'a Login>,
    insecure: bool,
    waits: &'a [u64],
    scheme: &'static str,
    authorization: Option<String>,
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn body(mut response: Response<Body>) -> Result<Vec<u8>, PinError> {
    Ok(response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?)
}

fn successful(response: Response<Body>) -> Result<Response<Body>, PinError> {
    match response.status() {
        StatusCode::OK => Ok(response),
        StatusCode::NOT_FOUND => Err(PinError::NotFound),
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(PinError::Denied),
        status => Err(PinError::Odd(format!("the registry answered {status}"))),
    }
}

impl<'a> Client<'a> {
    fn new(
        image: &'a ImageRef,
        login: Option<&'a Login>,
        insecure: bool,
        deadline: Duration,
        waits: &'a [u64],
    ) -> Self {
        let insecure = insecure || image.is_on_loopback();
        let agent = agent(image, insecure, deadline);
        Self { agent, image, login, insecure, waits, scheme: "https", authorization: None }
    }

    fn by_any_scheme<T>(
        mut self,
        ask: impl Fn(&mut Self) -> Result<T, PinError>,
    ) -> Result<T, PinError> {
        match ask(&mut self) {
            Err(PinError::Unreachable(_)) if self.insecure => {
                ask(&mut Self { scheme: "http", ..self })
            }
            answer => answer,
        }
    }

    /// Sends it again while the registry is busy.
    fn patiently(
        &self,
        send: impl Fn() -> Result<Response<Body>, ureq::Error>,
    ) -> Result<Response<Body>, PinError> {
        let mut response = send()?;
        for usual in self.waits {
            if response.status() != StatusCode::TOO_MANY_REQUESTS {
                break;
            }
            let asked = header(&response, "Retry-After").and_then(|seconds| seconds.parse().ok());
            std::thread::sleep(Duration::from_secs(asked.unwrap_or(*usual).min(LONGEST_WAIT)));
            response = send()?;
        }
        Ok(response)
    }

    /// Asks for something of the repository's, and logs in if the registry wants that.
    fn ask(&mut self, is_head: bool, path: &str) -> Result<Response<Body>, PinError> {
        let host = match self.image.registry() {
            "docker.io" => "registry-1.docker.io",
            host => host,
        };
        let url = format!("{}://{host}/v2/{}/{path}", self.scheme, self.image.repository());
        let send = |client: &Self| {
            client.patiently(|| {
                let request =
                    if is_head { client.agent.head(&url) } else { client.agent.get(&url) };
                let authorization = client.authorization.iter();
                let request = authorization
                    .fold(request, |request, value| request.header("Authorization", value));
                request.header("Accept", MANIFESTS).call()
            })
        };
        let response = send(self)?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }
        self.authorization =
            self.authorization(header(&response, "WWW-Authenticate").unwrap_or_default())?;
        send(self)
    }

    fn get(&mut self, path: &str) -> Result<Vec<u8>, PinError> {
        body(successful(self.ask(false, path)?)?)
    }

    fn digest(&mut self) -> Result<String, PinError> {
        let path = format!("manifests/{}", self.image.tag().unwrap_or("latest"));
        // Docker Hub counts a GET as a pull, but not a HEAD.
        let response = self.ask(true, &path)?;
        if response.status() != StatusCode::METHOD_NOT_ALLOWED
            && let Some(digest) = header(&successful(response)?, "Docker-Content-Digest")
        {
            return Ok(digest.into());
        }
        Ok(format!("sha256:{}", digest::sha256(&self.get(&path)?)))
    }

    fn platforms(&mut self) -> Result<Platforms, PinError> {
        let name = self.image.to_string();
        let reference = name.split_once('@').map(|(_, digest)| digest).or(self.image.tag());
        let mut json = |path: String| {
            Ok::<Value, PinError>(serde_json::from_slice(&self.get(&path)?).unwrap_or_default())
        };
        let manifest = json(format!("manifests/{}", reference.unwrap_or("latest")))?;
        let all = match (manifest["manifests"].as_array(), manifest["config"]["digest"].as_str()) {
            (Some(all), _) => all.iter().map(|one| one["platform"].clone()).collect(),
            (None, Some(config)) => vec![json(format!("blobs/{config}"))?],
            (None, None) => Vec::new(),
        };
        let names = all.iter().filter_map(platform_name);
        Ok(Platforms { names: names.collect(), is_index: manifest["manifests"].is_array() })
    }

    fn authorization(&self, challenges: &str) -> Result<Option<String>, PinError> {
        let basic = self.login.map(|Login { user, password }| {
            format!("Basic {}", BASE64.encode(format!("{user}:{}", password.expose()).as_bytes()))
        });
        let challenges = http_auth::parse_challenges(challenges).unwrap_or_default();
        let Some(bearer) = challenges.iter().find(|one| one.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(basic);
        };
        let parameter = |wanted: &str| {
            bearer
                .params
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(wanted))
                .map(|(_, value)| value.to_unescaped())
        };
        let realm =
            parameter("realm").filter(|realm| realm.starts_with("https://") || self.insecure);
        let realm =
            realm.ok_or(PinError::Odd("the registry names no secure place to log in".into()))?;
        let mut asked = vec![("scope", format!("repository:{}:pull", self.image.repository()))];
        asked.extend(parameter("service").map(|service| ("service", service)));
        let answer =
            self.patiently(|| match self.login.filter(|login| login.user == logins::TOKEN_USER) {
                Some(Login { password, .. }) => {
                    let grant = [
                        ("grant_type", "refresh_token"),
                        ("refresh_token", password.expose()),
                        ("client_id", "fleetctl"),
                    ];
                    let asked = asked.iter().map(|(name, value)| (*name, value.as_str()));
                    self.agent.post(&realm).send_form(asked.chain(grant))
                }
                None => {
                    let request = self.agent.get(&realm).query_pairs(asked.clone());
                    basic
                        .iter()
                        .fold(request, |request, value| request.header("Authorization", value))
                        .call()
                }
            });
        let granted: Value =
            serde_json::from_slice(&body(successful(answer?)?)?).unwrap_or_default();
        Ok(granted["token"]
            .as_str()
            .or(granted["access_token"].as_str())
            .map(|token| format!("Bearer {token}")))
    }
}
