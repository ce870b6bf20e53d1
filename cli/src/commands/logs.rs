//! `peerq logs`

use std::{
    collections::BTreeSet,
    io::{self, BufReader, Write},
    process::ExitCode,
};

use anyhow::{Result, bail};
use clap::Args;
use peerq_api::{ClientError, JobOutput, JobView, StreamSource, request};
use peerq_gossip::codec;
use peerq_model::{Error, JobState};
use peerq_supervisor::protocol::{FromFile, MAX_STREAM_FRAME_BYTES};

use crate::{
    client::Daemon,
    output::{print_bytes, remark, success_if},
    spec::{JobRef, parse_job_ref},
};

#[derive(Args, Clone, Copy)]
pub struct Logs {
    /// Wait for the job to start, and go on until it ends
    #[arg(long, short)]
    follow: bool,
    /// Print stderr, where it has a file of its own
    #[arg(long, short = 'e')]
    errors: bool,
    /// A job, or one task of an array as ID_INDEX. A whole array prints its tasks in turn
    #[arg(value_name = "ID", value_parser = parse_job_ref)]
    id: JobRef,
}

struct Reader {
    daemon: Daemon,
    options: Logs,
    /// The files already printed, since an array's tasks may share one.
    printed: BTreeSet<(String, Option<String>)>,
    /// Of some output, only the last lines were left.
    is_partial: bool,
}

enum Outcome {
    Whole(StreamSource),
    /// The file cannot be read. These are the last lines from the job's record, and a remark that says so.
    Tail(Vec<u8>, String),
    /// There is no such attempt, and this is how the job stands.
    Nothing(Box<JobView>),
    Failed(anyhow::Error),
}

impl Logs {
    pub fn run(self) -> Result<ExitCode> {
        let JobRef(_, task) = self.id;
        let mut reader = Reader { daemon: Daemon::find()?, options: self, printed: BTreeSet::new(), is_partial: false };
        let Some(view) = reader.print(task)? else { return Ok(success_if(!reader.is_partial)) };
        let Some(array) = view.array.as_ref().filter(|_| task.is_none()) else {
            remark(no_output(&view, task));
            let is_lost = task.is_none() && view.state == JobState::Completed;
            return Ok(if is_lost { ExitCode::FAILURE } else { ExitCode::SUCCESS });
        };
        // Tasks start in order, so those at the end that still wait need not be asked about.
        let waiting =
            array.states.get(&JobState::Pending).copied().filter(|_| !self.follow && view.attempt <= 1).unwrap_or(0);
        let mut status = ExitCode::SUCCESS;
        for task in array.indices.indices().take(array.count.saturating_sub(waiting) as usize) {
            match reader.print(Some(task)) {
                Err(error) if !error.is::<io::Error>() && !error.is::<ClientError>() => {
                    remark(format_args!("task {task}: {error}"));
                    status = ExitCode::FAILURE;
                }
                other => drop(other?),
            }
        }
        if reader.is_partial {
            status = ExitCode::FAILURE;
        } else if reader.printed.is_empty() && status == ExitCode::SUCCESS {
            remark(no_output(&view, None));
        }
        Ok(status)
    }
}

impl Reader {
    /// Returns the job's view if there was nothing to print.
    fn print(&mut self, task: Option<u32>) -> Result<Option<Box<JobView>>> {
        let mut resume = (0, 0);
        loop {
            let was_at = resume.0;
            match self.daemon.retry(|| self.read(task, &mut resume))? {
                Outcome::Failed(error) => return Err(error),
                Outcome::Nothing(_) | Outcome::Tail(..) if resume.1 > 0 => {
                    let remedy = format!("`peerq logs {}` again", self.options.id.0);
                    bail!(Error::unavailable("the rest of the output cannot be reached").remedy(remedy))
                }
                Outcome::Nothing(view) => return Ok(Some(view).filter(|_| was_at == 0)),
                Outcome::Tail(lines, why) => {
                    self.is_partial = true;
                    remark(task.map(|task| format!("task {task}: ")).unwrap_or_default() + &why);
                    return Ok(print_bytes(&lines).map(|()| None)?);
                }
                Outcome::Whole(source) => {
                    resume = (source.attempt + 1, 0);
                    self.printed.insert((source.node, source.path));
                }
            }
            // A lost attempt is followed by another. In an array, that would be known only when all has ended.
            if !self.options.follow || task.is_some() {
                return Ok(None);
            }
        }
    }

    /// Keeps `resume` up to date, so that after a broken connection nothing is printed twice.
    fn read(&self, task: Option<u32>, resume: &mut (u32, u64)) -> Result<Outcome, ClientError> {
        let Logs { id: JobRef(job, _), follow, errors: stderr } = self.options;
        let mut client = self.daemon.send(&request::Logs { job, task, follow, stderr, resume: *resume })?;
        let source = match client.receive()? {
            JobOutput::Stream(source) => source,
            JobOutput::Absent(view) => return Ok(Outcome::Nothing(view)),
            JobOutput::Tail { lines, remark } => return Ok(Outcome::Tail(lines.into_vec(), remark)),
        };
        if task.is_some() && self.printed.contains(&(source.node.clone(), source.path.clone())) {
            return Ok(Outcome::Whole(source));
        }
        if resume.0 > 0 && (resume.0 != source.attempt || resume.1 == 0) && source.attempt > 1 {
            let StreamSource { attempt, node, .. } = &source;
            remark(format_args!("attempt {attempt} runs on {node}; its output file follows from the start"));
        }
        source.remark.iter().for_each(remark);
        *resume = (source.attempt, if resume.0 == source.attempt { resume.1 } else { 0 });
        let (mut stream, mut out) = (BufReader::new(client.into_stream()), io::stdout().lock());
        loop {
            match codec::read_frame(&mut stream, MAX_STREAM_FRAME_BYTES).map_err(|_| ClientError::Interrupted)? {
                FromFile::Data(bytes) => match out.write_all(&bytes).and_then(|()| out.flush()) {
                    Ok(()) => resume.1 += bytes.len() as u64,
                    Err(error) => return Ok(Outcome::Failed(error.into())),
                },
                FromFile::Size(_) => {}
                FromFile::End => return Ok(Outcome::Whole(source)),
                FromFile::Failed(cause) => return Ok(Outcome::Failed(unreadable(&source, cause).into())),
            }
        }
    }
}

fn unreadable(source: &StreamSource, cause: impl std::fmt::Display) -> Error {
    match source.remark {
        Some(_) => Error::unavailable(format!("the output is on {}, which does not answer", source.node))
            .remedy("again when `peerq nodes` shows it up; if it has left the cluster, look on that machine's disk"),
        None => Error::failed(format!("cannot read the output on {}: {cause}", source.node)),
    }
}

fn no_output(job: &JobView, task: Option<u32>) -> String {
    match task {
        Some(task) => format!("task {task} of job {} has not run", job.id),
        None if job.state.is_final() => {
            format!(
                "job {} left no output: {}",
                job.id,
                job.reason.as_deref().unwrap_or("the node that ran it no longer has it")
            )
        }
        None => format!("job {} has not started yet; `peerq logs -f {}` waits for it", job.id, job.id),
    }
}
