//! The fleet's NATS accounts, and what each may do.
//!
//! Subject permissions inside one account confine nobody: the server doesn't check reply subjects,
//! so a client can have the server's own answer written over the plan. Devices and read-only
//! operators therefore have accounts of their own, which import only what they need.

use crate::control::store::jetstream::{API, VIEW_API};
use crate::control::store::streams;
pub use crate::control::store::target::READ_ONLY_TAG;
use crate::control::store::target::{DEPLOYER_TAG, SUPPORT_TAG};
use crate::protocol::names::FleetName;
use crate::protocol::scope::Grant;
use crate::protocol::subjects::{self, Report};
use crate::protocol::{audit, delivery, delta, kept_logs, keys, scope};
use anyhow::Result;
use nkeys::KeyPair;
use serde_json::{Value, json};

use super::jwt;

/// Rises with each change to the rights below, so that an older `fleetctl` leaves newer ones alone.
const RIGHTS: u32 = 7;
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
        (deployers_get(fleet, ">"), true),
        (deployers_get(fleet, "secret.>"), true),
        (format!("fleet.{fleet}.down.>"), false),
    ]
}

/// Asks any deployer's stream for a key.
fn deployers_get(fleet: &FleetName, key: &str) -> String {
    format!("$JS.API.DIRECT.GET.*.{}", scope::subject(fleet, &scope::key("*", key)))
}

/// What the devices' account shares with a scoped operator. It can't go by way of the control account:
/// the server passes nothing that came in as a service on to those who import it as a stream.
fn commands(fleet: &FleetName, operator: &str) -> Shared {
    vec![
        (subjects::command(fleet, "*", "*"), true),
        (subjects::scoped_reply(&subjects::reply(fleet, "*", "*"), operator), false),
    ]
}

/// The writes to a deployer's stream.
fn own_stream(fleet: &FleetName, deployer: &str) -> Shared {
    scope::PARTS.map(|part| (scope::subject(fleet, &scope::key(deployer, part)), true)).into()
}

/// The calls to JetStream that are exported for any stream. An import names one.
const STREAM_CALLS: [&str; 3] =
    ["$JS.API.STREAM.INFO", "$JS.API.STREAM.MSG.GET", "$JS.API.STREAM.MSG.DELETE"];

fn with_everyone(fleet: &FleetName) -> Shared {
    // One export may not lie inside another.
    let viewed = with_viewers(fleet).into_iter().filter(|(one, _)| one.contains(".CONSUMER."));
    let calls = STREAM_CALLS.map(|call| (format!("{call}.*"), true));
    [with_devices(fleet), viewed.collect(), calls.into(), own_stream(fleet, "*")].concat()
}

fn exports(shared: Shared) -> Value {
    let exports = shared.into_iter().map(|(subject, is_service)| {
        let mut export = json!({ "subject": subject, "type": kind(is_service) });
        if subject.contains(".MSG.NEXT.") {
            export["response_type"] = "Stream".into();
        }
        export
    });
    exports.collect()
}

fn kind(is_service: bool) -> &'static str {
    if is_service { "service" } else { "stream" }
}

fn imports(shared: &Shared, from: &str) -> Vec<Value> {
    let import = |(subject, is_service): &(String, bool)| json!({ "subject": subject, "account": from, "type": kind(*is_service) });
    shared.iter().map(import).collect()
}

/// Gives an account that has no JetStream of its own what others share with it, and nothing else.
fn confine(nats: &mut Value, from: &[(Shared, &str)]) {
    nats["imports"] = from.iter().flat_map(|(shared, account)| imports(shared, account)).collect();
    for import in nats["imports"].as_array_mut().into_iter().flatten() {
        let subject = import["subject"].as_str().unwrap_or_default();
        if subject.starts_with(API) {
            import["local_subject"] = as_viewed(subject).into();
        }
    }
    // The imports confine it already. With permissions too, the server answers a forbidden request
    // with an error. In a login, they could never be changed.
    let allowed = from
        .iter()
        .flat_map(|(shared, _)| shared)
        .filter(|one| one.1)
        .map(|(subject, _)| as_viewed(subject));
    nats["default_permissions"] = json!({ "pub": { "allow": Value::from_iter(allowed) } });
}

