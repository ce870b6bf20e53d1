//! `peerq step`: ranks across a job's nodes.

use std::{fs::File, process::Stdio};

use nix::sys::signal::Signal;

use crate::support::{AWAIT_GO, BINARY, Cluster, NOBODY, Node, Outcome, has_root, is_alive, signal, until};

/// A rank that says where it is, and stays.
const STAY: &str = "echo $$ >>pids; exec sleep 600";

/// Runs a line of shell as a job on `nodes` nodes. In it, `step` is `peerq step`.
#[track_caller]
fn job(node: &Node, nodes: usize, shell: &str) -> Outcome {
    node.run(&["run", "--nodes", &nodes.to_string(), "--", "sh", "-c", &with_step(shell)])
}

fn with_step(shell: &str) -> String {
    format!("step() {{ {BINARY} step \"$@\"; }}; {shell}")
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[track_caller]
fn await_pids(cluster: &Cluster, count: usize) -> Vec<u32> {
    cluster.await_lines("pids", count).iter().map(|line| line.parse().unwrap()).collect()
}

#[track_caller]
fn await_deaths(pids: &[u32]) {
    until("the ranks to die", || !pids.iter().copied().any(is_alive));
}

#[test]
fn ranks_share_their_jobs_fence_and_have_the_callers_folder_and_environment() {
    let cluster = Cluster::of(1);
    let look = "echo $(pwd) $(umask) $WORD $PEERQ_JOB_ID $(cksum </proc/self/cgroup)";
    let shell = format!(
        "mkdir sub; cd sub; umask 027; export WORD=set; {look} >&2
         CUDA_VISIBLE_DEVICES=7 step --ranks 2 --label -- sh -c '{look} $CUDA_VISIBLE_DEVICES'"
    );
    let Outcome { code, out, err } = job(&cluster[0], 1, &shell);
    assert!(code == Some(0) && err.contains("/sub 0027 set "), "{err}");
    let own = err.lines().last().unwrap();
    assert_eq!(sorted(&out), [format!("0: {own}"), format!("1: {own}")]);
}

#[test]
fn one_rank_passes_any_bytes_both_ways() {
    let cluster = Cluster::of(1);
    let shell = "head -c 3000000 /dev/urandom >in; export A=$(printf %0100000d 0); export B=$A C=$A D=$A
                 step -- cat <in >out && cmp in out && step -- sh -c 'echo ${#D}; echo aside >&2'";
    let Outcome { code, out, err } = job(&cluster[0], 1, shell);
    assert_eq!((code, out.as_str()), (Some(0), "100000\n"), "{err}");
    assert!(err.ends_with("aside\n"), "{err}");
}

#[test]
fn steps_run_at_once_each_with_a_port_of_its_own_up_to_the_limit() {
    let cluster = Cluster::of(1);
    let shell = format!(
        "for i in $(seq 256); do step -- sh -c 'echo $MASTER_PORT >>ports; exec sleep 600' & done
         {AWAIT_GO}; step -- true"
    );
    let id = cluster[0].submit(&["--mem", "4G"], &with_step(&shell));
    let mut ports = cluster.await_lines("ports", 256);
    ports.sort_unstable();
    ports.dedup();
    assert_eq!(ports.len(), 256);
    std::net::TcpListener::bind(format!("127.0.0.1:{}", ports[0])).unwrap();
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&id)["exit_code"], 1);
    assert!(cluster[0].run(&["logs", &id]).ok().contains("too many steps are running (a node allows 256 for a job"));
}

#[test]
fn what_a_rank_leaves_behind_ends_with_its_step() {
    let cluster = Cluster::of(1);
    let rank = "(setsid sleep 600 & echo $! >left); printf unfinished";
    let shell = format!("step --ranks 2 -- sh -c '{rank}' && ! kill -0 $(cat left) 2>/dev/null");
    assert_eq!(job(&cluster[0], 1, &shell).ok(), "unfinished\nunfinished\n");
}

