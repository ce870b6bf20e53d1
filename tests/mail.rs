//! Mail about jobs, through a mailer that writes to a file.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::support::{AWAIT_GO, Cluster, NOBODY, has_root, until_equal};

fn with_mailer() -> Cluster {
    let mut cluster = Cluster::empty();
    let work = cluster.work.display();
    let script = format!(
        "#!/bin/sh\ncat > {work}/text$PEERQ_JOB_ID\nprintf '%s\\n' \"$(id -u) $*\" >> {work}/sent$PEERQ_JOB_ID\n"
    );
    let mailer = cluster.write("mailer", script);
    fs::set_permissions(&mailer, fs::Permissions::from_mode(0o755)).unwrap();
    let config = cluster.write("node.toml", format!("mailer = \"{mailer}\""));
    cluster.add("a", &["--config", &config]);
    cluster
}

/// Without the sender's uid.
fn subjects(cluster: &Cluster, id: u32) -> Vec<String> {
    cluster.read(&format!("sent{id}")).lines().map(|line| line.split_once(" -s Peerq job ").unwrap().1.into()).collect()
}

#[test]
fn every_dialect_asks_for_mail() {
    let cluster = with_mailer();
    let node = &cluster[0];
    for line in [
        "sbatch -J quiet --mail-type=FAIL --mail-user=a@example.org --wrap true",
        "sbatch -J all -a 1-3 --mail-type=BEGIN,END --mail-user=a@example.org,b --wrap true",
        "echo false | qsub -N pbs -m a -M c@example.org",
        "bsub -J lsf -N -u d true",
    ] {
        assert_eq!(node.shell(line).err, "", "{line}");
    }
    until_equal(
        || subjects(&cluster, 21),
        ["21 (all): started a@example.org b", "21 (all): completed a@example.org b"],
    );
    until_equal(|| subjects(&cluster, 31), ["31 (pbs): failed c@example.org"]);
    until_equal(|| subjects(&cluster, 41), ["41 (lsf): completed d"]);
    assert!(cluster.read("text31").contains("\nReason: it exited with status 1\n"));
    node.finished("11");
    assert_eq!(cluster.read("sent11"), "");
    let odd = node.shell("sbatch --mail-type=END --mail-user=-Sx --wrap true");
    assert!(odd.code == Some(0) && odd.err.contains("no mail will be sent: \"-Sx\" is not a mail address"), "{odd:?}");
}

#[test]
fn mail_outlasts_a_restart_and_is_sent_as_the_jobs_user() {
    if !has_root() {
        return;
    }
    let cluster = with_mailer();
    let node = &cluster[0];
    node.run_as(NOBODY, &["submit", "--mail", "end", "--name", "x\n~!y", "--", "sh", "-c", AWAIT_GO]).ok();
    node.submit(&["--mail", "start,fail", "--mail-to", "ops", "--name", "held", "--hold"], "true");
    node.await_state("11", "running");
    node.kill();
    cluster.write("go", "");
    node.start();
    assert_eq!(cluster.await_line("sent11"), format!(r"{NOBODY} -s Peerq job 11 (x\n~!y): completed nobody"));
    assert!(!cluster.read("text11").contains("\n~"));
    node.run(&["cancel", "21"]).ok();
    until_equal(|| subjects(&cluster, 21), ["21 (held): cancelled ops"]);
}
