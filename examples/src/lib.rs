//! Short programs as users would write them.
