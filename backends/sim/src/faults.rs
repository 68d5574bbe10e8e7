//! Failures that a test has asked for.

use gpu_core::ErrorKind;

use crate::Call;

pub(crate) enum Trigger {
    /// Fires once, after this many calls have passed.
    After(u64),
    /// Fires on each call with this probability.
    Rate(f64),
}

struct Fault {
    call: Call,
    trigger: Trigger,
    kind: ErrorKind,
}

pub(crate) struct Faults {
    planned: Vec<Fault>,
    rng: fastrand::Rng,
}

impl Faults {
    pub(crate) fn new(rng: fastrand::Rng) -> Self {
        Self { planned: Vec::new(), rng }
    }

    pub(crate) fn plan(&mut self, call: Call, trigger: Trigger, kind: ErrorKind) {
        self.planned.push(Fault { call, trigger, kind });
    }

    pub(crate) fn clear(&mut self) {
        self.planned.clear();
    }

    /// How this call fails, if it does. Of several faults that are due, the others wait their turn.
    #[inline]
    pub(crate) fn strike(&mut self, call: Call) -> Option<ErrorKind> {
        let mut struck = None;
        self.planned.retain_mut(|fault| {
            match &mut fault.trigger {
                _ if fault.call != call => {}
                Trigger::After(0) if struck.is_none() => {
                    struck = Some(fault.kind);
                    return false;
                }
                Trigger::After(calls) => *calls = calls.saturating_sub(1),
                Trigger::Rate(rate) if self.rng.f64() < *rate => {
                    struck = struck.or(Some(fault.kind));
                }
                Trigger::Rate(_) => {}
            }
            true
        });
        struck
    }
}
