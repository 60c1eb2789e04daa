//! The words for what happens during operations on identities, keys and backups.

use super::output;
use crate::control::identity::register::Principal;
use crate::control::identity::signer::Audited;
use crate::control::ops::notice::{Notice, Notices};
use crate::control::provision::options::SavedOptions;
use crate::control::store::audit;
use crate::protocol::names::DeviceId;
use crate::protocol::signature::PublicKey;
use crate::sys::text;
use anyhow::Result;
use std::collections::BTreeMap;
use tracing::field::Field;
use tracing::subscriber::DefaultGuard;
use tracing::{Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

pub(crate) const PRINT: Notices = Notices(print);

struct LostEntries;

impl<S: Subscriber> Layer<S> for LostEntries {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &Field, words: &dyn std::fmt::Debug| {
            output::note(format_args!("warning: {words:?}"))
        });
    }
}

/// Any operation may fail to write its audit entry, and tells of that as a library does: in the log.
pub(crate) fn print_lost_entries() -> DefaultGuard {
    let only = Targets::new().with_target(audit::LOST, Level::WARN);
    tracing::subscriber::set_default(tracing_subscriber::registry().with(LostEntries).with(only))
}

/// `2 values (plan, device.a)`.
pub(crate) fn values(values: &[Audited]) -> String {
    let keys: Vec<String> = values.iter().rev().map(|one| one.key.to_string()).collect();
    format!("{} ({})", output::count(keys.len(), "value"), text::shorten(&keys.join(", "), 400))
}

fn login_stays(name: &DeviceId) -> String {
    format!(
        "warning: no NATS login of {name} is in the register, so it keeps any that it has; change that on the server"
    )
}

fn inheritance(options: &SavedOptions, is_whole: bool, has_config: bool) {
    let pairs = |all: &BTreeMap<String, String>| {
        output::join(all.iter().map(|(key, value)| format!("{key}={value}")))
    };
    let parts = [
        ("the labels", pairs(&options.labels), true),
        ("the permissions", options.allow.join(","), has_config),
        ("the tunnel targets", pairs(&options.targets), has_config),
    ];
    for (what, list, is_carried) in parts.into_iter().filter(|(_, list, _)| !list.is_empty()) {
        output::note(match is_carried {
            true => format!("the new card gets {what} {list}"),
            false => format!(
                "warning: a token can't carry {what} {list}; run this again with --out DIR for a config that has them"
            ),
        });
    }
    if !is_whole {
        output::note(
            "warning: the old card may also have had tunnel targets or config fragments that are not on record; pass --target or --config-fragment for those",
        );
    }
}

fn print(notice: Notice<'_>) -> Result<()> {
    let note = match notice {
        Notice::Revoked(Principal { role, name }, 0) => {
            output::note(login_stays(name));
            return output::print(format_args!("{role} {name} revoked at the hub"));
        }
        Notice::Revoked(Principal { role, name }, _) => return output::print(format_args!("{role} {name} revoked")),
        Notice::TokenRevoked(id) => return output::print(format_args!("token {id} revoked")),
        Notice::KeysWithdrawn(keys) => {
            let keys = output::join(keys.iter().map(PublicKey::short));
            return output::print(format_args!("key {keys} withdrawn"));
        }
        Notice::SharedNames(new, other) => format!("note: {new} and {other} may use the same names, and a name has one deployment, so each can keep the other from one; --deployments keeps them apart"),
        Notice::InheritedSecrets(name, secrets) => format!("note: {name} can mount and replace the {} that the fleet has under that name", text::counted(secrets, "secret")),
        Notice::DeployerNotRestored(name) => format!("warning: {name} was revoked after the backup, so their changes in it don't count; set their secrets again, and then apply or delete their deployments"),
        Notice::Replaced(id, 0) => login_stays(id),
        Notice::Replaced(id, _) => format!("the earlier identity of {id} is revoked"),
        Notice::Inherited { options, is_whole, has_config } => {
            inheritance(options, is_whole, has_config);
            return Ok(());
        }
        Notice::TokensNotRestored(ids) => format!(
            "warning: {} came back revoked, since nobody knows what used them after the backup; `fleetctl token reinstate ID` lets the cards that hold one in again",
            text::counted(ids, "join token")
        ),
        Notice::Unsigned(late) => format!(
            "warning: devices refuse {}, which no trusted key has signed; see `fleetctl key adopt`",
            values(late)
        ),
        Notice::RestoredUnsigned(count) => format!(
            "warning: no key of today's has signed {}, which devices refuse until `fleetctl key adopt`",
            output::count(count, "restored value")
        ),
        Notice::RevocationsNotRestored => "warning: a wiped NATS gets its revocations back only from a restore on the machine that has the fleet's folder".into(),
        Notice::KeyFileStale(path, error) => format!("note: {} doesn't have the new list of keys: {error}", path.display()),
        Notice::NotRegistered(id) => format!("note: NATS can't be reached, so until the next `token create`, a join token could take the id {id} too"),
        Notice::EarlierIdentity(id) => format!("note: {id} has an earlier identity, which stays valid; `fleetctl device revoke {id}` ends all that it has"),
        Notice::LoginInSecret => "note: the Secret holds the login from the flags or the NATS_* variables; make sure that it is the device's".into(),
        Notice::NoLogin => "note: the device doesn't get your NATS login; give it its own, by its id or a join token, or as [credentials] in a --config-fragment".into(),
    };
    output::note(note);
    Ok(())
}
