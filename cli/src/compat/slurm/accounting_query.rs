//! Which jobs `sacct` is asked for, and the reading of them and of their attempts.

use std::ops::RangeInclusive;

use anyhow::Result;
use jiff::{Zoned, civil::Time};
use nix::unistd::geteuid;
use peerq_api::{EndedJobs, history, request::ListJobs};
use peerq_gossip::WallTime;
use peerq_model::{ErrorKind, JobState};

use super::{
    filter::Filter,
    job_lookups::running_attempts,
    steps::{Line, Named},
    values::{self, parse_time},
};
use crate::{
    client::{Daemon, LastAttempts, MAX_LISTED, USER_NAME},
    compat::common::{Args, JobRow, expand_arrays, invalid, last_attempts, numbers, reject, wall_time},
    output::{Gaps, remark},
    spec::Selection,
};

/// From this many jobs on, reading their period's records through is quicker than finding each by its id.
const SCAN_FROM_JOBS: usize = 100;
/// How far a job's end is likely to be from its last attempt's. One that is further is then found by its id.
const SCAN_MARGIN_MS: u64 = 60_000;

/// Which jobs are asked for.
pub struct Query<'a> {
    args: &'a Args,
    pub filter: Filter<'a>,
    pub named: Named,
    ids: Vec<Selection>,
    /// A job is listed if it was in the queue at some time in this period.
    pub period: RangeInclusive<u64>,
    /// The period in which it must have waited or run, if `--state` asks for that. `None` is now.
    state_period: Option<RangeInclusive<u64>>,
}

/// Finds the attempts of one page of jobs after another. What serves many pages is fetched once.
#[derive(Default)]
pub struct Attempts {
    ended_jobs: usize,
    scanned: Option<LastAttempts>,
    running: Option<LastAttempts>,
}

impl Attempts {
    pub fn ended(
        &mut self,
        query: &Query,
        daemon: &Daemon,
        mut rows: Vec<&JobRow>,
        gaps: &mut Gaps,
    ) -> Result<LastAttempts> {
        let is_ended = |row: &JobRow| row.tasks.is_none() && row.job.attempt > 0 && row.job.ended_ms.is_some();
        self.ended_jobs += rows.iter().filter(|row| is_ended(row)).count();
        if self.scanned.is_none() && query.ids.is_empty() && self.ended_jobs >= SCAN_FROM_JOBS {
            // The pages are in the order of the jobs' submits.
            let first = rows.first().map_or(0, |row| row.job.submitted_ms).max(*query.period.start());
            let since = WallTime(first.saturating_sub(SCAN_MARGIN_MS));
            let until = WallTime(query.period.end().saturating_add(SCAN_MARGIN_MS));
            let filter = history::Filter { since, until, states: Vec::new(), nodes: Vec::new(), ..query.for_node() };
            self.scanned = Some(daemon.last_attempts_matching([filter].into_iter(), gaps)?);
        }
        let mut found = LastAttempts::new();
        rows.retain(|row| {
            let scanned =
                self.scanned.as_mut().filter(|_| is_ended(row)).and_then(|all| all.remove_entry(&(row.job.id, None)));
            let whole =
                scanned.filter(|(_, it)| it.number == row.job.attempt && it.nodes.len() == row.job.node_count as usize);
            whole.map(|(task, attempt)| found.insert(task, attempt)).is_none()
        });
        found.extend(last_attempts(daemon, rows, gaps)?);
        Ok(found)
    }

    pub fn running(&mut self, query: &Query, daemon: &Daemon, rows: &[JobRow]) -> Result<LastAttempts> {
        let live = || rows.iter().filter(|row| row.is_live());
        if self.running.is_none() && live().next().is_some() {
            let filter = history::Filter { states: vec![JobState::Running, JobState::Suspended], ..query.for_node() };
            let request = ListJobs { filter, ended: EndedJobs::None, latest: None, is_brief: true };
            let others = if query.ids.is_empty() { daemon.jobs(&request)?.0 } else { Vec::new() };
            let all = live().cloned().chain(others.into_iter().map(JobRow::whole));
            self.running = Some(running_attempts(daemon, &Vec::from_iter(all))?);
        }
        Ok(live().filter_map(|row| self.running.as_mut()?.remove_entry(&(row.job.id, row.task()))).collect())
    }
}

