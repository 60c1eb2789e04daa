//! Revoking a device or an operator, and saying how far that got.

use super::output;
use super::provision::authority;
use crate::control::bucket::Bucket;
use crate::control::context::Context;
use crate::control::identity::register::{Ledger, Member};
use crate::control::identity::revocation;
use crate::protocol::names::DeviceId;
use crate::tunnel::gateway::Role;
use anyhow::{Result, bail};

pub fn warn_of_login(name: &DeviceId) {
    output::note(format_args!(
        "warning: no NATS login of {name} is in the register, so it keeps any that it has; change that on the server"
    ));
}

pub async fn member(context: &Context, member: &Member) -> Result<Bucket> {
    let (folder, Member { role, name }) = (authority(context)?, member);
    let ledger = Ledger::at(folder);
    let bucket = match Bucket::open(&context.target).await {
        Ok(bucket) => bucket,
        Err(error) => {
            revocation::revoke_locally(folder, member, &ledger.read(member)?)?;
            bail!(
                "{error}\n{role} {name} is revoked only for a hub that runs from {}; run this again once NATS is back",
                folder.display()
            );
        }
    };
    let is_registered = !ledger.publish(&bucket, member).await?.holders.is_empty();
    if !(is_registered || (*role == Role::Device && bucket.has_heard_from(name).await?)) {
        bail!(
            "fleet {} has issued nothing to a {role} named {name}; names are case-sensitive",
            bucket.fleet
        );
    }
    match revocation::revoke(&context.target, &bucket, folder, member).await? {
        0 => {
            warn_of_login(name);
            output::print(format_args!("{role} {name} revoked at the hub"))?
        }
        _ => output::print(format_args!("{role} {name} revoked"))?,
    }
    Ok(bucket)
}
