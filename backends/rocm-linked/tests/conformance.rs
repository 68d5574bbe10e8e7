//! The whole suite, on whichever `libamdhip64` the loader finds: a device's, or the stand-in.

use gpu_conformance::{Subject, conformance};
use gpu_headroom_rocm_linked as _;
use stand_in_launcher::Controls;

fn subject() -> Subject {
    let backend = gpu_core::registry::backend("rocm").unwrap();
    // With no device every case would be skipped.
    backend.probe().unwrap();
    let Ok(driver) = Controls::attach() else { return Subject::new(backend) };
    Subject::new(backend)
        .with_audit(move |_| driver.take_violations())
        .with_census(move || driver.leaks())
        .with_loss(move |device| {
            driver.lose(device.info().index);
            Ok(())
        })
}

conformance!(subject());