impl<'a> Query<'a> {
    /// Without ids, it is for the user's own jobs since midnight.
    pub fn of(args: &'a Args) -> Result<Self> {
        let (named, now) = (Named::parse(&args.list("--jobs"))?, Zoned::now());
        let (ids, midnight) = (named.jobs(), now.with().time(Time::midnight()).build()?);
        let bound = |name| {
            // A time of day is today's, even if it is past.
            let from = |text: &str| if text.starts_with("now") { &now } else { &midnight };
            args.value(name).map(|text| parse_time(text, from(text)).map(|time| time.0)).transpose()
        };
        let (start, end) = (bound("--starttime")?, bound("--endtime")?);
        let first = start.or(wall_time(&midnight).filter(|_| ids.is_empty()).map(|time| time.0)).unwrap_or(0);
        if start.zip(end).is_some_and(|(start, end)| start > end) {
            reject!("the start time is after the end time", remedy = "an earlier --starttime");
        }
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
        let is_past = self.state_period.is_some() && self.filter.states.iter().flatten().any(|state| !state.is_final());
        if is_past || self.args.has("--duplicates") {
            filter.states.clear();
        }
        filter
    }

    /// The rows have yet to pass [`Self::admitter`].
    pub fn for_each_page(
        &self,
        daemon: &Daemon,
        is_brief: bool,
        gaps: &mut Gaps,
        mut take: impl FnMut(Vec<JobRow>, &mut Gaps) -> Result<()>,
    ) -> Result<()> {
        if !self.ids.is_empty() {
            return take(named_rows(daemon, &self.ids, gaps)?, gaps);
        }
        let (since, until) = (WallTime(*self.period.start()), WallTime(self.period.end().saturating_add(1)));
        let (filter, mut count) = (history::Filter { since, until, ..self.for_node() }, 0);
        let listed =
            daemon.for_each_page(&ListJobs { filter, ended: EndedJobs::All, latest: None, is_brief }, |page| {
                count += page.len();
                if count > MAX_LISTED {
                    reject!(
                        "the list ends here, as it may have only {MAX_LISTED} jobs",
                        remedy = "a later --starttime"
                    );
                }
                take(expand_arrays(daemon, page)?, gaps)
            })?;
        gaps.add_reason(listed.incomplete);
        Ok(())
    }

    /// Whether it takes the nodes or times of an array's tasks to tell which of them are asked for.
    pub fn turns_on_tasks(&self, row: &JobRow) -> bool {
        let is_inside = self.period.contains(&row.job.submitted_ms) && !self.args.has("--endtime");
        !is_inside || self.args.has("--nodelist") || self.args.has("--ncpus")
    }

    pub fn admitter(&self) -> Result<impl Fn(&JobRow) -> bool> {
        let (cpus, nodes) = (self.range("--ncpus")?, self.range("--nnodes")?);
        let limit_s = |name| self.args.value(name).map(values::time_limit).transpose().map(Option::flatten);
        let (shortest, longest) = (limit_s("--timelimit-min")?, limit_s("--timelimit-max")?);
        // Without the other, the shortest is the only one.
        let limits = shortest.map_or(0, |it| it.as_secs())..=longest.or(shortest).map_or(u64::MAX, |it| it.as_secs());
        Ok(move |row: &JobRow| {
            let ended_ms = row.ended_ms().or(row.job.ended_ms).unwrap_or(u64::MAX);
            overlaps(&self.period, row.job.submitted_ms, ended_ms)
                && self.filter.admits_in_any_state(row)
                && cpus.contains(&row.all_cpus())
                && nodes.contains(&row.job.node_count.into())
                && limits.contains(&row.job.time_limit_s.unwrap_or(u64::MAX))
        })
    }

    /// With `--duplicates`, each attempt goes by its own state.
    pub fn admits_state(&self, Line { row, is_requeued, .. }: &Line) -> bool {
        let Some(states) = &self.filter.states else { return true };
        if *is_requeued {
            let is_meant = |word: &&str| ["ALL", "RQ", "REQUEUED"].iter().any(|it| word.eq_ignore_ascii_case(it));
            return self.args.list("--states").iter().any(is_meant);
        }
        states.iter().any(|state| self.was_in(row, *state, row.ended_ms().or(row.job.ended_ms).unwrap_or(u64::MAX)))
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
