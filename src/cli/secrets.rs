//! `fleetctl secret`. No command prints a value.

use super::output::{self, Format, Table};
use super::{deployments, devices, progress, rollout};
use crate::control::bucket::Bucket;
use crate::control::census::Census;
use crate::control::rollout::Manner;
use crate::control::{Target, secrets};
use crate::protocol::keys::Key;
use crate::protocol::names::{DeviceId, SecretName};
use crate::protocol::plan::Plan;
use crate::protocol::stored::{Blob, MAX_SECRET_BYTES};
use crate::sys::secret::Secret;
use crate::sys::{clock, text};
use anyhow::{Context, Error, Result, bail};
use serde_json::json;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Set a secret from standard input or a file. Deployments that use it get a new version, through their waves
    Set(Box<SetArgs>),
    /// List secrets, without their values
    List(ListArgs),
    /// Erase a secret
    Delete {
        name: SecretName,
        /// This device's own, rather than the fleet's
        #[arg(short, long, value_name = "ID")]
        device: Option<DeviceId>,
    },
}

#[derive(Debug, clap::Args)]
pub struct SetArgs {
    // Parsed later, since clap would echo a NAME=VALUE given by mistake.
    #[arg(value_name = "NAME")]
    name: Secret,
    /// The value itself. Others on this machine can see it, so prefer standard input
    #[arg(value_name = "VALUE", conflicts_with = "from_file")]
    value: Option<Secret>,
    /// Read the value from this file
    #[arg(long, value_name = "FILE")]
    from_file: Option<PathBuf>,
    /// For this device alone, in place of the fleet's
    #[arg(short, long, value_name = "ID", conflicts_with_all = ["wait", "timeout"])]
    device: Option<DeviceId>,
    /// Keep the line end of a one-line value
    #[arg(long)]
    raw: bool,
    /// Don't wait for devices' update windows
    #[arg(long, conflicts_with = "device")]
    now: bool,
    #[command(flatten)]
    wait: progress::Args,
    #[command(flatten)]
    rollout: rollout::Flags,
}

