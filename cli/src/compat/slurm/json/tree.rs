//! Objects that are written as lists of paths, and Slurm's forms for numbers and exit codes.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

/// An object. A path such as `time.start` names a key of an inner one.
pub struct Tree(Value);

impl Tree {
    pub fn of(values: impl IntoIterator<Item = (&'static str, Value)>) -> Self {
        let mut tree = Self(json!({}));
        values.into_iter().for_each(|(path, value)| tree.set(path, value));
        tree
    }

    /// Gives one value to many paths, which spaces separate. Clients index the keys of what Peerq does not have too.
    pub fn fill(mut self, value: impl Into<Value>, paths: &str) -> Self {
        let value = value.into();
        paths.split_whitespace().for_each(|path| self.set(path, value.clone()));
        self
    }

    pub fn done(self) -> Value {
        self.0
    }

    fn set(&mut self, path: &str, value: Value) {
        *path.split('.').fold(&mut self.0, |inner, key| &mut inner[key]) = value;
    }
}

/// A number that in Slurm could also be unset or infinite.
pub fn number(value: impl Into<Value>) -> Value {
    json!({ "set": true, "infinite": false, "number": value.into() })
}

pub fn unset() -> Value {
    json!({ "set": false, "infinite": false, "number": 0 })
}

pub fn infinite() -> Value {
    json!({ "set": false, "infinite": true, "number": 0 })
}

pub fn optional(value: Option<impl Into<Value>>) -> Value {
    value.map_or_else(unset, number)
}

/// Zero if it is unknown.
pub fn epoch_s(ms: Option<u64>) -> u64 {
    ms.unwrap_or(0) / 1000
}

pub fn limit_minutes(seconds: Option<u64>) -> Value {
    seconds.map_or_else(infinite, |seconds| number(seconds.div_ceil(60)))
}

pub fn text(value: Option<impl ToString>) -> Value {
    value.map(|value| value.to_string()).unwrap_or_default().into()
}

pub fn exit_code((status, signal): (i32, i32)) -> Value {
    let name = Signal::try_from(signal).map_or("", |signal| signal.as_str().trim_start_matches("SIG"));
    let (word, status, signal) = match (status, signal) {
        (0, 0) => ("SUCCESS", number(0), unset()),
        (_, 0) => ("ERROR", number(status), unset()),
        _ => ("SIGNALED", unset(), number(signal)),
    };
    json!({ "status": [word], "return_code": status, "signal": { "id": signal, "name": name } })
}
