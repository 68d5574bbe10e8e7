//! The file that remembers which batch size worked.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
/// After this long the full size gets another chance: the code or the neighbours may have changed.
const LIFETIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// How far the clock of another machine that shares the file may be ahead, in seconds.
const CLOCK_SKEW: u64 = 60 * 60;
const MAX_ENTRIES: usize = 1000;
const MAX_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Contents<Sizes = BTreeMap<String, Entry>> {
    version: u32,
    #[serde(default)]
    sizes: Sizes,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    batch: NonZeroU32,
    /// Seconds since 1970.
    saved_at: u64,
}

/// One command's entry in the file.
pub(super) struct Remembered {
    pub(super) file: PathBuf,
    key: String,
}

impl Remembered {
    /// The entry that `identity` names. It is stored as a digest: command lines can hold secrets.
    pub(super) fn new<'a>(file: &Path, identity: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut digest = sha1_smol::Sha1::new();
        for part in identity {
            digest.update(part);
            digest.update(&[0]);
        }
        Self { file: file.to_owned(), key: digest.digest().to_string() }
    }

    pub(super) fn get(&self) -> io::Result<Option<u32>> {
        Ok(self.read()?.get(&self.key).map(|entry| entry.batch.get()))
    }

    /// Stores or removes the size. A damaged file is replaced; one of another version is not.
    pub(super) fn set(&self, batch: Option<u32>) -> io::Result<()> {
        let file = std::path::absolute(&self.file)?;
        let folder = file.parent().unwrap_or(&file);
        fs::create_dir_all(folder)?;
        // The file itself is replaced on each write, so the lock needs one that stays.
        let lock = File::create(file.with_added_extension("lock"))?;
        lock.lock()?;
        let mut sizes = match self.read() {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => BTreeMap::new(),
            other => other?,
        };
        sizes.remove(&self.key);
        while sizes.len() >= MAX_ENTRIES {
            let oldest = sizes.iter().min_by_key(|(_, entry)| entry.saved_at);
            oldest.map(|(key, _)| key.clone()).and_then(|key| sizes.remove(&key));
        }
        if let Some(batch) = batch.and_then(NonZeroU32::new) {
            sizes.insert(self.key.clone(), Entry { batch, saved_at: now() });
        }
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&serde_json::to_vec_pretty(&Contents { version: VERSION, sizes })?)?;
        draft.as_file().sync_all()?;
        draft.persist(file)?;
        Ok(())
    }

    /// The entries that have not expired.
    fn read(&self) -> io::Result<BTreeMap<String, Entry>> {
        let mut bytes = Vec::new();
        match fs::metadata(&self.file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
            // Such as /dev/null, which must never be replaced.
            Ok(found) if !found.is_file() => return Err(io::Error::other("not a regular file")),
            _ => File::open(&self.file)?.take(MAX_BYTES).read_to_end(&mut bytes)?,
        };
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let damaged = |why| io::Error::new(io::ErrorKind::InvalidData, format!("damaged: {why}"));
        let Contents::<serde::de::IgnoredAny> { version, .. } =
            serde_json::from_slice(json).map_err(damaged)?;
        if version != VERSION {
            return Err(io::Error::other(format!("version {version}, but we read {VERSION}")));
        }
        let mut contents: Contents = serde_json::from_slice(json).map_err(damaged)?;
        let valid = now().saturating_sub(LIFETIME.as_secs())..now() + CLOCK_SKEW;
        contents.sizes.retain(|_, entry| valid.contains(&entry.saved_at));
        Ok(contents.sizes)
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parallel_writers_lose_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("new/sizes.json");
        let entry = |n: u32| Remembered::new(&file, [n.to_string().as_bytes()]);
        std::thread::scope(|scope| {
            for n in 1..=16 {
                scope.spawn(move || entry(n).set(Some(n)).unwrap());
            }
        });
        assert!((1..=16).all(|n| entry(n).get().unwrap() == Some(n)));
    }

    #[test]
    fn a_full_file_drops_its_oldest_entry() {
        let folder = tempfile::tempdir().unwrap();
        let entry = Remembered::new(&folder.path().join("sizes.json"), []);
        let aged = |age: u64| Entry { batch: NonZeroU32::MIN, saved_at: now() - 10 * age };
        let sizes = BTreeMap::from_iter((0..1000).map(|age| (age.to_string(), aged(age))));
        fs::write(&entry.file, serde_json::to_vec(&Contents { version: 1, sizes }).unwrap())
            .unwrap();
        entry.set(Some(8)).unwrap();
        let sizes = entry.read().unwrap();
        assert_eq!((sizes.len(), sizes.contains_key("999")), (MAX_ENTRIES, false));
    }
}
