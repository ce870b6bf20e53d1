//! Fills the queue with jobs. It goes through the nodes' sockets, since a process for each would take minutes.

use std::{ffi::OsStr, ops::Range, sync::Arc, thread, time::Duration};

use anyhow::{Context, Result, bail};
use peerq_api::request::Submit;
use peerq_model::{Class, Command, Inherited, Needs, Payload, Request, Submission, Submitted, Token};

use super::{NODES, SLOTS, cluster::Cluster, plain_command};

const SUBMITTERS: usize = 64;
/// With three numbers of cores, the waiting jobs are of thirty classes.
const TIME_LIMITS: usize = 10;

/// Takes all but one core of each node, and returns that job's id. The jobs of [`fill`] need more than one.
pub fn occupy(cluster: &Cluster) -> Result<String> {
    let line = format!("submit --array 1-{NODES} --cpus {} --time 10h --output /dev/null -- sleep 36000", SLOTS - 1);
    cluster.ask(0, &line.split(' ').collect::<Vec<_>>())
}

/// Returns the id of one of them.
pub fn fill(cluster: &Cluster, jobs: Range<usize>) -> Result<String> {
    submit_all(cluster, jobs, &["sleep", "36000"], |job| {
        let on = (0..NODES).map(|node| format!("n{node}")).collect();
        let needs = Needs { cpus: Some((2 + job % (SLOTS - 1)) as u32), on, ..Needs::default() };
        let time_limit = Some(Duration::from_secs(3600 * (11 + job % TIME_LIMITS) as u64));
        Request { class: Class { needs, time_limit, ..Class::default() }.into(), ..Request::default() }
    })
}

/// Submits separate jobs that end at once.
pub fn run_many(cluster: &Cluster, count: usize) -> Result<String> {
    let request = Request { output: Some(b"/dev/null".to_vec().into()), ..Request::default() };
    submit_all(cluster, 0..count, &["true"], |_| request.clone())
}

fn submit_all(
    cluster: &Cluster,
    jobs: Range<usize>,
    words: &[&str],
    request: impl Fn(usize) -> Request + Sync,
) -> Result<String> {
    let (template, bytes) = (plain_command(""), OsStr::as_encoded_bytes);
    let environment = template.get_envs().filter_map(|(name, value)| Some((bytes(name), bytes(value?)))).collect();
    let command = Command::Program(words.iter().map(|word| word.as_bytes().to_vec().into()).collect());
    let inherited = Inherited { environment, open_files: 1024, ..Inherited::default() };
    let payload = Arc::new(Payload { command, inherited, ..Payload::default() });
    let submit = |job: usize| {
        let workdir = bytes(cluster.work().as_os_str()).to_vec().into();
        let request = Request { name: format!("job{job}"), workdir, ..request(job) };
        let submission = Submission { token: Token(job as u128), request, payload: payload.clone() }.into();
        match cluster.request(job / SUBMITTERS % NODES, &Submit { submission, mail: Default::default() })? {
            Submitted::Accepted { number, .. } => Ok(number.to_string()),
            other => bail!("job {job} was not taken: {other:?}"),
        }
    };
    thread::scope(|scope| {
        let share = |first| move || (first..jobs.end).step_by(SUBMITTERS).try_fold(String::new(), |_, job| submit(job));
        let submitters: Vec<_> = (jobs.start..).take(SUBMITTERS).map(|first| scope.spawn(share(first))).collect();
        let last = |last: String, submitter: thread::ScopedJoinHandle<Result<String>>| {
            Ok(last.max(submitter.join().ok().context("a submitter panicked")??))
        };
        submitters.into_iter().try_fold(String::new(), last)
    })
}
