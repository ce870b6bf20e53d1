//! Nodes find each other at any of their addresses, by name, over IPv6, and after their addresses change.

use crate::support::{
    Cluster, Outcome,
    network::{Network, shell},
    until,
};

/// Nodes `a` and `b`, on machines of those names.
fn pair(addresses: [&[&str]; 2]) -> Option<(Cluster, Network)> {
    let (mut cluster, network) = (Cluster::empty(), Network::build()?);
    for (name, addresses) in ["a", "b"].into_iter().zip(addresses) {
        cluster.admit(network.machine(&cluster, name, name, addresses));
    }
    Some((cluster, network))
}

fn check_that_each_runs_a_job_on_the_other(cluster: &Cluster) {
    for (here, there) in [(&cluster[0], "b"), (&cluster[1], "a")] {
        here.await_node(there, "up");
        assert_eq!(here.finished(&here.submit(&["--on", there], "true"))["state"], "completed");
    }
}

#[test]
fn two_nodes_get_new_addresses_one_after_the_other_while_they_run() {
    let Some((cluster, network)) = pair([&["10.1.0.1/24"], &["10.1.0.2/24"]]) else { return };
    for (moved, watcher, ip) in [("a", &cluster[1], "10.1.0.11"), ("b", &cluster[0], "10.1.0.12")] {
        network.set_addresses(moved, &[&format!("{ip}/24")]);
        until("the new address", || watcher.view_of(moved)["addresses"][0] == format!("{ip}:7477"));
    }
    check_that_each_runs_a_job_on_the_other(&cluster);
}

#[test]
fn nodes_that_all_get_new_addresses_meet_by_their_host_names() {
    let Some((cluster, network)) = pair([&["10.1.0.1/24"], &["10.1.0.2/24"]]) else { return };
    cluster.nodes.iter().for_each(|node| node.stop());
    network.set_addresses("a", &["10.2.0.1/24"]);
    network.set_addresses("b", &["10.2.0.2/24"]);
    cluster.nodes.iter().for_each(|node| node.start());
    cluster[0].await_node("b", "down");
    network.set_hosts("10.2.0.1 a\n10.2.0.2 b\n");
    check_that_each_runs_a_job_on_the_other(&cluster);
}

#[test]
fn where_names_do_not_resolve_a_ticket_brings_them_together_with_their_keys() {
    let Some((mut cluster, network)) = pair([&["10.1.0.1/24"], &["10.1.0.2/24"]]) else { return };
    let id = cluster[0].view_of("b")["id"].clone();
    cluster[1].stop();
    network.set_addresses("a", &["10.2.0.1/24"]);
    network.set_addresses("b", &["10.2.0.2/24"]);
    cluster[0].await_node("b", "down");
    for command in ["status", "doctor"] {
        assert!(cluster[0].run(&[command]).out.contains("`peerq up --join TICKET`"));
    }
    *cluster.nodes[1].arguments.last_mut().unwrap() = cluster[0].ticket();
    cluster[1].start();
    check_that_each_runs_a_job_on_the_other(&cluster);
    assert_eq!(cluster[0].view_of("b")["id"], id);
}

#[test]
fn a_name_look_up_that_hangs_holds_up_nothing() {
    let Some((cluster, _network)) = pair([&["10.1.0.1/24"], &["10.1.0.2/24"]]) else { return };
    cluster.nodes.iter().for_each(|node| node.stop());
    shell("mkfifo /run/silent && mount --bind /run/silent /etc/hosts");
    cluster.nodes.iter().for_each(|node| node.start());
    check_that_each_runs_a_job_on_the_other(&cluster);
    cluster.nodes.iter().for_each(|node| node.stop());
}

#[test]
fn machines_with_only_ipv6_need_no_option() {
    let Some((cluster, _network)) = pair([&["fd00::1/64"], &["fd00::2/64"]]) else { return };
    assert_eq!(cluster[1].view_of("a")["addresses"][0], "[fd00::1]:7477");
    check_that_each_runs_a_job_on_the_other(&cluster);
}

#[test]
fn the_last_of_many_addresses_is_enough() {
    let many = Vec::from_iter((10..22).map(|net| format!("10.{net}.0.1/24")).chain(["10.1.0.1/24".into()]));
    let Some((cluster, _network)) = pair([&Vec::from_iter(many.iter().map(String::as_str)), &["10.1.0.2/24"]]) else {
        return;
    };
    check_that_each_runs_a_job_on_the_other(&cluster);
}

/// As the address of Docker's bridge does.
#[test]
fn an_address_that_leads_back_to_the_dialler_does_not_spoil_the_dial() {
    let (mut cluster, Some(network)) = (Cluster::empty(), Network::build()) else { return };
    for (name, address) in [("a", "10.1.0.1/24"), ("b", "10.1.0.2/24")] {
        let node = network.machine(&cluster, name, name, &[address]);
        network.run_on(name, "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0");
        // A slow wire, so that the wrong address always answers first.
        network.run_on(name, "tc qdisc add dev eth0 root tbf rate 100kbit burst 1600 limit 1mb");
        cluster.admit(node);
    }
    check_that_each_runs_a_job_on_the_other(&cluster);
}

#[test]
fn an_advertised_name_and_port_are_dialled_and_remembered() {
    let (mut cluster, Some(network)) = (Cluster::empty(), Network::build()) else { return };
    let mut a = network.machine(&cluster, "a", "a", &["10.1.0.1/24"]);
    network.set_hosts("10.1.0.1 gateway.test\n");
    let forward = "chain ports { type nat hook prerouting priority -100; tcp dport 9000 redirect to 7477; }";
    network.run_on("a", &format!("nft 'table ip nat {{ {forward}; }}'"));
    a.arguments.extend(["--advertise".into(), "gateway.test:9000".into()]);
    cluster.admit(a);
    cluster[0].stop();
    cluster.nodes[0].arguments.truncate(4);
    cluster[0].start();
    cluster.admit(network.machine(&cluster, "b", "b", &["10.1.0.2/24"]));
    assert_eq!(cluster[1].view_of("a")["addresses"], serde_json::json!(["gateway.test:9000"]));
    check_that_each_runs_a_job_on_the_other(&cluster);
    assert!(cluster[0].run(&["doctor"]).out.contains("its peers can connect"));

    cluster[0].stop();
    cluster.nodes[0].arguments.extend(["--advertise".into(), String::new()]);
    cluster[0].start();
    until("its own address", || cluster[1].view_of("a")["addresses"][0] == "10.1.0.1:7477");
}

#[test]
fn an_address_that_nobody_could_dial_is_refused() {
    let cluster = Cluster::empty();
    Outcome::of(&mut cluster.prepare("a", &["--advertise", "0.0.0.0"]).up()).refused("that the other nodes can dial");
}
