//! `sacct`, from the queue and the cluster's records.

use std::{io::Write, ops::RangeInclusive, process::ExitCode};

use anyhow::Result;
use itertools::Itertools;
use jiff::{Zoned, civil::Time};
use nix::unistd::geteuid;
use peerq_api::{
    EndedJobs, history,
    request::{GetScript, ListJobs},
};
use peerq_gossip::WallTime;
use peerq_model::{ErrorKind, JobState};

use super::{
    accounting_fields::FIELDS,
    accounting_table::{AccountingTable, title},
    filter::Filter,
    format::set_units,
    job_fields as fields,
    job_lookups::{add_commands, running_attempts},
    json,
    steps::{Line, Named},
    values::{self, parse_time},
};
use crate::{
    client::{Daemon, LastAttempt, LastAttempts, MAX_LISTED, USER_NAME},
    compat::common::{
        Args, JobRow, Stdout, Style, Syntax, expand_arrays, invalid, last_attempts, numbers, reject, split_by_attempt,
        wall_time,
    },
    output::{Gaps, print_bytes, remark},
    spec::Selection,
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-A --accounts --account=, -X --allocations, -a --allusers, --array, -B --batch-script, -b --brief, \
        --delimiter=, -D --duplicates, \
        -E --endtime=, --expand-patterns, -o --fields --format=, -e --helpformat, -j --job --jobs=, \
        --yaml --json?, -l --long, --name=, -I --ncpus=, -i --nnodes=, --noconvert, -N --nodelist=, -n --noheader, \
        -p --parsable, -P --parsable2, -r --partition=, -q --qos=, -S --starttime=, -s --state --states=, \
        -K --timelimit-max=, -k --timelimit-min=, -T --truncate, --units=, -u --uid --user="],
    ignored: "-L --allclusters, -M --cluster --clusters=, --federation, --local, -v --verbose",
    refused: &[("--env-vars", "a job's environment may hold secrets, so it is never shown")],
};

const DEFAULT_FORMAT: &str = "JobID JobName Partition Account AllocCPUS State ExitCode";
const BRIEF_FORMAT: &str = "JobID State ExitCode";
const LONG_FORMAT: &str = "JobID JobIDRaw JobName Partition MaxVMSize MaxVMSizeNode MaxVMSizeTask AveVMSize MaxRSS \
    MaxRSSNode MaxRSSTask AveRSS MaxPages MaxPagesNode MaxPagesTask AvePages MinCPU MinCPUNode MinCPUTask AveCPU NTasks \
    AllocCPUS Elapsed State ExitCode AveCPUFreq ReqCPUFreqMin ReqCPUFreqMax ReqCPUFreqGov ReqMem ConsumedEnergy \
    MaxDiskRead MaxDiskReadNode MaxDiskReadTask AveDiskRead MaxDiskWrite MaxDiskWriteNode MaxDiskWriteTask AveDiskWrite \
    ReqTRES AllocTRES TRESUsageInAve TRESUsageInMax TRESUsageInMaxNode TRESUsageInMaxTask TRESUsageInMin \
    TRESUsageInMinNode TRESUsageInMinTask TRESUsageInTot TRESUsageOutMax TRESUsageOutMaxNode TRESUsageOutMaxTask \
    TRESUsageOutAve TRESUsageOutTot";

/// These need no record of an attempt, even for an array's tasks. Workflow engines poll them.
const WITHOUT_ATTEMPTS: &str = "JobID JobIDRaw JobName State User UID Partition Account QOS Comment Submit Timelimit";
/// These need it even for a job that is no array.
const FROM_ATTEMPTS: &str = "Elapsed ElapsedRaw Suspended CPUTime CPUTimeRAW TotalCPU DerivedExitCode";
const WITH_PATHS: &str = "WorkDir StdIn StdOut StdErr";
/// For more jobs than this, reading their period's records through is quicker than finding each by its id.
const SCAN_FROM_JOBS: usize = 100;
/// How far a job's end is likely to be from its last attempt's. One that is further is then found by its id.
const SCAN_MARGIN_MS: u64 = 60_000;

