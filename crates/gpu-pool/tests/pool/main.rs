//! What only this pool promises. What any pool must do is in gpu-conformance.

mod drivers;
mod faults;
mod guests;
mod model;
mod pressure;
mod raw_parts;
mod warm;

use std::sync::Arc;

use gpu_core::pool::PoolOptions;
use gpu_core::{Context, Stream};
use gpu_headroom_sim::{SimBuilder, SimDevice};
use gpu_pool::Pool;

const MIB: u64 = 1 << 20;

struct Rig {
    sim: Arc<SimDevice>,
    pool: Arc<Pool>,
    context: Context,
    streams: Vec<Stream>,
}

impl Rig {
    fn new(device: SimBuilder, streams: usize) -> Self {
        let sim = device.build();
        let pool = Arc::new(Pool::new(sim.clone(), &PoolOptions::default()).unwrap());
        let context = Context::new(pool.clone());
        let streams = (0..streams).map(|_| context.stream().unwrap()).collect();
        Self { sim, pool, context, streams }
    }

    /// Closes the pool, and checks that it broke no rule of the device and left nothing on it.
    fn finish(self) {
        self.pool.verify().unwrap();
        let sim = Arc::clone(&self.sim);
        drop(self);
        assert_eq!(sim.violations(), []);
        assert!(sim.live().is_empty(), "{:?}", sim.live());
    }
}
