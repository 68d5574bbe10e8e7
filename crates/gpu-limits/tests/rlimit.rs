//! A resource limit belongs to the whole process, so this test has one to itself.

use gpu_limits::Limits;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[test]
fn mapping_uses_up_a_resource_limit() {
    let limit = Rlimit { current: Some(1 << 30), ..getrlimit(Resource::Data) };
    setrlimit(Resource::Data, limit).unwrap();
    let limits = Limits::find();
    let before = limits.refusing().unwrap();
    let _untouched = std::hint::black_box(Vec::<u8>::with_capacity(256 << 20));
    assert_eq!(before.total, 1 << 30);
    assert_eq!((before.free - limits.refusing().unwrap().free + (1 << 20)) >> 24, 16);
}
