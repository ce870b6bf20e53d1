//! The optional config file: devices that no driver reports, what the owner keeps back, scratch, and a site's hooks.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Read,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use nix::sys::stat::{major, minor};
use peerq_api::{
    text::{normalize, printable},
    units::{parse_duration, parse_size_mib},
};
use peerq_model::{Error, Result, limits};
use toml::de::DeTable;

use super::table::{ParseError, Table, Value};

const MAX_BYTES: u64 = 1 << 20;
const MAX_TYPE_BYTES: usize = 64;
/// Room for two of the largest `--send`, and for scripts beside them.
const DEFAULT_PAYLOAD_QUOTA_MIB: u64 = 32 << 10;
/// Devices that all of a vendor's GPUs need, and whose numbers change from boot to boot.
const COMMON_DEVICES: [&str; 3] = ["kfd", "nvidia-uvm", "nvidia-uvm-tools"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub gpus: Vec<DeclaredGpu>,
    pub keep: Keep,
    pub scratch: PathBuf,
    pub scratch_mib: Option<u64>,
    /// What one user's scripts, environments and sent files may take of the state folder.
    pub payload_quota_mib: u64,
    pub max_processes: Option<u32>,
    pub prolog: Option<PathBuf>,
    pub epilog: Option<PathBuf>,
    pub mailer: Option<PathBuf>,
    pub hook_timeout: Duration,
    pub health_check: Option<PathBuf>,
    /// From the end of one run of the health check to the start of the next.
    pub health_interval: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredGpu {
    pub kind: String,
    pub mem_mib: u64,
    pub devices: Vec<PathBuf>,
}

/// What jobs never get.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Keep {
    pub cpus: u32,
    pub mem_mib: u64,
    /// Each is a UUID, or an index as `peerq gpus` shows it.
    pub gpus: Vec<String>,
}

impl Config {
    /// Without a file, every key has its default.
    pub fn read(path: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = path else { return Self::parse("").map_err(|error| anyhow!(error.cause)) };
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        if read.with_context(|| format!("cannot read the config file {}", path.display()))? as u64 > MAX_BYTES {
            bail!("the config file {} is over the limit of 1 MiB; check that it is the right file", path.display());
        }
        // Bytes that are not UTF-8 are usually a comment in an older encoding, and do no harm there.
        let text = String::from_utf8_lossy(&normalize(bytes)).into_owned();
        // Text that was pasted from a web page has no-break spaces, which nobody can see.
        let text = text.replace('\u{a0}', " ");
        Self::parse(&text).map_err(|ParseError { at, cause }| {
            let line = text.bytes().take(at).filter(|&byte| byte == b'\n').count();
            let shown: String = text.lines().nth(line).unwrap_or_default().trim().chars().take(200).collect();
            anyhow!("{}, line {}: {}\n    {}", path.display(), line + 1, printable(&cause), printable(&shown))
        })
    }

    fn parse(text: &str) -> Result<Self, ParseError> {
        let syntax = |error: toml::de::Error| ParseError {
            at: error.span().map_or(0, |span| span.start),
            cause: error.message().into(),
        };
        let document = DeTable::parse(text).map_err(syntax)?;
        let keys = [
            "gpu",
            "keep",
            "scratch",
            "scratch_size",
            "payload_quota",
            "max_processes",
            "prolog",
            "epilog",
            "mailer",
            "hook_timeout",
            "health_check",
            "health_interval",
        ];
        let top = Table::new(document.get_ref(), 0, &keys)?;
        Ok(Self {
            gpus: declared_gpus(top.items("gpu"))?,
            keep: top.get("keep").map(keep).transpose()?.unwrap_or_default(),
            scratch: top.read("scratch", folder)?.unwrap_or("/tmp".into()),
            scratch_mib: top.read("scratch_size", parse_size_mib)?,
            payload_quota_mib: top.read("payload_quota", parse_size_mib)?.unwrap_or(DEFAULT_PAYLOAD_QUOTA_MIB),
            max_processes: top.read("max_processes", |text| number(text, 16, 1 << 22))?,
            prolog: top.read("prolog", program)?,
            epilog: top.read("epilog", program)?,
            mailer: top.read("mailer", program)?,
            hook_timeout: top.read("hook_timeout", parse_duration)?.unwrap_or(Duration::from_secs(60)),
            health_check: top.read("health_check", program)?,
            health_interval: top.read("health_interval", interval)?.unwrap_or(Duration::from_secs(60)),
        })
    }
}

