//! Further devices, which cost next to nothing: each repeats what one simulated agent publishes, under an
//! id of its own. They all share one connection, and read no plan.

use anyhow::{Context, Result};
use fleet_agent::config::Config;
use fleet_agent::net::nats::{Credentials, Dial};
use futures_util::StreamExt;
use std::path::Path;
use std::time::Duration;

/// Device `n` has the echoes `n + agents`, `n + 2 * agents` and so on, below `total`.
pub async fn run(mut config: Config, keys: &Path, agents: usize, total: usize) -> Result<()> {
    config.nats.credentials = Credentials::Creds(keys.join("operator.creds"));
    let timeout = Duration::from_mins(1);
    let (name, inbox_prefix) = ("echoes".into(), "_INBOX".into());
    let dial = Dial { name, inbox_prefix, timeout, ping_interval: timeout, backlog: 65_536 };
    let client = config.nats.connect(&dial).await?.client;
    let mut subscriptions = Vec::new();
    for index in 0..agents {
        let subject = format!("fleet.{}.up.*.{}", config.fleet, super::name(index));
        subscriptions.push(client.subscribe(subject).await?.map(move |message| (index, message)));
    }
    super::tell("echoing");
    let mut messages = futures_util::stream::select_all(subscriptions);
    loop {
        let (index, message) = messages.next().await.context("the connection was lost")?;
        let (own, body) = (super::name(index), String::from_utf8_lossy(&message.payload));
        // An audit entry is signed for its sender.
        for echo in (index + agents..total).step_by(agents).filter(|_| message.reply.is_none()) {
            let name = super::name(echo);
            client
                .publish(message.subject.replace(&own, &name), body.replace(&own, &name).into())
                .await?;
        }
    }
}
