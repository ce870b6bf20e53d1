//! Reads the small text files of sysfs and procfs, any of which may be missing or odd.
//!
//! `status` and `meminfo` are read here by field. The procfs crate rejects a whole file that lacks any one of many
//! fields, as in a sandbox or a stand-in machine, and cannot read the `meminfo` of a NUMA node.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

pub const MIB: u64 = 1 << 20;
/// Reading stops here. The longest real file, `mig-minors`, is about a tenth of this.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The file's text, trimmed. A process may put any bytes in its name, so bad UTF-8 is replaced.
pub fn text(path: impl AsRef<Path>) -> Option<String> {
    let mut bytes = Vec::with_capacity(4096);
    File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim().to_owned())
}

pub fn number<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text(path)?.parse().ok()
}

/// The names in a folder, sorted.
pub fn names(folder: impl AsRef<Path>) -> Option<Vec<String>> {
    let entries = fs::read_dir(folder).ok()?;
    let mut names: Vec<_> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    names.sort();
    Some(names)
}

/// Each N for which the folder holds `<prefix>N`, in rising order.
pub fn numbered(folder: impl AsRef<Path>, prefix: &str) -> Option<Vec<u32>> {
    let mut numbers: Vec<u32> =
        names(folder)?.iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).collect();
    numbers.sort_unstable();
    Some(numbers)
}

/// The word that follows the word `key` on a line, as in `MemTotal: 16 kB` or `simd_count 440`.
pub fn field<T: FromStr>(text: &str, key: &str) -> Option<T> {
    text.lines().find_map(|line| line.split_whitespace().skip_while(|word| *word != key).nth(1)?.parse().ok())
}

/// Makes a name from a driver or a process safe to print on a terminal.
pub fn printable(name: &str) -> String {
    name.trim().chars().map(|c| if c.is_control() { '?' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_field_is_found_among_any_other_lines(noise in "[^_]*", value: u64) {
            let text = format!("{noise}\nmax_simd_count 1\nsimd_count {value}\n{noise}");
            prop_assert_eq!(field(&text, "simd_count"), Some(value));
            prop_assert_eq!(field::<u64>(&noise, "simd_count"), None);
        }
    }
}