pub(super) fn limits() -> Value {
    json!({ "subs": -1, "data": -1, "payload": -1, "imports": -1, "exports": -1, "wildcards": true, "conn": -1, "leaf": 0 })
}

/// Each scoped operator has an account of their own. In a shared one they could overhear another's
/// answers, or have the server's written over another's plan.
pub(super) fn scoped_claims(
    fleet: &FleetName,
    grant: &Grant,
    [control, devices]: [&str; 2],
) -> Value {
    let name = grant.name.as_str();
    let mut shared = with_viewers(fleet);
    if grant.deploys {
        let stream = scope::stream(fleet, name);
        shared.extend(own_stream(fleet, name));
        shared.extend(STREAM_CALLS.map(|call| (format!("{call}.{stream}"), true)));
        shared.push((audit::subject(fleet, format_args!("operator.{name}")), true));
    }
    let mut nats = json!({ "limits": limits() });
    confine(&mut nats, &[(shared, control), (commands(fleet, name), devices)]);
    jwt::claims(&format!("{fleet}-scoped-{name}"), grant.account.as_str(), "account", nats)
}

/// The one login of a scoped operator's account, whose key is then thrown away. Version 0.1 takes it
/// for a read-only one.
pub(super) fn scoped_login(account: &KeyPair, grant: &Grant, user: &str) -> Result<String> {
    let tags = [READ_ONLY_TAG, if grant.deploys { DEPLOYER_TAG } else { SUPPORT_TAG }];
    let nats = json!({ "subs": -1, "data": -1, "payload": -1, "tags": tags });
    jwt::sign(jwt::claims(grant.name.as_str(), user, "user", nats), account)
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
    let theirs = ["plan", "head", "spec.*", "history.*", "driver.*"];
    services.extend(theirs.map(|key| deployers_get(fleet, key)));
    services.push(delivery::direct_get(fleet, delivery::build_key("*")));
    services.extend(
        [keys::stream(fleet), delivery::stream(fleet)]
            .map(|one| format!("$JS.API.STREAM.INFO.{one}")),
    );
    for stream in
        [Report::Info.stream(fleet), Report::Event.stream(fleet), streams::audit_name(fleet)]
    {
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
        audit::subject(fleet, NAME),
        kept_logs::subject(fleet, NAME),
        subjects::reply(fleet, NAME, "*"),
        subjects::scoped_reply(&subjects::reply(fleet, NAME, "*"), "*"),
        delivery::direct_get(fleet, ">"),
    ];
    publish
        .extend(["plan", "head", "spec.*", "secret.fleet.>"].map(|key| deployers_get(fleet, key)));
    publish.extend(pushed.iter().chain(&asked).map(|key| keys::direct_get(fleet, key)));
    let mut subscribe = vec![
        subjects::roll_call(fleet),
        delta::notices(fleet),
        subjects::command(fleet, NAME, "*"),
        format!("{}.>", subjects::inbox(NAME)),
        keys::republished(fleet, scope::key("*", "plan")),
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
        let tags = [format!("{RIGHTS_TAG}{RIGHTS}")];
        let mut nats = json!({ "limits": limits(), "signing_keys": [issuer], "tags": tags });
        match self {
            Self::System => {}
            Self::Control => {
                ["mem_storage", "disk_storage", "streams", "consumer"]
                    .iter()
                    .for_each(|limit| nats["limits"][limit] = (-1).into());
                nats["exports"] = exports(with_everyone(fleet));
            }
            Self::Devices => {
                nats["imports"] = imports(&with_devices(fleet), control).into();
                nats["exports"] = exports(commands(fleet, "*"));
                // Whatever this key signs gets these rights and no others, so the hub may hold it.
                nats["signing_keys"] = json!([{ "kind": "user_scope", "key": issuer, "role": "device", "template": device_template(fleet) }]);
            }
            Self::Viewers => confine(&mut nats, &[(with_viewers(fleet), control)]),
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
