//! `peerq logs`

use std::{
    collections::BTreeSet,
    io::{self, BufReader, Write},
    process::ExitCode,
};

use anyhow::{Result, anyhow, bail};
use clap::Args;
use peerq_api::{ClientError, JobView, Place, Reply, Request};
use peerq_gossip::codec;
use peerq_placement::model::{JobNumber, JobState};
use peerq_supervisor::protocol::{FromFile, MAX_STREAM_FRAME_BYTES};

use crate::{
    console::remark,
    home::Daemon,
    ids::{JobRef, parse_job_ref},
};

#[derive(Args)]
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
    job: JobNumber,
    follow: bool,
    of_errors: bool,
    /// The files already printed, since an array's tasks may share one.
    printed: BTreeSet<(String, Option<String>)>,
}

enum Read {
    Whole(Place),
    /// There is no such attempt, and this is how the job stands.
    Nothing(Box<JobView>),
    Failed(anyhow::Error),
}

impl Logs {
    pub fn run(self) -> Result<ExitCode> {
        let JobRef(job, task) = self.id;
        let mut reader =
            Reader { daemon: Daemon::find()?, job, follow: self.follow, of_errors: self.errors, printed: BTreeSet::new() };
        let Some(view) = reader.print(task)? else { return Ok(ExitCode::SUCCESS) };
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
        if reader.printed.is_empty() && status == ExitCode::SUCCESS {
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
            match self.daemon.persist(|| self.read(task, &mut resume))? {
                Read::Failed(error) => return Err(error),
                Read::Nothing(_) if resume.1 > 0 => {
                    bail!("the rest of the output is out of reach\ntry: `peerq logs {}` again", self.job)
                }
                Read::Nothing(view) => return Ok(Some(view).filter(|_| was_at == 0)),
                Read::Whole(place) => {
                    resume = (place.attempt + 1, 0);
                    self.printed.insert((place.node, place.path));
                }
            }
            // A lost attempt is followed by another. In an array, that would be known only when all has ended.
            if !self.follow || task.is_some() {
                return Ok(None);
            }
        }
    }

    /// Keeps `resume` up to date, so that after a broken connection nothing is printed twice.
    fn read(&self, task: Option<u32>, resume: &mut (u32, u64)) -> Result<Read, ClientError> {
        let mut client = self.daemon.send(&Request::Logs {
            job: self.job,
            task,
            follow: self.follow,
            of_errors: self.of_errors,
            resume: *resume,
        })?;
        let place = match client.receive()? {
            Reply::Stream(place) => place,
            Reply::Job(view) => return Ok(Read::Nothing(view)),
            _ => return Err(ClientError::Garbled(io::Error::other("an answer that does not fit the request"))),
        };
        if task.is_some() && self.printed.contains(&(place.node.clone(), place.path.clone())) {
            return Ok(Read::Whole(place));
        }
        if resume.0 > 0 && (resume.0 != place.attempt || resume.1 == 0) && place.attempt > 1 {
            remark(format_args!(
                "attempt {} runs on {}; its output file follows from the start",
                place.attempt, place.node
            ));
        }
        place.remark.iter().for_each(remark);
        *resume = (place.attempt, if resume.0 == place.attempt { resume.1 } else { 0 });
        let (mut stream, mut out) = (BufReader::new(client.into_stream()), io::stdout().lock());
        loop {
            match codec::read_frame(&mut stream, MAX_STREAM_FRAME_BYTES).map_err(|_| ClientError::Interrupted)? {
                FromFile::Data(bytes) => match out.write_all(&bytes).and_then(|()| out.flush()) {
                    Ok(()) => resume.1 += bytes.len() as u64,
                    Err(error) => return Ok(Read::Failed(error.into())),
                },
                FromFile::Size(_) => {}
                FromFile::End => return Ok(Read::Whole(place)),
                FromFile::Failed(cause) => return Ok(Read::Failed(unreadable(&place, &cause))),
            }
        }
    }
}

fn unreadable(place: &Place, cause: &str) -> anyhow::Error {
    match place.remark {
        Some(_) => {
            anyhow!("the output is on {}, which does not answer\ntry: again when `peerq nodes` shows it up", place.node)
        }
        None => anyhow!("cannot read the output on {}: {cause}", place.node),
    }
}

fn no_output(job: &JobView, task: Option<u32>) -> String {
    match task {
        Some(task) => format!("task {task} of job {} has not run", job.id),
        None if job.state.is_final() => {
            format!("job {} left no output: {}", job.id, job.reason.as_deref().unwrap_or("its record has expired"))
        }
        None => format!("job {} has not started yet; `peerq logs -f {}` waits for it", job.id, job.id),
    }
}
