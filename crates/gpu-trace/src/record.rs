//! Records what a program does with its pool, in the format of docs/traces.md.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt;
use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::panic::Location;
use std::path::PathBuf;
use std::sync::{Arc, Once, Weak};

use flate2::Compression;
use flate2::write::GzEncoder;
use gpu_core::device::DeviceInfo;
use gpu_core::observe::{Activity, Observer};
use gpu_core::{Error, ErrorKind, MemoryPool, Result, Shortfall};
use parking_lot::Mutex;

pub(crate) const FORMAT_PREFIX: &str = "# gpu-headroom trace ";
pub(crate) const FORMAT_VERSION: u32 = 1;
/// Notes are comments, so that any reader of the plain format can skip them.
pub(crate) const NOTE_PREFIX: &str = "#@";

/// Weights may be read by a new stream for each request, for as long as a service runs.
const MOST_OLDER_USES: usize = 32;

type Site = &'static Location<'static>;

/// Keeps a pool's latest activity, and writes it to a file when a request fails, on
/// [`flush`](Self::flush) and on drop. Give it to [`Context::observed`](gpu_core::Context::observed).
pub struct Recorder {
    path: PathBuf,
    log: Mutex<Log>,
}

impl Recorder {
    /// How many events are kept unless [`limit`](Self::limit) says otherwise.
    pub const DEFAULT_LIMIT: usize = 1_000_000;

    /// Starts a recording of `device`. The file is created at once, and is gzipped if its name
    /// ends in `.gz`.
    pub fn create(path: impl Into<PathBuf>, device: &DeviceInfo) -> Result<Self> {
        let log = Log {
            device: device.index,
            total_memory: device.total_memory,
            limit: Self::DEFAULT_LIMIT,
            ..Log::default()
        };
        let recorder = Self { path: path.into(), log: Mutex::new(log) };
        recorder.flush()?;
        Ok(recorder)
    }

    /// Keeps only the latest `events`. Older blocks that are still live are never forgotten.
    #[must_use]
    pub fn limit(self, events: usize) -> Self {
        self.log.lock().limit = events.max(1);
        self
    }

    /// Also writes the file if the process exits without dropping the recorder, as it does through
    /// [`std::process::exit`] or with a device in a `static`.
    pub fn flush_at_exit(self) -> Arc<Self> {
        static HOOK: Once = Once::new();
        // SAFETY: the function lives as long as the process, and cannot unwind into its caller.
        HOOK.call_once(|| _ = unsafe { libc::atexit(flush_all) });
        let (recorder, mut awaiting) = (Arc::new(self), AWAITING_EXIT.lock());
        awaiting.retain(|other| other.strong_count() > 0);
        awaiting.push(Arc::downgrade(&recorder));
        recorder
    }

    /// Brings the file up to date.
    pub fn flush(&self) -> Result<()> {
        self.save(&mut self.log.lock()).map_err(|cause| {
            let message = format!("cannot write the trace {}: {cause}", self.path.display());
            Error::new(ErrorKind::Other, message)
        })
    }

    /// Appends where it can, so that a program which fails often does not pay for the whole
    /// buffer each time.
    fn save(&self, log: &mut Log) -> io::Result<()> {
        let kept = log.saved.take().filter(|saved| {
            log.unsaved <= log.entries.len()
                && saved.entries + log.unsaved <= log.limit.saturating_mul(2)
        });
        let file = match kept {
            Some(_) => OpenOptions::new().append(true).open(&self.path)?,
            None => File::create(&self.path)?,
        };
        let saved = if self.path.extension().is_some_and(|extension| extension == "gz") {
            let mut encoder = GzEncoder::new(file, Compression::fast());
            let saved = log.write(kept, &mut encoder)?;
            encoder.finish().map(|_| saved)
        } else {
            log.write(kept, file)
        }?;
        (log.saved, log.unsaved) = (Some(saved), 0);
        Ok(())
    }

    fn flush_or_warn(&self) {
        if let Err(error) = self.flush() {
            tracing::warn!("{error}");
        }
    }
}

static AWAITING_EXIT: Mutex<Vec<Weak<Recorder>>> = Mutex::new(Vec::new());

extern "C" fn flush_all() {
    // Thread-local state is gone by now, so a failure cannot safely be logged.
    AWAITING_EXIT.lock().iter().filter_map(Weak::upgrade).for_each(|recorder| _ = recorder.flush());
}

impl Observer for Recorder {
    fn observe(&self, activity: Activity<'_>, pool: &dyn MemoryPool) {
        let stats = pool.stats();
        self.log.lock().note(activity, stats.reserved, stats.reserve);
        if let Activity::Failed { .. } = activity {
            self.flush_or_warn();
        }
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if self.log.get_mut().unsaved > 0 {
            self.flush_or_warn();
        }
    }
}

enum Entry {
    Alloc { id: u64, address: u64, bytes: u64, stream: u64, site: Site },
    Use { id: u64, stream: u64 },
    Free { id: u64 },
    Sync { stream: u64 },
    Reserved(u64),
    Failed { site: Site, stream: u64, device_free: u64, shortfall: Box<Shortfall> },
}

