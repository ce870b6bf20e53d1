//! `sinfo`

use std::{env, process::ExitCode, rc::Rc};

use anyhow::Result;
use itertools::Itertools;
use peerq_api::{NodeState, units::fold_hosts};

use super::{
    format::{Field, Format, short_time},
    node_fields::{Host, hosts},
};
use crate::{
    client::{Daemon, Queue},
    compat::common::{self, Args, Stdout, Style, Syntax, reject},
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &[
        "-a --all, -d --dead, -e --exact, -o --format=, -O --Format=, -R --list-reasons, -l --long, -N --Node, \
        -n --nodes=, -h --noheader, -p --partition=, -r --responding, -t --state --states=, -s --summarize",
    ],
    ignored: "-M --cluster --clusters=, --federation, --hide, --local, --noconvert, -v --verbose",
    refused: &[
        ("-i --iterate=", "use `watch sinfo`"),
        ("--json, --yaml", "use `peerq nodes --json`"),
        ("-T --reservation", "there are no reservations"),
        ("-S --sort=", "pipe the lines through `sort`"),
    ],
};

/// Nodes of one partition that agree in all that is shown of them.
struct Group {
    queue: Rc<Queue>,
    hosts: Vec<Rc<Host>>,
}

/// These are added up or listed, so they never put two nodes on separate lines.
const AGGREGATED: [&str; 5] = ["NodeList", "Nodes", "NodeAI", "NodeAIOT", "CPUsState"];
/// Without `--exact`, these show the least of a group, with a plus if others have more.
const RANGED: [&str; 3] = ["CPUs", "Memory", "FreeMem"];

const FIELDS: &[Field<Group>] = &[
    ('P', "Partition", "PARTITION", |it| format!("{}{}", it.queue.name, if it.queue.is_default { "*" } else { "" })),
    ('R', "PartitionName", "PARTITION", |it| it.queue.name.clone()),
    ('a', "Available", "AVAIL", |_| "up".into()),
    ('l', "Time", "TIMELIMIT", |it| it.queue.max_time_s().map_or("infinite".into(), short_time)),
    ('L', "DefaultTime", "DEFAULTTIME", |it| {
        it.queue.rule.default_time.map_or("n/a".into(), |it| short_time(it.as_secs()))
    }),
    ('s', "Size", "JOB_SIZE", |_| "1-infinite".into()),
    ('r', "Root", "ROOT", |it| if it.queue.rule.users == ["root"] { "yes" } else { "no" }.into()),
    ('h', "OverSubscribe", "OVERSUBSCRIBE", |_| "NO".into()),
    ('g', "Groups", "GROUPS", |_| "all".into()),
    ('p', "PriorityTier Priority", "PRIO_TIER", |it| it.queue.rule.priority.to_string()),
    ('D', "Nodes", "NODES", |it| it.hosts.len().to_string()),
    ('A', "NodeAI", "NODES(A/I)", |it| it.node_counts()[..2].iter().join("/")),
    ('F', "NodeAIOT", "NODES(A/I/O/T)", |it| it.node_counts().iter().join("/")),
    ('N', "NodeList", "NODELIST", |it| fold_hosts(&it.hosts.iter().map(|host| &host.node.name).collect::<Vec<_>>())),
    ('n', "NodeHost", "HOSTNAMES", |it| it.first(|host| host.node.name.clone())),
    ('o', "NodeAddr", "NODE_ADDR", |it| {
        it.first(|host| host.node.addresses.first().and_then(|it| it.rsplit_once(':')).map_or("", |it| it.0).into())
    }),
    ('t', "StateCompact", "STATE", |it| it.first(|host| host.state().1.into())),
    ('T', "StateLong", "STATE", |it| it.first(|host| host.state().0.into())),
    ('E', "Reason", "REASON", |it| it.first(|host| host.node.reason.clone().unwrap_or("none".into()))),
    ('c', "CPUs", "CPUS", |it| it.min(|host| host.node.cpus.into())),
    ('C', "CPUsState", "CPUS(A/I/O/T)", |it| it.sums(Host::cpus).iter().join("/")),
    ('m', "Memory", "MEMORY", |it| it.min(|host| host.node.mem_mib)),
    (' ', "AllocMem", "ALLOCMEM", |it| it.min(|host| host.node.used_mem_mib)),
    ('e', "FreeMem", "FREE_MEM", |it| it.min(|host| host.node.mem_mib.saturating_sub(host.node.used_mem_mib))),
    ('G', "Gres", "GRES", |it| it.first(Host::gres)),
    (' ', "GresUsed", "GRES_USED", |it| it.first(Host::gres_used)),
    ('f', "Features", "AVAIL_FEATURES", |it| it.first(Host::features)),
    ('b', "features_act", "ACTIVE_FEATURES", |it| it.first(Host::features)),
    ('w', "Weight", "WEIGHT", |_| "1".into()),
    // Nodes do not report these. They keep their columns, for scripts that count them.
    ('z', "SocketCoreThread", "S:C:T", |_| "N/A".into()),
    ('d', "Disk", "TMP_DISK", |_| "N/A".into()),
    ('O', "CPUsLoad", "CPU_LOAD", |_| "N/A".into()),
    ('u', "User", "USER", |_| "Unknown".into()),
    ('H', "TimeStamp", "TIMESTAMP", |_| "Unknown".into()),
];

