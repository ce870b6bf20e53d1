//! What happens to a lab in an ordinary year, on machines with their own networks, disks and power switches.

use std::thread;

use anyhow::Result;
use peerq_chaos::{
    check::{Job, Reply, SECOND},
    real::lab::{CORES, Client, Lab, eventually, now, until},
};

use crate::real_faults::{binary, can_build_a_lab};

/// The steward waits this much longer than a lease before it calls an attempt lost.
const MARGIN_S: u32 = 3;

pub fn in_a_lab_of(size: usize, story: impl FnOnce(&mut Lab, &[Client]) -> Result<()>) {
    in_a_lab(size, |_| {}, story);
}

pub fn in_a_lab(size: usize, equip: impl FnOnce(&mut Lab), story: impl FnOnce(&mut Lab, &[Client]) -> Result<()>) {
    if can_build_a_lab() {
        let mut lab = Lab::build(binary(), size).unwrap();
        equip(&mut lab);
        lab.found().unwrap();
        let clients = lab.clients();
        story(&mut lab, &clients).unwrap();
    }
}

/// A job that is running, and goes on until the test lets it finish.
struct Running {
    job: Job,
    id: u64,
}

impl Running {
    fn start(lab: &Lab, origin: &Client, runner: &str, lease_s: u32) -> Result<Self> {
        let job = Job { lease_s, ..Job::new(&format!("from-{}-on-{runner}", origin.name)) };
        let id = origin.queue(&job, &[runner])?;
        lab.witness.await_attempt(&job.label, 1)?;
        Ok(Self { job, id })
    }

    /// Returns once the first attempt has beaten so late that, had nothing kept it alive, it would have been retried.
    fn outlasts_its_lease(&self, lab: &Lab, since: u64) -> Result<()> {
        let expiry = since + u64::from(self.job.lease_s + MARGIN_S + 1) * SECOND;
        until(&format!("{} to go on", self.job.label), || Ok(lab.witness.runs(&self.job.label)?[0].last() > expiry))
    }

    fn completes_in_one_attempt(&self, lab: &Lab, watchers: &[Client]) -> Result<()> {
        lab.witness.finish(&self.job.label)?;
        all_see_completed(watchers, self.id)?;
        let runs = lab.witness.runs(&self.job.label)?;
        assert!(matches!(&runs[..], [only] if only.is_done), "{runs:?}");
        Ok(())
    }
}

fn brief(label: &str) -> Job {
    Job { beats: 1, ..Job::new(label) }
}

fn all_see_completed(watchers: &[Client], id: u64) -> Result<()> {
    for watcher in watchers {
        assert_eq!(watcher.await_ending(id)?, "completed", "as {} sees job {id}", watcher.name);
    }
    Ok(())
}

fn await_status(client: &Client, words: &str) -> Result<String> {
    let what = format!("the status of {} to say {words:?}", client.name);
    eventually(&what, || Ok(Some(client.ask(&["status"])?).filter(|status| status.contains(words))))
}

#[test]
fn of_two_nodes_either_reboots_and_the_others_jobs_go_on() {
    for (rebooted, other) in [(0, 1), (1, 0)] {
        in_a_lab_of(2, |lab, nodes| {
            let jobs = nodes.iter().map(|origin| Running::start(lab, origin, &nodes[other].name, 3));
            let jobs = jobs.collect::<Result<Vec<_>>>()?;
            if rebooted == 0 { lab[rebooted].cut_power() } else { lab[rebooted].shut_down() }?;
            let went = now();
            jobs.iter().try_for_each(|job| job.outlasts_its_lease(lab, went))?;
            lab[rebooted].boot()?;
            lab.await_all_up()?;
            jobs.iter().try_for_each(|job| job.completes_in_one_attempt(lab, nodes))
        });
    }
}

#[test]
fn three_of_five_are_shut_down_for_the_night_and_the_jobs_on_the_other_two_go_on() {
    in_a_lab_of(5, |lab, nodes| {
        let (desktop_job, server_job) =
            (Running::start(lab, &nodes[4], "a", 8)?, Running::start(lab, &nodes[0], "b", 8)?);
        let needs_a_whole_node = nodes[3].queue(&Job { cores: CORES, ..brief("queued") }, &["a"])?;
        thread::scope(|scope| {
            let desktops = Vec::from_iter(lab.machines[2..].iter_mut().map(|it| scope.spawn(|| it.shut_down())));
            desktops.into_iter().try_for_each(|desktop| desktop.join().unwrap())
        })?;
        let evening = now();
        desktop_job.outlasts_its_lease(lab, evening)?;
        server_job.outlasts_its_lease(lab, evening)?;
        desktop_job.completes_in_one_attempt(lab, &nodes[..2])?;
        all_see_completed(&nodes[..2], needs_a_whole_node)?;

        lab.machines[2..].iter_mut().try_for_each(|desktop| desktop.boot())?;
        server_job.completes_in_one_attempt(lab, nodes)?;
        all_see_completed(nodes, needs_a_whole_node)
    });
}

