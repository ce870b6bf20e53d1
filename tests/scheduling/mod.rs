//! Who runs next, and where: policy on real nodes.

mod arrays;
mod backfill;
mod budgets;
mod caps;
mod checkpoints;
mod dependencies;
mod gangs;
mod groups;
mod loopholes;
mod maintenance;
mod preemption;
mod priority;
mod retries;
mod rules;
mod settings_file;
mod why;

use crate::support::{AWAIT_GO, Cluster, Node, until_equal};

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

impl Cluster {
    /// Adds a node with declared GPUs of these types.
    fn add_with_gpus(&mut self, name: &str, kinds: &[&str]) {
        let tables: String =
            kinds.iter().map(|kind| format!("[[gpu]]\ntype = \"{kind}\"\nmemory = \"40G\"\n")).collect();
        let config = self.write(&format!("{name}.toml"), tables);
        self.add(name, &["--config", &config]);
    }
}

impl Node {
    /// Starts a job that runs until `go`.
    #[track_caller]
    fn occupy(&self, options: &str) -> String {
        let id = self.submit(&words(options), AWAIT_GO);
        self.await_state(&id, "running");
        id
    }

    #[track_caller]
    fn submit_as(&self, uid: u32, options: &str, shell: &str) -> String {
        self.run_as(uid, &[&["submit"], &words(options)[..], &["--", "sh", "-c", shell]].concat()).ok().trim().into()
    }

    #[track_caller]
    fn await_reason(&self, id: &str, part: &str) {
        let reason = || self.show(id)["reason"].as_str().unwrap_or_default().to_string();
        until_equal(|| Some(reason()).filter(|reason| !reason.contains(part)).unwrap_or(part.into()), part);
    }

    /// Changes a setting, and waits until this other node has it too.
    #[track_caller]
    fn set(&self, line: &str, witness: &Node) {
        self.run(&[&["set"], &words(line)[..]].concat()).ok();
        until_equal(|| witness.json(&["set"]), self.json(&["set"]));
    }
}
