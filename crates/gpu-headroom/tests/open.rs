//! Choosing a device. A process has one pool for each, so the tests use a backend of their own.

#![cfg(all(feature = "host", feature = "sim"))]

use std::sync::Arc;

use gpu_headroom::sim::SimDevice;
use gpu_headroom::{Backend, Device, DeviceInfo, DriverKind, Error, ErrorKind, Gpu, Result};

/// Two simulated devices that are opened only by name or, as `absent` and `cpu`, the best backends
/// but with no accelerator.
struct Pair(&'static str);

impl Backend for Pair {
    fn name(&self) -> &'static str {
        self.0
    }

    fn priority(&self) -> Option<i32> {
        ["absent", "cpu"].contains(&self.0).then_some(i32::MAX)
    }

    fn probe(&self) -> Result<Vec<DeviceInfo>> {
        if self.0 == "absent" {
            return Err(Error::new(ErrorKind::Unavailable, "no card is plugged in"));
        }
        let describe = |index| {
            let mut info = DeviceInfo::new(self.0, index, "one of two", 1 << 30);
            info.driver = if self.0 == "cpu" { DriverKind::Cpu } else { DriverKind::None };
            info
        };
        Ok((0..2).map(describe).collect())
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Device>> {
        if index >= self.probe()?.len() {
            return Err(Error::invalid_input(format!("there is no device {index}")));
        }
        Ok(SimDevice::builder().capacity(1 << 30).build())
    }
}

gpu_core::register_backend!(Pair("absent"));
gpu_core::register_backend!(Pair("cpu"));
gpu_core::register_backend!(Pair("shared"));
gpu_core::register_backend!(Pair("limited"));

#[test]
fn the_best_backend_is_one_that_works_and_never_sim() {
    if std::env::var_os("HEADROOM_BACKEND").is_some() {
        return eprintln!("skipped: HEADROOM_BACKEND is set");
    }
    let gpu = gpu_headroom::open_best().unwrap();
    assert!(
        !["absent", "cpu", "sim", "shared", "limited"].contains(&gpu.backend().unwrap().name())
    );
}

#[test]
fn a_name_never_falls_back() {
    let error = gpu_headroom::open("absent").unwrap_err();
    assert_eq!(
        (error.kind(), &*error.to_string()),
        (ErrorKind::Unavailable, "no card is plugged in")
    );

    let error = gpu_headroom::open("tpu").unwrap_err().to_string();
    assert!(error.contains("\"tpu\"") && error.contains("host"), "{error}");

    let error = Gpu::builder().backend("shared").device(2).open().unwrap_err();
    assert_eq!(error.to_string(), "there is no device 2");
}

#[test]
fn a_device_has_one_pool_for_as_long_as_anything_holds_it() {
    let live =
        |device| Gpu::builder().backend("Shared").device(device).open().unwrap().stats().live;
    let buffer = gpu_headroom::open("shared").unwrap().stream().unwrap().alloc::<u8>(4096).unwrap();
    assert_eq!((live(0), live(1)), (4096, 0));
    drop(buffer);
    assert_eq!(gpu_headroom::open("shared").unwrap().stats().allocations, 0);
}

#[test]
fn an_open_device_refuses_another_budget() {
    let with_budget = |bytes| Gpu::builder().backend("limited").budget(bytes).open();
    let gpu = with_budget(64 << 20).unwrap();
    assert_eq!(gpu_headroom::open("limited").unwrap().stats().budget, 64 << 20);
    assert_eq!(with_budget(32 << 20).unwrap_err().kind(), ErrorKind::InvalidInput);
    drop(gpu);
    assert_eq!(with_budget(32 << 20).unwrap().stats().budget, 32 << 20);
}

#[test]
fn a_real_accelerator_keeps_some_memory_free_unless_told_otherwise() {
    let reserve = |builder: gpu_headroom::GpuBuilder, driver, capacity| {
        let device = SimDevice::builder().capacity(capacity).info(|info| info.driver = driver);
        builder.open_device(device.build()).unwrap().stats().reserve
    };
    assert_eq!(reserve(Gpu::builder(), DriverKind::Hardware, 80 << 30), 512 << 20);
    assert_eq!(reserve(Gpu::builder(), DriverKind::Hardware, 4 << 30), 128 << 20);
    assert_eq!(reserve(Gpu::builder().reserve(0), DriverKind::Hardware, 80 << 30), 0);
    assert_eq!(reserve(Gpu::builder(), DriverKind::None, 80 << 30), 0);
}
