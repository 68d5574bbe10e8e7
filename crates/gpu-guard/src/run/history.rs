//! What earlier runs of a command have learned about its size.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::sizes::{Entry, Key, SizesFile};

/// Why a run starts below its full size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Precedent {
    /// An earlier run finished with this batch.
    Worked(u32),
    /// One was under way with it, so its checkpoints count steps of that size.
    Reached(u32),
    /// One was killed with its whole cgroup.
    Died(u32),
}

pub(super) struct History {
    file: SizesFile,
    worked_key: Key,
    /// It leaves out the device, since a requeued job may get another.
    reached_key: Key,
    worked: Option<Entry>,
    reached: Option<Entry>,
    /// Whether a neighbour was to blame for a failure, so that the size is for this job alone.
    is_crowded: bool,
    tombstone: Option<Tombstone>,
    died: Option<u32>,
    error: Option<io::Error>,
}

impl History {
    /// `job` is what tells the command from others. With `may_die`, the supervisor expects to be
    /// killed along with its command.
    pub(super) fn open(path: &Path, device: &str, job: &[&[u8]], may_die: bool) -> Self {
        let key = |first: &[u8]| Key::new([first].iter().chain(job).copied());
        let file = SizesFile::new(path);
        let (worked_key, reached_key) = (key(device.as_bytes()), key(b"\0reached"));
        let (mut entries, error) = match file.read() {
            Ok(entries) => (entries, None),
            Err(error) => (Default::default(), Some(error)),
        };
        let (worked, reached) = (entries.remove(&worked_key), entries.remove(&reached_key));
        let grave = || path.with_added_extension(key(&machine()).as_str());
        let (tombstone, died) = may_die.then(|| Tombstone::claim(grave()).ok()).flatten().unzip();
        let (died, is_crowded) = (died.flatten(), reached.is_some_and(|entry| entry.crowded));
        Self { file, worked_key, reached_key, worked, reached, is_crowded, tombstone, died, error }
    }

    /// With `is_fresh`, only what this job has learned before a requeue counts.
    pub(super) fn precedent(&mut self, is_fresh: bool, is_requeued: bool) -> Option<Precedent> {
        let reached = self.reached.map(|entry| Precedent::Reached(entry.batch.get()));
        let unfinished = self.died.map(Precedent::Died).or(reached);
        let worked = self.worked.map(|entry| Precedent::Worked(entry.batch.get()));
        let counts = !is_fresh || is_requeued;
        self.is_crowded &= counts;
        unfinished.filter(|_| counts).or(worked.filter(|_| !is_fresh))
    }

    pub(super) fn blame_neighbour(&mut self) {
        self.is_crowded = true;
    }

    /// Records the batch that the job is about to go on with, or that it has none to go on with.
    pub(super) fn reach(&mut self, batch: Option<u32>) {
        let entry = batch.and_then(|batch| Entry::unfinished(batch, self.is_crowded));
        if entry.is_some() || self.reached.is_some() {
            self.reached = entry;
            self.store(&[(self.reached_key.clone(), entry)]);
        }
    }

    /// Says which batch would be to blame if the supervisor were killed now.
    pub(super) fn risk(&self, batch: Option<u32>) {
        if let Some(tombstone) = &self.tombstone {
            tombstone.write(batch);
        }
    }

    /// Records that the job finished with `batch`, which `is_reduced` from the full size or not.
    pub(super) fn succeed(&mut self, batch: u32, is_reduced: bool) {
        let known = self.worked.map(|entry| entry.batch.get());
        // An entry that was merely used is not renewed, so that it expires.
        let is_news = match is_reduced {
            true => known != Some(batch) && !self.is_crowded,
            false => known.is_some_and(|known| known < batch),
        };
        let entry = Entry::finished(batch).filter(|_| is_reduced);
        let worked = is_news.then(|| (self.worked_key.clone(), entry));
        let reached = self.reached.take().map(|_| (self.reached_key.clone(), None));
        let changes = Vec::from_iter(worked.into_iter().chain(reached));
        if !changes.is_empty() {
            self.store(&changes);
        }
    }

    /// The file's first fault since the last call.
    pub(super) fn take_error(&mut self) -> Option<(&Path, io::Error)> {
        Some((self.file.path(), self.error.take()?))
    }

    fn store(&mut self, changes: &[(Key, Option<Entry>)]) {
        if let Err(error) = self.file.write(changes) {
            self.error.get_or_insert(error);
        }
    }
}

/// A restarted container keeps both of these. After a crash or a move, memory was not to blame.
fn machine() -> Vec<u8> {
    let files = ["/proc/sys/kernel/random/boot_id", "/proc/sys/kernel/hostname"];
    files.into_iter().flat_map(fs::read).flatten().collect()
}

/// A file with the running attempt's batch. It is locked while the supervisor lives and removed
/// when that ends, so one that is found unlocked tells of a supervisor that was killed.
struct Tombstone {
    path: PathBuf,
    file: File,
}

impl Tombstone {
    /// Takes the file over, and gives the batch that was in it.
    fn claim(path: PathBuf) -> io::Result<(Self, Option<u32>)> {
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
        file.try_lock()?;
        let mut text = String::new();
        let _ = (&file).take(16).read_to_string(&mut text);
        Ok((Self { path, file }, text.trim().parse().ok()))
    }

    fn write(&self, batch: Option<u32>) {
        let mut text = [b' '; 10];
        if let Some(batch) = batch {
            let _ = write!(&mut text[..], "{batch}");
        }
        let _ = self.file.write_all_at(&text, 0);
    }
}

impl Drop for Tombstone {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
