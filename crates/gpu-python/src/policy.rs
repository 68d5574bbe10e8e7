//! A batch policy that Python holds, so that it can outlive a job or be replaced during one.

use std::sync::Arc;

use gpu_core::policy::{BatchShape, Decision, Headroom, Items, Outcome};
use gpu_headroom::BatchPolicy;
use gpu_headroom::batch::{Adaptive, Fixed};
use parking_lot::Mutex;
use pyo3::prelude::*;

#[pyclass(frozen)]
#[derive(Clone)]
pub(crate) struct Policy(Arc<Mutex<Box<dyn BatchPolicy>>>);

#[pymethods]
impl Policy {
    /// The adaptive policy, as careful as host memory requires.
    #[staticmethod]
    fn for_host() -> Self {
        Self(Arc::new(Mutex::new(Box::new(Adaptive::for_host()))))
    }

    /// Runs all the items at once, and splits them only after a failure.
    #[staticmethod]
    fn undivided() -> Self {
        Self(Arc::new(Mutex::new(Box::new(Fixed::new(usize::MAX)))))
    }

    /// Starts afresh as the adaptive policy for a device. A step may bring its device up itself.
    fn move_to_device(&self) {
        *self.0.lock() = Box::new(Adaptive::new());
    }
}

impl BatchPolicy for Policy {
    fn next(&mut self, ahead: &Items<'_>, room: Option<&Headroom>) -> Decision {
        self.0.lock().next(ahead, room)
    }

    fn observe(&mut self, batch: &BatchShape, outcome: &Outcome) {
        self.0.lock().observe(batch, outcome);
    }

    fn item_removed(&mut self) {
        self.0.lock().item_removed();
    }

    fn look_ahead(&self) -> usize {
        self.0.lock().look_ahead()
    }
}