#[test]
fn bad_steps_are_refused() {
    let cluster = Cluster::of(1);
    let a = &cluster[0];
    a.run(&["step", "--", "true"]).refused("a step runs inside a job");
    Outcome::of(a.command(&["step", "true"]).env("PEERQ_CLAIM", "1")).refused("is not running on a");
    for (arguments, cause) in [
        ("", "COMMAND"),
        ("--ranks 0 true", "--ranks"),
        ("--ranks 1025 true", "at most 1024 ranks on a node"),
        ("--ranks-per-node 1025 true", "1..=1024"),
        ("--ranks 2 --ranks-per-node 2 true", "cannot be used with"),
        ("no-such-command", "cannot start on a: command no-such-command is not on the job's PATH"),
    ] {
        job(a, 1, &format!("step {arguments}")).refused(cause);
    }
}

#[test]
fn only_the_owner_starts_a_step_and_it_runs_as_the_owner() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let a = &cluster[0];
    let submit = ["submit", "--", "sh", "-c", "echo $PEERQ_CLAIM >claim; exec sleep 600"];
    a.run_as(NOBODY, &submit).ok();
    let claim = cluster.await_line("claim");
    let step_as = |uid| Outcome::of(a.command_as(Some(uid), &["step", "id", "-u"]).env("PEERQ_CLAIM", &claim));
    assert_eq!(step_as(NOBODY).ok(), format!("{NOBODY}\n"));
    step_as(1).refused("only its owner may start a step");
    step_as(0).refused("only its owner may start a step");
}

#[test]
fn without_cgroups_ranks_still_end_with_their_job() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::empty();
    let mut node = cluster.prepare("a", &[]);
    std::fs::create_dir(&node.dir).unwrap();
    std::os::unix::fs::chown(&node.dir, Some(NOBODY), None).unwrap();
    node.uid = Some(NOBODY);
    cluster.admit(node);
    let a = &cluster[0];
    let id = a.submit(&[], &format!("echo $PEERQ_CLAIM >claim; {AWAIT_GO}"));
    // The client is outside the job, so only the supervisor can be what ends them.
    let mut step = a.command(&["step", "--ranks", "2", "sh", "-c", &format!("trap '' TERM; {STAY}")]);
    step.env("PEERQ_CLAIM", cluster.await_line("claim")).stderr(File::create(cluster.work.join("err")).unwrap());
    let step = step.stdout(Stdio::null()).spawn().unwrap();
    let pids = await_pids(&cluster, 2);
    cluster.write("go", "");
    assert_eq!(a.finished(&id)["state"], "completed");
    assert!(!pids.iter().copied().any(is_alive));
    assert_eq!(Outcome::of_child(step).code, Some(1));
    assert!(cluster.read("err").contains("the step failed on a: its ranks were killed"), "{}", cluster.read("err"));
}

#[test]
fn ranks_on_every_node_learn_their_places_and_one_free_master_port() {
    let cluster = Cluster::of(2);
    let rank = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $NODE_RANK $PEERQ_NODE; echo $MASTER_ADDR:$MASTER_PORT >>masters";
    let out = job(&cluster[1], 2, &format!("echo $PEERQ_NODES >nodes; step --ranks-per-node 2 -- sh -c '{rank}'")).ok();
    let nodes = cluster.await_line("nodes");
    let nodes: Vec<&str> = nodes.split(',').collect();
    let expected = [0, 1, 2, 3].map(|rank| format!("{rank}/4 {}/2 {} {}", rank % 2, rank / 2, nodes[rank / 2]));
    assert_eq!(sorted(&out), expected);
    let masters = cluster.await_lines("masters", 4);
    assert!(masters.iter().all(|it| *it == masters[0] && it.starts_with(&format!("{}:", cluster.ip))), "{masters:?}");
    std::net::TcpListener::bind(&masters[0]).unwrap();
}

#[test]
fn a_step_needs_only_the_jobs_own_nodes() {
    let cluster = Cluster::of(5);
    let shell = with_step(&format!("echo >begun; {AWAIT_GO}; step -- printenv PEERQ_NODE >ran"));
    cluster[0].submit(&["--nodes", "2", "--on", "d,e"], &shell);
    cluster.await_line("begun");
    cluster.nodes[..3].iter().for_each(Node::kill);
    cluster.write("go", "");
    assert_eq!(sorted(&cluster.await_lines("ran", 2).join("\n")), ["d", "e"]);
}

