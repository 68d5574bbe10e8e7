//! The Huawei Ascend backend of gpu-headroom.