fn keep(value: &Value) -> Result<Keep, ParseError> {
    let table = value.table(&["cpus", "memory", "gpus"])?;
    let names = table.items("gpus").into_iter().map(|item| item.parsed(|text| Ok(text.to_string())));
    Ok(Keep {
        cpus: table.read("cpus", |text| number(text, 0, limits::CPUS))?.unwrap_or(0),
        mem_mib: table.read("memory", parse_size_mib)?.unwrap_or(0),
        gpus: names.collect::<Result<_, _>>()?,
    })
}

fn declared_gpus(items: Vec<Value>) -> Result<Vec<DeclaredGpu>, ParseError> {
    // By device number, since two files can be one device.
    let mut owners: BTreeMap<u64, usize> = BTreeMap::new();
    let mut gpus = Vec::new();
    for (index, item) in items.into_iter().enumerate() {
        if index >= limits::GPUS as usize {
            return Err(item.error(format!("a node may have at most {} GPUs", limits::GPUS)));
        }
        let table = item.table(&["type", "memory", "devices"])?;
        let mut device = |text: &str| {
            let owner = *owners.entry(fenceable_device(Path::new(text))?).or_insert(index);
            let cause = format!("the device {text} is already under GPU {owner}; give each device to one GPU");
            require(owner == index, cause).map(|()| PathBuf::from(text))
        };
        let devices = table.items("devices").iter().map(|item| item.parsed(&mut device)).collect::<Result<_, _>>()?;
        let (kind, mem_mib) = (table.require("type", gpu_type)?, table.require("memory", parse_size_mib)?);
        gpus.push(DeclaredGpu { kind, mem_mib, devices });
    }
    Ok(gpus)
}

/// `RTX 4090` becomes `rtx-4090`, as if it had been found.
fn gpu_type(text: &str) -> Result<String> {
    let kind = text.split_whitespace().collect::<Vec<_>>().join("-").to_lowercase();
    let is_plain = kind.starts_with(|letter: char| letter.is_ascii_alphanumeric())
        && kind.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.+".contains(letter));
    let cause =
        format!("a type has up to {MAX_TYPE_BYTES} letters, digits, '-', '_', '.' and '+', such as a100 or 3g.20gb");
    require(is_plain && kind.len() <= MAX_TYPE_BYTES, cause).map(|()| kind)
}

/// Returns its device number.
fn fenceable_device(path: &Path) -> Result<u64> {
    let name = path.display();
    let metadata = fs::metadata(absolute(path)?)
        .map_err(|error| Error::invalid(format!("the device {name} is missing: {error}; check the path")))?;
    let cause = format!("{name} is not a character device, so it cannot be fenced; name the GPU's file in /dev");
    require(metadata.file_type().is_char_device(), cause)?;
    // Memory devices, terminals, FUSE and TUN, and the control files that every NVIDIA GPU needs.
    let number = (major(metadata.rdev()), minor(metadata.rdev()));
    let is_standard = matches!(number, (1 | 4 | 5 | 128..=143, _) | (10, 200 | 229) | (195, 254 | 255))
        || COMMON_DEVICES.iter().any(|common| path.ends_with(common));
    require(!is_standard, format!("{name} is a standard device that every job needs; list only the GPU's own files"))?;
    Ok(metadata.rdev())
}

fn absolute(path: &Path) -> Result<&Path> {
    require(path.is_absolute(), format!("{} must be an absolute path", path.display())).map(|()| path)
}

fn folder(text: &str) -> Result<PathBuf> {
    require(absolute(text.as_ref())?.is_dir(), format!("{text} is not a folder; make it first")).map(|()| text.into())
}

fn program(text: &str) -> Result<PathBuf> {
    let cause = format!("{text} is missing or not executable; check the path, or chmod +x");
    require(is_executable(absolute(text.as_ref())?), cause).map(|()| text.into())
}

