//! `bhosts` and `bqueues`, which count cores as LSF counts slots.

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use peerq_api::{NodeState, NodeView};
use peerq_model::text::size_text;

use super::{
    bjobs::{slots_in, state},
    format::Format,
};
use crate::{
    client::Daemon,
    compat::common::{Args, JobRow, Stdout, Style, Syntax, columns, reject, unfinished_rows},
};

pub const BHOSTS_SYNTAX: Syntax = Syntax {
    style: Style::SingleDash,
    supported: &["-gpu, -json, -noheader, -o=, -w"],
    ignored: "-a, -X",
    refused: &[("-e, -l, -R=, -s, -x", "use `peerq nodes`, or `peerq nodes --json`")],
};

pub const BQUEUES_SYNTAX: Syntax = Syntax {
    style: Style::SingleDash,
    supported: &["-json, -m=, -noheader, -o=, -u=, -w"],
    ignored: "",
    refused: &[("-l, -r", "use `peerq set`, or `peerq set --json`")],
};

pub fn hosts(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let daemon = Daemon::find()?;
    let nodes = named(daemon.nodes()?, args, "Bad host name", |node, name| node.name.eq_ignore_ascii_case(name))?;
    if args.has("-gpu") {
        let gpus = daemon.gpus()?.into_iter().filter(|gpu| nodes.iter().any(|node| node.name == gpu.node));
        let lines = gpus.map(|gpu| {
            let (used, jobs) = (gpu.used_mem_mib.map_or("-".into(), size_text), gpu.holders.len().to_string());
            [gpu.node, gpu.index.to_string(), gpu.kind, used, size_text(gpu.mem_mib), jobs, gpu.state.to_string()]
        });
        let titles = ["HOST_NAME", "GPU_ID", "MODEL", "MUSED", "MTOTAL", "NJOBS", "STATUS"];
        return print(out, args, ["bhosts", "HOSTS"], [18, -6, -16, -8, -8, -6, 0], titles, lines);
    }
    let rows = unfinished_rows(&daemon)?;
    let line = |node: &NodeView| {
        let own = || rows.iter().filter(|row| row.is_live() && row.nodes.contains(&node.name));
        let slots =
            |wanted: &str| own().filter(|row| state(row).ends_with(wanted)).map(JobRow::cpus).sum::<u64>().to_string();
        let status = match (node.state, args.has("-w")) {
            (NodeState::Up, _) if node.free_cpus > 0 => "ok",
            (NodeState::Down | NodeState::Starting, _) => "unavail",
            (_, false) => "closed",
            (NodeState::Up, true) => "closed_Full",
            (_, true) => "closed_Adm",
        };
        let (name, max) = (node.name.clone(), node.cpus.to_string());
        [name, status.into(), "-".into(), max, slots(""), slots("RUN"), slots("SSUSP"), slots("USUSP"), "0".into()]
    };
    let titles = ["HOST_NAME", "STATUS", "JL/U", "MAX", "NJOBS", "RUN", "SSUSP", "USUSP", "RSV"];
    print(out, args, ["bhosts", "HOSTS"], [18, 12, -4, -6, -6, -6, -6, -6, -6], titles, nodes.iter().map(line))
}

pub fn queues(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let daemon = Daemon::find()?;
    let mut queues = named(daemon.queues()?, args, "No such queue", |queue, name| queue.has_name(name))?;
    if let Some(host) = args.value("-m").filter(|host| *host != "all") {
        let nodes = daemon.nodes()?;
        queues.retain(|queue| nodes.iter().any(|node| node.name.eq_ignore_ascii_case(host) && queue.has(node)));
    }
    if let Some(user) = args.value("-u").filter(|user| *user != "all") {
        queues.retain(|queue| queue.rule.admits(user));
    }
    let rows = unfinished_rows(&daemon)?;
    let lines = queues.iter().map(|queue| {
        let slots = |wanted| slots_in(rows.iter().filter(|row| row.queue() == queue.name), wanted);
        let (name, priority) = (&*queue.name, &*queue.rule.priority.to_string());
        [name, priority, "Open:Active", "-", "-", "-", "-", &slots(""), &slots("PEND"), &slots("RUN"), &slots("SUSP")]
            .map(Into::into)
    });
    let titles = ["QUEUE_NAME", "PRIO", "STATUS", "MAX", "JL/U", "JL/P", "JL/H", "NJOBS", "PEND", "RUN", "SUSP"];
    print(out, args, ["bqueues", "QUEUES"], [15, -4, 14, -4, -4, -4, -4, -5, -5, -5, -5], titles, lines)
}

/// Those that the operands name, or all.
fn named<T>(mut all: Vec<T>, args: &Args, refusal: &str, is_named: impl Fn(&T, &str) -> bool) -> Result<Vec<T>> {
    if let Some(unknown) = args.operands.iter().find(|name| !all.iter().any(|one| is_named(one, name))) {
        reject!("{unknown}: {refusal}", remedy = "the command with no name, which lists them all");
    }
    all.retain(|one| args.operands.is_empty() || args.operands.iter().any(|name| is_named(one, name)));
    Ok(all)
}

fn print<const N: usize>(
    out: &mut Stdout,
    args: &Args,
    names: [&str; 2],
    widths: [i8; N],
    titles: [&str; N],
    lines: impl Iterator<Item = [String; N]>,
) -> Result<ExitCode> {
    // A field is named after its column.
    let fields = titles.map(|title| match title {
        "HOST_NAME" => "host_name hname".into(),
        "QUEUE_NAME" => "queue_name qname".into(),
        "STATUS" => "status stat".into(),
        "PRIO" => "priority prio".into(),
        _ => title.to_lowercase().replace('/', "_"),
    });
    if let Some(format) = Format::of(args, &fields.each_ref().map(String::as_str))? {
        format.print(out, names, !args.has("-noheader"), lines, |cells, field| Some(cells[field].clone()))?;
        return Ok(ExitCode::SUCCESS);
    }
    for cells in (!args.has("-noheader")).then(|| titles.map(Into::into)).into_iter().chain(lines) {
        writeln!(out, "{}", columns(&widths, &cells.each_ref().map(String::as_str)))?;
    }
    Ok(ExitCode::SUCCESS)
}
