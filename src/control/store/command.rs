//! Sends one command to one device, signed over the nonce that the device gives for it, and
//! carries its output and input.

use super::bucket::Bucket;
use crate::control::error::ErrorKind::{Failed, Forbidden, Unavailable};
use crate::control::error::{OpError, StoreError};
use crate::protocol::command::{
    Command, End, Feed, Frame, IDLE, Input, MAX_UNREAD_BYTES, MAX_UNTAKEN_INPUTS, MAX_WAIT, Mode,
    Piece, Reply, Request,
};
use crate::protocol::names::DeviceId;
use crate::protocol::{FORMAT, subjects};
use crate::sys::random;
use anyhow::{Context, Result, bail, ensure};
use async_nats::{Message, Subscriber};
use futures_util::StreamExt;
use std::collections::VecDeque;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

/// How long to wait for each of a device's first two answers.
pub const PATIENCE: Duration = Duration::from_secs(10);
const FEED_EVERY: Duration = Duration::from_secs(5);
/// The limit for a command whose output is collected, rather than streamed.
const MAX_COLLECTED_BYTES: usize = 4 << 20;

/// Output, with its device.
pub type Pieces = mpsc::Sender<(DeviceId, Piece)>;

pub(crate) fn out_of_turn(device: &DeviceId) -> OpError {
    Failed.because(format!("{device} answered out of turn"))
}

struct Session<'a> {
    bucket: &'a Bucket,
    device: &'a DeviceId,
    subject: String,
    replies: Subscriber,
    nonce: String,
    mode: Option<Mode>,
}

impl<'a> Session<'a> {
    /// Gets the nonce. Nothing has been asked for until [`Session::run`].
    async fn open(bucket: &'a Bucket, device: &'a DeviceId, patience: Duration) -> Result<Self> {
        if bucket.grant.is_none() {
            bucket.require_writer()?;
        }
        let patience = patience.min(MAX_WAIT);
        let name = random::token::<12>()?;
        let mut back = subjects::reply(&bucket.fleet, device, &name);
        if let Some(grant) = &bucket.grant {
            back = subjects::scoped_reply(&back, &grant.name);
        }
        let replies = bucket.client().subscribe(back).await?;
        let mut session = Self {
            bucket,
            device,
            subject: subjects::command(&bucket.fleet, device, &name),
            replies,
            nonce: String::new(),
            mode: None,
        };
        // The nonce lasts as long as our second wait but starts earlier, so it has expired when we
        // give up.
        let Reply::Nonce(nonce) = session
            .ask(Request::Open { v: FORMAT, within_ms: patience.as_millis() as u64 }, patience)
            .await?
        else {
            bail!(out_of_turn(device))
        };
        Ok(Self { nonce, ..session })
    }

    /// Gives the first answer. Once this has given up, the device won't start the command either.
    async fn run(&mut self, command: Command, patience: Duration) -> Result<Reply> {
        self.ask(
            Request::Run { v: FORMAT, nonce: self.nonce.clone(), command },
            patience.min(MAX_WAIT),
        )
        .await
    }

    async fn tell(&self, request: Request) -> Result<()> {
        let mut body = serde_json::to_value(&request)?;
        if let (Request::Run { .. }, Some(mode)) = (request, self.mode) {
            (body["v"], body["mode"]) = (Mode::FORMAT.into(), serde_json::to_value(mode)?);
        }
        let body = serde_json::to_vec(&body)?;
        let headers = self.bucket.signed(&self.subject, &body).await?;
        Ok(self
            .bucket
            .unless_broken(self.bucket.client().publish_with_headers(
                self.subject.clone(),
                headers,
                body.into(),
            ))
            .await??)
    }

    async fn ask(&mut self, request: Request, patience: Duration) -> Result<Reply> {
        self.tell(request).await?;
        let answer = self.bucket.unless_broken(timeout(patience, self.replies.next())).await?;
        let answer = answer.ok().flatten().ok_or_else(|| {
            let waited = humantime::format_duration(patience);
            Unavailable.because(format!("{} did not answer in {waited}", self.device))
        })?;
        self.read(&answer)
    }

    fn read(&self, answer: &Message) -> Result<Reply> {
        match serde_json::from_slice(&answer.payload)
            .with_context(|| format!("the answer of {} makes no sense", self.device))?
        {
            Reply::Refused(reason) => {
                bail!(Forbidden.because(format!("{} refused: {reason}", self.device)))
            }
            reply => Ok(reply),
        }
    }

    async fn feed(&self, feed: Feed) -> Result<()> {
        self.tell(Request::Feed { v: FORMAT, nonce: self.nonce.clone(), feed }).await
    }
}

/// For a command that has one answer.
pub async fn send(
    bucket: &Bucket,
    device: &DeviceId,
    command: Command,
    patience: Duration,
) -> Result<Reply> {
    Session::open(bucket, device, patience).await?.run(command, patience).await
}

