//! What a submit carries to its job, and that it makes one job.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Read},
    os::unix::net::{UnixListener, UnixStream},
    thread,
};

use serde_json::{Value, json};

use crate::support::{AWAIT_GO, Cluster, Outcome};

#[test]
fn a_script_runs_as_it_was_at_submit_with_its_arguments_folder_and_environment() {
    let cluster = Cluster::of(2);
    cluster[0].submit(&["--on", "b", "--cpus", "4"], AWAIT_GO);
    let facts = "$1|$2|$PWD|$COLOUR|$PEERQ_JOB_ID|$PEERQ_ATTEMPT|$PEERQ_NODE|$PEERQ_DIR|${CUDA_VISIBLE_DEVICES-unset}";
    cluster.write("job.sh", format!("#!/bin/sh\necho \"{facts}\"\necho trouble >&2\n"));
    let mut submit = cluster[0].command(&["submit", "--on", "b", "job.sh", "two words", "--cpus"]);
    let id = Outcome::of(submit.env("COLOUR", "$(red)").env("CUDA_VISIBLE_DEVICES", "3")).ok().trim().to_string();
    cluster.write("job.sh", "echo edited\n");
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&id)["name"], "job.sh");
    let (work, dir) = (cluster.work.display(), cluster[1].dir.display());
    let expected = format!("two words|--cpus|{work}|$(red)|{id}|1|b|{dir}|\ntrouble\n");
    assert_eq!(cluster.read(&format!("slurm-{id}.out")), expected);
}

#[test]
fn a_script_runs_however_it_was_saved() {
    let cluster = Cluster::of(1);
    let clean = "#!/bin/bash\nif true; then\n  echo é\nfi\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [windows.into_bytes(), utf16, format!("\n{clean}").into_bytes(), "echo é".into()] {
        cluster.write("job.sh", &saved);
        let id = cluster[0].run(&["submit", "job.sh"]).ok().trim().to_string();
        assert_eq!(cluster[0].finished(&id)["state"], "completed", "{saved:?}");
        assert_eq!(cluster[0].run(&["logs", &id]).ok(), "é\n");
    }
}

#[test]
fn the_largest_script_reaches_another_node_and_one_byte_more_is_refused() {
    let cluster = Cluster::of(3);
    let script = |size: usize| format!("#{}\necho end\n", "x".repeat(size - "#\necho end\n".len()));
    cluster.write("job.sh", script(4 << 20));
    let id = cluster[0].run(&["submit", "--on", "c", "job.sh"]).ok().trim().to_string();
    cluster[0].finished(&id);
    assert_eq!(cluster[1].run(&["logs", &id]).ok(), "end\n");
    cluster.write("job.sh", script((4 << 20) + 1));
    cluster[0].run(&["submit", "job.sh"]).refused("the limit is 4 MiB");
}

#[test]
fn an_exit_status_or_signal_is_recorded_and_fails_a_wait() {
    let cluster = Cluster::of(1);
    let [good, bad, killed] = ["true", "exit 7", "kill -SEGV $$"].map(|shell| cluster[0].submit(&[], shell));
    for (id, state, code) in [(&good, "completed", 0), (&bad, "failed", 7), (&killed, "failed", 139)] {
        let job = cluster[0].finished(id);
        assert_eq!((&job["state"], &job["exit_code"]), (&state.into(), &code.into()));
    }
    cluster[0].run(&["wait", &good, &bad]).refused("exited with status 7");
    assert_eq!(cluster[0].json(&["jobs"]), json!([]));
    assert_eq!(cluster[0].json(&["jobs", "--all"]).as_array().unwrap().len(), 3);
}

#[test]
fn an_array_runs_each_index_once_and_no_more_at_a_time_than_it_says() {
    let cluster = Cluster::of(3);
    let shell = "echo + >> moves; echo $PEERQ_TASK_ID; sleep 0.1; echo - >> moves";
    let id = cluster[1].submit(&["--array", "0-40:2%3"], shell);
    assert_eq!(cluster[2].finished(&id)["array"]["states"], json!({"completed": 21}));
    for task in (0..=40).step_by(2) {
        assert_eq!(cluster.read(&format!("slurm-{id}_{task}.out")), format!("{task}\n"));
    }
    let moves: Vec<i32> = cluster.read("moves").lines().map(|line| if line == "+" { 1 } else { -1 }).collect();
    assert_eq!(moves.len(), 42);
    assert!((1..moves.len()).all(|count| moves[..count].iter().sum::<i32>() <= 3), "{moves:?}");
}

