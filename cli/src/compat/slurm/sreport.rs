//! `sreport`: the time for which accounts and users held cores and GPUs.

use std::{cmp::Reverse, collections::BTreeMap, io::Write, process::ExitCode};

use anyhow::Result;
use itertools::Itertools;
use jiff::Zoned;
use nix::unistd::User;
use peerq_api::{
    history::{Filter, Hours, UsageKey},
    request::GetUsage,
};
use peerq_gossip::WallTime;
use peerq_model::{CLUSTER_NAME, Gpu, kind_matches, text::listed};

use super::{
    accounting_table::{AccountingTable, Field},
    format::date,
    values::parse_time,
};
use crate::{
    client::Daemon,
    compat::common::{Args, Stdout, Style, Syntax, count_within, invalid, reject, wall_time},
    output::{Gaps, remark},
};

pub const OPERANDS: &str = "cluster AccountUtilizationByUser | cluster UserUtilizationByAccount | user TopUsage \
    [Start=TIME] [End=TIME] [Accounts=LIST] [Users=LIST] [Format=FIELDS] [Tree] [TopCount=N] [Group]";

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-n --noheader, -p --parsable, -P --parsable2, -t=, -T --tres="],
    ignored: "-a --all_clusters, -M --cluster=, --federation, --local, -Q --quiet, -v --verbose",
    refused: &[(
        "-s --sort=",
        "accounts are in order of name, and users in order of use; pipe the lines through `sort`",
    )],
};

/// Slurm's account of all accounts, and of the jobs that have none.
const ROOT: &str = "root";
const KEYS: [&str; 9] = ["start", "end", "accounts", "users", "format", "tree", "topcount", "group", "clusters"];

#[derive(Clone, Copy, PartialEq)]
enum Report {
    ByAccount,
    ByUser,
    TopUsers,
}

/// The seconds for which an account, or a user in it, held each of the resources that were asked about.
struct Payer {
    account: String,
    user: String,
    held_s: Vec<f64>,
}

struct Row {
    account: String,
    user: String,
    resource: String,
    used: String,
}

const FIELDS: &[Field<Row>] = &[
    ("Cluster", 9, |_| CLUSTER_NAME.into()),
    ("Account,Accounts", 15, |it| it.account.clone()),
    ("Login", 9, |it| it.user.clone()),
    ("Proper Name,ProperName", 15, |it| {
        let user = User::from_name(&it.user).ok().flatten();
        user.and_then(|user| Some(user.gecos.to_string_lossy().split(',').next()?.into())).unwrap_or_default()
    }),
    ("TRES Name,TresName", 14, |it| it.resource.clone()),
    ("Used", 8, |it| it.used.clone()),
    // As in a Slurm that has no meter for it.
    ("Energy", 8, |_| "0".into()),
];