#[test]
fn the_switch_reboots_for_less_than_a_lease_and_nothing_is_restarted() {
    in_a_lab_of(3, |lab, nodes| {
        let jobs = nodes.iter().zip(["b", "c", "a"]).map(|(origin, runner)| Running::start(lab, origin, runner, 20));
        let jobs = jobs.collect::<Result<Vec<_>>>()?;
        lab.machines.iter().try_for_each(|machine| machine.set_plugged(false))?;
        let went = now();
        for node in nodes {
            until("a node to find itself alone", || Ok(node.nodes_in("down")?.len() == 2))?;
        }
        lab.machines.iter().try_for_each(|machine| machine.set_plugged(true))?;
        jobs.iter().try_for_each(|job| job.outlasts_its_lease(lab, went))?;
        jobs.iter().try_for_each(|job| job.completes_in_one_attempt(lab, nodes))
    });
}

#[test]
fn a_laptop_submits_and_closes_and_its_jobs_run() {
    let with_a_laptop = |lab: &mut Lab| lab[3].options.push("--part-time".into());
    in_a_lab(4, with_a_laptop, |lab, nodes| {
        let sweep = Job { array: Some(7), cores: CORES, ..Job::new("sweep") };
        let id = nodes[3].queue(&sweep, &["a", "b", "c"])?;
        lab[3].halt()?;
        lab[3].set_plugged(false)?;
        lab.witness.finish("sweep")?;
        all_see_completed(&nodes[..3], id)?;
        let mut done = Vec::from_iter(lab.witness.runs("sweep")?.iter().filter(|run| run.is_done).map(|run| run.task));
        done.sort_unstable();
        assert_eq!(done, Vec::from_iter(sweep.tasks()));

        lab[3].resume()?;
        lab[3].set_plugged(true)?;
        all_see_completed(nodes, id)
    });
}

#[test]
fn a_node_is_reinstalled_under_its_old_name() {
    in_a_lab_of(3, |lab, nodes| {
        let Running { job, id } = Running::start(lab, &nodes[2], "c", 5)?;
        lab[2].cut_power()?;
        lab[2].wipe()?;
        for node in &nodes[..2] {
            until("c to be shown down", || Ok(node.nodes_in("down")? == ["c"]))?;
        }
        lab[2].options = vec!["--join".into(), nodes[0].ask(&["invite"])?.trim().into()];
        lab[2].boot()?;
        lab[2].await_answer()?;
        for node in nodes {
            until("one c, which is up", || Ok(node.nodes_in("up")?.len() == 3 && node.nodes_in("down")?.is_empty()))?;
        }
        assert_eq!(lab.witness.await_attempt(&job.label, 2)?.machine, "c");
        lab.witness.finish(&job.label)?;
        all_see_completed(nodes, id)?;
        let next = nodes[2].queue(&brief("next"), &["c"])?;
        assert_ne!(next, id);
        all_see_completed(nodes, next)
    });
}

#[test]
fn both_sides_of_a_partition_accept_and_run_new_jobs() {
    in_a_lab_of(5, |lab, nodes| {
        // Each node then has a ledger with keepers on the far side.
        for node in nodes {
            all_see_completed(nodes, node.queue(&brief(&format!("before-{}", node.name)), &[])?)?;
        }
        let cut = lab.switch.part(&[0, 1], &[2, 3, 4])?;
        let mut ids = Vec::new();
        for side in [&nodes[..2], &nodes[2..]] {
            for node in side {
                let label = format!("during-{}", node.name);
                ids.push(node.queue(&brief(&label), &[])?);
                all_see_completed(side, ids[ids.len() - 1])?;
                let runner = lab.witness.await_attempt(&label, 1)?.machine;
                assert!(side.iter().any(|node| node.name == runner));
            }
        }
        assert!(!nodes[0].states()?.contains_key("during-e"), "the partition leaks");
        lab.switch.heal(cut)?;
        ids.into_iter().try_for_each(|id| all_see_completed(nodes, id))
    });
}

