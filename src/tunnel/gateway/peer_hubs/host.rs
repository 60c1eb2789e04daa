//! Serves another hub that has dialled this one.

use super::{DEVICES, PING_INTERVAL};
use crate::tunnel::chunk::Chunk;
use crate::tunnel::gateway::visits::{Onward, device_of, serve};
use crate::tunnel::gateway::{Gateway, Link, TUNNELS};
use crate::tunnel::wire::{self, Refusal, tuned};
use h2::RecvStream;
use h2::server::SendResponse;
use hyper::http::{Request, Response};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use tokio::io::AsyncWriteExt;

/// Holds its connection until that ends.
pub(in crate::tunnel::gateway) async fn host(
    gateway: &Arc<Gateway>,
    link: Link,
    address: SocketAddr,
) {
    let who = Arc::<str>::from(format!("the hub at {address}"));
    let reply = |request, mut respond| {
        let (gateway, who) = (gateway.clone(), who.clone());
        async move {
            if let Err(refusal) = answer(&gateway, &who, request, &mut respond).await {
                let _ = respond.send_response(refusal.response(), true);
            }
        }
    };
    let mut builder = tuned!(h2::server::Builder::new());
    builder.max_concurrent_streams(wire::MAX_HUB_STREAMS + 64);
    serve(link, &builder, 2 * PING_INTERVAL, reply, std::future::pending()).await;
}

async fn answer(
    gateway: &Gateway,
    who: &str,
    request: Request<RecvStream>,
    respond: &mut SendResponse<Chunk>,
) -> Result<(), Refusal> {
    let mut body = || {
        respond.send_response(Response::new(()), false).map(Onward::new).map_err(io::Error::other)
    };
    // A write fails only when the other hub has gone.
    let _ = match (request.uri().path(), device_of(&request)) {
        (DEVICES, _) => async { tell_devices(gateway, body()?).await }.await,
        (TUNNELS, _) => {
            async { send(body()?, &serde_json::to_vec(&gateway.sessions.list())?).await }.await
        }
        (wire::READY, Some(device)) => {
            drop(gateway.own_route(&device)?.get(wire::READY).await?);
            async { send(body()?, b"").await }.await
        }
        _ => return gateway.relay(who, None, request, respond).await,
    };
    Ok(())
}

async fn send(mut body: Onward, bytes: &[u8]) -> io::Result<()> {
    body.write_all(bytes).await?;
    body.shutdown().await
}

async fn tell_devices(gateway: &Gateway, mut body: Onward) -> io::Result<()> {
    let untold = gateway.sessions.follow();
    let mut changes = untold.subscribe();
    loop {
        tokio::select! {
            _ = changes.wait_for(|devices| !devices.is_empty()) => {}
            () = body.abandoned() => return Ok(()),
        }
        let lines = untold.send_replace(Default::default()).into_iter().map(|device| {
            let age = gateway
                .sessions
                .newest(&device)
                .map(|(since, _)| since.elapsed().as_millis().to_string());
            format!("{device} {}\n", age.unwrap_or_default())
        });
        body.write_all(String::from_iter(lines).as_bytes()).await?;
    }
}
