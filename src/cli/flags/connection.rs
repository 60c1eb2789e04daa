//! Works out which fleet a command is for, from flags, the environment and the saved context.

use crate::control::context::{Context, ContextError, Contexts};
use crate::control::store::target::Target;
use crate::net::nats::{Credentials, Endpoint, NatsUrl, SecretSource};
use crate::net::tls::TlsFiles;
use crate::protocol::names::{ContextName, FleetName};
use crate::sys::secret::Secret;
use anyhow::{Result, anyhow, bail};
use clap::builder::TypedValueParser;
use std::path::PathBuf;

const DEFAULT_SERVER: &str = "nats://127.0.0.1:4222";

/// Absolute, so that a saved context works from any folder.
pub(crate) fn file() -> impl TypedValueParser<Value = PathBuf> {
    clap::builder::PathBufValueParser::new().try_map(std::path::absolute)
}

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionFlags {
    /// NATS URLs, with commas between and user:pass@ if needed [default: the saved context's, or nats://127.0.0.1:4222]
    // Parsed later, since clap would echo a mistyped URL along with its password.
    #[arg(
        short,
        long,
        global = true,
        value_name = "URL",
        env = "NATS_URL",
        hide_env_values = true
    )]
    server: Option<Secret>,
    /// The fleet's name [default: the saved context's, or "default"]
    #[arg(long, global = true, value_name = "NAME", env = "FLEETCTL_FLEET")]
    fleet: Option<FleetName>,
    /// A saved context other than the current one
    #[arg(long, global = true, value_name = "NAME", env = "FLEETCTL_CONTEXT")]
    context: Option<ContextName>,
    /// Log in as this user
    #[arg(long, global = true, value_name = "NAME", env = "NATS_USER")]
    user: Option<String>,
    /// The user's password. Others on this machine can see a flag, so prefer the variable or a file
    #[arg(
        long,
        global = true,
        env = "NATS_PASSWORD",
        hide_env_values = true,
        allow_hyphen_values = true
    )]
    password: Option<Secret>,
    /// A file that holds the user's password
    #[arg(long, global = true, value_name = "FILE", value_parser = file())]
    password_file: Option<PathBuf>,
    /// Log in with this token
    #[arg(
        long,
        global = true,
        env = "NATS_TOKEN",
        hide_env_values = true,
        allow_hyphen_values = true
    )]
    token: Option<Secret>,
    /// Log in with the token in this file
    #[arg(long, global = true, value_name = "FILE", value_parser = file())]
    token_file: Option<PathBuf>,
    /// Log in with the nkey seed in this file
    #[arg(long, global = true, value_name = "FILE", env = "NATS_NKEY", value_parser = file())]
    nkey: Option<PathBuf>,
    /// Log in with this .creds file
    #[arg(long, global = true, value_name = "FILE", env = "NATS_CREDS", value_parser = file())]
    creds: Option<PathBuf>,
    /// Trust only this certificate authority
    #[arg(long, global = true, value_name = "FILE", env = "NATS_CA", value_parser = file())]
    tls_ca: Option<PathBuf>,
    /// A client certificate
    #[arg(long, global = true, value_name = "FILE", env = "NATS_CERT", value_parser = file())]
    tls_cert: Option<PathBuf>,
    /// Its key, if not in the same file
    #[arg(long, global = true, value_name = "FILE", env = "NATS_KEY", value_parser = file())]
    tls_key: Option<PathBuf>,
    /// Sign plans and commands with this key
    #[arg(long, global = true, value_name = "FILE", env = "FLEETCTL_SIGNING_KEY", value_parser = file())]
    signing_key: Option<PathBuf>,
    /// How many nodes of a cluster hold the fleet's streams, if those are still to be made
    #[arg(long, visible_alias = "stream-replicas", global = true, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=5))]
    replicas: Option<u8>,
}

impl ConnectionFlags {
    pub fn target(&self) -> Result<Target> {
        // The current context counts only if no server is given: its credentials are for its own.
        let saved =
            if self.server.is_none() || self.context.is_some() { self.saved()? } else { None };
        self.over(saved.map_or_else(default_target, |context| Ok(context.target))?)
    }

    /// For a new context, which takes nothing from the current one.
    pub fn fresh_target(&self, nats: NatsUrl) -> Result<Target> {
        let mut target = default_target()?;
        target.nats.urls = vec![nats];
        self.over(target)
    }

