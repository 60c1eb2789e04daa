//! Takes a backup a few keys at a time, through a nameless temporary file, so that its size costs no
//! memory. The checksum comes before the keys, and nothing is handed over until all is known to be whole.

use super::check::Check;
use super::file::{self, Checksum, Item, VERSION};
use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::ops::gc::{self, roster::EXPECTED};
use crate::control::store::bucket::{Bucket, for_each};
use crate::protocol::names::DeviceId;
use crate::protocol::stored::Blob;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufWriter, Cursor, Read, Seek, Write};
use std::path::Path;

const KEYS_AT_ONCE: usize = 16;

pub(crate) struct Spool {
    head: String,
    keys: File,
    pub count: usize,
    pub(super) is_hollow: bool,
}

impl Spool {
    /// Gives the flaw instead if what it read is not whole, as when someone was writing meanwhile.
    pub(super) async fn fill(bucket: &Bucket, folder: &Path) -> OpResult<Result<Self, String>> {
        let unwritable = |error: io::Error| -> OpError {
            ErrorKind::Invalid.caused_by(error).context(folder.display())
        };
        let mut names: BTreeSet<String> =
            bucket.all_keys().await?.into_iter().filter(|key| !gc::is_transient(key)).collect();
        // Heartbeats are not saved, but a restored fleet must know which devices it has yet to hear from.
        names.extend(
            bucket
                .reporters()
                .await?
                .iter()
                .filter(|id| id.parse::<DeviceId>().is_ok())
                .map(|id| format!("{EXPECTED}{id}")),
        );
        let mut out = BufWriter::new(tempfile::tempfile_in(folder).map_err(unwritable)?);
        let mut checksum = Checksum::new();
        let mut check = Check::default();
        let mut count = 0;
        let mut is_hollow = true;
        for some in Vec::from_iter(names).chunks(KEYS_AT_ONCE) {
            let items = for_each(some, |key| async move {
                match key.starts_with(EXPECTED) {
                    true => Ok(Some((key, Item { headers: Vec::new(), value: Blob::default() }))),
                    false => Ok(Item::read(bucket, key).await?.map(|item| (key, item))),
                }
            });
            for (key, item) in items.await?.into_iter().flatten() {
                if let Err(flaw) = item.check(key, &mut check) {
                    return Ok(Err(flaw));
                }
                checksum.add(key, &item);
                is_hollow &= file::is_hollow(key);
                write!(out, "{}\n{}", if count == 0 { "" } else { "," }, indented(key, &item))
                    .map_err(unwritable)?;
                count += 1;
            }
        }
        out.write_all(b"\n  }\n}\n").map_err(unwritable)?;
        let mut keys = out.into_inner().map_err(|error| unwritable(error.into_error()))?;
        keys.rewind().map_err(unwritable)?;
        let head = format!(
            "{{\n  \"v\": {VERSION},\n  \"fleet\": {},\n  \"sha256\": {},\n  \"keys\": {{",
            json!(bucket.fleet),
            json!(checksum.finish())
        );
        Ok(check.finish().map(|()| Self { head, keys, count, is_hollow }))
    }

    /// The backup's text.
    pub(crate) fn into_reader(self) -> impl Read {
        Cursor::new(self.head).chain(self.keys)
    }
}

/// As it stands in the whole backup.
fn indented(key: &str, item: &Item) -> String {
    let alone = serde_json::to_string_pretty(&BTreeMap::from([(key, item)])).unwrap_or_default();
    let lines: Vec<&str> = alone.lines().collect();
    format!("  {}", lines[1..lines.len() - 1].join("\n  "))
}
