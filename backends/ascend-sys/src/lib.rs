//! Bindings to the calls of Huawei's Ascend runtime (ACL) that gpu-headroom uses.
//!
//! [`Acl`] loads the library at run time, so building needs neither CANN nor libclang. Each function
//! is a field that holds a `Result`; the method of the same name panics where that is an error.
//!
//! `cargo xtask bindgen` generates them from the ACL 1.15 headers in the torch-npu 2.10.0 wheel. That
//! wheel declares a BSD licence, but those headers carry only Huawei's copyright notice, and later
//! ones are under the CANN Open Software License. **The licence status of these bindings is
//! unconfirmed.** No header is distributed with them.

#[allow(missing_docs, non_camel_case_types, non_snake_case)]
#[allow(clippy::missing_safety_doc, clippy::undocumented_unsafe_blocks)]
mod bindings;

pub use bindings::*;
