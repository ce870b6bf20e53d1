//! `sinfo`

use std::{cmp::Reverse, env, io::Write, process::ExitCode, rc::Rc};

use anyhow::Result;
use itertools::Itertools;
use peerq_api::NodeState;
use peerq_model::CLUSTER_NAME;

use super::{
    format::{Field, Format, iterate, or_null, short_time, sort},
    json,
    node_fields::{Host, hosts, names},
};
use crate::{
    client::{Daemon, Queue},
    compat::common::{self, Args, SLURM_RELEASE, Stdout, Style, Syntax, reject},
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-a --all, -d --dead, -e --exact, -o --format=, -O --Format=, -i --iterate=, --yaml --json?, \
        -R --list-reasons, -l --long, -N --Node, --noconvert, -n --nodes=, -h --noheader, -p --partition=, \
        -T --reservation, -r --responding, -S --sort=, -t --state --states=, -s --summarize"],
    ignored: "-M --cluster --clusters=, --federation, --hide, --local, -v --verbose",
    refused: &[],
};

const VARIABLES: &[(&str, &str)] = &[("SINFO_PARTITION", "--partition"), ("SINFO_SORT", "--sort")];
/// The nodes of one entry of the JSON agree in these.
const JSON_KEYS: &str = "Partition,StateComplete,CPUs,Memory,AllocMem,Disk,Gres,GresUsed,Features,Reason";

/// Nodes of one partition that agree in all that is shown of them.
struct Group {
    queue: Rc<Queue>,
    hosts: Vec<Rc<Host>>,
}

/// These are added up or listed, so they never put two nodes on separate lines.
const AGGREGATED: [&str; 5] = ["NodeList", "Nodes", "NodeAI", "NodeAIOT", "CPUsState"];
/// Without `--exact`, these show the least of a group, with a plus if others have more.
const RANGED: [&str; 6] = ["CPUs", "Memory", "FreeMem", "Disk", "Cores", "SocketCoreThread"];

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
    ('M', "PreemptMode", "PREEMPT_MODE", |it| if it.queue.rule.preemptible { "REQUEUE" } else { "OFF" }.into()),
    ('D', "Nodes", "NODES", |it| it.hosts.len().to_string()),
    ('A', "NodeAI", "NODES(A/I)", |it| it.sums(Host::counts)[..2].iter().join("/")),
    ('F', "NodeAIOT", "NODES(A/I/O/T)", |it| it.sums(Host::counts).iter().join("/")),
    ('N', "NodeList", "NODELIST", |it| names(&it.members())),
    ('n', "NodeHost", "HOSTNAMES", |it| it.first(|host| host.node.name.clone())),
    ('o', "NodeAddr", "NODE_ADDR", |it| it.first(Host::address)),
    ('t', "StateCompact", "STATE", |it| it.first(|host| host.state().1.into())),
    ('T', "StateLong", "STATE", |it| it.first(|host| host.state().0.into())),
    (' ', "StateComplete", "STATECOMPLETE", |it| it.first(|host| host.flags().join("+").to_lowercase())),
    ('E', "Reason", "REASON", |it| it.first(|host| host.node.reason.clone().unwrap_or("none".into()))),
    ('c', "CPUs", "CPUS", |it| it.min(|host| host.node.cpus.into())),
    ('C', "CPUsState", "CPUS(A/I/O/T)", |it| it.sums(Host::cpus).iter().join("/")),
    ('m', "Memory", "MEMORY", |it| it.min(|host| host.node.mem_mib)),
    (' ', "AllocMem", "ALLOCMEM", |it| it.min(|host| host.node.used_mem_mib)),
    ('e', "FreeMem", "FREE_MEM", |it| it.min(Host::free_mem_mib)),
    ('G', "Gres", "GRES", |it| it.first(|host| or_null(Some(host.gres())))),
    (' ', "GresUsed", "GRES_USED", |it| it.first(Host::gres_used)),
    ('f', "Features", "AVAIL_FEATURES", |it| it.first(|host| or_null(Some(host.features())))),
    ('b', "features_act", "ACTIVE_FEATURES", |it| it.first(|host| or_null(Some(host.features())))),
    ('d', "Disk", "TMP_DISK", |it| it.min(|host| host.node.tmp_mib)),
    ('v', "Version", "VERSION", |_| SLURM_RELEASE.into()),
    ('V', "Cluster", "CLUSTER", |_| CLUSTER_NAME.into()),
    // A node's cores are scheduled as if they were all on one socket.
    ('z', "SocketCoreThread", "S:C:T", |it| format!("1:{}:1", it.min(|host| host.node.cpus.into()))),
    ('X', "Sockets", "SOCKETS", |_| "1".into()),
    ('Y', "Cores", "CORES", |it| it.min(|host| host.node.cpus.into())),
    ('Z', "Threads", "THREADS", |_| "1".into()),
    // These read as they do in Slurm where they are not configured.
    ('w', "Weight", "WEIGHT", |_| "1".into()),
    ('i', "Reservation", "RESERVATION", |_| String::new()),
    ('B', "MaxCPUsPerNode", "MAX_CPUS_PER_NODE", |_| "UNLIMITED".into()),
    ('I', "PriorityJobFactor", "PRIO_JOB_FACTOR", |_| "1".into()),
    ('S', "AllocNodes", "ALLOCNODES", |_| "all".into()),
    (' ', "Comment", "COMMENT", |_| "(null)".into()),
    (' ', "Extra", "EXTRA", |_| "(null)".into()),
    // Nodes do not report these. They keep their columns, for scripts that count them.
    ('U', "UserLong", "USER", |_| "Unknown".into()),
    ('O', "CPUsLoad", "CPU_LOAD", |_| "N/A".into()),
    ('u', "User", "USER", |_| "Unknown".into()),
    ('H', "TimeStamp", "TIMESTAMP", |_| "Unknown".into()),
];

