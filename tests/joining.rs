//! Tickets that are given to a used folder, and joiners that want a member's name.

use std::fs;

use crate::support::{Cluster, Node, Outcome, network::Network, until};

fn set_ticket(node: &mut Node, ticket: String) {
    node.arguments.truncate(8);
    node.arguments.extend(["--join".into(), ticket]);
}

#[test]
fn a_node_that_was_founded_by_mistake_is_told_how_to_join() {
    let (cluster, mut mistake) = (Cluster::of(1), Cluster::empty());
    mistake.add("b", &[]);
    let node = &mut mistake.nodes[0];
    node.stop();
    set_ticket(node, "peerq-abc".into());
    Outcome::of(&mut node.up()).refused("mangled");
    set_ticket(node, cluster[0].ticket());
    let refusal = Outcome::of(&mut node.up());
    assert!(refusal.err.contains(&format!("mv {0} {0}.old", node.dir.display())), "{refusal:?}");
    refusal.refused("the ticket is from another cluster");
    assert_eq!(cluster[0].json(&["nodes"]).as_array().unwrap().len(), 1);

    fs::rename(&node.dir, node.dir.with_extension("old")).unwrap();
    node.start();
    cluster[0].await_node("b", "up");
}

#[test]
fn a_ticket_that_names_only_members_who_joined_meanwhile_is_still_of_the_own_cluster() {
    let mut cluster = Cluster::of(2);
    cluster[1].kill();
    cluster.add("c", &[]);
    cluster[0].kill();
    ["a", "b"].iter().for_each(|name| cluster[2].await_node(name, "down"));
    let ticket = cluster[2].ticket();
    set_ticket(&mut cluster.nodes[1], ticket);
    // At another port, so that c cannot be the one to find it.
    cluster.nodes[1].arguments[3] = format!("{}:7478", cluster.ip);
    cluster[1].start();
    cluster[2].await_node("b", "up");
}

#[test]
fn a_ticket_is_read_from_stdin() {
    let cluster = Cluster::of(1);
    let mut node = cluster.prepare("b", &["--join", "-"]);
    Outcome::of(&mut node.up()).refused("not a ticket");
    let ticket = cluster[0].ticket();
    let file = cluster.write("ticket", format!("{}\n{}\n", &ticket[..60], &ticket[60..]));
    node.wrapper = ["sh", "-c", &format!("exec \"$0\" \"$@\" <{file}")].map(Into::into).into();
    node.start();
    cluster[0].await_node("b", "up");
}

#[test]
fn a_second_desktop_of_one_name_leaves_the_first_alone_and_each_gets_its_own_name_back() {
    let (mut cluster, Some(network)) = (Cluster::empty(), Network::build()) else { return };
    cluster.admit(network.machine(&cluster, "server", "server", &["10.1.0.1/24"]));
    let (server, ticket) = (&cluster[0], cluster[0].ticket());
    // Both have their state in the same folder, as real machines do.
    let desktop = |name: &str, address: &str| {
        let mut node = network.machine(&cluster, name, "ubuntu", &[address]);
        let mounts = format!("mkdir -p {0} /run/state && mount --bind {0} /run/state", node.dir.display());
        let start = format!("{mounts} && PEERQ_DIR=/run/state exec \"$0\" \"$@\"");
        node.wrapper.extend(["unshare", "--mount", "sh", "-c", &start].map(Into::into));
        node.arguments.extend(["--join".into(), ticket.clone()]);
        node
    };
    let (first, mut second) = (desktop("first", "10.1.0.2/24"), desktop("second", "10.1.0.3/24"));
    first.start();
    let id = server.view_of("ubuntu")["id"].clone();
    first.stop();
    server.await_node("ubuntu", "down");

    second.start();
    assert_eq!(second.json(&["status"])["node"], "ubuntu-2");
    assert_eq!(server.view_of("ubuntu")["id"], id);
    second.crash();
    fs::remove_dir_all(&second.dir).unwrap();
    second.arguments.extend(["--name".into(), "ubuntu".into()]);
    Outcome::of(&mut second.up()).refused("`peerq forget ubuntu`");
    second.arguments.truncate(6);
    server.await_node("ubuntu-2", "down");
    second.start();
    assert_eq!(second.json(&["status"])["node"], "ubuntu-2");

    first.start();
    server.await_node("ubuntu", "up");
    first.stop();
    fs::remove_dir_all(&first.dir).unwrap();
    first.start();
    until("the first's new key", || server.view_of("ubuntu")["state"] == "up" && server.view_of("ubuntu")["id"] != id);
    assert_eq!(server.json(&["nodes"]).as_array().unwrap().len(), 3);
}

#[test]
fn a_replacement_gets_the_name_of_a_machine_that_was_forgotten() {
    let cluster = Cluster::of(2);
    cluster[1].stop();
    cluster[0].await_node("b", "down");
    let replacement = cluster.prepare("replacement", &["--name", "b", "--join", &cluster[0].ticket()]);
    Outcome::of(&mut replacement.up()).refused("seems to be another machine");
    cluster[0].run(&["forget", "b"]).ok();
    replacement.start();
    cluster[0].await_node("b", "up");
}
