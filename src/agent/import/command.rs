//! `fleet-agent import`: checks a file, says what it will do here, and leaves it where the agent finds it.
//! It changes nothing else, so it needn't know whether the agent runs.

use crate::agent::delivery::PackFile;
use crate::agent::enroll::foreign_owner;
use crate::agent::parcel::{Parcel, Word};
use crate::agent::plan::{self, known::Known};
use crate::agent::preload;
use crate::agent::store::Folder;
use crate::agent::trust::Guard;
use crate::config::Config;
use crate::sys::atomic;
use std::io;
use std::path::Path;
use std::sync::Arc;
use tokio::sync::watch;

/// Gives the lines to print.
pub(in crate::agent) fn run(config: Config, file: &Path) -> Result<Vec<String>, String> {
    if !config.takes_deployments() {
        return Err("this device has runtime_enabled = false, and so runs no workload".into());
    }
    let parcel = Parcel::open(file, &config.device_id)?;
    let config = Arc::new(match &config.enroll {
        Some(settings) => preload::as_enrolled(&config, settings, parcel.cover()?)?,
        None => config,
    });
    let guard = Guard::new(
        watch::channel(config.clone()).1,
        Folder(config.own_state_dir()).peek(plan::TRUST_DOCUMENT),
    );
    let known: Known = Folder(config.own_state_dir()).peek(plan::DOCUMENT).unwrap_or_default();
    let verify =
        |parcel: &Parcel| parcel.verify(&config, &guard, known.record.clone().unwrap_or_default());
    let (word, path) = (verify(&parcel)?, super::path(&config));
    let age =
        |word: &Word| (word.plan.generation, word.record.as_ref().map(|record| record.generation));
    let waiting = Parcel::open(&path, &config.device_id).and_then(|waiting| verify(&waiting));
    if waiting.is_ok_and(|waiting| age(&waiting) > age(&word)) {
        return Err("it is older than the last file, which the agent is not done with".into());
    }
    let mut lines = plan::foresee(known, word, &parcel, &guard, &config)?;
    let packs = parcel.packs()?;
    if packs.iter().any(|pack| PackFile::whole_in(&parcel, pack).is_none()) {
        return Err("an image in it is damaged; copy the file again".into());
    }
    let copy = &mut |out: &mut std::fs::File| {
        let (user, group) = foreign_owner(&config.state_dir)?;
        std::os::unix::fs::fchown(&out, user, group)?;
        parcel.copy(&packs, out)
    };
    let copied = atomic::private_folder(&config.state_dir)
        .and_then(|()| atomic::write_with(&path, atomic::PRIVATE, copy));
    copied.map_err(|error| {
        let fix =
            if error.kind() == io::ErrorKind::PermissionDenied { "; run this as root" } else { "" };
        format!("can't copy it to {}: {error}{fix}", path.display())
    })?;
    if !guard.is_on() {
        lines.push("no signature was checked, since the config has no [trust] root_keys".into());
    }
    lines.push(
        "imported; the agent takes it now, or when it starts, so the stick can be taken out".into(),
    );
    Ok(lines)
}
