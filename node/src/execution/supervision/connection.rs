//! Connects to the supervisor, and starts one when there is none.

use std::{io, path::PathBuf, process::Stdio, rc::Rc, time::Duration};

use peerq_net::read_frame;
use peerq_supervisor::protocol::{Event, MAX_CONTROL_FRAME_BYTES, Open};
use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::{mpsc, oneshot},
    task::spawn_local,
    time::sleep,
};

use super::events::SupervisorEvents;
use crate::{
    execution::supervisor::{Connection, Supervisor},
    system::systemd,
};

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
            events.on_disconnected();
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
