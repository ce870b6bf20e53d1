//! `qselect`, which prints the ids that scripts hand to `qdel` and its like.

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use peerq_api::history::Filter;

use super::qstat::{id, state};
use crate::{
    client::Daemon,
    compat::common::{Args, Command, JobRow, Stdout, Style, Syntax, expand_arrays, latest_jobs, reject},
    output::Gaps,
};

pub const QSELECT: Command = Command::new("qselect", "", &SYNTAX, main);

const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-A=, -h=, -H, -J, -N=, -P=, -q=, -r=, -s=, -T, -u=, -x"],
    ignored: "",
    refused: &[("-a=, -c=, -l=, -p=, -t=", "values cannot be compared; filter `qstat -f -F json`")],
};

fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    if let Some(word) = args.operands.first() {
        reject!("{word:?} is not an option", remedy = "filters such as -u USER -s Q");
    }
    let without_host = |name: &str| name.split('@').next().unwrap_or_default().to_string();
    let users: Vec<String> = args.list("-u").into_iter().map(without_host).collect();
    let queue = args.value("-q").map(without_host).filter(|queue| !queue.is_empty());
    let (daemon, mut gaps) = (Daemon::find()?, Gaps::default());
    let filter = Filter { users: users.clone(), ..Filter::default() };
    let jobs = latest_jobs(&daemon, filter, args.has("-x") || args.has("-H"), &mut gaps)?;
    let rows =
        if args.has("-T") { expand_arrays(&daemon, jobs)? } else { jobs.into_iter().map(JobRow::whole).collect() };
    let is_selected = |row: &&JobRow| {
        let (job, account) = (&row.job, row.job.account.as_deref().unwrap_or_default());
        (users.is_empty() || users.contains(&job.user))
            && row.is_in(queue.as_deref().as_slice())
            && (args.admits("-A", account) && args.admits("-P", account))
            && args.value("-N").is_none_or(|name| name == job.name)
            && args.value("-s").is_none_or(|states| states.contains(state(row, args)))
            && args.value("-h").is_none_or(|kinds| (kinds != "n") == job.held)
            && args.value("-r").is_none_or(|answer| (answer == "y") == job.may_rerun)
            && (!args.has("-H") || row.state.is_final())
            && (!args.has("-J") || job.array.is_some())
    };
    for row in rows.iter().filter(is_selected).flat_map(JobRow::each) {
        writeln!(out, "{}", id(&row))?;
    }
    Ok(gaps.report())
}