#[test]
fn a_thousand_jobs_from_three_nodes_each_run_once() {
    let cluster = Cluster::of(3);
    let submitters = cluster.nodes.iter().zip([334, 333, 333]).map(|(node, count)| {
        let mut submit = node.command(&["submit", "-o", "/dev/null", "--", "sh", "-c", "echo $PEERQ_JOB_ID >> ran"]);
        thread::spawn(move || (0..count).map(|_| Outcome::of(&mut submit).ok().trim().into()).collect::<Vec<String>>())
    });
    let mut ids: Vec<String> = submitters.collect::<Vec<_>>().into_iter().flat_map(|it| it.join().unwrap()).collect();
    ids.sort();
    assert_eq!(ids.iter().collect::<BTreeSet<_>>().len(), 1000);
    cluster[0].run(&["wait"].into_iter().chain(ids.iter().map(String::as_str)).collect::<Vec<_>>()).ok();
    let mut ran = cluster.await_lines("ran", 1000);
    ran.sort();
    assert_eq!(ran, ids);
}

#[test]
fn a_submit_whose_reply_is_dropped_gets_the_same_id_and_runs_once() {
    let cluster = Cluster::of(3);
    let relay = cluster.root.path().join("relay");
    fs::create_dir(&relay).unwrap();
    let (listener, socket) = (UnixListener::bind(relay.join("peerq.sock")).unwrap(), cluster[0].dir.join("peerq.sock"));
    let mut submit = cluster[0].command(&["submit", "--", "sh", "-c", "echo $PEERQ_JOB_ID >> ran"]);
    submit.env("PEERQ_DIR", &relay);
    let client = thread::spawn(move || Outcome::of(&mut submit).ok());
    // The second reply is lost along with the daemon, so the third has only the disk to go by.
    for tries in 1..=3 {
        let (mut near, mut far) = (listener.accept().unwrap().0, UnixStream::connect(&socket).unwrap());
        let (mut from_near, mut to_far) = (near.try_clone().unwrap(), far.try_clone().unwrap());
        thread::spawn(move || io::copy(&mut from_near, &mut to_far));
        if tries == 3 {
            io::copy(&mut far, &mut near).unwrap();
            break;
        }
        far.read_exact(&mut [0]).unwrap();
        if tries == 2 {
            cluster[0].kill();
            cluster[0].start();
        }
        near.shutdown(std::net::Shutdown::Both).unwrap();
    }
    let id = client.join().unwrap();
    cluster[0].finished(id.trim());
    assert_eq!(cluster[0].json(&["jobs", "--all"]).as_array().unwrap().len(), 1);
    assert_eq!(cluster.read("ran"), id);
}

#[test]
fn a_name_may_hold_anything_and_stays_text() {
    let cluster = Cluster::of(1);
    let name = "-\x1b[2J\n'; $(touch x) ../名";
    let id = cluster[0].submit(&["--name", name, "--output", "%x.out"], "echo ran");
    assert_eq!(cluster[0].finished(&id)["name"], name);
    let table = cluster[0].run(&["jobs", "--all"]).ok();
    assert_eq!(table.lines().count(), 2, "{table}");
    assert!(!table.contains('\x1b') && !cluster[0].run(&["show", &id]).ok().contains('\x1b'));
    let files: Vec<_> = fs::read_dir(&cluster.work).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(files, ["-_[2J_'; $(touch x) .._名.out"]);
}

#[test]
fn a_dry_run_needs_no_node_and_leaves_what_is_open_null() {
    let cluster = Cluster::empty();
    let options = "submit --dry-run --json --gpus A100:2 --mem 1.5G --time 1-12:00:00 --array 1-100%8 -- ./train";
    let printed = cluster.prepare("absent", &[]).run(&options.split(' ').collect::<Vec<_>>()).ok();
    let expected = json!({
        "name": "train", "nodes": null, "tasks": null, "cpus_per_task": null, "gpus_per_node": 2, "gpus_total": 2,
        "gpu_type": "A100", "mem_mib_per_node": 1536, "mem_mib_per_cpu": null, "time_limit_s": 129_600,
        "array_count": 100, "array_max_running": 8, "partition": null, "retries": null,
    });
    assert_eq!(serde_json::from_str::<Value>(&printed).unwrap(), expected);
}
