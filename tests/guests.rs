//! A guest acts as one user, whoever has its key, and its members see to that.

use std::{fs, process::Stdio};

use peerq_api::{
    Frame,
    request::{AnyRequest, Down},
};

use crate::support::{
    AWAIT_GO, Cluster, NOBODY, Node, Outcome, has_root,
    keys::{NOTHING, secret_of, served},
    until, until_equal,
};

fn guest_ticket(cluster: &Cluster) -> String {
    cluster[0].run(&["invite", "--user", "nobody"]).ok().trim().into()
}

/// It runs as root, and so do the commands that ask it.
fn laptop(cluster: &Cluster) -> Node {
    let laptop = cluster.prepare("laptop", &["--join", &guest_ticket(cluster)]);
    laptop.start();
    laptop
}

#[test]
fn root_on_a_guest_is_only_its_user_even_if_that_user_is_an_admin() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let (member, laptop) = (&cluster[0], laptop(&cluster));
    member.run(&["set", "admin", "nobody"]).ok();
    assert_eq!(laptop.run(&["run", "--", "sh", "-c", "id -un; echo $PEERQ_NODE"]).ok(), "nobody\na\n");
    let own = laptop.submit(&[], "echo mine");
    assert_eq!(laptop.finished(&own)["user"], "nobody");
    assert_eq!(laptop.run_as(NOBODY, &["logs", &own]).ok(), "mine\n");
    laptop.run_as(1, &["jobs"]).refused("serves only nobody");

    cluster.write("job.sh", format!("{AWAIT_GO} # hunter2\n"));
    let others = member.run(&["submit", "job.sh"]).ok().trim().to_string();
    laptop.await_state(&others, "running");
    for command in ["cancel ID", "logs ID", "hold ID", "signal TERM ID", "fetch ID job.sh", "exec ID -- true"] {
        laptop.run(&command.replace("ID", &others).split(' ').collect::<Vec<_>>()).refused("permission denied");
    }
    for command in ["invite", "invite --user daemon", "drain a", "leave", "revoke a", "set lease 5s"] {
        laptop.run(&command.split(' ').collect::<Vec<_>>()).refused("a guest is never an admin");
    }
    laptop.run(&["submit", "--on", "laptop", "--", "true"]).refused("laptop");
    laptop.stop();
    assert_eq!(member.show(&others)["state"], "running");
    for file in fs::read_dir(&laptop.dir).unwrap() {
        assert!(!String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap()).contains("hunter2"));
    }
}

#[test]
fn a_guests_key_gets_no_gossip_or_call_and_cannot_stop_its_host() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let laptop = laptop(&cluster);
    laptop.stop();
    let secret = secret_of(&laptop);
    assert_eq!(served(&secret, &cluster[0]), NOTHING);

    // A guest's own daemon keeps `down` for itself, so this one goes round it.
    let members = cluster[0].ticket().parse::<peerq_net::Ticket>().unwrap().contacts;
    let reply = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let ((net, _events), host) = (peerq_net::Net::start(&secret, None).unwrap(), members[0].key.id());
        net.set_directory(peerq_net::Directory { members, ..Default::default() });
        let mut visit = net.caller().visit(host).await.unwrap();
        // The tag of `Greeting::Welcome`, and its body.
        let (1u32, _): (_, peerq_supervisor::protocol::ByteBuf) =
            peerq_net::read_frame(&mut visit, 4096).await.unwrap()
        else {
            panic!("the guest is not welcome")
        };
        peerq_net::write_frame(&mut visit, &AnyRequest::Down(Down { cancel_jobs: false })).await.unwrap();
        peerq_net::read_frame::<Frame<Down>>(&mut visit, 4096).await.unwrap()
    });
    assert!(format!("{reply:?}").contains("a guest is never an admin"), "{reply:?}");
}

#[test]
fn a_guests_ticket_admits_one_machine_until_that_is_revoked() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(2);
    cluster[0].run(&["invite", "--user", "root"]).refused("cannot act as root");
    cluster[0].run(&["invite", "--user", "no-such-user"]).refused("has no user");
    let mut laptop = laptop(&cluster);
    Outcome::of(&mut cluster.prepare("second", &["--join", laptop.arguments.last().unwrap()]).up()).refused("is spent");
    until_equal(|| cluster[1].json(&["set"])["guests"]["laptop"].clone(), "nobody");
    assert_eq!(cluster[0].json(&["nodes"]).as_array().unwrap().len(), 2);

    let attached = laptop.command(&["run", "--", "sh", "-c", AWAIT_GO]).stderr(Stdio::null()).spawn().unwrap();
    let id = crate::support::eventually("the job", || cluster[0].json(&["jobs"])[0]["id"].as_u64()).to_string();
    cluster[0].await_state(&id, "running");
    cluster[1].run(&["revoke", "laptop"]).ok();
    cluster[0].await_state(&id, "cancelled");
    until("the guest to stop", || !laptop.is_running());
    crate::support::signal(attached.id(), nix::sys::signal::Signal::SIGKILL);
    Outcome::of_child(attached);
    Outcome::of(&mut laptop.up()).refused("is spent");
    *laptop.arguments.last_mut().unwrap() = guest_ticket(&cluster);
    laptop.start();
}

#[test]
fn a_guest_turns_to_a_member_that_joined_later_when_its_host_is_gone() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::of(1);
    let laptop = laptop(&cluster);
    cluster.add("b", &[]);
    laptop.await_node("b", "up");
    laptop.stop();
    cluster[0].stop();
    laptop.start();
    assert_eq!(laptop.run(&["run", "--", "printenv", "PEERQ_NODE"]).ok(), "b\n");
    cluster[1].stop();
    laptop.run(&["nodes"]).refused("no member answers");
}
