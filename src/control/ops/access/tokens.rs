//! Join tokens, by which devices enrol themselves.

use crate::config::enroll::Enroll;
use crate::config::tunnel::Access;
use crate::control::context::Context;
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::identity::register::{LocalRegister, Principal};
use crate::control::identity::revocation::{self, Revoked};
use crate::control::identity::signer;
use crate::control::identity::tokens::{self, JoinToken};
use crate::control::ops::lookup;
use crate::control::ops::notice::{Notice, Notices};
use crate::control::ops::observer::cancelled;
use crate::control::provision::bundle::{self, Bundle, DeviceOptions, Origin};
use crate::control::state::watch::FleetWatch;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::control::store::value::unix_millis;
use crate::net::pem::Pem;
use crate::protocol::enroll::{PIN_DIGITS, Token, TokenId};
use crate::protocol::labels::MAX_LABELS;
use crate::protocol::names::DeviceId;
use crate::protocol::signature::PublicKey;
use crate::sys::{digest, random};
use anyhow::{Context as _, Error};
use std::path::PathBuf;
use std::time::Duration;

pub(crate) struct TokenRequest {
    /// How many devices it admits.
    pub uses: u32,
    pub ttl: Duration,
    /// It is only for this device, whose present identity is revoked now.
    pub replace: Option<DeviceId>,
    /// The labels and URLs go with the token. The rest is for the config in `out`.
    pub device: DeviceOptions,
    /// A folder for a config that holds the token.
    pub out: Option<PathBuf>,
}

async fn mint(context: &Context, bucket: &Bucket) -> OpResult<Enroll> {
    let Some(gateway) = &context.gateway else {
        return Err(ErrorKind::Invalid
            .because("a token needs a context that has a hub")
            .with(Remedy::InitFirst));
    };
    let root = signer::own(bucket).await?.root.clone();
    Ok(Enroll { url: gateway.url.clone(), token: new_token(gateway, root)? })
}

fn new_token(gateway: &Access, root: PublicKey) -> anyhow::Result<Token> {
    let authorities =
        Pem::read(gateway.ca.as_ref().unwrap_or(&gateway.identity))?.certificates()?;
    let authority = authorities.last().context("the context has no authority's certificate")?;
    Ok(Token {
        id: random::token::<4>()?.parse().map_err(Error::msg)?,
        secret: random::token::<16>()?.into(),
        pin: digest::short(authority, PIN_DIGITS),
        root,
    })
}

/// `approve_online` is asked before a device that is online is replaced. `created` gets the token
/// as soon as it is valid, so that it isn't lost if the config can't be written.
pub(crate) async fn create(
    context: &Context,
    request: TokenRequest,
    approve_online: impl FnOnce(&DeviceId) -> anyhow::Result<()>,
    created: impl FnOnce(&Enroll) -> anyhow::Result<()>,
    notices: Notices,
) -> OpResult<Enroll> {
    let TokenRequest { uses, ttl, replace, mut device, out } = request;
    let needs_config = !(device.allow.is_empty()
        && device.targets.is_empty()
        && device.fragments.is_empty()
        && device.nats_urls.iter().all(|url| url.login().is_none()));
    if needs_config && out.is_none() {
        let cause = "permissions, tunnel targets, config fragments and logins go into the device's config, not the token";
        return Err(ErrorKind::Invalid.because(cause).with(Remedy::GiveFolder));
    } else if device.labels.len() > MAX_LABELS {
        return Err(ErrorKind::Invalid.because(format!("a device has at most {MAX_LABELS} labels")));
    }
    let bucket = Bucket::open(&context.target).await?;
    let enroll = mint(context, &bucket).await?;
    let stored = JoinToken {
        by: signer::own(&bucket).await?.holder().cloned(),
        uses,
        expires: unix_millis().saturating_add(ttl.as_millis().try_into().unwrap_or(u64::MAX)),
        labels: std::mem::take(&mut device.labels),
        nats_urls: device.nats_urls.iter().map(ToString::to_string).collect(),
        replace: replace.clone(),
        ..JoinToken::default()
    };
    if let Some(folder) = &out {
        bundle::check_vacant(folder)?;
    }
    let origin = Origin::Enrolled(&enroll, replace.as_ref());
    let bundle = Bundle::new(context, origin, &device, &Revoked::default())?;
    if let Some(folder) = &context.authority {
        LocalRegister::at(folder).publish_missing(&bucket).await?;
    }
    if let Some(id) = &replace {
        let folder = lookup::authority(context)?;
        if FleetWatch::load(&context.target, Some(id)).await?.online(id).is_some() {
            approve_online(id).map_err(cancelled)?;
        }
        let logins =
            revocation::revoke(&context.target, &bucket, folder, &Principal::device(id)).await?;
        notices.send(Notice::Replaced(id, logins))?;
    }
    tokens::create(&bucket, &enroll.token.id, enroll.token.secret.expose(), stored).await?;
    created(&enroll).map_err(cancelled)?;
    if let Some(folder) = &out {
        bundle::put(&bundle.files, folder).map_err(|error| ErrorKind::Invalid.caused_by(error))?;
    }
    Ok(enroll)
}

pub(crate) async fn list(target: &Target) -> OpResult<Vec<(TokenId, JoinToken)>> {
    Ok(tokens::list(&Bucket::open(target).await?).await?)
}

/// Devices that the token has enrolled stay.
pub(crate) async fn revoke(target: &Target, id: &TokenId) -> OpResult<()> {
    let bucket = Bucket::open(target).await?;
    if bucket.read(tokens::key(id)).await?.is_none() {
        return Err(ErrorKind::NotFound
            .because(format!("there is no token {id}"))
            .with(Remedy::ListTokens));
    }
    Ok(tokens::revoke(&bucket, id).await?)
}
