//! Finished jobs leave the queue and the store, and whoever asks for one is told so.

use crate::support::{Cluster, Node, until};

#[test]
fn a_finished_job_leaves_every_node_and_is_refused_clearly() {
    let cluster = Cluster::of(3);
    let (first, second, absent) = (&cluster[0], &cluster[1], &cluster[2]);
    let id = first.submit(&["--array", "1-3", "--name", "long-forgotten"], "true");
    assert_eq!(absent.finished(&id)["state"], "completed");
    absent.stop();

    first.run(&["set", "retention", "1s", "--yes"]).ok();
    let is_gone = |node: &Node| node.run(&["jobs", "--all", "--json"]).ok().trim() == "[]";
    until("the job to be pruned", || is_gone(first) && is_gone(second));
    absent.start();
    until("the absent node to follow", || is_gone(absent));

    for node in [first, second, absent] {
        node.run(&["show", &id]).refused("no longer kept");
        node.run(&["submit", "--after-ok", &id, "--", "true"]).refused("no longer kept");
        assert!(node.run(&["history"]).err.contains("may be missing"));
        let listing = node.shell(&format!("sacct -n -j {id}"));
        assert!(listing.out.is_empty() && listing.err.contains("may be missing"), "{listing:?}");
    }
    assert!(second.json(&["shares"]).as_array().unwrap().iter().any(|row| row["core_hours"].as_f64() > Some(0.0)));

    absent.stop();
    let store = rusqlite::Connection::open(absent.dir.join("store.db")).unwrap();
    let query = "SELECT count(*) FROM records WHERE instr(value, CAST('long-forgotten' AS BLOB))";
    assert_eq!(store.query_row(query, [], |row| row.get::<_, u32>(0)).unwrap(), 0);
}
