//! The readers of directives, without a node.

mod directives;
mod option_tables;
mod properties;

use serde_json::Value;

use super::read_directives;
use crate::spec::{JobSpec, Program};

fn program(script: impl Into<Vec<u8>>) -> Program {
    let script = peerq_api::text::normalize(script.into());
    Program { name: "job.sh".into(), source: "job.sh".into(), script: Some(script), path: None, words: Vec::new() }
}

/// A script with one directive for each part that ` ; ` sets off.
fn script(mark: &str, directives: &str) -> String {
    format!("#!/bin/sh\n{mark} {}\ntrue\n", directives.replace(" ; ", &format!("\n{mark} ")))
}

#[track_caller]
fn spec(script: &str) -> JobSpec {
    read_directives(&program(script)).unwrap_or_else(|error| panic!("{script}{error}"))
}

/// The dry run's keys that have a value, as `key=value` words.
fn summary_of(script: impl Into<Vec<u8>>) -> peerq_model::Result<String> {
    let program = program(script);
    let summary = read_directives(&program).and_then(|spec| spec.summary(&program))?;
    let stated = summary.as_object().unwrap().iter().filter(|(_, value)| !value.is_null() && *value != "job.sh");
    let text = |value: &Value| value.as_str().map_or(value.to_string(), Into::into);
    let mut words: Vec<_> = stated.map(|(key, value)| format!("{key}={}", text(value))).collect();
    words.sort();
    Ok(words.join(" "))
}
