//! Machines with networks and host names of their own, on one bridge that the host cannot see.

use std::{fs, process::Command};

use nix::sched::{CloneFlags, unshare};

use super::{Cluster, Node, Outcome, has_root};

pub struct Network(());

#[track_caller]
pub fn shell(line: &str) {
    Outcome::of(Command::new("sh").args(["-ec", line])).ok();
}

impl Network {
    /// Moves the calling thread into namespaces of its own. Without root it says that the test is skipped.
    pub fn build() -> Option<Self> {
        has_root().then(|| {
            unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).unwrap();
            shell("mount --make-rprivate / && mount -t tmpfs test /run && ip link add switch up type bridge");
            shell("touch /run/hosts && mount --bind /run/hosts /etc/hosts");
            Self(())
        })
    }

    /// A machine with these addresses, and its node, which is not started and has no option but its size.
    pub fn machine(&self, cluster: &Cluster, name: &str, host_name: &str, addresses: &[&str]) -> Node {
        shell(&format!(
            "touch /run/{name} && unshare --net=/run/{name} ip link set lo up
             ip link add port-{name} up master switch type veth peer name eth0 netns /run/{name}"
        ));
        self.run_on(name, "ip link set eth0 up");
        self.set_addresses(name, addresses);
        let mut node = cluster.prepare(name, &[]);
        node.arguments.drain(..4);
        let start = format!("echo {host_name} >/proc/sys/kernel/hostname && exec \"$0\" \"$@\"");
        node.wrapper =
            ["nsenter", &format!("--net=/run/{name}"), "unshare", "--uts", "sh", "-c", &start].map(Into::into).into();
        node
    }

    #[track_caller]
    pub fn run_on(&self, machine: &str, line: &str) {
        Outcome::of(Command::new("nsenter").args([&format!("--net=/run/{machine}"), "sh", "-ec", line])).ok();
    }

    pub fn set_addresses(&self, machine: &str, addresses: &[&str]) {
        let add = |it: &&str| format!("; ip address add {it} dev eth0 {}", if it.contains(':') { "nodad" } else { "" });
        self.run_on(
            machine,
            &format!("ip address flush dev eth0 scope global{}", String::from_iter(addresses.iter().map(add))),
        );
    }

    /// Replaces every machine's `/etc/hosts`.
    pub fn set_hosts(&self, text: &str) {
        fs::write("/run/hosts", text).unwrap();
    }
}
