//! The names of a PBS job's output and error files, as Peerq's patterns.

use std::{env, path::Path};

use peerq_model::{CLUSTER_NAME, Dialect};

use crate::{compat::common::escape_pattern, spec::JobSpec};

#[derive(Default)]
pub struct Files {
    pub output: Option<String>,
    pub error: Option<String>,
    pub join: String,
    /// Torque puts `-INDEX` after every name, and PBS Pro `.INDEX` after its own.
    pub is_torque_array: bool,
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
        let path = path
            .split_once(':')
            .filter(|(host, rest)| !host.contains('/') && rest.starts_with('/'))
            .map_or(path, |it| it.1);
        let mut pattern = expand(spec, path);
        if path.is_empty() || pattern.ends_with('/') || Path::new(&pattern).is_dir() {
            let slash = if pattern.is_empty() || pattern.ends_with('/') { "" } else { "/" };
            let index = if spec.request.array.is_some() && !self.is_torque_array { ".%a" } else { "" };
            pattern += &format!("{slash}%x.{letter}%A{index}");
        }
        if self.is_torque_array && !pattern.contains("%a") && !pattern.starts_with("/dev/") {
            pattern += "-%a";
        }
        match env::current_dir() {
            Ok(here) if !pattern.starts_with('/') => [escape_pattern(&here.join("")), pattern.into()].concat(),
            _ => pattern.into(),
        }
    }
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
            "PBS_JOBID" if spec.request.array.is_some() => Some(format!("%A[%a].{CLUSTER_NAME}")),
            "PBS_JOBID" => Some(format!("%A.{CLUSTER_NAME}")),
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
