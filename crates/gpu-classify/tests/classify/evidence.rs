//! Names, paths, settings, samples, source code and encoded data are no evidence.

use gpu_core::classify::Class;

use crate::{OOM, verdict};

#[track_caller]
fn assert_classes(logs: &[&str], class: Class) {
    for log in logs {
        assert_eq!(verdict(log).class, class, "{log}");
    }
}

#[test]
fn a_name_reports_nothing() {
    let logs = [
        "KeyError: 'oom'",
        "db.OperationalError: no such table: oom_table",
        "db.OperationalError: no such table: out_of_memory",
        "db.UndefinedColumn: column \"oom\" does not exist",
        "RuntimeError: OutOfMemoryPolicy is not registered",
        "RuntimeError: RETRY_ON_OOM_ERROR is not set",
        "RuntimeError: run oom-test-3 has finished",
        "error: bad value for --out-of-memory",
        "error in handleOutOfMemoryError",
    ];
    assert_classes(&logs, Class::Other);
}

#[test]
fn a_status_or_an_exception_is_more_than_a_name() {
    let logs = [
        "vkAllocateMemory: VK_ERROR_OUT_OF_DEVICE_MEMORY",
        "ValueError: acme_error_out_of_memory on the GPU",
        "gpu.OutOfMemoryException",
        "KeyError: the GPU table: std::bad_alloc",
        "error: gpu_pool_malloc failed",
    ];
    assert_classes(&logs, Class::DeviceOom);
}

#[test]
fn a_path_reports_nothing() {
    let logs = [
        "RuntimeError: cannot open /runs/OutOfMemory/last.ckpt",
        "RuntimeError: cannot open /runs/gpu out of memory.txt",
        r"RuntimeError: cannot open C:\OOM\last.ckpt",
        "error: bad header in OutOfMemory.yaml",
        "HTTPError: 403 for https://example.org/Out-Of-Memory",
    ];
    assert_classes(&logs, Class::Other);
}

#[test]
fn a_setting_reports_nothing() {
    let logs = [
        "  raise_on_out_of_memory: true",
        "Args(errors='strict', OOM=False)",
        "  GPU out of memory ............ False",
        "errors: 0, OutOfMemory=0",
        "  retry_on: torch.OutOfMemoryError",
        "{'error_patterns': ['timeout', 'GPU out of memory']}",
    ];
    assert_classes(&logs, Class::Other);
    assert_classes(&["last_error='GPU out of memory'"], Class::DeviceOom);
    assert_classes(&["\"OOMKilled\": true,"], Class::HostOom);
}

#[test]
fn a_sample_or_a_quoted_value_reports_nothing() {
    let logs = [
        "example 3: 'my GPU is out of memory again'",
        "Prompt: why is my GPU out of memory?",
        "row 7: {'text': \"error: GPU out of memory\", 'label': 1}",
        "ValueError: could not convert string to float: 'GPU out of memory'",
        "    print(f\"GPU out of memory at {step}\")",
    ];
    assert_classes(&logs, Class::Other);
    let logs = [
        "sample 12: GPU out of memory",
        "ValueError: the task raised RuntimeError('GPU out of memory')",
        "ValueError: 500 {'message': 'GPU out of memory'}",
        "GPU failure 'out of memory'",
    ];
    assert_classes(&logs, Class::DeviceOom);
}

#[test]
fn an_everyday_word_or_a_sample_names_no_device() {
    for before in ["they met at dawn", "example 0: 'a Vulkan GPU'", "use_xpu=False"] {
        let verdict = verdict(format!("{before}\nRuntimeError: out of memory"));
        assert_eq!((verdict.class, verdict.vendor), (Class::HostOom, None), "{before}");
    }
    assert_eq!(verdict(format!("Metal: {OOM}")).vendor.as_deref(), Some("other"));
}

#[test]
fn encoded_data_reports_nothing() {
    let digits = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let mut random = fastrand::Rng::with_seed(3);
    let mut noise = |length| (0..length).map(|_| char::from(digits[random.usize(..64)])).collect();
    let [before, after]: [String; 2] = [noise(100_000), noise(100_000)];
    let verdict = verdict(format!("error: \"{before}+OOM+XPU+ENOMEM+{after}\""));
    assert_eq!((verdict.class, verdict.vendor), (Class::Other, None));
}
