//! A deterministic simulator that drives the real [`peerq_placement::Peer`].
//!
//! It stands in for the network, disks, clocks, clients and supervisors. One seed fixes the cluster, its work and its
//! faults. The referee judges by what happened in this simulated world, not by what any node says.

mod action;
mod archive;
mod calls;
mod calm;
mod clients;
mod command;
mod daemon;
mod dice;
mod disks;
mod garble;
mod heal;
mod host;
mod links;
mod net;
mod owners;
mod plan;
mod play;
mod progress;
mod rare;
mod referee;
mod run;
mod scenario;
mod shrink;
mod staging;
mod stalls;
mod supervisor;
mod suspension;
mod verdict;
mod world;

pub use self::{
    command::{Args, main},
    play::{SimReport, Twist, replay, replay_command, run},
    rare::{Rare, Tally},
    shrink::shrink,
    verdict::{Check, Violation},
    world::Detail,
};
