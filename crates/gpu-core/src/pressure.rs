//! Callbacks that give memory back before a request fails.
//!
//! Each runs on a thread of its own. The obvious callback locks a cache, and the obvious cache
//! allocates while it holds that lock. On the requesting thread the two would hang, and only once
//! memory is full; this way the request gives up, and says why.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::pool::Relief;
use crate::{Context, Error, ErrorKind, Result};

/// How long a request waits for one call of a callback.
const PATIENCE: Duration = Duration::from_secs(2);

type Callback = dyn Fn(u64) + Send + Sync;

thread_local! {
    /// On a callback's thread: the threads that are waiting for its present call.
    static CALLERS: RefCell<Vec<ThreadId>> = const { RefCell::new(Vec::new()) };
}

/// Keeps a callback from [`Context::on_pressure`] registered.
#[must_use = "dropping this unregisters the callback"]
pub struct PressureCallback {
    /// `None` only while it drops.
    held: Option<(Arc<Relief>, Arc<Callback>)>,
    registry: Arc<Registry>,
}

/// A context has one, and each of its callbacks a clone.
pub(crate) struct Registry(pub(crate) crate::fork::Origin);

struct Request {
    bytes: u64,
    callers: Vec<ThreadId>,
    /// Dead once the requester has given up.
    reply: Weak<SyncSender<thread::Result<()>>>,
}

impl Context {
    /// Has the pool call `callback`, with the size of a request, before it fails one. Buffers that
    /// it drops serve that request. It stays registered while the result is held.
    ///
    /// It runs on a thread of its own, and a request waits two seconds for it. So one that needs a
    /// lock which the requester holds cannot help, and the request fails with that cause.
    pub fn on_pressure(&self, callback: impl Fn(u64) + Send + Sync + 'static) -> PressureCallback {
        let registry = Arc::clone(&self.0.callbacks);
        if self.0.origin.is_elsewhere() {
            return PressureCallback { held: None, registry };
        }
        let (callback, (requests, inbox)): (Arc<Callback>, _) =
            (Arc::new(callback), mpsc::channel());
        let weak = Arc::downgrade(&callback);
        let named = thread::Builder::new().name("pressure callback".into());
        let server = named.spawn(move || serve(&weak, inbox)).map(|handle| handle.thread().id());
        let server = server.map_err(|cause| {
            let message = "cannot start a thread for a pressure callback";
            Error::new(ErrorKind::HostOutOfMemory, message).with_source(cause)
        });
        let relief: Arc<Relief> = Arc::new(move |bytes| ask(server.clone()?, &requests, bytes));
        self.0.pool.add_relief(Arc::downgrade(&relief));
        PressureCallback { held: Some((relief, callback)), registry }
    }

    /// Whether a callback from [`on_pressure`](Self::on_pressure) is registered, so that some of
    /// the live memory may be given back on demand.
    pub fn has_pressure_callbacks(&self) -> bool {
        Arc::strong_count(&self.0.callbacks) > 1
    }
}

fn ask(server: ThreadId, requests: &Sender<Request>, bytes: u64) -> Result<()> {
    let mut callers = CALLERS.try_with(|callers| callers.borrow().clone()).unwrap_or_default();
    callers.push(thread::current().id());
    // A callback that allocates is not asked to make room for itself.
    if callers.contains(&server) {
        return Ok(());
    }
    let (reply, answer) = mpsc::sync_channel(1);
    let reply = Arc::new(reply);
    _ = requests.send(Request { bytes, callers, reply: Arc::downgrade(&reply) });
    let outcome = answer.recv_timeout(PATIENCE).map_err(|_| {
        let message = format!(
            "a pressure callback did not return within {PATIENCE:?}; \
             it may need a lock that the allocating thread holds"
        );
        Error::new(ErrorKind::Other, message)
    })?;
    outcome.map_err(|payload| panic::resume_unwind(payload))
}

fn serve(callback: &Weak<Callback>, inbox: Receiver<Request>) {
    for Request { bytes, callers, reply } in inbox.iter().filter(|r| r.reply.strong_count() > 0) {
        CALLERS.set(callers);
        let call = || callback.upgrade().map_or((), |callback| callback(bytes));
        let outcome = panic::catch_unwind(AssertUnwindSafe(call));
        if let Some(reply) = reply.upgrade() {
            _ = reply.send(outcome);
        }
    }
}

impl Drop for PressureCallback {
    fn drop(&mut self) {
        if self.registry.0.is_elsewhere() {
            // The channel's other end is a thread that only the parent has.
            std::mem::forget(self.held.take());
        }
    }
}

impl std::fmt::Debug for PressureCallback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PressureCallback").finish_non_exhaustive()
    }
}
