//! This device's share of the plan, from the specs and secrets at hand. Pure.

use super::known::Known;
use crate::agent::outbox::Author;
use crate::agent::workloads::{Command, HeldSecret, Hold, Order, Orders, Release, Stamp, Timing};
use crate::config::Config;
use crate::protocol::keys::Key;
use crate::protocol::names::DeploymentName;
use crate::protocol::needs::Surroundings;
use crate::protocol::plan::{Assignment, Entry, Slot};
use crate::protocol::scope::Grant;
use crate::protocol::spec::Spec;
use crate::protocol::stored::{Blob, SecretValue, Stored};
use crate::sys::gather::Gather;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

enum Item {
    Spec(Arc<Spec>),
    Secret(Blob),
    /// Reading it again may help.
    Absent(String),
    Unusable(String),
}

/// The immutable values that this device's entries point at.
#[derive(Default)]
pub(super) struct SpecCache {
    items: BTreeMap<Key, Item>,
}

#[derive(Default)]
pub(super) struct Share {
    pub orders: Orders,
    /// To be fetched.
    pub wanted: BTreeSet<Key>,
    /// Something was asked for and did not come.
    pub incomplete: bool,
    pub authors: Vec<Author>,
    used: BTreeSet<Key>,
}

/// Why there is no release to run, and whether that is final.
type Obstacle = (bool, String);

fn refused(reason: String) -> Obstacle {
    (true, reason)
}

impl SpecCache {
    pub(super) fn stock(&mut self, release: &Release) {
        self.items.insert(Key::Spec(release.hash.clone()), Item::Spec(release.spec.clone()));
        for secret in release.secrets.values() {
            self.items.extend(
                Key::parse(&secret.key).map(|key| (key, Item::Secret(secret.value.clone()))),
            );
        }
    }

    /// Takes in the server's answer, or why there was none.
    pub(super) fn put(&mut self, key: Key, answer: Result<Vec<u8>, String>) {
        let item = match (&key, answer) {
            (_, Err(cause)) => Ok(Item::Absent(format!("{key} {cause}"))),
            (Key::Spec(hash), Ok(bytes)) => {
                Spec::checked(hash, &bytes).map(|spec| Item::Spec(Arc::new(spec)))
            }
            (_, Ok(bytes)) => SecretValue::decode(&bytes)
                .map(|secret| Item::Secret(secret.value))
                .map_err(|e| e.to_string()),
        };
        let item = item.unwrap_or_else(|cause| Item::Unusable(format!("{key} {cause}")));
        self.items.insert(key, item);
    }

    /// What could not be had or used, so that it can be asked for again.
    pub(super) fn failed(&self) -> BTreeSet<Key> {
        let failed = self
            .items
            .iter()
            .filter(|(_, item)| matches!(item, Item::Absent(_) | Item::Unusable(_)));
        failed.map(|(key, _)| key.clone()).gather()
    }

