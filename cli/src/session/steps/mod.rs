//! The client's side of a step, which `peerq step`, `peerq exec` and `srun` share.
//!
//! A thread for each node passes on its ranks' output, so signals and failures travel even while stdout is blocked.

mod channel;
mod input;
mod launcher;
mod signals;
mod slots;

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, Write},
    net::{IpAddr, Ipv4Addr},
    os::{fd::AsFd, unix::ffi::OsStringExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use peerq_api::{Client, Reply, Request, StepContext, Within};
use peerq_model::NOT_INHERITED;
use peerq_placement::model::Dialect;
use peerq_supervisor::{
    protocol::ByteBuf,
    step::{FromRanks, Ranks, Route, ToRanks},
};

pub use self::launcher::Failure;
use self::{
    channel::{Channel, Patience},
    launcher::{Launcher, News, Part},
};
use crate::{
    home::{Daemon, unexpected},
    spec::current_umask,
};

/// A running job, as a step finds it.
#[derive(Clone)]
pub struct Job {
    daemon: Arc<Daemon>,
    within: Within,
    pub context: Arc<StepContext>,
}

pub struct Plan {
    /// The ranks of each node, which is named by its place in the job.
    pub shares: Vec<(u32, Ranks)>,
    pub input: File,
    pub outputs: [File; 2],
    pub ends_on_failure: bool,
    /// How long the other ranks may go on once one has ended.
    pub linger: Option<Duration>,
    pub time_limit: Option<Duration>,
    /// A further name for the address of the first node.
    pub address_variable: Option<&'static str>,
}

impl Plan {
    /// With this process's own streams.
    pub fn of(shares: Vec<(u32, Ranks)>) -> Result<Self> {
        let input = io::stdin().as_fd().try_clone_to_owned()?.into();
        let outputs = [io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?];
        Ok(Self {
            shares,
            input,
            outputs: outputs.map(File::from),
            ends_on_failure: false,
            linger: None,
            time_limit: None,
            address_variable: None,
        })
    }
}

impl Job {
    pub fn find(within: Within, dialect: Option<Dialect>) -> Result<Self> {
        let daemon = Arc::new(Daemon::find()?);
        let request = Request::StepContext(within, dialect);
        // Inside a job, the node is only ever away for a while.
        let is_inside = env::var_os("PEERQ_CLAIM").is_some();
        let reply = if is_inside { insist(&daemon, &request)?.0 } else { daemon.persist(|| daemon.ask(&request))? };
        match reply {
            Reply::StepContext(context) if !context.nodes.is_empty() => {
                Ok(Self { daemon, within, context: context.into() })
            }
            _ => unexpected(),
        }
    }

    /// The place of the node with this name.
    pub fn node_index(&self, name: &str) -> Result<u32> {
        let (nodes, number) = (&self.context.nodes, self.context.info.number);
        let place = nodes.iter().position(|node| node.eq_ignore_ascii_case(name));
        let place = place.with_context(|| format!("job {number} does not have {name}\ntry: {}", nodes.join(", ")))?;
        Ok(place as u32)
    }

    /// `environment` with the variables that the job's dialect gives it.
    pub fn with_variables(
        &self,
        environment: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Vec<(OsString, OsString)> {
        let own = &self.context.variables;
        let others = environment.into_iter().filter(|(name, _)| own.iter().all(|(other, _)| name != other.as_str()));
        let stated =
            own.iter().filter_map(|(name, value)| Some((name.into(), OsString::from_vec(value.as_ref()?.to_vec()))));
        others.chain(stated).collect()
    }

    /// Returns once the ranks are gone. Whenever this process ends before that, its node ends them.
    pub fn launch(&self, mut plan: Plan) -> Result<Vec<Failure>> {
        let (id, within) = (rand::random(), self.within);
        let hold = Request::Step { within, id, places: plan.shares.iter().map(|(place, _)| *place).collect() };
        let (Reply::Step(master), tether) = insist(&self.daemon, &hold)? else { return unexpected() };
        // A connection for each node may be more than the job's soft limit allows.
        let _refused =
            getrlimit(Resource::RLIMIT_NOFILE).map(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));

        let (tell, news) = mpsc::channel();
        signals::catch(tell.clone())?;
        let outputs = Arc::new(Mutex::new([plan.outputs[0].try_clone()?, plan.outputs[1].try_clone()?]));
        let has_terminal = plan.shares.iter().flat_map(|(_, ranks)| &ranks.each).any(|rank| rank.terminal.is_some());
        let mut parts = Vec::new();
        for (index, (place, mut ranks)) in std::mem::take(&mut plan.shares).into_iter().enumerate() {
            ranks.variables.extend(plan.address_variable.map(|name| (name.into(), master.to_string())));
            let (channel, node) = (Arc::new(Channel::default()), self.context.nodes[place as usize].clone());
            let reads = ranks.each.iter().any(|rank| rank.terminal.is_some() || rank.routes[0] == Route::Client);
            channel.send(&ToRanks::Prepare(Box::new(Ranks { master, ..ranks })));
            parts.push(Part { node, channel: channel.clone(), reads, owes_receipt: false });
            let (daemon, tell, outputs) = (self.daemon.clone(), tell.clone(), outputs.clone());
            spawn(move || {
                let open = |is_new| daemon.send(&Request::Ranks { within, id, place, is_new });
                if let Err(error) = channel.listen(open, |said| pass_on(index, said, &outputs, &tell)) {
                    drop(tell.send(News::Lost(index, error)));
                }
            })?;
        }
        let daemon = self.daemon.clone();
        spawn(move || keep_holding(tether, &daemon, &hold))?;
        Launcher::new(parts, plan, has_terminal, tell).run(&news)
    }
}

/// What the ranks of every node have in common, for a step of one rank that is yet to be added.
pub fn ranks(
    words: Vec<OsString>,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
    workdir: &Path,
) -> Ranks {
    let bytes = |text: OsString| ByteBuf::from(text.into_vec());
    let inherited = environment.into_iter().filter(|(name, _)| NOT_INHERITED.iter().all(|other| name != other));
    Ranks {
        argv: words.into_iter().map(bytes).collect(),
        env: inherited.map(|(name, value)| (bytes(name), bytes(value))).collect(),
        workdir: bytes(workdir.into()),
        umask: current_umask(),
        label: false,
        keeps_lines: false,
        appends: false,
        each: Vec::new(),
        world_size: 1,
        node_rank: 0,
        master: IpAddr::from(Ipv4Addr::LOCALHOST),
        sets_plain_names: false,
        variables: Vec::new(),
        pid_variable: None,
    }
}

pub fn here() -> Result<PathBuf> {
    env::current_dir().context("cannot tell which folder this is")
}

/// Asks until the nodes that are needed answer.
fn insist(daemon: &Daemon, request: &Request) -> Result<(Reply, Client)> {
    let mut patience = Patience::default();
    loop {
        match daemon.send(request).and_then(|mut client| Ok((client.receive()?, client))) {
            Err(error) if error.is_passing() => patience.wait(error.to_string())?,
            answered => return Ok(answered?),
        }
    }
}

/// The node says no more on that connection, so a wait on it ends only when a daemon does.
fn keep_holding(mut tether: Client, daemon: &Daemon, request: &Request) {
    loop {
        drop(tether.receive());
        let Ok((_, next)) = insist(daemon, request) else { return };
        tether = next;
    }
}

/// One lock covers both outputs, since they are often the same pipe.
fn pass_on(part: usize, said: FromRanks, outputs: &Mutex<[File; 2]>, tell: &mpsc::Sender<News>) {
    let news = match said {
        FromRanks::Lines(stream, lines) => {
            let written = outputs.lock().unwrap_or_else(PoisonError::into_inner)[stream as usize].write_all(&lines);
            written.err().map(News::OutputFailed)
        }
        other => Some(News::Said(part, other)),
    };
    news.into_iter().for_each(|news| drop(tell.send(news)));
}

/// The thread takes no signal, so that each goes to whichever waits for it.
pub fn spawn(program: impl FnOnce() + Send + 'static) -> Result<thread::JoinHandle<()>> {
    let spawned = signals::with_all_blocked(|| thread::Builder::new().spawn(program))?;
    spawned.context("cannot start a thread; the job may be at its limit on processes")
}
