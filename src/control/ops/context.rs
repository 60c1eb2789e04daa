//! Saving a context, which also makes it the current one.

use crate::control::context::{Context, Contexts};
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::provision::bundle::CONTEXT;
use crate::protocol::names::ContextName;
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

/// Saves the context in an operator's folder, and gives its name. That defaults to the fleet's name.
pub(crate) fn import(
    contexts: &Contexts,
    folder: &Path,
    name: Option<ContextName>,
) -> OpResult<ContextName> {
    let context = Context::read(&folder.join(CONTEXT)).map_err(Error::from)?;
    let of_fleet =
        || context.target.fleet.as_str().parse().ok().filter(|name| contexts.load(name).is_err());
    let Some(name) = name.or_else(of_fleet) else {
        let error = ErrorKind::Conflict.because("there is a context of that fleet's name already");
        return Err(error.with(Remedy::NameContext));
    };
    contexts.save(&name, &context).map_err(Error::from)?;
    Ok(name)
}
