//! Images that travel through the fleet. A signed spec names a build by the hash of its config, and
//! that names each layer by its hash. So nothing here needs a signature.

use super::hash::BlobHash;
use super::names::FleetName;
use super::stored::{Stored, Unreadable};
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fmt::Display;

/// A break in the link costs at most the chunks that are on their way.
pub(crate) const CHUNK_BYTES: usize = 64 * 1024;
const CHECK_BYTES: usize = 16;
/// What a chunk has room for beside its check.
pub(crate) const DATA_BYTES: usize = CHUNK_BYTES - CHECK_BYTES;
pub(crate) const MAX_LAYER_BYTES: u64 = 64 << 30;
const MAX_LAYERS: usize = 500;

pub(crate) fn stream(fleet: &FleetName) -> String {
    format!("FLEET_IMAGES_{fleet}")
}

/// Where a key, or a wildcard of keys, is written.
pub(crate) fn subject(fleet: &FleetName, key: impl Display) -> String {
    format!("fleet.{fleet}.image.{key}")
}

pub(crate) fn direct_get(fleet: &FleetName, key: impl Display) -> String {
    format!("$JS.API.DIRECT.GET.{}.{}", stream(fleet), subject(fleet, key))
}

/// The key of a [`Catalogue`].
pub(crate) fn build_key(id: impl Display) -> String {
    format!("build.{id}")
}

pub(crate) fn chunk_key(pack: impl Display, number: impl Display) -> String {
    format!("chunk.{pack}.{number}")
}

/// What a device's build is filed under in a spec. `machine` is the kernel's word, which tells the
/// generations of 32-bit ARM apart.
pub(crate) fn platform<'a>(arch: &'a str, machine: &str) -> &'a str {
    match arch {
        "arm" if machine.starts_with("armv6") => "arm/v6",
        "arm" => "arm/v7",
        other => other,
    }
}

pub(crate) fn own_platform() -> String {
    let machine = rustix::system::uname().machine().to_string_lossy().into_owned();
    platform(super::labels::native_arch(), &machine).into()
}

/// A layer as gzip, or a patch, in numbered chunks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pack {
    pub hash: BlobHash,
    pub bytes: u64,
}

impl Pack {
    pub(crate) fn chunks(&self) -> u64 {
        self.bytes.div_ceil(DATA_BYTES as u64)
    }

    /// With the checks.
    pub(crate) fn wire_bytes(&self) -> u64 {
        self.bytes + self.chunks() * CHECK_BYTES as u64
    }

    pub(crate) fn chunk_bytes(&self, number: u64) -> usize {
        let rest = self.wire_bytes().saturating_sub(number * CHUNK_BYTES as u64);
        rest.min(CHUNK_BYTES as u64) as usize
    }

    /// It finds accidents, such as a power cut or a worn card, and no list of hashes has to travel.
    fn check(&self, number: u64, data: &[u8]) -> Vec<u8> {
        let mut hash = Context::new(&SHA256);
        hash.update(self.hash.as_str().as_bytes());
        hash.update(&number.to_be_bytes());
        hash.update(data);
        hash.finish().as_ref()[..CHECK_BYTES].into()
    }

    #[cfg(feature = "operator")]
    pub(crate) fn seal(&self, number: u64, data: &[u8]) -> Vec<u8> {
        [&self.check(number, data), data].concat()
    }

    /// The data of a chunk that is sound.
    pub(crate) fn open<'a>(&self, number: u64, chunk: &'a [u8]) -> Option<&'a [u8]> {
        let (check, data) = chunk.split_at_checked(CHECK_BYTES)?;
        (chunk.len() == self.chunk_bytes(number) && check == self.check(number, data))
            .then_some(data)
    }
}

/// All the ways to one build of an image.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Catalogue {
    pub v: u32,
    /// For listings.
    pub name: String,
    /// The image's, byte for byte.
    pub config: String,
    pub layers: Vec<Layer>,
    /// The images that patches have been tried from, so that no apply tries in vain again.
    #[serde(default)]
    pub tried: Vec<BlobHash>,
    /// For a registry's image in an export: any index, and the manifest, byte for byte. With them podman
    /// knows the image by its digest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub manifests: Vec<String>,
}

impl Stored for Catalogue {
    const MAX_BYTES: usize = 768 * 1024;
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layer {
    /// Of the tar, as the config has it.
    pub hash: BlobHash,
    pub bytes: u64,
    pub whole: Pack,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub patches: Vec<Patch>,
}

/// Makes a layer from the files of another image.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Patch {
    pub base: BlobHash,
    pub pack: Pack,
    /// How much of those files it needs.
    pub scratch: u64,
}

