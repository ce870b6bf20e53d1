//! Which of the submitter's variables a job gets.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::PathBuf,
};

use peerq_model::{Error, Result};

/// No login shell starts a job, so even the barest environment keeps what one would set.
const LOGIN_VARIABLES: [&str; 4] = ["HOME", "USER", "LOGNAME", "SHELL"];
const STANDARD_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Default)]
pub struct Export {
    /// Passes on only what is in `set`.
    pub is_bare: bool,
    pub except: Vec<String>,
    pub set: Vec<(String, OsString)>,
}

impl Export {
    /// `NAME=value` sets a variable, and `NAME` passes one on.
    pub fn add(&mut self, item: &str) -> Result<()> {
        let (name, value) = item.split_once('=').map_or((item, None), |(name, value)| (name, Some(value)));
        let name = name.trim();
        if name.is_empty() {
            return Err(Error::invalid("write each variable as NAME or NAME=value, separated by commas"));
        }
        self.set.extend(value.map(Into::into).or_else(|| env::var_os(name)).map(|value| (name.into(), value)));
        Ok(())
    }

    /// What the job will see.
    pub fn value(&self, name: &str) -> Option<OsString> {
        self.set.iter().rfind(|(set, _)| set == name).map(|(_, value)| value.clone()).or_else(|| env::var_os(name))
    }

    /// Of two equal names the later wins.
    pub fn environment(&self) -> Vec<(OsString, OsString)> {
        let is_passed = |name: &OsStr| {
            let name = name.to_string_lossy();
            let is_kept = !self.is_bare || LOGIN_VARIABLES.contains(&&*name) || name.starts_with("SLURM_");
            is_kept && !self.except.iter().any(|it| *it == name)
        };
        let mut variables: Vec<_> = env::vars_os().filter(|(name, _)| is_passed(name)).collect();
        variables.extend(self.is_bare.then(|| ("PATH".into(), bare_path())));
        variables.extend(self.set.iter().map(|(name, value)| (name.into(), value.clone())));
        variables
    }
}

/// The folders of Peerq's commands stay, so that a script can still call them.
fn bare_path() -> OsString {
    let search = env::var_os("PATH").unwrap_or_default();
    let has_commands = |folder: &PathBuf| folder.join("sbatch").exists() || folder.join("peerq").is_file();
    let folders = env::split_paths(&search).filter(has_commands).chain(env::split_paths(STANDARD_PATH));
    env::join_paths(folders).unwrap_or_else(|_| STANDARD_PATH.into())
}
