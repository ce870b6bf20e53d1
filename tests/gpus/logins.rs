//! The PAM hook, run by real PAM. `runuser` opens a session as sshd does, here from a pam.d that only it sees.

use std::{fs, path::Path, process::Command};

use nix::sys::signal::Signal;

use super::*;
use crate::support::{BINARY, signal};

fn login(cluster: &Cluster, user: &str, shell: &str) -> Command {
    let rules = cluster.work.join("pam.d");
    let hook = format!("session optional pam_exec.so {BINARY} pam --dir {}", cluster[0].dir.display());
    fs::create_dir_all(&rules).unwrap();
    let permit = ["auth", "account", "session"].map(|kind| format!("{kind} required pam_permit.so\n")).concat();
    fs::write(rules.join("runuser"), format!("{permit}{hook}\n")).unwrap();
    let mut command = Command::new("unshare");
    let enter = "mount --bind pam.d /etc/pam.d && exec /sbin/runuser -u $0 -- sh -c \"$1\"";
    command.args(["--mount", "sh", "-c", enter, user, shell]).current_dir(&cluster.work);
    command
}

#[test]
fn a_login_opens_only_the_gpus_that_its_user_holds() {
    let (machine, cluster) = one_node(&[], a100s(3));
    if !can_fence(&machine) || !has(Path::new("/sbin/runuser").exists(), "runuser") {
        return;
    }
    let (node, devices) = (&cluster[0], try_devices(["GPU-0", "GPU-1", "GPU-2"].map(|it| machine.device_file(it))));
    let seen_by = |user| Outcome::of(&mut login(&cluster, user, &devices)).ok();
    hold(&cluster, &["--gpus", "1"]);
    let id = node.run_as(NOBODY, &["submit", "--gpus", "1", "--", "sh", "-c", HOLD]).ok();
    let own = started(&cluster, id.trim().into());
    assert_eq!(seen_by("daemon"), "denied denied denied\n");
    assert_eq!(seen_by("root"), "open open open\n");
    node.run(&["set", "admin", "daemon"]).ok();
    assert_eq!(seen_by("daemon"), "open open open\n");

    let watch =
        format!("for _ in $(seq 900); do [ -e go ] && break; {devices} >seen.new; mv seen.new seen; sleep 0.1; done");
    let staying = login(&cluster, "nobody", &watch).spawn().unwrap();
    assert_eq!(cluster.await_line("seen"), "denied open denied");
    cancel(node, &own.id);
    until_equal(|| cluster.read("seen"), "denied denied denied\n");
    cluster.write("go", "");
    Outcome::of_child(staying).ok();

    signal(node.pid(), Signal::SIGSTOP);
    assert_eq!(seen_by("nobody"), "open open open\n");
    node.kill();
    assert_eq!(seen_by("nobody"), "open open open\n");
}
