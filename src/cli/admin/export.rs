//! `fleetctl export`.

use crate::cli::ui::output;
use crate::cli::ui::terminal::Terminal;
use crate::control::deployment::delivery::PLATFORMS;
use crate::control::ops::Pinning;
use crate::control::ops::export::{self, Exported, Request};
use crate::control::store::target::Target;
use crate::protocol::selector::Selector;
use crate::sys::signals::Signals;
use crate::sys::text;
use anyhow::{Context, Result, anyhow, bail};
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to write it. `fleet-agent import` reads it on a device
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Which devices it is for
    #[arg(short = 'l', long, default_value = "*")]
    selector: Selector,
    /// Put in the secrets that they use. Whoever has the file can read those
    #[arg(long)]
    with_secrets: bool,
    /// The platform of those that have never reported [default: any]. May be repeated
    #[arg(long, value_parser = PLATFORMS, value_delimiter = ',')]
    platform: Vec<String>,
    /// Ask this registry over plain HTTP, or without checking its certificate
    #[arg(long, value_name = "HOST[:PORT]")]
    insecure_registry: Vec<String>,
}

pub(crate) async fn run(target: &Target, args: Args) -> Result<()> {
    let Args { out, selector, with_secrets, platform, insecure_registry } = args;
    let pinning = Pinning { insecure: insecure_registry, ..Pinning::default() };
    let request = Request { selector, with_secrets, platforms: platform, pinning };
    let (name, path) =
        (out.display().to_string(), out.canonicalize().or_else(|_| std::path::absolute(&out))?);
    if name == "-" || (path.exists() && !path.is_file()) {
        bail!("{name} is not a plain file; give a file's name, such as site.fleet");
    }
    // Until it is whole it has another name, so an earlier file outlasts a failure.
    let folder = path.parent().unwrap_or(&path);
    let mut file = tempfile::Builder::new()
        .prefix(".export-")
        .tempfile_in(folder)
        .map_err(|error| anyhow!("{name}: {}", error.kind()))?;
    let (terminal, mut signals) = (&mut Terminal::default(), Signals::catch()?);
    let Exported { devices, tokens, platforms, deployments, warnings } = tokio::select! {
        exported = export::export(target, &request, &mut file, terminal) => exported?,
        _ = signals.next() => bail!("interrupted; nothing was written"),
    };
    file.as_file().sync_all().context(name.clone())?;
    let bytes = file.persist(&path).context(name.clone())?.metadata()?.len();
    let (size, names) = (output::bytes(bytes), Vec::from_iter(deployments.keys()));
    output::print(format_args!(
        "{name} written: {size}, with {}",
        text::counted(&names, "deployment")
    ))?;
    if !platforms.is_empty() {
        output::print(format_args!("its images are for {}", Vec::from_iter(platforms).join(", ")))?;
    }
    let selector = &request.selector;
    output::print(format_args!(
        "it is for devices that match {selector} (reported so far: {devices}; valid join tokens: {tokens})"
    ))?;
    if names.is_empty() {
        output::note(format_args!(
            "warning: no deployment is for devices that match {selector}, so the file can only remove workloads"
        ));
    }
    warnings.iter().for_each(|words| output::note(format_args!("warning: {words}")));
    for (name, secrets) in deployments.iter().filter(|(_, secrets)| !secrets.is_empty()) {
        let secrets = Vec::from_iter(secrets.iter().map(|secret| secret.as_str())).join(", ");
        output::note(match with_secrets {
            true => {
                format!("note: whoever has the file can read the secrets of {name} ({secrets})")
            }
            false => format!(
                "warning: {name} won't start without its secrets ({secrets}), unless the device has them; --with-secrets puts them in"
            ),
        });
    }
    Ok(())
}
