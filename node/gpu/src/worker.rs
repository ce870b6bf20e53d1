//! Runs work that may never return.
//!
//! A thread stuck in a driver cannot be cancelled. A [`Worker`] starts nothing new until its last job has returned,
//! so a hang costs one thread however long it lasts.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::thread;
use std::time::Instant;

pub struct Worker<T> {
    running: Option<Receiver<T>>,
    /// The running job has missed its deadline, so nobody waits for it again.
    overdue: bool,
    late: Option<T>,
}

impl<T> Default for Worker<T> {
    fn default() -> Self {
        Self { running: None, overdue: false, late: None }
    }
}

impl<T: Send + 'static> Worker<T> {
    pub fn is_busy(&mut self) -> bool {
        match self.running.as_ref().map(Receiver::try_recv) {
            Some(Err(TryRecvError::Empty)) => return true,
            Some(Ok(answer)) => self.late = Some(answer),
            Some(Err(TryRecvError::Disconnected)) | None => {}
        }
        self.running = None;
        false
    }

    /// Starts `job`, unless the last one is still out. A late answer that nobody took is dropped.
    pub fn start(&mut self, job: impl FnOnce() -> T + Send + 'static) {
        if self.is_busy() {
            return;
        }
        let (sender, receiver) = mpsc::sync_channel(1);
        *self = Self { running: Some(receiver), overdue: false, late: None };
        // A thread that cannot start drops its sender, so it reads as a job that gave no answer.
        let spawned = thread::Builder::new().name("gpu-call".into()).spawn(move || drop(sender.send(job())));
        if let Err(error) = spawned {
            tracing::warn!("cannot start a thread to read a GPU: {error}");
        }
    }

    /// The answer of the job just started, if it comes in time. It never gives an earlier job's.
    pub fn wait(&mut self, deadline: Instant) -> Option<T> {
        let receiver = self.running.as_ref().filter(|_| !self.overdue)?;
        match receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Timeout) => {
                self.overdue = true;
                None
            }
            answer => {
                self.running = None;
                answer.ok()
            }
        }
    }

    /// The answer of a job that missed its deadline and has returned since.
    pub fn take_late(&mut self) -> Option<T> {
        if self.is_busy() { None } else { self.late.take() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn a_stuck_job_admits_no_other_and_its_answer_is_never_fresh() {
        let far = Instant::now() + Duration::from_secs(600);
        let (release, held) = mpsc::channel();
        let mut worker = Worker::default();
        worker.start(move || held.recv().unwrap());
        assert_eq!(worker.wait(Instant::now()), None);

        worker.start(|| "refused");
        release.send("late").unwrap();
        assert_eq!(worker.wait(far), None);
        while worker.is_busy() {
            thread::yield_now();
        }
        assert_eq!(worker.take_late(), Some("late"));

        worker.start(|| "fresh");
        assert_eq!(worker.wait(far), Some("fresh"));
    }
}