/// The words after the report's name, by their whole keys.
struct Words<'a>(BTreeMap<&'static str, &'a str>);

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let (report, words) = read(&args.operands)?;
    let resources = if args.has("--tres") { args.list("--tres") } else { vec!["cpu"] };
    let resources = if resources == ["ALL"] || resources == ["all"] { vec!["cpu", "gres/gpu"] } else { resources };
    let ((unit, unit_s, has_percent), (since, until)) =
        (time_unit(args.value("-t").unwrap_or("minutes"))?, words.period()?);
    let count = words.0.get("topcount").map_or(Ok(10), |text| count_within(text, 1, u32::MAX))?;

    let daemon = Daemon::find()?;
    let filter = Filter { since, until, users: words.list("users"), ..Filter::default() };
    let usage = daemon.call_cluster(&GetUsage { filter })?;
    let mut payers = payers(&usage.totals, &resources, &words)?;
    match report {
        Report::ByAccount => add_accounts(&mut payers, &words),
        Report::ByUser | Report::TopUsers => {
            if words.0.contains_key("group") {
                payers = by_user(payers);
            }
            payers.sort_by_key(|payer| Reverse(payer.held_s.first().map(|seconds| *seconds as u64)));
            payers.truncate(if report == Report::TopUsers { count as usize } else { usize::MAX });
        }
    }
    let period_s = until.since(since).as_secs();
    let capacities = if has_percent { capacities(&daemon, &resources)? } else { vec![0.0; resources.len()] };
    let used = |held_s: f64, capacity: f64| {
        let percent = 100.0 * held_s / (capacity * period_s as f64).max(1.0);
        match (unit_s, has_percent) {
            (Some(unit_s), false) => format!("{:.0}", held_s / unit_s),
            (Some(unit_s), true) => format!("{:.0}({percent:.2}%)", held_s / unit_s),
            (None, _) => format!("{percent:.2}%"),
        }
    };
    let mut rows = Vec::new();
    for Payer { account, user, held_s } in &payers {
        for ((resource, held_s), capacity) in resources.iter().zip(held_s).zip(&capacities) {
            let (account, user, resource) = (account.clone(), user.clone(), resource.to_string());
            rows.push(Row { account, user, resource, used: used(*held_s, *capacity) });
        }
    }

    let (title, who) = match report {
        Report::ByAccount => ("Cluster/Account/User Utilization".into(), "Account Login Proper"),
        Report::ByUser => ("Cluster/User/Account Utilization".into(), "Login Proper Account"),
        Report::TopUsers => (format!("Top {count} Users"), "Login Proper Account"),
    };
    let (kind, what) = if args.has("--tres") { ("TRES", "TresName Used") } else { ("CPU", "Used Energy") };
    let names = words.0.get("format").map_or(vec!["Cluster", who, what], |names| names.split(',').collect());
    let widest = rows.iter().map(|row| row.used.len()).max().unwrap_or(0) as i16;
    let fitted = |&(title, width, value): &Field<Row>| match title {
        "Used" => (title, width.max(widest), value),
        "Account,Accounts" if words.0.contains_key("tree") => (title, -20, value),
        _ => (title, width, value),
    };
    let table = AccountingTable::new(&names, &FIELDS.iter().map(fitted).collect_vec(), args)?;
    if !args.has("--noheader") {
        let (rule, first, last) = ("-".repeat(80), date(Some(since.0), ""), date(Some(until.0.saturating_sub(1)), ""));
        let unit = if unit_s.is_some() { format!("{kind} {unit}") } else { unit.into() };
        writeln!(out, "{rule}\n{title} {first} - {last} ({period_s} secs)\nUsage reported in {unit}\n{rule}")?;
    }
    table.print(out, &rows)?;
    out.flush()?;
    if !usage.estimated.is_empty() {
        remark(format_args!("what runs on {} is estimated: no answer came", listed(&usage.estimated)));
    }
    Ok(Gaps::of(usage.incomplete).report())
}

/// Any word may be abbreviated, and is read in any case.
fn read(operands: &[String]) -> Result<(Report, Words<'_>)> {
    let is_short_for = |word: &str, whole: &str| !word.is_empty() && whole.starts_with(&word.to_lowercase());
    let reports = [
        ("cluster", "accountutilizationbyuser", Report::ByAccount),
        ("cluster", "userutilizationbyaccount", Report::ByUser),
        ("user", "topusage", Report::TopUsers),
        ("user", "topuser", Report::TopUsers),
    ];
    let word = |place: usize| operands.get(place).map_or("", |word| word);
    let found = reports.into_iter().find(|it| is_short_for(word(0), it.0) && is_short_for(word(1), it.1));
    let Some((.., report)) = found else {
        reject!("only the reports of use by account and by user exist", remedy = "{OPERANDS}");
    };
    let mut words = BTreeMap::new();
    for word in operands.iter().skip(2).filter(|word| !word.eq_ignore_ascii_case("where")) {
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        let key = KEYS.into_iter().find(|whole| is_short_for(key, whole));
        words.insert(key.ok_or(invalid!("Unknown condition: {word}", remedy = "{}", KEYS.join(", ")))?, value);
    }
    Ok((report, Words(words)))
}

/// Its name, its seconds unless it is a percentage alone, and whether it has a percentage.
fn time_unit(text: &str) -> Result<(&'static str, Option<f64>, bool)> {
    let units = [
        ("seconds", ("Seconds", Some(1.0), false)),
        ("minutes", ("Minutes", Some(60.0), false)),
        ("hours", ("Hours", Some(3600.0), false)),
        ("percent", ("Percentage of Total", None, true)),
        ("secper", ("Seconds/Percentage of Total", Some(1.0), true)),
        ("minper", ("Minutes/Percentage of Total", Some(60.0), true)),
        ("hourper", ("Hours/Percentage of Total", Some(3600.0), true)),
    ];
    let found = units.iter().find(|(name, _)| name.starts_with(&text.to_lowercase()));
    let remedy = || units.iter().map(|(name, _)| name).join(", ");
    Ok(found.ok_or_else(|| invalid!("unknown time format {text}", remedy = "{}", remedy()))?.1)
}

impl Words<'_> {
    fn list(&self, key: &str) -> Vec<String> {
        self.0.get(key).iter().flat_map(|all| all.split(',')).filter(|it| !it.is_empty()).map(Into::into).collect()
    }

    /// The default is yesterday.
    fn period(&self) -> Result<(WallTime, WallTime)> {
        let now = Zoned::now();
        let midnight = now.start_of_day()?;
        let bound = |key, default: Zoned| match self.0.get(key) {
            // A time of day is today's, even if it is past.
            Some(text) => parse_time(text, if text.starts_with("now") { &now } else { &midnight }),
            None => wall_time(&default).ok_or(invalid!("this machine's clock is wrong", remedy = "Start= and End=")),
        };
        let (since, until) = (bound("start", midnight.yesterday()?)?, bound("end", midnight.clone())?);
        if since > until {
            reject!("the period ends before it starts; the default end is last midnight", remedy = "End=now");
        }
        Ok((since, until))
    }
}

