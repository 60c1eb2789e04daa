//! Join tokens, by which devices enrol themselves.

use crate::config::enroll::Enroll;
use crate::config::tunnel::Access;
use crate::control::context::Context;
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::identity::register::{Identities, LocalRegister, Principal};
use crate::control::identity::revocation::{self, Revoked};
use crate::control::identity::signer;
use crate::control::identity::tokens::{self, JoinToken};
use crate::control::ops::lookup;
use crate::control::ops::notice::{Notice, Notices};
use crate::control::ops::observer::cancelled;
use crate::control::provision::bundle::{self, Bundle, DeviceOptions, Origin};
use crate::control::provision::options::{self, SavedOptions};
use crate::control::state::watch::FleetWatch;
use crate::control::store::audit;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::net::pem::Pem;
use crate::protocol::audit::AuditEntry;
use crate::protocol::enroll::{PIN_DIGITS, Token, TokenId};
use crate::protocol::keys::Key;
use crate::protocol::labels::{self, ARCH, DEVICE_ID, MAX_LABELS, OS};
use crate::protocol::names::DeviceId;
use crate::protocol::record::DeviceRecord;
use crate::protocol::signature::PublicKey;
use crate::sys::{clock, digest, random};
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

async fn expiry(bucket: &Bucket, ttl: Duration) -> OpResult<u64> {
    Ok(clock::unix_millis(bucket.now().await?)
        .saturating_add(ttl.as_millis().try_into().unwrap_or(u64::MAX)))
}

/// A device that is to get a new card.
struct Former {
    options: SavedOptions,
    /// Otherwise only its heartbeat and its token tell, and they have no tunnel targets.
    is_whole: bool,
    is_online: bool,
}

