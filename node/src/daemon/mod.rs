//! The top layer. It founds, joins or resumes, builds the services from the bottom up, and sets them going.

mod dispatch;
mod event_loop;
mod guest;
mod live_steps;

use std::{net::SocketAddr, path::Path, rc::Rc, time::Duration};

use anyhow::{Context, Result};
use futures::future::OptionFuture;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use peerq_model::text::{counted, size_text};
use peerq_net::Net;
use peerq_placement::{Input, Peer};
use tokio::{
    signal::unix::{SignalKind, signal},
    task::spawn_local,
};

use self::{
    dispatch::Dispatcher,
    event_loop::{EventLoop, Inbound},
};
use crate::{
    api,
    backup::{Backups, Fence},
    cluster::{self, Admission, DataLoss, Groups, Identity, LocalNode, MemberWatcher, Start, guests::Guests, rpc::Rpc},
    config::{Config, Options},
    core::Driver,
    execution::{
        Capacity, CudaCheckpoint, Devices, Launcher, Stager, StepSlots, Supervision, Supervisor, Suspensions,
        health_check, idle_gpus,
    },
    history::{self, History, Recorder},
    mail::Mailer,
    migration,
    payloads::Payloads,
    store::Store,
    system::{StateDir, systemd, users::Users},
};

/// Clients wait this long at most for a node that is starting to learn its hardware and catch up with its peers.
const WARM_UP_LIMIT: Duration = Duration::from_secs(2);

pub struct Enrolment {
    pub name: String,
    /// A guest listens nowhere.
    pub listen: Option<SocketAddr>,
    pub is_new: bool,
}

/// Checks the options and founds or joins a cluster, so that [`run`] has only to resume.
pub fn enrol(options: Options) -> Result<Enrolment> {
    block_on(async {
        read_config(&options)?;
        OptionFuture::from(options.http.map(api::web::listen)).await.transpose()?;
        let dir = StateDir::lock(&options.dir, true)?;
        let (store, identity, start) = open_store(&dir.path, &options).await?;
        identity.save(&store)?;
        let listen = identity.guest_of.is_none().then_some(identity.listen);
        Ok(Enrolment { name: identity.name, listen, is_new: start != Start::Resumed })
    })
}

