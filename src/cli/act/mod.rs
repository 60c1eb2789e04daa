//! `fleetctl act`: JSON actions in, one a line, and an answer out for each.

mod action;
pub(super) mod observe;

use super::ui::{failure, output};
use crate::control::store::target::Target;
use crate::sys::text::{self, MAX_FILE_BYTES};
use action::Action;
use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use std::time::Duration;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};

#[derive(Debug, clap::Args)]
#[command(
    after_help = r#"Example: echo '{"action_type":"scale","deployment":"web","replicas":2}' | fleetctl act"#
)]
pub struct Args {
    #[command(flatten)]
    snapshot: observe::Args,
    /// The longest that one action waits, for a `wait`, a drain or a rollout
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = text::duration)]
    timeout: Duration,
    /// Go ahead with what the verbs would ask about first
    #[arg(short, long)]
    yes: bool,
}

/// The next line, or why it can't be an action. None at the end.
async fn next_line(input: &mut (impl AsyncBufRead + Unpin)) -> Result<Option<Result<String>>> {
    let mut line = Vec::new();
    let mut is_too_long = false;
    loop {
        let length = input
            .take(MAX_FILE_BYTES)
            .read_until(b'\n', &mut line)
            .await
            .context("standard input")?;
        if line.ends_with(b"\n") || (length as u64) < MAX_FILE_BYTES {
            break;
        }
        is_too_long = true;
        line.clear();
    }
    Ok(match String::from_utf8(line) {
        _ if is_too_long => {
            Some(Err(anyhow!("an action has at most {} KiB", MAX_FILE_BYTES / 1024)))
        }
        Ok(line) => (!line.is_empty()).then(|| Ok(line.trim_start_matches('\u{feff}').into())),
        Err(_) => Some(Err(anyhow!("the line is not UTF-8"))),
    })
}

pub(super) async fn run(target: &Target, args: Args) -> Result<()> {
    let mut input = BufReader::new(tokio::io::stdin());
    let mut step = 0u64;
    while let Some(line) = next_line(&mut input).await? {
        if line.as_ref().is_ok_and(|line| line.trim().is_empty()) {
            continue;
        }
        step += 1;
        let outcome = async {
            serde_json::from_str::<Action>(&line?)
                .context("not an action")?
                .perform(target, &args)
                .await
        }
        .await;
        let snapshot = args.snapshot.overview(target).await.map(|all| args.snapshot.snapshot(&all));
        let error = |result: &Result<Value>| result.as_ref().err().map(failure::message);
        output::json_line(&json!({
            "step": step,
            "ok": outcome.is_ok(),
            "result": outcome.as_ref().ok(),
            "error": error(&outcome),
            "observation": snapshot.as_ref().ok(),
            "observation_error": error(&snapshot),
        }))?;
    }
    Ok(())
}
