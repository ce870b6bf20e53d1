//! Keeps a step going while a node is briefly away.

use std::{thread::sleep, time::Duration};

use peerq_api::{Client, Request};
use peerq_model::{Error, Result};
use peerq_supervisor::step::RECONNECT_TIMEOUT;

use crate::{client::Daemon, output::remark};

const MIN_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// A shorter outage, such as a daemon's restart, is not reported.
const QUIET_WAIT: Duration = Duration::from_secs(10);

/// Adds up its own pauses instead of reading a clock, which would go on while the job is frozen.
#[derive(Default)]
pub struct Backoff {
    waited: Duration,
}

impl Backoff {
    /// Pauses before another try, or gives up.
    pub fn wait(&mut self, error: Error) -> Result<()> {
        if self.waited >= RECONNECT_TIMEOUT {
            return Err(error.within(format!("gave up after {} s", RECONNECT_TIMEOUT.as_secs())));
        }
        let pause = (self.waited / 4).clamp(MIN_PAUSE, MAX_PAUSE);
        if (self.waited..self.waited + pause).contains(&QUIET_WAIT) {
            remark(format_args!("the step is waiting: {}", error.cause));
        }
        sleep(pause);
        self.waited += pause;
        Ok(())
    }
}

/// Asks until the nodes that are needed answer.
pub fn call_until_answered<R: Request>(daemon: &Daemon, request: &R) -> Result<(R::Reply, Client<R>)> {
    let mut backoff = Backoff::default();
    loop {
        match daemon.send(request).and_then(|mut client| Ok((client.receive()?, client))) {
            Err(error) if error.is_transient() => backoff.wait(error.into())?,
            answered => return Ok(answered?),
        }
    }
}

/// Repeats the request after each restart of a daemon. Nothing else ends a wait on its connection.
pub fn keep_open<R: Request>(mut connection: Client<R>, daemon: &Daemon, request: &R) {
    loop {
        drop(connection.receive());
        let Ok((_, next)) = call_until_answered(daemon, request) else { return };
        connection = next;
    }
}
