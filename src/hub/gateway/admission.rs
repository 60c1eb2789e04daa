//! The gateway's admission policy: the `denied` file and the revocations together.

use super::denied::Denied;
use crate::control::identity::register::Principal;
use crate::control::identity::revocation::Revoked;
use crate::sys::task::Task;
use crate::tunnel::gateway::{LivePolicy, Peer, Policy};
use tokio::sync::watch;

struct Admission {
    denied: Denied,
    revoked: Revoked,
}

impl Policy for Admission {
    fn admit(&self, peer: &Peer) -> Result<(), String> {
        let principal = Principal { role: peer.role, name: peer.name.clone() };
        if self.revoked.covers(&principal, peer.generation) {
            Err(format!("{peer} is revoked"))
        } else {
            self.denied.admit(peer)
        }
    }
}

pub(super) fn combine(
    mut denied: watch::Receiver<Denied>,
    mut revoked: watch::Receiver<Revoked>,
) -> (LivePolicy, Task) {
    let both = |denied: &watch::Receiver<Denied>, revoked: &watch::Receiver<Revoked>| {
        Box::new(Admission { denied: denied.borrow().clone(), revoked: revoked.borrow().clone() })
            as Box<dyn Policy>
    };
    let (sender, policy) = watch::channel(both(&denied, &revoked));
    let updates = async move {
        loop {
            tokio::select! {
                Ok(()) = denied.changed() => {}
                Ok(()) = revoked.changed() => {}
                else => return,
            }
            sender.send_replace(both(&denied, &revoked));
        }
    };
    (policy, Task::spawn(updates))
}