/// The order of a partition's lines.
const STATE_ORDER: [&str; 7] = ["down*", "drng", "drain", "mix", "alloc", "idle", "unk"];

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let (daemon, args) = (Daemon::find()?, &args.or_variables(VARIABLES));
    if let Some(stray) = args.operands.first() {
        reject!("Unrecognized option: {stray}", remedy = "-n for a node, or -p for a partition");
    }
    iterate(args, out, |out| match (args.has("--reservation"), args.has("--json")) {
        (true, true) => Ok(json::print(out, "reservations", [])?),
        (true, false) => Ok(writeln!(out, "No reservations in the system")?),
        (false, _) => print(&daemon, args, out),
    })
}

fn print(daemon: &Daemon, args: &Args, out: &mut Stdout) -> Result<()> {
    let given = args.has("--json").then(|| Format::of_names(JSON_KEYS, FIELDS)).or(Format::given(args, FIELDS));
    let format = given.unwrap_or_else(|| Format::of_letters(&default_format(args), FIELDS))?;
    let keys = Format::of_sort_keys(&args.list("--sort"), FIELDS)?;
    let named = args.value("--nodes").map(common::hosts).transpose()?;
    let is_wanted = |host: &Host| named.as_ref().is_none_or(|it| it.contains(&host.node.name)) && admits(args, host);
    let all: Vec<Rc<Host>> = hosts(daemon)?.into_iter().map(Rc::new).collect();
    let mut queues: Vec<Rc<Queue>> = daemon.queues()?.into_iter().map(Rc::new).collect();
    queues.retain(|queue| !args.has("--partition") || args.list("--partition").iter().any(|it| queue.has_name(it)));

    let hosts = all.iter().filter(|host| is_wanted(host));
    let pairs = hosts.flat_map(|host| queues.iter().filter(|it| it.has(&host.node)).map(move |it| (it, host)));
    let mut groups: Vec<_> =
        pairs.map(|(queue, host)| Group { queue: queue.clone(), hosts: vec![host.clone()] }).collect();
    if !args.has("--Node") {
        groups = merge_groups(groups, &format, args.has("--exact") || args.has("--json"));
        if format.columns.iter().any(|column| "PR".contains(column.field.0)) {
            queues.retain(|queue| !groups.iter().any(|group| Rc::ptr_eq(&group.queue, queue)));
            groups.extend(queues.into_iter().map(|queue| Group { queue, hosts: Vec::new() }));
        }
        groups.sort_by_cached_key(|group| (group.queue.name.clone(), Reverse(sort_number('t', group))));
    }
    sort(&mut groups, &keys, sort_number);
    match args.has("--json") {
        true => {
            let all: Vec<&Host> = all.iter().map(Rc::as_ref).collect();
            json::print(out, "sinfo", groups.iter().map(|it| json::node_group(&it.queue, &it.members(), &all)))?;
        }
        false => format.print(out, &groups, args)?,
    }
    Ok(())
}

fn sort_number(letter: char, group: &Group) -> Option<u64> {
    match letter {
        't' | 'T' => {
            let state = group.first(|host| host.state().1.into());
            Some(STATE_ORDER.iter().rev().position(|it| *it == state).map_or(u64::MAX, |place| place as u64))
        }
        'l' => Some(group.queue.max_time_s().unwrap_or(u64::MAX)),
        'A' | 'F' => Some(group.sums(Host::counts)[0].into()),
        _ => None,
    }
}

fn default_format(args: &Args) -> String {
    match (args.has("--Node"), args.has("--long")) {
        _ if args.has("--summarize") => "%#P %.5a %.10l %.16F %N".into(),
        (_, true) if args.has("--list-reasons") => "%20E %12u %19H %6t %N".into(),
        _ if args.has("--list-reasons") => "%20E %9u %19H %N".into(),
        (true, true) => "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E".into(),
        (true, false) => "%#N %.6D %.#P %6t".into(),
        (false, true) => "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %.11i %N".into(),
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
            "drng" => &["allocated", "mixed"],
            "mix" => &["allocated"],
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

    fn members(&self) -> Vec<&Host> {
        self.hosts.iter().map(Rc::as_ref).collect()
    }
}
