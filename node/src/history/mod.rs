//! What ran on this node and what it used, and the gathering of that from every node.
//!
//! None of it is gossiped. An attempt's entry is stored in the same commit as its ending, so it costs no sync of its own.

mod entries;
mod gather;
mod hours;
mod local;
mod recorder;
mod report;
mod retention;
mod sampler;
mod series;

pub use gather::History;
pub use local::LocalHistory;
pub use recorder::Recorder;
pub use retention::keep_pruning;
pub use sampler::keep_sampling;
pub use series::Series;
