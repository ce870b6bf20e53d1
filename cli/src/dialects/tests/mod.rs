//! The readers of directives, without a node.

mod manuals;
mod properties;
mod table;

use serde_json::Value;

use super::read_directives;
use crate::spec::{JobSpec, Work};

fn work(script: impl Into<Vec<u8>>) -> Work {
    let script = peerq_api::text::normalize(script.into());
    Work { name: "job.sh".into(), source: "job.sh".into(), script: Some(script), words: Vec::new() }
}

/// A script with one directive for each part that ` ; ` sets off.
fn script(mark: &str, directives: &str) -> String {
    format!("#!/bin/sh\n{mark} {}\ntrue\n", directives.replace(" ; ", &format!("\n{mark} ")))
}

#[track_caller]
fn spec(script: &str) -> JobSpec {
    read_directives(&work(script)).unwrap_or_else(|error| panic!("{script}{error}"))
}

/// The dry run's keys that have a value, as `key=value` words.
fn reading(script: impl Into<Vec<u8>>) -> Result<String, String> {
    let work = work(script);
    let understood = read_directives(&work).and_then(|spec| spec.understood(&work)).map_err(|it| it.to_string())?;
    let stated = understood.as_object().unwrap().iter().filter(|(_, value)| !value.is_null() && *value != "job.sh");
    let text = |value: &Value| value.as_str().map_or(value.to_string(), Into::into);
    let mut words: Vec<_> = stated.map(|(key, value)| format!("{key}={}", text(value))).collect();
    words.sort();
    Ok(words.join(" "))
}