/// Which jobs are asked for.
struct Query<'a> {
    args: &'a Args,
    filter: Filter<'a>,
    named: Named,
    ids: Vec<Selection>,
    /// A job is listed if it was in the queue at some time in this period.
    period: RangeInclusive<u64>,
    /// The period in which it must have waited or run, if `--state` asks for that. `None` is now.
    state_period: Option<RangeInclusive<u64>>,
}

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    if let Some(stray) = args.operands.first() {
        reject!("Unknown arguments: {stray}", remedy = "-j {stray}");
    } else if args.has("--helpformat") {
        FIELDS.iter().try_for_each(|field| writeln!(out, "{}", title(field)))?;
        return Ok(ExitCode::SUCCESS);
    } else if args.has("--batch-script") && args.list("--jobs").is_empty() {
        reject!("--batch-script needs the ids of jobs", remedy = "-j ID");
    }
    set_units(args)?;
    let from_variable = std::env::var("SACCT_FORMAT").unwrap_or(DEFAULT_FORMAT.into());
    let table = AccountingTable::new(&column_names(args, &from_variable), &FIELDS, args)?;
    let (query, daemon, mut gaps, is_json) = (Query::of(args)?, Daemon::find()?, Gaps::default(), args.has("--json"));
    let mut rows = query.rows(&daemon, !is_json && !table.shows(WITH_PATHS), &mut gaps)?;
    if args.has("--batch-script") {
        rows.retain(|row| query.filter.admits(row));
        print_scripts(&daemon, &rows, !args.has("--noheader"), &mut gaps)?;
        return Ok(gaps.report());
    }

    let has_steps = !args.has("--allocations");
    let of_all = has_steps || is_json || args.has("--duplicates") || table.shows(FROM_ATTEMPTS);
    let is_plain = table.columns.iter().all(|field| WITHOUT_ATTEMPTS.split(' ').any(|it| it == field.0));
    let is_needed = |row: &JobRow| of_all || (row.tasks.is_some() && (!is_plain || query.turns_on_tasks(row)));
    let mut attempts = query.ended_attempts(&daemon, rows.iter().filter(|row| is_needed(row)).collect(), &mut gaps)?;
    let mut rows = fields::by_task(split_by_attempt(rows, &attempts), args.has("--array"));
    let admits = query.admitter()?;
    rows.retain(admits);
    if of_all {
        let mut running = running_attempts(&daemon, &rows)?;
        let live = rows.iter().filter(|row| row.is_live()).map(|row| (row.job.id, row.task()));
        attempts.extend(live.filter_map(|task| running.remove_entry(&task)));
    }
    if is_json || table.shows("SubmitLine") {
        add_commands(&daemon, &mut rows, &mut gaps)?;
    }

    let window = args.has("--truncate").then(|| query.period.clone().into_inner());
    let lines = rows.iter().map(|row| Line { window, ..Line::of(row.clone(), &attempts) });
    let has_several =
        |row: &&JobRow| args.has("--duplicates") && row.job.attempt > u32::from(row.state != JobState::Pending);
    let earlier =
        daemon.all_attempts(&rows.iter().filter(has_several).map(JobRow::number).dedup().collect_vec(), &mut gaps)?;
    let lines = lines.flat_map(|line| {
        let attempts = earlier.get(&(line.row.job.id, line.row.task())).into_iter().flatten();
        attempts.filter_map(|attempt| line.at_earlier(attempt)).collect_vec().into_iter().chain([line])
    });
    let steps = |line: &Line| if has_steps { line.steps() } else { Vec::new() };
    if is_json {
        json::print(out, "jobs", lines.map(|line| json::recorded_job(&line, steps(&line))))?;
    } else {
        table.print_header(out)?;
        for mut line in lines {
            for step in [None].into_iter().chain(steps(&line).into_iter().map(Some)) {
                line.step = step;
                if query.named.admits(&line) {
                    table.print_row(out, &line)?;
                }
            }
        }
    }
    out.flush()?;
    // The process ends here, and freeing a long list piece by piece would only delay that.
    std::mem::forget((rows, attempts));
    Ok(gaps.report())
}

/// `-b`, `-l` and `-o` add up.
fn column_names<'a>(args: &'a Args, default: &'a str) -> Vec<&'a str> {
    let ready_made = [("--brief", BRIEF_FORMAT), ("--long", LONG_FORMAT)].into_iter().filter(|it| args.has(it.0));
    let mut names: Vec<&str> = ready_made.map(|(_, names)| names).chain(args.list("--format")).collect();
    if names.is_empty() {
        names.extend(default.split(','));
    }
    let has_all = names.iter().any(|name| name.eq_ignore_ascii_case("all"));
    if has_all { FIELDS.iter().map(title).collect() } else { names }
}

