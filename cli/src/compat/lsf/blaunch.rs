//! `blaunch`, with which a script or an MPI library starts commands on its job's hosts.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::File,
    io::Read,
    iter,
    process::ExitCode,
};

use anyhow::Result;
use itertools::Itertools;
use peerq_model::{Dialect, limits};

use crate::{
    compat::common::{Command, Style, Syntax, Task, enclosing_job, find_node, invalid, reject, run_tasks},
    output::{exit_code, remark},
    session::steps::{Failure, RunningJob, current_dir},
    spec::Export,
};

pub const BLAUNCH: Command = Command::raw("blaunch", "[HOST] COMMAND...", || SYNTAX.names(), main);

const SYNTAX: Syntax = Syntax {
    style: Style::SingleDash,
    supported: &["-n, -no-shell, -u=, -use-login-shell, -z="],
    // Those of `ssh`, in whose place it is called.
    ignored: "-l=, -o=, -q, -x",
    refused: &[],
};

const MAX_HOST_FILE_BYTES: usize = 16 << 20;

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let (args, mut words) = SYNTAX.read_before_command(words)?;
    let job = enclosing_job(Dialect::Lsf)?;
    let mut reads_input = !args.has("-n");
    let nodes = match (args.value("-u"), args.value("-z")) {
        (Some(_), Some(_)) => reject!("-u and -z exclude each other", remedy = "one of them"),
        (Some(path), None) => listed(&job, &read_hosts(path)?)?,
        (None, Some(hosts)) => listed(&job, hosts)?,
        (None, None) => match words.first().map(|word| job.node_index(&word.to_string_lossy())) {
            Some(Ok(node)) if words.len() > 1 => {
                // `rsh` takes its -n after the host.
                let has_flag = words[1] == "-n";
                reads_input &= !has_flag;
                words.drain(..1 + usize::from(has_flag));
                vec![node]
            }
            _ => slots(&job)?,
        },
    };
    if words.is_empty() {
        reject!("no command was given", remedy = "`blaunch hostname`");
    } else if !args.has("-no-shell") {
        let shell = match args.has("-use-login-shell") {
            true => vec![env::var_os("SHELL").unwrap_or("/bin/sh".into()), "-l".into()],
            false => vec!["/bin/sh".into()],
        };
        words = [shell, vec!["-c".into(), words.join(OsStr::new(" "))]].concat();
    }
    let task = |(rank, node)| Task {
        node,
        variables: vec![("LSF_PM_TASKID", rank + 1)],
        reads_input: reads_input && rank == 0,
    };
    let tasks = nodes.into_iter().enumerate().map(task).collect();
    let failures = run_tasks(&job, tasks, words, &Export::default(), &current_dir()?)?;
    failures.iter().filter(|it| matches!(it, Failure::Node { .. })).for_each(remark);
    Ok(exit_code(failures.iter().map(Failure::code).max().unwrap_or(0)))
}

/// A host that is named twice gets two tasks.
fn listed(job: &RunningJob, hosts: &str) -> Result<Vec<u32>> {
    match hosts.split_whitespace().count() {
        count if (1..=limits::RANKS as usize).contains(&count) => {}
        _ => reject!("name 1 to {} hosts", limits::RANKS),
    }
    Ok(hosts.split_whitespace().map(|host| find_node(job, host)).collect::<Result<_, _>>()?)
}

fn read_hosts(path: &str) -> Result<String> {
    let mut text = String::new();
    let size = File::open(path).and_then(|file| file.take(MAX_HOST_FILE_BYTES as u64 + 1).read_to_string(&mut text));
    let size =
        size.map_err(|error| invalid!("cannot read {path}: {error}", remedy = "a file with a host on each line"))?;
    if size > MAX_HOST_FILE_BYTES {
        reject!("{path} is over the limit of 16 MiB", remedy = "a file with a host on each line");
    }
    Ok(text)
}

/// The node of each slot, as the job's `LSB_MCPU_HOSTS` counts them.
fn slots(job: &RunningJob) -> Result<Vec<u32>> {
    let counted = job.with_variables([]).into_iter().find(|(name, _)| name == "LSB_MCPU_HOSTS").unwrap_or_default().1;
    let mut nodes = Vec::new();
    for (host, count) in counted.to_string_lossy().split(' ').tuples() {
        nodes.extend(iter::repeat_n(job.node_index(host)?, count.parse()?));
    }
    Ok(nodes)
}
