//! Reads a file that `fleetctl export` wrote, where it lies. The calls block.

use crate::agent::source::Answer;
use crate::agent::trust::Guard;
use crate::config::Config;
use crate::protocol::delivery::{Catalogue, Pack, own_platform};
use crate::protocol::export::{BUILD, COVER, Cover, PACK, VALUE, build_entry};
use crate::protocol::keys::Key;
use crate::protocol::names::DeviceId;
use crate::protocol::patch::BLOCK_BYTES;
use crate::protocol::plan::Plan;
use crate::protocol::record::DeviceRecord;
use crate::protocol::stored::Stored;
use crate::protocol::upgrade::BlobHash;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use tokio::sync::watch;

/// Of any entry but a pack.
const MAX_VALUE_BYTES: u64 = 2 << 20;
const MAX_ENTRIES: usize = 50_000;
const NO_EXPORT: &str = "it is cut short, or is no file from `fleetctl export`";

struct Entry {
    name: String,
    /// Where its headers begin.
    from: u64,
    start: u64,
    bytes: u64,
}

pub(super) struct Parcel {
    pub file: Arc<File>,
    /// Without those that are for other devices.
    entries: Vec<Entry>,
}

/// What a parcel says to this device, once its signatures have held.
pub(super) struct Word {
    pub plan: Plan,
    pub record: Option<DeviceRecord>,
}

/// The file that stands in for the server.
pub(super) struct Import {
    pub parcel: Parcel,
    pub word: Word,
    /// Its word is in the orders, and on disk.
    pub is_taken: AtomicBool,
}

pub(super) type Imports = watch::Receiver<Option<Arc<Import>>>;

/// Where an imported one lies.
pub(super) fn path(config: &Config) -> PathBuf {
    config.state_dir.join("import")
}

fn is_for(name: &str, device: &DeviceId, own_builds: &str) -> bool {
    match name.strip_prefix(VALUE).and_then(Key::parse) {
        Some(Key::Device(id) | Key::Secret(Some(id), ..)) => id == *device,
        _ => !name.starts_with(BUILD) || name.starts_with(own_builds),
    }
}

impl Parcel {
    pub(super) fn open(path: &Path, device: &DeviceId) -> Result<Self, String> {
        // Opening a pipe would wait for ever.
        if !path.metadata().map_err(|error| error.to_string())?.is_file() {
            return Err("it is not a plain file".into());
        }
        let file = File::open(path).map_err(|error| error.to_string())?;
        let (mut archive, own_builds) =
            (tar::Archive::new(&file), build_entry(&own_platform(), ""));
        let (mut entries, mut from) = (Vec::new(), 0);
        for entry in archive.entries_with_seek().map_err(|_| NO_EXPORT)? {
            let entry = entry.ok().filter(|_| entries.len() < MAX_ENTRIES).ok_or(NO_EXPORT)?;
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let (start, bytes) = (entry.raw_file_position(), entry.size());
            if is_for(&name, device, &own_builds) {
                entries.push(Entry { name, from, start, bytes });
            }
            from = (start + bytes).next_multiple_of(BLOCK_BYTES);
        }
        Ok(Self { file: file.into(), entries })
    }

    fn read(&self, name: &str) -> Option<Vec<u8>> {
        let entry =
            self.entries.iter().find(|one| one.name == name && one.bytes <= MAX_VALUE_BYTES)?;
        let mut bytes = vec![0; entry.bytes as usize];
        self.file.read_exact_at(&mut bytes, entry.start).ok().map(|()| bytes)
    }

    /// The signature and the body.
    pub(super) fn signed(&self, name: &str) -> Option<(Option<String>, Vec<u8>)> {
        let mut line = self.read(name)?;
        let body = line.split_off(line.iter().position(|byte| *byte == b'\n')? + 1);
        line.pop();
        Some((String::from_utf8(line).ok().filter(|line| !line.is_empty()), body))
    }

    /// Not yet checked.
    pub(super) fn cover(&self) -> Result<Cover, String> {
        let (_, body) = self.signed(COVER).ok_or(NO_EXPORT)?;
        Cover::decode(&body).map_err(|cause| format!("its cover {cause}"))
    }

