//! Finds a machine's GPUs and follows their use and health.
//!
//! A [`Monitor`] hands its callback a [`Snapshot`] after each sampling round, and [`probe`] takes a single one.
//! NVIDIA GPUs are read through NVML, which is loaded at run time, and AMD GPUs through sysfs. [`visible_devices`]
//! and [`denied_files`] turn a grant into a job's environment and fence. [`topology()`] gives cores and memory.
//! Everything is read from [`Sources`], so a stand-in library and a temporary folder can play the machine.
//!
//! # Contract
//!
//! - **No call into a driver blocks the caller.** A round waits three seconds for the driver and three for the
//!   GPUs, and later rounds do not wait for a call that is still out. At most one thread per GPU, and two for the
//!   driver, are ever stuck.
//! - **Every reading was taken after [`Snapshot::began`].** An answer that comes late is thrown away. To learn
//!   whether a GPU is empty now, note the time, call [`Monitor::refresh`], and take the first snapshot that began
//!   at or after that time.
//! - **Unknown is `None`**, never zero or an empty list.
//! - **A snapshot lists each schedulable unit once**, in PCI order: a whole GPU, or each MIG instance of one.
//! - **One GPU's trouble is that GPU's [`Fault`].** Trouble with the NVIDIA driver as a whole is
//!   [`Driver::Failing`]: the GPUs last seen stay listed, with no readings and no new fault.
//! - **A GPU that is gone is absent**, unless NVML calls it lost. Remembering it is the caller's job.
//! - **Faults live in memory.** NVML does not replay XID events, so the caller stores any that must outlast a
//!   restart. The ECC counter is the driver's, so its fault returns by itself.
//!
//! # Limits
//!
//! A monitor keeps NVML open, as it must to hear XID events. The driver refuses to reset a GPU or to unload while
//! any client is attached, so drop the monitor first. A hang under one of NVML's process-wide locks stops the calls
//! for every GPU, and is reported as a failing driver.

mod amd;
mod files;
mod grant;
mod kind;
mod monitor;
mod nvidia;
mod pci;
mod process;
mod snapshot;
mod sources;
mod topology;
mod worker;

pub use grant::{denied_files, visible_devices};
pub use monitor::{Monitor, probe};
pub use pci::PciAddress;
pub use process::Process;
pub use snapshot::{Driver, Fault, Gpu, Snapshot, Utilization, Vendor};
pub use sources::Sources;
pub use topology::{NumaNode, Topology, topology};
