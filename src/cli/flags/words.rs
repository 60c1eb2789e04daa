//! Names as they are written on a command line, in kubectl's forms too.

use crate::control::provision::kubernetes::is_label;
use crate::net::http::ListenAddr;
use crate::protocol::command::Pods;
use crate::protocol::names::{self, ContainerName, DeploymentName, DeviceId};
use anyhow::{Context, Error, Result};
use std::str::FromStr;

/// kubectl's words for a deployment.
pub(crate) const KINDS: [&str; 3] = ["deployment", "deployments", "deploy"];

fn without_kind(given: &str) -> &str {
    given.split_once('/').filter(|(kind, _)| KINDS.contains(kind)).map_or(given, |(_, name)| name)
}

/// `FIRST[/REST]`.
fn split<A, B>(given: &str) -> Result<(A, Option<B>)>
where
    A: FromStr<Err = String>,
    B: FromStr<Err = String>,
{
    let (first, rest) =
        given.split_once('/').map_or((given, None), |(first, rest)| (first, Some(rest)));
    Ok((first.parse().map_err(Error::msg)?, rest.map(str::parse).transpose().map_err(Error::msg)?))
}

/// `NAME`, or `deployment/NAME`.
pub(crate) fn deployment(given: &str) -> Result<DeploymentName, String> {
    without_kind(given).parse()
}

/// The same, and then any `/CONTAINER`.
pub(crate) fn container(given: &str) -> Result<(DeploymentName, Option<ContainerName>)> {
    split(without_kind(given))
}

/// `ID [PODS]`, or the two as one word with a slash between, as `observe` names a pod.
pub(crate) fn device_and_any_pods(words: &[String]) -> Result<(DeviceId, Option<Pods>)> {
    split(&words.join("/"))
}

/// `ID PODS`, in either of those forms.
pub(crate) fn device_and_pods(words: &[String]) -> Result<(DeviceId, Pods)> {
    let (id, pods) = device_and_any_pods(words)?;
    Ok((id, pods.context("name the deployment after the device")?))
}

/// An operator's name has the form of a device's id.
pub(crate) fn operator(given: &str) -> Result<DeviceId, String> {
    names::check("operator name", given)?;
    given.parse()
}

/// A port alone stays on loopback: whoever can reach the listener can reach the device.
pub(crate) fn local_address(given: &str) -> Result<ListenAddr, String> {
    if given.contains(':') { given.parse() } else { format!("localhost:{given}").parse() }
}

pub(crate) fn namespace(given: &str) -> Result<String, &'static str> {
    is_label(given).then(|| given.into()).ok_or("use up to 63 lower-case letters, digits and -")
}
