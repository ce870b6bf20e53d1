//! The resource limits that a job or a rank inherits.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::protocol::ResourceLimit;

pub fn resource(limit: ResourceLimit) -> Resource {
    match limit {
        ResourceLimit::AddressSpace => Resource::RLIMIT_AS,
        ResourceLimit::Core => Resource::RLIMIT_CORE,
        ResourceLimit::Cpu => Resource::RLIMIT_CPU,
        ResourceLimit::Data => Resource::RLIMIT_DATA,
        ResourceLimit::FileSize => Resource::RLIMIT_FSIZE,
        ResourceLimit::LockedMemory => Resource::RLIMIT_MEMLOCK,
        ResourceLimit::OpenFiles => Resource::RLIMIT_NOFILE,
        ResourceLimit::Processes => Resource::RLIMIT_NPROC,
        ResourceLimit::Resident => Resource::RLIMIT_RSS,
        ResourceLimit::Stack => Resource::RLIMIT_STACK,
    }
}

/// Raises the hard limit on open files, which only root can, and returns the limits with that one among them.
pub fn allow(wanted: &[(ResourceLimit, u64)], default_open_files: u64) -> Vec<(ResourceLimit, u64)> {
    let stated = wanted.iter().find(|(limit, _)| *limit == ResourceLimit::OpenFiles).map(|(_, count)| *count);
    if let Some(count) = stated.filter(|count| getrlimit(Resource::RLIMIT_NOFILE).is_ok_and(|(_, most)| most < *count))
    {
        let _lowered_later_if_refused = setrlimit(Resource::RLIMIT_NOFILE, count, count);
    }
    wanted.iter().copied().chain(stated.is_none().then_some((ResourceLimit::OpenFiles, default_open_files))).collect()
}

/// Of two limits on one resource the later wins. It allocates nothing, since a limit may leave no room for that.
pub fn apply(limits: &[(ResourceLimit, u64)]) -> nix::Result<()> {
    limits.iter().try_for_each(|&(limit, soft)| {
        let (present, hard) = getrlimit(resource(limit))?;
        if present == soft.min(hard) { Ok(()) } else { setrlimit(resource(limit), soft.min(hard), hard) }
    })
}
