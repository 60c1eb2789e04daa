//! Makes this device's keys, has the hub certify them, and stores the result.
//!
//! The keys are saved before they are sent, and the hub gives the same keys the same answer. So after
//! a lost reply or a power cut, another try finishes the job and spends no more of the token.

use crate::config::Config;
use crate::config::enroll::{self, CA, CREDS, Enroll, IDENTITY, RECEIPT, Receipt};
use crate::net::nats::NatsUrl;
use crate::net::pem::{self, Pem};
use crate::net::tls::{self, Anchors, Watch};
use crate::protocol::enroll::{Admission, Application, ENROLL, KEYS_REVOKED, creds_file};
use crate::protocol::stored::Blob;
use crate::protocol::{FORMAT, labels};
use crate::sys::{atomic, digest, text};
use crate::tunnel::dial::{self, DialError, Fault};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING as P256, EcdsaKeyPair, KeyPair as _};
use serde::{Deserialize, Serialize};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

const KEYS: &str = "keys.json";

#[derive(Serialize, Deserialize)]
struct Keys {
    /// In PKCS#8.
    tls: Blob,
    nats_seed: String,
}

impl Keys {
    fn new() -> Option<Self> {
        let tls = EcdsaKeyPair::generate_pkcs8(&P256, &SystemRandom::new()).ok()?;
        Some(Self {
            tls: Blob(tls.as_ref().into()),
            nats_seed: nkeys::KeyPair::new_user().seed().ok()?,
        })
    }

    fn application(&self, config: &Config, Enroll { token, .. }: &Enroll) -> Option<Application> {
        let tls = EcdsaKeyPair::from_pkcs8(&P256, &self.tls.0, &SystemRandom::new()).ok()?;
        Some(Application {
            v: FORMAT,
            token: token.id.clone(),
            secret: token.secret.expose().into(),
            device_id: config.device_id.clone(),
            tls_key: Blob(tls.public_key().as_ref().into()),
            nats_key: nkeys::KeyPair::from_seed(&self.nats_seed).ok()?.public_key().parse().ok()?,
        })
    }
}

/// The user and group that a new file is to be given to, when `sudo fleet-agent` makes it.
pub(super) fn foreign_owner(state_dir: &Path) -> io::Result<(Option<u32>, Option<u32>)> {
    let owner = std::fs::metadata(state_dir)?;
    let is_foreign = rustix::process::geteuid().is_root() && owner.uid() != 0;
    Ok(is_foreign.then(|| (owner.uid(), owner.gid())).unzip())
}

pub(super) fn save(folder: &Path, name: &str, content: &[u8]) -> io::Result<()> {
    let path = folder.join(name);
    atomic::private_folder(folder)?;
    atomic::write(&path, content, atomic::PRIVATE)?;
    let (user, group) = foreign_owner(folder.parent().unwrap_or(folder))?;
    [folder, &path].into_iter().try_for_each(|one| std::os::unix::fs::lchown(one, user, group))
}

fn saved_or_new(
    folder: &Path,
    config: &Config,
    settings: &Enroll,
) -> io::Result<(Keys, Application)> {
    let usable =
        |keys: Keys| keys.application(config, settings).map(|application| (keys, application));
    match text::read_leniently(&folder.join(KEYS)) {
        Ok(content) => {
            if let Some(found) = serde_json::from_slice(content.as_bytes()).ok().and_then(usable) {
                return Ok(found);
            }
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    let (keys, application) =
        Keys::new().and_then(usable).ok_or_else(|| io::Error::other("no random numbers"))?;
    save(folder, KEYS, &serde_json::to_vec(&keys)?)?;
    Ok((keys, application))
}

/// Whether the agent could start from it, and it is from the authority that the token pins.
fn is_sound(admission: &Admission, identity: &str, settings: &Enroll) -> bool {
    let [identity, ca] = [identity, &admission.ca].map(|text| Pem::parse(ENROLL.as_ref(), text));
    let pinned = |all: Vec<_>| {
        all.iter().all(|one: &rustls::pki_types::CertificateDer<'_>| {
            digest::sha256(one).starts_with(&settings.token.pin)
        })
    };
    let is_label = |(key, value): (&String, &String)| {
        labels::check_key(key).and(labels::check_value(value)).is_ok()
    };
    tls::identity(&identity, &identity).is_ok()
        && ca.certificates().is_ok_and(pinned)
        && NatsUrl::parse_list(&admission.nats_urls.join(",")).is_ok()
        && admission.labels.iter().all(is_label)
}

pub(super) async fn enroll(
    config: &Config,
    settings: &Enroll,
    patience: Duration,
) -> Result<(), DialError> {
    match apply(config, settings, patience).await {
        Err(error) if error.cause.ends_with(KEYS_REVOKED) => {
            let _ = std::fs::remove_file(
                enroll::folder(&config.state_dir, &config.device_id).join(KEYS),
            );
            apply(config, settings, patience).await
        }
        outcome => outcome,
    }
}

async fn apply(config: &Config, settings: &Enroll, patience: Duration) -> Result<(), DialError> {
    let (folder, Enroll { url, token }) =
        (enroll::folder(&config.state_dir, &config.device_id), settings);
    let unwritable = |error: io::Error| DialError {
        fault: Fault::Files,
        cause: format!("{}: {error}", folder.display()),
        fix: "enrolling needs a state_dir that this user can write to",
    };
    let (keys, application) = saved_or_new(&folder, config, settings).map_err(unwritable)?;
    let nonsense = || DialError {
        fault: Fault::Rejected,
        cause: format!("{url}: its answer makes no sense"),
        fix: "check that the hub is no older than this agent",
    };
    let pinned = tls::client_config(Anchors::Pinned(token.pin.clone()), None, Watch::default())
        .map_err(|_| nonsense())?;
    let answer = dial::post_within(
        url,
        &pinned,
        ENROLL,
        serde_json::to_vec(&application).unwrap_or_default(),
        patience,
    )
    .await?;
    let admission: Admission = serde_json::from_slice(&answer).map_err(|_| nonsense())?;
    let identity = format!(
        "{}{}{}",
        admission.certificate,
        pem::block("PRIVATE KEY", &keys.tls.0),
        admission.ca
    );
    if !is_sound(&admission, &identity, settings) {
        return Err(nonsense());
    }
    let creds = admission.nats_jwt.as_ref().map(|jwt| (CREDS, creds_file(jwt, &keys.nats_seed)));
    let files = [(IDENTITY, identity), (CA, admission.ca.clone())].into_iter().chain(creds);
    let receipt = serde_json::to_string(&Receipt {
        url: url.to_string(),
        root: token.root.clone(),
        admission,
    })
    .unwrap_or_default();
    files
        .chain([(RECEIPT, receipt)])
        .try_for_each(|(name, content)| save(&folder, name, content.as_bytes()))
        .map_err(unwritable)
}