    /// Also drops what no entry needs any more.
    pub(super) fn share(&mut self, known: &Known, config: &Config) -> Share {
        let mut share = Share::default();
        let Some(record) = &known.record else { return share };
        share.orders.cordon = Some((record.cordoned_at(), record.cordon));
        if record.cordon.paused {
            return share;
        }
        let labels = record.relabel(config.all_labels());
        let device = Surroundings { id: &config.device_id, labels: &labels, record };
        let (slots, deployers) = known.overlaid();
        for (name, slot) in slots.iter() {
            let grant = deployers.iter().find(|one| one.0 == name).map(|one| one.1);
            let signer = known.signers.iter().find(|one| one.0 == *name).map(|one| &one.2);
            if let Some(signer) = grant.map(|one| &one.name).or(signer) {
                let spec = slot
                    .live()
                    .filter(|entry| entry.concerns(&labels))
                    .map(|entry| entry.spec.clone());
                let is_relabelled = spec.is_none()
                    && slot.live().is_some()
                    && record.generation > slot.generation();
                let signer = (!is_relabelled).then(|| signer.clone());
                share.authors.push(Author {
                    deployment: name.clone(),
                    change: slot.change(),
                    spec,
                    signer,
                });
            }
            let mut stamp = Stamp { entry: slot.revision(), record: record.generation };
            let mut stage = None;
            let command = match slot {
                Slot::Foreign(_) => continue,
                Slot::Live(entry) => {
                    let mut prepare = |version: &Entry| {
                        let release =
                            self.release(name, version, grant, &device, config, &mut share);
                        let hold = |(refused, reason)| Hold {
                            spec: version.spec.clone(),
                            refused,
                            reason,
                        };
                        release.map(Arc::new).map_err(hold)
                    };
                    let side = entry.side(name, device.id, &labels);
                    if side != Assignment::Latest && entry.stages_on(&labels) {
                        stage = Some(prepare(entry));
                    }
                    let mut run = |version: &Entry| {
                        let (attempt, timing) = (
                            version.attempt,
                            Timing {
                                since: version.since(),
                                now: version.now,
                                is_undo: version.is_undo(),
                            },
                        );
                        prepare(version).map_or_else(Command::Hold, |release| Command::Run {
                            release,
                            attempt,
                            timing,
                        })
                    };
                    match side {
                        Assignment::Latest => run(entry),
                        Assignment::Stable(stable) => run(stable),
                        Assignment::Unreached => Command::Keep,
                        Assignment::Outside => Command::Remove,
                    }
                }
                Slot::Deleted(_) => {
                    // A tombstone holds whatever the record says.
                    stamp.record = u64::MAX;
                    Command::Remove
                }
            };
            share.orders.each.insert(name.clone(), Order { stamp, command, stage });
        }
        self.items.retain(|key, _| share.used.contains(key));
        share
    }

    fn get(&self, key: &Key, share: &mut Share) -> Result<&Item, Obstacle> {
        share.used.insert(key.clone());
        match self.items.get(key) {
            None => {
                share.wanted.insert(key.clone());
                Err((false, format!("waiting for {key}")))
            }
            Some(Item::Absent(reason)) => {
                share.incomplete = true;
                Err((false, reason.clone()))
            }
            Some(Item::Unusable(reason)) => Err(refused(reason.clone())),
            Some(item) => Ok(item),
        }
    }

    fn release(
        &self,
        name: &DeploymentName,
        entry: &Entry,
        grant: Option<&Grant>,
        device: &Surroundings<'_>,
        config: &Config,
        share: &mut Share,
    ) -> Result<Release, Obstacle> {
        let mistaken = || refused("a key holds another kind of value".into());
        let Item::Spec(spec) = self.get(&Key::Spec(entry.spec.clone()), share)? else {
            return Err(mistaken());
        };
        grant.map_or(Ok(()), |grant| grant.check_spec(spec)).map_err(refused)?;
        spec.check_allowed(|needed| config.allow.contains(&needed)).map_err(refused)?;
        if !config.runtime_enabled && !spec.containers.is_empty() {
            return Err(refused(
                "the device has runtime_enabled = false, and takes only a [host]".into(),
            ));
        }
        let values = spec.values(device).map_err(refused)?;
        let keys = spec.secret_keys(device, &entry.secrets).map_err(refused)?;
        let secrets = keys.into_iter().map(|(name, key)| match self.get(&key, share)? {
            Item::Secret(value) => {
                Ok((name, HeldSecret { key: key.to_string(), value: value.clone() }))
            }
            _ => Err(mistaken()),
        });
        // All are looked up before any failure counts, so that they are fetched together.
        let secrets = secrets.collect::<Vec<_>>().into_iter().collect::<Result<Vec<_>, _>>()?;
        let release = Release::new(
            entry.spec.clone(),
            spec.clone(),
            values,
            secrets.into_iter().gather(),
            entry.restarted,
        );
        release.instances(name).map_err(refused)?;
        Ok(release)
    }
}
