//! A default output name never costs an earlier file.

use crate::support::{AWAIT_GO, Cluster, until_equal};

#[test]
fn an_earlier_file_of_a_default_name_is_kept_in_every_dialect() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    cluster.write("job", "#!/bin/sh\necho new\n");
    std::fs::create_dir(cluster.work.join("logs")).unwrap();
    let cases: [(&str, &str, &[&str]); 8] = [
        ("sbatch job", "11", &["slurm-11.out"]),
        ("sbatch -a 1-2 job", "21_2", &["slurm-21_2.out", "slurm-21_1.out"]),
        ("qsub job", "31", &["job.o31", "job.e31"]),
        ("qsub -J 1-2 job", "41_1", &["job.o41.1", "job.e41.2"]),
        ("qsub -t 1-2 -o logs/ job", "51_1", &["logs/job.o51-1", "job.e51-2"]),
        ("bsub < job", "61", &["lsf-61.out"]),
        ("bsub -oo logs -eo logs < job", "71", &["logs/71.out", "logs/71.err"]),
        (&format!("{} submit job", crate::support::BINARY), "81", &["slurm-81.out"]),
    ];
    for (line, id, files) in cases {
        files.iter().for_each(|file| drop(cluster.write(file, "earlier\n")));
        cluster.write(&format!("{}.old-1", files[0]), "earliest\n");
        node.shell(line).ok();
        node.finished(&id[..2]);
        assert_eq!(node.run(&["logs", id]).ok(), "new\n", "{line}");
        assert_eq!(node.show(id)["output"], cluster.work.join(files[0]).to_str().unwrap());
        let kept = |file: &str, number: u8| cluster.read(&format!("{file}.old-{number}"));
        assert_eq!([kept(files[0], 1), kept(files[0], 2)], ["earliest\n", "earlier\n"], "{line}");
        files[1..].iter().for_each(|file| assert_eq!(kept(file, 1), "earlier\n", "{line}"));
    }
}

#[test]
fn a_retry_appends_to_its_own_file_and_a_given_name_starts_afresh() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    cluster.write("slurm-11.out", "earlier\n");
    let id = node.submit(&[], &format!("echo try $PEERQ_ATTEMPT; {AWAIT_GO}"));
    until_equal(|| cluster.read("slurm-11.out"), "try 1\n");
    node.run(&["requeue", &id]).ok();
    until_equal(|| cluster.read("slurm-11.out").lines().filter(|line| line.starts_with("try")).count(), 2);
    assert_eq!([1, 2].map(|number| cluster.read(&format!("slurm-11.out.old-{number}"))), ["earlier\n", ""]);

    for (options, file, expected) in
        [(&["--output", "mine"][..], "mine", "new\n"), (&["--append"], "slurm-31.out", "earlier\nnew\n")]
    {
        cluster.write(file, "earlier\n");
        node.finished(&node.submit(options, "echo new"));
        assert_eq!(cluster.read(file), expected);
        assert!(!cluster.work.join(format!("{file}.old-1")).exists());
    }
}
