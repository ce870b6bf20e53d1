//! Founding, joining, and noticing who is there.

use std::{fs, process::Command};

use crate::support::{Cluster, Outcome, has_root, is_alive, until};

#[test]
fn a_job_submitted_on_one_node_runs_on_another_and_is_seen_from_a_third() {
    let cluster = Cluster::of(3);
    let id = cluster[0].submit(&["--on", "b"], "echo $PEERQ_NODE");
    let job = cluster[2].finished(&id);
    assert_eq!((job["id"].to_string(), &job["exit_code"], &job["nodes"][0]), (id.clone(), &0.into(), &"b".into()));
    assert_eq!(cluster[2].run(&["logs", &id]).ok(), "b\n");
}

#[test]
fn a_dead_node_shows_as_down_everywhere_and_comes_back_unaided() {
    let cluster = Cluster::of(3);
    cluster[1].kill();
    for watcher in [&cluster[0], &cluster[2]] {
        watcher.await_node("b", "down");
    }
    assert!(cluster[2].run(&["status"]).ok().contains("Node b is down."));
    cluster[1].start();
    for watcher in &cluster.nodes {
        watcher.await_node("b", "up");
    }
}

#[test]
fn one_ticket_admits_several_nodes_even_when_its_writer_is_down() {
    let mut cluster = Cluster::of(2);
    let ticket = cluster[0].ticket();
    // Gossip keeps each node's writes in order, so the ticket has arrived once the job has.
    cluster[1].finished(&cluster[0].submit(&[], "true"));
    cluster[0].kill();
    for name in ["c", "d"] {
        let node = cluster.prepare(name, &["--join", &ticket]);
        node.start();
        cluster.nodes.push(node);
    }
    cluster[2].await_node("d", "up");
    cluster[0].start();
    cluster[0].await_node("d", "up");
}

#[test]
fn a_ledger_gains_keepers_as_nodes_join() {
    let mut cluster = Cluster::of(1);
    cluster[0].finished(&cluster[0].submit(&[], "true"));
    cluster.add("b", &[]);
    until("a second copy", || cluster[1].json(&["status"])["ledgers"][0]["learners"][0] == "b");
    assert!(cluster[1].run(&["status"]).ok().contains("add a third member (it needs no GPU)"));
    cluster.add("c", &[]);
    cluster.await_voters(3);
    cluster.add("d", &[]);
    cluster.add("e", &[]);
    cluster.await_voters(5);
    assert_eq!(cluster[0].json(&["status"])["ledgers"].as_array().unwrap().len(), 1);
}

#[test]
fn a_used_folder_resumes_with_its_name_and_port() {
    let mut cluster = Cluster::of(1);
    let before = cluster[0].view_of("a");
    cluster[0].stop();
    cluster.nodes[0].arguments.clear();
    cluster[0].start();
    let after = cluster[0].view_of("a");
    assert_eq!((&after["id"], &after["addresses"]), (&before["id"], &before["addresses"]));
}

#[test]
fn a_running_nodes_name_is_refused_and_a_host_name_gets_a_number() {
    let mut cluster = Cluster::empty();
    let unnamed = |cluster: &Cluster, folder: &str, arguments: &[&str]| {
        let mut node = cluster.prepare(folder, arguments);
        node.arguments.drain(..2);
        node.start();
        node
    };
    cluster.nodes.push(unnamed(&cluster, "first", &[]));
    let (host, ticket) = (cluster[0].json(&["status"])["node"].as_str().unwrap().to_string(), cluster[0].ticket());
    Outcome::of(&mut cluster.prepare("twin", &["--name", &host, "--join", &ticket]).up()).refused("already named");
    assert_eq!(unnamed(&cluster, "second", &["--join", &ticket]).json(&["status"])["node"], format!("{host}-2"));
}

#[test]
fn down_leaves_no_process_behind() {
    let cluster = Cluster::of(1);
    cluster[0].run(&["run", "--", "true"]).ok();
    let supervisor = cluster[0].supervisor_pid();
    cluster[0].stop();
    until("the supervisor to go", || !is_alive(supervisor));
    cluster[0].run(&["jobs"]).refused("no node is running");
}

#[test]
fn a_state_folder_may_have_a_long_path() {
    let mut cluster = Cluster::empty();
    let mut node = cluster.prepare("a", &[]);
    node.dir = cluster.root.path().join("deep".repeat(40)).join("a");
    fs::create_dir(node.dir.parent().unwrap()).unwrap();
    cluster.admit(node);
    assert_eq!(cluster[0].run(&["run", "--", "echo", "hello"]).ok(), "hello\n");
}

#[test]
fn a_node_that_started_before_its_network_still_invites_and_announces_its_address() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::empty();
    let mut founder = cluster.prepare("a", &["--listen", "0.0.0.0:7477"]);
    founder.wrapper = ["unshare", "--net", "sh", "-c", "ip link set lo up && exec \"$@\"", "sh"].map(Into::into).into();
    cluster.admit(founder);
    let invited = cluster[0].run(&["invite"]);
    assert!(invited.err.contains("no address but loopback"), "{invited:?}");

    let enter = format!("--net=/proc/{}/ns/net", cluster[0].json(&["status"])["pid"]);
    Outcome::of(Command::new("nsenter").args([&enter, "ip", "address", "add", "10.9.0.1/24", "dev", "lo"])).ok();
    let invited = cluster[0].run(&["invite"]);
    assert!(!invited.err.contains("loopback"), "{invited:?}");
    let ticket: peerq_net::Ticket = invited.ok().trim().parse().unwrap();
    assert_eq!(ticket.contacts[0].addresses, ["10.9.0.1:7477".parse().unwrap()]);
    until("the new address", || cluster[0].view_of("a")["addresses"][0] == "10.9.0.1:7477");
}
