//! `peerq history`, `usage` and `audit`, which read the cluster's records.

use std::{
    collections::{BTreeMap, HashSet},
    process::ExitCode,
};

use anyhow::Result;
use clap::{Args, ValueEnum};
use itertools::Itertools;
use peerq_api::{
    history::{Filter, Hours},
    request::{GetAudit, GetHistory, GetUsage},
};
use peerq_model::{JobNumber, text::listed};
use serde_json::json;

use super::search::{Payer, Period, Rows, Search, check_ids, node_names, row_count};
use crate::{
    client::{Daemon, LISTED_JOBS, latest_entries},
    output::{
        Gaps, remark,
        render::{audit, history as render},
    },
    spec::parse_id,
};

const SHOWN_ATTEMPTS: usize = 50;

#[derive(Args)]
pub struct History {
    #[command(flatten)]
    search: Search,
    /// Show only the latest N attempts [default: 50, or with ids 10000]
    #[arg(long, short = 'n', value_name = "N", allow_negative_numbers = true, value_parser = row_count())]
    limit: Option<usize>,
    #[command(flatten)]
    rows: Rows,
}

#[derive(Args)]
#[command(after_help = "Examples:
  peerq usage --since 30d
  peerq usage --by account,type --since 2027-01-01 --until 2027-03-31 --csv")]
pub struct Usage {
    #[command(flatten)]
    period: Period,
    #[command(flatten)]
    payer: Payer,
    /// What to group the totals by
    #[arg(long, value_name = "KEY[,KEY]", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "user,account,type")]
    by: Vec<Group>,
    #[command(flatten)]
    rows: Rows,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, ValueEnum)]
enum Group {
    User,
    Account,
    /// The type of GPU
    Type,
}

#[derive(Args)]
pub struct Audit {
    #[command(flatten)]
    period: Period,
    /// Only what this user did
    #[arg(long, short, value_name = "NAME")]
    user: Option<String>,
    /// Only what was done to these jobs
    #[arg(long, short, value_name = "ID[,ID]", value_delimiter = ',', value_parser = parse_id)]
    job: Vec<JobNumber>,
    /// Only the actions that fit this pattern, such as cancel or 'set*'
    #[arg(long, value_name = "PATTERN")]
    action: Vec<String>,
    /// Only what was done from these nodes
    #[arg(long, value_name = "NODE[,NODE]")]
    node: Vec<String>,
    /// Show only the latest N actions
    #[arg(long, short = 'n', value_name = "N", default_value_t = 1000, allow_negative_numbers = true,
          value_parser = row_count())]
    limit: usize,
    #[command(flatten)]
    rows: Rows,
}

impl History {
    pub fn run(self) -> Result<ExitCode> {
        let (filter, daemon, mut gaps) = (self.search.filter()?, Daemon::find()?, Gaps::default());
        let limit = self.limit.unwrap_or(if filter.jobs.is_empty() { SHOWN_ATTEMPTS } else { LISTED_JOBS });
        let ask = |before, count| daemon.call_cluster(&GetHistory { filter: filter.clone(), before, count });
        let (entries, has_earlier) = latest_entries(limit, &mut gaps, ask)?;
        let listed: HashSet<_> = entries.iter().flat_map(|(_, it)| [(it.id, it.task), (it.id, None)]).collect();
        check_ids(&daemon, self.search.ids.iter().filter(|id| !listed.contains(&(id.0.0, id.1))), &mut gaps);
        let whole = |rows| {
            json!({
                "attempts": rows, "has_earlier": has_earlier, "incomplete": gaps.cause(), "missing_nodes": gaps.nodes,
            })
        };
        let rows = (&render::ENTRY_FIELDS.map(|(name, _)| name)[..], entries.iter().map(render::entry_values));
        self.rows.print(rows, whole, || render::history(&entries))?;
        if has_earlier {
            remark(format_args!("these are the latest {limit}; --limit adds earlier ones"));
        } else if entries.is_empty() && gaps.is_empty() && !self.rows.format.json {
            remark("no job in the history matches; `peerq jobs` lists what has not ended");
        }
        Ok(gaps.report())
    }
}

impl Usage {
    pub fn run(mut self) -> Result<ExitCode> {
        let filter = self.payer.narrow(self.period.filter()?);
        let usage = Daemon::find()?.call_cluster(&GetUsage { filter: filter.clone() })?;
        let gaps = Gaps::of(usage.incomplete);
        self.by = self.by.into_iter().unique().collect();
        let mut sums: BTreeMap<Vec<Option<String>>, Hours> = BTreeMap::new();
        for (key, hours) in usage.totals {
            let name = |group: &Group| {
                [Some(&key.user), key.account.as_ref(), key.gpu_type.as_ref()][*group as usize].cloned()
            };
            *sums.entry(self.by.iter().map(name).collect()).or_default() += hours;
        }
        let mut sums: Vec<_> = sums.into_iter().collect();
        sums.sort_by(|(_, a), (_, b)| b.gpu_held.total_cmp(&a.gpu_held).then(b.core_held.total_cmp(&a.core_held)));

        let groups: Vec<&str> = self.by.iter().map(|group| ["user", "account", "type"][*group as usize]).collect();
        let rows = sums
            .iter()
            .map(|(names, hours)| names.iter().map(|it| json!(it)).chain(render::hours_values(hours)).collect());
        let (since, until) = (render::utc(filter.since.max(usage.kept_since)), self.period.until.and_then(render::utc));
        let whole = |rows| {
            json!({
                "usage": rows, "since": since, "until": until, "incomplete": gaps.cause(), "missing_nodes": gaps.nodes,
                "estimated_nodes": usage.estimated,
            })
        };
        let fields = [&groups[..], &render::HOURS_FIELDS].concat();
        self.rows.print((&fields, rows), whole, || render::usage(&groups, &sums))?;
        if self.period.since.is_some_and(|since| since < usage.kept_since) {
            let since = since.unwrap_or_default();
            remark(format_args!("warning: nothing from before {since} is kept; see `peerq set retention`"));
        } else if sums.is_empty() && gaps.is_empty() && !self.rows.format.json {
            remark("no job in the history matches");
        }
        if !usage.estimated.is_empty() {
            let nodes = listed(&usage.estimated);
            remark(format_args!("warning: what still runs on {nodes} is estimated, as no answer came from there"));
        }
        Ok(gaps.report())
    }
}

impl Audit {
    pub fn run(self) -> Result<ExitCode> {
        let filter = Filter {
            users: Vec::from_iter(self.user),
            jobs: self.job.iter().map(|&job| (job, None)).collect(),
            names: self.action,
            nodes: node_names(&self.node)?,
            ..self.period.filter()?
        };
        let (daemon, mut gaps) = (Daemon::find()?, Gaps::default());
        let ask = |before, count| daemon.call_cluster(&GetAudit { filter: filter.clone(), before, count });
        let (records, has_earlier) = latest_entries(self.limit, &mut gaps, ask)?;
        self.rows.print((&audit::FIELDS, records.iter().map(audit::values)), |rows| rows, || audit::table(&records))?;
        if has_earlier {
            remark(format_args!("these are the latest {}; --limit adds earlier ones", self.limit));
        } else if records.is_empty() && gaps.is_empty() && !self.rows.format.json {
            remark("no recorded action matches");
        }
        Ok(gaps.report())
    }
}
