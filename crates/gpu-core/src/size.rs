//! Byte counts as people write and read them.

use std::fmt::Display;

use crate::{Error, Result};

/// Parses a size such as `512MiB`, `4G`, `1.5 GB` or `4096`.
///
/// Every unit is binary, as it is for device memory everywhere: `1GB` is 2³⁰ bytes.
///
/// ```
/// assert_eq!(gpu_core::parse_size("1.5 GB")?, 3 << 29);
/// assert!(gpu_core::parse_size("lots").is_err());
/// # Ok::<(), gpu_core::Error>(())
/// ```
pub fn parse_size(text: &str) -> Result<u64> {
    parse_size::Config::new().with_binary().parse_size(text.trim()).map_err(|cause| {
        Error::invalid_input(format!(
            "{text:?} is not a size ({cause}); write it like 512MiB, 4G or 1048576"
        ))
    })
}

/// Formats a byte count in binary units, such as `1.5 GiB`.
pub fn display_size(bytes: u64) -> impl Display {
    bytesize::ByteSize(bytes).display().iec()
}
