//! A stand-in for the ACL runtime.
