//! The end of a job's output, as `peerq logs -f` brings it.

use std::{
    env,
    io::{self, Read},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex, PoisonError},
    thread,
};

use peerq_api::text::printable;

const KEPT_BYTES: usize = 64 << 10;

pub struct Tail {
    pub job: u64,
    reader: Child,
    bytes: Arc<Mutex<Vec<u8>>>,
}

impl Tail {
    pub fn follow(job: u64) -> io::Result<Self> {
        let ((mut pipe, writer), mut logs) = (io::pipe()?, Command::new(env::current_exe()?));
        logs.arg0("peerq").args(["logs", "--follow", &job.to_string()]);
        let reader = logs.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        let tail = Self { job, reader, bytes: Arc::default() };
        let (kept, mut chunk) = (tail.bytes.clone(), vec![0; KEPT_BYTES]);
        thread::Builder::new().spawn(move || {
            while let Ok(count @ 1..) = pipe.read(&mut chunk) {
                let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
                let surplus = (kept.len() + count).saturating_sub(KEPT_BYTES);
                kept.drain(..surplus);
                kept.extend(&chunk[..count]);
            }
        })?;
        Ok(tail)
    }

    /// Of a line that was redrawn, as a progress bar is, only its last state.
    pub fn last_lines(&self, count: usize) -> Vec<String> {
        let bytes = self.bytes.lock().unwrap_or_else(PoisonError::into_inner);
        let text = String::from_utf8_lossy(&bytes);
        let last_state =
            |line: &str| line.rsplit('\r').find(|it| !it.is_empty()).unwrap_or_default().replace('\t', "    ");
        let mut lines: Vec<String> =
            text.lines().rev().take(count).map(|line| printable(&last_state(line)).into()).collect();
        lines.reverse();
        lines
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        drop(self.reader.kill().and_then(|()| self.reader.wait()));
    }
}
