//! Pressure callbacks that lock, allocate, panic, or race with other users of the pool.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};

use gpu_core::{Buffer, ErrorKind, PressureCallback};
use gpu_headroom_sim::SimDevice;

use crate::{MIB, Rig};

const SHARD: usize = 4 * MIB as usize;
type Cache = Arc<Mutex<Vec<Buffer>>>;

/// A pool that is full of four shards.
fn full() -> (Rig, Cache) {
    let rig = Rig::new(SimDevice::builder().capacity(16 * MIB), 1);
    let shards = (0..4).map(|_| rig.streams[0].alloc(SHARD).unwrap()).collect();
    (rig, Arc::new(Mutex::new(shards)))
}

fn evicting(
    rig: &Rig,
    cache: &Cache,
    first: impl Fn() + Send + Sync + 'static,
) -> PressureCallback {
    let cache = Arc::clone(cache);
    rig.context.on_pressure(move |_| {
        first();
        cache.lock().unwrap().pop();
    })
}

#[test]
fn allocating_under_the_callbacks_lock_fails_with_the_cause() {
    let (rig, cache) = full();
    let _registered = evicting(&rig, &cache, || ());
    let locked = cache.lock().unwrap();
    let error = rig.streams[0].alloc::<u8>(SHARD).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(format!("{error:?}").contains("a lock that the allocating thread holds"), "{error:?}");
    drop(locked);
    rig.streams[0].alloc::<u8>(SHARD).unwrap();
}

#[test]
fn a_callback_is_called_again_if_another_user_took_what_it_freed() {
    let (rig, cache) = full();
    let (rival, taken) = (rig.streams[0].clone(), Cache::default());
    let _registered = rig.context.on_pressure(move |_| {
        cache.lock().unwrap().pop();
        let mut taken = taken.lock().unwrap();
        if taken.len() < 2 {
            taken.push(rival.alloc(SHARD).unwrap());
        }
    });
    rig.streams[0].alloc::<u8>(SHARD).unwrap();
}

#[test]
fn a_callback_that_spills_to_another_pool_is_helped_by_that_pools_callbacks() {
    let ((near, near_cache), (far, far_cache)) = (full(), full());
    let spill_to = far.streams[0].clone();
    let _far = evicting(&far, &far_cache, || ());
    let _near = evicting(&near, &near_cache, move || drop(spill_to.alloc::<u8>(SHARD).unwrap()));
    near.streams[0].alloc::<u8>(SHARD).unwrap();
    assert_eq!(far_cache.lock().unwrap().len(), 3);
}

#[test]
fn callbacks_that_allocate_are_not_asked_to_make_room_for_themselves() {
    let (rig, _cache) = full();
    let _registered = [(); 2].map(|()| {
        let stream = rig.streams[0].clone();
        rig.context.on_pressure(move |_| assert!(stream.alloc::<u8>(SHARD).is_err()))
    });
    let error = rig.streams[0].alloc::<u8>(SHARD).unwrap_err();
    assert!(!format!("{error:?}").contains("did not return"), "{error:?}");
}

#[test]
fn a_callbacks_panic_reaches_the_requester() {
    let (rig, cache) = full();
    let _registered = evicting(&rig, &cache, || panic::resume_unwind(Box::new(7)));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| rig.streams[0].alloc::<u8>(SHARD)));
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&7));
}
