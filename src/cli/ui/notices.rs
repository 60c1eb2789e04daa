//! The words for what happens during operations on identities, keys and backups.

use super::output;
use crate::control::identity::register::Principal;
use crate::control::identity::signer::Signed;
use crate::control::ops::notice::{Notice, Notices};
use crate::protocol::names::DeviceId;
use crate::protocol::signature::PublicKey;
use crate::sys::text;
use anyhow::Result;

pub(crate) const PRINT: Notices = Notices(print);

/// `2 values (plan, device.a)`.
pub(crate) fn values(values: &[Signed]) -> String {
    let keys: Vec<String> = values.iter().rev().map(|one| one.key.to_string()).collect();
    format!("{} ({})", output::count(keys.len(), "value"), text::shorten(&keys.join(", "), 400))
}

fn login_stays(name: &DeviceId) -> String {
    format!(
        "warning: no NATS login of {name} is in the register, so it keeps any that it has; change that on the server"
    )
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
        Notice::Replaced(id, 0) => login_stays(id),
        Notice::Replaced(id, _) => format!("the earlier identity of {id} is revoked"),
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
