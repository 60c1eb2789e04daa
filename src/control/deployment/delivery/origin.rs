//! Where an image is read from: a registry, or an archive, which may be the local podman's. The calls
//! block.

use super::workshop::reopen;
use crate::control::deployment::registry::{self, Platforms, Repository};
use crate::protocol::delivery::{from_digest, layers_of};
use crate::protocol::patch::bare;
use crate::protocol::spec::ImageRef;
use crate::protocol::upgrade::BlobHash;
use crate::sys::text;
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::process::{Command, Stdio};
use std::sync::Arc;

const MAX_JSON_BYTES: u64 = 4 << 20;
const MAX_MANIFESTS: usize = 100;
const NAMES: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

pub(super) enum Origin {
    Registry(Repository),
    Archive(Archive),
}

/// One platform's build of an image.
pub(super) struct Build {
    pub origin: Arc<Origin>,
    pub id: BlobHash,
    pub config: String,
    /// The digest of the manifest that names all this.
    pub manifest: BlobHash,
    /// Each layer's hash, with that of the blob which holds it, and that one's size.
    pub layers: Vec<(BlobHash, BlobHash, u64)>,
}

pub(super) struct Archive {
    tar: File,
    /// Where each file starts, and its size.
    files: BTreeMap<Vec<u8>, (u64, u64)>,
    /// The files of an OCI archive that one of Docker's older kind lacks.
    made: BTreeMap<String, Vec<u8>>,
}

fn digest(descriptor: &Value) -> Result<BlobHash> {
    descriptor["digest"].as_str().and_then(from_digest).context("a digest in it is not a SHA-256")
}

fn json(source: impl Read) -> Result<Value> {
    Ok(serde_json::from_slice(&text::read_limited(source, MAX_JSON_BYTES)?)?)
}

impl Archive {
    pub(super) fn read(tar: File) -> Result<Self> {
        const FIX: &str =
            "is cut short, or is not an OCI archive; `podman save --format oci-archive` writes one";
        let mut archive = tar::Archive::new(reopen(&tar)?);
        let files = archive.entries_with_seek()?.map(|entry| {
            entry.map(|one| (bare(&one.path_bytes()).into(), (one.raw_file_position(), one.size())))
        });
        let files: BTreeMap<_, _> = files.collect::<Result<_, _>>().ok().context(FIX)?;
        let mut archive = Self { tar, files, made: BTreeMap::new() };
        if !archive.files.contains_key(&b"index.json"[..]) {
            archive.index_dockers().context(FIX)?;
        }
        Ok(archive)
    }

    /// Gives what `docker save` wrote before version 25 the index and the names of an OCI archive.
    fn index_dockers(&mut self) -> Option<()> {
        let (listed, mut entries) = (json(self.file("manifest.json").ok()?).ok()?, Vec::new());
        for image in listed.as_array()? {
            let config = self.file(image["Config"].as_str()?).ok()?;
            let config = text::read_limited(config, MAX_JSON_BYTES).ok()?;
            let mut layers = Vec::new();
            for (hash, name) in
                layers_of(str::from_utf8(&config).ok()?)?.iter().zip(image["Layers"].as_array()?)
            {
                let place = *self.files.get(name.as_str()?.as_bytes())?;
                // A layer that it has twice is a link the second time.
                let known =
                    self.files.entry(format!("blobs/sha256/{hash}").into()).or_insert(place);
                *known = if known.1 == 0 { place } else { *known };
                layers.push(json!({ "digest": format!("sha256:{hash}"), "size": known.1 }));
            }
            let mut add = |bytes: Vec<u8>| {
                let hash = BlobHash::of(&bytes);
                self.made.insert(format!("blobs/sha256/{hash}"), bytes);
                format!("sha256:{hash}")
            };
            let manifest = json!({ "config": { "digest": add(config) }, "layers": layers });
            let digest = add(manifest.to_string().into());
            let names = image["RepoTags"].as_array().filter(|names| !names.is_empty());
            for name in names.cloned().unwrap_or(vec![Value::Null]) {
                entries.push(json!({ "digest": digest, "annotations": { NAMES[0]: name } }));
            }
        }
        self.made.insert("index.json".into(), json!({ "manifests": entries }).to_string().into());
        Some(())
    }

    /// An image or a manifest list of the local podman's, if it has that.
    pub(super) fn of_podman(image: &ImageRef) -> Result<Option<Self>> {
        let tar = tempfile::NamedTempFile::with_prefix("fleetctl-")
            .context("can't make a temporary file")?;
        let podman = |args: &[&str]| {
            let output = Command::new("podman").args(args).stdin(Stdio::null()).output();
            output.context("can't run podman")
        };
        let (name, to) =
            (image.exact().to_string(), &format!("oci-archive:{}", tar.path().display()));
        let saved = if podman(&["manifest", "exists", &name])?.status.success() {
            podman(&["manifest", "push", "--all", "--format=oci", "--quiet", &name, to])?
        } else if podman(&["image", "exists", &name])?.status.code() == Some(1) {
            return Ok(None);
        } else {
            podman(&["push", "--format=oci", "--quiet", &name, to])?
        };
        let said = String::from_utf8_lossy(&saved.stderr);
        ensure!(saved.status.success(), "podman can't save it: {}", text::ending(said.trim(), 400));
        Self::read(File::open(tar.path())?).map(Some)
    }

