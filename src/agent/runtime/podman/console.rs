//! A container's log, and commands run in it.

use super::api::{self, Api, Error, QUICK, SLOW, encode};
use crate::agent::helper::{self, Request};
use crate::agent::runtime::Sink;
use crate::net::http_client::Reply;
use crate::protocol::command::{Exec, Input, LogQuery, Screen};
use crate::sys::alarm::Alarm;
use crate::sys::{clock, task};
use bytes::Bytes;
use hyper::header::{CONNECTION, UPGRADE};
use hyper::{Method, StatusCode};
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

/// How often to ask, and how far apart, for what is being written: an exit code, or a line of a log.
const SETTLING: (u32, Duration) = (100, Duration::from_millis(50));
const ROTATED: &[u8] =
    b"fleet-agent: the log reached its log_size and started afresh; lines near here may be missing\n";
const LAST_LINES: usize = 200;
/// More than anyone keeps of those.
const LAST_BYTES: usize = 64 * 1024;
/// For going through a whole log, which the container's restart waits for.
const SEEKING: Duration = Duration::from_secs(3);
const TORN_LINE: &str = "is not a valid container log line";

/// Takes apart output in which each piece follows eight bytes: its stream, three zeros and its length.
#[derive(Default)]
struct Unframer {
    header: Vec<u8>,
    stderr: bool,
    left: usize,
}

impl Unframer {
    /// The next text in `rest`, and whether it is of standard error. A piece may span calls.
    fn next<'a>(&mut self, rest: &mut &'a [u8]) -> Option<(bool, &'a [u8])> {
        while self.left == 0 {
            self.header.push(*rest.split_off_first()?);
            if let [stream, _, _, _, a, b, c, d] = self.header[..] {
                (self.stderr, self.left) = (stream != 1, u32::from_be_bytes([a, b, c, d]) as usize);
                self.header.clear();
            }
        }
        let text = rest.split_off(..self.left.min(rest.len())).filter(|text| !text.is_empty())?;
        self.left -= text.len();
        Some((self.stderr, text))
    }

    async fn pass(&mut self, mut bytes: &[u8], sink: &Sink) {
        while let Some((stderr, text)) = self.next(&mut bytes) {
            sink.write(stderr, text).await;
        }
    }
}

/// podman skips what it had not read of a log that starts afresh, and says nothing. `folder` rings for that.
pub(super) async fn logs(
    api: &Api,
    path: &str,
    query: &LogQuery,
    folder: Option<Alarm>,
    sink: &Sink,
) -> Result<(), Error> {
    let LogQuery { follow, tail, since_s, timestamps } = query;
    let mut path =
        format!("{path}?stdout=true&stderr=true&follow={follow}&timestamps={timestamps}");
    path.extend(tail.map(|lines| format!("&tail={lines}")));
    let since = |seconds| {
        SystemTime::UNIX_EPOCH
            + clock::since_epoch(SystemTime::now()).saturating_sub(Duration::from_secs(seconds))
    };
    path.extend(
        since_s.map(|seconds| {
            format!("&since={}", encode(clock::rfc3339_millis(since(seconds.into()))))
        }),
    );
    let (mut reply, mut unframer) = (open_log(api, &path).await?, Unframer::default());
    while let Some(chunk) = reply.chunk().await? {
        let events = folder.as_ref().map(Alarm::clear).unwrap_or_default();
        if events.split(|byte| *byte == 0).any(|name| name == b"ctr.log") {
            sink.write(true, ROTATED).await;
        }
        unframer.pass(&chunk, sink).await;
    }
    Ok(())
}

/// The tail of podman 4.3 jumbles a line that was written in pieces, as those of a crash often are. So
/// the tail only dates the last lines, which are then read from that time on, unless that takes too long.
pub(super) async fn last_output(api: &Api, container: &str) -> String {
    let read = async |query: &str, limit| {
        let path = format!("{container}/logs?stdout=true&stderr=true{query}");
        api::within(limit, last_lines(api, &path)).await.ok()
    };
    let tail = format!("&tail={LAST_LINES}");
    let dated = read(&format!("{tail}&timestamps=true"), QUICK).await.unwrap_or_default();
    let times = dated.lines().filter_map(|line| Some(clock::dated(line.as_bytes())?.0));
    let since = match times.min().filter(|_| dated.lines().count() == LAST_LINES) {
        Some(millis) => format!("&since={}", (millis / 1000).saturating_sub(1)),
        None => String::new(),
    };
    match read(&since, SEEKING).await {
        Some(lines) => lines,
        None => read(&tail, QUICK).await.unwrap_or_default(),
    }
}

async fn last_lines(api: &Api, path: &str) -> Result<String, Error> {
    let mut reply = api.open(api::request(Method::GET, path), Bytes::new()).await?;
    let (mut unframer, mut output) = (Unframer::default(), Vec::<u8>::new());
    while let Some(chunk) = reply.chunk().await? {
        let mut rest = &chunk[..];
        while let Some((_, text)) = unframer.next(&mut rest) {
            output.extend(text);
        }
        if output.len() > 2 * LAST_BYTES {
            output.drain(..output.len() - LAST_BYTES);
        }
    }
    let output = String::from_utf8_lossy(&output);
    let lines = output.split_inclusive('\n');
    Ok(lines.clone().skip(lines.count().saturating_sub(LAST_LINES)).collect())
}