#[derive(Default)]
struct Log {
    device: usize,
    total_memory: u64,
    limit: usize,
    entries: VecDeque<Entry>,
    /// The entries that left the buffer, for each block that was live when they did.
    older: BTreeMap<u64, Vec<Entry>>,
    older_reserved: u64,
    ids: HashMap<u64, u64>,
    next_id: u64,
    reserved: u64,
    unsaved: usize,
    saved: Option<Saved>,
}

/// What the file holds.
#[derive(Default)]
struct Saved {
    entries: usize,
    sites: HashMap<Site, usize>,
}

impl Log {
    fn note(&mut self, activity: Activity<'_>, reserved: u64, left_for_others: u64) {
        if std::mem::replace(&mut self.reserved, reserved) != reserved {
            self.push(Entry::Reserved(reserved));
        }
        let entry = match activity {
            Activity::Alloc { address, bytes: bytes @ 1.., stream, site, .. } => {
                let id = self.next_id;
                self.next_id += 1;
                self.ids.insert(address, id);
                Some(Entry::Alloc { id, address, bytes, stream, site })
            }
            Activity::Use { address, stream, .. } => {
                self.ids.get(&address).map(|&id| Entry::Use { id, stream })
            }
            Activity::Free { address, .. } => {
                self.ids.remove(&address).map(|id| Entry::Free { id })
            }
            Activity::Sync { stream, .. } => Some(Entry::Sync { stream }),
            Activity::Failed { error, bytes, stream, site, .. } => {
                error.shortfall().map(|shortfall| {
                    let mut shortfall = Box::new(*shortfall);
                    shortfall.requested = bytes;
                    let ours = self
                        .total_memory
                        .saturating_sub(left_for_others.saturating_add(shortfall.held_by_others));
                    let held = shortfall.live + shortfall.cached + shortfall.pending;
                    let device_free = ours.min(shortfall.budget).saturating_sub(held);
                    Entry::Failed { site, stream, device_free, shortfall }
                })
            }
            _ => None,
        };
        entry.into_iter().for_each(|entry| self.push(entry));
    }

    fn push(&mut self, entry: Entry) {
        if self.entries.len() >= self.limit {
            match self.entries.pop_front() {
                Some(oldest @ (Entry::Alloc { id, .. } | Entry::Use { id, .. })) => {
                    let kept = self.older.entry(id).or_default();
                    kept.push(oldest);
                    if kept.len() > 1 + MOST_OLDER_USES {
                        kept.remove(1);
                    }
                }
                Some(Entry::Free { id }) => drop(self.older.remove(&id)),
                Some(Entry::Reserved(bytes)) => self.older_reserved = bytes,
                _ => {}
            }
        }
        self.entries.push_back(entry);
        self.unsaved += 1;
    }

    /// Writes what comes after `kept`, or everything.
    fn write(&self, kept: Option<Saved>, out: impl Write) -> io::Result<Saved> {
        let mut out = BufWriter::new(out);
        let count = if kept.is_some() { self.unsaved } else { self.entries.len() };
        let mut saved = match kept {
            Some(saved) => saved,
            None => self.write_start(&mut out)?,
        };
        for entry in self.entries.range(self.entries.len() - count..) {
            saved.write(entry, &mut out)?;
        }
        saved.entries += count;
        out.flush().map(|()| saved)
    }

    fn write_start(&self, out: &mut impl Write) -> io::Result<Saved> {
        let mut saved = Saved::default();
        writeln!(out, "{FORMAT_PREFIX}{FORMAT_VERSION}\nop,id,bytes,stream")?;
        writeln!(out, "{NOTE_PREFIX}device,{}", self.device)?;
        saved.write(&Entry::Reserved(self.older_reserved), out)?;
        self.older.values().flatten().try_for_each(|entry| saved.write(entry, out))?;
        writeln!(out, "{NOTE_PREFIX}start").map(|()| saved)
    }
}

impl Saved {
    fn write(&mut self, entry: &Entry, out: &mut impl Write) -> io::Result<()> {
        match *entry {
            Entry::Alloc { id, address, bytes, stream, site } => {
                let site = self.declare(site, out)?;
                writeln!(out, "{NOTE_PREFIX}at,{site},{address}\nalloc,{id},{bytes},{stream}")
            }
            Entry::Use { id, stream } => writeln!(out, "use,{id},,{stream}"),
            Entry::Free { id } => writeln!(out, "free,{id},,"),
            Entry::Sync { stream } => writeln!(out, "sync,,,{stream}"),
            Entry::Reserved(bytes) => writeln!(out, "{NOTE_PREFIX}reserved,{bytes}"),
            Entry::Failed { site, stream, device_free, ref shortfall } => {
                let Shortfall { requested, budget, live, cached, pending, .. } = **shortfall;
                let site = self.declare(site, out)?;
                write!(out, "{NOTE_PREFIX}oom,{site},{stream},{requested},{device_free},")?;
                writeln!(out, "{budget},{live},{cached},{pending}")
            }
        }
    }

    fn declare(&mut self, site: Site, out: &mut impl Write) -> io::Result<usize> {
        let next = self.sites.len();
        let number = *self.sites.entry(site).or_insert(next);
        if number == next {
            let file = site.file().replace(['\r', '\n'], " ");
            writeln!(out, "{NOTE_PREFIX}site,{number},{},{file}", site.line())?;
        }
        Ok(number)
    }
}
