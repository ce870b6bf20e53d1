//! That the cluster remembers what happened, once, whichever node is asked.

use std::collections::{BTreeMap, BTreeSet};

use super::{Account, History, Row, Rule, Violation, rules::grouped};

/// Sums are printed to a millionth of an hour, and two nodes may add in different orders.
const ROUNDING: f64 = 1e-5;

pub(super) fn violations(history: &History) -> impl Iterator<Item = Violation> {
    history.accounts.iter().flat_map(|account| {
        let first = &history.accounts[0];
        let records = wrong_rows(history, account).into_iter().chain(other_rows(first, account));
        let usage = wrong_usage(first, account).map(|what| (Rule::SameUsage, what));
        records.map(|what| (Rule::OneRecord, what)).chain(usage).map(|(rule, what)| Violation {
            rule,
            at: account.heard,
            what: format!("{}, {} {what}", account.when, account.machine),
        })
    })
}

fn wrong_rows(history: &History, account: &Account) -> Vec<String> {
    let attempts = grouped(account.rows.iter().map(|row| ((row.id, row.task.unwrap_or(0), row.attempt), row)));
    let repeated = attempts.values().filter(|rows| rows.len() > 1);
    let mut wrong = Vec::from_iter(repeated.map(|rows| format!("listed {} records of {:?}", rows.len(), rows[0])));
    for run in &history.runs {
        let row = attempts.get(&(run.id, run.task, run.attempt)).map(|rows| rows[0]);
        let is_true = |row: &Row| {
            row.name == run.label
                && row.node.as_ref() == Some(&run.machine)
                && (run.is_done || row.state != "completed")
        };
        if !row.is_some_and(is_true) {
            wrong.push(format!("listed {row:?} for {run}"));
        }
    }
    let jobs = grouped(account.rows.iter().map(|row| (&row.name, row)));
    let endings = BTreeMap::from_iter(history.answers.iter().map(|answer| (&answer.label, &answer.state)));
    for job in history.submits.iter().map(|submit| &submit.job) {
        let Some(&state) = endings.get(&job.label) else { continue };
        let rows = jobs.get(&job.label).map_or(&[][..], Vec::as_slice);
        let ids = BTreeSet::from_iter(rows.iter().map(|row| row.id));
        let has_completed = |task| rows.iter().any(|row| row.task.unwrap_or(0) == task && row.state == "completed");
        if ids.len() != 1 || (state == "completed") != job.tasks().all(has_completed) {
            wrong.push(format!("listed {rows:?} for {}, which is {state}", job.label));
        }
    }
    wrong
}

fn other_rows(first: &Account, account: &Account) -> Option<String> {
    let [theirs, own] = [first, account].map(|it| BTreeSet::from_iter(&it.rows));
    let row = theirs.symmetric_difference(&own).next()?;
    Some(format!("differed about {row:?} from {} {}", first.machine, first.when))
}

fn wrong_usage(first: &Account, account: &Account) -> Option<String> {
    let attempts = account.rows.iter().filter(|row| row.node.is_some()).count();
    let is_near = |field: &str, sum: f64| account.usage.get(field).is_some_and(|own| (own - sum).abs() < ROUNDING);
    let is_right = is_near("attempts", attempts as f64) && first.usage.iter().all(|(field, sum)| is_near(field, *sum));
    (!is_right).then(|| {
        format!("gave {:?} for {attempts} attempts, and {} gave {:?}", account.usage, first.machine, first.usage)
    })
}