/// An image that a device has.
#[derive(Debug, Clone, PartialEq)]
pub struct Holding {
    pub(crate) id: BlobHash,
    pub(crate) layers: Vec<BlobHash>,
}

/// How a device comes by a layer.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Way {
    Held,
    Patch(Patch),
    Whole,
}

/// `sha256:…` as a hash.
pub(crate) fn from_digest(digest: &str) -> Option<BlobHash> {
    digest.strip_prefix("sha256:")?.parse().ok()
}

/// The layers that an image's config names.
pub(crate) fn layers_of(config: &str) -> Option<Vec<BlobHash>> {
    let config: Value = serde_json::from_slice(config.as_bytes()).ok()?;
    let digests = config["rootfs"]["diff_ids"].as_array().filter(|all| all.len() <= MAX_LAYERS)?;
    digests.iter().map(|digest| from_digest(digest.as_str()?)).collect()
}

impl Catalogue {
    #[cfg(feature = "operator")]
    pub(crate) fn packs(&self) -> impl Iterator<Item = &Pack> {
        let patches = self.layers.iter().flat_map(|layer| &layer.patches);
        self.layers.iter().map(|layer| &layer.whole).chain(patches.map(|patch| &patch.pack))
    }

    #[cfg(feature = "operator")]
    pub(crate) fn pack(&self) -> Result<Vec<u8>, Unreadable> {
        Ok(miniz_oxide::deflate::compress_to_vec(&self.encode()?, 9))
    }

    /// Whether `id` is the hash of the first manifest, which names the next, and the last the config.
    fn follows_from(&self, id: &BlobHash) -> bool {
        let mut named = vec![id.clone()];
        let is_named = self.manifests.iter().all(|text| {
            let manifest: Value = serde_json::from_slice(text.as_bytes()).unwrap_or_default();
            let next =
                manifest["manifests"].as_array().into_iter().flatten().chain([&manifest["config"]]);
            let next = next.filter_map(|one| from_digest(one["digest"].as_str()?)).collect();
            std::mem::replace(&mut named, next).contains(&BlobHash::of(text.as_bytes()))
        });
        is_named && named.contains(&BlobHash::of(self.config.as_bytes()))
    }

    /// Takes only one whose config and layers are those that `id` stands for.
    pub(crate) fn unpack(id: &BlobHash, packed: &[u8]) -> Result<Self, Unreadable> {
        let damaged = |cause: &str| Unreadable::Damaged(cause.into());
        let json = miniz_oxide::inflate::decompress_to_vec_with_limit(packed, Self::MAX_BYTES);
        let own = Self::decode(&json.map_err(|_| damaged("it can't be unpacked"))?)?;
        let is_named =
            |named: Vec<BlobHash>| named.iter().eq(own.layers.iter().map(|one| &one.hash));
        let is_in_bounds = |layer: &Layer| {
            let patches = layer.patches.iter().map(|patch| patch.pack.bytes.max(patch.scratch));
            patches.chain([layer.bytes, layer.whole.bytes]).all(|bytes| bytes <= MAX_LAYER_BYTES)
        };
        if !own.follows_from(id) || !layers_of(&own.config).is_some_and(is_named) {
            Err(damaged("it does not match the spec"))
        } else if !own.layers.iter().all(is_in_bounds) {
            Err(damaged("a layer is larger than 64 GiB"))
        } else {
            Ok(own)
        }
    }
}

impl Layer {
    /// The way that leaves least to download. `cost` is none for a pack that is not to be used.
    pub(crate) fn cheapest(&self, held: &[Holding], cost: &dyn Fn(&Pack) -> Option<u64>) -> Way {
        if held.iter().any(|image| image.layers.contains(&self.hash)) {
            return Way::Held;
        }
        let mut best = (cost(&self.whole).unwrap_or(u64::MAX), Way::Whole);
        for patch in &self.patches {
            let is_apt = patch.pack.bytes < self.whole.bytes
                && held.iter().any(|image| image.id == patch.base);
            if let Some(cost) = cost(&patch.pack).filter(|cost| is_apt && *cost < best.0) {
                best = (cost, Way::Patch(patch.clone()));
            }
        }
        best.1
    }

    /// What `way` downloads.
    pub(crate) fn pack<'a>(&'a self, way: &'a Way) -> Option<&'a Pack> {
        match way {
            Way::Held => None,
            Way::Patch(patch) => Some(&patch.pack),
            Way::Whole => Some(&self.whole),
        }
    }
}

/// How far a download is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Download {
    pub done: u64,
    pub total: u64,
}

impl Download {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            done: self.done.saturating_add(other.done),
            total: self.total.saturating_add(other.total),
        }
    }
}

