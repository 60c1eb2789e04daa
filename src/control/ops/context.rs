//! Saving a context, which also makes it the current one.

use crate::control::context::{Context, Contexts};
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::provision::bundle::CONTEXT;
use crate::protocol::names::{ContextName, FleetName};
use anyhow::Error;
use std::path::Path;

/// Fails if a file that the context names can't be used.
pub(crate) fn save(contexts: &Contexts, name: &ContextName, context: &Context) -> OpResult<()> {
    check_files(context)?;
    Ok(contexts.save(name, context).map_err(Error::from)?)
}

fn check_files(context: &Context) -> anyhow::Result<()> {
    context.target.nats.credentials.load()?;
    context.target.nats.tls.load()?;
    if let Some(access) = &context.gateway {
        access.load()?;
    }
    Ok(())
}

/// Saves the context in an operator's folder, and gives its name. That defaults to the fleet's name,
/// or to the folder's where that is taken or is only `default`.
pub(crate) fn import(
    contexts: &Contexts,
    folder: &Path,
    name: Option<ContextName>,
) -> OpResult<ContextName> {
    let context = Context::read(&folder.join(CONTEXT)).map_err(Error::from)?;
    let fleet = Some(context.target.fleet.as_str())
        .filter(|_| context.target.fleet != FleetName::default());
    let whole = folder.canonicalize().unwrap_or(folder.into());
    let own = [
        fleet,
        whole.file_name().and_then(|name| name.to_str()),
        Some(context.target.fleet.as_str()),
    ];
    let mut free = own.into_iter().flatten().filter_map(|name| name.parse().ok());
    let Some(name) = name.or_else(|| free.find(|name| contexts.load(name).is_err())) else {
        let error = ErrorKind::Conflict
            .because("there are contexts of that fleet's and that folder's names already");
        return Err(error.with(Remedy::NameContext));
    };
    contexts.save(&name, &context).map_err(Error::from)?;
    Ok(name)
}