/// Runs a node until it is told to stop.
pub fn run(options: Options) -> Result<()> {
    block_on(serve(options))
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(16).build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A user lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn open_store(dir: &Path, options: &Options) -> Result<(Store, Identity, Start)> {
    let found = Store::open(dir)?;
    found.iter().try_for_each(|store| migration::begin(store, dir))?;
    let (mut store, identity, start) = cluster::enrol(found, dir, options).await?;
    migration::finish(&mut store, &identity, dir)?;
    Ok((store, identity, start))
}

fn read_config(options: &Options) -> Result<(Capacity, Rc<Config>)> {
    let config = Config::read(options.config.as_deref())?;
    Ok((Capacity::find(options, &config)?, config.into()))
}

async fn serve(options: Options) -> Result<()> {
    let (capacity, config) = read_config(&options)?;
    let is_shared = !options.private && nix::unistd::geteuid().is_root();
    let dir = StateDir::lock(&options.dir, is_shared)?;
    // Bound early, so that a client that comes during the start waits for it.
    let listener = dir.listen()?;
    // Before joining, so that a port that is taken leaves nothing half done.
    let page = OptionFuture::from(options.http.map(api::web::listen)).await.transpose()?;
    let last_seen = Store::last_written(&dir.path);
    let (store, identity, start) = open_store(&dir.path, &options).await?;
    if let Some(user) = identity.guest_of.clone() {
        drop(page);
        identity.save(&store)?;
        return guest::run(store, identity, user, listener).await;
    }
    let (id, listen, location) = (identity.secret.key().id(), identity.listen, identity.locate(&dir.path));
    let (mut peer, fence) = (identity.recover_peer(&store, &location)?, Fence::load(&store)?);
    queue_size()?.into_iter().for_each(|count| peer.keep_finished(count));
    // Only now is the store known to be whole. On a full disk the node still starts, and says so in its status.
    identity.save(&store).unwrap_or_else(|error| tracing::warn!("{error}"));
    let (net, events) =
        Net::start(&identity.secret, Some(listen)).with_context(|| format!("cannot listen on {listen}"))?;

    let (store, users) = (Rc::new(store), Rc::new(Users::default()));
    let recorder = Rc::new(Recorder::new(store.clone()));
    let mut driver = Driver::new(id, identity.name.clone(), peer, recorder.clone());
    let core = driver.core().clone();
    last_seen.into_iter().for_each(|when| core.send(Input::LastSeen(when)));
    recorder.restore(&core);
    health_check::start(core.clone(), &config);

    let local_node = Rc::new(LocalNode::new(core.clone(), store.clone(), dir.path.clone(), identity));
    let guests = Rc::new(Guests::new(core.clone(), net.caller(), users.clone(), local_node.clone()));
    let admission = Rc::new(Admission::new(core.clone(), local_node.clone(), guests.clone()));
    let (rpc, own_calls) = Rpc::new(core.clone(), net.caller());
    let (rpc, data_loss) = (Rc::new(rpc), DataLoss::load(&store));
    spawn_local(local_node.clone().announce_location(location));
    spawn_local(guests.clone().keep_transport_updated());
    let groups = Rc::new(Groups::new(core.clone()));
    spawn_local(groups.clone().keep_fresh());

    let (supervisor, tool) = (Rc::new(Supervisor::new(dir.supervisor_dir(id))), CudaCheckpoint::find());
    let hardware = (capacity, config.clone());
    let devices =
        Devices::start(core.clone(), supervisor.clone(), store.clone(), users.clone(), hardware, tool.is_some())?;
    protect_process();
    limit_heap_growth();
    let launcher = Rc::new(Launcher::new(core.clone(), config.clone(), devices.clone(), dir.path.clone()));
    let suspensions = Rc::new(Suspensions::new(core.clone(), supervisor.clone(), devices.clone(), store.clone(), tool));
    let payloads = Payloads::start(core.clone(), rpc.clone(), &dir.path, config.payload_quota_mib)?;
    let stager = Stager::start(core.clone(), payloads.clone(), supervisor.clone());
    driver.check_payloads_with(stager.probe());
    Supervision::start(core.clone(), supervisor.clone(), devices.clone(), suspensions.clone());
    spawn_local(idle_gpus::enforce(core.clone(), supervisor.clone(), devices.clone()));

    let history = History::start(core.clone(), rpc.clone(), &dir.path, recorder.clone(), payloads.clone())?;
    let mailer = Rc::new(Mailer::new(core.clone(), store.clone(), history.clone(), &config, api::views::job));
    mailer.resume();
    spawn_local(history::keep_sampling(core.clone(), supervisor.clone(), devices.clone(), recorder.clone()));
    spawn_local(history::keep_tidy(history.clone(), store.clone()));

    let dispatcher = Rc::new(Dispatcher {
        core: core.clone(),
        store: store.clone(),
        rpc: rpc.clone(),
        supervisor: supervisor.clone(),
        launcher: launcher.clone(),
        slots: StepSlots::new(core.clone(), supervisor.clone()),
        history: history.clone(),
        payloads: payloads.clone(),
    });
    spawn_local(dispatcher.clone().answer_own(own_calls));

    if let Some(listener) = page {
        spawn_local(api::web::serve(core.clone(), history.clone(), data_loss.clone(), listener, options.http_hosts));
    }
    let server = api::Server::new(api::Services {
        core: core.clone(),
        dir: dir.path.clone(),
        is_shared,
        is_private: options.private,
        data_loss,
        users,
        groups,
        local_node: local_node.clone(),
        admission: admission.clone(),
        rpc,
        supervisor: supervisor.clone(),
        devices: devices.clone(),
        launcher: launcher.clone(),
        backups: Backups::new(core.clone(), store, history.clone(), payloads.clone()),
        payloads: payloads.clone(),
        history: history.clone(),
        mailer,
    });
    let (warming, accepting) = ((core.clone(), supervisor.clone()), server.clone().accept(listener));
    spawn_local(async move {
        let (core, supervisor) = warming;
        let is_warm = || core.has_heard_peers() && supervisor.status().pid.is_some() && devices.snapshot().is_some();
        core.wait_until(WARM_UP_LIMIT, is_warm).await;
        core.read(|peer| log_start(peer, start, listen, options.private));
        systemd::announce_ready();
        accepting.await;
    });
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    spawn_local(async move {
        loop {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            core.stop_or_hurry();
        }
    });

    let inbound = Inbound { dispatcher, admission, guests, server };
    let members = MemberWatcher::new(local_node.clone());
    let main = EventLoop {
        driver,
        net,
        inbound,
        members,
        local_node,
        supervisor,
        launcher,
        stager,
        suspensions,
        recorder,
        history,
        payloads,
        fence,
    };
    main.run(events).await
}

/// How many finished jobs the queue keeps, if `PEERQ_QUEUE_KEEPS` says.
fn queue_size() -> Result<Option<usize>> {
    let count = std::env::var_os("PEERQ_QUEUE_KEEPS").map(|count| count.to_string_lossy().parse());
    count.transpose().context("PEERQ_QUEUE_KEEPS must be a number of jobs")
}

/// Both may be refused without root, and the node then does without.
fn protect_process() {
    drop(std::fs::write("/proc/self/oom_score_adj", "-1000"));
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _refused = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
}

/// glibc would otherwise keep a heap for each thread that reads a file, and keep in it every large buffer that it frees.
fn limit_heap_growth() {
    #[cfg(target_env = "gnu")]
    // SAFETY: both calls only set a number.
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 2);
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}

fn log_start(peer: &Peer, start: Start, listen: SocketAddr, is_private: bool) {
    let how = match start {
        Start::Resumed => "resumed",
        Start::Joined => "joined a cluster",
        Start::Founded => "founded a cluster",
    };
    let machine = peer.runner().machine();
    let gpus = machine.gpus.iter().filter(|gpu| gpu.is_offered()).count();
    let offer =
        format!("{}, {} and {}", counted(machine.cpus, "core"), size_text(machine.mem_mib), counted(gpus, "GPU"));
    tracing::info!("{} {how}, listens on {listen}, and offers {offer}", peer.gossip().me().profile.name);
    machine.unenforced.iter().for_each(|limit| tracing::warn!("not enforced: {limit}"));
    if peer.gossip().members().current().count() == 1 && !is_private {
        tracing::info!("to add a machine, run `peerq invite` here and `peerq up --join TICKET` there");
    }
}
