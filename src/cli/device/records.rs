//! `fleetctl label` and `fleetctl var`.

use super::var_import;
use crate::cli::ui::confirm::Consent;
use crate::cli::ui::output::{self, Format, Table};
use crate::cli::ui::terminal::Terminal;
use crate::control::ops;
use crate::control::ops::device::{Devices, Relabelling, VariableChange};
use crate::control::store::records;
use crate::control::store::target::Target;
use crate::protocol::names::DeviceId;
use crate::protocol::selector::Selector;
use crate::sys::text;
use anyhow::{Error, Result, bail};
use serde_json::json;

#[derive(Debug, clap::Subcommand)]
pub enum Label {
    /// Set labels on devices, over those in their config; KEY- takes one away
    #[command(aliases = ["devices", "node", "nodes"], override_usage = "fleetctl label device (ID... | -l SELECTOR) KEY=VALUE... KEY-...")]
    Device {
        #[command(flatten)]
        change: Change,
        /// Show which deployments the devices would gain and lose; change nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Debug, clap::Subcommand)]
pub enum Var {
    /// Set what ${var.NAME} stands for on devices
    #[command(override_usage = "fleetctl var set (ID... | -l SELECTOR) NAME=VALUE...")]
    Set(VarChange),
    /// Remove variables
    #[command(aliases = ["delete"], override_usage = "fleetctl var unset (ID | -l SELECTOR) NAME...")]
    Unset(VarChange),
    /// Set variables from a CSV file, all or none
    Import(var_import::Args),
    /// List variables
    List {
        /// Only this device's
        id: Option<DeviceId>,
        /// Only those of devices with these labels
        #[arg(short = 'l', long, conflicts_with = "id")]
        selector: Option<Selector>,
        #[arg(short, long, value_name = "FORMAT", default_value = "table")]
        output: Format,
    },
}

#[derive(Debug, clap::Args)]
pub struct Change {
    /// The devices' ids, unless -l is given, and then the changes
    #[arg(required = true, value_name = "WORD")]
    words: Vec<String>,
    /// Every device that has these labels now
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
}

#[derive(Debug, clap::Args)]
pub struct VarChange {
    #[command(flatten)]
    change: Change,
    /// Show which devices would change, and which values of their own they would lose; change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

impl Change {
    /// The devices, and the changes that `parse` makes of the words after any ids.
    fn split<T, C: FromIterator<T>>(
        &self,
        is_id: impl Fn(usize, &str) -> bool,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<(Devices, C)> {
        let count =
            self.words.iter().enumerate().take_while(|(index, word)| is_id(*index, word)).count();
        let (ids, changes) = self.words.split_at(count);
        if changes.is_empty() {
            bail!("nothing to change; see --help for the form");
        } else if ids.is_empty() != self.selector.is_some() {
            bail!("name the devices either by id or with -l SELECTOR");
        }
        let ids = ids.iter().map(|id| id.parse()).collect::<Result<_, _>>().map_err(Error::msg)?;
        let changes = changes.iter().map(|word| parse(word)).collect::<Result<_, _>>();
        let devices = self.selector.clone().map_or(Devices::Named(ids), Devices::Matching);
        Ok((devices, changes.map_err(Error::msg)?))
    }
}

/// A sentence for each deployment that would start somewhere, and for each that would be removed.
fn consequences(impact: &Relabelling) -> [Vec<String>; 2] {
    [(&impact.gains, "starts", "on"), (&impact.losses, "removes", "from")].map(|(all, verb, at)| {
        all.iter()
            .map(|(name, ids)| format!("This {verb} {name} {at} {}.", output::devices(ids)))
            .collect()
    })
}

pub(crate) async fn label(
    target: &Target,
    Label::Device { change, dry_run, consent }: Label,
) -> Result<()> {
    let is_id = |_, word: &str| !word.contains('=') && !word.ends_with('-');
    let (devices, changes) = change.split(is_id, records::parse_label)?;
    let terminal = &mut Terminal::default();
    if dry_run {
        let impact = ops::device::preview_labels(target, devices, &changes, terminal).await?;
        output::print(format_args!(
            "labels would change on {} (dry run)",
            output::devices(&impact.devices)
        ))?;
        return consequences(&impact).iter().flatten().try_for_each(output::print);
    }
    let approve = |impact: &Relabelling| {
        let [gains, losses] = consequences(impact);
        gains.iter().for_each(output::note);
        consent.require(&losses)
    };
    let show = |ids: &[DeviceId]| {
        output::print(format_args!("labels changed on {}", output::devices(ids)))
    };
    Ok(ops::device::label(target, devices, &changes, approve, show, terminal).await?)
}

/// A sentence for each variable of which some devices would lose their values.
fn losses(change: &VariableChange) -> Vec<String> {
    let lines = change.overwritten.iter().map(|(name, old)| {
        let each = old.iter().map(|(id, value)| format!("{id} has {}", text::quote(value)));
        format!(
            "This discards the value of {name} on {}.",
            output::devices(&each.collect::<Vec<_>>())
        )
    });
    lines.collect()
}

pub(crate) async fn var(target: &Target, command: Var) -> Result<()> {
    let (devices, values) = match &command {
        Var::Set(VarChange { change, .. }) => change.split(
            |_, word| !word.contains('='),
            |word| records::parse_variable(word).map(|(name, value)| (name, Some(value))),
        )?,
        Var::Unset(VarChange { change, .. }) => change.split(
            |index, _| index == 0 && change.selector.is_none(),
            |word| Ok((word.parse()?, None)),
        )?,
        Var::Import(args) => return var_import::run(target, args).await,
        Var::List { id, selector, output } => {
            return list(target, id.as_ref(), selector.as_ref(), *output).await;
        }
    };
    let approve = |change: &VariableChange| match &command {
        Var::Set(VarChange { dry_run: true, .. }) | Var::Unset(VarChange { dry_run: true, .. }) => {
            let devices = output::devices(&change.devices);
            output::print(format_args!("variables would change on {devices} (dry run)"))?;
            losses(change).iter().try_for_each(output::print).map(|()| false)
        }
        Var::Set(flags) | Var::Unset(flags) if change.is_sweeping => {
            flags.consent.require(&losses(change)).map(|()| true)
        }
        _ => Ok(true),
    };
    match ops::device::set_variables(target, devices, values, approve, &mut Terminal::default())
        .await?
    {
        Some(changed) => {
            output::print(format_args!("variables changed on {}", output::devices(&changed)))
        }
        None => Ok(()),
    }
}

async fn list(
    target: &Target,
    id: Option<&DeviceId>,
    selector: Option<&Selector>,
    format: Format,
) -> Result<()> {
    let all = ops::device::variables(target, id, selector).await?;
    if format == Format::Json {
        let objects = all
            .iter()
            .map(|(id, name, value)| json!({ "device_id": id, "name": name, "value": value }));
        return output::json(&objects.collect::<Vec<_>>());
    }
    let mut table = Table::listing(format, &["DEVICE", "NAME", "VALUE"]);
    for (id, name, value) in all {
        table.row([id.to_string(), name.to_string(), value]);
    }
    table.print_or("No variables. `fleetctl var set ID NAME=VALUE` sets one.")
}
