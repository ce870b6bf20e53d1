//! `sinfo`

use std::{env, ffi::OsString, io::Write, process::ExitCode, rc::Rc};

use anyhow::{Error, Result, bail};
use peerq_api::{NodeState, units::fold_hosts};

use super::{
    format::{Field, Format, now_line, short_time},
    node_words::{Host, hosts},
};
use crate::{
    dialects::{
        Command,
        rows::stdout,
        syntax::{Given, Style, Syntax},
        values,
    },
    home::Home,
    survey::Queue,
};

pub const COMMAND: Command = Command { name: "sinfo", operands: "", syntax: &SYNTAX, main };

const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    works: &["-a --all, -d --dead, -e --exact, -o --format=, -O --Format=, -R --list-reasons, -l --long, -N --Node, \
              -n --nodes=, -h --noheader, -p --partition=, -r --responding, -t --state --states=, -s --summarize"],
    idle: "-M --cluster --clusters=, --federation, --hide, --local, --noconvert, -v --verbose",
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

/// These are added up or listed, so they never part two nodes.
const GATHERED: [&str; 5] = ["NodeList", "Nodes", "NodeAI", "NodeAIOT", "CPUsState"];
/// Without `--exact`, these show the least of a group, with a plus if others have more.
const RANGED: [&str; 3] = ["CPUs", "Memory", "FreeMem"];

const FIELDS: &[Field<Group>] = &[
    ('P', "Partition", "PARTITION", |it| format!("{}{}", it.queue.name, if it.queue.is_default { "*" } else { "" })),
    ('R', "PartitionName", "PARTITION", |it| it.queue.name.clone()),
    ('a', "Available", "AVAIL", |_| "up".into()),
    ('l', "Time", "TIMELIMIT", |it| it.queue.max_time_s().map_or("infinite".into(), short_time)),
    ('L', "DefaultTime", "DEFAULTTIME", |it| it.queue.seconds("default_time").map_or("n/a".into(), short_time)),
    ('s', "Size", "JOB_SIZE", |_| "1-infinite".into()),
    ('r', "Root", "ROOT", |it| if it.queue.setting("users") == Some("root") { "yes" } else { "no" }.into()),
    ('h', "OverSubscribe", "OVERSUBSCRIBE", |_| "NO".into()),
    ('g', "Groups", "GROUPS", |_| "all".into()),
    ('p', "PriorityTier Priority", "PRIO_TIER", |it| it.queue.setting("priority").unwrap_or("0").into()),
    ('D', "Nodes", "NODES", |it| it.hosts.len().to_string()),
    ('A', "NodeAI", "NODES(A/I)", |it| slashed(&it.node_counts()[..2])),
    ('F', "NodeAIOT", "NODES(A/I/O/T)", |it| slashed(&it.node_counts())),
    ('N', "NodeList", "NODELIST", |it| fold_hosts(&it.hosts.iter().map(|host| &host.node.name).collect::<Vec<_>>())),
    ('n', "NodeHost", "HOSTNAMES", |it| it.first(|host| host.node.name.clone())),
    ('o', "NodeAddr", "NODE_ADDR", |it| {
        it.first(|host| host.node.addresses.first().and_then(|it| it.rsplit_once(':')).map_or("", |it| it.0).into())
    }),
    ('t', "StateCompact", "STATE", |it| it.first(|host| host.state().1.into())),
    ('T', "StateLong", "STATE", |it| it.first(|host| host.state().0.into())),
    ('E', "Reason", "REASON", |it| it.first(|host| host.node.reason.clone().unwrap_or("none".into()))),
    ('c', "CPUs", "CPUS", |it| it.least(|host| host.node.cpus.into())),
    ('C', "CPUsState", "CPUS(A/I/O/T)", |it| slashed(&it.sums(Host::cpus))),
    ('m', "Memory", "MEMORY", |it| it.least(|host| host.node.mem_mib)),
    (' ', "AllocMem", "ALLOCMEM", |it| it.least(|host| host.node.used_mem_mib)),
    ('e', "FreeMem", "FREE_MEM", |it| it.least(|host| host.node.mem_mib.saturating_sub(host.node.used_mem_mib))),
    ('G', "Gres", "GRES", |it| it.first(Host::gres)),
    (' ', "GresUsed", "GRES_USED", |it| it.first(Host::gres_used)),
    ('f', "Features", "AVAIL_FEATURES", |it| it.first(Host::features)),
    ('b', "features_act", "ACTIVE_FEATURES", |it| it.first(Host::features)),
    ('w', "Weight", "WEIGHT", |_| "1".into()),
    // Nodes do not gossip these. They keep their columns, for scripts that count them.
    ('z', "SocketCoreThread", "S:C:T", |_| "N/A".into()),
    ('d', "Disk", "TMP_DISK", |_| "N/A".into()),
    ('O', "CPUsLoad", "CPU_LOAD", |_| "N/A".into()),
    ('u', "User", "USER", |_| "Unknown".into()),
    ('H', "TimeStamp", "TIMESTAMP", |_| "Unknown".into()),
];

