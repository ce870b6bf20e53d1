//! After a mishap the cluster gets back to health and starts what fits, unaided. Until then, `status` names the cause.

use std::{thread, time::Instant};

use nix::sys::signal::Signal;
use peerq_chaos::{check::Job, real::lab};
use serde_json::Value;

use crate::{
    lab_life::in_a_lab_of,
    support::{AWAIT_GO, Cluster, NOBODY, Node, eventually, has_root, signal, until, until_equal},
};

/// More than a plan would try one by one.
const BACKLOG: usize = 2100;
const SUBMITTERS: usize = 20;

fn restart(node: &Node) {
    signal(node.pid(), Signal::SIGTERM);
    until("the daemon to exit", || !node.is_running());
    node.start();
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

fn problems(node: &Node) -> Vec<String> {
    list(&node.json(&["status"])["problems"]).map(|problem| problem["what"].as_str().unwrap().into()).collect()
}

fn await_full_health(cluster: &Cluster, ledgers: usize) {
    for node in &cluster.nodes {
        let voters = || Vec::from_iter(list(&node.json(&["status"])["ledgers"]).map(|it| list(&it["voters"]).count()));
        until_equal(voters, vec![cluster.nodes.len(); ledgers]);
        until_equal(|| problems(node), Vec::<String>::new());
    }
}

#[test]
fn idle_ledgers_get_their_voters_back_after_each_restart() {
    let cluster = Cluster::of(3);
    cluster.nodes.iter().for_each(|node| drop(node.submit(&["--hold"], "true")));
    await_full_health(&cluster, 3);
    for node in &cluster.nodes {
        restart(node);
        await_full_health(&cluster, 3);
    }
}

#[test]
fn a_job_that_ran_through_another_nodes_restart_is_retried_when_its_own_dies() {
    is_retried_after(|cluster, _| restart(&cluster[0]));
}

#[test]
fn a_job_that_an_outage_pinned_is_retried_when_its_node_dies_later() {
    is_retried_after(|cluster, id| {
        cluster[0].kill();
        until_equal(|| cluster[1].show(id)["pinned"].clone(), true);
        cluster[0].start();
    });
}

fn is_retried_after(mishap_on_a: impl FnOnce(&Cluster, &str)) {
    let cluster = Cluster::of(3);
    let id = cluster[0].submit(&["--on", "b,c", "--lease", "8s"], &format!("echo $PEERQ_NODE >> attempts; {AWAIT_GO}"));
    let runner = cluster.await_line("attempts");
    await_full_health(&cluster, 1);
    mishap_on_a(&cluster, &id);
    await_full_health(&cluster, 1);
    cluster.nodes.iter().for_each(|node| until_equal(|| node.show(&id)["pinned"].clone(), false));

    cluster.named(&runner).crash();
    cluster.write("go", "");
    assert_ne!(cluster.await_lines("attempts", 2)[1], runner);
    assert_eq!(cluster[0].finished(&id)["state"], "completed");
}

/// Each job has a time limit of its own, so no two are alike.
fn queue_a_backlog(node: &Node, options: &[&str]) {
    let submit = |minutes: usize| {
        node.command(&[&["submit", "--time", &format!("{minutes}m")], options, &["--", "true"]].concat())
    };
    thread::scope(|scope| {
        for first in 1..=SUBMITTERS {
            let commands = Vec::from_iter((first..=BACKLOG).step_by(SUBMITTERS).map(submit));
            scope.spawn(|| {
                for mut command in commands {
                    let output = command.output().unwrap();
                    assert!(output.status.success(), "{output:?}");
                }
            });
        }
    });
}

#[test]
fn a_backlog_for_a_busy_node_keeps_no_job_from_an_idle_one() {
    let mut cluster = Cluster::of(1);
    cluster.add("b", &[]);
    let busy = cluster[0].submit(&["--on", "a", "--cpus", "4"], AWAIT_GO);
    cluster[0].await_state(&busy, "running");
    queue_a_backlog(&cluster[0], &["--on", "a"]);
    cluster[0].submit(&[], "echo $PEERQ_NODE > later");
    assert_eq!(cluster.await_line("later"), "b");
}

#[test]
fn a_backlog_under_one_users_cap_keeps_no_other_user_waiting() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    cluster[0].run(&["set", "user", "root", "max_jobs=1"]).ok();
    let busy = cluster[0].submit(&[], AWAIT_GO);
    cluster[0].await_state(&busy, "running");
    queue_a_backlog(&cluster[0], &[]);
    // Fair share alone would put this job first in line.
    cluster[0].run_as(NOBODY, &["submit", "--priority=-1", "--", "sh", "-c", "echo ran > later"]).ok();
    cluster.await_line("later");
}

