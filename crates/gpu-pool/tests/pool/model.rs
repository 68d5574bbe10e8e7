//! Seeded random work, with each answer of the pool held against a list of live blocks.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use gpu_core::{Buffer, ErrorKind};
use gpu_headroom_sim::SimDevice;

use crate::{MIB, Rig};

const CAPACITY: u64 = 96 * MIB;
const PAGE: u64 = 2 * MIB;
const ALIGNMENT: u64 = 512;
const STEPS: usize = 500;

#[derive(Default)]
struct Model {
    /// The size and the buffer of each live block, by address.
    live: BTreeMap<u64, (u64, Buffer)>,
    peak: u64,
    refusals: u64,
}

impl Model {
    fn bytes(&self) -> u64 {
        self.live.values().map(|block| block.0).sum()
    }

    fn admit(&mut self, address: u64, size: u64, buffer: Buffer) {
        assert_eq!(address % ALIGNMENT, 0);
        if let Some((start, block)) = self.live.range(..address + size).next_back() {
            assert!(start + block.0 <= address, "{address:#x} overlaps the block at {start:#x}");
        }
        self.live.insert(address, (size, buffer));
        self.peak = self.peak.max(self.bytes());
    }

    /// Whether `size` bytes fit in the pages that no live block touches.
    fn has_pages_for(&self, size: u64) -> bool {
        let pages =
            self.live.iter().flat_map(|(at, block)| at / PAGE..(at + block.0).div_ceil(PAGE));
        pages.collect::<BTreeSet<_>>().len() as u64 + size.div_ceil(PAGE) <= CAPACITY / PAGE
    }

    fn any_address(&self, rng: &mut Rng) -> Option<u64> {
        rng.choice(self.live.keys()).copied()
    }
}

/// Returns how many requests were refused.
fn run(seed: u64, paging: bool) -> u64 {
    println!("seed {seed}");
    let mut rng = Rng::with_seed(seed);
    let padding = rng.choice([0, 32]).unwrap();
    let device = SimDevice::builder().capacity(CAPACITY).seed(seed).paging(paging);
    let mut rig = Rig::new(device.alignment(ALIGNMENT).padding(padding), rng.usize(1..=4));
    let mut model = Model::default();
    for _ in 0..STEPS {
        let lane = rng.usize(..rig.streams.len());
        let stream = &rig.streams[lane];
        match (rng.u32(..100), model.any_address(&mut rng)) {
            (0..35, Some(address)) => drop(model.live.remove(&address)),
            (35..47, Some(address)) => {
                stream.fill(&mut model.live.get_mut(&address).unwrap().1, 1).unwrap();
            }
            (47..50, _) => stream.synchronize().unwrap(),
            (50, _) => drop(rig.context.trim(rng.u64(..CAPACITY)).unwrap()),
            (51, _) => rig.streams[lane] = rig.context.stream().unwrap(),
            _ => {
                let bytes = (25.0 * rng.f64().sqrt()).exp2() as u64;
                let size = (bytes + padding).next_multiple_of(ALIGNMENT);
                match stream.zeros::<u8>(bytes as usize) {
                    Ok(buffer) => model.admit(buffer.address(stream).unwrap(), size, buffer),
                    Err(error) => {
                        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
                        assert!(
                            !(paging && model.has_pages_for(size)),
                            "refused too soon: {error}"
                        );
                        model.refusals += 1;
                    }
                }
            }
        }
        let stats = rig.context.stats();
        assert_eq!((stats.live, stats.peak_live), (model.bytes(), model.peak));
        assert_eq!((stats.reserved, stats.failures), (rig.sim.live().bytes, model.refusals));
        rig.pool.verify().unwrap();
    }
    model.live.clear();
    let everything = rig.streams[0].zeros::<u8>((CAPACITY - padding) as usize);
    drop(everything.expect("an empty pool has room for its whole budget"));
    rig.finish();
    model.refusals
}

#[test]
fn a_paged_pool_agrees_with_the_model() {
    assert!((0..40).map(|seed| run(seed, true)).sum::<u64>() > 100, "the pool was seldom full");
}

#[test]
fn a_pool_of_segments_agrees_with_the_model() {
    assert!((0..20).map(|seed| run(seed, false)).sum::<u64>() > 50, "the pool was seldom full");
}
