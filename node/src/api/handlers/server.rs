//! Accepts clients, finds out who they are, and routes each request to its handler.

use std::{io, path::PathBuf, rc::Rc};

use peerq_api::{
    MAX_REQUEST_BYTES, StatusView,
    request::{self, AnyRequest},
};
use peerq_gossip::codec;
use peerq_model::{Error, ErrorKind, Result, User};
use peerq_net::{read_frame, write_frame};
use peerq_placement::policy::{Actor, authorize_submit};
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    task::spawn_local,
    time::timeout,
};

use super::{
    admin::as_admin,
    audit::{self, RecentReads},
    backup, changes,
    client::Client,
    details, doctor, drains, jobs, leave, list, logins,
    lookup::Lookup,
    membership, rerun, running, settings, signals, steps, streams,
    submit::Submitter,
    update,
};
use crate::{
    api::views,
    backup::Backups,
    cluster::{Admission, DataLoss, Groups, LocalNode, rpc::Rpc},
    core::Core,
    execution::{Devices, Launcher, Supervisor},
    history::History,
    mail::Mailer,
    payloads::Payloads,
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
    pub groups: Rc<Groups>,
    pub local_node: Rc<LocalNode>,
    pub admission: Rc<Admission>,
    pub rpc: Rc<Rpc>,
    pub supervisor: Rc<Supervisor>,
    pub devices: Rc<Devices>,
    pub launcher: Rc<Launcher>,
    pub payloads: Rc<Payloads>,
    pub backups: Rc<Backups>,
    pub history: Rc<History>,
    pub mailer: Rc<Mailer>,
}

pub struct Server {
    services: Services,
    limits: ClientLimits,
    reads: RecentReads,
}

/// Matches on a request, and checks that each arm gives the reply that belongs to it.
/// The second group is for admins, and passes the gate that checks for one and writes the audit record.
macro_rules! route {
    (
        $request:ident, $stream:ident, |$it:ident, $client:ident| { $($name:ident => $reply:expr,)* },
        $gate:ident($core:ident, $actor:ident), |$admin:ident| { $($guarded:ident => $guarded_reply:expr,)* }
    ) => {
        route!($request, $stream, |$it, $client| {
            $($name => $reply,)*
            $($guarded => $gate($core, $actor, $it, async |$admin, $it| $guarded_reply).await,)*
        })
    };
    ($request:ident, $stream:ident, |$it:ident, $client:ident| { $($name:ident => $reply:expr,)* }) => {
        match $request {
            $(#[allow(unused_variables, reason = "not every handler needs them all")]
            AnyRequest::$name($it) => {
                let mut client = Client::<request::$name>::new($stream);
                let $client = &mut client;
                // Boxed, so that a connection that waits costs the memory of its own handler, and not of the largest.
                let reply = Box::pin(async { $reply }).await;
                client.finish(reply).await;
            })*
        }
    };
}

impl Server {
    pub fn new(services: Services) -> Rc<Self> {
        Rc::new(Self { services, limits: ClientLimits::for_member(), reads: RecentReads::default() })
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
            let user = self.services.users.with_uid(uid).await?;
            self.services.groups.note_user(&user.name).await;
            Ok((slot, request, user))
        };
        match received.await {
            Ok((_slot, request, user)) => {
                self.route(request, &Actor { user, is_operator: is_operator(uid), is_guest }, stream).await;
            }
            Err(refusal) => drop(write_frame(&mut stream, &Err::<(), Error>(refusal)).await),
        }
    }

    async fn route(&self, request: AnyRequest, actor: &Actor, stream: UnixStream) {
        let Services { core, rpc, users, groups, local_node, devices, launcher, history, .. } = &self.services;
        let Services { data_loss, admission, supervisor, payloads, backups, mailer, .. } = &self.services;
        let lookup = Lookup { core, rpc, history, reads: &self.reads, data_loss: data_loss.as_ref(), actor };
        let submitter = Submitter { lookup, payloads, mailer };
        let steps = steps::Steps { lookup, launcher };
        route!(request, stream, |it, client| {
            GetStatus => Ok(self.status(actor)),
            ListNodes => Ok(core.read(views::nodes)),
            ListGpus => Ok(core.read(views::gpus)),
            ListShares => Ok(core.read(views::shares)),
            GetSettings => Ok(core.read(views::settings)),
            Doctor => Ok(doctor::check(core, rpc, supervisor, devices, local_node.listen(), &actor.user).await),
            ListJobs => list::list(core, history, it, client).await,
            Show => jobs::show(lookup, it).await,
            ShowDetails => details::show(lookup, payloads, it).await,
            GetScript => details::script(lookup, payloads, it).await,
            ListCommands => details::commands(lookup, payloads, it, client).await,
            ListRunning => running::list(lookup, it, client).await,
            ListTurns => Ok(core.read(|peer| views::turns(peer, it.with_starts))),
            AwaitDrained => drains::await_drained(core, it, client).await,
            Wait => jobs::wait(lookup, it, client).await,
            Why => jobs::why(lookup, it).await,
            ListTasks => jobs::tasks(lookup, it).await,
            Submit => submitter.submit(it, client).await,
            Upload => {
                core.read(|peer| authorize_submit(&actor.user, &peer.gossip().state().settings))?;
                let (payloads, uid) = (payloads.clone(), actor.user.uid);
                client.after_reply(async move |stream| payloads.take_upload(uid, stream).await);
                Ok(())
            },
            GetRerun => rerun::options(lookup, it).await,
            Rerun => rerun::rerun(&submitter, it, client).await,
            ChangeJobs => changes::change(lookup, it, client).await,
            GetUpdates => update::requests(lookup, it, client).await,
            UpdateJobs => update::update(lookup, it).await,
            TestJob => submitter.test(it).await,
            SignalJobs => signals::signal(lookup, it, client).await,
            Logs => streams::logs(lookup, it, client).await,
            Attach => streams::attach(lookup, it, client).await,
            Fetch => streams::fetch(lookup, it, client).await,
            GetStepContext => steps.context(it, client).await,
            TakeSlots => steps.take_slots(it, client).await,
            OpenStep => steps.open(it, client).await,
            ConnectStep => steps.connect(it, client).await,
            Forward => steps.forward(it, client).await,
            GetReport => client.while_connected(jobs::report(lookup, it)).await?,
            GetHistory => client.while_connected(history.entries(&it.filter, it.before, it.count.max(1))).await?,
            GetUsage => client.while_connected(history.usage(&it.filter)).await?,
            GetAudit => client.while_connected(audit::list(core, history, actor, it)).await?,
        }, as_admin(core, actor), |admin| {
            Invite => membership::invite(core, admission, users, local_node, it).await,
            Down => membership::down(admin, it, client).await,
            Leave => leave::leave(admin, local_node, payloads, client).await,
            RemoveNode => membership::remove(admin, rpc, it).await,
            Drain => drains::drain(admin, it).await,
            Set => settings::set(admin, history, groups, it).await,
            EditRules => settings::edit(admin, history, groups, it).await,
            CheckLogin => logins::check(core, users, devices, it.user).await,
            Backup => backup::run(backups, client),
        });
    }

    fn status(&self, actor: &Actor) -> StatusView {
        let Services { core, dir, is_private, data_loss, supervisor, history, payloads, .. } = &self.services;
        // The folder is how a client tells that the node is its own machine's.
        let dir = if actor.is_guest { String::new() } else { dir.display().to_string() };
        let mut status = core.read(|peer| views::status(peer, data_loss.as_ref()));
        status.problems.extend(views::disk_problems(core.name(), payloads.disk_problem(), history.failure()));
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