#[test]
fn a_dead_runners_job_is_retried_while_a_survivors_link_flaps() {
    const PERIOD_S: u64 = 12;
    const OUTAGE_S: std::ops::Range<u64> = 4..6;
    in_a_lab_of(3, |lab, nodes| {
        // No stretch between two outages is as long as the lease.
        nodes[0].queue(&Job { lease_s: PERIOD_S as u32, ..Job::new("train") }, &["b", "c"])?;
        let runner = if lab.witness.await_attempt("train", 1)?.machine == "b" { 1 } else { 2 };
        lab::until("three voters", || Ok(nodes[0].json(&["status"])?["ledgers"][0]["voters"][2].is_string()))?;
        lab[runner].crash()?;
        let (died, mut cut) = (Instant::now(), None);
        lab::until("a second attempt", || {
            cut = match (cut.take(), OUTAGE_S.contains(&(died.elapsed().as_secs() % PERIOD_S))) {
                (None, true) => Some(lab.switch.drop_link(0, 3 - runner)?),
                (Some(cut), false) => lab.switch.heal(cut).map(|()| None)?,
                (cut, _) => cut,
            };
            Ok(lab.witness.runs("train")?.len() > 1)
        })
    });
}

#[test]
fn a_job_of_two_nodes_starts_although_its_origin_has_no_link_to_one_of_them() {
    in_a_lab_of(5, |lab, nodes| {
        // This gives a its ledger while it still reaches everyone.
        nodes[0].await_ending(nodes[0].queue(&Job { beats: 0, ..Job::new("before") }, &[])?)?;
        let _cut = lab.switch.drop_link(0, 4)?;
        lab::until("a to notice", || Ok(nodes[0].json(&["status"])?["problems"][0].is_object()))?;
        let id = nodes[0].ask(&["submit", "--nodes", "2", "--on", "d,e", "--", "true"])?;
        assert_eq!(nodes[0].await_ending(id.trim().parse()?)?, "completed");
        Ok(())
    });
}

#[test]
fn while_forget_waits_for_a_member_that_is_off_status_names_that_member() {
    let mut cluster = Cluster::empty();
    ["north", "east", "south", "west"].into_iter().for_each(|name| cluster.add(name, &[]));
    let survivor = &cluster[0];
    let id = survivor.submit(&["--hold", "--on", "north"], "true");
    until_equal(|| survivor.json(&["status"])["ledgers"][0]["voters"].as_array().map(Vec::len), Some(3));
    let voters = survivor.json(&["status"])["ledgers"][0]["voters"].clone();
    let (gone, off): (Vec<&Node>, Vec<&Node>) =
        cluster.nodes[1..].iter().partition(|node| list(&voters).any(|voter| *voter == node.name));
    off.iter().chain(&gone).for_each(|node| node.crash());
    cluster.nodes[1..].iter().for_each(|node| survivor.await_node(&node.name, "down"));
    gone.iter().for_each(|node| drop(survivor.run(&["forget", &node.name]).ok()));

    let stall = eventually("a problem about the job", || problems(survivor).into_iter().find(|it| it.contains("job")));
    assert!(stall.contains(&off[0].name), "{stall}");
    off[0].start();
    survivor.run(&["release", &id]).ok();
    assert_eq!(survivor.finished(&id)["state"], "completed");
}

#[test]
fn status_check_fails_exactly_while_something_is_degraded() {
    let cluster = Cluster::of(3);
    let check = || cluster[0].run(&["status", "--check"]);
    until_equal(|| check().code, Some(0));
    cluster[2].kill();
    cluster[0].await_node("c", "down");
    let degraded = check();
    assert!(degraded.code == Some(1) && degraded.out.contains("Node c is down"), "{degraded:?}");
    assert_eq!(cluster[0].run(&["status", "--check", "--json"]).code, Some(1));
    cluster[0].run(&["status"]).ok();
    cluster[2].start();
    until_equal(|| check().code, Some(0));
}
