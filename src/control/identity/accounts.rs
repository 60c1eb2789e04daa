//! The fleet's NATS accounts, and what each may do.
//!
//! Subject permissions inside one account confine nobody: the server doesn't check reply subjects,
//! so a client can have the server's own answer written over the plan. Devices and read-only
//! operators therefore have accounts of their own, which import only what they need.

use crate::control::store::jetstream::{API, VIEW_API};
pub use crate::control::store::target::READ_ONLY_TAG;
use crate::protocol::names::FleetName;
use crate::protocol::subjects::{self, Report};
use crate::protocol::{delivery, keys};
use anyhow::Result;
use nkeys::KeyPair;
use serde_json::{Value, json};

use super::jwt;

/// Rises with each change to the rights below, so that an older `fleetctl` leaves newer ones alone.
const RIGHTS: u32 = 4;
const RIGHTS_TAG: &str = "rights:";
/// The server puts the user's name in its place.
const NAME: &str = "{{name()}}";
const DEVICE_SUBSCRIPTIONS: u32 = 64;
const DEVICE_PAYLOAD: u32 = 256 * 1024;

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Account {
    System,
    /// JetStream, the operators and the hub.
    Control,
    Devices,
    Viewers,
}

/// What the control account shares: each subject, and whether it is a service rather than a stream.
type Shared = Vec<(String, bool)>;

fn with_devices(fleet: &FleetName) -> Shared {
    vec![
        (format!("fleet.{fleet}.up.>"), true),
        (keys::direct_get(fleet, ">"), true),
        (delivery::direct_get(fleet, ">"), true),
        (format!("fleet.{fleet}.down.>"), false),
    ]
}

