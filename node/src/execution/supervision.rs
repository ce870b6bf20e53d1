//! Keeps a supervisor running: starts one when there is none, and does its most urgent work while it is stalled.

use std::{io, path::PathBuf, pin::pin, process::Stdio, rc::Rc, time::Duration};

use peerq_net::read_frame;
use peerq_placement::Input;
use peerq_supervisor::protocol::{Event, MAX_CONTROL_FRAME_BYTES, Open};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::{mpsc, oneshot},
    task::spawn_local,
    time::{sleep, timeout},
};

use super::{
    supervisor::{Connection, Supervisor},
    supervisor_events::SupervisorEvents,
};
use crate::system::systemd;

/// The hidden verb by which the binary becomes a supervisor.
pub const SUPERVISE_VERB: &str = "supervise";

const CONNECT_RETRY: Duration = Duration::from_millis(5);
/// Tries to connect after each start of a supervisor.
const CONNECT_TRIES: u32 = 200;
/// After a supervisor that exited before its `Hello`, so that one which cannot start is not started without pause.
const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// Batches of commands that a stalled supervisor may leave unread. Past it the connection is dropped, and `Hello` sorts
/// out what happened.
const MAX_UNREAD: usize = 4096;

const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// Ticks are counted, not seconds, so a daemon that was itself stalled does not blame the supervisor.
const TICK: Duration = Duration::from_millis(250);
/// 5 s without an answer, for a supervisor that neither uses a core nor waits for one. Any shorter, and a slow disk
/// would move jobs; any longer, and time limits would be overrun by more.
const MAX_IDLE_TICKS: u32 = 20;
/// 60 s for one that is busy all that time, since it may be in an endless loop.
const MAX_BUSY_TICKS: u32 = 240;

pub async fn keep_connected(supervisor: Rc<Supervisor>, events: Rc<SupervisorEvents>) {
    while !supervisor.is_dismissed() {
        let mut has_greeted = false;
        if let Ok(stream) = connect_or_start(&supervisor, &events).await {
            let ended = exchange(&supervisor, &events, stream).await;
            let status = supervisor.status();
            has_greeted = status.pid.is_some();
            if has_greeted && !supervisor.is_dismissed() && !status.is_stalled {
                let cause = ended.err().map_or("stalled".into(), |error| error.to_string());
                tracing::warn!("lost the supervisor ({cause}); starting another");
            }
            supervisor.on_disconnected();
            events.core.send(Input::Unsupervised);
        }
        let is_failing = !has_greeted && supervisor.status().trouble.is_some();
        sleep(if is_failing { RESTART_PAUSE } else { CONNECT_RETRY }).await;
    }
}

async fn connect_or_start(supervisor: &Supervisor, events: &Rc<SupervisorEvents>) -> io::Result<UnixStream> {
    let mut opened = supervisor.connect(&Open::Control).await;
    if opened.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
        spawn_local(start(supervisor.dir().into(), events.clone()));
    }
    for _ in 0..CONNECT_TRIES {
        if opened.is_ok() {
            break;
        }
        sleep(CONNECT_RETRY).await;
        opened = supervisor.connect(&Open::Control).await;
    }
    opened
}

async fn start(dir: PathBuf, events: Rc<SupervisorEvents>) {
    // After an upgrade in place the old path names nothing, and the kernel still has the old file.
    let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into());
    let mut command = systemd::supervisor_command(&program);
    command.arg(SUPERVISE_VERB).arg(&dir).current_dir("/").stdin(Stdio::null());
    let cause = match command.output().await {
        Ok(output) if output.status.code().is_none_or(|code| code == 0) => return,
        Ok(output) if output.stderr.is_empty() => format!("see {}", dir.join("log").display()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_string(),
        Err(error) => error.to_string(),
    };
    events.on_start_failed(&cause);
}

async fn exchange(supervisor: &Supervisor, events: &SupervisorEvents, stream: UnixStream) -> io::Result<()> {
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader);
    let (commands, mut unwritten) = mpsc::channel::<Vec<u8>>(MAX_UNREAD);
    let Event::Hello(hello) = read_frame(&mut reader, MAX_CONTROL_FRAME_BYTES).await? else {
        return Err(io::Error::other("its first message was not a greeting"));
    };
    let (_hang_up, hung_up) = oneshot::channel();
    events.on_hello(Connection { writer: commands, _hang_up }, hello);
    let writing = async {
        while let Some(bytes) = unwritten.recv().await {
            writer.write_all(&bytes).await?;
        }
        Ok(())
    };
    let reading = async {
        loop {
            events.on_event(read_frame(&mut reader, MAX_CONTROL_FRAME_BYTES).await?);
            supervisor.set_heard(true);
        }
    };
    tokio::select! { _ = hung_up => Ok(()), result = writing => result, result = reading => result }
}

/// How long a probe has gone unanswered, with no other word from the supervisor.
#[derive(Default)]
struct Silence {
    ticks: u32,
    idle_ticks: u32,
    cpu_time: u64,
}

impl Silence {
    /// Counts a tick, and returns whether the supervisor has stalled.
    fn tick(&mut self, (is_runnable, cpu_time): (bool, u64)) -> bool {
        let is_busy = std::mem::replace(&mut self.cpu_time, cpu_time) != cpu_time || is_runnable;
        self.ticks = self.ticks.saturating_add(1);
        self.idle_ticks = if is_busy { 0 } else { self.idle_ticks.saturating_add(1) };
        self.idle_ticks >= MAX_IDLE_TICKS || self.ticks >= MAX_BUSY_TICKS
    }
}

pub async fn watch_for_stalls(supervisor: Rc<Supervisor>, events: Rc<SupervisorEvents>) {
    loop {
        let (mut answer, mut silence) = (pin!(probe(&supervisor)), Silence::default());
        while timeout(TICK, &mut answer).await.is_err() {
            if supervisor.set_heard(false) {
                silence = Silence::default();
                events.set_stalled(false);
            } else if let Some(pid) = peerq_supervisor::pid(supervisor.dir()) {
                events.on_silence(pid, silence.tick(peerq_supervisor::activity(pid)));
            }
        }
        events.set_stalled(false);
        sleep(PROBE_INTERVAL).await;
    }
}

/// Returns once the supervisor has answered, or there is none. It has a connection of its own, so that it never waits
/// behind a burst of launches.
async fn probe(supervisor: &Supervisor) {
    loop {
        match supervisor.connect(&Open::Ping).await {
            Ok(mut stream) => return drop(stream.read_u8().await),
            Err(_) if peerq_supervisor::pid(supervisor.dir()).is_none() => return,
            Err(_) => sleep(TICK).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks_until_stalled(activity: impl Fn(u64) -> (bool, u64)) -> u32 {
        let mut silence = Silence::default();
        (1..).find(|&tick| silence.tick(activity(tick.into()))).unwrap()
    }

    #[test]
    fn a_busy_or_starved_supervisor_gets_far_longer_than_one_that_does_nothing() {
        assert_eq!(ticks_until_stalled(|_| (false, 0)), MAX_IDLE_TICKS);
        assert_eq!(ticks_until_stalled(|_| (true, 0)), MAX_BUSY_TICKS);
        assert_eq!(ticks_until_stalled(|tick| (false, tick / 10)), MAX_BUSY_TICKS);
    }
}
