//! Builds a stand-in library and shows it to a child process.