/// As in `12 MiB downloaded, 48 MiB to go`.
#[cfg(feature = "operator")]
impl Display for Download {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [done, to_go] =
            [self.done, self.total.saturating_sub(self.done)].map(crate::sys::text::bytes);
        write!(f, "{done} downloaded, {to_go} to go")
    }
}

#[cfg(all(test, feature = "operator"))]
mod tests {
    use super::*;

    fn pack(name: &str, bytes: u64) -> Pack {
        Pack { hash: BlobHash::of(name.as_bytes()), bytes }
    }

    fn layer(patches: &[(&str, u64)]) -> Layer {
        let patches = patches.iter().map(|(base, bytes)| Patch {
            base: BlobHash::of(base.as_bytes()),
            pack: pack(base, *bytes),
            scratch: 0,
        });
        let whole = pack("whole", 100);
        Layer { hash: BlobHash::of(b"tar"), bytes: 300, whole, patches: patches.collect() }
    }

    fn holding(name: &str, layer: &str) -> Holding {
        Holding { id: BlobHash::of(name.as_bytes()), layers: vec![BlobHash::of(layer.as_bytes())] }
    }

    #[test]
    fn a_device_takes_the_way_that_leaves_least_to_download() {
        let layer = layer(&[("v1", 30), ("v2", 10), ("v3", 100)]);
        let bytes = |held: &[Holding], cost: &dyn Fn(&Pack) -> Option<u64>| {
            layer.pack(&layer.cheapest(held, cost)).map(|pack| pack.bytes)
        };
        let (plain, both) =
            (|pack: &Pack| Some(pack.bytes), [holding("v1", ""), holding("v2", "")]);
        assert_eq!(bytes(&[], &plain), Some(100));
        assert_eq!(bytes(&[holding("other", "tar")], &plain), None);
        assert_eq!(bytes(&both[..1], &plain), Some(30));
        assert_eq!(bytes(&both, &plain), Some(10));
        assert_eq!(bytes(&both, &|pack| Some(pack.bytes).filter(|bytes| *bytes != 10)), Some(30));
        // Nearly all of the whole layer has arrived.
        assert_eq!(bytes(&both, &|pack| Some(pack.bytes % 95)), Some(100));
        assert_eq!(layer.cheapest(&[holding("v3", "")], &|_| Some(0)), Way::Whole);
    }

    #[test]
    fn a_chunk_fits_only_its_own_place_in_its_own_pack() {
        let (own, data) = (pack("a", 3 * DATA_BYTES as u64), vec![7; DATA_BYTES]);
        let mut chunk = own.seal(1, &data);
        assert_eq!(own.open(1, &chunk), Some(&data[..]));
        assert_eq!(own.open(2, &chunk), None);
        assert_eq!(pack("b", own.bytes).open(1, &chunk), None);
        assert_eq!(own.open(1, &own.seal(1, &data[1..])), None);
        chunk[99] ^= 1;
        assert_eq!(own.open(1, &chunk), None);
    }

    #[test]
    fn a_catalogue_can_name_no_other_layers_than_the_spec_vouches_for() {
        let config = format!(r#"{{"rootfs":{{"diff_ids":["sha256:{}"]}}}}"#, BlobHash::of(b"tar"));
        let id = BlobHash::of(config.as_bytes());
        let mut own = Catalogue {
            v: 1,
            name: "a".into(),
            config,
            layers: vec![layer(&[])],
            tried: Vec::new(),
            manifests: Vec::new(),
        };
        assert_eq!(Catalogue::unpack(&id, &own.pack().unwrap()), Ok(own.clone()));
        assert!(Catalogue::unpack(&BlobHash::of(b"other"), &own.pack().unwrap()).is_err());
        let manifest = format!(r#"{{"config":{{"digest":"sha256:{id}"}}}}"#);
        let index = format!(
            r#"{{"manifests":[{{"digest":"sha256:{}"}}]}}"#,
            BlobHash::of(manifest.as_bytes())
        );
        let is_taken = |digest: &str, manifests: &[&String]| {
            let manifests = manifests.iter().copied().cloned().collect();
            let packed = Catalogue { manifests, ..own.clone() }.pack().unwrap();
            Catalogue::unpack(&BlobHash::of(digest.as_bytes()), &packed).is_ok()
        };
        assert!(is_taken(&index, &[&index, &manifest]) && is_taken(&manifest, &[&manifest]));
        assert!(!is_taken(&index, &[&index]) && !is_taken(&index, &[&manifest]));
        own.layers[0].hash = BlobHash::of(b"forged");
        assert!(Catalogue::unpack(&id, &own.pack().unwrap()).is_err());
    }
}
