//! Files as numbered lines.

use std::{fmt, fs::File, io::Read, path::Path, rc::Rc};

use peerq_api::text::normalize;
use peerq_model::Result;

use crate::compat::common::{invalid, reject};

/// These two are for all the files of one import.
const MAX_BYTES: u64 = 16 << 20;
const MAX_FILES: usize = 1024;

/// Locations sort in the order in which their files were opened.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    file_number: usize,
    line: usize,
    path: Rc<str>,
}

pub struct Line {
    pub location: Location,
    /// Without the white space at its ends.
    pub text: String,
    pub is_indented: bool,
}

#[derive(Default)]
pub struct Sources {
    files: usize,
    bytes: u64,
}

impl Sources {
    pub fn read(&mut self, path: &Path) -> Result<Vec<Line>> {
        let (name, mut bytes): (Rc<str>, _) = (path.display().to_string().into(), Vec::new());
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        self.bytes += read.map_err(|error| invalid!("cannot read {name}: {error}"))? as u64;
        self.files += 1;
        if self.bytes > MAX_BYTES || self.files > MAX_FILES {
            reject!("with {name}, the import exceeds its limit of {MAX_FILES} files and 16 MiB");
        }
        let line = |(line, text): (usize, &str)| Line {
            location: Location { file_number: self.files, line, path: name.clone() },
            text: text.trim().into(),
            is_indented: text.starts_with(char::is_whitespace),
        };
        Ok((1..).zip(String::from_utf8_lossy(&normalize(bytes)).lines()).map(line).collect())
    }
}

impl Line {
    pub fn is_blank(&self) -> bool {
        self.text.is_empty() || self.text.starts_with('#')
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.path, self.line)
    }
}
