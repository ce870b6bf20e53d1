//! Right-sizing: from what a job was seen to use, to what held it back and what it should ask for next.
//!
//! Everything here is a pure function of [`Evidence`], which holds numbers and no names. So no sentence of a [`Report`]
//! can give away a user, a host or a path.

mod advice;
mod bottleneck;
mod evidence;
mod findings;
mod phases;
mod report;
#[cfg(test)]
mod tests;
mod text;
mod trace;

pub use advice::{Estimate, Reasons, Size};
pub use bottleneck::Bottleneck;
pub use evidence::{Evidence, Run};
pub use peerq_model::{GpuUse, IDLE_PERCENT};
pub use report::{GpuReport, Report, SCALES, Used};
pub use text::{exact_size, time_text};
pub use trace::{GpuSample, MAX_SAMPLES, Sample, Trace};
