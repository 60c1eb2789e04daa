//! `fleetctl cp`.

use crate::cli::flags::words;
use crate::cli::ui::failure::Exit;
use crate::cli::ui::{jobs, output};
use crate::control::ops::remote::Remote;
use crate::control::store::target::Target;
use crate::protocol::command::Pods;
use crate::protocol::names::{ContainerName, DeviceId};
use anyhow::{Result, anyhow, bail, ensure};
use std::path::Path;

#[derive(Debug, clap::Args)]
#[command(
    override_usage = "fleetctl cp ID/DEPLOYMENT[/CONTAINER]:/PATH LOCAL\n       fleetctl cp LOCAL ID/DEPLOYMENT[/CONTAINER]:/PATH"
)]
pub struct Args {
    /// A file or a folder
    source: String,
    /// The folder to copy it into, or its new name
    target: String,
    /// In place of /CONTAINER
    #[arg(short, long)]
    container: Option<ContainerName>,
    /// Folders are always copied whole
    #[arg(short, long, hide = true)]
    recursive: bool,
}

impl Args {
    /// None for a local path. As for scp, one with a colon is written with `./` before it.
    fn remote<'a>(&self, given: &'a str) -> Result<Option<(DeviceId, Pods, &'a str)>> {
        let Some((place, path)) = given.split_once(':').filter(|_| !given.starts_with(['.', '/']))
        else {
            return Ok(None);
        };
        let (id, pods) = words::device_and_pods(&[place.into()])?;
        if !path.starts_with('/') {
            bail!(
                "give the path in the container from its root, as in {place}:/data; or put ./ before a local path that has a colon"
            );
        }
        Ok(Some((id, Pods { container: self.container.clone().or(pods.container), ..pods }, path)))
    }
}

pub(crate) async fn run(target: &Target, args: Args) -> Result<()> {
    ensure!(
        args.source != "-" && args.target != "-",
        "for standard input or output, name /dev/stdout, or use `fleetctl exec -i` with cat"
    );
    let copying = async {
        match (args.remote(&args.source)?, args.remote(&args.target)?) {
            (Some((id, pods, path)), None) => {
                Remote::one(target, &id)
                    .await?
                    .copy_out(pods, path, Path::new(&args.target))
                    .await?
            }
            (None, Some((id, pods, path))) => {
                Remote::one(target, &id).await?.copy_in(Path::new(&args.source), pods, path).await?
            }
            _ => bail!(
                "one of the two is in a container, written as ID/DEPLOYMENT:/PATH, and the other is local"
            ),
        }
        Ok(())
    };
    tokio::select! {
        copied = copying => copied?,
        () = jobs::interruption()? => {
            let left = if args.remote(&args.target)?.is_some() { "the container may have a part of it" } else { "nothing was written" };
            return Err(Exit(Exit::INTERRUPTED.0, Some(anyhow!("interrupted; {left}"))).into());
        }
    }
    output::note(format_args!("copied {} to {}", args.source, args.target));
    Ok(())
}