impl<'a> Query<'a> {
    /// Without ids, it is for the user's own jobs since midnight.
    fn of(args: &'a Args) -> Result<Self> {
        let (named, now) = (Named::parse(&args.list("--jobs"))?, Zoned::now());
        let (ids, midnight) = (named.jobs(), now.with().time(Time::midnight()).build()?);
        let bound = |name| {
            // A time of day is today's, even if it is past.
            let from = |text: &str| if text.starts_with("now") { &now } else { &midnight };
            args.value(name).map(|text| parse_time(text, from(text)).map(|time| time.0)).transpose()
        };
        let (start, end) = (bound("--starttime")?, bound("--endtime")?);
        let first = start.or(wall_time(&midnight).filter(|_| ids.is_empty()).map(|time| time.0)).unwrap_or(0);
        // As in Slurm, a state and a start without an end ask about that one moment.
        let state_period = end.or(start).map(|end| first..=end);
        let period = first..=end.unwrap_or(u64::MAX);
        Ok(Self { args, filter: Filter::of(args)?, named, ids, period, state_period })
    }

    /// What the node can leave out of the jobs and of their attempts.
    fn for_node(&self) -> history::Filter {
        let mut filter = self.filter.for_node();
        if self.ids.is_empty() && !self.args.has("--allusers") && !self.args.has("--user") && !geteuid().is_root() {
            filter.users = vec![USER_NAME.clone()];
        }
        if self.state_period.is_some() && self.filter.states.iter().flatten().any(|state| !state.is_final()) {
            filter.states.clear();
        }
        filter
    }

    /// They have yet to pass [`Self::admitter`].
    fn rows(&self, daemon: &Daemon, is_brief: bool, gaps: &mut Gaps) -> Result<Vec<JobRow>> {
        if !self.ids.is_empty() {
            return named_rows(daemon, &self.ids, gaps);
        }
        let (since, until) = (WallTime(*self.period.start()), WallTime(self.period.end().saturating_add(1)));
        let filter = history::Filter { since, until, ..self.for_node() };
        let request = |latest| ListJobs { filter: filter.clone(), ended: EndedJobs::All, latest, is_brief };
        let too_many =
            || invalid!("it has only the latest {MAX_LISTED} finished jobs", remedy = "an earlier --endtime");
        // To find where the latest begin, the node reads the records twice. Few lists are long enough to need that.
        let mut count = 0;
        let all = daemon.map_jobs(&request(None), |page| {
            count += page.len();
            if count > MAX_LISTED { Err(too_many()) } else { expand_arrays(daemon, page) }
        });
        let (rows, listed) = match count > MAX_LISTED {
            true => daemon.map_jobs(&request(Some(MAX_LISTED)), |page| expand_arrays(daemon, page))?,
            false => all?,
        };
        gaps.add_reason(listed.incomplete.or(listed.has_earlier.then(too_many)));
        Ok(rows)
    }

    /// Whether it takes the nodes or times of an array's tasks to tell which of them are asked for.
    fn turns_on_tasks(&self, row: &JobRow) -> bool {
        let is_inside = self.period.contains(&row.job.submitted_ms) && !self.args.has("--endtime");
        !is_inside || self.args.has("--nodelist") || self.args.has("--ncpus")
    }

    fn ended_attempts(&self, daemon: &Daemon, mut rows: Vec<&JobRow>, gaps: &mut Gaps) -> Result<LastAttempts> {
        let ends =
            rows.iter().filter(|row| row.tasks.is_none() && row.job.attempt > 0).filter_map(|it| it.job.ended_ms);
        let (ends, mut attempts): (Vec<u64>, _) = (ends.collect(), LastAttempts::new());
        if self.ids.is_empty() && ends.len() > SCAN_FROM_JOBS {
            let since = WallTime(ends.iter().min().map_or(0, |first| first.saturating_sub(SCAN_MARGIN_MS)));
            let until = WallTime(ends.iter().max().map_or(0, |last| last.saturating_add(SCAN_MARGIN_MS)));
            let filter = history::Filter { since, until, states: Vec::new(), nodes: Vec::new(), ..self.for_node() };
            attempts = daemon.last_attempts_matching([filter].into_iter(), gaps)?;
            let is_whole = |row: &JobRow, last: &LastAttempt| {
                last.number == row.job.attempt && last.nodes.len() == row.job.node_count as usize
            };
            attempts.retain(|(_, task), _| task.is_none());
            rows.retain(|row| attempts.get(&(row.job.id, None)).is_none_or(|last| !is_whole(row, last)));
        }
        attempts.extend(last_attempts(daemon, rows, gaps)?);
        Ok(attempts)
    }

