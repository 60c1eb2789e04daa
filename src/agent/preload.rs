//! Gives a device that has not enrolled the fleet and the labels that its token will give it, so that it
//! runs a file's workloads now, and goes on with the same containers later. The calls block.

use crate::agent::enroll::save;
use crate::agent::parcel::{self, Parcel};
use crate::agent::privileged::read_plain;
use crate::agent::store::{seal, unseal};
use crate::agent::trust::Guard;
use crate::config::Config;
use crate::config::enroll::{self, Enroll};
use crate::protocol::export::Cover;
use std::sync::Arc;
use tokio::sync::watch;

/// Beside the keys that it enrols with. It is the cover of the last sound file.
const NOTE: &str = "preloaded.json";
const MAX_NOTE_BYTES: usize = 1 << 20;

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

/// By the last file that the agent has taken. It writes nothing, so root may call it.
pub(super) fn noted(config: &Config, settings: &Enroll) -> Option<Config> {
    let path = enroll::folder(&config.state_dir, &config.device_id).join(NOTE);
    as_enrolled(config, settings, unseal(&read_plain(&path, MAX_NOTE_BYTES).ok()?).ok()?).ok()
}

/// None while there has been no file.
pub(super) fn config(config: &Config, settings: &Enroll) -> Result<Option<Config>, String> {
    let (folder, path) =
        (enroll::folder(&config.state_dir, &config.device_id), parcel::path(config));
    if let Some(known) = noted(config, settings) {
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
