//! Shutting a device or an operator out of NATS and the hub.

use crate::control::context::Context;
use crate::control::error::{ErrorKind, OpResult};
use crate::control::identity::register::{LocalRegister, OidcDevice, Principal};
use crate::control::identity::{revocation, scopes};
use crate::control::ops::lookup;
use crate::control::ops::notice::{Notice, Notices};
use crate::control::store::audit;
use crate::control::store::bucket::Bucket;
use crate::protocol::audit::AuditEntry;
use crate::protocol::names::DeviceId;
use crate::tunnel::gateway::Role;

/// Its workloads keep running.
pub(crate) async fn device(context: &Context, id: &DeviceId, notices: Notices) -> OpResult<()> {
    principal(context, &Principal::device(id), notices).await.map(drop)
}

/// Without NATS it fails, but still revokes in the fleet's folder.
pub(super) async fn principal(
    context: &Context,
    principal: &Principal,
    notices: Notices,
) -> OpResult<Bucket> {
    let Principal { role, name } = principal;
    let folder = lookup::authority(context).await?;
    let register = LocalRegister::at(folder);
    let bucket = match Bucket::open(&context.target).await {
        Ok(bucket) => bucket,
        Err(error) => {
            revocation::revoke_locally(folder, principal, &register.read(principal)?)?;
            return Err(ErrorKind::Unavailable.because(format!(
                "{error}\n{role} {name} is revoked only for a hub that runs from {}; run this again once NATS is back",
                folder.display()
            )));
        }
    };
    let is_registered = !register.publish(&bucket, principal).await?.holders.is_empty()
        || match role {
            Role::Operator => bucket.scopes().await?.of(name).is_some(),
            Role::Device => bucket.read(OidcDevice::key(name)).await?.is_some(),
        };
    if !(is_registered || (*role == Role::Device && bucket.has_heard_from(name).await?)) {
        return Err(ErrorKind::NotFound.because(format!(
            "fleet {} has issued nothing to any {role} named {name}; names are case-sensitive",
            bucket.fleet
        )));
    }
    let mut logins = revocation::revoke(&context.target, &bucket, folder, principal).await?;
    let entry = AuditEntry::new(&format!("{role} revoke"), name.as_str());
    let entry = match role {
        Role::Device => entry.on([name]),
        Role::Operator => {
            scopes::spread(&bucket, folder).await?;
            // A scoped operator's login is their account, which the register doesn't have.
            logins += usize::from(bucket.scopes().await?.of(name).is_some());
            entry
        }
    };
    audit::record(&bucket, [entry]).await;
    notices.send(Notice::Revoked(principal, logins))?;
    Ok(bucket)
}
