//! Letting devices log in by OIDC: setting that up, and deciding which ids may.

use crate::control::context::Context;
use crate::control::error::{ErrorKind, OpResult, StoreError};
use crate::control::identity::access_token::Rules;
use crate::control::identity::authority::PUBLIC;
use crate::control::identity::callout::{self, Settings};
use crate::control::identity::register::{
    Identities, LocalRegister, OidcDevice, Principal, write_local,
};
use crate::control::identity::resolver::Resolver;
use crate::control::identity::revocation::{self, Revoked};
use crate::control::identity::server;
use crate::control::ops::lookup;
use crate::control::provision::bundle;
use crate::control::store::audit;
use crate::control::store::bucket::Bucket;
use crate::control::store::connection::Connection;
use crate::control::store::target::Target;
use crate::net::nats::Endpoint;
use crate::net::provider::{Provider, WebUrl};
use crate::protocol::FORMAT;
use crate::protocol::audit::AuditEntry;
use crate::protocol::names::{DeviceId, is_loopback};
use crate::protocol::stored::Stored;
use crate::sys::{atomic, text};
use anyhow::{Context as _, Error};
use semver::Version;
use std::path::{Path, PathBuf};
use tokio::sync::watch;

/// Before it, the server ignores the callout, and lets anyone in as the sentinel.
const HAS_CALLOUT: Version = Version::new(2, 10, 0);
/// Before it, `default_sentinel` keeps the server from starting.
const HAS_DEFAULT_SENTINEL: Version = Version::new(2, 11, 2);

pub(crate) struct Enabled {
    /// The oldest of the servers.
    pub version: Version,
    /// The file that each device's config must name, since the servers have no default.
    pub sentinel: Option<PathBuf>,
    /// The servers' configs that were changed.
    pub configs: Vec<PathBuf>,
    /// For `[trust] root_keys`.
    pub root: Option<String>,
}

async fn oldest_server(target: &Target) -> OpResult<Version> {
    let mut oldest = None;
    for url in &target.nats.urls {
        let nats = Endpoint { urls: vec![url.clone()], ..target.nats.clone() };
        let version = Connection::connect(&Target { nats, ..target.clone() })
            .await?
            .client()
            .server_info()
            .version;
        let version = Version::parse(&version).map_err(|_| StoreError::Malformed(version))?;
        oldest = oldest.into_iter().chain([version]).min();
    }
    Ok(oldest.ok_or(StoreError::Disconnected)?)
}

/// Gives those of the folder's configs for the server that this changed.
fn amend_configs(
    target: &Target,
    folder: &Path,
    lines: Option<&str>,
) -> anyhow::Result<Vec<PathBuf>> {
    let nodes = target.nats.urls.len();
    let mut changed = Vec::new();
    for path in (0..nodes).map(|node| folder.join(server::file_name(node, nodes))) {
        let old = text::read(&path).with_context(|| path.display().to_string())?;
        let new = server::with_oidc_lines(&old, lines);
        if new != old {
            atomic::write(&path, new.as_bytes(), PUBLIC)
                .with_context(|| path.display().to_string())?;
            changed.push(path);
        }
    }
    Ok(changed)
}

/// It can be run again, for other rules or after an upgrade of NATS.
pub(crate) async fn enable(
    context: &Context,
    mut rules: Rules,
    ca: Option<PathBuf>,
) -> OpResult<Enabled> {
    let (target, folder) = (&context.target, lookup::authority(context).await?);
    let issuer: WebUrl = rules.issuer.parse().map_err(Error::msg)?;
    if !issuer.is_secure && !is_loopback(&issuer.place.0.host) {
        return Err(ErrorKind::Invalid.because(
            "over http, whoever is in between could give the hub keys of their own; use https",
        ));
    }
    let version = oldest_server(target).await?;
    if version < HAS_CALLOUT {
        return Err(ErrorKind::Invalid.because(format!(
            "nats-server {version} has no auth callout, and would let anyone in; upgrade it to {HAS_DEFAULT_SENTINEL} or later, or at least to 2.10"
        )));
    }
    let resolver = Resolver::open(target, folder).await?;
    let resolver = resolver.context("this needs the NATS that `fleetctl init` configures")?;
    let certificates = ca.as_deref().map(bundle::certificates_of).transpose()?;
    let fetched = callout::fetch_keys(&Provider { issuer, ca }).await;
    rules.issuer = fetched
        .map_err(|cause| {
            ErrorKind::Unavailable.because(format!(
                "{cause}; check --issuer, and --issuer-ca if no public authority has certified it"
            ))
        })?
        .0;

    let bucket = Bucket::open(target).await?;
    // The hub refuses an id that was issued another way, and knows only those in the bucket.
    LocalRegister::at(folder).publish_missing(&bucket).await?;
    callout::make_files(folder)?;
    resolver.renew_rights().await?;
    callout::put_account(&resolver, folder).await?;
    let sentinel = folder.join(callout::SENTINEL);
    let mut lines = "max_control_line: 32768\n".to_owned();
    let has_default = version >= HAS_DEFAULT_SENTINEL;
    if has_default {
        let login = text::read(&sentinel).with_context(|| sentinel.display().to_string())?;
        lines += &format!("default_sentinel: \"{}\"\n", login.trim());
    }
    let configs = amend_configs(target, folder, Some(&lines))?;
    let own_ca = folder.join(callout::CA);
    match certificates {
        Some(pem) => atomic::write(&own_ca, pem.as_bytes(), PUBLIC),
        None if own_ca.exists() => std::fs::remove_file(&own_ca),
        None => Ok(()),
    }
    .with_context(|| own_ca.display().to_string())?;
    let detail = format!("{}, audience {}, role {}", rules.issuer, rules.audience, rules.role);
    write_local(&folder.join(callout::SETTINGS), &Settings { v: FORMAT, rules: Some(rules) })?;
    audit::record(&bucket, [AuditEntry::new("oidc enable", &detail)]).await;
    let root = bucket.signer().await?.map(|signer| signer.root.to_string());
    Ok(Enabled { version, sentinel: (!has_default).then_some(sentinel), configs, root })
}

