//! `fleetctl label` and `fleetctl var`.

use super::confirm::Consent;
use super::devices;
use super::output::{self, Format, Table};
use crate::control::bucket::for_each;
use crate::control::census::Census;
use crate::control::records::{self, LabelChanges};
use crate::control::view::Liveness;
use crate::control::watch::FleetWatch;
use crate::control::{Target, Update};
use crate::protocol::keys::Key;
use crate::protocol::names::{DeviceId, VariableName};
use crate::protocol::record::{DeviceRecord, Setting};
use crate::protocol::selector::Selector;
use anyhow::{Error, Result, bail};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

const ECHO_WAIT: Duration = Duration::from_secs(3);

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
    Set(Change),
    /// Remove variables
    #[command(aliases = ["delete"], override_usage = "fleetctl var unset (ID | -l SELECTOR) NAME...")]
    Unset(Change),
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

impl Change {
    /// The ids at the start, and the rest.
    fn split(&self, is_id: impl Fn(usize, &str) -> bool) -> Result<(Vec<DeviceId>, &[String])> {
        let count =
            self.words.iter().enumerate().take_while(|(index, word)| is_id(*index, word)).count();
        let (ids, changes) = self.words.split_at(count);
        if changes.is_empty() {
            bail!("nothing to change; see --help for the form");
        } else if ids.is_empty() != self.selector.is_some() {
            bail!("name the devices either by id or with -l SELECTOR");
        }
        Ok((
            ids.iter().map(|id| id.parse()).collect::<Result<_, _>>().map_err(Error::msg)?,
            changes,
        ))
    }

    /// An id that has never reported is allowed, so that a device can be set up before it ships.
    fn devices(&self, census: &Census, ids: Vec<DeviceId>) -> Result<Vec<DeviceId>> {
        let Some(selector) = &self.selector else {
            ids.iter().for_each(|id| devices::note_if_unknown(&census.watch.view, id));
            return Ok(ids);
        };
        let chosen = census.members().filter(|member| selector.matches(&member.labels));
        match chosen.map(|member| member.id().clone()).collect::<Vec<_>>() {
            none if none.is_empty() => bail!("no device matches {selector}"),
            ids => Ok(ids),
        }
    }
}

async fn edit_all(
    census: &Census,
    ids: &[DeviceId],
    what: &str,
    settings: impl Iterator<Item = Setting>,
) -> Result<()> {
    let settings: Vec<Setting> = settings.collect();
    let changed = records::edit_all(&census.bucket, ids, &settings).await?;
    output::print(format_args!("{what} changed on {}", output::devices(&changed)))
}

pub async fn label(
    target: &Target,
    Label::Device { change, dry_run, consent }: Label,
) -> Result<()> {
    let (ids, words) = change.split(|_, word| !word.contains('=') && !word.ends_with('-'))?;
    let changes: Result<LabelChanges, _> =
        words.iter().map(|word| records::parse_label(word)).collect();
    let changes = changes.map_err(Error::msg)?;
    let mut census = Census::take(target).await?;
    let ids = change.devices(&census, ids)?;
    let mut turns = [BTreeMap::<_, Vec<_>>::new(), BTreeMap::new()];
    for member in
        ids.iter().filter_map(|id| census.watch.view.device(id)).map(|device| census.member(device))
    {
        for (names, by_name) in
            records::impact(&census, &member, &changes).into_iter().zip(&mut turns)
        {
            names.into_iter().for_each(|name| by_name.entry(name).or_default().push(member.id()));
        }
    }
    let [gains, losses] =
        turns.map(|by_name| by_name.into_iter().map(|(name, ids)| (name, output::devices(&ids))));
    let gains: Vec<_> =
        gains.map(|(name, devices)| format!("This starts {name} on {devices}.")).collect();
    let losses: Vec<_> =
        losses.map(|(name, devices)| format!("This removes {name} from {devices}.")).collect();
    if dry_run {
        output::print(format_args!("labels would change on {} (dry run)", output::devices(&ids)))?;
        return gains.iter().chain(&losses).try_for_each(output::print);
    }
    gains.iter().for_each(output::note);
    consent.require(&losses)?;
    edit_all(
        &census,
        &ids,
        "labels",
        changes.clone().into_iter().map(|(key, value)| Setting::Label(key, value)),
    )
    .await?;
    let _ = tokio::time::timeout(ECHO_WAIT, echoed(&mut census.watch, ids, &changes)).await;
    Ok(())
}

