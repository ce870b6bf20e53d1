//! `peerq doctor` finds each fault, and gives its remedy.

use std::fs;

use super::{stand_in::code, *};

fn checks(outcome: Outcome) -> Vec<Value> {
    let checks: Vec<Value> = serde_json::from_str(&outcome.out).unwrap();
    assert!(checks.iter().all(|check| (check["verdict"] == "ok") == check["remedy"].is_null()), "{checks:?}");
    assert_eq!(outcome.code == Some(0), checks.iter().all(|check| check["verdict"] != "fault"));
    checks
}

/// Each check of that subject, as `verdict: finding: remedy`.
fn about(subject: &str, checks: &[Value]) -> String {
    let line = |check: &Value| ["verdict", "finding", "remedy"].map(|key| check[key].as_str().unwrap_or("")).join(": ");
    checks.iter().filter(|check| check["subject"] == subject).map(line).collect::<Vec<_>>().join("\n")
}

fn ask(node: &Node) -> Vec<Value> {
    checks(node.run(&["doctor", "--json"]))
}

#[test]
fn a_sound_cluster_passes_until_a_peer_dies() {
    let (_machine, mut cluster) = one_node(&[], a100s(2));
    cluster.add("b", &[]);
    let found = ask(&cluster[0]);
    assert_has(&about("driver", &found), "ok: NVIDIA driver 550.54.15; found 2 x a100-40gb");
    for subject in ["port", "peers", "clocks", "user ids"] {
        assert!(about(subject, &found).starts_with("ok"), "{found:?}");
    }
    if has_root() {
        assert_has(&about("cgroups", &found), "ok: devices, cores, memory and processes are all fenced");
        assert!(!screen(&cluster[0], &["doctor"]).contains("as root"));
    }
    cluster[1].kill();
    assert_has(&about("peers", &ask(&cluster[0])), "fault: no answer from b: start its node, or open its port");
}

#[test]
fn with_no_node_it_still_checks_the_driver_and_warns_of_docker() {
    let (machine, cluster) = (StandIn::new(without_driver(1)), Cluster::empty());
    let node = cluster.prepare("a", &[]);
    cluster.write("docker", "");
    let ask =
        || checks(Outcome::of(node.command(&["doctor", "--json"]).envs(machine.env()).env("PATH", &cluster.work)));
    let found = ask();
    assert_has(&about("driver", &found), "fault: there is an NVIDIA GPU, and no driver is loaded: install");
    assert_has(&about("node", &found), "fault: no node is running");
    assert_has(&about("containers", &found), "docker run --cgroup-parent \"$PEERQ_CGROUP\"");
    machine.change(|script| {
        script.driver = Some("550.54.15".into());
        script.fail("nvmlInit_v2", "*", code::VERSION_MISMATCH);
    });
    assert_has(&about("driver", &ask()), "different versions: reboot, or reload");
}

#[test]
fn root_without_cgroups_and_a_user_with_two_ids_are_found() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::of(1);
    let users = cluster.write("passwd", "root:x:0:0::/:/bin/sh\nnobody:x:4321:4321::/:/bin/sh\n");
    let mounts = format!("mount --bind {users} /etc/passwd && umount -l /sys/fs/cgroup");
    cluster.admit(cluster.prepare("b", &[]).with_mounts(&mounts));
    let found = checks(cluster[0].run_as(NOBODY, &["doctor", "--json"]));
    assert_has(&about("user ids", &found), "fault: nobody (id 65534) has id 4321 on b: give the user the same");
    let cgroups = about("cgroups", &ask(&cluster[1]));
    assert_has(
        &cgroups,
        "warning: A job can open GPUs that it was not given: no cgroup is writable: mount /sys/fs/cgroup",
    );
    assert!(!cgroups.contains("as root"), "{cgroups}");
}

#[test]
fn a_peers_clock_that_is_off_is_found() {
    let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    if !has(fs::exists(&library).unwrap(), "libfaketime") {
        return;
    }
    let mut cluster = Cluster::of(1);
    let mut node = cluster.prepare("b", &[]);
    let variables = [("LD_PRELOAD", &library[..]), ("FAKETIME", "+330"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")];
    node.env.extend(variables.map(|(name, value)| (name.into(), value.into())));
    cluster.admit(node);
    let clocks = about("clocks", &ask(&cluster[0]));
    assert_has(&clocks, "warning: clocks differ from this one: b by 5m");
    assert_has(&clocks, "turn on NTP");
}

#[test]
fn a_port_that_a_firewall_closes_is_found() {
    let run = |line: &str| std::process::Command::new("sh").args(["-c", line]).output().unwrap().status.success();
    if !has_root() || !has(run("command -v nft && command -v ip"), "nftables and iproute2") {
        return;
    }
    // This thread, and all that it starts, get a network of their own.
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    assert!(run("ip link set lo up"));
    let cluster = Cluster::of(2);
    let address = cluster[0].view_of("a")["addresses"][0].as_str().unwrap().to_string();
    let port = address.rsplit(':').next().unwrap();
    let rule = format!("type filter hook input priority 0; tcp dport {port} tcp flags == syn drop;");
    assert!(run(&format!("nft 'add table ip wall; add chain ip wall in {{ {rule} }}'")));
    assert_has(
        &about("port", &ask(&cluster[0])),
        &format!("fault: b cannot connect to {address}: open TCP port {port}"),
    );
}