/// What has come from a device and is not passed on yet.
#[derive(Default)]
struct Inbox {
    frames: u64,
    taken: u64,
    pieces: VecDeque<Piece>,
    /// Bytes received, and then how many of them were passed on.
    received: u64,
    read: u64,
    end: Option<End>,
}

impl Inbox {
    fn take(&mut self, reply: Reply, device: &DeviceId) -> Result<()> {
        let Reply::Frame(Frame { seq, taken, pieces, end }) = reply else {
            bail!(out_of_turn(device))
        };
        ensure!(
            seq == self.frames,
            Unavailable.because(format!("some of the output of {device} was lost on the way"))
        );
        let pieces = pieces.into_iter().filter(|piece| !piece.data.0.is_empty());
        self.pieces.extend(pieces.inspect(|piece| self.received += piece.data.0.len() as u64));
        ensure!(
            self.received - self.read <= 2 * MAX_UNREAD_BYTES,
            "{device} sends more than it was asked for"
        );
        self.frames = seq + 1;
        self.taken = taken;
        self.end = end;
        Ok(())
    }
}

/// Runs a command to its end, at the pace that `output` is read at, and gives its exit code. Closing
/// `output` ends it on the device too, and gives none.
pub async fn stream(
    bucket: &Bucket,
    device: &DeviceId,
    command: Command,
    input: Option<mpsc::Receiver<Input>>,
    output: &Pieces,
) -> Result<Option<i32>> {
    stream_as(bucket, device, (command, None), input, output).await
}

/// The same, in a mode.
pub(crate) async fn stream_as(
    bucket: &Bucket,
    device: &DeviceId,
    (command, mode): (Command, Option<Mode>),
    mut input: Option<mpsc::Receiver<Input>>,
    output: &Pieces,
) -> Result<Option<i32>> {
    let mut session = tokio::select! {
        biased;
        () = output.closed() => return Ok(None),
        opened = Session::open(bucket, device, PATIENCE) => opened?,
    };
    session.mode = mode;
    let mut inbox = Inbox::default();
    let mut given = 0;
    let mut acknowledged = 0;
    inbox.take(session.run(command, PATIENCE).await?, device)?;
    let mut heard_at = Instant::now();
    let mut fed_at = Instant::now();
    loop {
        match inbox.end.take_if(|_| inbox.pieces.is_empty()) {
            Some(End::Exit(code)) => return Ok(Some(code)),
            Some(End::Error(cause)) => bail!(Failed.because(format!("{device}: {cause}"))),
            None => {}
        }
        let is_running = inbox.end.is_none();
        let mut next = None;
        tokio::select! {
            biased;
            () = output.closed() => {
                session.feed(Feed { cancel: true, ..Feed::default() }).await?;
                return Ok(bucket.unless_broken(bucket.client().flush()).await?.map(|()| None)?);
            }
            Ok(place) = output.reserve(), if !inbox.pieces.is_empty() => {
                if let Some(piece) = inbox.pieces.pop_front() {
                    inbox.read += piece.data.0.len() as u64;
                    place.send((device.clone(), piece));
                }
            }
            Some(more) = async { input.as_mut()?.recv().await }, if is_running && given < inbox.taken.saturating_add(MAX_UNTAKEN_INPUTS) => next = Some(more),
            answer = bucket.unless_broken(session.replies.next()), if is_running => {
                inbox.take(session.read(&answer?.ok_or(StoreError::Disconnected)?)?, device)?;
                heard_at = Instant::now();
            }
            () = sleep_until(heard_at + IDLE), if is_running => bail!(Unavailable.because(format!("{device} has gone silent, or has lost its connection"))),
            () = sleep_until(fed_at + FEED_EVERY), if is_running => {}
        }
        let has_read_on = inbox.read > acknowledged
            && (inbox.pieces.is_empty() || inbox.read - acknowledged >= MAX_UNREAD_BYTES / 4);
        if inbox.end.is_none() && (next.is_some() || has_read_on || fed_at.elapsed() >= FEED_EVERY)
        {
            let feed = Feed { read: inbox.read, given, input: next, cancel: false };
            given += u64::from(feed.input.is_some());
            session.feed(feed).await?;
            acknowledged = inbox.read;
            fed_at = Instant::now();
        }
    }
}

/// The lines of a command that ends by itself.
pub async fn lines(bucket: &Bucket, device: &DeviceId, command: Command) -> Result<Vec<String>> {
    let (output, mut pieces) = mpsc::channel::<(DeviceId, Piece)>(1);
    let reading = async move {
        let mut all = Vec::new();
        while let Some((_, piece)) = pieces.recv().await.filter(|_| all.len() < MAX_COLLECTED_BYTES)
        {
            all.extend(piece.data.0);
        }
        all
    };
    let (code, all) =
        tokio::join!(async move { stream(bucket, device, command, None, &output).await }, reading);
    code?.with_context(|| format!("the answer of {device} is too long"))?;
    Ok(String::from_utf8_lossy(&all).lines().map(Into::into).collect())
}
