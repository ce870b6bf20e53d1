//! The page's benchmark and its pictures. Both take minutes, and run only when named: see docs/administering/page.md.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::TcpListener,
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use peerq_api::{Client, Mail, request::Submit};
use peerq_model::{Class, Command, GpuNeeds, Inherited, Needs, Payload, Request, Submission, Submitted, Token};
use serde_json::json;

use super::*;
use crate::support::has_root;

const NODES: usize = 1000;
const JOBS: usize = 10_000;
const LOADS: usize = 5;

/// A node really holds the jobs. A thousand nodes do not fit on one machine, so a proxy adds copies of that node to
/// its answer.
#[test]
#[ignore = "a benchmark"]
fn benchmark() {
    let machine = StandIn::new(Script::with((0..8).map(|index| FakeGpu::a100(&format!("GPU-{index}")))));
    let mut cluster = Cluster::empty();
    let address = page_address(&cluster);
    crate::gpus::add_machine(&mut cluster, "a", &["--http", &address], &machine);
    cluster[0].await_state(&cluster[0].submit(&["--gpus", "8"], "sleep 3600"), "running");
    let dir = &cluster[0].dir;
    thread::scope(|scope| {
        for first in 0..100 {
            scope.spawn(move || (first..JOBS).step_by(100).for_each(|count| submit_directly(dir, count)));
        }
    });
    let began = Instant::now();
    let snapshot = get(&address, "/api/cluster");
    let (first, mut node) = (began.elapsed(), serde_json::from_str::<Value>(&snapshot).unwrap()["nodes"][0].clone());
    let copies = (1..NODES).map(|count| {
        node["name"] = json!(format!("gpu{count}"));
        format!("{node},")
    });
    let (proxy, real) = (TcpListener::bind((&cluster.ip[..], 0)).unwrap(), address.clone());
    let (url, nodes) =
        (format!("http://{}/", proxy.local_addr().unwrap()), format!("\"nodes\":[{}", copies.collect::<String>()));
    thread::spawn(move || proxy.incoming().flatten().for_each(|visitor| _ = relay(visitor, &real, &nodes)));

    let Some(mut browser) = Browser::start() else { return };
    browser.resize(1440, 900, false);
    let painted = format!(
        "new Promise(done => (function look() {{
            if (document.querySelectorAll('.node').length < {NODES}) return setTimeout(look, 5);
            requestAnimationFrame(() => setTimeout(() => done([performance.now(), performance.getEntriesByName(
                location.href + 'api/cluster')[0].responseEnd].map(Math.round))));
        }})())"
    );
    let mut load = |which: &str| {
        browser.open("about:blank");
        browser.open(&url);
        let times = browser.value(&painted);
        println!("{which}: painted after {} ms; the data had come after {} ms", times[0], times[1]);
        browser.await_text("#waiting h2", "10,000 jobs");
        Duration::from_millis(times[1].as_u64().unwrap())
    };
    let mut longest = load("with the browser's start");
    for _ in 0..LOADS {
        // A snapshot is served for ten times as long as it took to make.
        thread::sleep(Duration::from_secs(1) + longest.max(first) * 11);
        longest = load("with a new snapshot").max(load("with a shared one"));
    }
    browser.value("document.querySelector('.node:nth-child(999)').scrollIntoView()");
    browser.await_text(".node:nth-child(999)", "gpu999a100-40gb");
}

/// One of a hundred sizes, none of which can start.
fn submit_directly(dir: &Path, count: usize) {
    let needs =
        Needs { gpus: Some(GpuNeeds { count: 1 + count as u32 % 4, ..GpuNeeds::default() }), ..Needs::default() };
    let class =
        Class { needs, time_limit: Some(Duration::from_secs(3600 * (1 + count as u64 / 4 % 25))), ..Class::default() };
    let request = Request {
        name: format!("sweep-{count}"),
        class: class.into(),
        workdir: b"/".to_vec().into(),
        ..Default::default()
    };
    let command = Command::Program(vec![b"true".to_vec().into()]);
    let inherited = Inherited { open_files: 1024, ..Inherited::default() };
    let payload = Arc::new(Payload { command, inherited, ..Payload::default() });
    let submission = Submission { token: Token(count as u128), request, payload }.into();
    let reply = Client::send(dir, &Submit { submission, mail: Mail::default() }).unwrap().receive().unwrap();
    assert!(matches!(reply, Submitted::Accepted { .. }), "{reply:?}");
}

fn relay(mut visitor: TcpStream, real: &str, nodes: &str) -> Option<()> {
    let head: Vec<String> =
        BufReader::new(&visitor).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let response = request(real, head.first()?.split(' ').nth(1)?);
    let response = response.replacen("Content-Length:", "Former-Length:", 1).replacen("\"nodes\":[", nodes, 1);
    visitor.write_all(response.as_bytes()).ok()
}

