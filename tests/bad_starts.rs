//! Nodes that may not start or join, and say why.

use std::net::TcpListener;

use crate::support::{Cluster, Outcome, until};

#[track_caller]
fn check_refused(cluster: &Cluster, arguments: &[&str], cause: &str) {
    let node = cluster.prepare("newcomer", arguments);
    Outcome::of(&mut node.up()).refused(cause);
    assert!(!node.dir.join("store.db").exists(), "it founded a cluster of its own");
}

#[test]
fn a_mangled_or_expired_ticket_is_refused_and_a_good_one_then_works() {
    let mut cluster = Cluster::of(1);
    let ticket = cluster[0].ticket();
    check_refused(&cluster, &["--join", "hello"], "not a ticket");
    check_refused(&cluster, &["--join", &ticket[..ticket.len() - 5]], "mangled");
    let brief = cluster[0].run(&["invite", "--expires", "1s"]).ok();
    let expires = brief.parse::<peerq_net::Ticket>().unwrap().expires.0;
    until("the ticket to expire", || std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() > expires.into());
    check_refused(&cluster, &["--join", &brief], "expired");
    assert_eq!(cluster[0].json(&["nodes"]).as_array().unwrap().len(), 1);
    cluster.add("newcomer", &[]);
}

#[test]
fn a_ticket_of_another_cluster_is_refused() {
    let (ours, theirs) = (Cluster::of(1), Cluster::of(1));
    let parse = |cluster: &Cluster| cluster[0].ticket().parse::<peerq_net::Ticket>().unwrap();
    let mut foreign = parse(&theirs);
    // As when another cluster now stands at the ticket's address.
    foreign.contacts[0].addresses = parse(&ours).contacts[0].addresses.clone();
    check_refused(&ours, &["--join", &foreign.to_string()], "another node is at its address");
    foreign.contacts = parse(&ours).contacts;
    check_refused(&ours, &["--join", &foreign.to_string()], "not from this cluster");

    let ticket = theirs[0].ticket();
    theirs[0].kill();
    check_refused(&ours, &["--join", &ticket], "cannot reach a member");
    assert_eq!(ours[0].json(&["nodes"]).as_array().unwrap().len(), 1);
}

#[test]
fn a_port_or_folder_in_use_is_refused_and_its_owner_goes_on() {
    let cluster = Cluster::of(1);
    let other_program = TcpListener::bind((cluster.ip.as_str(), 0)).unwrap();
    let own = cluster[0].view_of("a")["addresses"][0].as_str().unwrap().to_string();
    for address in [own, other_program.local_addr().unwrap().to_string()] {
        check_refused(&cluster, &["--listen", &address], &format!("the port {address} is in use"));
    }
    Outcome::of(&mut cluster[0].up()).refused("in use by a running node");
    cluster[0].run(&["run", "--", "true"]).ok();
}

#[test]
fn installing_needs_root_and_systemd() {
    if !crate::support::has_root() {
        return;
    }
    let cluster = Cluster::empty();
    let node = cluster.prepare("a", &[]);
    for verb in ["install", "uninstall"] {
        node.run_as(crate::support::NOBODY, &[verb]).refused(&format!("sudo peerq {verb}"));
        // Behind an empty /run there is no systemd, whatever runs this machine.
        let mut command = node.program("unshare");
        command.args([
            "--mount",
            "sh",
            "-c",
            "mount -t tmpfs empty /run && exec \"$0\" \"$1\"",
            crate::support::BINARY,
            verb,
        ]);
        crate::support::Outcome::of(&mut command).refused("systemd does not run this machine");
    }
}

#[test]
fn bad_options_of_a_node_are_refused() {
    let cluster = Cluster::empty();
    check_refused(&cluster, &["--cpus", "0"], "--cpus");
    check_refused(&cluster, &["--mem", "lots"], "positive size");
    check_refused(&cluster, &["--name", "../a"], "letters, digits");
    check_refused(&cluster, &["--listen", "7477"], "--listen");
    check_refused(&cluster, &["--config", "missing.toml"], "missing.toml");
    let mut node = cluster.prepare("a", &[]);
    node.dir = cluster.write("file", "").into();
    Outcome::of(&mut node.up()).refused("as the state folder");
}
