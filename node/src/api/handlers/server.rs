//! Accepts clients, finds out who they are, and routes each request to its handler.

use std::{io, path::PathBuf, rc::Rc};

use peerq_api::{
    MAX_REQUEST_BYTES, StatusView,
    request::{self, AnyRequest},
};
use peerq_gossip::codec;
use peerq_model::{Error, ErrorKind, Result, User};
use peerq_net::{read_frame, write_frame};
use peerq_placement::policy::Actor;
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    task::spawn_local,
    time::timeout,
};

use super::{
    changes, client::Client, doctor, drains, jobs, logins, lookup::Lookup, membership, settings, steps, streams,
    submit::Submitter,
};
use crate::{
    api::views,
    cluster::{Admission, DataLoss, LocalNode, rpc::Rpc},
    core::Core,
    execution::{ArrayScripts, Devices, Launcher, Supervisor},
    history::History,
    mail::Mailer,
    system::{
        clients::{self, ClientLimits, ClientSlot, REQUEST_LIMIT},
        users::{Users, is_operator},
    },
};

/// Of a user's requests that are larger than this, only a few are read at a time.
const LARGE_BYTES: usize = 256 << 10;

pub struct Services {
    pub core: Core,
    pub dir: PathBuf,
    pub is_shared: bool,
    pub is_private: bool,
    pub data_loss: Option<DataLoss>,
    pub users: Rc<Users>,
    pub local_node: Rc<LocalNode>,
    pub admission: Rc<Admission>,
    pub rpc: Rc<Rpc>,
    pub supervisor: Rc<Supervisor>,
    pub devices: Rc<Devices>,
    pub launcher: Rc<Launcher>,
    pub scripts: Rc<ArrayScripts>,
    pub history: Rc<History>,
    pub mailer: Rc<Mailer>,
}

pub struct Server {
    services: Services,
    limits: ClientLimits,
}

/// Matches on a request, and checks that each arm gives the reply that belongs to it.
macro_rules! route {
    ($request:ident, $stream:ident, |$it:ident, $client:ident| { $($name:ident => $reply:expr,)* }) => {
        match $request {
            $(#[allow(unused_variables, reason = "not every handler needs both")]
            AnyRequest::$name($it) => {
                let mut client = Client::<request::$name>::new($stream);
                let $client = &mut client;
                let reply = async { $reply }.await;
                client.finish(reply).await;
            })*
        }
    };
}

impl Server {
    pub fn new(services: Services) -> Rc<Self> {
        Rc::new(Self { services, limits: ClientLimits::for_member() })
    }

    pub async fn accept(self: Rc<Self>, listener: UnixListener) {
        loop {
            let (stream, credentials) = clients::accept(&listener).await;
            spawn_local(self.clone().serve(credentials.uid(), credentials.pid(), false, stream));
        }
    }

    pub async fn serve_guest(self: Rc<Self>, user: User, stream: UnixStream) {
        self.serve(user.uid, None, true, stream).await;
    }

    async fn serve(self: Rc<Self>, uid: u32, pid: Option<i32>, is_guest: bool, mut stream: UnixStream) {
        let received = async {
            let slot = self.limits.admit(uid, pid)?;
            if !self.services.is_shared && !is_operator(uid) {
                return Err(Error::denied("this node serves only the user who started it")
                    .remedy("a node that runs as root serves everyone"));
            }
            let request = read_request(&mut stream, &slot).await?;
            Ok((slot, request, self.services.users.with_uid(uid).await?))
        };
        match received.await {
            Ok((_slot, request, user)) => {
                self.route(request, &Actor { user, is_operator: is_operator(uid), is_guest }, stream).await;
            }
            Err(refusal) => drop(write_frame(&mut stream, &Err::<(), Error>(refusal)).await),
        }
    }

