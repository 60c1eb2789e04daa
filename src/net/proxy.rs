//! Connections that go through the proxy in `HTTPS_PROXY`, unless `NO_PROXY` exempts them.

use super::address::{HostPort, HttpsUrl};
use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use std::io;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

const MAX_ANSWER_BYTES: u64 = 16 * 1024;

/// The deadline is the caller's.
pub async fn connect(url: &HttpsUrl) -> io::Result<TcpStream> {
    let uri: Uri = url.to_string().parse().map_err(io::Error::other)?;
    let Some(proxy) = Matcher::from_env().intercept(&uri) else { return url.0.connect().await };
    let place = format!(
        "{}:{}",
        proxy.uri().host().unwrap_or_default(),
        proxy.uri().port_u16().unwrap_or(80)
    );
    let through = through(&proxy, &place, &url.0).await;
    through.map_err(|error| io::Error::other(format!("through the proxy {place}: {error}")))
}

async fn through(proxy: &Intercept, place: &str, target: &HostPort) -> io::Result<TcpStream> {
    if proxy.uri().scheme_str() != Some("http") {
        return Err(io::Error::other("only an http:// proxy is supported"));
    }
    let mut socket = place.parse::<HostPort>().map_err(io::Error::other)?.connect().await?;
    let login = proxy.basic_auth().and_then(|value| value.to_str().ok());
    let login = login.map(|value| format!("Proxy-Authorization: {value}\r\n")).unwrap_or_default();
    socket
        .write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n").as_bytes())
        .await?;
    // A TLS server says nothing until it is spoken to, so this can't read too far.
    let mut lines = BufReader::new((&mut socket).take(MAX_ANSWER_BYTES)).split(b'\n');
    let status =
        String::from_utf8_lossy(&lines.next_segment().await?.unwrap_or_default()).into_owned();
    match status.split_whitespace().nth(1).and_then(|code| code.parse().ok()) {
        Some(200..300u16) => {}
        Some(401 | 407) => {
            return Err(io::Error::other(
                "it wants a valid login, as in HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT",
            ));
        }
        Some(code) => return Err(io::Error::other(format!("it answered {code}"))),
        None => return Err(io::Error::other("it does not speak HTTP")),
    }
    while !lines.next_segment().await?.ok_or(io::ErrorKind::UnexpectedEof)?.trim_ascii().is_empty()
    {
    }
    Ok(socket)
}
