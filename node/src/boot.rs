//! Starting a node: founding, joining or resuming, and then setting its tasks going.

use std::{net::SocketAddr, rc::Rc, time::Duration};

use anyhow::{Context, Result, bail};
use futures::future::OptionFuture;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use peerq_net::{Net, Ticket};
use peerq_placement::{
    Input, Peer,
    policy::{counted, size_text},
};
use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
    task::spawn_local,
};

use crate::{
    Options, addresses, clock,
    config::Config,
    data_loss,
    devices::{self, Capacity, Devices},
    driver::Driver,
    folder::Folder,
    guests, history,
    identity::{self, Identity, Place},
    joining,
    node::Node,
    serve,
    store::Store,
    supervision, systemd, visiting, web,
};

/// Clients wait this long at most for a node that is starting to learn its hardware and catch up with its peers.
const WARM_UP_LIMIT: Duration = Duration::from_secs(2);

const RESUMED: &str = "resumed";

pub struct Enrolment {
    pub name: String,
    /// A guest listens nowhere.
    pub listen: Option<SocketAddr>,
    pub is_new: bool,
}

pub async fn enrol(options: Options) -> Result<Enrolment> {
    let config = options.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    Capacity::find(&options, &config)?;
    OptionFuture::from(options.http.map(web::listen)).await.transpose()?;
    let folder = Folder::lock(&options.dir, true)?;
    let (store, identity, how) = open_store(&folder, &options).await?;
    identity.save(&store)?;
    let listen = identity.guest_of.is_none().then_some(identity.listen);
    Ok(Enrolment { name: identity.name, listen, is_new: how != RESUMED })
}

pub async fn start(options: Options) -> Result<()> {
    let config = options.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    let capacity = Capacity::find(&options, &config)?;
    let is_shared = !options.private && nix::unistd::geteuid().is_root();
    let folder = Folder::lock(&options.dir, is_shared)?;
    // Bound early, so that a client that comes during the start waits for it.
    let listener = folder.listen()?;
    // Before joining, so that a port that is taken leaves nothing half done.
    let page = OptionFuture::from(options.http.map(web::listen)).await.transpose()?;
    let last_seen = Store::last_written(&folder.path);
    let (store, identity, how) = open_store(&folder, &options).await?;
    if let Some(user) = identity.guest_of.clone() {
        drop(page);
        identity.save(&store)?;
        return visiting::run(store, identity, user, listener).await;
    }
    let location = addresses::locate(&identity, &folder.path);
    let profile = identity.profile(&location);
    let peer = Peer::recover(clock::now(), rand::random(), profile, identity.introduction.clone(), &store.records()?);
    let peer = peer.map_err(|error| store.unreadable(&error))?;
    // Only now is the store known to be whole. On a full disk the node still starts, and says so in its status.
    identity.save(&store).unwrap_or_else(|error| tracing::warn!("{error}"));
    let (net, events) = Net::start(&identity.secret, Some(identity.listen))
        .with_context(|| format!("cannot listen on {}", identity.listen))?;
    let (devices, snapshots) = Devices::start(capacity, &config, &identity.name, &store)?;
    protect_process();

    let supervisor_dir = folder.supervisor_dir(identity.secret.key().id());
    let place = crate::node::Home { dir: folder.path.clone(), supervisor_dir, is_shared, is_private: options.private };
    let node = Rc::new(Node::new(place, identity, config, peer, store, devices, net.caller()));
    last_seen.into_iter().for_each(|when| node.give(Input::LastSeen(when)));
    spawn_local(supervision::keep_connected(node.clone()));
    spawn_local(devices::follow(node.clone(), snapshots));
    spawn_local(addresses::follow(node.clone(), location));
    spawn_local(guests::follow(node.clone()));
    crate::mail::resume(&node);
    history::start(&node);
    if let Some(listener) = page {
        spawn_local(web::serve(node.clone(), listener, options.http_hosts));
    }
    spawn_local(open_to_clients(node.clone(), listener, how));
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let signalled = node.clone();
    spawn_local(async move {
        loop {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            signalled.stop_or_hurry();
        }
    });
    Driver::new(node, net, events).run().await
}

async fn open_store(folder: &Folder, options: &Options) -> Result<(Store, Identity, &'static str)> {
    let mut fresh = Identity::generate();
    let ticket = options.join.as_deref().map(str::parse::<Ticket>).transpose()?;
    if let Some(mut store) = Store::open(&folder.path)? {
        let mut identity = Identity::load(&store)?;
        let is_copy = identity.place != Place::of(&store.path) && !options.moved;
        let dir = folder.path.display();
        let lost = if is_copy { None } else { data_loss::check(&mut store, &identity, &folder.path)? };
        match (identity.retired.as_ref().or(lost.as_ref()), &options.join) {
            (None, _) if !is_copy => {
                identity.update(options)?;
                identity.place = Place::of(&store.path);
                if let Some(ticket) = &ticket {
                    joining::refresh(&mut identity, ticket, &store, &folder.path).await?;
                }
                return Ok((store, identity, RESUMED));
            }
            (Some(reason), None) => bail!(
                "the node in {dir} cannot go on under its key: {reason}\n\
                 try: `peerq up --join TICKET`, which ends its jobs and gives it a new key and an empty store; \
                 then `peerq forget {}`, which frees whatever waits for the old key",
                identity.name
            ),
            (None, None) => bail!(
                "the store in {dir} was copied or moved from elsewhere, and two nodes must never share a key\n\
                 try: `peerq up --join TICKET` to join as a new node, or `peerq up --moved` if this is the only and \
                 latest copy"
            ),
            (Some(_), Some(_)) => fresh = Identity { secret: fresh.secret, retired: None, guest_of: None, ..identity },
            (None, Some(_)) => {}
        }
    }
    fresh.update(options)?;
    if let Some(ticket) = &ticket {
        joining::join(&mut fresh, ticket, &folder.path, options.name.is_none()).await?;
    }
    let mut store = Store::create(&folder.path, identity::NOTE, |file| {
        fresh.place = Place::of(file);
        fresh.clone()
    })?;
    data_loss::check(&mut store, &fresh, &folder.path)?;
    Ok((store, fresh, if ticket.is_some() { "joined a cluster" } else { "founded a cluster" }))
}

/// Both may be refused without root, and the node then does without.
fn protect_process() {
    drop(std::fs::write("/proc/self/oom_score_adj", "-1000"));
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _refused = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
}

async fn open_to_clients(node: Rc<Node>, listener: UnixListener, how: &str) {
    let is_warm =
        || node.has_heard_peers() && node.supervisor.borrow().pid.is_some() && node.devices.borrow().has_looked();
    node.until(WARM_UP_LIMIT, is_warm).await;
    {
        let (peer, identity) = (node.peer.borrow(), node.identity.borrow());
        let machine = peer.runner().machine();
        let gpus = machine.gpus.iter().filter(|gpu| gpu.is_offered()).count();
        let offer =
            format!("{}, {} and {}", counted(machine.cpus, "core"), size_text(machine.mem_mib), counted(gpus, "GPU"));
        tracing::info!("{} {how}, listens on {}, and offers {offer}", identity.name, identity.listen);
        machine.unenforced.iter().for_each(|limit| tracing::warn!("not enforced: {limit}"));
        if peer.gossip().members().current().count() == 1 && !node.home.is_private {
            tracing::info!("to add a machine, run `peerq invite` here and `peerq up --join TICKET` there");
        }
    }
    systemd::announce_ready();
    serve::accept(node, listener).await;
}
