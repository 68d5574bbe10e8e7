//! Short rounds of stress on real threads and memory. `cargo xtask sanitize` runs them too.

use gpu_conformance::{Outcome, Subject, stress};
use gpu_headroom_host as _;

#[test]
fn the_host_backend_survives_stress() {
    let host = Subject::named("host").unwrap();
    for seed in 0..4 {
        let report = stress(&host, seed, 5000);
        assert_eq!(report.outcome, Outcome::Passed, "seed {seed}");
        assert!(report.comparisons > 100, "{report:?}");
    }
}
