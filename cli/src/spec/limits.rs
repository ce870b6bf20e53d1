//! Which of the submitter's resource limits a job or a step gets.

use nix::sys::resource::getrlimit;
use peerq_model::{Error, ResourceLimit, Result};

const NAMES: [(&str, ResourceLimit); 10] = [
    ("AS", ResourceLimit::AddressSpace),
    ("CORE", ResourceLimit::Core),
    ("CPU", ResourceLimit::Cpu),
    ("DATA", ResourceLimit::Data),
    ("FSIZE", ResourceLimit::FileSize),
    ("MEMLOCK", ResourceLimit::LockedMemory),
    ("NOFILE", ResourceLimit::OpenFiles),
    ("NPROC", ResourceLimit::Processes),
    ("RSS", ResourceLimit::Resident),
    ("STACK", ResourceLimit::Stack),
];

#[derive(Clone, Default)]
pub enum Propagation {
    /// All, but a limit on locked memory only if the user has lowered it. A login's usual few MiB would break RDMA.
    #[default]
    Usual,
    Only(Vec<ResourceLimit>),
}

impl Propagation {
    /// `ALL`, `NONE`, or names such as `STACK,CORE`.
    pub fn parse(list: &str) -> Result<Self> {
        let named = |name: &str| match &*name.trim().to_uppercase() {
            "" | "ALL" => Ok(NAMES.map(|(_, limit)| limit).to_vec()),
            "NONE" => Ok(Vec::new()),
            name => {
                let known = NAMES.into_iter().find(|(known, _)| *known == name.trim_start_matches("RLIMIT_"));
                let names = || NAMES.map(|(name, _)| name).join(", ");
                known
                    .map(|(_, limit)| vec![limit])
                    .ok_or_else(|| Error::invalid(format!("give ALL, NONE, or some of {}", names())))
            }
        };
        Ok(Self::Only(list.split(',').map(named).collect::<Result<Vec<_>>>()?.concat()))
    }

    /// This process's soft limits.
    pub fn limits(&self) -> Vec<(ResourceLimit, u64)> {
        let passed = |(_, limit)| {
            let (soft, hard) = getrlimit(peerq_supervisor::resource(limit)).ok()?;
            let is_passed = match self {
                Self::Usual => limit != ResourceLimit::LockedMemory || soft < hard,
                Self::Only(named) => named.contains(&limit),
            };
            is_passed.then_some((limit, soft))
        };
        NAMES.into_iter().filter_map(passed).collect()
    }
}
