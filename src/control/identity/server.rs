//! nats-server's config for a fleet: TLS, JetStream, and the accounts in operator mode.

use super::accounts::Account;
use super::keyring::Keyring;
use crate::net::address::HostPort;
use anyhow::{Context, Result};
use std::path::Path;

pub const IDENTITY: &str = "nats.pem";
pub const CLUSTER_IDENTITY: &str = "nats-cluster.pem";
/// From a node's client port to the one for its peers, as from NATS' usual 4222 to 6222.
pub const ROUTE_OFFSET: u16 = 2000;

/// They go before the real `store_dir`. NATS passes over an unknown setting that is used as a variable.
const SYNC_LINES: &str = "  # From 2.10 on, a change is on disk before it is acknowledged. The second line lets 2.9 start.
  sync_interval: always
  store_dir: $sync_interval";

const PING_LINES: &str =
    "# Longer than a metered device's own pings are apart, so that it needs no more.
ping_interval: \"5m\"";
const CONNECTION_LINE: &str = "max_connections: 1000000";

/// Lines that a config from version 0.1 lacks.
pub(crate) struct Addition {
    setting: &'static str,
    pub purpose: &'static str,
    pub place: &'static str,
    pub lines: &'static str,
}

static ADDITIONS: [Addition; 3] = [
    Addition {
        setting: "sync_interval",
        purpose: "a power cut loses no change",
        place: "first in the jetstream block",
        lines: SYNC_LINES,
    },
    Addition {
        setting: "ping_interval",
        purpose: "metered devices send less",
        place: "at the top",
        lines: PING_LINES,
    },
    Addition {
        setting: "max_connections",
        purpose: "a node takes over 65,536 devices",
        place: "at the top",
        lines: CONNECTION_LINE,
    },
];

pub(crate) fn lacking(config: &str) -> Vec<&'static Addition> {
    let is_set = |setting| {
        config.lines().any(|line| line.split('#').next().is_some_and(|own| own.contains(setting)))
    };
    ADDITIONS.iter().filter(|addition| !is_set(addition.setting)).collect()
}

pub fn file_name(node: usize, nodes: usize) -> String {
    if nodes == 1 { "nats-server.conf".into() } else { format!("nats-server-{}.conf", node + 1) }
}

fn quoted(text: impl ToString) -> String {
    serde_json::Value::from(text.to_string()).to_string()
}

/// `home` is where the server finds its files. It takes relative paths from where it was started,
/// so there are none.
pub fn config(keyring: &Keyring, nodes: &[HostPort], node: usize, home: &Path) -> Result<String> {
    let fleet = &keyring.known.fleet;
    let own = &nodes[node];
    let path = |name: &str| quoted(home.join(name).display());
    let suffix = if nodes.len() == 1 { String::new() } else { format!("-{}", node + 1) };
    // A fleet that is only tried out on this machine is not offered to the network.
    let is_local = nodes
        .iter()
        .all(|node| node.host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback()));
    let listen =
        |port| if is_local { quoted(HostPort { port, ..own.clone() }) } else { port.to_string() };
    let mut text = format!(
        "# NATS for the fleet {fleet}. It needs no change when devices come and go.
server_name: {name}
listen: {listen}
{CONNECTION_LINE}
{PING_LINES}

# The timeouts leave room for a slow link.
tls {{
  cert_file: {identity}
  key_file: {identity}
  timeout: 30
}}
authorization {{
  timeout: 30
}}

jetstream {{
{SYNC_LINES}
  store_dir: {store}
}}

operator: {operator}
system_account: {system}
# Revocations are kept here, and outrank the accounts below.
resolver {{
  type: full
  dir: {accounts}
}}
resolver_preload {{
",
        name = quoted(format_args!("{fleet}{suffix}")),
        listen = listen(own.port),
        identity = path(IDENTITY),
        store = path(&format!("nats-data{suffix}")),
        operator = quoted(&keyring.known.operator_jwt),
        system = keyring.account(Account::System)?.id,
        accounts = path(&format!("nats-data{suffix}/accounts")),
    );
    for (account, known) in &keyring.known.accounts {
        text += &format!("  # {}\n  {}: {}\n", account.name(), known.id, quoted(&known.jwt));
    }
    text += "}\n";
    if nodes.len() > 1 {
        let route_port = |node: &HostPort| {
            node.port.checked_add(ROUTE_OFFSET).context("the port is too high for a cluster")
        };
        let routes = nodes.iter().map(|node| {
            Ok(quoted(format_args!(
                "nats-route://{}",
                HostPort { port: route_port(node)?, ..node.clone() }
            )))
        });
        text += &format!(
            "
# The nodes know each other by a certificate of their own. The fleet's authority would let any device join.
cluster {{
  name: {name}
  listen: {listen}
  routes: [{routes}]
  tls {{
    cert_file: {identity}
    key_file: {identity}
    ca_file: {identity}
    timeout: 10
  }}
}}
",
            name = quoted(fleet),
            listen = listen(route_port(own)?),
            routes = routes.collect::<Result<Vec<_>>>()?.join(", "),
            identity = path(CLUSTER_IDENTITY),
        );
    }
    Ok(text)
}

/// `config` with `lines` between the two marks at its end, or with neither.
pub(crate) fn with_oidc_lines(config: &str, lines: Option<&str>) -> String {
    const START: &str =
        "# For devices that log in by OIDC. `fleetctl oidc` rewrites these lines.\n";
    const END: &str = "# The end of those lines.\n";
    let marked =
        config.split_once(START).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
    let (before, after) = marked.unwrap_or((config, ""));
    let block = lines.map(|lines| format!("\n{START}{lines}{END}")).unwrap_or_default();
    format!("{}\n{block}{after}", before.trim_end())
}