/// `cpu`, `gres/gpu` or `gres/gpu:TYPE`. The result is `None` for cores, and otherwise says which GPUs count.
fn gpu_filter(resource: &str) -> Result<Option<impl Fn(&str) -> bool>> {
    let wanted = match resource.split_once(':').unwrap_or((resource, "")) {
        (name, "") if name.eq_ignore_ascii_case("cpu") => return Ok(None),
        (name, kind) if name.eq_ignore_ascii_case("gres/gpu") => kind,
        _ => reject!("the use of {resource} is not counted", remedy = "-T cpu, gres/gpu or gres/gpu:TYPE"),
    };
    Ok(Some(move |kind: &str| wanted.is_empty() || kind_matches(wanted, &Gpu { kind: kind.into(), ..Gpu::default() })))
}

/// Each user in each account, in order of account.
fn payers(totals: &[(UsageKey, Hours)], resources: &[&str], words: &Words) -> Result<Vec<Payer>> {
    let (filters, accounts): (Vec<_>, _) =
        (resources.iter().map(|it| gpu_filter(it)).try_collect()?, words.list("accounts"));
    let mut sums: BTreeMap<(Option<&str>, &str), Vec<f64>> = BTreeMap::new();
    for (key, hours) in totals {
        let sums = sums.entry((key.account.as_deref(), &key.user)).or_insert(vec![0.0; filters.len()]);
        for (sum, filter) in sums.iter_mut().zip(&filters) {
            *sum += 3600.0
                * match filter {
                    None => hours.core_held,
                    Some(counts) if key.gpu_type.as_deref().is_some_and(counts) => hours.gpu_held,
                    Some(_) => 0.0,
                };
        }
    }
    let all = sums.into_iter().map(|((account, user), held_s)| Payer {
        account: account.unwrap_or(ROOT).into(),
        user: user.into(),
        held_s,
    });
    Ok(all
        .filter(|it| accounts.is_empty() || accounts.iter().any(|name| name.eq_ignore_ascii_case(&it.account)))
        .collect())
}

fn sum<'a>(account: String, user: &str, payers: impl IntoIterator<Item = &'a Payer>) -> Payer {
    let add = |one: Vec<f64>, other: Vec<f64>| one.iter().zip(other).map(|(one, other)| one + other).collect();
    let held_s = payers.into_iter().map(|payer| payer.held_s.clone()).reduce(add).unwrap_or_default();
    Payer { account, user: user.into(), held_s }
}

/// Puts each account's total before its users, and that of all accounts first. A report on some users has no totals.
fn add_accounts(payers: &mut Vec<Payer>, words: &Words) {
    let indent = |depth: usize, name: &str| " ".repeat(if words.0.contains_key("tree") { depth } else { 0 }) + name;
    let has_totals = words.list("users").is_empty();
    let has_root = has_totals && words.list("accounts").is_empty() && !payers.is_empty();
    let mut all = Vec::from_iter(has_root.then(|| sum(ROOT.into(), "", &*payers)));
    for members in payers.chunk_by(|one, next| one.account == next.account) {
        let (account, depth) = (&members[0].account, usize::from(members[0].account != ROOT));
        all.extend((has_totals && depth > 0).then(|| sum(indent(depth, account), "", members)));
        all.extend(members.iter().map(|member| sum(indent(depth + 1, account), &member.user, [member])));
    }
    *payers = all;
}

fn by_user(payers: Vec<Payer>) -> Vec<Payer> {
    let grouped = payers.iter().into_group_map_by(|payer| &payer.user).into_iter().sorted_by_key(|(user, _)| *user);
    grouped.map(|(user, own)| sum(own.iter().map(|payer| &payer.account).join(", "), user, own)).collect()
}

/// How many of each resource the cluster has now.
fn capacities(daemon: &Daemon, resources: &[&str]) -> Result<Vec<f64>> {
    let (nodes, gpus) = (daemon.nodes()?, daemon.gpus()?);
    let count = |resource: &&str| {
        Ok(match gpu_filter(resource)? {
            None => nodes.iter().map(|node| f64::from(node.cpus)).sum(),
            Some(counts) => gpus.iter().filter(|gpu| counts(&gpu.kind)).count() as f64,
        })
    };
    resources.iter().map(count).collect()
}
