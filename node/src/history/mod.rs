//! The cluster's records: this node's archive of them, their copying between nodes, and the questions that they answer.
//!
//! The peer decides what is copied where. One node that has every record answers each question, so nothing is counted twice.

mod archive;
mod clock;
mod copying;
mod entries;
mod holders;
mod hours;
mod lists;
mod migrated;
mod recorder;
mod report;
mod running;
mod series;
mod service;
mod upkeep;

pub use self::service::History;
pub use self::{
    archive::ArchiveFile,
    recorder::{Recorder, keep_sampling},
    series::Series,
    upkeep::keep_tidy,
};
