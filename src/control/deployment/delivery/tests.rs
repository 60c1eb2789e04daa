//! A patch, made here and applied as a device does, gives back its layer exactly.

use super::diff;
use super::files::{LayerFiles, Tree};
use super::pairs::Pairs;
use crate::protocol::patch::Rebuilder;
use proptest::prelude::*;
use std::io::{self, Write};
use tar::{EntryType, Header};

#[derive(Debug, Clone)]
enum Entry {
    File(Vec<u8>),
    HardLink(String),
    Symlink,
    Folder,
}

type Entries = Vec<(String, Entry)>;

fn tar(entries: &Entries) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, entry) in entries {
        let (mut header, mut content) = (Header::new_gnu(), &[][..]);
        header.set_size(0);
        match entry {
            Entry::File(bytes) => content = bytes,
            Entry::Folder => header.set_entry_type(EntryType::Directory),
            Entry::Symlink => header.set_entry_type(EntryType::Symlink),
            Entry::HardLink(target) => {
                header.set_entry_type(EntryType::Link);
                builder.append_link(&mut header, path, target).unwrap();
                continue;
            }
        }
        header.set_size(content.len() as u64);
        builder.append_data(&mut header, path, content).unwrap();
    }
    builder.into_inner().unwrap()
}

fn layer(bytes: &[u8]) -> LayerFiles {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    LayerFiles::read(file.reopen().unwrap()).unwrap()
}

fn tree(layers: &[Entries]) -> Tree {
    let mut tree = Tree::default();
    layers.iter().for_each(|entries| tree.add(&layer(&tar(entries))));
    tree
}

fn patch(old: &Tree, new: &[u8]) -> Option<(Vec<u8>, u64)> {
    let mut patch = Vec::new();
    let scratch = diff::write(&Pairs::new(old), &layer(new), &mut patch, &0.into()).unwrap()?;
    Some((patch, scratch))
}

/// The folder is sent as podman may send it: in another order, with the content under any hard link.
fn rebuild(old: &Tree, (patch, room): &(Vec<u8>, u64), limit: u64) -> io::Result<Vec<u8>> {
    let mut rebuilder = Rebuilder::new(&patch[..])?;
    let (mut seen, mut folder) = (Vec::new(), Entries::new());
    for (path, content) in Vec::from_iter(old.files()).into_iter().rev() {
        let path = std::path::Path::new(str::from_utf8(path).unwrap());
        if let Ok(path) = path.strip_prefix(&rebuilder.folder) {
            let entry = match seen.contains(&content.identity()) {
                true => Entry::HardLink("first".into()),
                false => Entry::File(content.read(0, u64::MAX)?),
            };
            seen.push(content.identity());
            folder.push((path.to_str().unwrap().into(), entry));
        }
    }
    let (scratch, mut layer) = (tempfile::tempfile()?, Vec::new());
    rebuilder.gather(&mut &tar(&folder)[..], &scratch, *room)?;
    rebuilder.write(&scratch, &mut layer, limit).map(|()| layer)
}

fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..bytes).map(|_| random.u8(..)).collect()
}

fn file(path: &str, bytes: &[u8]) -> (String, Entry) {
    (path.into(), Entry::File(bytes.into()))
}

fn path() -> impl Strategy<Value = String> {
    let name = prop_oneof![
        8 => "[ab]|lib-[12]",
        1 => Just("long".repeat(40)),
        1 => r"\.wh\.[ab]|\.wh\.\.wh\.\.opq",
    ];
    prop::collection::vec(name, 1..4).prop_map(|parts| parts.join("/"))
}

/// One of a few contents, with parts replaced, inserted and cut out.
fn content() -> impl Strategy<Value = Vec<u8>> {
    let edits =
        prop::collection::vec((any::<usize>(), 0..200usize, 0..200usize, any::<bool>()), 0..5);
    (0..3u64, prop_oneof![0..600usize, Just(9000)], edits).prop_map(|(seed, size, edits)| {
        let mut bytes = noise(seed, size);
        for (at, cut, added, keeps_size) in edits {
            let from = at % (bytes.len() + 1);
            let to = (from + cut).min(bytes.len());
            bytes.splice(from..to, noise(at as u64, if keeps_size { to - from } else { added }));
        }
        bytes
    })
}

