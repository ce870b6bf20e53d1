//! The settings of a site's LSF that change what a request means. Each comes from the environment, or else its file.

use std::{
    env,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    sync::LazyLock,
};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The unit of a bare size.
pub static UNIT: LazyLock<Option<String>> =
    LazyLock::new(|| setting("LSF_UNIT_FOR_LIMITS", [folder().join("lsf.conf")]));

/// Whether an amount in `rusage` is for each task, and not for each host.
pub static RESERVES_PER_TASK: LazyLock<bool> = LazyLock::new(|| {
    let clusters = fs::read_dir(folder().join("lsbatch")).into_iter().flatten().flatten();
    let files: Vec<_> = clusters.map(|cluster| cluster.path().join("configdir/lsb.params")).collect();
    let value = ["RESOURCE_RESERVE_PER_TASK", "RESOURCE_RESERVE_PER_SLOT"].iter().find_map(|it| setting(it, &files));
    value.is_some_and(|value| value.starts_with('y'))
});

fn folder() -> PathBuf {
    env::var_os("LSF_ENVDIR").map_or("/etc".into(), PathBuf::from)
}

/// In lower case.
fn setting(name: &str, files: impl IntoIterator<Item: AsRef<Path>>) -> Option<String> {
    let from_file = |path: &Path| {
        let mut bytes = Vec::new();
        File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        let value = |line: &str| Some(line.trim().strip_prefix(name)?.trim_start().strip_prefix('=')?.to_string());
        String::from_utf8_lossy(&bytes).lines().rev().find_map(value)
    };
    let value = env::var(name).ok().or_else(|| files.into_iter().find_map(|path| from_file(path.as_ref())))?;
    Some(value.split('#').next()?.trim().trim_matches('"').to_lowercase())
}
