//! Makes the store and the JSON samples of a new format, with nothing in them of the machine that made them.

use std::{env, fs, sync::Once};

use super::*;
use crate::support::Outcome;

/// These tell of the past, so their values must stay too.
pub const EXACT: [&str; 5] = ["show 11", "show 21", "show 21_3", "set", "history --until 2100-01-01 --account vision"];
const OTHERS: [&str; 11] = [
    "jobs --all",
    "show 41",
    "why 51",
    "nodes",
    "gpus",
    "status",
    "shares",
    "usage --since 2027-01-01 --until 2100-01-01",
    "report 11",
    "submit --dry-run --gpus a100:2 --time 1h train.sh",
    "submit --hold train.sh",
];

pub fn record_if_asked() {
    static ONCE: Once = Once::new();
    let format = peerq_gossip::codec::FORMAT;
    ONCE.call_once(|| {
        if env::var_os("PEERQ_RECORD").is_some() && !folder(format).join("store.db").exists() {
            record_store(format);
            record_answers(format);
        }
    });
}

fn record_store(format: u8) {
    let mut cluster = Cluster::empty();
    let config = cluster.write("node.toml", DECLARED_GPUS.repeat(2));
    cluster.add("gpu1", &["--config", &config]);
    let node = &cluster[0];
    for setting in [
        "retention 3650d",
        "lease 2m",
        "admin ada",
        "account vision shares=3",
        "partition main nodes=gpu* max_time=4h default=true",
        "user * max_gpus=16",
    ] {
        node.run(&["set"].into_iter().chain(setting.split(' ')).collect::<Vec<_>>()).ok();
    }
    let submit = |id: &str, options: &str, shell: &str| {
        let mut command = node.command(&["submit", "--output", "/dev/null"]);
        command.env_clear().env("PATH", "/usr/bin:/bin").env("DATASET", "imagenet");
        command.env("PEERQ_DIR", &node.dir).current_dir("/").args(options.split(' '));
        assert_eq!(Outcome::of(command.args(["--", "sh", "-c", shell, "an argument"])).ok().trim(), id);
    };
    submit(COMPLETED, "--name train --account vision --gpus a100:1 --time 1h", "sleep 12");
    submit(HALF_FAILED, "--name sweep --account vision --array 1-4", "[ $PEERQ_TASK_ID -le 2 ]");
    [COMPLETED, HALF_FAILED].iter().for_each(|id| drop(node.finished(id)));
    submit(HELD, "--name held --hold", r#"[ "$0, $DATASET" = "an argument, imagenet" ]"#);
    submit(DEPENDENT, &format!("--name evaluate --after-ok {HELD}"), "true");
    submit(WAS_RUNNING, "--name long --gpus 2", "[ $PEERQ_ATTEMPT -gt 1 ] || sleep 1000");
    node.await_state(WAS_RUNNING, "running");
    node.run(&["drain", "--reason", "an upgrade"]).ok();
    node.stop();
    fs::create_dir_all(folder(format)).unwrap();
    let [databases @ .., payloads] = STATE_FILES;
    for name in databases {
        let database = rusqlite::Connection::open(node.dir.join(name)).unwrap();
        database.execute("VACUUM INTO ?", [folder(format).join(name).to_str()]).unwrap();
    }
    copy_all(&node.dir.join(payloads), &folder(format));
}

fn record_answers(format: u8) {
    let cluster = reopened(format);
    let ask = |command: &&str| (command.to_string(), answer(&cluster, command));
    let answers: serde_json::Map<String, Value> = EXACT.iter().chain(&OTHERS).map(ask).collect();
    let text = serde_json::to_string_pretty(&answers).unwrap();
    let text = text.replace(cluster[0].dir.to_str().unwrap(), "/var/lib/peerq");
    let text = text.replace(cluster.work.to_str().unwrap(), "/home/ada");
    fs::write(folder(format).join("answers.json"), text + "\n").unwrap();
}
