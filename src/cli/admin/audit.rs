//! `fleetctl audit`.

use crate::cli::flags::connection::ConnectionFlags;
use crate::cli::flags::words;
use crate::cli::ui::confirm::Consent;
use crate::cli::ui::output::{self, Format, Table};
use crate::control::ops::audit::{self, Listing, Since};
use crate::control::state::audit::{Filter, Row, Signature, Writer};
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::sys::{clock, text};
use anyhow::Result;
use serde_json::{Value, json};
use std::time::Duration;

/// In a table.
const NAMED_DEVICES: usize = 3;

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Only what this operator did
    #[arg(long, value_name = "NAME", value_parser = words::operator)]
    operator: Option<DeviceId>,
    /// Only what was done to this device
    #[arg(short, long, value_name = "ID")]
    device: Option<DeviceId>,
    /// Only what was done to this deployment
    #[arg(long, value_name = "NAME")]
    deployment: Option<DeploymentName>,
    /// Only from then on: a span such as 24h, or a date or a time in UTC such as 2026-12-24T18:00:00Z
    #[arg(long, value_name = "WHEN", value_parser = since)]
    since: Option<Since>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Show or set how long entries are kept
    Retention {
        /// Such as 365d, or `forever`
        #[arg(value_name = "DURATION", value_parser = age)]
        age: Option<Duration>,
        /// How many entries each operator and each device may have. Further ones are refused
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
        entries: Option<u64>,
        #[command(flatten)]
        consent: Consent,
    },
}

fn since(given: &str) -> Result<Since, String> {
    let time = humantime::parse_rfc3339_weak(given)
        .or_else(|_| humantime::parse_rfc3339_weak(&format!("{given}T00:00:00Z")));
    time.map(Since::Time).or_else(|_| text::duration(given).map(Since::Ago)).map_err(|_| {
        format!(
            "{} is no span, date or time; write it like 24h, 2026-12-24 or 2026-12-24T18:00:00Z",
            text::quote(given)
        )
    })
}

fn age(given: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_hours(100 * 365 * 24);
    match given {
        "forever" => Ok(Duration::ZERO),
        _ => match text::duration(given)? {
            age if age.is_zero() || age > LONGEST => Err("give 1h to 100y, or `forever`".into()),
            age => Ok(age),
        },
    }
}

fn source(writer: &Writer) -> &'static str {
    match writer {
        Writer::Operator(_) => "operator",
        Writer::Device(_) => "device",
        Writer::Hub => "hub",
        Writer::Server => "server",
    }
}

fn as_json(row: &Row) -> Value {
    let entry = &row.entry;
    let unless_empty = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    json!({
        "time": clock::rfc3339_millis(row.time),
        "stored": clock::rfc3339_millis(row.stored),
        "operator": unless_empty(&entry.operator),
        "action": entry.action,
        "deployment": unless_empty(&entry.deployment),
        "devices": entry.devices,
        "device_count": entry.device_count,
        "detail": entry.detail,
        "result": entry.result,
        "recorded_by": source(&row.writer),
        "signature": row.signature,
    })
}

fn cells(Row { time, writer, entry, signature, .. }: Row, format: Format) -> [String; 8] {
    let most = if format.is_wide() { usize::MAX } else { NAMED_DEVICES };
    let named = entry.devices.len().min(most);
    let mut devices = output::join(&entry.devices[..named]);
    if entry.device_count > named {
        devices += &format!(" and {} more", entry.device_count - named);
    }
    let doubt = match signature {
        Signature::Invalid => " (BAD SIGNATURE)",
        Signature::None if entry.action != "gap" => " (unsigned)",
        _ => "",
    };
    // The last column alone is never cut, so a long reason goes there.
    let (result, reason) = entry.result.split_once(": ").unwrap_or((&entry.result, ""));
    let detail = [&*entry.detail, reason].into_iter().filter(|part| !part.is_empty());
    [
        clock::rfc3339(time),
        entry.operator.clone(),
        entry.action.clone(),
        entry.deployment.clone(),
        devices,
        result.into(),
        format!("{}{doubt}", source(&writer)),
        Vec::from_iter(detail).join(": "),
    ]
}

pub(crate) async fn run(flags: &ConnectionFlags, args: Args) -> Result<()> {
    let context = flags.context()?;
    if let Some(Command::Retention { age, entries, consent }) = args.command {
        let approve =
            || consent.require(&["The entries beyond the new limit are erased at once.".into()]);
        let retention = audit::retain(&context.target, age, entries, approve).await?;
        return output::print(format_args!("entries are {retention}"));
    }
    let deployment = args.deployment.map(|name| name.to_string());
    let filter = Filter { operator: args.operator, device: args.device, deployment };
    let Listing { rows, retention, begun } = audit::list(&context, filter, args.since).await?;
    if args.output == Format::Json {
        return output::json(&Vec::from_iter(rows.iter().map(as_json)));
    }
    let mut table = Table::listing(
        args.output,
        &["TIME", "OPERATOR", "ACTION", "DEPLOYMENT", "DEVICES", "RESULT", "RECORDED BY", "DETAIL"],
    );
    rows.into_iter().for_each(|row| table.row(cells(row, args.output)));
    table.print_or("No entries.")?;
    output::note(format_args!(
        "note: the trail began at {}; entries are {retention}",
        clock::rfc3339(begun)
    ));
    Ok(())
}
