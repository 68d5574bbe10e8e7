//! Batched jobs and sweeps on a [`Gpu`].

use gpu_batch::sweep::Sweep;
use gpu_batch::{Batches, Lane};

use crate::Gpu;

impl Gpu {
    /// Sets up a job over `items`, which runs in batches as large as memory allows.
    ///
    /// ```
    /// # fn search(_: &gpu_headroom::Stream, queries: &[&u32]) -> gpu_headroom::Result<Vec<u32>> {
    /// #     Ok(queries.iter().map(|&query| query * 2).collect())
    /// # }
    /// # let queries = [1, 2, 3];
    /// let gpu = gpu_headroom::open_best()?;
    /// let results = gpu.batches(&queries).run(|batch| search(batch.stream(), batch.items()))?;
    /// assert_eq!(results.len(), queries.len());
    /// # Ok::<(), gpu_headroom::Error>(())
    /// ```
    pub fn batches<'a, I: IntoIterator>(&self, items: I) -> Batches<'a, I::IntoIter> {
        Batches::new(self, items)
    }

    /// Sets up a [sweep](gpu_batch::sweep): many checked cases, in the memory of the largest.
    pub fn sweep<'a>(&self) -> Sweep<'a> {
        Sweep::new(self, self.classifier())
    }
}

impl From<&Gpu> for Lane {
    fn from(gpu: &Gpu) -> Self {
        let lane = Self::new(gpu.context.clone(), gpu.classifier());
        match gpu.backend().and_then(|backend| backend.policy(gpu.info())) {
            Some(policy) => lane.with_policy(policy),
            None => lane,
        }
    }
}