#[test]
fn a_cut_off_runners_job_is_frozen_before_it_is_retried_elsewhere() {
    in_a_lab_of(3, |lab, nodes| {
        let id = nodes[0].queue(&Job { lease_s: 4, ..Job::new("train") }, &[])?;
        let runner = lab.witness.await_attempt("train", 1)?.machine;
        let (alone, rest): (Vec<usize>, Vec<usize>) = (0..3).partition(|&place| nodes[place].name == runner);
        let cut = lab.switch.part(&alone, &rest)?;
        assert_ne!(lab.witness.await_attempt("train", 2)?.machine, runner);
        await_status(&nodes[alone[0]], "This node has frozen 1 job")?;

        lab.switch.heal(cut)?;
        until("the frozen attempt to be killed", || {
            Ok(!nodes[alone[0]].ask(&["status"])?.contains("This node has frozen"))
        })?;
        lab.witness.finish("train")?;
        all_see_completed(nodes, id)?;
        let runs = lab.witness.runs("train")?;
        assert!(runs[0].last() < runs[1].first() && !runs[0].is_done, "{runs:?}");
        Ok(())
    });
}

#[test]
fn a_frozen_job_thaws_and_goes_on_when_its_lease_is_regained() {
    in_a_lab_of(3, |lab, nodes| {
        let running = Running::start(lab, &nodes[0], "b", 6)?;
        let last_beat = |lab: &Lab| Ok::<_, anyhow::Error>(lab.witness.runs(&running.job.label)?[0].last());
        // With every node alone, no majority can call the attempt lost.
        let cuts = [lab.switch.part(&[0], &[1, 2])?, lab.switch.part(&[1], &[2])?];
        await_status(&nodes[1], "This node has frozen")?;
        until("the job to stand still for longer than its lease", || Ok(last_beat(lab)? + 7 * SECOND < now()))?;

        let healed = now();
        cuts.into_iter().try_for_each(|cut| lab.switch.heal(cut))?;
        until("the job to beat again", || Ok(last_beat(lab)? > healed))?;
        running.completes_in_one_attempt(lab, nodes)
    });
}

#[test]
fn a_node_with_a_full_disk_acknowledges_nothing_spares_its_jobs_says_so_and_recovers() {
    let fill = |lab: &Lab| {
        lab[1].disk.fill()?;
        // The store goes on in the blocks that it has, until it is given something to keep that they cannot hold.
        let long = "x".repeat(1000);
        let submit =
            ["submit", "--hold", "--name", &long, "--comment", &long, "--output", &long.repeat(4), "--", "true"];
        (0..100).try_for_each(|_| lab[0].client.ask(&submit).map(drop))
    };
    with_a_bad_disk_on_b(fill, |lab| lab[1].disk.make_room());
}

#[test]
fn a_node_whose_writes_fail_does_as_one_with_a_full_disk() {
    with_a_bad_disk_on_b(|lab| lab[1].set_disk_failing(true), |lab| lab[1].set_disk_failing(false));
}

fn with_a_bad_disk_on_b(spoil: fn(&Lab) -> Result<()>, mend: fn(&Lab) -> Result<()>) {
    in_a_lab_of(3, |lab, nodes| {
        let running = Running::start(lab, &nodes[1], "b", 8)?;
        spoil(lab)?;
        // This makes b write, and so notice. Should it find room after all, it must keep the job.
        let first = nodes[1].submit(&brief("first"), &["a"])?;
        running.outlasts_its_lease(lab, now())?;
        for node in nodes {
            assert!(await_status(node, "b is read-only")?.contains("make room on the disk"));
        }
        let waiting = nodes[0].queue(&brief("waiting"), &["b"])?;
        let Reply::Refused(cause) = nodes[1].submit(&brief("refused"), &[])? else { panic!("b took a job") };
        assert!(cause.contains("cannot write its store") && cause.contains("make room"), "{cause}");
        all_see_completed(&nodes[..1], nodes[0].queue(&brief("elsewhere"), &[])?)?;
        assert!(lab.witness.runs("waiting")?.is_empty());

        mend(lab)?;
        lab.await_all_up()?;
        all_see_completed(nodes, waiting)?;
        all_see_completed(nodes, nodes[1].queue(&brief("after"), &["b"])?)?;
        if let Reply::Acknowledged(id) = first {
            all_see_completed(nodes, id)?;
        }
        assert!(!nodes[1].states()?.contains_key("refused"));
        running.completes_in_one_attempt(lab, nodes)
    });
}
