//! `fleetctl gc`.

use crate::cli::ui::output::{self, Format, Table};
use crate::control::ops::gc::{self, Collected, Finding};
use crate::control::state::capacity::Gauge;
use crate::control::store::target::Target;
use anyhow::Result;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const NAMED: usize = 3;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Say what would go and what would stay; change nothing
    #[arg(long)]
    dry_run: bool,
    /// With wide or json, every item is listed
    #[arg(short, long, value_name = "FORMAT", default_value = "table", value_parser = output::no_listing())]
    output: Format,
}

pub(crate) async fn run(target: &Target, args: Args) -> Result<()> {
    let Collected { findings, gauges } = gc::collect(target, args.dry_run).await?;
    if args.output == Format::Json {
        let stores = gauges.iter().map(|Gauge { store, usage, .. }| json!({ "store": store, "bytes": usage.bytes, "limit": usage.limit }));
        return output::json(
            &json!({ "dry_run": args.dry_run, "items": findings, "stores": Value::from_iter(stores) }),
        );
    }
    let mut groups = BTreeMap::<_, Vec<&str>>::new();
    for Finding { kind, name, kept } in &findings {
        groups.entry((kept.is_some(), *kind, kept.as_deref())).or_default().push(name);
    }
    if findings.iter().all(|one| one.kept.is_some()) {
        output::print("nothing to erase")?;
    }
    for ((_, kind, why), names) in groups {
        let verb = match (why, args.dry_run) {
            (None, false) => "erased",
            (None, true) => "would erase",
            (Some(_), false) => "kept",
            (Some(_), true) => "would keep",
        };
        let shown = if args.output.is_wide() { names.len() } else { NAMED.min(names.len()) };
        let more = if shown < names.len() { ", …" } else { "" };
        let what = format!(
            "{verb} {} ({}{more})",
            output::count(names.len(), kind),
            names[..shown].join(", ")
        );
        output::print(output::with_reason(what, why))?;
    }
    let mut table = Table::new(&["STORE", "USED", "LIMIT"]);
    for Gauge { store, usage, .. } in &gauges {
        table.row([
            store.to_string(),
            output::bytes(usage.bytes),
            usage.limit.map(output::bytes).unwrap_or_default(),
        ]);
    }
    output::print(format_args!("\n{}", table.render()))?;
    for warning in gauges.iter().filter_map(Gauge::warning) {
        output::note(format_args!("warning: {warning}"));
    }
    Ok(())
}
