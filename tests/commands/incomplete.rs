//! A result that lacks records prints what there is, says so, and fails.

use serde_json::Value;

use crate::support::{Cluster, until, until_equal};

#[test]
fn a_result_that_lacks_records_says_so_and_fails_until_they_are_back() {
    let cluster = Cluster::forgetful(4, &[]);
    let (holders, node) = (&cluster.nodes[..3], &cluster[3]);
    node.finished(&node.submit(&[], "true"));
    cluster.await_pruning();
    // It keeps the next job in the queue.
    node.submit(&["--hold"], "true");
    let id = node.submit(&["--on", "d", "--name", "seen"], "true");
    node.finished(&id);
    // The record of what an admin does on a is only ever on a and the other holders.
    for retention in ["300d", "200d"] {
        cluster[0].run(&["set", "retention", retention]).ok();
        until_equal(|| node.json(&["set"]), cluster[0].json(&["set"]));
        node.run(&["audit"]).ok();
    }
    holders.iter().for_each(|holder| holder.kill());
    assert!(node.run(&["history"]).err.contains("this result is incomplete: "));
    holders.iter().for_each(|holder| node.await_node(&holder.name, "down"));
    assert!(node.run(&["status"]).ok().contains("records of ended jobs are out of reach without a, b, c"));

    let lines = ["peerq history", "peerq usage", "peerq jobs --all", "peerq audit", "sacct", "qstat -x", "bjobs -a"];
    let run = |line: &str| node.shell(&line.replace("peerq", crate::support::BINARY));
    for line in lines {
        let outcome = run(line);
        let says_why = outcome.err.contains("this result is incomplete: ") && outcome.err.contains("\ntry: ");
        assert!(outcome.code == Some(1) && says_why, "{line}: {outcome:?}");
        assert!(outcome.out.contains("seen") || !line.contains(" -") && line != "sacct", "{line}: {outcome:?}");
    }
    for verb in ["history", "usage"] {
        let answer: Value = serde_json::from_str(&node.run(&[verb, "--json"]).out).unwrap();
        assert!(answer["incomplete"].is_string() && answer["missing_nodes"][0].is_string(), "{answer}");
    }
    // A job that the queue still has is whole, and only one that may be in the missing records is in doubt.
    assert_eq!(node.shell(&format!("sacct -nPX -o state -j {id}")).ok(), "COMPLETED\n");
    assert_eq!(node.show(&id)["state"], "completed");
    let partial = node.shell(&format!("sacct -nPX -o state -j {id},991"));
    assert!(partial.code == Some(1) && partial.out == "COMPLETED\n", "{partial:?}");

    holders.iter().for_each(|holder| holder.start());
    until("whole results", || lines.iter().all(|line| run(line).code == Some(0)));
    assert_eq!(node.json(&["history"])["incomplete"], Value::Null);
}
