//! `pbsdsh` and `pbs_tmrsh`, with which a script starts programs on its job's nodes.

use std::{
    ffi::{OsStr, OsString},
    iter,
    os::unix::ffi::OsStrExt,
    path::Path,
    process::ExitCode,
};

use anyhow::Result;
use itertools::Itertools;
use peerq_model::{Dialect, limits};

use crate::{
    client::USER_NAME,
    compat::common::{
        Args, Command, Style, Syntax, Task, count_within, enclosing_job, find_node, own_command, reject, run_tasks,
    },
    output::{exit_code, remark, say},
    session::steps::{Failure, RunningJob},
    spec::Export,
};

pub const PBSDSH: Command = Command::raw("pbsdsh", "[--] PROGRAM [ARGS]...", || SYNTAX.names(), main);
pub const PBS_TMRSH: Command = Command::raw("pbs_tmrsh", "HOST COMMAND...", || RSH_SYNTAX.names(), rsh);

const SYNTAX: Syntax =
    Syntax { style: Style::Getopt, supported: &["-c=, -e=, -E, -h=, -n=, -o, -s, -u, -v"], ignored: "", refused: &[] };
const RSH_SYNTAX: Syntax = Syntax { style: Style::Getopt, supported: &["-l=, -n"], ignored: "", refused: &[] };

/// As in PBS, a task that fails is reported, and does not fail the command.
fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let (args, program) = SYNTAX.read_before_command(words)?;
    if program.is_empty() {
        reject!("no program was given", remedy = "`pbsdsh -- hostname`");
    }
    let job = enclosing_job(Dialect::Pbs)?;
    let lines = node_lines(&job);
    let chosen = choose(&job, &args, &lines)?;
    if args.has("-s") {
        return run_in_turn(&args, &chosen, &program);
    }
    let mut export = Export::default();
    args.list("-e").into_iter().try_for_each(|item| export.add(item))?;
    let tasks = chosen.iter().enumerate().map(|(rank, &line)| task(rank, line, lines[line])).collect();
    let mut codes = vec![0; chosen.len()];
    for failure in run_tasks(&job, tasks, program, &export, start_folder(&job))? {
        let Failure::Rank { number, .. } = &failure else {
            remark(&failure);
            return Ok(exit_code(failure.code()));
        };
        codes.get_mut(*number as usize).into_iter().for_each(|code| *code = failure.code());
    }
    for (line, code) in chosen.iter().zip(codes).filter(|(_, code)| *code != 0 || args.has("-v")) {
        say(format_args!("pbsdsh: task {line} exit status {code}"))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn rsh(words: Vec<OsString>) -> Result<ExitCode> {
    // Options may stand on either side of the host.
    let (before, mut rest) = RSH_SYNTAX.read_before_command(words)?;
    let (after, command) = RSH_SYNTAX.read_before_command(rest.split_off(rest.len().min(1)))?;
    let (Some(host), false) = (rest.first(), command.is_empty()) else {
        reject!("give a host and a command", remedy = "`pbs_tmrsh HOST hostname`");
    };
    if after.value("-l").or(before.value("-l")).is_some_and(|user| user != *USER_NAME) {
        reject!("a task runs as the job's user", remedy = "the command without -l");
    }
    let job = enclosing_job(Dialect::Pbs)?;
    let node = find_node(&job, &host.to_string_lossy())?;
    let line = node_lines(&job).iter().position(|it| *it == node).unwrap_or(0);
    let failures = run_tasks(&job, vec![task(0, line, node)], command, &Export::default(), start_folder(&job))?;
    failures.iter().filter(|it| matches!(it, Failure::Node { .. })).for_each(remark);
    Ok(exit_code(failures.first().map_or(0, Failure::code)))
}

/// The node of each line of `PBS_NODEFILE`.
fn node_lines(job: &RunningJob) -> Vec<u32> {
    let spread = job.context.info.request.layout.spread(job.context.nodes.len() as u32);
    (0..).zip(spread).flat_map(|(node, count)| iter::repeat_n(node, count as usize)).collect()
}

/// The line of each task. Copies beyond the last line begin again at the first.
fn choose(job: &RunningJob, args: &Args, lines: &[u32]) -> Result<Vec<usize>> {
    let number = |option, text| count_within(text, 0, limits::RANKS).map_err(|error| error.within(option));
    let all = (0..lines.len()).filter(|&line| !args.has("-u") || line == 0 || lines[line - 1] != lines[line]);
    Ok(match (args.value("-c"), args.value("-n"), args.value("-h")) {
        (None, None, None) => all.collect(),
        (Some(copies), None, None) => all.cycle().take(number("-c", copies)? as usize).collect(),
        (None, Some(index), None) => all.cycle().skip(number("-n", index)? as usize).take(1).collect(),
        (None, None, Some(host)) => {
            let node = find_node(job, host)?;
            all.filter(|&line| lines[line] == node).take(1).collect()
        }
        _ => reject!("-c, -n and -h exclude each other", remedy = "one of them"),
    })
}

/// The script is task 1.
fn task(rank: usize, line: usize, node: u32) -> Task {
    let variables = vec![("PBS_VNODENUM", line), ("PBS_NODENUM", node as usize), ("PBS_TASKNUM", rank + 2)];
    Task { node, variables, reads_input: false }
}

/// A task starts where its job did, wherever the script has gone since.
fn start_folder(job: &RunningJob) -> &Path {
    OsStr::from_bytes(&job.context.info.request.workdir).as_ref()
}

/// A step lasts as long as the process that started it, so each task gets a process of its own.
fn run_in_turn(args: &Args, lines: &[usize], program: &[OsString]) -> Result<ExitCode> {
    let variables = args.list("-e").into_iter().join(",");
    for line in lines {
        let mut command = own_command("pbsdsh")?;
        command.args(["-e", &variables, "-n", &line.to_string()]).args(args.has("-v").then_some("-v"));
        let status = command.arg("--").args(program).status()?;
        if !status.success() {
            return Ok(exit_code(status.code().unwrap_or(1)));
        }
    }
    Ok(ExitCode::SUCCESS)
}