    /// As the server would answer.
    pub(super) fn value(&self, key: &Key, guard: &Guard) -> Answer {
        let Some((signature, body)) = self.signed(&format!("{VALUE}{key}")) else {
            return Answer::Absent;
        };
        match key
            .is_signed()
            .then(|| guard.admit_signed(&key.to_string(), signature.as_deref(), &body))
        {
            Some(Err(cause)) => Answer::Forged(cause.to_string()),
            _ => Answer::Value(body, None),
        }
    }

    fn stored<T: Stored>(&self, key: &Key, guard: &Guard) -> Result<Option<T>, String> {
        match self.value(key, guard) {
            Answer::Absent => Ok(None),
            answer => answer
                .required()
                .and_then(|body| T::decode(&body).map(Some).map_err(|cause| cause.to_string())),
        }
        .map_err(|cause| format!("its {key} {cause}"))
    }

    /// Checks it as anything from the server is checked. `record` is what the device has of its own.
    pub(super) fn verify(
        &self,
        config: &Config,
        guard: &Guard,
        mut record: DeviceRecord,
    ) -> Result<Word, String> {
        let Cover { fleet, selector, .. } = self.cover()?;
        if fleet != config.fleet {
            return Err(format!(
                "it is for the fleet {fleet}, and this device is in {}",
                config.fleet
            ));
        }
        let trust = self.signed(&format!("{VALUE}{}", Key::Trust)).filter(|_| guard.is_on());
        let learnt = trust.map(|(signature, body)| guard.learn_signed(signature.as_deref(), &body));
        // Otherwise the device has a list of its own, which may be the later one, and decides.
        if let Some(Err(cause)) = learnt.filter(|_| guard.held().is_none()) {
            return Err(format!("its list of signing keys {cause}"));
        }
        let (signature, body) = self.signed(COVER).unwrap_or_default();
        guard
            .admit_signed(COVER, signature.as_deref(), &body)
            .map_err(|cause| format!("it {cause}"))?;
        let plan = self.stored(&Key::Plan, guard)?.ok_or(NO_EXPORT)?;
        let word =
            Word { plan, record: self.stored(&Key::Device(config.device_id.clone()), guard)? };
        word.record.iter().for_each(|newer| drop(record.merge(newer)));
        match selector.unmet(&record.relabel(config.all_labels())) {
            Some(unmet) => {
                Err(format!("it is for other devices: this one's labels don't meet {unmet}"))
            }
            None => Ok(word),
        }
    }

    /// `id` is a delivered build's, or the digest of a registry's image.
    pub(super) fn catalogue(&self, id: &BlobHash) -> Option<Catalogue> {
        Catalogue::unpack(id, &self.read(&build_entry(&own_platform(), id))?).ok()
    }

    /// Where it starts in the file.
    pub(super) fn pack(&self, pack: &Pack) -> Option<u64> {
        let name = format!("{PACK}{}", pack.hash);
        self.entries.iter().find(|one| one.name == name).map(|entry| entry.start)
    }

    /// Those of this platform's builds.
    pub(super) fn packs(&self) -> Result<Vec<Pack>, String> {
        let mut packs = Vec::new();
        for entry in self.entries.iter().filter(|one| one.name.starts_with(BUILD)) {
            let id = entry.name.rsplit('/').next().and_then(|id| id.parse().ok());
            let catalogue =
                id.and_then(|id| self.catalogue(&id)).ok_or("an image in it is damaged")?;
            packs.extend(catalogue.layers.into_iter().map(|layer| layer.whole));
        }
        Ok(packs)
    }

    /// Writes it again without what is for other devices, and with no packs but these.
    pub(super) fn copy(&self, packs: &[Pack], out: &mut File) -> io::Result<()> {
        for Entry { name, from, start, bytes } in &self.entries {
            if name
                .strip_prefix(PACK)
                .is_none_or(|hash| packs.iter().any(|pack| pack.hash.as_str() == hash))
            {
                (&*self.file).seek(io::SeekFrom::Start(*from))?;
                io::copy(
                    &mut (&*self.file).take((start + bytes).next_multiple_of(BLOCK_BYTES) - from),
                    out,
                )?;
            }
        }
        out.write_all(&[0; 2 * BLOCK_BYTES as usize])
    }
}