/// Waits for online devices to report their new labels, since the next command goes by heartbeats.
async fn echoed(watch: &mut FleetWatch, ids: Vec<DeviceId>, changes: &LabelChanges) {
    let lags = |watch: &FleetWatch, id: &DeviceId| {
        let device =
            watch.view.device(id).filter(|device| device.liveness(watch.now()) == Liveness::Online);
        device.is_some_and(|device| {
            changes.iter().any(|(key, value)| device.info.labels.get(key) != value.as_ref())
        })
    };
    let mut lagging: BTreeSet<DeviceId> = ids.into_iter().filter(|id| lags(watch, id)).collect();
    while !lagging.is_empty() {
        if let Update::Item(id) = watch.next().await
            && !lags(watch, &id)
        {
            lagging.remove(&id);
        }
    }
}

pub async fn var(target: &Target, command: Var) -> Result<()> {
    match command {
        Var::Set(change) => {
            let (ids, words) = change.split(|_, word| !word.contains('='))?;
            let values: Result<Vec<_>, _> =
                words.iter().map(|word| records::parse_variable(word)).collect();
            let (values, census) = (values.map_err(Error::msg)?, Census::take(target).await?);
            let settings =
                values.into_iter().map(|(name, value)| Setting::Variable(name, Some(value)));
            edit_all(&census, &change.devices(&census, ids)?, "variables", settings).await
        }
        Var::Unset(change) => {
            let (ids, words) = change.split(|index, _| index == 0 && change.selector.is_none())?;
            let names: Result<Vec<VariableName>, _> =
                words.iter().map(|word| word.parse()).collect();
            let (names, census) = (names.map_err(Error::msg)?, Census::take(target).await?);
            let unset = names.into_iter().map(|name| Setting::Variable(name, None));
            edit_all(&census, &change.devices(&census, ids)?, "variables", unset).await
        }
        Var::List { id, selector, output } => {
            list(&Census::take(target).await?, id, selector, output).await
        }
    }
}

async fn list(
    census: &Census,
    id: Option<DeviceId>,
    selector: Option<Selector>,
    format: Format,
) -> Result<()> {
    let keys = census
        .bucket
        .keys(&format!("device.{}", id.as_ref().map_or("*", DeviceId::as_str)))
        .await?;
    let is_chosen = |id: &DeviceId| {
        let labels = census.watch.view.device(id).map(|device| census.member(device).labels);
        selector
            .as_ref()
            .is_none_or(|selector| labels.is_some_and(|labels| selector.matches(&labels)))
    };
    let ids =
        keys.iter().filter_map(|key| key.strip_prefix("device.")?.parse().ok()).filter(is_chosen);
    let records = for_each(ids, |id: DeviceId| async {
        let record: DeviceRecord =
            census.bucket.get(&Key::Device(id.clone())).await?.unwrap_or_default();
        Ok(record
            .vars
            .into_iter()
            .map(move |(name, value)| [id.to_string(), name.to_string(), value]))
    });
    let rows = records.await?.into_iter().flatten();
    if format == Format::Json {
        return output::json(
            &rows
                .map(|[id, name, value]| json!({ "device_id": id, "name": name, "value": value }))
                .collect::<Vec<_>>(),
        );
    }
    let mut table = Table::new(&["DEVICE", "NAME", "VALUE"]);
    rows.for_each(|row| table.row(row));
    table.print_or("No variables. `fleetctl var set ID NAME=VALUE` sets one.")
}
