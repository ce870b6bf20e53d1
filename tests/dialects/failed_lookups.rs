//! A request about a job that is denied or goes unanswered is reported as that, and never as an unknown job.

use std::os::unix::process::CommandExt;

use crate::support::{Cluster, Node, Outcome, has_root};

/// Each way to look a job up, with the exit status and the message that it has for an unknown job.
const LOOKUPS: [(&str, i32, &str); 12] = [
    ("squeue -j ID", 1, "Invalid job id specified"),
    ("scontrol show job ID", 1, "Invalid job id specified"),
    ("sacct -n -j ID", 0, "there is no job 991"),
    ("sstat -n -j ID", 0, "No steps running"),
    ("seff ID", 1, "Job not found"),
    ("scancel -Q ID", 0, ""),
    ("scancel --me ID", 0, ""),
    ("qstat ID", 153, "Unknown Job Id"),
    ("qstat -t ID", 153, "Unknown Job Id"),
    ("qdel ID", 153, "no job"),
    ("bjobs ID", 255, "is not found"),
    ("bkill ID", 255, "No matching job found"),
];

fn run(node: &Node, uid: Option<u32>, line: &str, id: &str) -> Outcome {
    let line = line.replace("ID", id);
    let words: Vec<&str> = line.split(' ').collect();
    Outcome::of(node.command_as(uid, &words[1..]).arg0(words[0]))
}

/// Every lookup must fail with the cause that `peerq show` gives.
#[track_caller]
fn check_failure(node: &Node, uid: Option<u32>, id: &str) {
    let native = run(node, uid, "peerq show ID", id);
    let cause = native.err.strip_prefix("peerq: ").and_then(|rest| rest.split([':', '\n']).next()).unwrap();
    assert!(native.code == Some(1) && cause.len() > 10, "{native:?}");
    for (line, ..) in LOOKUPS {
        let outcome = run(node, uid, line, id);
        assert!(outcome.code == Some(1) && outcome.err.contains(cause), "{line}: {outcome:?} lacks {cause:?}");
    }
}

#[test]
fn an_unknown_job_is_reported_in_each_schedulers_own_way() {
    let cluster = Cluster::of(1);
    for (line, code, message) in LOOKUPS {
        let outcome = run(&cluster[0], None, line, "991");
        assert!(outcome.code == Some(code) && outcome.err.contains(message), "{line}: {outcome:?}");
    }
}

#[test]
fn a_denied_or_unanswered_lookup_is_not_an_unknown_job() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let id = cluster[0].queue("sbatch -H --wrap true");
    let ticket = cluster[0].run(&["invite", "--user", "nobody"]).ok();
    let guest = cluster.prepare("laptop", &["--join", ticket.trim()]);
    guest.start();
    assert!(run(&guest, None, "squeue -j ID", &id).ok().contains("JobHeldUser"));
    // The guest denies every user but its own.
    check_failure(&guest, Some(1), &id);
    // It may ask, but the job is not its user's to cancel.
    for (line, code) in [("scancel -Q ID", 1), ("qdel ID", 1), ("bkill ID", 255)] {
        let outcome = run(&guest, None, line, &id);
        assert!(outcome.code == Some(code) && outcome.err.contains("permission denied"), "{line}: {outcome:?}");
    }
    cluster[0].stop();
    check_failure(&guest, None, &id);
}
