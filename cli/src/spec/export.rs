//! Which of the submitter's variables a job gets.

use std::{
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStringExt,
    path::PathBuf,
};

use peerq_model::{Error, Result};

/// Even the barest environment keeps these, which a login shell needs too.
const LOGIN_VARIABLES: [&str; 4] = ["HOME", "USER", "LOGNAME", "SHELL"];
const STANDARD_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Default)]
pub struct Export {
    /// Passes on only what is in `set`.
    pub is_bare: bool,
    /// What a login on the job's node sets lies beneath the rest.
    pub has_login: bool,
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
        variables.extend((self.is_bare && !self.has_login).then(|| ("PATH".into(), bare_path())));
        variables.extend(self.set.iter().map(|(name, value)| (name.into(), value.clone())));
        variables
    }

    /// As in [`peerq_model::Inherited`].
    pub fn login_path(&self) -> Option<Vec<u8>> {
        self.has_login.then(|| env::join_paths(command_folders()).unwrap_or_default().into_vec())
    }
}

fn bare_path() -> OsString {
    env::join_paths(command_folders().into_iter().chain(env::split_paths(STANDARD_PATH)))
        .unwrap_or_else(|_| STANDARD_PATH.into())
}

/// The folders of Peerq's commands stay, so that a script can still call them.
fn command_folders() -> Vec<PathBuf> {
    let has_commands = |folder: &PathBuf| folder.join("sbatch").exists() || folder.join("peerq").is_file();
    let is_standard = |folder: &PathBuf| env::split_paths(STANDARD_PATH).any(|it| it == *folder);
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .filter(|it| has_commands(it) && !is_standard(it))
        .collect()
}