pub fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}

fn interval(text: &str) -> Result<Duration> {
    let interval = parse_duration(text)?;
    require(limits::HEALTH_INTERVAL.contains(&interval), "give a time from 1s to 24h".into()).map(|()| interval)
}

fn number(text: &str, least: u32, most: u32) -> Result<u32> {
    let number = text.parse().ok().filter(|it| (least..=most).contains(it));
    number.ok_or_else(|| Error::invalid(format!("give a whole number from {least} to {most}")))
}

fn require(holds: bool, cause: String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(cause)) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str) -> Result<Config> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        Config::read(Some(file.path())).map_err(Error::invalid)
    }

    fn check(text: &str, expected: &str) {
        let error = read(text).unwrap_err().cause;
        assert!(error.contains(expected), "{error}");
    }

    const GPU: &str = "[[gpu]]\ntype = \"a100\"\nmemory = \"40G\"\n";

    #[test]
    fn a_file_saved_on_windows_in_capitals_reads_like_a_clean_one() {
        let clean = format!("hook_timeout = \"5s\"\n{GPU}[keep]\ncpus = 2\ngpus = [0, \"1\"]\n");
        let config = read(&clean).unwrap();
        assert_eq!(config.gpus, [DeclaredGpu { kind: "a100".into(), mem_mib: 40 << 10, devices: vec![] }]);
        assert_eq!(config.keep, Keep { cpus: 2, mem_mib: 0, gpus: vec!["0".into(), "1".into()] });
        assert_eq!(read(&clean.replace(' ', "\u{a0}")).as_ref(), Ok(&config));
        assert_eq!(read(&format!("\u{feff}{}", clean.to_uppercase().replace('\n', "\r\n"))), Ok(config));
    }

    #[test]
    fn a_huge_or_deeply_nested_file_is_refused() {
        check(&"#".repeat((1 << 20) + 1), "over the limit of 1 MiB");
        check(&format!("gpu = {}", "[".repeat(500_000)), "line 1");
    }

    #[test]
    fn a_fault_is_refused_with_its_line() {
        check(&format!("{GPU}colour = 1\n"), "line 4: unknown key \"colour\"; use one of type, memory, devices");
        check(&format!("{GPU}devices = [\n\"/dev/no-such\"]\n"), "line 5: the device /dev/no-such is missing");
        check(&format!("{GPU}devices = [\"/dev/null\"]\n"), "line 4: /dev/null is a standard device");
        check(&format!("{GPU}devices = [\"/etc/passwd\"]\n"), "line 4: /etc/passwd is not a character device");
        check(&format!("{GPU}\n[[gpu]]\ntype = \"t4\"\n"), "line 5: this table needs \"memory\"");
        check(&GPU.replace("40G", "40X"), "line 3: \"X\" is not a unit of size");
        check(&format!("{GPU}Type = \"t4\"\n"), "\"type\" is given twice");
        check("\nprolog = \n", "line 2");
        check("health_interval = \"2d\"\n", "line 1: give a time from 1s to 24h");
    }

    proptest! {
        #[test]
        fn any_jumble_of_its_words_is_read_or_refused_with_a_line(
            text in r#"((gpu|keep|type|memory|cpus|gpus|devices|scratch_size|hook_timeout)? ?[=.,\[\]{}]{1,2} ?("[-0-9a-zA-Z:./é\\]{0,24}"|-?[0-9]{0,24})\n?){0,12}"#
        ) {
            prop_assert!(read(&text).err().is_none_or(|error| error.cause.contains(", line ")));
        }

        #[test]
        fn a_damaged_file_is_read_or_refused_with_a_place_inside_it(at: prop::sample::Index, junk in "[-\\[\\]=\"'.\n#a-z0-9{}é]{1,6}") {
            let mut text = format!("max_processes = 99\n{GPU}[keep]\ngpus = [0]\n");
            text.insert_str(at.index(text.len()), &junk);
            prop_assert!(Config::parse(&text).err().is_none_or(|error| error.at <= text.len()));
        }
    }
}
