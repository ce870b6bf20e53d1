//! The audit log: as a table for people, and as named fields for JSON and CSV.

use peerq_model::{AuditRecord, text::listed};
use serde_json::{Value, json};

use super::{history::utc, jobs::local_time};
use crate::output::table::Table;

pub const FIELDS: [&str; 8] = ["time", "user", "uid", "node", "action", "jobs", "owner", "details"];

/// In the order of [`FIELDS`].
pub fn values(record: &AuditRecord) -> Vec<Value> {
    let AuditRecord { time, user, node, action, details, jobs, owner, .. } = record;
    let owner = json!(owner.as_ref().map(|owner| &owner.name));
    let jobs = jobs.iter().map(|job| job.0).collect();
    vec![json!(utc(*time)), json!(user.name), json!(user.uid), json!(node), json!(action), jobs, owner, json!(details)]
}

pub fn table(records: &[AuditRecord]) -> String {
    let mut table = Table::new(&["TIME", "USER", "NODE", "ACTION", "JOBS", "DETAILS"]);
    for AuditRecord { time, user, node, action, details, jobs, .. } in records {
        table.row([
            &local_time(time.0),
            &user.name,
            node,
            action,
            &listed(jobs.iter().map(ToString::to_string)),
            details,
        ]);
    }
    table.to_string()
}
