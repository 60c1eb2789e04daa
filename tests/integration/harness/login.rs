use super::*;
use async_nats::{HeaderMap, Message, Subscriber};
use fleet_agent::net::nats::{Credentials, Dial, Endpoint, Fault, Notice, Session};
use fleet_agent::net::tls::TlsFiles;
use futures_util::{FutureExt, StreamExt};
use tokio::runtime::Runtime;

/// A NATS client in the hands of whoever holds some credentials.
pub struct Login {
    session: Session,
    /// Its own subject for answers, by its user's name.
    pub inbox: String,
    runtime: Runtime,
}

impl Login {
    /// With a `.creds` file and a CA, or with neither. None if the server rejects it.
    pub fn open(url: &str, files: Option<(&str, &str)>) -> Option<Self> {
        let credentials =
            files.map_or(Credentials::None, |(creds, _)| Credentials::Creds(creds.into()));
        let claims = credentials.claims().unwrap_or_default();
        let endpoint = Endpoint {
            urls: vec![url.parse().unwrap()],
            credentials,
            tls: TlsFiles { ca: files.map(|(_, ca)| ca.into()), ..TlsFiles::default() },
        };
        Self::at(&endpoint, claims["name"].as_str().unwrap_or("test"))
    }

    /// With any login, whose user has that name.
    pub fn at(endpoint: &Endpoint, name: &str) -> Option<Self> {
        let inbox = format!("_INBOX.{name}");
        let dial = Dial {
            name: "test".into(),
            inbox_prefix: inbox.clone(),
            timeout: DEADLINE,
            ping_interval: DEADLINE,
            backlog: 4096,
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        match runtime.block_on(endpoint.connect(&dial)) {
            Ok(session) => Some(Self { session, inbox, runtime }),
            Err(error) if error.fault == Fault::AuthRejected => None,
            Err(error) => panic!("{error}"),
        }
    }

    #[track_caller]
    fn within<T>(runtime: &Runtime, work: impl Future<Output = T>) -> T {
        runtime
            .block_on(async { tokio::time::timeout(DEADLINE, work).await })
            .expect("NATS said nothing")
    }

    /// Returns once the server has dealt with all that was sent.
    pub fn settle(&self) {
        self.get("head");
    }

    pub fn send(
        &self,
        subject: &str,
        reply: Option<&str>,
        headers: &[(&str, &str)],
        body: impl AsRef<[u8]>,
    ) {
        let (client, subject, body, mut map) = (
            &self.session.client,
            subject.to_owned(),
            body.as_ref().to_vec().into(),
            HeaderMap::new(),
        );
        headers.iter().for_each(|(name, value)| map.insert(*name, *value));
        let sent = async {
            match reply {
                Some(reply) => {
                    client
                        .publish_with_reply_and_headers(subject, reply.to_owned(), map, body)
                        .await
                }
                None => client.publish_with_headers(subject, map, body).await,
            }
        };
        Self::within(&self.runtime, sent).unwrap();
        self.settle();
    }

    #[track_caller]
    pub fn ask(&self, subject: &str, body: impl AsRef<[u8]>) -> Message {
        Self::within(
            &self.runtime,
            self.session.client.request(subject.to_owned(), body.as_ref().to_vec().into()),
        )
        .unwrap()
    }

    #[track_caller]
    pub fn ask_json(&self, subject: &str, body: impl AsRef<[u8]>) -> serde_json::Value {
        serde_json::from_slice(&self.ask(subject, body).payload).unwrap()
    }

    /// None unless the answer comes within a second.
    pub fn try_ask(&self, subject: &str) -> Option<serde_json::Value> {
        let asking = self.session.client.request(subject.to_owned(), "".into());
        let answer =
            self.runtime.block_on(async { tokio::time::timeout(seconds(1.0), asking).await });
        serde_json::from_slice(&answer.ok()?.ok()?.payload).ok()
    }

    pub fn subscribe(&self, subject: &str) -> Subscriber {
        let subscriber =
            Self::within(&self.runtime, self.session.client.subscribe(subject.to_owned())).unwrap();
        self.settle();
        subscriber
    }

    #[track_caller]
    pub fn next(&self, subscriber: &mut Subscriber) -> Message {
        Self::within(&self.runtime, subscriber.next()).unwrap()
    }

    /// All that has arrived.
    pub fn drain(&self, subscriber: &mut Subscriber) -> Vec<Message> {
        self.settle();
        std::iter::from_fn(|| subscriber.next().now_or_never()?).collect()
    }

    /// Waits for the server to refuse `subject`.
    #[track_caller]
    pub fn expect_refusal(&mut self, subject: &str) {
        match Self::within(&self.runtime, self.session.notice()) {
            Notice::Denied(words) => assert_has(&words, subject),
            Notice::Ended => panic!("the connection ended"),
        }
    }

    #[track_caller]
    pub fn cannot_publish(&mut self, subject: &str) {
        self.send(subject, Some(&format!("{}.any", self.inbox)), &[], "");
        self.expect_refusal(subject);
    }

    #[track_caller]
    pub fn cannot_subscribe(&mut self, subject: &str) {
        let _held = self.subscribe(subject);
        self.expect_refusal(subject);
    }

    /// A stored value of the default fleet's.
    pub fn get(&self, key: &str) -> Message {
        self.ask(&direct_get(key), "")
    }

    /// Stores a value as given, and waits for that.
    pub fn put(&self, key: &str, signature: Option<&str>, body: impl AsRef<[u8]>) {
        self.store(&format!("$KV.fleet_default.{key}"), signature, body);
    }

    /// The same on any stream's subject.
    pub fn store(&self, subject: &str, signature: Option<&str>, body: impl AsRef<[u8]>) {
        let reply = format!("{}.put", self.inbox);
        let mut answers = self.subscribe(&reply);
        self.send(
            subject,
            Some(&reply),
            &Vec::from_iter(signature.map(|text| (SIGNATURE, text))),
            body,
        );
        assert_has(&String::from_utf8_lossy(&self.next(&mut answers).payload), "\"seq\"");
    }
}

pub const SIGNATURE: &str = "Fleet-Signature";

pub fn direct_get(key: &str) -> String {
    format!("$JS.API.DIRECT.GET.KV_fleet_default.$KV.fleet_default.{key}")
}

pub fn signature(message: &Message) -> Option<&str> {
    Some(message.headers.as_ref()?.get(SIGNATURE)?.as_str())
}
