//! The JSON of Slurm's commands. It is also what `--yaml` prints, since JSON is YAML.

mod accounting;
mod nodes;
mod queue;
mod tree;

use std::io::{self, Write};

use peerq_model::CLUSTER_NAME;
use serde_json::{Value, json};

use self::tree::number;
pub use self::{
    accounting::recorded_job,
    nodes::{node, node_group, partition},
    queue::{queued_job, running_step},
};
use super::job_fields::now_ms;
use crate::{client::USER_NAME, compat::common::SLURM_RELEASE};

/// The version of Slurm's schema that these follow.
const DATA_PARSER: &str = "data_parser/v0.0.45";

/// A whole document, whose list has this name. Its items are written as they are made, as there may be a million.
pub fn print(out: &mut impl Write, key: &str, items: impl IntoIterator<Item = Value>) -> io::Result<()> {
    write!(out, "{{\n\"{key}\": [")?;
    for (place, item) in items.into_iter().enumerate() {
        out.write_all(if place == 0 { b"\n" } else { b",\n" })?;
        serde_json::to_writer_pretty(&mut *out, &item)?;
    }
    let version = Vec::from_iter(SLURM_RELEASE.split('.'));
    let command = Vec::from_iter(std::env::args_os().map(|word| word.to_string_lossy().into_owned()));
    let meta = json!({
        "plugin": { "type": "", "name": "", "data_parser": DATA_PARSER, "accounting_storage": "" },
        "client": { "source": "", "user": *USER_NAME, "group": "" },
        "command": command,
        "slurm": {
            "version": { "major": version[0], "minor": version[1], "micro": version[2] },
            "release": SLURM_RELEASE,
            "cluster": CLUSTER_NAME,
        },
    });
    let now = number(now_ms() / 1000);
    writeln!(out, "\n],\n\"last_update\": {now},\n\"meta\": {meta:#},\n\"errors\": [],\n\"warnings\": []\n}}")
}
