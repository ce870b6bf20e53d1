//! `peerq why`

use serde_json::json;

use super::words;
use crate::support::{Cluster, until};

#[test]
fn it_names_the_short_resource_its_holders_the_jobs_ahead_and_a_start() {
    let mut cluster = Cluster::of(1);
    cluster.add_with_gpus("b", &["a100"; 2]);
    cluster.add_with_gpus("c", &["h100"; 2]);
    let holder = cluster[0].occupy("--gpus a100:2 --time 1h");
    let [ahead, id] = [0, 1].map(|_| cluster[0].submit(&words("--gpus a100:2 --time 2h"), "true"));
    until("the holder to be known", || {
        cluster[2].json(&["why", &id])["holders"][0].as_str().is_some_and(|it| it.contains("left"))
    });
    let why = cluster[2].json(&["why", &id]);
    assert_eq!(
        json!([why["obstacle"], why["remedy"], why["ahead_count"]]),
        json!(["it is waiting for 2 free a100 GPUs", "--gpus h100:2", 1])
    );
    let wait_ms = why["start_ms"].as_u64().unwrap() - cluster[2].show(&holder)["started_ms"].as_u64().unwrap();
    assert_eq!((wait_ms + 150_000) / 300_000 * 5, 180);
    let text = cluster[2].run(&["why", &id]).ok();
    assert!([&holder, &ahead].iter().all(|other| text.contains(&format!("job {other} of"))), "{text}");
}

#[test]
fn following_its_advice_starts_the_job() {
    let cluster = Cluster::of(1);
    cluster[0].occupy("--cpus 2 --time 1h");
    let big = cluster[0].submit(&words("--cpus 4"), "true");
    let id = cluster[0].submit(&words("--time 3h"), "true");
    assert_eq!(cluster[0].json(&["why", &big])["remedy"], "--cpus 2");
    let advice = cluster[0].json(&["why", &id])["remedy"].as_str().unwrap().to_string();
    cluster[0].run(&words(&format!("update {id} {advice}"))).ok();
    cluster[0].run(&["wait", &id]).ok();
}

#[test]
fn it_names_a_node_that_is_down_and_says_why_a_job_ended() {
    let cluster = Cluster::of(3);
    cluster[2].kill();
    cluster[0].await_node("c", "down");
    assert!(cluster[0].run(&["why", &cluster[0].submit(&["--on", "c"], "true")]).ok().contains("waiting for c (down)"));
    let id = cluster[0].submit(&[], "exit 3");
    cluster[0].finished(&id);
    assert!(cluster[0].run(&["why", &id]).ok().contains("it exited with status 3"));
}