#[derive(Debug, clap::Args)]
pub struct ListArgs {
    /// Only the fleet's, and this device's
    #[arg(short, long, value_name = "ID")]
    device: Option<DeviceId>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

pub async fn run(target: &Target, command: Command) -> Result<()> {
    match command {
        Command::Set(args) => set(target, *args).await,
        Command::List(args) => list(target, args).await,
        Command::Delete { name, device } => {
            if !secrets::delete(&Bucket::open(target).await?, device.as_ref(), &name).await? {
                bail!(
                    "there is no secret {name} {}; `fleetctl secret list` lists them",
                    scope(device.as_ref())
                );
            }
            output::print(format_args!("secret {name} deleted {}", scope(device.as_ref())))
        }
    }
}

fn scope(device: Option<&DeviceId>) -> String {
    device.map_or("for the fleet".into(), |id| format!("for {id}"))
}

async fn set(target: &Target, args: SetArgs) -> Result<()> {
    if args.name.expose().contains('=') {
        bail!("give the name alone, and the value on standard input");
    }
    let name: SecretName = args.name.expose().parse().map_err(Error::msg)?;
    let value = read_value(&args, &name)?;
    let (manner, mut census) =
        (Manner { now: args.now, ..args.rollout.manner()? }, Census::take(target).await?);
    let before = census.plan.clone();
    let is_new = match &args.device {
        Some(_) if !manner.policy(&Default::default()).waves.is_empty() => {
            bail!("one device's own secret has no waves")
        }
        Some(id) => {
            devices::note_if_unknown(&census.watch.view, id);
            secrets::set_for_device(&census.bucket, id, &name, value).await?
        }
        None => {
            deployments::note_lost_history(secrets::set(&mut census, &name, value, &manner).await?);
            census.plan != before
        }
    };
    if !is_new {
        return output::print(format_args!("secret {name} unchanged"));
    }
    let users: Vec<_> = secrets::users(&census.plan, &name).cloned().collect();
    let used = if users.is_empty() {
        String::new()
    } else {
        format!("; used by {}", output::join(&users))
    };
    output::print(format_args!("secret {name} set {}{used}", scope(args.device.as_ref())))?;
    deployments::sweep(&census.bucket).await;
    let changed =
        users.into_iter().filter(|user| census.plan.entry(user) != before.entry(user)).collect();
    args.wait.see_through(&mut census, changed, Duration::ZERO).await
}

fn read_value(args: &SetArgs, name: &SecretName) -> Result<Blob> {
    let limit = MAX_SECRET_BYTES as u64;
    let bytes = match (&args.value, &args.from_file) {
        (Some(value), _) => value.expose().into(),
        (_, Some(path)) => File::open(path)
            .and_then(|file| text::read_limited(file, limit))
            .with_context(|| path.display().to_string())?,
        _ if io::stdin().is_terminal() => {
            rpassword::prompt_password(format!("Value of {name}: "))?.into_bytes()
        }
        _ => text::read_limited(io::stdin(), limit).context("standard input")?,
    };
    match if args.raw { bytes } else { one_line(&bytes).unwrap_or(bytes) } {
        none if none.is_empty() => bail!("the value is empty; is a variable unset?"),
        bytes => Ok(Blob(bytes)),
    }
}

/// A password as an editor or `echo` saved it, without what they added. Anything else is exact.
fn one_line(bytes: &[u8]) -> Option<Vec<u8>> {
    let is_text = str::from_utf8(bytes).is_ok_and(|text| !text.contains('\0'))
        || bytes.starts_with(&[0xff, 0xfe]);
    let decoded = text::decode(bytes);
    let line = decoded.trim_end_matches('\n');
    let odd = |c: char| (c.is_control() && c != '\t') || c == char::REPLACEMENT_CHARACTER;
    // Random bytes can pass for UTF-16, but hardly for ASCII in UTF-16.
    (is_text && !line.contains(odd) && (bytes.first() != Some(&0xff) || line.is_ascii()))
        .then(|| line.into())
}

pub async fn list(target: &Target, args: ListArgs) -> Result<()> {
    let bucket = Bucket::open(target).await?;
    let plan: Plan = bucket.get(&Key::Plan).await?.unwrap_or_default();
    let mut all = secrets::list(&bucket, &plan).await?;
    all.retain(|(owner, ..)| owner.is_none() || args.device.is_none() || *owner == args.device);
    // A version is the time of its setting, by that operator's clock.
    let set_at = |version: &u64| clock::rfc3339(UNIX_EPOCH + Duration::from_millis(*version));
    if args.output == Format::Json {
        let all = all.iter().map(|(owner, name, version)| {
            let used_by: Vec<_> = secrets::users(&plan, name).collect();
            json!({ "name": name, "device_id": owner, "version": version, "used_by": used_by })
        });
        return output::json(&all.collect::<Vec<_>>());
    }
    let mut table = Table::new(&["NAME", "DEVICE", "SET", "USED BY"]);
    for (owner, name, version) in &all {
        let owner = owner.as_ref().map_or("(all)".into(), ToString::to_string);
        table.row([
            name.to_string(),
            owner,
            set_at(version),
            output::join(secrets::users(&plan, name)),
        ]);
    }
    table.print_or("No secrets. `fleetctl secret set NAME` sets one.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_single_line_of_text_is_trimmed() {
        for saved in [&b"pa ss\n"[..], b"\xef\xbb\xbfpa ss\r\n", b"\xff\xfep\0a\0 \0s\0s\0\r\0\n\0"]
        {
            assert_eq!(one_line(saved).unwrap(), b"pa ss");
        }
        for exact in [&b"a\nb\n"[..], b"\x80\n", b"a\0\n", b"\xff\xfe\x12\x34"] {
            assert_eq!(one_line(exact), None);
        }
    }
}
