//! Gives a device that has not enrolled the fleet and the labels that its token will give it, so that it
//! runs a file's workloads now, and goes on with the same containers later. The calls block.

use crate::agent::enroll::save;
use crate::agent::parcel::Parcel;
use crate::agent::store::{seal, unseal};
use crate::agent::trust::Guard;
use crate::config::Config;
use crate::config::enroll::{self, Enroll};
use crate::protocol::export::Cover;
use std::sync::Arc;
use tokio::sync::watch;

/// Beside the keys that it enrols with. It is the cover of the last sound file.
const NOTE: &str = "preloaded.json";

/// The root key is the token's, unless the config has its own.
pub(super) fn as_enrolled(
    config: &Config,
    Enroll { token, .. }: &Enroll,
    cover: Cover,
) -> Result<Config, String> {
    let mut labels = cover.tokens.get(&token.id).cloned().ok_or_else(|| {
        format!("it has no word of this device's token, {}: that was not valid at the export, or its labels don't fit {}", token.id, cover.selector)
    })?;
    labels.extend(config.labels.clone());
    let root_keys = if config.root_keys.is_empty() {
        vec![token.root.clone()]
    } else {
        config.root_keys.clone()
    };
    Ok(Config { fleet: cover.fleet, labels, root_keys, tunnel: None, ..config.clone() })
}

/// None while there has been no file.
pub(in crate::agent) fn config(
    config: &Config,
    settings: &Enroll,
) -> Result<Option<Config>, String> {
    let (folder, path) =
        (enroll::folder(&config.state_dir, &config.device_id), super::path(config));
    let noted = std::fs::read(folder.join(NOTE)).ok().and_then(|note| unseal(&note).ok());
    if let Some(Ok(known)) = noted.map(|cover| as_enrolled(config, settings, cover)) {
        return Ok(Some(known));
    } else if !path.exists() {
        return Ok(None);
    }
    let read = || {
        let parcel = Parcel::open(&path, &config.device_id)?;
        let mut cover = parcel.cover()?;
        cover.tokens.retain(|id, _| *id == settings.token.id);
        let own = Arc::new(as_enrolled(config, settings, cover.clone())?);
        parcel.verify(
            &own,
            &Guard::new(watch::channel(own.clone()).1, None),
            Default::default(),
        )?;
        seal(&cover)
            .and_then(|note| save(&folder, NOTE, &note))
            .map_err(|error| error.to_string())?;
        Ok(Some(Config::clone(&own)))
    };
    read().map_err(|cause: String| format!("{}: {cause}", path.display()))
}
