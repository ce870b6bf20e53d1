//! The same lines of shell, against Debian's Slurm and against Peerq.

mod accounting;
mod jobs;
mod json;
mod listings;
mod steps;

use std::{cell::RefCell, collections::BTreeMap, fs, path::PathBuf, process::Command, time::Instant};

use peerq_chaos::slurm::{Node, Slurm};

use crate::support::{Cluster, Outcome, PATIENCE, eventually, has_root, skip};

const PAGE: &str = include_str!("../../../docs/using/migrating.md");

const NODES: [Node; 3] = [
    Node { name: "gpu-node-01", cpus: 4, mem_mib: 64_000, gpus: &["1g.5gb"; 14] },
    Node { name: "gpu-node-02", cpus: 4, mem_mib: 64_000, gpus: &["3g.20gb", "3g.20gb", "7g.40gb"] },
    Node { name: "gpu-node-03", cpus: 6, mem_mib: 96_000, gpus: &["7g.40gb"; 2] },
];
/// Peerq imports these.
const PARTITIONS: &str = "PartitionName=gpu Nodes=ALL Default=YES\n\
                          PartitionName=short Nodes=gpu-node-[02-03] MaxTime=1-02:30:00 DefaultTime=30";
/// Slurm numbers its first job as Peerq does, puts older jobs first, starts jobs at once, and changes nothing later by
/// backfill or by purging.
const SETTINGS: &str = "FirstJobId=11\nMinJobAge=3600\nPriorityType=priority/basic\n\
                        SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=-1";

/// For `sed -E`: dates, and spans of less than ten minutes. No job here has a limit so short.
const TIMES: &str = r"s/[0-9]{4}-[0-9-]{5}T[0-9:]{8}/YYYY-MM-DDTHH:MM:SS/g; s/=00:0[0-9]:[0-9]{2}/=ELAPSED/g;
    s/(^|[ |])[0-9]:[0-9]{2}($|[ |])/\1M:SS\2/g; s/^[A-Z][a-z]{2} [A-Z][a-z]{2} [0-9: ]{16}$/DATE/";

struct Twins {
    slurm: Slurm,
    cluster: Cluster,
    slurms_work: PathBuf,
    /// They are gathered, so that one run shows them all.
    differences: RefCell<Vec<String>>,
}

impl Twins {
    fn start() -> Option<Self> {
        Self::start_with("")
    }

    /// With further lines of slurm.conf.
    fn start_with(settings: &str) -> Option<Self> {
        if !has_root() {
            return None;
        } else if !Slurm::is_unpacked() {
            skip("the Slurm that .ci/install unpacks");
            return None;
        }
        let slurm = Slurm::start(&NODES, &format!("{SETTINGS}\n{settings}\n{PARTITIONS}")).unwrap();
        let mut cluster = Cluster::empty();
        for Node { name, cpus, mem_mib, gpus } in NODES {
            let tables: String =
                gpus.iter().map(|kind| format!("[[gpu]]\ntype = \"{kind}\"\nmemory = \"5G\"\n")).collect();
            let config = cluster.write(&format!("../{name}.toml"), tables);
            cluster.add(name, &["--config", &config, "--cpus", &cpus.to_string(), "--mem", &mem_mib.to_string()]);
        }
        cluster[0].run(&["import", &cluster.write("../slurm.conf", PARTITIONS)]).ok();
        let slurms_work = cluster.work.with_file_name("twin");
        fs::create_dir(&slurms_work).unwrap();
        Some(Self { slurm, cluster, slurms_work, differences: RefCell::default() })
    }

    /// Slurm's output and exit status, and then Peerq's. The wording of errors differs on purpose.
    fn run(&self, line: &str) -> [String; 2] {
        let script = format!("{{ ({line}); echo \"status $?\"; }} | sed -E \"s|$PWD|WORK|g\" | sed -E '{TIMES}'");
        let run = |mut shell: Command| Outcome::of(shell.env("LC_ALL", "C").args(["-c", &script])).out;
        [self.slurm.command("sh", &self.slurms_work), self.cluster[0].program("sh")].map(run)
    }