/// Gives the servers' configs that it changed. Connections that are open last until their tokens end.
pub(crate) async fn disable(context: &Context) -> OpResult<Vec<PathBuf>> {
    let folder = lookup::authority(context).await?;
    if callout::rules(folder)?.is_none() {
        return Err(ErrorKind::NotFound.because("logging in by OIDC is off already"));
    }
    write_local(&folder.join(callout::SETTINGS), &Settings { v: FORMAT, rules: None })?;
    let configs = amend_configs(&context.target, folder, None)?;
    audit::record(&Bucket::open(&context.target).await?, [AuditEntry::new("oidc disable", "")])
        .await;
    Ok(configs)
}

pub(crate) async fn rules(context: &Context) -> OpResult<Option<Rules>> {
    Ok(callout::rules(lookup::authority(context).await?)?)
}

/// Lets a device that was revoked log in by OIDC.
pub(crate) async fn readmit(context: &Context, id: &DeviceId) -> OpResult<()> {
    let folder = lookup::authority(context).await?;
    let bucket = Bucket::open(&context.target).await?;
    let revoked = revocation::known(folder, Some(&bucket)).await?;
    let principal = Principal::device(id);
    if revoked
        .valid(&principal, &LocalRegister::at(folder).publish(&bucket, &principal).await?)
        .next()
        .is_some()
    {
        return Err(ErrorKind::Conflict.because(format!(
            "{id} has an identity of this fleet's own; `fleetctl device revoke {id}` ends that"
        )));
    }
    let Some(through) = revoked.through(&principal) else {
        return Err(ErrorKind::NotFound
            .because(format!("{id} is not revoked, and needs no more than a token")));
    };
    enter(&bucket, id, Some(through)).await?;
    audit::record(&bucket, [AuditEntry::new("oidc readmit", "").on([id])]).await;
    Ok(())
}

async fn enter(bucket: &Bucket, id: &DeviceId, readmitted: Option<u64>) -> Result<(), StoreError> {
    let key = OidcDevice::key(id);
    let bytes = OidcDevice { v: FORMAT, readmitted }
        .encode()
        .map_err(|cause| StoreError::Stored(key.clone(), cause))?;
    bucket.write(key, &bytes, Default::default()).await
}

/// For the hub: whether an id whose token is sound may log in. Tells whether this is its first time.
pub(crate) async fn admit(
    bucket: &Bucket,
    id: &DeviceId,
    revoked: &watch::Sender<Revoked>,
) -> OpResult<bool> {
    let principal = Principal::device(id);
    let (issued, known) = tokio::try_join!(
        bucket.get::<Identities>(principal.key()),
        bucket.get::<OidcDevice>(OidcDevice::key(id))
    )?;
    let issued = issued.unwrap_or_default();
    let has_other = revoked.borrow().valid(&principal, &issued).next().is_some();
    let through = revoked.borrow().through(&principal);
    if has_other {
        return Err(ErrorKind::Forbidden.because(format!(
            "the id {id} was issued another way, by `device add` or a join token"
        )));
    } else if through.is_some() && through != known.as_ref().and_then(|one| one.readmitted) {
        return Err(ErrorKind::Forbidden.because(format!(
            "the device {id} is revoked; `fleetctl oidc readmit {id}` lets it in again"
        )));
    } else if known.is_none() {
        enter(bucket, id, None).await?;
    }
    Ok(known.is_none())
}
