//! A job's command line, script, last lines and environment are its owner's, and nobody acts in the owner's name.

use std::{fs, sync::Arc};

use peerq_api::{
    Client, ClientError, Mail, RerunTasks,
    request::{GetRerun, Rerun, Submit},
};
use peerq_model::{
    After, Array, Command, Dependency, ErrorKind, Inherited, JobNumber, Payload, Request, Span, Submission, Submitted,
    Token,
};
use serde_json::{Value, json};

use crate::support::{AWAIT_GO, Cluster, NOBODY, Node, Outcome, PATIENCE, has_root, records::STRANGER};

fn options_of(node: &Node, id: &str) -> Request {
    let request = GetRerun { job: JobNumber(id.parse().unwrap()), tasks: RerunTasks::All };
    *Client::send(&node.dir, &request).unwrap().receive_within(PATIENCE).unwrap()
}

#[test]
fn only_the_owner_and_admins_see_a_command_a_script_or_last_lines() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::forgetful(1, &[]);
    let (script, argument) = (format!("# hunter2 {}\n{AWAIT_GO}; echo hunter3; exit 1\n", "x".repeat(4000)), "hunter4");
    cluster.write("job.sh", format!("#!/bin/sh\n{script}"));
    let id = cluster[0].run_as(NOBODY, &["submit", "--hold", "--on", "a", "--output", "log", "job.sh", argument]).ok();
    let id = id.trim();
    cluster.admit(cluster.prepare("b", &["--part-time"]).forgetful());
    let check = || {
        for node in &cluster.nodes {
            let command = |uid| {
                serde_json::from_str::<Value>(&node.run_as(uid, &["show", id, "--json"]).ok()).unwrap()["command"]
                    .take()
            };
            assert_eq!(
                [NOBODY, 0, STRANGER].map(command),
                [json!(["job.sh", argument]), json!(["job.sh", argument]), Value::Null]
            );
            assert!([NOBODY, 0].iter().all(|&uid| node.run_as(uid, &["show", id, "--script"]).ok().ends_with(&script)));
            for private in [&["show", id, "--script"][..], &["logs", id], &["rerun", id]] {
                node.run_as(STRANGER, private).refused("permission denied");
            }
            for public in
                [&["show", id][..], &["why", id], &["jobs", "--all"], &["history"], &["report", id], &["audit"]]
            {
                let outcome = node.run_as(STRANGER, &[public, &["--json"]].concat());
                assert!(!format!("{outcome:?}").contains("hunter"), "{outcome:?}");
            }
        }
    };
    check();
    cluster[1].run_as(NOBODY, &["release", id]).ok();
    cluster[1].await_state(id, "running");
    check();
    cluster.write("go", "");
    cluster[1].finished(id);
    fs::remove_file(cluster.work.join("log")).unwrap();
    check();
    cluster.await_pruning();
    check();
    assert_eq!(cluster[1].run_as(NOBODY, &["logs", id]).out, "hunter3\n");
}

#[test]
fn an_admin_reruns_a_job_as_its_owner_left_it_or_not_at_all() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let submit = |shell: &str| {
        let mut command = node.nobody(&["submit", "--array", "1-2", "--priority", "4", "--", "sh", "-c", shell]);
        let id = Outcome::of(command.env("WHOSE", "owner")).ok().trim().to_string();
        node.finished(&id);
        id
    };
    let rerun = |command: &mut std::process::Command, whose: &str| Outcome::of(command.env("WHOSE", whose));
    let (failed, completed) = (submit("echo $WHOSE $(id -un); false"), submit("echo $WHOSE"));

    let again = rerun(&mut node.command(&["rerun", &failed, "--mem", "100M"]), "admin").ok();
    let job = node.finished(again.trim());
    assert_eq!(json!([job["user"], job["mem_mib"], job["priority"]]), json!(["nobody", 100, 4]));
    assert!(!options_of(node, again.trim()).class.is_raised && options_of(node, again.trim()).class.priority == 4);
    assert_eq!(node.run(&["logs", again.trim()]).ok(), "owner nobody\n".repeat(2));

    let changes: [fn(&mut Request); 6] = [
        |it| it.workdir = b"/tmp".to_vec().into(),
        |it| it.output = Some(b".profile".to_vec().into()),
        |it| it.input = Some(b"orders".to_vec().into()),
        |it| it.name = "other".into(),
        |it| it.array = None,
        |it| it.array = Some(Array { spans: vec![Span { first: 2, last: 3, step: 1 }], max_running: None }),
    ];
    for (token, change) in (1..).map(Token).zip(changes) {
        let (job, mut request) = (JobNumber(failed.parse().unwrap()), Box::new(options_of(node, &failed)));
        change(&mut request);
        let request =
            Rerun { job, token, request, inherited: Inherited::default().into(), bundle: None, mail: Mail::default() };
        let reply = Client::send(&node.dir, &request).unwrap().receive_within(PATIENCE);
        assert!(matches!(&reply, Err(ClientError::Refused(it)) if it.kind == ErrorKind::Denied), "{reply:?}");
    }

    rerun(&mut node.command(&["rerun", &completed]), "admin").refused("only its owner may rerun it");
    let own = rerun(&mut node.nobody(&["rerun", &completed]), "present");
    assert!(own.err.contains("has been erased, so the new job has your present one"), "{own:?}");
    node.finished(own.out.trim());
    assert_eq!(node.run(&["logs", own.out.trim()]).ok(), "present\n".repeat(2));
}

#[test]
fn a_rerun_keeps_nothing_that_only_an_admin_could_give() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.run(&["set", "partition", "short", "max_time=1h"]).ok();
    let id = node.submit_as_nobody(&["--hold"], "false");
    node.run(&["update", &id, "--priority", "7", "--time", "9h"]).ok();
    node.run(&["release", &id]).ok();
    assert_eq!(node.finished(&id)["time_limit_s"], 9 * 3600);
    for uid in [NOBODY, 0] {
        let again = node.run_as(uid, &["rerun", &id]);
        assert!(again.err.contains("is not passed on") && again.err.contains("the time limit is 1h"), "{again:?}");
        let job = node.show(again.ok().trim());
        assert_eq!([&job["priority"], &job["time_limit_s"]], [0, 3600]);
    }
    node.run_as(NOBODY, &["rerun", &id, "--time", "9h"]).refused("allows 1h");
}

#[test]
fn a_client_cannot_settle_its_own_dependency_or_claim_to_be_a_rerun() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let failed = node.submit(&[], "false");
    node.finished(&failed);
    let number = JobNumber(failed.parse().unwrap());
    let after = vec![Dependency { is_settled: true, ..Dependency::on(After::Ok, number) }];
    let request = Request { after, rerun_of: Some(number), ..options_of(node, &failed) };
    let payload = Arc::new(Payload { command: Command::Program(vec![b"true".to_vec().into()]), ..Payload::default() });
    let submit = Submit { submission: Submission { token: Token(1), request, payload }.into(), mail: Mail::default() };
    let reply = Client::send(&node.dir, &submit).unwrap().receive_within(PATIENCE).unwrap();
    let Submitted::Accepted { number, .. } = reply else { panic!("{reply:?}") };
    let job = node.finished(&number.to_string());
    assert_eq!(json!([job["state"], job["rerun_of"]]), json!(["cancelled", null]));
}
