//! `fleetctl logs`.

use crate::cli::flags::words;
use crate::cli::ui::failure::Exit;
use crate::cli::ui::output;
use crate::cli::ui::printer::{self, Style};
use crate::cli::ui::terminal::Terminal;
use crate::control::ops;
use crate::control::ops::remote::{LogSource, Scope};
use crate::control::store::target::Target;
use crate::protocol::command::{LogQuery, Pods};
use crate::protocol::names::ContainerName;
use crate::protocol::selector::Selector;
use crate::sys::text;
use anyhow::{Error, Result, bail, ensure};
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
    /// The last lines of the container that died last, also if its version has been rolled back
    #[arg(short, long, conflicts_with_all = ["follow", "since", "timestamps", "kept"])]
    previous: bool,
    /// What the server keeps of a deployment with keep_logs. For a device that is offline, that is the default
    #[arg(long, conflicts_with = "follow")]
    kept: bool,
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

impl Args {
    fn subject(&self) -> Result<(Scope, Option<Pods>)> {
        let (scope, pods) = match (&self.selector, &self.words[..]) {
            (None, given) => {
                words::device_and_any_pods(given).map(|(id, pods)| (Scope::Device(id), pods))?
            }
            (Some(selector), given @ ([] | [_])) => {
                let pods =
                    given.first().map(|word| word.parse()).transpose().map_err(Error::msg)?;
                (Scope::Matching(selector.clone()), pods)
            }
            (Some(_), _) => bail!("name the devices either by id or with -l SELECTOR"),
        };
        let narrow =
            |pods: Pods| Pods { container: self.container.clone().or(pods.container), ..pods };
        Ok((scope, pods.map(narrow)))
    }

    fn query(&self) -> LogQuery {
        let usual_tail = (self.selector.is_some() && self.since.is_none()).then_some(TAIL_OF_MANY);
        LogQuery {
            follow: self.follow,
            tail: self.tail.map_or(usual_tail, |lines| lines.try_into().ok()),
            since_s: self.since.map(|span| span.as_secs_f64().ceil() as u32),
            timestamps: self.timestamps,
        }
    }
}

pub(crate) async fn run(target: &Target, args: Args) -> Result<()> {
    let (scope, pods) = args.subject()?;
    ensure!(
        pods.is_some() || !(args.previous || args.kept),
        "name a deployment; the agent's own log is not kept"
    );
    let source = match (args.previous, args.kept) {
        (true, _) => LogSource::Previous,
        (_, true) => LogSource::Kept,
        _ => LogSource::Best,
    };
    let logs = ops::remote::logs(target, &scope, pods, source, &mut Terminal::default()).await?;
    if !args.kept && !logs.kept.is_empty() {
        output::note(format_args!(
            "note: these are the lines that the server keeps of {}, offline now",
            output::devices(&logs.kept)
        ));
    }
    let count = logs.device_count();
    ensure!(
        !args.follow || count <= args.max_devices,
        "that would follow {count} devices; narrow the selector, or raise --max-devices"
    );
    let is_many = args.selector.is_some();
    let style = Style {
        pod: is_many || logs.has_several_pods(),
        device: is_many,
        merged: true,
        raw: false,
    };
    let printing = printer::run(style, async |pieces| {
        if !(args.follow && is_many) {
            return Ok(logs.read(&args.query(), &pieces).await?);
        }
        let warn = |error| output::note(format_args!("warning: {error}"));
        match logs.follow(&args.query(), &pieces, warn).await {
            0 => Ok(()),
            failed => bail!("{} could not be followed to the end", output::count(failed, "device")),
        }
    });
    let ((), was_interrupted) = printing.await?;
    if was_interrupted { Err(Exit::INTERRUPTED.into()) } else { Ok(()) }
}
