//! Making the files that turn a machine into one of the fleet's devices.

use crate::config::enroll::Enroll;
use crate::control::context::Context;
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::identity::revocation::Revoked;
use crate::control::ops::notice::{Notice, Notices};
use crate::control::provision::bundle::{self, Bundle, DeviceOptions, Origin};
use crate::control::provision::package::Packages;
use crate::control::provision::{cloud_init, issue};
use crate::control::store::bucket::Bucket;
use crate::net::address::HttpsUrl;
use crate::net::nats::{Credentials, Endpoint, NatsUrl};
use crate::protocol::enroll::Token;
use crate::protocol::names::DeviceId;
use crate::protocol::names::is_loopback;
use serde_json::Value;
use std::net::IpAddr;
use std::path::Path;

/// Fails if another machine would be sent to look for NATS on itself.
pub(super) fn check_reachable(context: &Context, options: &DeviceOptions) -> OpResult<()> {
    let is_local = |url: &NatsUrl| {
        let host = url.place().host;
        is_loopback(&host) || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified())
    };
    let urls = &context.target.nats.urls;
    if options.nats_urls.is_empty() && urls.iter().all(is_local) {
        let cause =
            format!("you reach NATS at {}, which on the device is the device itself", urls[0]);
        return Err(ErrorKind::Invalid.because(cause).with(Remedy::GiveNatsUrl));
    }
    Ok(())
}

fn note_missing_login(context: &Context, bundle: &Bundle, notices: Notices) -> OpResult<()> {
    let has_login = |nats: &Endpoint| {
        nats.credentials != Credentials::None
            || nats.tls.cert.is_some()
            || nats.urls.iter().any(|url| url.login().is_some())
    };
    if has_login(&context.target.nats)
        && !has_login(&bundle.config.nats)
        && bundle.config.enroll.is_none()
    {
        notices.send(Notice::NoLogin)?;
    }
    Ok(())
}

/// A device's bundle, entered in the register. It needs no server.
pub(super) async fn issue(
    context: &Context,
    id: &DeviceId,
    options: &DeviceOptions,
    notices: Notices,
) -> OpResult<Bundle> {
    let bucket = match context.authority {
        Some(_) => Bucket::open(&context.target).await.ok(),
        None => None,
    };
    let (bundle, earlier) = issue::device(context, bucket.as_ref(), id, options).await?;
    if context.authority.is_some() && bucket.is_none() {
        notices.send(Notice::NotRegistered(id))?;
    }
    if earlier > 0 {
        notices.send(Notice::EarlierIdentity(id))?;
    }
    note_missing_login(context, &bundle, notices)?;
    Ok(bundle)
}

/// Writes a device's identity and config into the folder `out`. Gives the hub that it will dial.
pub(crate) async fn add<'a>(
    context: &'a Context,
    id: &DeviceId,
    options: &DeviceOptions,
    out: &Path,
    notices: Notices,
) -> OpResult<&'a HttpsUrl> {
    let Some(gateway) = context.gateway.as_ref().filter(|_| context.authority.is_some()) else {
        return Err(ErrorKind::Forbidden
            .because("this context has no authority")
            .with(Remedy::InitFirst));
    };
    bundle::check_vacant(out)?;
    let bundle = issue(context, id, options, notices).await?;
    bundle::put(&bundle.files, out).map_err(|error| ErrorKind::Invalid.caused_by(error))?;
    Ok(&gateway.url)
}

pub(crate) struct CloudInitRequest {
    /// Without one, each machine takes its id from its hardware.
    pub id: Option<DeviceId>,
    /// With one, each machine makes its own keys, and the user data holds none.
    pub token: Option<Token>,
    pub device: DeviceOptions,
    pub packages: Packages,
    /// The folder from which machines fetch one of `packages`.
    pub package_url: String,
}

/// User data that installs and configures the agent at a machine's first boot.
pub(crate) async fn cloud_init(
    context: &Context,
    request: CloudInitRequest,
    notices: Notices,
) -> OpResult<Value> {
    let CloudInitRequest { id, token, device, packages, package_url } = request;
    check_reachable(context, &device)?;
    let bundle = match (token, &id) {
        (Some(token), id) => {
            let Some(gateway) = &context.gateway else {
                return Err(
                    ErrorKind::Invalid.because("a join token needs a context that has a hub")
                );
            };
            let enroll = Enroll { url: gateway.url.clone(), token };
            Bundle::new(
                context,
                Origin::Enrolled(&enroll, id.as_ref()),
                &device,
                &Revoked::default(),
            )?
        }
        (None, Some(id)) => issue(context, id, &device, notices).await?,
        (None, None) => {
            let bundle = Bundle::new(context, Origin::Shared, &device, &Revoked::default())?;
            note_missing_login(context, &bundle, notices)?;
            bundle
        }
    };
    Ok(cloud_init::user_data(&bundle, &packages, &package_url)?)
}
