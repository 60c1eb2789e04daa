//! Enrolment as the process meets it: at start, and as `fleet-agent enroll`.

use super::Failure;
use crate::agent::{Status, enroll::enroll};
use crate::config::enroll::{self, Enroll};
use crate::config::{Config, Source, TomlWriter};
use crate::net::address::HttpsUrl;
use crate::net::redial::{PATIENCE, Redial};
use crate::protocol::condition::Code;
use crate::protocol::enroll::Token;
use crate::protocol::event::Level;
use crate::sys::secret::{Secret, Secrets};
use crate::sys::{atomic, text};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use tokio::time::{Instant, sleep};

/// Tries until it works.
pub(super) async fn keep_trying(config: &Config, settings: &Enroll, status: &Status) {
    let mut redial = Redial::new(config.metered);
    loop {
        let dialled = Instant::now();
        // Revoked keys take a second request.
        status.pulse(dialled + redial.patience() * 2);
        let Err(error) = enroll(config, settings, redial.patience()).await else { break };
        status.set(Code::EnrollFailed, Some(error.to_string()));
        let delay = redial.delay(error.outcome_after(dialled.elapsed()));
        status.pulse(Instant::now() + delay);
        sleep(delay).await;
    }
    // A bad edit may put off the start of the agent proper.
    status.rest();
    status.set(Code::EnrollFailed, None);
    status.event(
        Level::Info,
        "enrolled",
        format!("at {}, with the token {}", settings.url, settings.token.id),
    );
}

#[derive(Debug, clap::Args)]
#[group(id = "join")]
pub(super) struct Args {
    /// The hub. It and the token are written into the config [default: the config's]
    #[arg(short, long, requires = "given")]
    url: Option<HttpsUrl>,
    /// The join token. Others on this machine can see a flag, so prefer a file
    #[arg(long, group = "given", requires = "url")]
    token: Option<Secret>,
    /// A file that holds the join token, such as /dev/stdin
    #[arg(long, value_name = "FILE", group = "given", requires = "url")]
    token_file: Option<PathBuf>,
    /// Set aside the identity from an earlier enrolment, as after a revocation
    #[arg(long)]
    again: bool,
}

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {error}", path.display()))
}

impl Args {
    fn write_config(&self, source: &Source) -> io::Result<()> {
        let Some(url) = self.url.clone() else { return Ok(()) };
        let token = match (&self.token, &self.token_file) {
            (_, Some(path)) => text::read(path).map_err(at(path))?,
            (token, None) => token.iter().map(Secret::expose).collect(),
        };
        let mut out = TomlWriter::new(Secrets::Included);
        Enroll { url, token: token.parse::<Token>().map_err(io::Error::other)? }.write(&mut out);
        let main = source.path();
        let path =
            if main.exists() { main.with_file_name("config.d/enroll.toml") } else { main.into() };
        let folder = path.parent().unwrap_or(main);
        let (before, write) =
            (std::fs::read(&path), |content: &[u8]| atomic::write(&path, content, atomic::PRIVATE));
        std::fs::create_dir_all(folder)
            .and_then(|()| write(out.finish().as_bytes()))
            .map_err(at(&path))?;
        // A config that the agent can't start from must not be left behind.
        source.load().map(drop).map_err(|problems| {
            let _ = before.map_or_else(|_| std::fs::remove_file(&path), |before| write(&before));
            io::Error::other(problems)
        })
    }
}

pub(super) async fn once(source: &Source, args: &Args) -> Result<ExitCode, Failure> {
    args.write_config(source)?;
    let mut config = source.load()?;
    let folder = enroll::folder(&config.state_dir, &config.device_id);
    let aside = folder.with_added_extension(format!("before-{:08x}", fastrand::u32(..)));
    let is_again = args.again && config.enroll.is_none() && folder.exists();
    if is_again {
        std::fs::rename(&folder, &aside).map_err(at(&folder))?;
        let _ = std::fs::rename(folder.with_added_extension("next"), &folder);
    }
    let outcome = async {
        config = source.load()?;
        match &config.enroll {
            Some(settings) => enroll(&config, settings, PATIENCE)
                .await
                .map(|()| "has enrolled; start or restart the agent")
                .map_err(|error| io::Error::other(error).into()),
            None if folder.exists() => Ok("has enrolled already; --again makes it a new identity"),
            None => Err(Failure::from(io::Error::other(
                "the config has no [enroll]; pass --url and --token-file",
            ))),
        }
    };
    let outcome = outcome.await;
    if is_again && outcome.is_err() {
        // The new keys are kept for another try, but the old identity is not given up for nothing.
        let _ = std::fs::rename(&folder, folder.with_added_extension("next"));
        std::fs::rename(&aside, &folder).map_err(at(&folder))?;
    }
    let _ = writeln!(io::stdout(), "device {} {}", config.device_id, outcome?);
    Ok(ExitCode::SUCCESS)
}