    fn file(&self, name: &str) -> Result<Box<dyn Read + Send>> {
        if let Some(bytes) = self.made.get(name) {
            return Ok(Box::new(std::io::Cursor::new(bytes.clone())));
        }
        let (start, bytes) =
            self.files.get(name.as_bytes()).with_context(|| format!("the archive lacks {name}"))?;
        let mut file = reopen(&self.tar)?;
        file.seek(SeekFrom::Start(*start))?;
        Ok(Box::new(file.take(*bytes)))
    }

    pub(super) fn entries(&self) -> Result<Vec<Value>> {
        Ok(json(self.file("index.json")?)?["manifests"].as_array().cloned().unwrap_or_default())
    }

    /// The entries that are named `image`. With `is_only`, those that have no more than a tag will do.
    pub(super) fn find(&self, image: &ImageRef, is_only: bool) -> Result<Vec<Value>> {
        let all = self.entries()?;
        let name = |entry: &Value| {
            NAMES.iter().find_map(|key| entry["annotations"][key].as_str().map(String::from))
        };
        let is_named = |entry: &&Value| {
            name(entry)
                .and_then(|name| name.parse::<ImageRef>().ok())
                .is_some_and(|own| own == image.unpinned())
        };
        let named = Vec::from_iter(all.iter().filter(is_named).cloned());
        let takes_all = named.is_empty()
            && is_only
            && all.iter().all(|one| {
                name(one) == name(&all[0]) && !name(one).unwrap_or_default().contains('/')
            });
        Ok(if takes_all { all } else { named })
    }
}

impl Origin {
    pub(super) fn blob(&self, hash: &BlobHash) -> Result<Box<dyn Read + Send>> {
        Ok(match self {
            Self::Registry(repository) => repository.open("blobs", hash)?,
            Self::Archive(archive) => archive.file(&format!("blobs/sha256/{hash}"))?,
        })
    }

    /// Checked against its hash.
    pub(super) fn text(&self, hash: &BlobHash, is_manifest: bool) -> Result<String> {
        let source = match self {
            Self::Registry(repository) if is_manifest => repository.open("manifests", hash)?,
            _ => self.blob(hash)?,
        };
        let bytes = text::read_limited(source, MAX_JSON_BYTES)?;
        ensure!(BlobHash::of(&bytes) == *hash, "a part of it does not match its digest");
        Ok(String::from_utf8(bytes)?)
    }

    fn manifest(&self, descriptor: &Value) -> Result<Value> {
        Ok(serde_json::from_str(&self.text(&digest(descriptor)?, true)?)?)
    }

    /// The builds under these descriptors of manifests and indexes, each by its platform.
    pub(super) fn offer(&self, mut descriptors: Vec<Value>) -> Result<Offer> {
        let mut offer = Offer::default();
        for _ in 0..MAX_MANIFESTS {
            let Some(descriptor) = descriptors.pop() else { return Ok(offer) };
            let mut platform = descriptor["platform"].clone();
            if platform.is_null() {
                let manifest = self.manifest(&descriptor)?;
                if let Some(more) = manifest["manifests"].as_array() {
                    offer.platforms.is_index = true;
                    descriptors.extend(more.iter().cloned());
                    continue;
                }
                platform = serde_json::from_str(&self.text(&digest(&manifest["config"])?, false)?)?;
            }
            if let Some(name) = registry::platform_name(&platform) {
                offer.platforms.names.insert(0, name);
                offer.descriptors.insert(0, descriptor);
            }
        }
        bail!("it has more than {MAX_MANIFESTS} manifests")
    }
}

/// The builds that an image has.
#[derive(Default)]
pub(super) struct Offer {
    pub platforms: Platforms,
    descriptors: Vec<Value>,
}

impl Offer {
    /// The best for devices of `platform`, if any runs there.
    pub(super) fn build(&self, origin: &Arc<Origin>, platform: &str) -> Result<Option<Build>> {
        let (arch, machine) =
            (platform.split('/').next().unwrap_or_default(), platform.replace('/', ""));
        let runs = |(name, _): &(&String, _)| {
            let own = Platforms { names: vec![name.to_string()], ..self.platforms };
            own.run_on(arch, &machine)
        };
        let apt = self.platforms.names.iter().zip(&self.descriptors).filter(runs);
        let best = apt.rev().max_by_key(|(name, _)| (*name == platform, *name));
        let Some((listed, descriptor)) = best else { return Ok(None) };
        let manifest = origin.manifest(descriptor)?;
        let id = digest(&manifest["config"])?;
        let config = origin.text(&id, false)?;
        let built = serde_json::from_str::<Value>(&config)?["architecture"].take();
        ensure!(
            built == listed.split('/').next().unwrap_or_default(),
            "the build that it lists for {listed} is for {built}"
        );
        let hashes = layers_of(&config).context("its config names no layers")?;
        let blobs = manifest["layers"].as_array().filter(|all| all.len() == hashes.len());
        let blobs = blobs.context("its manifest and its config have different layers")?;
        let layers = hashes
            .into_iter()
            .zip(blobs)
            .map(|(hash, blob)| Ok((hash, digest(blob)?, blob["size"].as_u64().unwrap_or(0))));
        Ok(Some(Build {
            origin: origin.clone(),
            id,
            config,
            manifest: digest(descriptor)?,
            layers: layers.collect::<Result<_>>()?,
        }))
    }
}
