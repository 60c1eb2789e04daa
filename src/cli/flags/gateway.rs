//! How a command reaches the hub's gateway.

use super::connection::{ConnectionFlags, file};
use crate::cli::ui::output;
use crate::config::tunnel::Access;
use crate::net::address::HttpsUrl;
use crate::net::expiry::{self, Expiries};
use crate::tunnel::operator::Operator;
use anyhow::{Context, Result, bail};
use std::path::PathBuf;
use std::time::SystemTime;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Gateway")]
#[group(id = "gateway-access")]
pub struct GatewayFlags {
    /// The gateway [default: the saved context's]
    #[arg(short, long, env = "FLEETCTL_GATEWAY")]
    url: Option<HttpsUrl>,
    /// An operator's certificate and key [default: the saved context's]
    #[arg(short, long, value_name = "PEM", env = "FLEETCTL_IDENTITY", value_parser = file())]
    identity: Option<PathBuf>,
    /// Trust only this authority, rather than the PEM's or the system's
    #[arg(long, value_name = "FILE", value_parser = file())]
    ca_crt: Option<PathBuf>,
}

impl GatewayFlags {
    pub fn over(&self, saved: Option<Access>) -> Result<Option<Access>> {
        let (url, identity, ca) = saved
            .map(|saved| (Some(saved.url), Some(saved.identity), saved.ca))
            .unwrap_or_default();
        match (self.url.clone().or(url), self.identity.clone().or(identity)) {
            (Some(url), Some(identity)) => {
                Ok(Some(Access { url, identity, ca: self.ca_crt.clone().or(ca) }))
            }
            (None, None) => Ok(None),
            _ => bail!("--url and --identity go together"),
        }
    }

    pub fn operator(&self, connection: &ConnectionFlags) -> Result<Operator> {
        Ok(Operator::new(self.access(connection)?))
    }

    pub(crate) fn names_identity(&self) -> bool {
        self.identity.is_some()
    }

    pub(crate) fn access(&self, connection: &ConnectionFlags) -> Result<Access> {
        let access = self.over(connection.saved()?.and_then(|context| context.gateway))?;
        let own = access
            .as_ref()
            .filter(|access| access.identity.is_file())
            .and_then(|access| expiry::of_chain(&access.identity));
        let ends = Expiries(own.map(|end| ("operator", end)).into_iter().collect());
        if let Some(warning) = ends.warning(SystemTime::now()) {
            output::note(format_args!("warning: {warning}; ask for a new one"));
        }
        access.context(
                "no gateway is known; run `fleetctl init`, or pass --url and --identity. Only the roles support and admin have one",
            )
    }
}