    async fn route(&self, request: AnyRequest, actor: &Actor, stream: UnixStream) {
        let Services { core, rpc, users, local_node, devices, launcher, history, .. } = &self.services;
        let Services { data_loss, admission, supervisor, scripts, mailer, .. } = &self.services;
        let lookup = Lookup { core, rpc, data_loss: data_loss.as_ref(), actor };
        let submitter = Submitter { lookup, scripts, mailer };
        let steps = steps::Steps { lookup, launcher };
        // The handlers of admins' requests get the core only from here.
        let as_admin =
            |deed| core.read(|peer| actor.require_admin(deed, &peer.gossip().state().settings)).map(|()| core);
        route!(request, stream, |it, client| {
            GetStatus => Ok(self.status(actor)),
            ListNodes => Ok(core.read(views::nodes)),
            ListGpus => Ok(core.read(views::gpus)),
            ListShares => Ok(core.read(views::shares)),
            GetSettings => Ok(core.read(views::settings)),
            Doctor => Ok(doctor::check(core, rpc, supervisor, devices, local_node.listen(), &actor.user).await),
            ListJobs => jobs::list(core, it, client).await,
            GetPruned => Ok(core.read(|peer| peer.gossip().state().queue.pruned_through())),
            Show => jobs::show(lookup, it).await,
            Wait => jobs::wait(lookup, it, client).await,
            Why => lookup.view(it.job, views::why).await,
            ListTasks => lookup.view(it.job, views::tasks).await,
            Submit => submitter.submit(it, client).await,
            Rerun => submitter.rerun(it, client).await,
            ChangeJobs => changes::change(lookup, it, client).await,
            SignalJobs => changes::signal(lookup, it, client).await,
            Logs => streams::logs(lookup, it, client).await,
            Attach => streams::attach(lookup, it, client).await,
            Fetch => streams::fetch(lookup, it, client).await,
            GetStepContext => steps.context(it, client).await,
            TakeSlots => steps.take_slots(it, client).await,
            OpenStep => steps.open(it, client).await,
            ConnectStep => steps.connect(it, client).await,
            Forward => steps.forward(it, client).await,
            GetReport => client.while_connected(jobs::report(lookup, history, it)).await?,
            GetHistory => client.while_connected(history.entries(&it.filter, it.before, it.count.max(1))).await,
            GetUsage => client.while_connected(history.usage(&it.filter)).await,
            Invite => membership::invite(as_admin("invite a node")?, admission, users, local_node, it).await,
            Down => membership::down(as_admin("stop the node")?, it, client).await,
            Leave => membership::leave(as_admin("take a node out of the cluster")?, local_node, client).await,
            RemoveNode => membership::remove(as_admin("revoke or forget a node")?, rpc, it).await,
            Drain => drains::drain(as_admin("drain or undrain")?, it).await,
            Set => settings::set(as_admin("change a setting")?, history, it).await,
            EditRules => settings::edit_rules(as_admin("change a setting")?, it.edits).await,
            CheckLogin => logins::check(as_admin("ask about a login")?, users, devices, it.user).await,
        });
    }

    fn status(&self, actor: &Actor) -> StatusView {
        let Services { core, dir, is_private, data_loss, supervisor, .. } = &self.services;
        // The folder is how a client tells that the node is its own machine's.
        let dir = if actor.is_guest { String::new() } else { dir.display().to_string() };
        let status = core.read(|peer| views::status(peer, data_loss.as_ref()));
        StatusView { dir, private: *is_private, supervisor_pid: supervisor.status().pid, ..status }
    }
}

async fn read_request(stream: &mut UnixStream, slot: &ClientSlot) -> Result<AnyRequest> {
    let reading = async {
        let mut header = [0; 4];
        stream.read_exact(&mut header).await?;
        let is_large = codec::frame_length(header, MAX_REQUEST_BYTES)? > LARGE_BYTES;
        let _turn = if is_large { slot.large_requests().acquire().await.ok() } else { None };
        read_frame(&mut (&header[..]).chain(stream), MAX_REQUEST_BYTES).await
    };
    timeout(REQUEST_LIMIT, reading).await.unwrap_or_else(|it| Err(it.into())).map_err(|error: io::Error| {
        Error::new(ErrorKind::Unsupported, format!("the request cannot be read: {error}"))
            .remedy("the `peerq` of this node's release")
    })
}