fn with_viewers(fleet: &FleetName) -> Shared {
    let readable = [
        "plan",
        "head",
        "trust",
        "revoked",
        "spec.*",
        "device.*",
        "identity.>",
        "history.*",
        "driver.*",
        "upgrades",
        "owners",
    ];
    let mut services = Vec::from(readable.map(|key| keys::direct_get(fleet, key)));
    services.push(delivery::direct_get(fleet, delivery::build_key("*")));
    services.extend(
        [keys::stream(fleet), delivery::stream(fleet)]
            .map(|one| format!("$JS.API.STREAM.INFO.{one}")),
    );
    for stream in [Report::Info, Report::Event].map(|report| report.stream(fleet)) {
        services.extend(
            ["STREAM.INFO", "STREAM.MSG.GET", "CONSUMER.CREATE"]
                .map(|call| format!("$JS.API.{call}.{stream}")),
        );
        services.push(format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.*"));
    }
    services.into_iter().map(|subject| (subject, true)).collect()
}

fn as_viewed(subject: &str) -> String {
    if is_direct_get(subject) { subject.into() } else { subject.replacen(API, VIEW_API, 1) }
}

fn is_direct_get(subject: &str) -> bool {
    subject.contains(".DIRECT.GET.")
}

fn device_template(fleet: &FleetName) -> Value {
    let own = format!("device.{NAME}");
    let pushed = ["plan", "trust", "upgrades", &own];
    let asked = ["head", "spec.*", "blob.*", "secret.fleet.>", &format!("secret.device.{NAME}.>")];
    let mut publish = vec![
        Report::Info.subject(fleet, NAME),
        Report::Event.subject(fleet, NAME),
        subjects::reply(fleet, NAME, "*"),
        delivery::direct_get(fleet, ">"),
    ];
    publish.extend(pushed.iter().chain(&asked).map(|key| keys::direct_get(fleet, key)));
    let mut subscribe = vec![
        subjects::roll_call(fleet),
        subjects::command(fleet, NAME, "*"),
        format!("{}.>", subjects::inbox(NAME)),
    ];
    subscribe.extend(pushed.map(|key| keys::republished(fleet, key)));
    json!({ "pub": { "allow": publish }, "sub": { "allow": subscribe }, "subs": DEVICE_SUBSCRIPTIONS, "data": -1, "payload": DEVICE_PAYLOAD })
}

impl Account {
    pub const ALL: [Self; 4] = [Self::System, Self::Control, Self::Devices, Self::Viewers];

    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Control => "control",
            Self::Devices => "devices",
            Self::Viewers => "viewers",
        }
    }

    /// `issuer` is the key that signs its users, and `control` that account's id.
    pub(super) fn claims(self, fleet: &FleetName, id: &str, issuer: &str, control: &str) -> Value {
        let kind = |is_service| if is_service { "service" } else { "stream" };
        let imports = |shared: Shared| -> Value {
            shared.into_iter().map(|(subject, is_service)| json!({ "subject": subject, "account": control, "type": kind(is_service) })).collect()
        };
        let limits = json!({ "subs": -1, "data": -1, "payload": -1, "imports": -1, "exports": -1, "wildcards": true, "conn": -1, "leaf": 0 });
        let tags = [format!("{RIGHTS_TAG}{RIGHTS}")];
        let mut nats = json!({ "limits": limits, "signing_keys": [issuer], "tags": tags });
        match self {
            Self::System => {}
            Self::Control => {
                ["mem_storage", "disk_storage", "streams", "consumer"]
                    .iter()
                    .for_each(|limit| nats["limits"][limit] = (-1).into());
                // One export may not lie inside another.
                let viewed =
                    with_viewers(fleet).into_iter().filter(|(subject, _)| !is_direct_get(subject));
                let exports =
                    with_devices(fleet).into_iter().chain(viewed).map(|(subject, is_service)| {
                        let mut export = json!({ "subject": subject, "type": kind(is_service) });
                        if subject.contains(".MSG.NEXT.") {
                            export["response_type"] = "Stream".into();
                        }
                        export
                    });
                nats["exports"] = exports.collect();
            }
            Self::Devices => {
                nats["imports"] = imports(with_devices(fleet));
                // Whatever this key signs gets these rights and no others, so the hub may hold it.
                nats["signing_keys"] = json!([{ "kind": "user_scope", "key": issuer, "role": "device", "template": device_template(fleet) }]);
            }
            Self::Viewers => {
                nats["imports"] = imports(with_viewers(fleet));
                for import in nats["imports"].as_array_mut().into_iter().flatten() {
                    import["local_subject"] =
                        as_viewed(import["subject"].as_str().unwrap_or_default()).into();
                }
                // The imports confine it already. With permissions too, the server answers a
                // forbidden request with an error. In a login, they could never be changed.
                let allowed =
                    with_viewers(fleet).into_iter().map(|(subject, _)| as_viewed(&subject));
                nats["default_permissions"] =
                    json!({ "pub": { "allow": Value::from_iter(allowed) } });
            }
        }
        jwt::claims(&format!("{fleet}-{}", self.name()), id, "account", nats)
    }

    /// Gives `claims` today's rights, and tells whether they lacked any. All else in them stays.
    pub(super) fn renew(self, claims: &mut Value, fleet: &FleetName, control: &str) -> bool {
        let stored = &mut claims["nats"];
        let version = |tag: &Value| tag.as_str()?.strip_prefix(RIGHTS_TAG)?.parse::<u32>().ok();
        if stored["tags"].as_array().into_iter().flatten().any(|tag| version(tag) > Some(RIGHTS)) {
            return false;
        }
        let key = &stored["signing_keys"][0];
        let issuer = key.as_str().or(key["key"].as_str()).unwrap_or_default();
        let mut wanted = self.claims(fleet, "", issuer, control)["nats"].take();
        let parts = ["/exports", "/imports", "/default_permissions", "/signing_keys/0/template"];
        if parts.iter().all(|part| stored.pointer(part) == wanted.pointer(part)) {
            return false;
        }
        stored["signing_keys"][0] = wanted["signing_keys"][0].take();
        for part in ["exports", "imports", "default_permissions", "tags"] {
            if let Some(value) = wanted.get_mut(part) {
                stored[part] = value.take();
            }
        }
        true
    }

    /// The JWT that lets in the holder of the key `user`. It has no end; it can be revoked.
    pub(super) fn login(
        self,
        id: &str,
        issuer: &KeyPair,
        name: &str,
        user: &str,
    ) -> Result<String> {
        // A scoped key's users may carry no limits of their own.
        let mut nats = match self {
            Self::Devices => json!({}),
            _ => json!({ "subs": -1, "data": -1, "payload": -1 }),
        };
        if self == Self::Viewers {
            nats["tags"] = json!([READ_ONLY_TAG]);
        }
        nats["issuer_account"] = id.into();
        jwt::sign(jwt::claims(name, user, "user", nats), issuer)
    }
}
