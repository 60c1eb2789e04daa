//! Each deployment's bridge networks, on which its containers find each other by name.

use super::api::{Api, Error, SLOW, unless};
use super::naming::Owner;
use crate::agent::runtime::{Fault, Instance};
use crate::protocol::names::DeploymentName;
use crate::protocol::spec::Network;
use crate::sys::digest;
use hyper::{Method, StatusCode};
use serde_json::{Value, json};

fn of<'a>(
    owner: &'a Owner,
    Instance { id, shape }: &'a Instance,
) -> impl Iterator<Item = (String, &'a Network)> {
    shape
        .networks
        .iter()
        .map(|(name, network)| (owner.network(&id.deployment, name, network), network))
}

pub async fn ensure(api: &Api, owner: &Owner, instance: &Instance) -> Result<(), Fault> {
    let deployment = &instance.id.deployment;
    for (name, network) in of(owner, instance) {
        let subnets =
            network.subnet.map(|subnet| [json!({ "subnet": subnet, "gateway": network.gateway })]);
        let body = json!({
            "name": name,
            "labels": owner.labels(Some(deployment)),
            "dns_enabled": true,
            "internal": network.internal,
            "subnets": subnets,
            // podman's own numbering is per storage, and clashes where a host has two.
            "network_interface": format!("podman{}", digest::short(name.as_bytes(), 9)),
        });
        let create = async || {
            unless(
                StatusCode::CONFLICT,
                api.call(Method::POST, "networks/create", body.clone(), SLOW).await,
            )
        };
        match create().await {
            Err(Error::Refused(..)) if network.subnet.is_some() => {
                // The previous version's network may hold the subnet. One in use stays.
                let _ = tidy(api, owner, deployment, std::slice::from_ref(instance)).await;
                create().await?
            }
            created => created?,
        };
    }
    Ok(())
}

pub async fn tidy(
    api: &Api,
    owner: &Owner,
    deployment: &DeploymentName,
    keep: &[Instance],
) -> Result<(), Error> {
    let kept: Vec<String> =
        keep.iter().flat_map(|instance| of(owner, instance)).map(|(name, _)| name).collect();
    let listed: Value =
        api.get(&format!("networks/json?{}", owner.filter(Some(deployment)))).await?;
    let labels = json!(owner.labels(Some(deployment)));
    let ours =
        listed.as_array().into_iter().flatten().filter(|network| network["labels"] == labels);
    let mut outcome = Ok(());
    for name in ours.filter_map(|network| network["name"].as_str()) {
        if !kept.iter().any(|kept| kept == name) {
            outcome = outcome.and(api.delete(&format!("networks/{name}"), SLOW).await);
        }
    }
    outcome
}