    fn admitter(&self) -> Result<impl Fn(&JobRow) -> bool> {
        let (cpus, nodes) = (self.range("--ncpus")?, self.range("--nnodes")?);
        let limit_s = |name| self.args.value(name).map(values::time_limit).transpose().map(Option::flatten);
        let (shortest, longest) = (limit_s("--timelimit-min")?, limit_s("--timelimit-max")?);
        // Without the other, the shortest is the only one.
        let limits = shortest.map_or(0, |it| it.as_secs())..=longest.or(shortest).map_or(u64::MAX, |it| it.as_secs());
        Ok(move |row: &JobRow| {
            let ended_ms = row.ended_ms().or(row.job.ended_ms).unwrap_or(u64::MAX);
            overlaps(&self.period, row.job.submitted_ms, ended_ms)
                && self.filter.admits_in_any_state(row)
                && self.filter.states.as_ref().is_none_or(|all| all.iter().any(|it| self.was_in(row, *it, ended_ms)))
                && cpus.contains(&row.all_cpus())
                && nodes.contains(&row.job.node_count.into())
                && limits.contains(&row.job.time_limit_s.unwrap_or(u64::MAX))
        })
    }

    fn was_in(&self, row: &JobRow, state: JobState, ended_ms: u64) -> bool {
        match (state, &self.state_period) {
            (JobState::Pending, Some(period)) => {
                overlaps(period, row.job.submitted_ms, row.started_ms.unwrap_or(ended_ms))
            }
            (JobState::Running, Some(period)) => row.started_ms.is_some_and(|start| overlaps(period, start, ended_ms)),
            _ => row.state == state && (!state.is_final() || ended_ms == u64::MAX || self.period.contains(&ended_ms)),
        }
    }

    /// `N` or `MIN-MAX`.
    fn range(&self, option: &str) -> Result<RangeInclusive<u64>> {
        match self.args.value(option).map(|text| numbers(text, &['-'])).as_ref().map(Option::as_deref) {
            None => Ok(0..=u64::MAX),
            Some(Some(&[only])) => Ok(only..=only),
            Some(Some(&[min, max])) => Ok(min..=max),
            Some(_) => reject!("{option} takes a number or a range", remedy = "{option}=2 or {option}=2-8"),
        }
    }
}

fn overlaps(period: &RangeInclusive<u64>, from_ms: u64, to_ms: u64) -> bool {
    from_ms <= *period.end() && to_ms >= *period.start()
}

/// As in Slurm, a job that is unknown is no failure. One whose record cannot be reached does not hide the others.
fn named_rows(daemon: &Daemon, ids: &[Selection], gaps: &mut Gaps) -> Result<Vec<JobRow>> {
    let mut rows = Vec::new();
    for &Selection(number, tasks) in ids {
        match daemon.job(number) {
            Err(error) if error.kind == ErrorKind::UnknownJob => remark(error),
            Err(error) if error.kind == ErrorKind::Unavailable && ids.len() > 1 => gaps.add_reason(Some(error)),
            job => {
                let before = rows.len();
                rows.extend(expand_arrays(daemon, [job?])?.into_iter().filter_map(|row| row.within(tasks)));
                if rows.len() == before {
                    remark(invalid!("job {number} has no such task", remedy = "-j {number}"));
                }
            }
        }
    }
    Ok(rows)
}

fn print_scripts(daemon: &Daemon, rows: &[JobRow], has_headings: bool, gaps: &mut Gaps) -> Result<()> {
    for rows in rows.chunk_by(|one, next| one.job.id == next.job.id) {
        let job = rows[0].number();
        let script = match daemon.call(&GetScript { job }).map_err(|error| error.to_error()) {
            Ok(script) => script.into_vec(),
            Err(error) if error.kind == ErrorKind::NotFound => b"NONE\n".into(),
            Err(error) => {
                gaps.add_error(error.within("error"));
                continue;
            }
        };
        if has_headings {
            print_bytes(format!("Batch Script for {job}\n{}\n", "-".repeat(80)).as_bytes())?;
        }
        print_bytes(&script)?;
        if !script.ends_with(b"\n") {
            print_bytes(b"\n")?;
        }
    }
    Ok(())
}
