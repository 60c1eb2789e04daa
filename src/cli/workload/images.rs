//! `fleetctl get images`.

use crate::cli::ui::output::{self, Format, Table};
use crate::control::ops::images::{self, Images, StoredBuild};
use crate::control::store::target::Target;
use anyhow::Result;
use serde_json::json;

#[derive(Debug, clap::Args)]
pub struct GetArgs {
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

pub(crate) async fn get(target: &Target, args: GetArgs) -> Result<()> {
    let Images { builds, bytes: stored } = images::list(target).await?;
    let mut table =
        Table::listing(args.output, &["IMAGE", "PLATFORM", "ID", "SIZE", "PATCHES", "USED BY"]);
    let mut objects = Vec::new();
    for StoredBuild { id, catalogue, users } in &builds {
        let layers = || catalogue.iter().flat_map(|one| &one.layers);
        let bytes: u64 = layers().map(|layer| layer.whole.wire_bytes()).sum();
        let patches = Vec::from_iter(
            layers().flat_map(|layer| &layer.patches).map(|one| one.pack.wire_bytes()),
        );
        let patch_bytes: u64 = patches.iter().sum();
        let name = catalogue.as_ref().map(|one| &one.name).or(users.name.as_ref());
        let past = Vec::from_iter(users.past.difference(&users.current));
        objects.push(json!({
            "id": id,
            "image": name,
            "is_stored": catalogue.is_some(),
            "platforms": users.platforms,
            "bytes": bytes,
            "patches": patches.len(),
            "patch_bytes": patch_bytes,
            "deployments": users.current,
            "histories": past,
        }));
        let past = past.iter().map(|name| format!("{name}'s history"));
        table.row([
            name.cloned().unwrap_or_default(),
            output::join(&users.platforms),
            if args.output.is_wide() { id.to_string() } else { format!("{id:.12}") },
            if catalogue.is_some() { output::bytes(bytes) } else { "missing; apply again".into() },
            match patches.len() {
                0 => String::new(),
                count => format!("{count} ({})", output::bytes(patch_bytes)),
            },
            output::join(users.current.iter().map(ToString::to_string).chain(past)),
        ]);
    }
    if args.output == Format::Json {
        return output::json(&objects);
    }
    table.print_or(
        "No images. `fleetctl apply --delivery fleet` sends a deployment's through the fleet.",
    )?;
    if !builds.is_empty() {
        output::note(format_args!(
            "note: the server stores {} in all, and each layer once",
            output::bytes(stored)
        ));
    }
    Ok(())
}