/// Sixteen real nodes with stand-in GPUs, and real jobs that mostly sleep. The files go to `target/tmp`.
#[test]
#[ignore = "takes the manual's pictures"]
fn pictures() {
    let Some(mut browser) = Browser::start().filter(|_| has_root()) else { return };
    let mut cluster = Cluster::empty();
    let (address, teams) = (page_address(&cluster), ["vision", "speech", "protein", "robotics"]);
    let accounts = teams.iter().zip(4001..).map(|(team, uid)| format!("{team}:x:{uid}:{uid}::/:/bin/sh\n"));
    let passwd = cluster.write("passwd", fs::read_to_string("/etc/passwd").unwrap() + &accounts.collect::<String>());
    let kinds = [
        ("h", 5, 8, "NVIDIA H100 80GB HBM3", 81_559),
        ("a", 6, 8, "NVIDIA A100-SXM4-80GB", 81_920),
        ("l", 3, 4, "NVIDIA L40S", 46_068),
        ("desk", 2, 1, "NVIDIA GeForce RTX 4090", 24_564),
    ];
    let mut machines = Vec::new();
    for (stem, nodes, gpus, model, mem_mib) in kinds {
        for name in (1..=nodes).map(|count| format!("{stem}{count}")) {
            let machine = StandIn::new(Script::with(
                (0..gpus).map(|it| FakeGpu::new(&format!("GPU-{name}-{it}"), model, mem_mib)),
            ));
            let (cpus, mem) = ((gpus * 12).to_string(), format!("{}G", gpus * 96));
            let arguments = ["--cpus", &cpus, "--mem", &mem, "--http", &address];
            let arguments = &arguments[..if machines.is_empty() { 6 } else { 4 }];
            let mut node = cluster.prepare(&name, arguments).with_mounts(&format!("mount --bind {passwd} /etc/passwd"));
            node.env.extend(machine.env().map(|(name, value)| (name.into(), value)));
            cluster.admit(node);
            machines.push(machine);
        }
    }
    machines[8].change(|script| script.xid("GPU-a4-5", 79));
    cluster[0].run(&["drain", "l3", "--reason", "new fans"]).ok();
    let jobs = [
        (0, "tokenize", "--cpus 16", "exit 1"),
        (1, "pretrain-7b", "--nodes 4 --gpus h100:8 --time 2d", ""),
        (0, "vit-ablation", "--gpus a100:8 --time 12h", ""),
        (2, "fold-batch", "--gpus a100:2 --array 1-200%9 --time 1h", ""),
        (3, "policy-rollout", "--gpus a100:4 --time 6h", ""),
        (0, "notebook", "--gpus h100:2 --time 8h", ""),
        (1, "asr-finetune", "--gpus h100:4 --time 10h", ""),
        (3, "sim-render", "--gpus l40s:3 --time 4h", ""),
        (2, "dock-screen", "--gpus a100:6 --time 3h", ""),
        (0, "diffusion-xl", "--nodes 2 --gpus h100:8 --time 1d", ""),
        (1, "eval-suite", "--gpus l40s:1 --time 30m --after-ok 21", ""),
        (2, "md-long", "--gpus h100:4 --time 3d --priority -5", ""),
    ];
    for (team, name, options, shell) in jobs {
        let words = ["submit", "--name", name].into_iter().chain(options.split(' '));
        let shell = if shell.is_empty() { "sleep 3600" } else { shell };
        cluster[0].run_as(4001 + team, &words.chain(["--", "sh", "-c", shell]).collect::<Vec<_>>()).ok();
    }
    until("the array", || cluster[0].show("41")["array"]["states"]["running"] == 9);
    for (count, gpu) in (0..).zip(cluster[0].json(&["gpus"]).as_array().unwrap()) {
        let job = gpu["holders"][0]["job"].as_u64().unwrap_or(0);
        let is_idle = matches!(job, 0 | 61) || (job == 51 && count % 4 > 0);
        let percent = if is_idle { 0 } else { [97, 84, 46, 71][job as usize / 10 % 4] - count * 7 % 13 };
        let place = cluster.nodes.iter().position(|node| gpu["node"] == node.name).unwrap();
        machines[place].change(|script| script.gpu(gpu["uuid"].as_str().unwrap()).use_percent = Some(percent));
    }
    cluster.named("desk2").stop();
    cluster[0].await_samples("51", 60);

    let mut picture = |name: &str, place: &str, (width, height), is_dark, (selector, text)| {
        browser.resize(width, height, is_dark);
        browser.open(&format!("http://{address}/{place}"));
        browser.await_text(selector, text);
        browser.photograph(&Path::new(env!("CARGO_TARGET_TMPDIR")).join(name));
    };
    picture("page.png", "", (1280, 860), false, ("#idle", "notebook"));
    picture("page-dark.png", "", (1440, 1400), true, ("#idle", "notebook"));
    picture("page-phone.png", "", (390, 2600), true, ("#idle", "notebook"));
    picture("page-job.png", "#job=51", (1280, 860), false, ("dialog", "Next time"));
    drop(cluster);
}