/// podman refuses a tail while the last line is half written, as that of a busy container often is.
async fn open_log(api: &Api, path: &str) -> Result<Reply, Error> {
    let mut tries = SETTLING.0;
    loop {
        match api.open(api::request(Method::GET, path), Bytes::new()).await {
            Err(Error::Refused(status, words)) if words.contains(TORN_LINE) => {
                tries -= 1;
                if tries == 0 {
                    return Err(Error::Refused(status, format!("{words}; try without --tail")));
                }
                tokio::time::sleep(SETTLING.1).await;
            }
            outcome => return outcome,
        }
    }
}

/// Gives the session's id.
pub(super) async fn prepare(api: &Api, path: &str, exec: &Exec) -> Result<String, Error> {
    let body = json!({ "Cmd": exec.argv, "AttachStdin": exec.stdin, "AttachStdout": true, "AttachStderr": true, "Tty": exec.tty.is_some() });
    let made: Value = serde_json::from_slice(&api.call(Method::POST, path, body, SLOW).await?)
        .unwrap_or_default();
    Ok(encode(made["Id"].as_str().unwrap_or_default()))
}

/// Ends a session's monitor once it is dropped and its command is over. Each would stay for five minutes.
pub(super) struct Monitor {
    pub api: Arc<Api>,
    pub session: String,
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let (api, session) = (self.api.clone(), std::mem::take(&mut self.session));
        // It has no owner, but ends within seconds.
        task::spawn(async move {
            let peer = api.peer().await;
            for _ in (0..5).filter(|_| peer.shares_host) {
                tokio::time::sleep(Duration::from_secs(1)).await;
                let about = api.get::<Value>(&format!("exec/{session}/json")).await;
                // The signal would be passed on to a command that still runs.
                let is_gone = |error: Error| error.is(StatusCode::NOT_FOUND);
                if about.map_or_else(is_gone, |about| about["Running"] == false) {
                    return drop(
                        helper::ask::<()>(Request::EndExec(session), peer.is_rootless).await,
                    );
                }
            }
        });
    }
}

pub(super) async fn exec(
    api: &Api,
    session: &str,
    exec: &Exec,
    mut input: mpsc::Receiver<Input>,
    sink: &Sink,
) -> Result<i32, Error> {
    let (tty, session) = (exec.tty.is_some(), format!("exec/{session}"));
    let request = api::request(Method::POST, &format!("{session}/start"))
        .header(CONNECTION, "Upgrade")
        .header(UPGRADE, "tcp");
    let (rows, columns) = exec.tty.unwrap_or_default();
    let body = json!({ "Tty": tty, "h": rows, "w": columns }).to_string();
    let (mut from, mut to) =
        tokio::io::split(api.open(request, body.into()).await?.upgrade().await?);
    let feeding = async {
        // A command may end, or close its input, without having read it all.
        while let Some(input) = input.recv().await {
            match input {
                Input::Data(data) => drop(to.write_all(&data.0).await),
                Input::End => drop(to.shutdown().await),
                Input::Resize(screen) => resize(api, &session, screen).await,
            }
        }
        std::future::pending().await
    };
    let reading = async {
        let (mut buffer, mut unframer) = (vec![0; Sink::MAX_PIECE_BYTES], Unframer::default());
        // Input that was left unread turns the end into a reset.
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            match tty {
                true => sink.write(false, &buffer[..length]).await,
                false => unframer.pass(&buffer[..length], sink).await,
            }
        }
    };
    tokio::select! {
        () = reading => {}
        () = feeding => {}
    }
    for _ in 0..SETTLING.0 {
        let about: Value = api.get(&format!("{session}/json")).await?;
        if let Some(code) = about["ExitCode"].as_i64().filter(|_| about["Running"] == false) {
            return Ok(code as i32);
        }
        tokio::time::sleep(SETTLING.1).await;
    }
    Err(Error::Down("podman closed the command's output, and does not say how it ended".into()))
}

async fn resize(api: &Api, session: &str, (rows, columns): Screen) {
    // A wrong size is no reason to end the session.
    let _ = api
        .call(Method::POST, &format!("{session}/resize?h={rows}&w={columns}"), Value::Null, SLOW)
        .await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn output_reads_the_same_however_it_is_cut(pieces: Vec<(bool, Vec<u8>)>, size in 1..40usize) {
            let framed: Vec<u8> = pieces.iter().flat_map(|(stderr, text)| {
                [&[1 + u8::from(*stderr), 0, 0, 0][..], &(text.len() as u32).to_be_bytes(), text].concat()
            }).collect();
            let (mut unframer, mut read) = (Unframer::default(), Vec::new());
            for mut part in framed.chunks(size) {
                while let Some((stderr, text)) = unframer.next(&mut part) {
                    read.extend(text.iter().map(|byte| (stderr, *byte)));
                }
            }
            prop_assert_eq!(read, Vec::from_iter(pieces.iter().flat_map(|(stderr, text)| text.iter().map(|byte| (*stderr, *byte)))));
        }
    }
}