#[test]
fn lines_stay_whole_and_input_goes_to_rank_0() {
    let cluster = Cluster::of(2);
    let rank =
        r#"for i in $(seq 300); do printf "$RANK-"; printf "%05000d" $i; echo "-$RANK"; done; echo "$RANK:$(cat)" >&2"#;
    let Outcome { code, out, err } = job(&cluster[0], 2, &format!("echo word | step --ranks 4 -- sh -c '{rank}'"));
    assert_eq!(code, Some(0), "{err}");
    assert_eq!(out.lines().count(), 1200);
    for rank in 0..4 {
        let own = out.lines().filter(|line| line.starts_with(&format!("{rank}-")));
        assert!(own.eq((1..=300).map(|i| format!("{rank}-{i:05000}-{rank}"))));
    }
    assert_eq!(sorted(&err)[..4], ["0:word", "1:", "2:", "3:"]);
}

#[test]
fn the_first_rank_to_fail_ends_the_others_and_gives_the_status() {
    let cluster = Cluster::of(2);
    let rank = "trap \"echo $RANK was told; exit 9\" TERM; echo >>ready
                while [ $RANK != 3 ] || [ $(wc -l <ready) != 4 ]; do sleep 0.05; done; exit 7";
    let Outcome { code, out, err } = job(&cluster[0], 2, &format!("step --ranks 4 -- sh -c '{rank}'"));
    assert_eq!((code, sorted(&out)), (Some(7), vec!["0 was told", "1 was told", "2 was told"]), "{err}");
    assert!(err.contains("peerq: rank 3 on ") && err.contains("ended with exit status 7"), "{err}");
    assert_eq!(job(&cluster[0], 2, "step -- sh -c 'kill -SEGV $$'").code, Some(139));
}

#[test]
fn signals_reach_each_rank_once() {
    let cluster = Cluster::of(2);
    cluster.write(
        "rank",
        "trap 'echo USR1 >>heard' USR1; trap 'echo TERM >>heard; sleep 1; left=5' TERM; echo $$ >>pids
         left=-1; while [ $left != 0 ]; do sleep 0.1 & wait $!; left=$((left - 1)); done; echo saved",
    );
    let id = cluster[0].submit(&["--nodes", "2"], &format!("echo $$ >client; exec {BINARY} step --ranks 2 -- sh rank"));
    await_pids(&cluster, 2);
    signal(cluster.await_line("client").parse().unwrap(), Signal::SIGUSR1);
    cluster.await_lines("heard", 2);
    cluster[0].run(&["cancel", &id]).ok();
    assert_eq!(cluster[0].finished(&id)["state"], "cancelled");
    assert_eq!(cluster.read("heard"), "USR1\nUSR1\nTERM\nTERM\n");
    assert_eq!(cluster[0].run(&["logs", &id]).ok().matches("saved\n").count(), 2);
}

#[test]
fn ranks_die_with_their_client_and_the_job_goes_on() {
    let cluster = Cluster::of(2);
    let shell =
        format!("{BINARY} step --ranks 2 -- sh -c '{STAY}' & echo $! >client; {AWAIT_GO}; step -- yes | head -1");
    let id = cluster[0].submit(&["--nodes", "2"], &with_step(&shell));
    let pids = await_pids(&cluster, 2);
    signal(cluster.await_line("client").parse().unwrap(), Signal::SIGKILL);
    await_deaths(&pids);
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&id)["state"], "completed");
    assert_eq!(cluster[0].run(&["logs", &id]).ok(), "y\n");
}

#[test]
fn a_step_loses_nothing_when_every_daemon_restarts() {
    let cluster = Cluster::of(2);
    let rank = "i=0; until [ -e go ]; do i=$((i + 1)); echo $RANK $i; sleep 0.01; done; echo $i >count-$RANK";
    let id = cluster[0].submit(&["--nodes", "2"], &with_step(&format!("step --ranks 2 -- sh -c '{rank}' >lines")));
    for node in &cluster.nodes {
        cluster.await_lines("lines", cluster.read("lines").lines().count() + 20);
        node.kill();
        node.start();
    }
    cluster.await_lines("lines", cluster.read("lines").lines().count() + 20);
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&id)["state"], "completed");
    let lines = cluster.read("lines");
    for rank in 0..2 {
        let count: u32 = cluster.await_line(&format!("count-{rank}")).parse().unwrap();
        let own = lines.lines().filter(|line| line.starts_with(&format!("{rank} ")));
        assert!(own.eq((1..=count).map(|i| format!("{rank} {i}"))), "{lines}");
    }
}
