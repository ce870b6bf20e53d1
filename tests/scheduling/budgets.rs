//! Budgets of GPU time.

use serde_json::json;

use super::words;
use crate::support::{Cluster, NOBODY, has_root, until};

#[test]
fn a_spent_budget_stops_new_gpu_jobs_until_its_period_has_passed() {
    let mut cluster = Cluster::of(1);
    cluster.add_with_gpus("b", &["a100"; 4]);
    let node = &cluster[0];
    node.set("user * gpu_hours=0.001 period=1d max_gpus=4", &cluster[1]);
    let first = node.occupy("--gpus 3 --cpus 1 --mem 1G");
    until("the budget to be spent", || node.run(&["shares"]).ok().contains(" 0 of 0.001 GPU-hours in 1d (user "));

    let second = node.submit(&["--gpus", "1"], "true");
    node.await_reason(&second, "has spent its budget of 0.001 GPU-hours in 1d, and has some again in 23h59m");
    let why = node.json(&["why", &second]);
    let [gpus, hours] = [0, 1].map(|index| &why["limits"][index]);
    assert_eq!(
        json!([gpus["key"], gpus["used"], hours["key"], hours["limit"]]),
        json!(["max_gpus", 3.0, "gpu_hours", 0.001])
    );
    assert!(node.run(&["why", &second]).ok().contains("1 of 4 GPUs (user "));
    assert_eq!(node.finished(&node.submit(&[], "true"))["state"], "completed");
    assert_eq!([&first, &second].map(|id| node.show(id)["state"].clone()), ["running", "pending"]);

    cluster.write("go", "");
    assert_eq!(node.finished(&first)["state"], "completed");
    node.await_reason(&second, "has spent its budget");
    node.set("user * period=5s", &cluster[1]);
    assert_eq!(node.finished(&second)["state"], "completed");
}

#[test]
fn an_accounts_budget_is_spent_by_any_of_its_users() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::empty();
    cluster.add_with_gpus("a", &["a100"; 4]);
    let node = &cluster[0];
    let file = cluster
        .write("rules.toml", "[account.lab]\nusers = [\"root\", \"nobody\"]\ngpu_hours = 0.001\nperiod = \"1d\"\n");
    node.run(&["set", "file", &file]).ok();
    node.finished(&node.submit(&["--gpus", "4"], "sleep 1"));
    node.await_reason(&node.submit_as(NOBODY, "--gpus 1", "true"), "account lab has spent its budget");
    node.run_as(1, &words("run --gpus 1 -- true")).ok();
}

#[test]
fn a_budget_without_a_period_is_refused_whole() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.set("user ada gpu_hours=10 period=7d", node);
    let before = node.json(&["set"]);
    for (pairs, cause) in [
        ("bob max_jobs=1 gpu_hours=10", "needs both gpu_hours and a period"),
        ("ada period=none", "needs both gpu_hours and a period"),
        ("ada period=30", "needs a unit"),
        ("ada gpu_hours=nan", "give a number from 0.001"),
    ] {
        node.run(&words(&format!("set user {pairs}"))).refused(cause);
    }
    let file = cluster.write("rules.toml", "[qos.a]\n[account.lab]\ngpu_hours = 10\n");
    node.run(&["set", "file", &file]).refused("line 2: a budget needs both");
    assert_eq!(node.json(&["set"]), before);
}
