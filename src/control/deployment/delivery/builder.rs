//! Builds a Compose file's images with this machine's podman or Docker, once for each platform.

use super::origin::{Archive, Build, Origin};
use crate::control::error::OpResult;
use crate::control::manifest::recipe::{BALENA, Dockerfile, Recipe};
use crate::sys::text;
use anyhow::{Context, Result, bail, ensure};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Command;

/// Is told each line that the builder prints.
pub(crate) trait Tell: FnMut(&str) -> OpResult<()> {}
impl<F: FnMut(&str) -> OpResult<()>> Tell for F {}

async fn find_builder() -> Result<&'static str> {
    for program in ["podman", "docker"] {
        // Unlike --version, this fails if its daemon or its virtual machine is down.
        let asked = Command::new(program).arg("version").stdin(Stdio::null()).output().await;
        if asked.is_ok_and(|output| output.status.success()) {
            return Ok(program);
        }
    }
    bail!("neither podman nor Docker works on this machine; install or start one")
}

fn dockerfile(given: &Dockerfile, platform: &str, scratch: &Path) -> Result<PathBuf> {
    let arch = BALENA.iter().find(|(own, _)| *own == platform).map_or(platform, |one| one.1);
    let text = match given {
        Dockerfile::Balena(folder) => {
            let [own, any] =
                [arch, "template"].map(|end| folder.join("Dockerfile").with_extension(end));
            return dockerfile(
                &Dockerfile::At(if any.is_file() && !own.is_file() { any } else { own }),
                platform,
                scratch,
            );
        }
        Dockerfile::At(file) if file.extension().is_some_and(|end| end == "template") => {
            let names = ["BALENA_ARCH", "BALENA_MACHINE_NAME", "RESIN_ARCH", "RESIN_MACHINE_NAME"];
            let template = text::read(file).with_context(|| file.display().to_string())?;
            names.iter().fold(template, |text, name| text.replace(&format!("%%{name}%%"), arch))
        }
        Dockerfile::At(file) => return Ok(file.clone()),
        Dockerfile::Text(text) => text.clone(),
    };
    let file = scratch.join("Dockerfile");
    std::fs::write(&file, text)?;
    Ok(file)
}

async fn run(mut command: Command, tell: &mut impl Tell) -> Result<()> {
    let (output, input) = std::io::pipe()?;
    command.stdin(Stdio::null()).stdout(input.try_clone()?).stderr(input).kill_on_drop(true);
    let mut child = command.spawn()?;
    // It holds the pipe open.
    drop(command);
    let mut lines = BufReader::new(pipe::Receiver::from_owned_fd(output.into())?).split(b'\n');
    let (mut last, mut is_foreign) = (String::new(), false);
    while let Some(line) = lines.next_segment().await? {
        let line = String::from_utf8_lossy(&line);
        is_foreign |= line.to_lowercase().contains("exec format error");
        // podman 4 warns of the arguments that it has set itself.
        if !line.trim().is_empty()
            && !line.contains("not consumed: [TARGETARCH TARGETOS TARGETPLATFORM")
        {
            tell(line.trim_end())?;
            last = text::ending(line.trim(), 400);
        }
    }
    let fix = "; to run another processor's programs, this machine needs qemu-user-static";
    ensure!(child.wait().await?.success(), "{last}{}", if is_foreign { fix } else { "" });
    Ok(())
}

pub(super) async fn build(recipe: &Recipe, platform: &str, tell: &mut impl Tell) -> Result<Build> {
    let (program, mut made) = (find_builder().await?, String::new());
    // After `FROM scratch`, podman may take steps from another platform's cache.
    let afresh = (program == "podman").then_some(&["--no-cache", "--timestamp=0"][..]);
    for flags in [&[][..]].into_iter().chain(afresh) {
        let archive = attempt(program, recipe, platform, flags, tell).await?;
        let (entries, origin) = (archive.entries()?, Arc::new(Origin::Archive(archive)));
        let offer = origin.offer(entries)?;
        made = offer.platforms.names.join(", ");
        if made.split('/').next() == platform.split('/').next()
            && let Some(build) = offer.build(&origin, platform)?
        {
            return Ok(build);
        }
    }
    bail!("it came out for {made}; its base image may have no build for {platform}")
}

async fn attempt(
    program: &str,
    recipe: &Recipe,
    platform: &str,
    flags: &[&str],
    tell: &mut impl Tell,
) -> Result<Archive> {
    let scratch = tempfile::TempDir::with_prefix("fleetctl-")?;
    tell(&format!("building {} for {platform} with {program}", recipe.image))?;
    let (id_file, saved) = (scratch.path().join("id"), scratch.path().join("image.tar"));
    // A name of its own keeps the cache from being pruned, and replaces none of the user's images.
    let name = format!(
        "localhost/fleetctl-build/{}:{}",
        recipe.image.repository(),
        platform.replace('/', "")
    );
    let mut command = Command::new(program);
    command.args(["build", &format!("--platform=linux/{platform}"), "--tag", &name]);
    // The other format has no HEALTHCHECK or SHELL.
    command.args((program == "podman").then_some("--format=docker"));
    if let Some(given) = &recipe.dockerfile {
        command.arg("--file").arg(dockerfile(given, platform, scratch.path())?);
    }
    command
        .arg("--iidfile")
        .arg(&id_file)
        .args(&recipe.flags)
        .args(flags)
        .arg("--")
        .arg(&recipe.context);
    run(command, tell).await?;
    let mut command = Command::new(program);
    command.arg("save").args((program == "podman").then_some("--quiet"));
    command.arg("--output").arg(&saved).arg(text::read(&id_file)?.trim());
    run(command, tell).await?;
    Archive::read(File::open(saved)?)
}
