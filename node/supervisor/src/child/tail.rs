//! The child that reads the last lines of a failed run's output, as the user.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt},
    time::Duration,
};

use peerq_model::limits::{TAIL_BYTES, TAIL_LINES};

use super::{account::Account, reader};
use crate::{
    process::{ChildDefaults, detach_child, with_timeout},
    protocol::{Launch, Micros, Output},
    sys::{self, Pid},
};

/// A run ends without its tail after this long. Any longer, and a hung mount would keep its GPUs from the next job.
const TAIL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct TailReader {
    pub pid: Pid,
    pub until: Micros,
    /// It holds the whole tail, so it is read only once the child has exited.
    pipe: File,
}

impl TailReader {
    pub fn start(defaults: ChildDefaults, account: &Account, launch: &Launch) -> io::Result<Self> {
        let (pipe, writer) = sys::pipe()?;
        sys::set_blocking(&pipe, false)?;
        let send = || {
            detach_child(defaults, &[None, Some(&writer)])?;
            account.assume()?;
            let mut stdout = io::stdout();
            stdout.write_all(&with_timeout(|| read_tail(launch))).and_then(|()| stdout.flush())
        };
        let pid = sys::fork(None, |_| send().map_or(1, |()| 0))?;
        Ok(Self { pid, until: sys::from_now(TAIL_TIMEOUT), pipe })
    }

    pub fn finish(self) -> Vec<u8> {
        let mut tail = Vec::new();
        drop(sys::read_into(&self.pipe, &mut tail, TAIL_BYTES));
        tail
    }
}

fn read_tail(launch: &Launch) -> Vec<u8> {
    let end_of = |output: &Option<Output>| read_end(output.as_ref()?).ok();
    let error = end_of(&launch.error);
    let output = end_of(&launch.output).filter(|(file, _)| error.as_ref().is_none_or(|(other, _)| file != other));
    let [output, error] = [output, error].map(|end| end.map(|(_, bytes)| bytes).unwrap_or_default());
    combine(&output, &error)
}

/// Also returns the file's device and inode. There is one byte more than a tail takes, which shows where a line starts.
fn read_end(output: &Output) -> io::Result<((u64, u64), Vec<u8>)> {
    let file = reader::open(sys::path(&output.path))?;
    let metadata = file.metadata()?;
    let mut bytes = vec![0; TAIL_BYTES + 1];
    let start = metadata.len().saturating_sub(bytes.len() as u64);
    let count = file.read_at(&mut bytes, start)?;
    bytes.truncate(count);
    Ok(((metadata.dev(), metadata.ino()), bytes))
}

/// The error file usually has the cause, so it comes last and may take three quarters of the room.
fn combine(output: &[u8], error: &[u8]) -> Vec<u8> {
    let mut output = output.to_vec();
    if !error.is_empty() && output.last().is_some_and(|last| *last != b'\n') {
        output.push(b'\n');
    }
    let error = last_lines_beside(error, last_lines(&output, TAIL_LINES / 4, TAIL_BYTES / 4));
    [last_lines_beside(&output, error), error].concat()
}

/// As much of `text` as `other` leaves room for.
fn last_lines_beside<'a>(text: &'a [u8], other: &[u8]) -> &'a [u8] {
    last_lines(text, TAIL_LINES - lines(other).count(), TAIL_BYTES - other.len())
}

fn lines(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n')
}

/// Whole lines, unless the last alone is too long.
fn last_lines(text: &[u8], max_lines: usize, max_bytes: usize) -> &[u8] {
    let totals = lines(text).rev().take(max_lines).scan(0, |total, line| {
        *total += line.len();
        Some(*total)
    });
    match totals.take_while(|total| *total <= max_bytes).last() {
        Some(length) => &text[text.len() - length..],
        None if max_lines == 0 => &[],
        None => {
            let end = &text[text.len().saturating_sub(max_bytes)..];
            let is_inside_character = |byte: &&u8| **byte & 0xc0 == 0x80;
            &end[end.iter().take(3).take_while(is_inside_character).count()..]
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn check(output: &str, error: &str, expected: &str) {
        assert_eq!(String::from_utf8(combine(output.as_bytes(), error.as_bytes())).unwrap(), expected);
    }

    #[test]
    fn the_error_file_comes_last_and_gets_most_of_the_room() {
        let (out, err) = (|count| "out\n".repeat(count), |count| "err\n".repeat(count));
        check(&out(50), "", &out(20));
        check("", &err(50), &err(20));
        check(&out(50), &err(50), &(out(5) + &err(15)));
        check(&out(50), &err(2), &(out(18) + &err(2)));
        check("out", "err", "out\nerr");
        check(&("x".repeat(3000) + "\nlast"), "", "last");
        check(&("é".repeat(3000) + "\n"), "", &("é".repeat(1023) + "\n"));
    }

    proptest! {
        #[test]
        fn a_tail_keeps_its_limits(output in "(x{0,600}\n?){0,30}", error in "(y{0,600}\n?){0,30}") {
            let tail = combine(output.as_bytes(), error.as_bytes());
            prop_assert!(tail.len() <= TAIL_BYTES && lines(&tail).count() <= TAIL_LINES);
            prop_assert_eq!(tail.last(), error.as_bytes().last().or(output.as_bytes().last()));
        }
    }
}
