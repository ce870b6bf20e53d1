//! Where the facts about a machine are read from.

use std::path::{Path, PathBuf};

/// The NVML library and the system folders.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sources {
    /// A path, or a bare name for the dynamic loader to find.
    pub nvml_library: PathBuf,
    pub sys: PathBuf,
    pub proc: PathBuf,
    pub dev: PathBuf,
}

impl Sources {
    /// Reads `sys`, `proc` and `dev` under `root`, with the usual library.
    pub fn under(root: impl AsRef<Path>) -> Self {
        let root = root.as_ref();
        Self {
            nvml_library: "libnvidia-ml.so.1".into(),
            sys: root.join("sys"),
            proc: root.join("proc"),
            dev: root.join("dev"),
        }
    }

    /// The real machine, except where `PEERQ_NVML_LIBRARY` or `PEERQ_SYSTEM_ROOT` is set and not empty.
    pub fn from_env() -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let mut sources = variable("PEERQ_SYSTEM_ROOT").map_or_else(|| Self::under("/"), Self::under);
        if let Some(library) = variable("PEERQ_NVML_LIBRARY") {
            sources.nvml_library = library.into();
        }
        sources
    }
}