impl Former {
    async fn find(bucket: &Bucket, id: &DeviceId) -> OpResult<Self> {
        let watch = FleetWatch::load(bucket.target(), Some(id)).await?;
        let identities: Identities =
            bucket.get(Principal::device(id).key()).await?.unwrap_or_default();
        let heard = watch.view.device(id).map(|device| &device.info);
        if heard.is_none() && identities.holders.is_empty() {
            return Err(lookup::unknown_device(bucket.target(), id).await);
        }
        let token =
            identities.holders.iter().rev().find_map(|holder| Some(&holder.enrolled.as_ref()?.0));
        let mut saved = SavedOptions::load(bucket, &options::device_key(id)).await?;
        let mut terms = JoinToken::default();
        if let Some(token) = token.filter(|_| saved.is_none()) {
            saved = SavedOptions::load(bucket, &options::token_key(token)).await?;
            terms = bucket.get_leniently(tokens::key(token)).await?.unwrap_or_default();
        }
        let is_whole = saved.is_some();
        let mut options = saved.unwrap_or_else(|| SavedOptions {
            labels: terms.labels,
            nats_urls: terms.nats_urls,
            allow: heard.map(|info| info.allow.clone()).unwrap_or_default(),
            ..SavedOptions::default()
        });
        if let Some(info) = heard {
            // Its config may have been edited since. What its record sets, the new card gets from there.
            let record: DeviceRecord =
                bucket.get_leniently(Key::Device(id.clone())).await?.unwrap_or_default();
            let is_own = |(key, value): &(&String, &String)| {
                ![ARCH, OS, DEVICE_ID].contains(&key.as_str())
                    && !record.labels.contains_key(*key)
                    && labels::check_key(key).and(labels::check_value(value)).is_ok()
            };
            options.labels.extend(
                info.labels.iter().filter(is_own).map(|(key, value)| (key.clone(), value.clone())),
            );
        }
        Ok(Self { options, is_whole, is_online: watch.online(id).is_some() })
    }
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
    bucket.require_writer()?;
    let enroll = mint(context, &bucket).await?;
    if let Some(folder) = &context.authority {
        LocalRegister::at(folder).publish_missing(&bucket).await?;
    }
    let mut former = None;
    if let Some(id) = &replace {
        former.insert(Former::find(&bucket, id).await?).options.fill(&mut device);
    }
    let saved = SavedOptions::of(&device);
    let stored = JoinToken {
        by: signer::own(&bucket).await?.holder().cloned(),
        uses,
        expires: expiry(&bucket, ttl).await?,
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
    if let (Some(id), Some(former)) = (&replace, &former) {
        let folder = lookup::authority(context).await?;
        if former.is_online {
            approve_online(id).map_err(cancelled)?;
        }
        let logins =
            revocation::revoke(&context.target, &bucket, folder, &Principal::device(id)).await?;
        notices.send(Notice::Replaced(id, logins))?;
        notices.send(Notice::Inherited {
            options: &saved,
            is_whole: former.is_whole && former.options.fragments <= saved.fragments,
            has_config: out.is_some(),
        })?;
    }
    let key =
        replace.as_ref().map_or_else(|| options::token_key(&enroll.token.id), options::device_key);
    saved.save(&bucket, &key).await?;
    tokens::create(&bucket, &enroll.token.id, enroll.token.secret.expose(), stored).await?;
    created(&enroll).map_err(cancelled)?;
    let action = if replace.is_some() { "token create --replace" } else { "token create" };
    let entry = AuditEntry::new(action, &format!("{}, for {uses} at most", enroll.token.id));
    audit::record(&bucket, [entry.on(&replace)]).await;
    if let Some(folder) = &out {
        bundle::put(&bundle.files, folder).map_err(|error| ErrorKind::Invalid.caused_by(error))?;
    }
    Ok(enroll)
}

/// With the server's time in Unix milliseconds, by which they expire.
pub(crate) async fn list(target: &Target) -> OpResult<(Vec<(TokenId, JoinToken)>, u64)> {
    let bucket = Bucket::open(target).await?;
    Ok((tokens::list(&bucket).await?, clock::unix_millis(bucket.now().await?)))
}

async fn open_with(target: &Target, id: &TokenId) -> OpResult<Bucket> {
    let bucket = Bucket::open(target).await?;
    if bucket.read(tokens::key(id)).await?.is_none() {
        return Err(ErrorKind::NotFound
            .because(format!("there is no token {id}"))
            .with(Remedy::ListTokens));
    }
    Ok(bucket)
}

/// Devices that the token has enrolled stay.
pub(crate) async fn revoke(target: &Target, id: &TokenId) -> OpResult<()> {
    let bucket = open_with(target, id).await?;
    tokens::revoke(&bucket, id).await?;
    audit::record(&bucket, [AuditEntry::new("token revoke", id.as_str())]).await;
    Ok(())
}

/// Makes a revoked or expired token good again, for the cards that hold it. `uses` and `ttl` count from now.
pub(crate) async fn reinstate(
    target: &Target,
    id: &TokenId,
    uses: Option<u32>,
    ttl: Option<Duration>,
) -> OpResult<JoinToken> {
    let bucket = open_with(target, id).await?;
    let by = signer::own(&bucket).await?.holder().cloned();
    let now = expiry(&bucket, Duration::ZERO).await?;
    let expires = expiry(&bucket, ttl.unwrap_or_default()).await?;
    let reinstated = bucket.try_update(tokens::key(id), |token: &mut JoinToken| {
        token.revoked = false;
        token.by.clone_from(&by);
        token.uses = uses.map_or(token.uses, |uses| token.used.saturating_add(uses));
        token.expires = ttl.map_or(token.expires, |_| expires);
        match token.spent(now) {
            Some(why) => Err(ErrorKind::Invalid
                .because(format!("the token {id} is {why}"))
                .with(Remedy::ExtendToken)),
            None => Ok(token.clone()),
        }
    });
    let token = reinstated.await?;
    audit::record(&bucket, [AuditEntry::new("token reinstate", id.as_str())]).await;
    Ok(token)
}
