//! A fixed slice of `peerq-chaos real`, and proof that its faults bite and its checker sees.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use peerq_chaos::{
    check::{FaultKind, History, Job, Reply, Rule, Submit, check},
    real::{
        Trial,
        lab::{CORES, Lab, Role, now, until},
        run,
    },
};

use crate::support::{BINARY, skip};

pub fn binary() -> &'static Path {
    Path::new(BINARY)
}

pub fn can_build_a_lab() -> bool {
    Lab::lack().inspect(|lack| skip(lack)).is_none()
}

#[test]
fn the_promises_hold_through_every_kind_of_fault() -> Result<()> {
    if !can_build_a_lab() {
        return Ok(());
    }
    let report = run(binary(), Trial { seed: 1, faults: 20, machines: 5 }, |_| {})?;
    let out = Path::new(env!("CARGO_TARGET_TMPDIR")).join("real-faults");
    report.save(&out)?;
    assert!(report.has_passed(), "{report}\nsee {}", out.display());
    let History { faults, runs, accounts, .. } = &report.history;
    assert!(FaultKind::ALL.iter().all(|&kind| faults.iter().any(|fault| fault.kind == kind)), "{report}");
    assert!(runs.iter().any(|run| run.attempt > 1 && !run.gpus.is_empty()), "no fault met a GPU job:\n{report}");
    assert_eq!(accounts.len(), 5 + 3 + 4, "all nodes are asked, then all but two, and then all but a forgotten one");
    Ok(())
}

/// No promise covers a machine whose daemon and supervisor are both stopped, and so it gives a true overlap.
#[test]
fn the_checker_sees_a_real_overlap() -> Result<()> {
    if !can_build_a_lab() {
        return Ok(());
    }
    let mut lab = Lab::build(binary(), 3)?;
    lab.found()?;
    let (job, sent) = (Job { lease_s: 5, ..Job::new("twice") }, now());
    let reply = Reply::Acknowledged(lab[0].client.queue(&job, &[])?);
    let first = lab.witness.await_attempt("twice", 1)?;
    let runner = lab.machines.iter().find(|machine| machine.client.name == first.machine).unwrap();
    for pid in [runner.pid(Role::Daemon)?, runner.pid(Role::Supervisor)?] {
        kill(pid, Signal::SIGSTOP)?;
    }
    let second = lab.witness.await_attempt("twice", 2)?;
    until("the first attempt to beat again", || Ok(lab.witness.runs("twice")?[0].last() > second.first()))?;

    let submits = vec![Submit { job, machine: "a".into(), sent, reply }];
    let history = History { cores: CORES, submits, runs: lab.witness.all_runs()?, ..History::default() };
    assert!(check(&history).iter().any(|violation| violation.rule == Rule::NoOverlap), "{history:?}");
    Ok(())
}

#[test]
fn a_power_cut_keeps_only_what_was_synced() -> Result<()> {
    if !can_build_a_lab() {
        return Ok(());
    }
    let mut lab = Lab::build(binary(), 1)?;
    lab.found()?;
    let path = lab[0].disk.mount.join("note");
    let mut note = File::create(&path)?;
    note.write_all(b"synced")?;
    note.sync_all()?;
    note.write_all(b", and not")?;
    lab[0].cut_power()?;
    assert_eq!(fs::read_to_string(path)?, "synced");
    Ok(())
}

#[test]
fn a_clock_jump_reaches_a_running_daemon_and_not_its_jobs() -> Result<()> {
    if !can_build_a_lab() {
        return Ok(());
    }
    const DAY_MS: u64 = 86_400_000;
    let mut lab = Lab::build(binary(), 1)?;
    lab[0].has_false_clock = true;
    lab.found()?;
    let before = now();
    lab[0].set_clock(-2 * 86_400)?;
    let id = lab[0].client.queue(&Job::new("honest"), &[])?;
    let submitted_ms = lab[0].client.json(&["show", &id.to_string()])?["submitted_ms"].as_u64().unwrap();
    assert!(submitted_ms + DAY_MS < before / 1000);
    let began = lab.witness.await_attempt("honest", 1)?.first();
    assert!((before..now()).contains(&began));
    Ok(())
}

#[test]
fn a_clock_that_jumps_past_the_retention_hides_and_deletes_no_record() -> Result<()> {
    if !can_build_a_lab() {
        return Ok(());
    }
    let mut lab = Lab::build(binary(), 3)?;
    lab[0].has_false_clock = true;
    lab.found()?;
    let id = lab[1].client.queue(&Job { beats: 1, ..Job::new("remembered") }, &[])?;
    lab[1].client.await_ending(id)?;
    let has_it = |lab: &Lab| lab[0].client.json(&["history"]).is_ok_and(|it| it["attempts"][0].is_object());
    until("the record", || Ok(has_it(&lab)))?;
    lab[0].shut_down()?;
    lab[0].set_clock(500 * 86_400)?;
    lab[0].boot()?;
    until("the record, in spite of the clock", || Ok(has_it(&lab)))?;
    (1..3).try_for_each(|machine| lab[machine].crash())?;
    until("the record, with no other copy", || Ok(has_it(&lab)))?;

    // A longer retention fixes what has expired so far, for every node.
    lab[0].shut_down()?;
    lab[0].boot()?;
    until("the node to answer", || Ok(lab[0].client.ask(&["nodes"]).is_ok()))?;
    let lengthen = |lab: &Lab| lab[0].client.ask(&["set", "retention", "401d"]);
    let refusal = format!("{:#}", lengthen(&lab).unwrap_err());
    assert!(refusal.contains("cannot tell which records have expired"), "{refusal}");
    lab[1].boot()?;
    until("the longer retention", || Ok(lengthen(&lab).is_ok()))?;
    until("the record, after the change", || Ok(has_it(&lab)))
}

#[test]
fn a_clock_that_falls_behind_by_more_than_the_retention_loses_no_record() -> Result<()> {
    if !can_build_a_lab() {
        return Ok(());
    }
    let mut lab = Lab::build(binary(), 3)?;
    lab[0].has_false_clock = true;
    lab.found()?;
    lab[0].shut_down()?;
    lab[0].set_clock(-500 * 86_400)?;
    lab[0].boot()?;
    let (client, job) = (&lab[0].client, Job { beats: 1, ..Job::new("remembered") });
    until("a job of that node in the history", || {
        client.await_ending(client.queue(&job, &[&client.name])?)?;
        Ok(lab[1].client.json(&["history"]).is_ok_and(|it| it["attempts"][0].is_object()))
    })
}
