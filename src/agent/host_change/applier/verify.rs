//! Checks a request from the root key in the config down to the last secret. Only the keys in `trust`
//! count, so no deployer can change a host.

use super::ledger::{Ledger, Version};
use crate::agent::host_change::client::Setback;
use crate::agent::host_change::handover::Request;
use crate::agent::preload;
use crate::agent::privileged::{Signed, advance, allowing};
use crate::config::{Config, Source};
use crate::protocol::keys::Key;
use crate::protocol::names::DeploymentName;
use crate::protocol::needs::Surroundings;
use crate::protocol::permission::Permission;
use crate::protocol::plan::{Assignment, Plan, Slot, horizon};
use crate::protocol::record::DeviceRecord;
use crate::protocol::signature::{PublicKey, Trust};
use crate::protocol::spec::Spec;
use crate::protocol::stored::SecretValue;

const OUTDATED: &str = "the fleet's plan does not have this [host] for this device; only an admin can change or remove one";

pub(super) fn config(source: &Source) -> Result<(Config, Vec<PublicKey>), String> {
    let (config, roots) = allowing(source, Permission::Host, "a change to the host")?;
    let preloaded = config.enroll.as_ref().and_then(|enroll| preload::noted(&config, enroll));
    Ok((preloaded.unwrap_or(config), roots))
}

/// The version that a request is for. The one to go back to needs no signature: it was checked when it came.
pub(super) fn version(
    source: &Source,
    request: &Request,
    ledger: &mut Ledger,
) -> Result<(Config, Version), Setback> {
    let (config, roots) = config(source).map_err(|cause| (cause, true))?;
    if let Some(known) = ledger.version(&request.name, &request.digest).filter(|_| request.is_back)
    {
        return Ok((config, known.clone()));
    }
    // The server may have moved on since the agent read it, so none of this is final.
    let passing = |cause| (cause, false);
    let (trust, root) = value(request, &Key::Trust)
        .and_then(|it| it.open_trust(&config.fleet, &roots))
        .map_err(passing)?;
    match ledger.owner.as_ref().filter(|(known, _)| roots.contains(known)) {
        Some((_, fleet)) if *fleet != config.fleet => {
            return Err((
                format!("its host has been changed by the fleet {fleet}, under the same root key"),
                true,
            ));
        }
        Some(_) => {}
        // The device has joined another fleet, whose generations are its own.
        None => (ledger.owner, ledger.seen) = (Some((root, config.fleet.clone())), [0; 3]),
    }
    let version = planned(request, &config, &trust, &mut ledger.seen).map_err(passing)?;
    Ok((config, version))
}

fn value<'a>(request: &'a Request, key: &Key) -> Result<&'a Signed, String> {
    let name = key.to_string();
    let found = request.values.iter().find(|(given, _)| *given == name);
    found
        .map(|(_, signed)| signed)
        .ok_or_else(|| format!("{key} is neither on the server nor in an imported file"))
}

fn planned(
    request: &Request,
    config: &Config,
    trust: &Trust,
    seen: &mut [u64; 3],
) -> Result<Version, String> {
    let (fleet, record_key) = (&config.fleet, Key::Device(config.device_id.clone()));
    advance(&mut seen[0], trust.generation, &Key::Trust)?;
    let plan: Plan = value(request, &Key::Plan)?.open(fleet, &Key::Plan, trust)?;
    advance(&mut seen[1], plan.generation, &Key::Plan)?;
    let record = value(request, &record_key).ok().map(|it| it.open(fleet, &record_key, trust));
    let record: DeviceRecord = record.transpose()?.unwrap_or_default();
    advance(&mut seen[2], record.generation, &record_key)?;

    let (name, labels): (DeploymentName, _) =
        (request.name.parse()?, record.relabel(config.all_labels()));
    let entry = match plan.deployments.get(&name) {
        Some(Slot::Live(entry)) => match entry.side(&name, &config.device_id, &labels) {
            Assignment::Latest => Some(entry),
            Assignment::Stable(stable) => Some(stable),
            Assignment::Outside => None,
            Assignment::Unreached => return Err(OUTDATED.into()),
        },
        Some(Slot::Deleted(_)) => None,
        None if horizon(&plan.deployments) > 0 => None,
        _ => return Err(OUTDATED.into()),
    };
    let mut version = Version { name: request.name.clone(), ..Version::default() };
    if let Some(entry) = entry {
        let bytes =
            value(request, &Key::Spec(entry.spec.clone())).map_err(|_| OUTDATED)?.body.as_bytes();
        let spec = Spec::checked(&entry.spec, bytes)?;
        let device = Surroundings { id: &config.device_id, labels: &labels, record: &record };
        let (values, keys) = (spec.values(&device)?, spec.secret_keys(&device, &entry.secrets)?);
        let spec = spec.fill(|name| values.get(name).cloned())?;
        version.digest = spec.host_digest(&|name| keys.get(name).map(Key::to_string));
        // Containers have a probation of their own.
        version.probation_s =
            if spec.containers.is_empty() { spec.probation().as_secs() } else { 0 };
        version.host = spec.host.map(|host| *host).unwrap_or_default();
        for file in version.host.files.values_mut() {
            if let Some(key) = file.secret.as_ref().and_then(|name| keys.get(name)) {
                let secret: SecretValue = value(request, key)?.open(fleet, key, trust)?;
                file.base64 = Some(secret.value);
            }
        }
    }
    if version.digest == request.digest { Ok(version) } else { Err(OUTDATED.into()) }
}
