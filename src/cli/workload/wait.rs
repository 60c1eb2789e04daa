//! `fleetctl wait`.

use crate::cli::flags::words;
use crate::cli::ui::output;
use crate::control::ops;
use crate::control::state::wait::Condition;
use crate::control::store::target::Target;
use crate::protocol::selector::Selector;
use crate::sys::text;
use anyhow::{Error, Result, bail, ensure};
use std::str::FromStr;
use std::time::Duration;

#[derive(Debug, clap::Args)]
#[command(
    override_usage = "fleetctl wait device (ID... | -l SELECTOR) [--for STATE]\n       fleetctl wait deployment NAME... [--for STATE]"
)]
pub struct Args {
    /// `device` or `deployment`, and then the names; or KIND/NAME
    #[arg(required = true, value_name = "WORD")]
    words: Vec<String>,
    /// Every device with these labels, of which there must be one
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    /// For a device: online (the default), offline, ready, drained, paused, uncordoned, version=VERSION or condition=CODE.
    /// For a deployment: ready (the default), available or deleted
    #[arg(long = "for", value_name = "STATE")]
    state: Option<String>,
    /// Exit with 28 after this long; 0 looks once
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = text::duration)]
    timeout: Duration,
}

fn parsed<T: FromStr<Err = String>>(names: &[&str]) -> Result<Vec<T>> {
    names.iter().map(|name| name.parse().map_err(Error::msg)).collect()
}

pub(crate) async fn run(target: &Target, args: Args) -> Result<()> {
    let kind = args.words[0].split('/').next().unwrap_or_default();
    let names = args.words.iter().skip(usize::from(args.words[0] == kind));
    let names: Vec<&str> = names
        .map(|word| word.strip_prefix(kind).and_then(|rest| rest.strip_prefix('/')).unwrap_or(word))
        .collect();
    let is_deployment = words::KINDS.contains(&kind);
    let state = args.state.as_deref().unwrap_or(if is_deployment { "ready" } else { "online" });
    ensure!(
        is_deployment || ["device", "devices", "node", "nodes"].contains(&kind),
        "write `wait device ID` or `wait deployment NAME`"
    );
    let condition = match (args.selector, names.is_empty(), is_deployment) {
        (None, false, true) => {
            Condition::Deployments(parsed(&names)?, state.parse().map_err(Error::msg)?)
        }
        (None, false, false) => {
            Condition::Devices(parsed(&names)?, state.parse().map_err(Error::msg)?)
        }
        (Some(selector), true, false) => {
            Condition::Selected(selector, state.parse().map_err(Error::msg)?)
        }
        (_, _, true) => bail!("name the deployments"),
        (_, _, false) => bail!("name the devices either by id or with -l SELECTOR"),
    };
    ops::wait::until(target, &condition, args.timeout).await?;
    output::print(format_args!(
        "{state}: {}",
        if names.is_empty() { "all selected".into() } else { names.join(", ") }
    ))
}