    /// For a line that changes something, or whose answer never changes.
    fn agree(&self, line: &str) -> String {
        let [slurms, ours] = self.run(line);
        if slurms != ours {
            self.differences.borrow_mut().push(format!("$ {line}\n--- Slurm\n{slurms}--- Peerq\n{ours}"));
        }
        ours
    }

    /// Waits until the line prints this under both.
    #[track_caller]
    fn reach(&self, line: &str, expected: &str) {
        let (began, expected) = (Instant::now(), format!("{expected}status 0\n"));
        let is_over =
            |outputs: &[String; 2]| outputs.iter().all(|it| *it == expected) || began.elapsed() > PATIENCE / 2;
        assert_eq!(eventually(line, || Some(self.run(line)).filter(is_over)), [&*expected; 2], "{line}");
    }

    /// A line that submits one job. Slurm's ids are then used up as far as Peerq's next, so that none needs a mask.
    /// Its arrays take further ids as their tasks start, so an array must be a test's last job.
    fn submit(&self, line: &str) -> String {
        let said = self.agree(line);
        let latest =
            self.cluster[0].json(&["jobs", "--all"]).as_array().unwrap().last().unwrap()["id"].as_u64().unwrap();
        // A trial takes an id.
        let trial = "sbatch --test-only --mem=1 --wrap true 2>&1 | sed -nE 's/.* Job ([0-9]+) to start.*/\\1/p'";
        let use_up = format!("until [ \"$({trial})\" -ge {} ]; do :; done", latest + 9);
        Outcome::of(self.slurm.command("sh", &self.slurms_work).args(["-c", &use_up])).ok();
        said
    }

    /// For a line that prints `KEY=VALUE` words. Peerq may lack the keys in `absent`, and have other values for those
    /// in `unlike`, which the manual must explain.
    fn agree_by_key(&self, line: &str, absent: impl Fn(&str) -> bool, unlike: &[&str]) {
        unlike.iter().for_each(|key| assert!(PAGE.contains(&format!("`{key}`")), "the manual says nothing of {key}"));
        let outputs = self.run(line);
        let [slurms, ours] = outputs
            .each_ref()
            .map(|text| text.split_whitespace().filter_map(|word| word.split_once('=')).collect::<BTreeMap<_, _>>());
        assert!(slurms.len() > 1 && ours.len() > 1, "{line}: {outputs:?}");
        let keys = slurms.keys().chain(ours.keys().filter(|key| !slurms.contains_key(*key)));
        let is_excused = |key: &str| unlike.contains(&key) || (!ours.contains_key(key) && absent(key));
        // The two jobs start moments apart.
        let time = |all: &BTreeMap<&str, &str>, key: &str| {
            all.get(key)?.parse::<u64>().ok().filter(|_| key.ends_with("_TIME"))
        };
        let is_near = |key: &str| {
            time(&slurms, key).zip(time(&ours, key)).is_some_and(|(a, b)| a.abs_diff(b) < PATIENCE.as_secs())
        };
        let faults = keys.filter(|key| slurms.get(*key) != ours.get(*key) && !is_excused(key) && !is_near(key));
        let faults: String =
            faults.map(|key| format!("{key}: {:?} in Slurm, {:?} here\n", slurms.get(key), ours.get(key))).collect();
        self.differences.borrow_mut().extend((!faults.is_empty()).then(|| format!("$ {line}\n{faults}")));
    }
}

impl Drop for Twins {
    fn drop(&mut self) {
        let differences = self.differences.take().join("\n");
        eprintln!("{differences}");
        assert!(differences.is_empty() || std::thread::panicking(), "Peerq differs from Slurm");
    }
}
