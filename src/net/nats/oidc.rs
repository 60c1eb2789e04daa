//! Logs in with an OIDC provider's access token, which the hub checks for NATS.

use super::secret::{CredentialsError, SecretSource};
use crate::net::pem::Pem;
use crate::net::provider::{Answer, Provider};
use crate::net::tls;
use crate::sys::clock;
use crate::sys::task::lock;
use data_encoding::{BASE64, BASE64URL_NOPAD};
use hyper::Request;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use rustls::SignatureScheme;
use rustls::sign::Signer;
use serde_json::{Value, json};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use tokio::time::Instant;

/// Several servers' URLs are tried in a row, and the provider is asked once for them all.
const REST: Duration = Duration::from_secs(1);
const LONGEST_LIFE: Duration = Duration::from_hours(24 * 365);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Grant {
    /// A service user's key file, and the project's id.
    Zitadel { key: PathBuf, audience: String },
    /// `parameters` go into the request as they are.
    Client { id: String, secret: SecretSource, parameters: Vec<(&'static str, String)> },
}

/// How a device gets its token. Its clones share the one that it has.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Oidc {
    pub(crate) provider: Provider,
    pub(crate) grant: Grant,
    /// The login that leads to the hub's check, for a server that has no default one.
    pub(crate) sentinel: Option<SecretSource>,
    pub(crate) held: Held,
}

#[derive(Clone, Default)]
pub(crate) struct Held(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    token: Option<Token>,
    /// When the provider was last asked, and how that failed.
    asked: Option<(Instant, Option<NoToken>)>,
}

/// Its times are on the monotonic clock, so a wrong date changes nothing.
#[derive(Clone)]
struct Token {
    text: String,
    renew_at: Instant,
    ends: Instant,
}

/// It is no setting, so it makes no two configs differ.
impl PartialEq for Held {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Held {}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// Why there is no token.
#[derive(Debug, Clone)]
pub(crate) enum NoToken {
    Files(String),
    Unreachable(String),
    /// With the remedy.
    Refused(String, &'static str),
}

fn unusable(cause: impl ToString) -> NoToken {
    NoToken::Files(cause.to_string())
}

fn encode(part: &Value) -> String {
    BASE64URL_NOPAD.encode(part.to_string().as_bytes())
}

/// The claims of a JWT, unverified.
pub(crate) fn claims(jwt: &str) -> Option<Value> {
    serde_json::from_slice(&BASE64URL_NOPAD.decode(jwt.split('.').nth(1)?.as_bytes()).ok()?).ok()
}

/// The file's fields, and its key.
fn zitadel_key(path: &Path) -> Result<(Value, Box<dyn Signer>), CredentialsError> {
    let source = SecretSource::File(path.into());
    let file: Value = serde_json::from_slice(source.read()?.as_bytes()).unwrap_or_default();
    let signer = || {
        file["keyId"].as_str().and(file["userId"].as_str())?;
        let key = Pem::parse(path, file["key"].as_str()?).key().ok()?;
        tls::provider()
            .key_provider
            .load_private_key(key)
            .ok()?
            .choose_scheme(&[SignatureScheme::RSA_PKCS1_SHA256])
    };
    let signer = signer().ok_or_else(|| {
        source.error("not a Zitadel service user's key, with keyId, userId and an RSA key")
    })?;
    Ok((file, signer))
}

/// It is dated by the provider's clock, which allows it no lead.
fn assertion(path: &Path, described: &Answer) -> Result<String, NoToken> {
    let (file, signer) = zitadel_key(path).map_err(unusable)?;
    let now = clock::since_epoch(described.date.unwrap_or_else(SystemTime::now)).as_secs();
    let user = &file["userId"];
    let claims = json!({ "iss": user, "sub": user, "aud": described.body["issuer"], "iat": now.saturating_sub(5), "exp": now + 300 });
    let signed =
        format!("{}.{}", encode(&json!({ "alg": "RS256", "kid": file["keyId"] })), encode(&claims));
    let signature = signer.sign(signed.as_bytes()).map_err(unusable)?;
    Ok(format!("{signed}.{}", BASE64URL_NOPAD.encode(&signature)))
}

impl Oidc {
    pub(super) fn file(&self) -> Option<&Path> {
        match &self.grant {
            Grant::Zitadel { key: path, .. }
            | Grant::Client { secret: SecretSource::File(path), .. } => Some(path),
            Grant::Client { .. } => None,
        }
    }

    /// Reads every file, and gives the sentinel.
    pub(super) fn check_files(&self) -> Result<Option<String>, CredentialsError> {
        match &self.grant {
            Grant::Zitadel { key, .. } => drop(zitadel_key(key)?),
            Grant::Client { secret, .. } => drop(secret.read()?),
        }
        self.sentinel.as_ref().map(|source| Ok(source.read()?.trim().into())).transpose()
    }

    async fn fetch(&self) -> Result<Token, NoToken> {
        let (described, url) =
            self.provider.discover("token_endpoint").await.map_err(NoToken::Unreachable)?;
        let mut request =
            Request::post("/").header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let (kind, parameters) = match &self.grant {
            Grant::Zitadel { key, audience } => {
                let scope = format!(
                    "openid urn:zitadel:iam:org:project:id:{audience}:aud urn:zitadel:iam:org:projects:roles"
                );
                (
                    "urn:ietf:params:oauth:grant-type:jwt-bearer",
                    vec![("assertion", assertion(key, &described)?), ("scope", scope)],
                )
            }
            Grant::Client { id, secret, parameters } => {
                let secret = secret.read().map_err(unusable)?;
                let pair = [id, secret.trim()].map(|part| {
                    String::from_iter(form_urlencoded::byte_serialize(part.as_bytes()))
                });
                request = request.header(
                    AUTHORIZATION,
                    format!("Basic {}", BASE64.encode(pair.join(":").as_bytes())),
                );
                ("client_credentials", parameters.clone())
            }
        };
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", kind)
            .extend_pairs(parameters)
            .finish();
        let asked = Instant::now();
        let Answer { status, body, .. } =
            self.provider.ask(&url, request, form).await.map_err(NoToken::Unreachable)?;
        let Some(text) = body["access_token"].as_str() else {
            let words = ["error", "error_description"]
                .map(|key| body[key].as_str().unwrap_or_default())
                .join(": ");
            return Err(match status.as_u16() {
                400..=403 => NoToken::Refused(
                    format!("the provider refuses this device's key or secret ({words})"),
                    "check it, and what is asked for, against the provider's settings",
                ),
                _ => NoToken::Unreachable(format!("{url}: {status}")),
            });
        };
        let Some(claims) = claims(text).filter(Value::is_object) else {
            let fix = "have the provider issue JWTs; in Zitadel, set the service user's access token type to JWT";
            return Err(NoToken::Refused(
                "the provider's token is opaque, so the hub can't check it".into(),
                fix,
            ));
        };
        let stated = claims["exp"]
            .as_u64()
            .zip(claims["iat"].as_u64())
            .map(|(end, start)| end.saturating_sub(start));
        let life = Duration::from_secs(body["expires_in"].as_u64().or(stated).unwrap_or(300))
            .clamp(REST * 2, LONGEST_LIFE);
        // Spread, so that a fleet that started together doesn't renew together.
        let renew_at = asked + life / 100 * fastrand::u32(50..75);
        Ok(Token { text: text.into(), renew_at, ends: asked + life })
    }

    /// Gets a new token if that is due.
    pub(crate) async fn renew(&self) -> Result<(), NoToken> {
        let asked = lock(&self.held.0).asked.clone();
        if self.renew_at() > Some(Instant::now()) {
            return Ok(());
        } else if let Some((_, failure)) = asked.filter(|(at, _)| at.elapsed() < REST) {
            return failure.map_or(Ok(()), Err);
        }
        let fetched = Box::pin(self.fetch()).await;
        let mut state = lock(&self.held.0);
        state.asked = Some((Instant::now(), fetched.as_ref().err().cloned()));
        state.token = Some(fetched?);
        Ok(())
    }

    pub(crate) fn renew_at(&self) -> Option<Instant> {
        lock(&self.held.0).token.as_ref().map(|token| token.renew_at)
    }

    /// Unless it has run out.
    pub(super) fn token(&self) -> Option<String> {
        let token = lock(&self.held.0).token.clone();
        token.filter(|token| token.ends > Instant::now()).map(|token| token.text)
    }

    /// After a refusal: a new token may have the role that this one lacks. This one stays meanwhile,
    /// since the refusal may only mean that no hub is up.
    pub(super) fn doubt(&self) {
        lock(&self.held.0).token.iter_mut().for_each(|token| token.renew_at = Instant::now());
    }
}
