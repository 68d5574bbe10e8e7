//! A stream-ordered caching allocator for any accelerator.