fn entries() -> impl Strategy<Value = Entries> {
    let entry = prop_oneof![
        8 => content().prop_map(Entry::File),
        2 => path().prop_map(Entry::HardLink),
        1 => Just(Entry::Symlink),
        1 => Just(Entry::Folder),
    ];
    prop::collection::vec((path(), entry), 0..12)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(128))]

    #[test]
    fn a_patch_rebuilds_its_layer_exactly(
        mut old in prop::collection::vec(entries(), 1..3),
        mut new in entries(),
        lost in prop_oneof![Just(0), 0..1500usize],
        trailer in prop::collection::vec(any::<u8>(), 0..9),
    ) {
        // With that much in common, there is always a patch.
        old.push(vec![file("same", &noise(9, 9000))]);
        new.insert(0, file("same", &noise(9, 9000)));
        let (old, mut new) = (tree(&old), tar(&new));
        new.truncate((new.len() - lost).max(9512));
        new.extend(trailer);
        let rebuilt = rebuild(&old, &patch(&old, &new).unwrap(), new.len() as u64).unwrap();
        prop_assert!(rebuilt == new);
    }

    #[test]
    fn whatever_a_patch_holds_it_writes_no_more_than_its_layer(ops in prop::collection::vec(prop_oneof![0..8u8, any::<u8>()], 0..60)) {
        let mut options = lzma_rust2::Lzma2Options::with_preset(0);
        options.lzma_options.dict_size = 4096;
        let mut packer = lzma_rust2::Lzma2Writer::new(Vec::new(), options);
        packer.write_all(&[b"\0a\0\0\0", &ops[..]].concat()).unwrap();
        let old = tree(&[vec![file("a", &noise(1, 300))]]);
        let layer = rebuild(&old, &(packer.finish().unwrap(), 300), 1000);
        prop_assert!(layer.unwrap_or_default().len() <= 1000);
    }
}

#[test]
fn a_file_is_found_under_a_new_version_or_in_another_folder() {
    let (a, mut b) = (noise(1, 50_000), noise(2, 60_000));
    let old = tree(&[vec![file("lib-1.2/a-3f2a.so", &a), file("x/b", &b)]]);
    b.splice(20_000..20_000, noise(3, 100));
    b.splice(40_000..40_500, []);
    let new = tar(&vec![file("lib-1.3/a-9c1d.so", &a), file("y/z/b", &b)]);
    let made = patch(&old, &new).unwrap();
    assert!(made.0.len() < 500, "{}", made.0.len());
    assert!(patch(&old, &tar(&vec![file("x/b", &noise(4, 60_000))])).is_none());

    let cause = |patch, limit| rebuild(&old, &patch, limit).unwrap_err().to_string();
    assert_eq!(cause(made.clone(), 60_000), "it makes more than the layer's size");
    assert_eq!(cause((made.0, made.1 - 1), u64::MAX), "it needs more room than it says");
}

#[test]
fn upper_layers_hide_and_replace_files_as_in_a_container() {
    let lower = ["gone/a", "goner", "opaque/old", "linked", "shadowed/a", "etc/hosts"]
        .map(|path| file(path, b"1"));
    let upper = vec![
        file("opaque/new", b"2"),
        file("opaque/.wh..wh..opq", b""),
        file(".wh.gone", b""),
        ("shadowed".into(), Entry::Symlink),
        ("twin".into(), Entry::HardLink("./linked".into())),
    ];
    let tree = tree(&[lower.into(), upper]);
    let paths = Vec::from_iter(tree.files().map(|(path, _)| str::from_utf8(path).unwrap()));
    assert_eq!(paths, ["goner", "linked", "opaque/new", "twin"]);
}
