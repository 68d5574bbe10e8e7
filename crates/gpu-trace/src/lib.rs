//! Reads, records, replays and explains allocation traces and memory snapshots.
