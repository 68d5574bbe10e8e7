//! Run-time bindings to the Ascend ACL calls that gpu-headroom uses.
