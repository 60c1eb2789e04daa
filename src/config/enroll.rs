//! The `[enroll]` section, and the settings that enrolment leaves in the state folder. Those lie
//! under the config, so that anything in the config overrides them.

use super::TomlWriter;
use super::document::{Node, Place, Problem, Table, parse_toml};
use crate::net::address::{HostPort, HttpsUrl};
use crate::protocol::enroll::{Admission, Token};
use crate::protocol::labels::MAX_LABELS;
use crate::protocol::names::DeviceId;
use crate::protocol::signature::PublicKey;
use crate::sys::secret::Secrets;
use crate::sys::text;
use serde::{Deserialize, Serialize};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub const KEYS: &[&str] = &["url", "token"];
pub const IDENTITY: &str = "identity.pem";
pub const CREDS: &str = "nats.creds";
pub const CA: &str = "ca.pem";
/// Written last: a device that has it has enrolled.
pub const RECEIPT: &str = "receipt.json";

/// An enrolment that is still to be made.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Enroll {
    pub url: HttpsUrl,
    pub token: Token,
}

#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub url: String,
    pub root: PublicKey,
    pub admission: Admission,
}

/// By the device's id, so that a copy of the card on other hardware enrols for itself.
pub fn folder(state_dir: &Path, id: &DeviceId) -> PathBuf {
    state_dir.join(format!("enrolled-{id}"))
}

impl Enroll {
    pub(super) fn read(table: &Table<'_>) -> Option<Self> {
        let url = table.require("url", "name the hub").and_then(|field| field.parse());
        let token = table
            .require("token", "`fleetctl token create` makes one")
            .and_then(|field| field.parse());
        Some(Self { url: url?, token: token? })
    }

    pub fn write(&self, out: &mut TomlWriter) {
        out.section("enroll");
        out.text("url", &self.url);
        out.secret("token", &self.token.expose().into());
    }
}

impl Receipt {
    pub(super) fn read(folder: &Path) -> Result<Option<Self>, Problem> {
        let path = folder.join(RECEIPT);
        match text::read_leniently(&path) {
            // A damaged one is fetched again, for the keys beside it.
            Ok(content) => Ok(serde_json::from_slice(content.as_bytes()).ok()),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(None)
            }
            Err(error) => {
                Err(Place::whole(&path).problem(format!("{error}; run this as the agent's user")))
            }
        }
    }

    /// What goes under `config`.
    pub(super) fn layer(&self, folder: &Path, config: &Table<'_>) -> Result<Node, Problem> {
        let (Self { url, root, admission }, mut out) = (self, TomlWriter::new(Secrets::Included));
        out.section("agent");
        out.text("fleet", &admission.fleet);
        out.section("nats");
        out.list("urls", &admission.nats_urls);
        if admission.nats_jwt.is_some() && config.get("credentials").is_none() {
            out.section("nats.tls");
            out.path("ca", &folder.join(CA));
            out.section("credentials");
            out.path("creds_file", &folder.join(CREDS));
        }
        out.section("trust");
        out.list("root_keys", [root]);
        out.section("tunnel");
        out.text("url", url);
        out.path("identity", &folder.join(IDENTITY));
        out.section("labels");
        let room = MAX_LABELS.saturating_sub(config.section("labels").entries().count());
        admission.labels.iter().take(room).for_each(|(key, value)| out.text(key, value));
        parse_toml(&folder.join(RECEIPT), &out.finish())
    }
}

/// What stands in for a receipt until there is one, so that the rest of the config can be checked.
pub(super) fn placeholder(path: &Path, enroll: Option<&Enroll>) -> Result<Node, Problem> {
    let place =
        enroll.map_or(HostPort { host: "hub".into(), port: 443 }, |enroll| enroll.url.0.clone());
    let mut out = TomlWriter::new(Secrets::Included);
    out.section("nats");
    out.text("urls", format_args!("hub://{place}"));
    out.section("tunnel");
    out.text("url", HttpsUrl(place));
    out.text("identity", IDENTITY);
    parse_toml(path, &out.finish())
}
