//! Joins a caller to another server, byte for byte. That server does its own TLS and login, and
//! hangs up on a caller who doesn't finish them.

use super::{Gateway, HANDSHAKE_DEADLINE, Link};
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

const MAX_RELAYED: i64 = 20_000;
const CONNECT_DEADLINE: Duration = Duration::from_secs(3);

pub(super) async fn join(gateway: &Gateway, link: Link) {
    let open = &gateway.meters.relayed;
    if open.inc() < MAX_RELAYED {
        carry(gateway, link).await;
    } else {
        gateway.meters.turned_away.inc();
    }
    open.dec();
}

async fn carry(gateway: &Gateway, link: Link) {
    let mut servers = gateway.annex.relay_to();
    fastrand::shuffle(&mut servers);
    let (mut from_caller, mut to_caller) = tokio::io::split(link);
    for server in servers {
        if let Ok(Ok(mut socket)) = timeout(CONNECT_DEADLINE, server.connect()).await {
            let (mut from_server, mut to_server) = socket.split();
            // Either end's leaving ends it, so that a caller can't hold it half open.
            tokio::select! {
                _ = tokio::io::copy(&mut from_caller, &mut to_server) => {}
                _ = tokio::io::copy(&mut from_server, &mut to_caller) => {}
            }
            break;
        }
    }
    let _ = timeout(HANDSHAKE_DEADLINE, to_caller.shutdown()).await;
}
