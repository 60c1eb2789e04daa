//! Asks an image registry which bytes a tag stands for now. The calls block.
//!
//! `docs/architecture.md` says why this is not left to an OCI client crate.

use crate::control::error::ErrorKind;
use crate::net::tls;
use crate::protocol::login::Login;
use crate::protocol::spec::ImageRef;
use crate::sys::{digest, text};
use data_encoding::BASE64;
use serde_json::Value;
use std::path::PathBuf;
use std::time::Duration;
use ureq::http::{Response, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

const DEADLINE: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: u64 = 4 << 20;
/// The multi-platform types come first, so that one digest serves every architecture.
const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json";

#[derive(Debug, thiserror::Error)]
pub enum PinError {
    #[error("{0}; check the name and the network, or apply with --no-pin")]
    Unreachable(String),
    #[error("the registry has no such image or tag")]
    NotFound,
    #[error(
        "the registry refused access; check the name, and for a private image set registry_secret"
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
    let insecure = insecure || image.is_on_loopback();
    let client = Client { agent: agent(image, insecure), image, login, insecure };
    let digest = match client.digest("https") {
        Err(PinError::Unreachable(_)) if insecure => client.digest("http"),
        answer => answer,
    };
    image
        .pinned_to(&digest?)
        .map_err(|_| PinError::Odd("the registry's digest is not a SHA-256".into()))
}

/// What `podman login` or `docker login` has saved on this machine.
pub fn local_login(registry: &str) -> Option<Login> {
    let places = [
        ("REGISTRY_AUTH_FILE", None),
        ("XDG_RUNTIME_DIR", Some("containers/auth.json")),
        ("DOCKER_CONFIG", Some("config.json")),
        ("HOME", Some(".docker/config.json")),
    ];
    places.into_iter().find_map(|(variable, file)| {
        let mut path = PathBuf::from(std::env::var_os(variable)?);
        path.extend(file);
        Login::parse(text::read_leniently(&path).ok()?.as_bytes(), registry).ok()
    })
}

fn agent(image: &ImageRef, insecure: bool) -> Agent {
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
        .timeout_global(Some(DEADLINE));
    config.build().into()
}

struct Client<'a> {
    agent: Agent,
    image: &'a ImageRef,
    login: Option<&'a Login>,
    insecure: bool,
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

impl Client<'_> {
    fn digest(&self, scheme: &str) -> Result<String, PinError> {
        let host = match self.image.registry() {
            "docker.io" => "registry-1.docker.io",
            host => host,
        };
        let tag = self.image.tag().unwrap_or("latest");
        let url = format!("{scheme}://{host}/v2/{}/manifests/{tag}", self.image.repository());
        let ask = |request: ureq::RequestBuilder<_>, authorization: &Option<String>| {
            let request = authorization
                .iter()
                .fold(request, |request, value| request.header("Authorization", value));
            request.header("Accept", MANIFESTS).call()
        };
        // Docker Hub counts a GET as a pull, but not a HEAD.
        let mut response = ask(self.agent.head(&url), &None)?;
        let mut authorization = None;
        if response.status() == StatusCode::UNAUTHORIZED {
            authorization =
                self.authorization(header(&response, "WWW-Authenticate").unwrap_or_default())?;
            response = ask(self.agent.head(&url), &authorization)?;
        }
        match header(&successful(response)?, "Docker-Content-Digest") {
            Some(digest) => Ok(digest.into()),
            None => {
                let manifest = body(successful(ask(self.agent.get(&url), &authorization)?)?)?;
                Ok(format!("sha256:{}", digest::sha256(&manifest)))
            }
        }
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
        let mut request = self
            .agent
            .get(&realm)
            .query("scope", format!("repository:{}:pull", self.image.repository()));
        request = request.query_pairs(parameter("service").map(|service| ("service", service)));
        request =
            basic.iter().fold(request, |request, value| request.header("Authorization", value));
        let granted: Value =
            serde_json::from_slice(&body(successful(request.call()?)?)?).unwrap_or_default();
        Ok(granted["token"]
            .as_str()
            .or(granted["access_token"].as_str())
            .map(|token| format!("Bearer {token}")))
    }
}
