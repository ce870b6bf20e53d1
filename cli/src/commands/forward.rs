//! `peerq forward`

use std::{
    io::{self, ErrorKind},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    process::ExitCode,
    sync::Arc,
    thread,
};

use anyhow::{Context, Result, bail};
use clap::Args;
use nix::{
    libc::linger,
    sys::socket::{setsockopt, sockopt::Linger},
    unistd::geteuid,
};
use peerq_api::{AttemptRef, request, sockets};
use peerq_model::Error;

use crate::{
    client::Daemon,
    output::{print_error, remark, say},
    session::{Download, steps::RunningJob},
    spec::{JobRef, parse_job_ref},
};

/// A browser opens six to a server. Each costs two threads here, and a stream between the nodes.
const MAX_CONNECTIONS: usize = 128;

#[derive(Args)]
pub struct Forward {
    /// A running job of yours, or a task as 11_5
    #[arg(value_parser = parse_job_ref)]
    id: JobRef,
    /// The port that the job listens on. It is offered here under the same number if that is free, or under LOCAL
    #[arg(value_name = "[LOCAL:]PORT", value_parser = parse_ports)]
    ports: (Option<u16>, u16),
    /// Which of its nodes [default: the first]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
}

impl Forward {
    pub fn run(self) -> Result<ExitCode> {
        let (attempt, (local, port)) = (AttemptRef::Job(self.id.0, self.id.1), self.ports);
        let job = RunningJob::find(attempt, None)?;
        let index = self.node.map_or(Ok(0), |name| job.node_index(&name))?;
        let listener = listen(local, port)?;
        say(format_args!("http://{}/", listener.local_addr()?))?;
        let node = &job.context.nodes[index as usize];
        remark(format_args!("forwarding to port {port} of job {} on {node}; Ctrl-C ends it", self.id));
        let route = Arc::new((job.daemon.clone(), request::Forward { attempt, node: index, port }));
        thread::Builder::new().spawn(move || accept(&listener, &route))?;
        let ended = job.daemon.wait(self.id)?;
        remark(format_args!("job {} has ended, as {}", self.id, ended.state));
        Ok(ExitCode::SUCCESS)
    }
}

fn parse_ports(text: &str) -> Result<(Option<u16>, u16), Error> {
    let (local, port) = text.trim().split_once(':').map_or((None, text.trim()), |(local, port)| (Some(local), port));
    let ports = local.map(str::parse).transpose().ok().zip(port.parse().ok().filter(|port| *port > 0));
    ports.ok_or_else(|| Error::invalid("a port is a number from 1 to 65535, as in 8888 or 9999:8888"))
}

fn listen(local: Option<u16>, port: u16) -> Result<TcpListener, Error> {
    let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    let is_taken = |error: &io::Error| [ErrorKind::AddrInUse, ErrorKind::PermissionDenied].contains(&error.kind());
    let bound = match bind(local.unwrap_or(port)) {
        Err(error) if local.is_none() && is_taken(&error) => bind(0),
        bound => bound,
    };
    let remedy = format!("0:{port}, which takes any free port");
    bound.map_err(|error| Error::failed(format!("cannot listen here: {error}")).remedy(remedy))
}

fn accept(listener: &TcpListener, route: &Arc<(Daemon, request::Forward)>) {
    for local in listener.incoming().flatten() {
        let route = route.clone();
        if Arc::strong_count(&route) > MAX_CONNECTIONS + 1 {
            remark(format_args!("refused a connection: {MAX_CONNECTIONS} are open already"));
            continue;
        }
        drop(thread::Builder::new().spawn(move || relay(&local, &route.0, &route.1).inspect_err(print_error)));
    }
}

fn relay(local: &TcpStream, daemon: &Daemon, request: &request::Forward) -> Result<()> {
    let (caller, callee) = (local.peer_addr()?, local.local_addr()?);
    match sockets::all().iter().find(|socket| (socket.local, socket.remote) == (caller, callee)) {
        Some(socket) if socket.uid == geteuid().as_raw() => {}
        Some(socket) => {
            bail!(Error::denied(format!("refused a connection from another user of this machine (uid {})", socket.uid)))
        }
        None => return Ok(()),
    }
    let mut client = daemon.send(request)?;
    client.receive()?;
    let remote = client.into_stream();
    let mut download = Download::new(remote.try_clone()?);
    local.set_nodelay(true)?;
    thread::scope(|scope| {
        let upload = || {
            remote.shutdown(if io::copy(&mut &*local, &mut &remote).is_ok() { Shutdown::Write } else { Shutdown::Both })
        };
        thread::Builder::new().spawn_scoped(scope, upload).context("cannot start a thread")?;
        let Err(error) = io::copy(&mut download, &mut &*local) else {
            drop(local.shutdown(Shutdown::Write));
            return Ok(());
        };
        // Closing now sends a reset. An orderly end would pass what came so far off as the whole answer.
        setsockopt(local, Linger, &linger { l_onoff: 1, l_linger: 0 })?;
        drop((local.shutdown(Shutdown::Read), remote.shutdown(Shutdown::Both)));
        let has_closed = [ErrorKind::BrokenPipe, ErrorKind::ConnectionReset].contains(&error.kind());
        if has_closed { Ok(()) } else { Err(error).context("a forwarded connection was reset") }
    })
}
