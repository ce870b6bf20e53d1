//! The supervisor as a real process, with real jobs and cgroups. The test plays the daemon.

mod attach;
mod bursts;
mod declines;
mod fence;
mod harness;
mod hooks;
mod leases;
mod lifetime;
mod placeholders;
mod reading;
mod running;
mod steps;
mod suspending;
mod tails;
mod time_limits;
mod unpacking;
mod unprivileged;
