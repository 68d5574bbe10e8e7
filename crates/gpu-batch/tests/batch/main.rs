//! The policies and the retry loop on a scripted device and clock, and the drivers on `sim`.

mod adaptive;
mod baselines;
mod drivers;
mod options;
mod property;
mod retry;
mod rig;
mod service;
