//! The cores and memory that this process may hand out.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use peerq_model::Error;
use procfs::{FromRead, ProcessCGroup, ProcessCGroups};

use crate::Sources;
use crate::files::{self, MIB};

/// Well above the kernel's own limit. A list that goes past it is garbage, and would take long to expand.
const MAX_CORE: u32 = 1 << 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// The nodes that hold a usable core, by rising id. Never empty.
    pub nodes: Vec<NumaNode>,
    /// The machine's memory, or the limit on this process's cgroup if that is lower.
    pub memory_mib: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NumaNode {
    pub id: u32,
    /// The kernel's CPU numbers, with the hyperthreads of one physical core next to each other.
    pub cores: Vec<u32>,
    /// The node's own memory, where the kernel says.
    pub memory_mib: Option<u64>,
}

/// Reads the online cores in this process's affinity mask, and the memory. No NUMA folder means one node.
pub fn topology(sources: &Sources) -> Result<Topology, Error> {
    let system = sources.sys.join("devices/system");
    let status = sources.proc.join("self/status");
    let allowed =
        files::text(&status).and_then(|text| parse_list(&files::field::<String>(&text, "Cpus_allowed_list:")?));
    let mut left = match (allowed, read_list(system.join("cpu/online"))) {
        (Some(allowed), Some(online)) => &allowed & &online,
        (allowed, online) => allowed.or(online).unwrap_or_default(),
    };
    if left.is_empty() {
        return Err(unreadable("which cores are usable", &status));
    }

    let mut nodes = Vec::new();
    for id in files::numbered(system.join("node"), "node").unwrap_or_default() {
        let folder = system.join(format!("node/node{id}"));
        let mut cores = read_list(folder.join("cpulist")).unwrap_or_default();
        cores.retain(|core| left.remove(core));
        if !cores.is_empty() {
            nodes.push(NumaNode { id, cores: Vec::from_iter(cores), memory_mib: total_mib(&folder.join("meminfo")) });
        }
    }
    // A core that no node claims is still usable.
    match nodes.first_mut() {
        Some(first) => first.cores.extend(left),
        None => nodes.push(NumaNode { id: 0, cores: Vec::from_iter(left), memory_mib: None }),
    }
    for node in &mut nodes {
        node.cores.sort_by_cached_key(|&core| {
            let siblings = read_list(system.join(format!("cpu/cpu{core}/topology/thread_siblings_list")));
            (siblings.and_then(|mut siblings| siblings.pop_first()).unwrap_or(core), core)
        });
    }

    let meminfo = sources.proc.join("meminfo");
    let total = total_mib(&meminfo).ok_or_else(|| unreadable("the size of memory", &meminfo))?;
    Ok(Topology { nodes, memory_mib: cgroup_limit_mib(sources).map_or(total, |limit| limit.min(total)) })
}

fn unreadable(what: &str, path: &Path) -> Error {
    Error::failed(format!("cannot read {what} from {}", path.display())).remedy("check that /proc and /sys are mounted")
}

fn total_mib(meminfo: &Path) -> Option<u64> {
    files::field::<u64>(&files::text(meminfo)?, "MemTotal:").map(|kib| kib / 1024)
}

/// The tightest limit on this process's cgroup or above it. In a container, `meminfo` shows the host's memory.
fn cgroup_limit_mib(sources: &Sources) -> Option<u64> {
    // Read directly, since cgroups-rs gives zero for a limit that it cannot read.
    let limit = |ProcessCGroup { controllers, pathname: path, .. }| {
        let (mount, file) = match &controllers[..] {
            [] => ("fs/cgroup", "memory.max"),
            names if names.iter().any(|name| name == "memory") => ("fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| files::number::<u64>(sources.sys.join(mount).join(group).join(file))).min()
    };
    let cgroups = ProcessCGroups::from_read(files::text(sources.proc.join("self/cgroup"))?.as_bytes()).ok()?;
    cgroups.into_iter().filter_map(limit).min().map(|bytes| bytes / MIB)
}

fn read_list(path: PathBuf) -> Option<BTreeSet<u32>> {
    parse_list(&files::text(path)?)
}

/// Parses the kernel's form for a set of CPUs, such as `0-3,8`.
fn parse_list(text: &str) -> Option<BTreeSet<u32>> {
    let mut cores = BTreeSet::new();
    for part in text.split_terminator(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        if first > last || last > MAX_CORE {
            return None;
        }
        cores.extend(first..=last);
    }
    Some(cores)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_malformed_list_is_refused_whole() {
        for text in ["3-1", "0-4294967295", "0,,1", "0-", "-1", "0,x"] {
            assert_eq!(parse_list(text), None, "{text}");
        }
    }

    proptest! {
        #[test]
        fn a_list_holds_exactly_its_ranges(ranges in prop::collection::vec((0..500u32, 0..9u32), 0..8)) {
            let part = |&(first, more): &(u32, u32)| match more {
                0 => first.to_string(),
                _ => format!("{first}-{}", first + more),
            };
            let text = ranges.iter().map(part).collect::<Vec<_>>().join(",");
            let expected = ranges.iter().flat_map(|&(first, more)| first..=first + more).collect();
            prop_assert_eq!(parse_list(&text), Some(expected));
        }

        #[test]
        fn no_text_gives_an_impossible_core(text in "[0-9,é-]{0,14}") {
            prop_assert!(parse_list(&text).is_none_or(|cores| cores.iter().all(|core| *core <= MAX_CORE)));
        }
    }
}
