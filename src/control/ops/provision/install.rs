//! Installing or upgrading the agent on a host over SSH, until its heartbeat arrives.

use super::device::{check_reachable, issue};
use crate::control::context::Context;
use crate::control::error::{ErrorKind, OpError, OpResult, Remedy};
use crate::control::ops::notice::Notices;
use crate::control::ops::observer::cancelled;
use crate::control::ops::query::DeviceList;
use crate::control::provision::bundle::DeviceOptions;
use crate::control::provision::install::{Configured, Host, Ssh};
use crate::control::provision::package::{Package, Packages};
use crate::control::state::watch::FleetWatch;
use crate::control::store::target::Target;
use crate::protocol::names::DeviceId;
use crate::sys::text;
use semver::Version;
use std::time::Duration;

pub(crate) struct InstallRequest {
    /// Without one, the host keeps the id that it has, or else takes one from its hardware.
    pub id: Option<DeviceId>,
    pub device: DeviceOptions,
    pub packages: Packages,
    /// Fail if none of `packages` suits the host, even if it has an agent already.
    pub needs_package: bool,
    /// Install the package even if the host has that version, or a newer one.
    pub reinstall: bool,
    /// Set the host's config aside, and give it a new config and identity.
    pub reconfigure: bool,
    /// For the heartbeat.
    pub timeout: Duration,
}

pub(crate) enum InstallStep<'a> {
    KeepsNewer(&'a Version, &'a Package),
    HasAlready(&'a Version),
    KeepsForLackOfPackage(&'a Version),
    Installing(&'a Package),
    Configured(&'a Configured),
    /// No heartbeat came, and this is what the agent's `doctor` says on the host.
    Diagnosis(&'a str),
}

/// Gives the device as it first reports. `connect` is awaited only once the
/// fleet has answered, so that a wrong server is found before the host is touched.
pub(crate) async fn install(
    context: &Context,
    request: &InstallRequest,
    connect: impl Future<Output = anyhow::Result<Ssh>>,
    progress: impl Fn(InstallStep<'_>) -> anyhow::Result<()>,
    notices: Notices,
) -> OpResult<DeviceList> {
    let progress = |step: InstallStep<'_>| progress(step).map_err(cancelled);
    let before = FleetWatch::load(&context.target, None).await?;
    let ssh = connect.await.map_err(|error| ErrorKind::Unavailable.caused_by(error))?;
    let destination = ssh.destination.clone();
    let host = Host::survey(ssh).await?;
    if host.is_turned_off() && !request.reconfigure {
        return Err(ErrorKind::Conflict.because(format!(
            "fleet-agent.service is turned off on {destination}, so nothing was changed; enable it there, or upgrade by hand"
        )));
    }
    let is_new = request.reconfigure || !host.is_configured();
    if is_new {
        check_reachable(context, &request.device)?;
    }
    let installed = install_package(request, &host, progress).await?;
    let configured = if is_new {
        let id = choose_id(request, &host, &before).await?;
        host.provision(&issue(context, &id, &request.device, notices).await?).await?
    } else {
        if let Some(wanted) = &request.id
            && let Ok(has) = host.configured_id().await
            && has != *wanted
        {
            let error = ErrorKind::Conflict.because(format!("{destination} is the device {has}"));
            return Err(error.with(Remedy::Reconfigure(wanted.clone())));
        }
        host.amend(&request.device).await?
    };
    progress(InstallStep::Configured(&configured))?;
    let id = &configured.id;
    let replaced = before.view.device(id).filter(|_| installed || configured.started);
    let heartbeat = heartbeat(&context.target, id, replaced.map(|old| old.info.instance.as_str()));
    if let Ok(heard) = tokio::time::timeout(request.timeout, heartbeat).await {
        return heard;
    }
    progress(InstallStep::Diagnosis(&host.doctor().await?))?;
    let cause = format!(
        "{id} is installed, but fleet {} got no heartbeat from it in {}",
        context.target.fleet,
        humantime::format_duration(request.timeout)
    );
    Err(ErrorKind::Failed.because(cause).with(Remedy::ReadDiagnosis))
}

/// Tells whether it installed one.
async fn install_package(
    request: &InstallRequest,
    host: &Host,
    progress: impl Fn(InstallStep<'_>) -> OpResult<()>,
) -> OpResult<bool> {
    let has = host.version().filter(|_| !request.reinstall);
    let kept = match (host.pick(&request.packages), &has) {
        (Ok(package), Some(has)) if *has > package.version => InstallStep::KeepsNewer(has, package),
        (Ok(package), Some(has)) if *has == package.version => InstallStep::HasAlready(has),
        (Err(_), Some(has)) if !request.needs_package => InstallStep::KeepsForLackOfPackage(has),
        (package, _) => {
            let package = package?;
            progress(InstallStep::Installing(package))?;
            host.install(package).await?;
            return Ok(true);
        }
    };
    progress(kept).map(|()| false)
}

/// Fails if another host is online under that id.
async fn choose_id(
    request: &InstallRequest,
    host: &Host,
    fleet: &FleetWatch,
) -> OpResult<DeviceId> {
    let had = if host.is_configured() { host.configured_id().await.ok() } else { None };
    let id = match request.id.clone().or(had.clone()) {
        Some(id) => id,
        None => host
            .hardware_id()
            .await
            .map_err(|error| OpError::from(error).with(Remedy::GiveDeviceId))?,
    };
    match fleet.online(&id) {
        Some(other) if had.as_ref() != Some(&id) => {
            let hostname = text::quote(&other.info.inventory.hostname);
            let cause = format!("a device named {id} is online already, on the host {hostname}");
            Err(ErrorKind::Conflict.because(cause).with(Remedy::GiveOtherDeviceId))
        }
        _ => Ok(id),
    }
}

/// Waits for a heartbeat from any run of the agent but `replaced`.
async fn heartbeat(target: &Target, id: &DeviceId, replaced: Option<&str>) -> OpResult<DeviceList> {
    let mut watch = FleetWatch::load(target, Some(id)).await?;
    loop {
        if watch.online(id).is_some_and(|one| Some(&*one.info.instance) != replaced) {
            return Ok(watch.into());
        }
        watch.next().await;
    }
}
