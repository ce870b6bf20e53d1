//! The job that tells on itself, and the folder where it does. No fault reaches that folder, or the job's clock.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::{sys::stat::Mode, unistd::mkfifo};

use super::eventually;
use crate::check::{Micros, Run, SECOND};

/// The variable in which a job finds its label.
pub const LABEL_VARIABLE: &str = "WITNESS_LABEL";

/// Beats are a tenth of a second apart. A busy host delays them, but not by this much.
const PAUSE: Micros = SECOND * 7 / 10;

#[derive(Clone)]
pub struct Witness {
    pub dir: PathBuf,
}

impl Witness {
    pub(super) fn at(dir: PathBuf) -> Self {
        Self { dir }
    }

    pub(super) fn prepare(&self) -> Result<()> {
        fs::create_dir_all(self.dir.join("runs"))?;
        fs::create_dir_all(self.dir.join("scripts"))?;
        Ok(mkfifo(&self.dir.join("silence"), Mode::S_IRWXU)?)
    }

    /// Lets a job end at its next beat.
    pub fn finish(&self, label: &str) -> Result<()> {
        Ok(fs::write(self.dir.join(format!("finish.{label}")), "")?)
    }

    pub fn all_runs(&self) -> Result<Vec<Run>> {
        self.read("")
    }

    /// In order of their starts.
    pub fn runs(&self, label: &str) -> Result<Vec<Run>> {
        self.read(&format!("{label}."))
    }

    pub fn await_attempt(&self, label: &str, attempt: u32) -> Result<Run> {
        let what = format!("attempt {attempt} of {label}");
        eventually(&what, || Ok(self.runs(label)?.into_iter().find(|run| run.attempt == attempt)))
    }

    fn read(&self, prefix: &str) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        for entry in fs::read_dir(self.dir.join("runs"))? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(prefix) {
                // A job that is killed between opening its file and its first line has left nothing to judge.
                if let Some((lines, _unfinished)) = fs::read_to_string(entry.path())?.rsplit_once('\n') {
                    runs.push(parse(lines).with_context(|| format!("cannot read {}", entry.path().display()))?);
                }
            }
        }
        runs.sort_by_key(Run::first);
        Ok(runs)
    }
}

/// Writes a script that no other job has, and returns its path within `dir`.
pub(super) fn write_script(dir: &Path, label: &str) -> Result<String> {
    let path = format!("scripts/{label}.sh");
    fs::write(dir.join(&path), include_str!("witness.sh").replace("@LABEL@", label))?;
    Ok(path)
}

fn parse(lines: &str) -> Option<Run> {
    let mut spans: Vec<(Micros, Micros)> = Vec::new();
    for line in lines.lines() {
        let time = line.split(' ').next()?.replace('.', "").parse().ok()?;
        match spans.last_mut() {
            Some((_, last)) if time < *last + PAUSE => *last = time,
            _ => spans.push((time, time)),
        }
    }
    let mut words = lines.lines().next()?.split(' ').skip(1);
    Some(Run {
        label: words.next()?.into(),
        script: words.next()?.into(),
        environment: words.next()?.into(),
        id: words.next()?.parse().ok()?,
        task: words.next()?.parse().ok()?,
        attempt: words.next()?.parse().ok()?,
        machine: words.next()?.into(),
        gpus: words.map(|gpu| gpu.parse().ok()).collect::<Option<_>>()?,
        spans,
        is_done: lines.ends_with("done"),
    })
}