    /// For a device, which gets nothing from the operator's context, not even the server.
    pub fn target_at(&self, urls: Vec<NatsUrl>) -> Result<Target> {
        let mut target = default_target()?;
        target.nats.urls = urls;
        Self { server: None, ..self.clone() }.over(target)
    }

    /// The saved context with these flags over it.
    pub fn context(&self) -> Result<Context> {
        // A damaged context is no obstacle where a server is given.
        let saved = self
            .saved()
            .or_else(|error| if self.names_server() { Ok(None) } else { Err(error) })?;
        let (gateway, authority) =
            saved.map(|saved| (saved.gateway, saved.authority)).unwrap_or_default();
        Ok(Context { target: self.target()?, gateway, authority })
    }

    /// Whether a server is given, which sets the current context aside.
    pub fn names_server(&self) -> bool {
        self.server.is_some()
    }

    pub fn names_login(&self) -> Result<bool> {
        Ok(self.credentials()?.is_some() || self.tls_ca.is_some() || self.tls_cert.is_some())
    }

    pub fn fleet(&self) -> Option<FleetName> {
        self.fleet.clone()
    }

    pub fn over(&self, mut target: Target) -> Result<Target> {
        if let Some(server) = &self.server {
            let urls = NatsUrl::parse_list(server.expose());
            let urls = urls.map_err(|cause| anyhow!("--server or NATS_URL: {cause}"))?;
            match &self.context {
                // An exported variable must not lead a named context's credentials elsewhere.
                Some(_) if std::env::var("NATS_URL").is_ok_and(|url| url == server.expose()) => {}
                _ => target.nats.urls = urls,
            }
        }
        if let Some(credentials) = self.credentials()? {
            target.nats.credentials = credentials;
        }
        let tls = &mut target.nats.tls;
        tls.ca = self.tls_ca.clone().or(tls.ca.take());
        if self.tls_cert.is_some() {
            tls.cert = self.tls_cert.clone();
            tls.key = self.tls_key.clone();
        } else if self.tls_key.is_some() {
            bail!("--tls-key needs --tls-cert");
        }
        if target.nats.credentials != Credentials::None
            && target.nats.urls.iter().any(|url| url.login().is_some())
        {
            bail!("the server's URL has a login, and other credentials are given too; keep one");
        }
        target.signing_key = self.signing_key.clone().or(target.signing_key);
        target.replicas = self.replicas.unwrap_or(target.replicas);
        target.fleet = self.fleet.clone().unwrap_or(target.fleet);
        Ok(target)
    }

    pub fn saved(&self) -> Result<Option<Context>, ContextError> {
        if let Some(name) = &self.context {
            return Contexts::locate()?.load(name).map(Some);
        }
        match Contexts::locate() {
            Ok(contexts) => contexts.current()?.map(|name| contexts.load(&name)).transpose(),
            _ => Ok(None),
        }
    }

    fn credentials(&self) -> Result<Option<Credentials>> {
        let source = |inline: &Option<Secret>, file: &Option<PathBuf>| {
            file.clone()
                .map(SecretSource::File)
                .or_else(|| inline.clone().map(SecretSource::Inline))
        };
        let password = match (self.user.clone(), source(&self.password, &self.password_file)) {
            (Some(user), Some(password)) => Some(Credentials::Password { user, password }),
            (Some(_), None) => bail!("--user needs NATS_PASSWORD, --password-file or --password"),
            (None, Some(_)) => bail!("a password needs --user"),
            (None, None) => None,
        };
        let token = source(&self.token, &self.token_file).map(Credentials::Token);
        let nkey = self.nkey.clone().map(SecretSource::File).map(Credentials::Nkey);
        let mut given = [password, token, nkey, self.creds.clone().map(Credentials::Creds)]
            .into_iter()
            .flatten();
        match (given.next(), given.next()) {
            (one, None) => Ok(one),
            _ => bail!(
                "give one of a password, a token, an nkey or a .creds file; NATS_* variables count too"
            ),
        }
    }
}

fn default_target() -> Result<Target> {
    let urls = NatsUrl::parse_list(DEFAULT_SERVER).map_err(anyhow::Error::msg)?;
    let nats = Endpoint { urls, credentials: Credentials::None, tls: TlsFiles::default() };
    Ok(Target::new(nats, FleetName::default()))
}
