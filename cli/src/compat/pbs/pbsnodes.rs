//! `pbsnodes`, in Torque's layout with OpenPBS's resources, and in OpenPBS's tables.

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use peerq_api::{DrainChange, DrainTarget, GpuState, GpuView, NodeState, NodeView, request, text::printable};
use peerq_model::{CLUSTER_NAME, JobState};
use serde_json::{Map, json};

use super::{
    job_id::job_id,
    qstat::{id, nested, size},
};
use crate::{
    client::Daemon,
    compat::common::{Args, JobRow, Stdout, Style, Syntax, columns, reject, underline, unfinished_rows},
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-a, -c, -F=, -H, -j, -l, -L, -n, -C -N=, -o, -r, -S, -v"],
    ignored: "-q, -s=",
    refused: &[("-x", "there is no XML; use -F json")],
};

const LISTS: [&str; 7] = ["all", "up", "free", "active", "busy", "down", "offline"];

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let daemon = Daemon::find()?;
    let (lists, names): (Vec<&String>, Vec<&String>) =
        args.operands.iter().partition(|word| args.has("-l") && LISTS.contains(&word.as_str()));
    let mut nodes = daemon.nodes()?;
    let is_named = |node: &NodeView, name: &str| match name.strip_prefix(':') {
        Some(property) => node.features.iter().chain(&node.partitions).any(|it| it == property),
        None => node.name.eq_ignore_ascii_case(name),
    };
    if let Some(unknown) = names.iter().find(|name| !nodes.iter().any(|node| is_named(node, name))) {
        reject!("Unknown node {unknown}", remedy = "`pbsnodes -l all`");
    }
    nodes.retain(|node| names.is_empty() || names.iter().any(|name| is_named(node, name)));

    if ["-o", "-c", "-r", "-N"].iter().any(|option| args.has(option)) {
        if names.is_empty() || args.has("-o") == (args.has("-c") || args.has("-r")) {
            reject!("give a node and one action", remedy = "-o [-N NOTE] NODE to drain, or -c NODE to undrain");
        }
        let (reason, is_default) = (args.value("-N").unwrap_or("marked offline").into(), !args.has("-N"));
        let change = if args.has("-o") { DrainChange::Drain { reason, is_default } } else { DrainChange::Undrain };
        let nodes = nodes.into_iter().map(|node| node.name).collect();
        daemon.call(&request::Drain { target: DrainTarget::Named { nodes, gpu: None }, change })?;
    } else if args.has("-l") {
        for node in nodes.iter().filter(|node| is_listed(node, lists.first().map_or("", |list| list))) {
            let note = node.reason.as_deref().filter(|_| args.has("-n")).unwrap_or_default();
            writeln!(out, "{}", columns(&[20, 26, 0], &[&node.name, state(node), note]))?;
        }
    } else if args.has("-j") {
        print_jobs(&nodes, &unfinished_rows(&daemon)?, out)?;
    } else if args.has("-S") {
        print_summary(&nodes, out)?;
    } else {
        let (gpus, rows) = (daemon.gpus()?, unfinished_rows(&daemon)?);
        let stated = |node| attributes(node, &gpus, &rows).into_iter().filter(|(_, value)| !value.is_empty());
        match args.value("-F") {
            Some(format) if format.eq_ignore_ascii_case("json") => {
                let entry = |node| {
                    let mut entry = nested(stated(node).filter(|(name, _)| *name != "jobs").collect());
                    entry["jobs"] = running_on(node, &rows).map(id).collect();
                    entry
                };
                let all: Map<_, _> = nodes.iter().map(|node| (node.name.clone(), entry(node))).collect();
                writeln!(out, "{:#}", json!({ "pbs_server": CLUSTER_NAME, "nodes": all }))?;
            }
            Some(format) => reject!("-F cannot be {format:?}", remedy = "-F json"),
            None => {
                for node in &nodes {
                    writeln!(out, "{}", node.name)?;
                    stated(node).try_for_each(|(name, value)| writeln!(out, "     {name} = {}", printable(&value)))?;
                    writeln!(out)?;
                }
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn running_on<'a>(node: &'a NodeView, rows: &'a [JobRow]) -> impl Iterator<Item = &'a JobRow> {
    rows.iter().filter(|row| row.is_live() && row.nodes.contains(&node.name))
}

fn print_summary(nodes: &[NodeView], out: &mut Stdout) -> Result<()> {
    const WIDTHS: [i8; 11] = [15, 15, 8, 8, 15, 10, -8, -7, -7, -7, 9];
    let titles = ["vnode", "state", "OS", "hardware", "host", "queue", "mem", "ncpus", "nmics", "ngpus", "comment"];
    writeln!(out, "{}\n{}", columns(&WIDTHS, &titles), underline(&WIDTHS))?;
    for node in nodes {
        let queue = if let [only] = &node.partitions[..] { only } else { "--" };
        let (name, note) = (&*node.name, node.reason.as_deref().unwrap_or("--"));
        let (mem, cpus, gpus) = (size(node.mem_mib), node.cpus.to_string(), node.gpus.to_string());
        let cells = [name, state(node), "--", "--", name, queue, &mem, &cpus, "0", &gpus, note];
        writeln!(out, "{}", columns(&WIDTHS, &cells))?;
    }
    Ok(())
}

fn print_jobs(nodes: &[NodeView], rows: &[JobRow], out: &mut Stdout) -> Result<()> {
    const WIDTHS: [i8; 10] = [15, 15, -6, -5, -6, -12, -7, -7, -7, 7];
    let upper = columns(&WIDTHS, &["", "", "", "", "", "mem", "ncpus", "nmics", "ngpus"]);
    let titles = ["vnode", "state", "njobs", "run", "susp", "f/t", "f/t", "f/t", "f/t", "jobs"];
    writeln!(out, "{upper}\n{}\n{}", columns(&WIDTHS, &titles), underline(&WIDTHS))?;
    for node in nodes {
        let ids: Vec<_> = running_on(node, rows).map(id).collect();
        let running = running_on(node, rows).filter(|row| row.state == JobState::Running).count();
        let [all, running, suspended] = [ids.len(), running, ids.len() - running].map(|count| count.to_string());
        let mem = format!("{}/{}", size(node.free_mem_mib), size(node.mem_mib));
        let (cpus, gpus) = (format!("{}/{}", node.free_cpus, node.cpus), format!("{}/{}", node.free_gpus, node.gpus));
        let jobs = if ids.is_empty() { "--".into() } else { ids.join(",") };
        let cells = [&node.name, state(node), &all, &running, &suspended, &mem, &cpus, "0/0", &gpus, &jobs];
        writeln!(out, "{}", columns(&WIDTHS, &cells))?;
    }
    Ok(())
}

fn state(node: &NodeView) -> &'static str {
    match node.state {
        NodeState::Up if node.free_cpus == 0 => "job-exclusive",
        NodeState::Up => "free",
        NodeState::Down | NodeState::Starting => "down",
        _ => "offline",
    }
}

fn is_listed(node: &NodeView, list: &str) -> bool {
    match list {
        "all" => true,
        "up" => node.state == NodeState::Up,
        "active" | "busy" => node.state == NodeState::Up && node.jobs > 0,
        "" => node.state != NodeState::Up,
        _ => state(node) == list,
    }
}

fn attributes(node: &NodeView, gpus: &[GpuView], rows: &[JobRow]) -> [(&'static str, String); 17] {
    let mut next = 0;
    let slots = |row: &JobRow| {
        let (first, id) = (next, job_id(row.job.id, row.task().map(|task| task.to_string()).as_deref()));
        next += row.cpus();
        if row.cpus() > 1 { format!("{first}-{}/{id}", next - 1) } else { format!("{first}/{id}") }
    };
    let jobs: Vec<_> = running_on(node, rows).map(slots).collect();
    let held = gpus.iter().filter(|gpu| gpu.node == node.name && !gpu.holders.is_empty()).count();
    let gpus: Vec<_> = gpus.iter().rev().filter(|gpu| gpu.node == node.name).map(gpu_status).collect();
    let (total, free) = (node.mem_mib * 1024, node.free_mem_mib * 1024);
    [
        ("state", state(node).into()),
        ("np", node.cpus.to_string()),
        ("properties", [&node.partitions[..], &node.features].concat().join(",")),
        ("ntype", "cluster".into()),
        ("jobs", jobs.join(",")),
        ("status", format!("opsys=linux,totmem={total}kb,availmem={free}kb,physmem={total}kb,ncpus={}", node.cpus)),
        ("note", node.reason.clone().unwrap_or_default()),
        ("gpus", node.gpus.to_string()),
        ("gpu_status", gpus.join(",")),
        ("Mom", node.name.clone()),
        ("resources_available.host", node.name.clone()),
        ("resources_available.mem", format!("{total}kb")),
        ("resources_available.ncpus", node.cpus.to_string()),
        ("resources_available.ngpus", node.gpus.to_string()),
        ("resources_assigned.mem", format!("{}kb", node.used_mem_mib * 1024)),
        ("resources_assigned.ncpus", node.used_cpus.to_string()),
        ("resources_assigned.ngpus", held.to_string()),
    ]
}

/// A reading that is missing is left out.
fn gpu_status(gpu: &GpuView) -> String {
    let state = match gpu.state {
        GpuState::Free | GpuState::Blocked => "Unallocated",
        GpuState::Busy => "Exclusive",
        GpuState::Shared => "Shared",
        _ => "Unavailable",
    };
    let fields = [
        Some(format!("gpu_id={}", gpu.uuid)),
        Some(format!("gpu_product_name={}", if gpu.model.is_empty() || gpu.mig { &gpu.kind } else { &gpu.model })),
        Some(format!("gpu_memory_total={} MB", gpu.mem_mib)),
        gpu.used_mem_mib.map(|mib| format!("gpu_memory_used={mib} MB")),
        Some(format!("gpu_state={state}")),
        gpu.use_percent.map(|percent| format!("gpu_utilization={percent}%")),
    ];
    format!("gpu[{}]={}", gpu.index, fields.into_iter().flatten().collect::<Vec<_>>().join(";"))
}
