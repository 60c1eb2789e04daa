//! NATS through the hub's port, and so through a proxy, for networks that let out only HTTPS.
//!
//! `async-nats` opens its own sockets, so it gets one on loopback that leads there. Its TLS runs
//! inside the hub's, all the way to the server, and the hub can't read it.

use crate::net::address::HttpsUrl;
use crate::net::proxy;
use crate::sys::task::Task;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use tokio::net::TcpListener;
use tokio_rustls::TlsConnector;

/// What a client asks the hub for, by ALPN.
pub const PROTOCOL: &[u8] = b"fleet-nats/1";

/// Connects to the hub, and gives an address that is good for one connection. The deadline is the caller's.
pub async fn open(
    hub: &HttpsUrl,
    name: ServerName<'static>,
    mut tls: ClientConfig,
) -> io::Result<(SocketAddr, Task)> {
    tls.alpn_protocols = vec![PROTOCOL.into()];
    let mut link =
        TlsConnector::from(Arc::new(tls)).connect(name, proxy::connect(hub).await?).await?;
    if link.get_ref().1.alpn_protocol() != Some(PROTOCOL) {
        return Err(io::Error::other("this is not a fleet hub"));
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    let carry = async move {
        let (mut local, _) = listener.accept().await?;
        drop(listener);
        local.set_nodelay(true)?;
        tokio::io::copy_bidirectional(&mut local, &mut link).await
    };
    Ok((address, Task::spawn(async { drop(carry.await) })))
}
