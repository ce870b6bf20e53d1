//! The names of a PBS job's output and error files, as Peerq's patterns.

use std::{
    env,
    path::{self, PathBuf},
};

use peerq_model::{CLUSTER_NAME, Dialect};

use crate::{compat::common::escape_pattern, spec::JobSpec};

#[derive(Default)]
pub struct Files {
    pub output: Option<String>,
    pub error: Option<String>,
    pub join: String,
    /// Torque puts `-INDEX` after every name, and PBS Pro `.INDEX` after its own.
    pub is_torque_array: bool,
    /// The job has an option that Torque lacks.
    pub is_openpbs: bool,
    /// The letters of `-k`.
    pub keep: String,
}

impl Files {
    /// A job of another dialect keeps that one's names, except those that are stated here.
    pub fn name(&self, spec: &mut JobSpec) {
        let is_wanted = |path: &Option<String>| path.is_some() || spec.request.dialect == Dialect::Pbs;
        let name =
            |path, letter| is_wanted(path).then(|| self.pattern(spec, path.as_deref().unwrap_or_default(), letter));
        let (output, error) = match &*self.join {
            "oe" => (name(&self.output, 'o'), None),
            "eo" => (name(&self.error, 'e'), None),
            _ => (name(&self.output, 'o'), name(&self.error, 'e')),
        };
        let request = &mut spec.request;
        request.output = output.map(Into::into).or(request.output.take());
        request.error = error.map(Into::into).or(request.error.take().filter(|_| self.join.len() < 2));
    }

    /// A relative path starts where the job was submitted, which need not be where it runs.
    fn pattern(&self, spec: &JobSpec, path: &str, letter: char) -> Vec<u8> {
        let is_host = |host: &str| !host.is_empty() && host.chars().all(|it| it.is_alphanumeric() || "-.".contains(it));
        // A file that is kept stays where the job starts, under its default name.
        let is_kept = self.keep.contains(letter) && !self.keep.contains('d');
        let (path, is_at_home) = match path.split_once(':').filter(|(host, _)| is_host(host)) {
            _ if is_kept => ("", true),
            Some((_, rest)) => (rest, true),
            None => (path, false),
        };
        let mut pattern = expand(spec, path);
        let base = if is_at_home { env::home_dir().unwrap_or_default() } else { PathBuf::new() };
        if path.is_empty() || pattern.ends_with('/') || base.join(&pattern).is_dir() {
            let slash = if pattern.is_empty() || pattern.ends_with('/') { "" } else { "/" };
            let index = if spec.request.array.is_some() && !self.is_torque_array { ".%a" } else { "" };
            pattern += &match self.is_openpbs && !path.is_empty() {
                true => format!("{slash}{}.{}", id_pattern(spec), if letter == 'o' { "OU" } else { "ER" }),
                false => format!("{slash}%x.{letter}%A{index}"),
            };
        }
        if self.is_torque_array && !pattern.contains("%a") && !pattern.starts_with("/dev/") {
            pattern += "-%a";
        }
        match path::absolute(base.join(".")) {
            Ok(here) if !pattern.starts_with('/') => [escape_pattern(&here.join("")), pattern.into()].concat(),
            _ => pattern.into(),
        }
    }
}

fn id_pattern(spec: &JobSpec) -> String {
    format!("%A{}.{CLUSTER_NAME}", if spec.request.array.is_some() { "[%a]" } else { "" })
}

/// Torque expands the job's variables. One that is not set stays as it is written.
fn expand(spec: &JobSpec, path: &str) -> String {
    let path = path.replace('%', "%%").replace("^array_index^", "%a");
    let mut parts = path.split('$');
    let mut pattern = parts.next().unwrap_or_default().to_string();
    for part in parts {
        let bare = part.split_at(part.find(|it: char| !it.is_ascii_alphanumeric() && it != '_').unwrap_or(part.len()));
        let (name, rest) = part.strip_prefix('{').and_then(|inner| inner.split_once('}')).unwrap_or(bare);
        let value = match name {
            "PBS_JOBID" => Some(id_pattern(spec)),
            "PBS_JOBNAME" => Some("%x".into()),
            "PBS_ARRAYID" | "PBS_ARRAY_INDEX" => Some("%a".into()),
            "PBS_O_WORKDIR" => Some(".".into()),
            "" => None,
            _ => spec.export.value(name).map(|value| value.to_string_lossy().replace('%', "%%")),
        };
        pattern += &value.map_or_else(|| format!("${part}"), |value| value + rest);
    }
    pattern
}
