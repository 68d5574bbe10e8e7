//! The file that remembers batch sizes.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::num::NonZeroU32;
use std::ops::Not;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
/// After this long the full size gets another chance: the code or the neighbours may have changed.
const LIFETIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// A job may run for weeks, and then wait for days in the queue.
const UNFINISHED_LIFETIME: Duration = Duration::from_secs(60 * 24 * 60 * 60);
/// How far the clock of another machine that shares the file may be ahead, in seconds.
const CLOCK_SKEW: u64 = 60 * 60;
const MAX_ENTRIES: usize = 1000;
const MAX_BYTES: u64 = 1 << 20;
/// How long to wait for the lock. Its holder may be stopped, or on a machine that has gone.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

type Entries = BTreeMap<Key, Entry>;

#[derive(Serialize, Deserialize)]
struct Contents<Sizes = Entries> {
    version: u32,
    #[serde(default)]
    sizes: Sizes,
}

/// A digest, since command lines can hold secrets.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Key(String);

impl Key {
    pub(super) fn new<'a>(identity: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut digest = sha1_smol::Sha1::new();
        for part in identity {
            digest.update(part);
            digest.update(&[0]);
        }
        Self(digest.digest().to_string())
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) batch: NonZeroU32,
    /// Seconds since 1970.
    saved_at: u64,
    #[serde(default, skip_serializing_if = "Not::not")]
    unfinished: bool,
    /// A neighbour's memory forced this size.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(super) crowded: bool,
}

impl Entry {
    pub(super) fn finished(batch: u32) -> Option<Self> {
        let batch = NonZeroU32::new(batch)?;
        Some(Self { batch, saved_at: now(), unfinished: false, crowded: false })
    }

    pub(super) fn unfinished(batch: u32, crowded: bool) -> Option<Self> {
        Some(Self { unfinished: true, crowded, ..Self::finished(batch)? })
    }

    fn is_current(&self) -> bool {
        let lifetime = if self.unfinished { UNFINISHED_LIFETIME } else { LIFETIME };
        (now().saturating_sub(lifetime.as_secs())..now() + CLOCK_SKEW).contains(&self.saved_at)
    }
}

pub(super) struct SizesFile {
    file: PathBuf,
    patience: Duration,
}

impl SizesFile {
    pub(super) fn new(file: &Path) -> Self {
        Self { file: file.to_owned(), patience: LOCK_PATIENCE }
    }

    pub(super) fn path(&self) -> &Path {
        &self.file
    }

    /// Stores or removes entries. A damaged file is replaced; one of another version is not.
    pub(super) fn write(&mut self, changes: &[(Key, Option<Entry>)]) -> io::Result<()> {
        let file = std::path::absolute(&self.file)?;
        let folder = file.parent().unwrap_or(&file);
        fs::create_dir_all(folder)?;
        // The file itself is replaced on each write, so the lock needs one that stays.
        let lock = File::create(file.with_added_extension("lock"))?;
        self.try_to_lock(&lock);
        let mut sizes = match self.read() {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => BTreeMap::new(),
            other => other?,
        };
        for (key, entry) in changes {
            sizes.remove(key);
            while entry.is_some() && sizes.len() >= MAX_ENTRIES {
                let oldest = sizes.iter().min_by_key(|(_, entry)| entry.saved_at);
                oldest.map(|(key, _)| key.clone()).and_then(|key| sizes.remove(&key));
            }
            sizes.extend(entry.map(|entry| (key.clone(), entry)));
        }
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&serde_json::to_vec_pretty(&Contents { version: VERSION, sizes })?)?;
        draft.as_file().sync_all()?;
        draft.persist(file)?;
        Ok(())
    }

    /// The entries that have not expired.
    pub(super) fn read(&self) -> io::Result<Entries> {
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
        contents.sizes.retain(|_, entry| entry.is_current());
        Ok(contents.sizes)
    }

    /// Some cluster file systems have no locks. Without one, a parallel run's entry may be lost.
    fn try_to_lock(&mut self, lock: &File) {
        let start = Instant::now();
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            if start.elapsed() >= self.patience {
                self.patience = Duration::ZERO;
                return;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(n: u32) -> Key {
        Key::new([n.to_string().as_bytes()])
    }

    #[test]
    fn parallel_writers_lose_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/sizes.json");
        let file = || SizesFile { patience: Duration::MAX, ..SizesFile::new(&path) };
        std::thread::scope(|scope| {
            for n in 1..=16 {
                scope.spawn(move || file().write(&[(key(n), Entry::finished(n))]).unwrap());
            }
        });
        let sizes = file().read().unwrap();
        assert!((1..=16).all(|n| sizes[&key(n)].batch.get() == n));
    }

    #[test]
    fn the_oldest_entry_makes_room() {
        let folder = tempfile::tempdir().unwrap();
        let mut file = SizesFile::new(&folder.path().join("sizes.json"));
        let aged = |n| Entry { saved_at: now() - u64::from(n), ..Entry::finished(1).unwrap() };
        file.write(&Vec::from_iter((1..=1000).map(|n| (key(n), Some(aged(n)))))).unwrap();
        let oldest = file.read().unwrap().into_iter().min_by_key(|(_, entry)| entry.saved_at);
        file.write(&[(key(0), Entry::finished(1))]).unwrap();
        let sizes = file.read().unwrap();
        assert_eq!((sizes.len(), sizes.contains_key(&oldest.unwrap().0)), (MAX_ENTRIES, false));
    }
}
