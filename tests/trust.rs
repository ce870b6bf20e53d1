//! What strangers and other users get.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    os::unix::net::UnixStream,
    process::Command,
};

use peerq_net::Secret;
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::support::{
    AWAIT_GO, Cluster, NOBODY, Outcome, has_root,
    keys::{NOTHING, Served, secret_of, served},
    until_equal,
};

#[test]
fn garbage_on_the_port_and_the_socket_harms_nothing() {
    let cluster = Cluster::of(2);
    let id = cluster[0].submit(&["--on", "a"], AWAIT_GO);
    let address = cluster[0].view_of("a")["addresses"][0].as_str().unwrap().to_string();
    let socket = cluster[0].dir.join("peerq.sock");
    let _silent = (TcpStream::connect(&address).unwrap(), UnixStream::connect(&socket).unwrap());
    let mut random = StdRng::seed_from_u64(1);
    let openings: [&[u8]; 5] =
        [b"", b"GET / HTTP/1.1\r\n\r\n", &[255; 4], b"\x13/multistream/1.0.0\n", &[40, 0, 0, 0, 1]];
    for opening in openings.iter().cycle().take(200) {
        let garbage: Vec<u8> =
            opening.iter().copied().chain((0..random.random_range(0..300)).map(|_| random.random())).collect();
        let (mut port, mut local) = (TcpStream::connect(&address).unwrap(), UnixStream::connect(&socket).unwrap());
        // The node may hang up at any point.
        drop((port.write_all(&garbage), port.shutdown(Shutdown::Write), port.read_to_end(&mut Vec::new())));
        drop((local.write_all(&garbage), local.shutdown(Shutdown::Write), local.read_to_end(&mut Vec::new())));
    }
    cluster.write("go", "");
    assert_eq!(cluster[1].finished(&id)["state"], "completed");
    assert!(cluster[0].is_running() && !cluster[0].log().contains("panicked"));
}

#[test]
fn a_members_key_is_served_and_a_strangers_or_a_revoked_one_is_not() {
    let cluster = Cluster::of(2);
    assert_eq!(served(&Secret::generate(), &cluster[0]), NOTHING);
    cluster[1].stop();
    let secret = secret_of(&cluster[1]);
    until_equal(|| served(&secret, &cluster[0]), Served { calls: true, gossip: true });
    cluster[0].run(&["revoke", "b"]).ok();
    assert_eq!(served(&secret, &cluster[0]), NOTHING);
}

#[test]
fn secrets_are_private_on_disk_and_stay_out_of_logs() {
    let mut cluster = Cluster::empty();
    for name in ["a", "b"] {
        let mut node = cluster.prepare(name, &[]);
        node.env.push(("PEERQ_LOG".into(), "trace".into()));
        node.wrapper = ["sh", "-c", "umask 0 && exec \"$0\" \"$@\""].map(Into::into).into();
        cluster.admit(node);
    }
    let ticket = cluster[1].arguments.last().unwrap();
    cluster.write("job.sh", format!("echo $TOKEN > started; {AWAIT_GO} # hunter2\n"));
    Outcome::of(cluster[0].command(&["submit", "--on", "b", "job.sh"]).env("TOKEN", "hunter2")).ok();
    assert_eq!(cluster.await_line("started"), "hunter2");
    for node in &cluster.nodes {
        let find = |test: &str| Outcome::of(Command::new("find").arg(&node.dir).args(test.split(' '))).ok();
        assert!(find("-type f").contains("store.db"));
        assert_eq!(find("-type f -perm /077"), "");
        assert_eq!(find("-type d -perm /022"), "");
        let logs = node.log() + &find("-name log -exec cat {} +");
        assert!(logs.contains("listens on") && !logs.contains("hunter2") && !logs.contains(&ticket[..30]), "{logs}");
    }
}

#[test]
fn an_admin_can_bar_roots_jobs() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(2);
    let failed = cluster[1].submit(&["--array", "1-2"], "false");
    cluster[1].finished(&failed);
    cluster[0].run(&["set", "root-jobs", "deny"]).ok();
    until_equal(|| cluster[1].json(&["set"])["root_jobs"].clone(), false);
    for command in [&["submit", "--", "true"][..], &["run", "--", "true"], &["rerun", &failed]] {
        cluster[1].run(command).refused("no jobs from root");
    }
    cluster[1].run_as(NOBODY, &["run", "--", "true"]).ok();
    cluster[1].run(&["set", "root-jobs", "allow"]).ok();
    cluster[1].run(&["run", "--", "true"]).ok();
}

#[test]
fn a_job_runs_as_its_user_and_is_closed_to_others() {
    if !has_root() {
        return;
    }
    let (cluster, other) = (Cluster::of(2), 1);
    let script = format!("umask 077; id -un | tee started; {AWAIT_GO} # hunter2\n");
    cluster.write("job.sh", script);
    let mut submit = cluster[0].command_as(Some(NOBODY), &["submit", "--on", "b", "job.sh"]);
    // The kernel says who submits, whatever the environment claims.
    submit.envs([("USER", "root"), ("LOGNAME", "root"), ("TOKEN", "hunter2")]);
    let id = Outcome::of(&mut submit).ok().trim().to_string();
    assert_eq!(cluster.await_line("started"), "nobody");
    for node in &cluster.nodes {
        node.run_as(other, &["cancel", &id]).refused("permission denied");
        node.run_as(other, &["logs", &id]).refused("permission denied");
        let shown = node.run_as(other, &["show", &id, "--json"]).ok();
        assert!(shown.contains("nobody") && !shown.contains("hunter2"), "{shown}");
        let mut search = Command::new("grep");
        std::os::unix::process::CommandExt::uid(search.args(["-rls", "hunter2"]).arg(&node.dir), other);
        assert_eq!(search.output().unwrap().stdout, b"");
    }
    assert_eq!(cluster[0].run_as(NOBODY, &["logs", &id]).ok(), "nobody\n");
    assert_eq!(cluster[0].run(&["logs", &id]).ok(), "nobody\n");
    cluster[1].run_as(NOBODY, &["cancel", &id]).ok();
    assert_eq!(cluster[0].finished(&id)["state"], "cancelled");
}

#[test]
fn only_admins_run_the_cluster() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(2);
    for command in ["invite", "down", "drain", "undrain", "leave", "revoke b", "forget b", "set admin nobody"] {
        cluster[0].run_as(NOBODY, &command.split(' ').collect::<Vec<_>>()).refused("only an admin may");
    }
    cluster[1].run(&["set", "admin", "nobody"]).ok();
    until_equal(|| cluster[0].run_as(NOBODY, &["invite"]).code, Some(0));
    cluster[1].run(&["set", "admin", "nobody", "--remove"]).ok();
    until_equal(|| cluster[0].run_as(NOBODY, &["invite"]).code, Some(1));
}
