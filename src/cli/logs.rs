//! `fleetctl logs`.

use super::printer::{self, Style};
use super::remote::{self, Remote};
use super::{Exit, output};
use crate::control::view::Device;
use crate::control::{Target, command};
use crate::protocol::command::{Command, LogQuery, Pods};
use crate::protocol::names::ContainerName;
use crate::protocol::selector::Selector;
use crate::sys::text;
use anyhow::{Error, Result, ensure};
use futures_util::future::join_all;
use std::time::Duration;

/// As in kubectl.
const TAIL_OF_MANY: u32 = 10;

#[derive(Debug, clap::Args)]
#[command(
    override_usage = "fleetctl logs ID [DEPLOYMENT[/CONTAINER[/REPLICA]]]\n       fleetctl logs -l SELECTOR [DEPLOYMENT[/CONTAINER[/REPLICA]]]"
)]
pub struct Args {
    /// The device, unless -l is given, and then the pods. Without those, the agent's own recent log
    #[arg(num_args = 0..=2, required_unless_present = "selector", value_name = "WORD")]
    words: Vec<String>,
    /// On every online device with these labels
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    /// In place of /CONTAINER
    #[arg(short, long)]
    container: Option<ContainerName>,
    /// Keep printing new lines, until the containers stop
    #[arg(short, long)]
    follow: bool,
    /// Only the last lines of each; -1 is all [default: all, and with -l, 10]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(-1..))]
    tail: Option<i32>,
    /// Only lines that are no older, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = text::duration)]
    since: Option<Duration>,
    /// Start each line with its time, by the device's clock
    #[arg(long)]
    timestamps: bool,
    /// The most devices to follow at once
    #[arg(long, value_name = "N", default_value_t = 100)]
    max_devices: usize,
}

fn pod_count(device: &Device, pods: &Pods) -> usize {
    let workloads = device.info.workloads.iter().filter(|one| one.name == pods.deployment);
    workloads.flat_map(|one| &one.pods).filter(|pod| pods.covers(&pod.name, pod.replica)).count()
}

pub async fn run(target: &Target, args: Args) -> Result<()> {
    let narrow = |pods: Option<Pods>| {
        pods.map(|pods| Pods { container: args.container.clone().or(pods.container), ..pods })
    };
    let (remote, pods) = match &args.selector {
        Some(selector) => {
            ensure!(args.words.len() < 2, "name the devices either by id or with -l SELECTOR");
            let pods = narrow(
                args.words.first().map(|word| word.parse()).transpose().map_err(Error::msg)?,
            );
            let remote = Remote::many(target, selector, |device| {
                pods.as_ref().is_none_or(|pods| pod_count(device, pods) > 0)
            })
            .await?;
            ensure!(
                !remote.ids.is_empty(),
                "no online device that matches {selector} has {}",
                pods.as_ref().map_or("an agent".into(), |pods| format!("a pod of {pods}"))
            );
            (remote, pods)
        }
        None => {
            let (id, pods) = remote::place(&args.words)?;
            (Remote::one(target, &id).await?, narrow(pods))
        }
    };
    let (count, is_many) = (remote.ids.len(), args.selector.is_some());
    ensure!(
        !args.follow || count <= args.max_devices,
        "that would follow {count} devices; narrow the selector, or raise --max-devices"
    );
    let has_several =
        |pods: &Pods| remote.watch.view.devices().any(|device| pod_count(device, pods) > 1);
    let style = Style {
        pod: is_many || pods.as_ref().is_some_and(has_several),
        device: is_many,
        merged: true,
        raw: false,
    };
    let query = LogQuery {
        follow: args.follow,
        tail: args
            .tail
            .map_or((is_many && args.since.is_none()).then_some(TAIL_OF_MANY), |lines| {
                lines.try_into().ok()
            }),
        since_s: args.since.map(|span| span.as_secs_f64().ceil() as u32),
        timestamps: args.timestamps,
    };
    let (command, remote) = (Command::Logs(pods, query), &remote);
    let printing = printer::run(style, async |pieces| {
        let ask =
            async |id| command::stream(&remote.bucket, id, command.clone(), None, &pieces).await;
        if !(args.follow && is_many) {
            return remote.each(ask).await.1;
        }
        // The others go on, so a failure is told at once.
        let follow = async |id| {
            ask(id)
                .await
                .inspect_err(|error| output::note(format_args!("warning: {error:#}")))
                .is_ok()
        };
        let failed =
            join_all(remote.ids.iter().map(follow)).await.iter().filter(|worked| !**worked).count();
        ensure!(
            failed == 0,
            "{} could not be followed to the end",
            output::count(failed, "device")
        );
        Ok(())
    });
    if printing.await?.1 { Err(Exit::INTERRUPTED.into()) } else { Ok(()) }
}