/// The order of a partition's lines.
const STATE_ORDER: [&str; 7] = ["down*", "drng", "drain", "mix", "alloc", "idle", "unk"];

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let daemon = Daemon::find()?;
    if let Some(stray) = args.operands.first() {
        reject!("Unrecognized option: {stray}", remedy = "-n for a node, or -p for a partition");
    }
    let format = Format::given(args, FIELDS).unwrap_or_else(|| Format::of_letters(&default_format(args), FIELDS))?;
    let named = args.value("--nodes").map(common::hosts).transpose()?;
    let is_wanted = |host: &Host| named.as_ref().is_none_or(|it| it.contains(&host.node.name)) && admits(args, host);
    let hosts: Vec<Rc<Host>> = hosts(&daemon)?.into_iter().filter(is_wanted).map(Rc::new).collect();
    let mut queues: Vec<Rc<Queue>> = daemon.queues()?.into_iter().map(Rc::new).collect();
    queues.retain(|queue| !args.has("--partition") || args.list("--partition").iter().any(|it| queue.has_name(it)));

    let pairs = hosts.iter().flat_map(|host| queues.iter().filter(|it| it.has(&host.node)).map(move |it| (it, host)));
    let mut groups: Vec<_> =
        pairs.map(|(queue, host)| Group { queue: queue.clone(), hosts: vec![host.clone()] }).collect();
    if !args.has("--Node") {
        groups = merge_groups(groups, &format, args.has("--exact"));
        if format.columns.iter().any(|column| "PR".contains(column.field.0)) {
            queues.retain(|queue| !groups.iter().any(|group| Rc::ptr_eq(&group.queue, queue)));
            groups.extend(queues.into_iter().map(|queue| Group { queue, hosts: Vec::new() }));
        }
        let state_order =
            |group: &Group| STATE_ORDER.iter().position(|it| *it == group.first(|host| host.state().1.into()));
        groups.sort_by_cached_key(|group| (group.queue.name.clone(), state_order(group)));
    }
    format.print(out, &groups, args)?;
    Ok(ExitCode::SUCCESS)
}

fn default_format(args: &Args) -> String {
    match (args.has("--Node"), args.has("--long")) {
        _ if args.has("--summarize") => "%#P %.5a %.10l %.16F %N".into(),
        (_, true) if args.has("--list-reasons") => "%20E %12u %19H %6t %N".into(),
        _ if args.has("--list-reasons") => "%20E %9u %19H %N".into(),
        (true, true) => "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E".into(),
        (true, false) => "%#N %.6D %.#P %6t".into(),
        (false, true) => "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N".into(),
        (false, false) => env::var("SINFO_FORMAT").unwrap_or("%#P %.5a %.10l %.6D %.6t %N".into()),
    }
}

fn admits(args: &Args, host: &Host) -> bool {
    let ((long, short), is_down) = (host.state(), host.node.state == NodeState::Down);
    let is_state = |word: &&str| {
        let word = word.to_lowercase();
        // Slurm keeps draining apart from whether a node has jobs, and counts any job as an allocation.
        let wider: &[&str] = match short {
            "drain" => &["idle"],
            "drng" | "mix" => &["allocated"],
            _ => &[],
        };
        word == "all" || short == word || [long].iter().chain(wider).any(|state| state.starts_with(&word))
    };
    (!args.has("--states") || args.list("--states").iter().any(is_state))
        && (!args.has("--list-reasons") || host.node.state != NodeState::Up)
        && (!args.has("--dead") || is_down)
        && (!args.has("--responding") || !is_down)
}

fn merge_groups(singles: Vec<Group>, format: &Format<Group>, is_exact: bool) -> Vec<Group> {
    let is_key = |name| !AGGREGATED.contains(&name) && (is_exact || !RANGED.contains(&name));
    let mut groups: Vec<(Vec<String>, Group)> = Vec::new();
    for single in singles {
        let key = format.columns.iter().filter(|it| is_key(it.field.1)).map(|it| it.field.3(&single)).collect();
        match groups.iter_mut().find(|(other, _)| *other == key) {
            Some((_, group)) if group.hosts.iter().any(|host| Rc::ptr_eq(host, &single.hosts[0])) => {}
            Some((_, group)) => group.hosts.extend(single.hosts),
            None => groups.push((key, single)),
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

impl Group {
    fn first(&self, text: fn(&Host) -> String) -> String {
        self.hosts.first().map_or("n/a".into(), |host| text(host))
    }

    fn min(&self, amount: fn(&Host) -> u64) -> String {
        let amounts = || self.hosts.iter().map(|host| amount(host));
        format!("{}{}", amounts().min().unwrap_or(0), if amounts().min() < amounts().max() { "+" } else { "" })
    }

    fn sums(&self, counts: fn(&Host) -> [u32; 4]) -> [u32; 4] {
        std::array::from_fn(|index| self.hosts.iter().map(|host| counts(host)[index]).sum())
    }

    fn node_counts(&self) -> [u32; 4] {
        self.sums(|host| match host.state().1 {
            "mix" | "alloc" | "drng" => [1, 0, 0, 1],
            "idle" => [0, 1, 0, 1],
            _ => [0, 0, 1, 1],
        })
    }
}