/// The order of a partition's lines.
const STATE_ORDER: [&str; 7] = ["down*", "drng", "drain", "mix", "alloc", "idle", "unk"];

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let (given, home) = (SYNTAX.read(words)?, Home::find()?);
    if let Some(stray) = given.operands.first() {
        bail!("Unrecognized option: {stray}\ntry: -n for a node, or -p for a partition");
    }
    let format = match (given.value("--format"), given.value("--Format")) {
        (Some(letters), _) => Format::of_letters(letters, FIELDS),
        (None, Some(names)) => Format::of_names(names, FIELDS),
        (None, None) => Format::of_letters(&default_format(&given), FIELDS),
    }?;
    let named = given.value("--nodes").map(values::hosts).transpose().map_err(Error::msg)?;
    let is_wanted = |host: &Host| named.as_ref().is_none_or(|it| it.contains(&host.node.name)) && admits(&given, host);
    let hosts: Vec<Rc<Host>> = hosts(&home)?.into_iter().filter(is_wanted).map(Rc::new).collect();
    let mut queues: Vec<Rc<Queue>> = home.queues()?.into_iter().map(Rc::new).collect();
    queues.retain(|queue| !given.has("--partition") || given.list("--partition").iter().any(|it| queue.answers_to(it)));

    let pairs = hosts.iter().flat_map(|host| queues.iter().filter(|it| it.has(&host.node)).map(move |it| (it, host)));
    let mut singles: Vec<_> =
        pairs.map(|(queue, host)| Group { queue: queue.clone(), hosts: vec![host.clone()] }).collect();
    if !given.has("--Node") {
        singles = gather(singles, &format, given.has("--exact"));
        if format.columns.iter().any(|column| "PR".contains(column.field.0)) {
            queues.retain(|queue| !singles.iter().any(|group| Rc::ptr_eq(&group.queue, queue)));
            singles.extend(queues.into_iter().map(|queue| Group { queue, hosts: Vec::new() }));
        }
        let place = |group: &Group| STATE_ORDER.iter().position(|it| *it == group.first(|host| host.state().1.into()));
        singles.sort_by_cached_key(|group| (group.queue.name.clone(), place(group)));
    }
    let (mut out, has_heading) = (stdout(), !given.has("--noheader"));
    if has_heading && given.has("--long") {
        writeln!(out, "{}", now_line())?;
    }
    format.print(&mut out, &singles, has_heading)?;
    Ok(ExitCode::SUCCESS)
}

fn default_format(given: &Given) -> String {
    match (given.has("--Node"), given.has("--long")) {
        _ if given.has("--summarize") => "%#P %.5a %.10l %.16F %N".into(),
        (_, true) if given.has("--list-reasons") => "%20E %12u %19H %6t %N".into(),
        _ if given.has("--list-reasons") => "%20E %9u %19H %N".into(),
        (true, true) => "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E".into(),
        (true, false) => "%#N %.6D %.#P %6t".into(),
        (false, true) => "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N".into(),
        (false, false) => env::var("SINFO_FORMAT").unwrap_or("%#P %.5a %.10l %.6D %.6t %N".into()),
    }
}

fn admits(given: &Given, host: &Host) -> bool {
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
    (!given.has("--states") || given.list("--states").iter().any(is_state))
        && (!given.has("--list-reasons") || host.node.state != NodeState::Up)
        && (!given.has("--dead") || is_down)
        && (!given.has("--responding") || !is_down)
}

fn gather(singles: Vec<Group>, format: &Format<Group>, is_exact: bool) -> Vec<Group> {
    let is_telling = |name| !GATHERED.contains(&name) && (is_exact || !RANGED.contains(&name));
    let mut groups: Vec<(Vec<String>, Group)> = Vec::new();
    for single in singles {
        let key = format.columns.iter().filter(|it| is_telling(it.field.1)).map(|it| it.field.3(&single)).collect();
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

    fn least(&self, amount: fn(&Host) -> u64) -> String {
        let amounts = || self.hosts.iter().map(|host| amount(host));
        format!("{}{}", amounts().min().unwrap_or(0), if amounts().min() < amounts().max() { "+" } else { "" })
    }

    fn sums(&self, counts: fn(&Host) -> [u32; 4]) -> [u32; 4] {
        std::array::from_fn(|place| self.hosts.iter().map(|host| counts(host)[place]).sum())
    }

    fn node_counts(&self) -> [u32; 4] {
        self.sums(|host| match host.state().1 {
            "mix" | "alloc" | "drng" => [1, 0, 0, 1],
            "idle" => [0, 1, 0, 1],
            _ => [0, 0, 1, 1],
        })
    }
}

fn slashed(counts: &[u32]) -> String {
    counts.iter().map(u32::to_string).collect::<Vec<_>>().join("/")
}
