//! The whole conformance suite, and a short stress test.

use new_vendor as _;

gpu_conformance::conformance!("acme");
