//! What `show` and `audit` print from the records.

use serde_json::json;

use crate::support::{AWAIT_GO, BINARY, Cluster, NOBODY, Terminal, has_root};

/// The value of one of `show`'s fields.
#[track_caller]
fn field<'a>(shown: &'a str, name: &str) -> &'a str {
    let value = shown.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix("  "));
    value.unwrap_or_else(|| panic!("no {name} in\n{shown}")).trim()
}

#[test]
fn show_has_the_command_and_what_was_really_given() {
    let cluster = Cluster::of(2);
    let id = cluster[0].submit(&["--exclusive", "--mem", "1G"], "echo \"it's\"\x1b");
    let job = cluster[1].finished(&id);
    assert_eq!(job["command"], json!(["sh", "-c", "echo \"it's\"\x1b"]));
    assert_eq!([&job["cpus"], &job["given_cpus"], &job["attempts"][0]["cpus"]], [&json!(null), &json!(4), &json!(4)]);
    let shown = cluster[1].run(&["show", &id]).ok();
    assert_eq!(field(&shown, "Command"), r#"sh -c 'echo "it'\''s"\u{1b}'"#);
    assert_eq!([field(&shown, "Asked for"), field(&shown, "Given")], ["1G of memory", "4 cores, 1G of memory"]);
    cluster[1].run(&["show", &id, "--script"]).refused("script");
}

#[test]
fn a_script_comes_back_byte_for_byte_except_on_a_terminal() {
    let cluster = Cluster::of(2);
    let script = [&b"#!/bin/sh\n\t: \x1b[2J \xff\r\n# "[..], &[b'x'; 2000]].concat();
    let id = cluster[0].run(&["submit", &cluster.write("job.sh", &script), "two words"]).ok().trim().to_string();
    cluster[1].finished(&id);
    cluster.write("job.sh", "changed");
    assert_eq!(cluster[1].command(&["show", &id, "--script"]).output().unwrap().stdout, script);
    assert_eq!(cluster[1].show(&id)["command"], json!(["job.sh", "two words"]));
    let before = Terminal::run(cluster[1].command(&["show", &id, "--script"])).see("xxx");
    assert_eq!(before, "#!/bin/sh\r\n\t: \\u{1b}[2J \u{fffd}\\r\r\n# ");
}

#[test]
fn show_lists_each_attempt_and_step() {
    let cluster = Cluster::of(1);
    let id =
        cluster[0].submit(&["--retries", "1"], &format!("{BINARY} step -- sh -c 'exit $((6 - PEERQ_ATTEMPT * 3))'"));
    let job = cluster[0].finished(&id);
    let attempts = job["attempts"].as_array().unwrap();
    let endings: Vec<_> =
        attempts.iter().map(|it| json!([it["attempt"], it["state"], it["steps"][0]["exit_code"]])).collect();
    assert_eq!(endings, [json!([1, "failed", 3]), json!([2, "completed", 0])]);
    let shown = cluster[0].run(&["show", &id]).ok();
    let starts = |table: &str, count| -> Vec<String> {
        table.lines().skip(1).map(|row| row.split_whitespace().take(count).collect::<Vec<_>>().join(" ")).collect()
    };
    let [_, attempts, steps] = shown.split("\n\n").collect::<Vec<_>>()[..] else { panic!("{shown}") };
    assert_eq!(starts(attempts, 3), ["1 a failed", "2 a completed"]);
    assert_eq!(starts(steps, 5), ["0 sh 1 a 3", "0 sh 2 a 0"]);
}

#[test]
fn an_admins_cancel_is_named_and_audited_and_the_command_stays_private() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let id = node.run_as(NOBODY, &["submit", "--", "sh", "-c", AWAIT_GO]).ok().trim().to_string();
    node.await_state(&id, "running");
    node.run(&["set", "account", "lab", "shares=2"]).ok();
    node.run(&["cancel", &id]).ok();
    node.finished(&id);
    let [owners, strangers] = [NOBODY, 1].map(|uid| node.run_as(uid, &["show", &id]).ok());
    assert_eq!([field(&owners, "Cancelled by"), field(&strangers, "Cancelled by")], ["root"; 2]);
    assert!(owners.contains("sleep") && !strangers.contains("sleep"), "{owners}{strangers}");

    let actions = |options: &[&str]| -> Vec<String> {
        let all = node.json(&[&["audit"], options].concat());
        all.as_array().unwrap().iter().map(|it| it["action"].as_str().unwrap().into()).collect()
    };
    assert_eq!(actions(&["--user", "root", "--node", "a", "--since", "1h"]), ["set account", "cancel"]);
    assert_eq!([actions(&["--job", &id]), actions(&["--limit", "1"])], [["cancel"]; 2]);
    assert_eq!(actions(&["--action", "set*"]), ["set account"]);
    assert_eq!([actions(&["--user", "nobody"]), actions(&["--until", "1h"])], [[""; 0]; 2]);
    assert!(node.run(&["audit", "--limit", "1"]).err.contains("the latest 1"));
    let (table, csv) = (node.run(&["audit"]).ok(), node.run(&["audit", "--csv", "--job", &id]).ok());
    assert!(table.starts_with("TIME ") && table.lines().count() == 3, "{table}");
    assert!(csv.starts_with("time,user,uid,node,action,jobs,owner,details\n"), "{csv}");
    assert!(csv.contains(&format!("Z,root,0,a,cancel,{id},nobody,")), "{csv}");
}

#[test]
fn a_task_that_never_started_says_how_it_ended_in_every_command() {
    let cluster = Cluster::of(1);
    let (node, id) = (&cluster[0], cluster[0].submit(&["--hold", "--array", "1-3"], "true"));
    let task = format!("{id}_2");
    assert!(node.run(&["why", &task]).ok().contains("held"));
    node.run(&["cancel", &id]).ok();
    let job = node.finished(&task);
    assert!(job["reason"] == "it was cancelled" && job["ended_ms"].is_u64(), "{job}");
    assert_eq!(node.json(&["report", &task])["state"], "cancelled");
    assert!(node.run(&["why", &task]).ok().contains(&format!("{task} (sh) is cancelled")));
    node.run(&["cancel", &task]).ok();
}
