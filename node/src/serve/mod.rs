//! The Unix socket: who is asking, whether they may, and which handler answers.

mod admin;
mod amend;
mod batch;
mod doctor;
mod drains;
mod fetch;
mod history;
mod jobs;
mod logins;
mod rules;
mod settings;
mod signals;
mod steps;
mod streams;
mod tasks;

use std::{rc::Rc, time::Duration};

use peerq_api::{JobChange, MAX_REQUEST_BYTES, Reply, Request, StatusView};
use peerq_gossip::codec;
use peerq_net::{read_frame, write_frame};
use peerq_placement::model::{JobInfo, User};
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    task::spawn_local,
    time::{sleep, timeout},
};

use crate::{crowd::Place, node::Node, views};

/// Of a user's requests that are larger than this, only a few are read at a time.
const LARGE_BYTES: usize = 256 << 10;
pub const REQUEST_LIMIT: Duration = Duration::from_secs(10);
/// A failure to accept, as when descriptors have run out, must not become a busy loop.
pub const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// `Err` is a refusal, with its cause and remedy.
type Answer<T = Reply> = Result<T, String>;

/// One client, as the kernel identifies it, or a guest's key does.
struct Client {
    node: Rc<Node>,
    user: User,
    is_guest: bool,
    stream: UnixStream,
}

pub async fn accept(node: Rc<Node>, listener: UnixListener) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let Ok(credentials) = stream.peer_cred() else { continue };
        spawn_local(converse(node.clone(), (credentials.uid(), credentials.pid()), false, stream));
    }
}

pub async fn attend_guest(node: Rc<Node>, user: User, stream: UnixStream) {
    converse(node, (user.uid, None), true, stream).await;
}

async fn converse(node: Rc<Node>, (uid, pid): (u32, Option<i32>), is_guest: bool, mut stream: UnixStream) {
    let place = node.crowd.enter(uid, pid);
    let reply = match receive(&node, uid, &mut stream, &place).await {
        Ok((user, request)) => {
            let mut client = Client { node, user, is_guest, stream };
            let reply = client.answer(request).await;
            stream = client.stream;
            reply
        }
        Err(refusal) => Err(refusal),
    };
    if let Some(reply) = reply.unwrap_or_else(|refusal| Some(Reply::Refused(refusal))) {
        drop(write_frame(&mut stream, &reply).await);
    }
}

async fn receive(node: &Node, uid: u32, stream: &mut UnixStream, place: &Answer<Place>) -> Answer<(User, Request)> {
    let turns = &place.as_ref()?.large_requests;
    if !node.home.is_shared && !is_operator(uid) {
        return Err(
            "this node serves only the user who started it\ntry: a node that runs as root serves everyone".into()
        );
    }
    let reading = async {
        let mut header = [0; 4];
        stream.read_exact(&mut header).await?;
        let is_large = codec::frame_length(header, MAX_REQUEST_BYTES)? > LARGE_BYTES;
        let _turn = if is_large { turns.acquire().await.ok() } else { None };
        read_frame(&mut (&header[..]).chain(stream), MAX_REQUEST_BYTES).await
    };
    let request = timeout(REQUEST_LIMIT, reading).await.unwrap_or_else(|it| Err(it.into()));
    let request = request
        .map_err(|error| format!("the request cannot be read: {error}\ntry: the `peerq` of this node's release"))?;
    Ok((node.users.with_uid(uid).await?, request))
}

fn is_admin(node: &Node, user: &User) -> bool {
    is_operator(user.uid) || node.peer.borrow().gossip().state().settings.admins().any(|it| it == user.name)
}

pub fn is_operator(uid: u32) -> bool {
    uid == 0 || uid == nix::unistd::geteuid().as_raw()
}

impl Client {
    /// Returns the last reply, unless the handler has already said all.
    async fn answer(&mut self, request: Request) -> Answer<Option<Reply>> {
        let node = self.node.clone();
        Ok(Some(match request {
            // The folder is how a client tells that the node is its own machine's.
            Request::Status if self.is_guest => {
                Reply::Status(StatusView { dir: String::new(), ..views::status(&node) }.into())
            }
            Request::Status => Reply::Status(views::status(&node).into()),
            Request::Nodes => Reply::Nodes(views::nodes(&node.peer.borrow())),
            Request::Gpus => Reply::Gpus(views::gpus(&node.peer.borrow())),
            Request::Pruned => Reply::Pruned(node.peer.borrow().gossip().state().queue.pruned_through()),
            Request::Settings => Reply::Settings(views::settings(&node.peer.borrow())),
            Request::Doctor => Reply::Checks(self.doctor().await),
            Request::Jobs { all } => self.list(all).await?,
            Request::Show(number) => self.view(&*self.look_up(number).await?),
            Request::Submit(submission, mail) => return self.submit(submission, mail).await,
            Request::Wait(number) => return self.wait(number, false).await,
            Request::Tether(number) => return self.wait(number, true).await,
            Request::Cancel(number) => self.change_jobs(vec![(number, JobChange::Cancel)]).await?,
            Request::Logs { job, task, follow, of_errors, resume } => {
                return self.logs(job, task, follow, of_errors, resume).await;
            }
            Request::Attach { job, client } => return self.attach(job, client).await,
            Request::Step { within, id, places } => return self.hold_step(within, id, &places).await,
            Request::Ranks { within, id, place, is_new } => return self.reach_ranks(within, id, place, is_new).await,
            Request::StepContext(within, dialect) => self
                .site(within, dialect)
                .await?
                .map_or_else(Reply::Unavailable, |it| Reply::StepContext(it.context.into())),
            Request::Fetch { job, node, wanted } => return self.fetch(job, &node, wanted).await,
            Request::StepSlots(within, order) => return self.take_slots(within, order).await,
            Request::Forward { within, place, port } => return self.forward(within, place, port).await,
            Request::Invite { lifetime, user } => self.invite(lifetime, user).await?,
            Request::Login { user } => self.login(user).await?,
            Request::Down { cancel_jobs } => return self.down(cancel_jobs).await,
            Request::Drain(target, change) => self.drain(target, change).await?,
            Request::Leave => self.leave().await?,
            Request::Remove { node, removal } => self.remove(&node, removal).await?,
            Request::Change(changes) => self.change_jobs(changes).await?,
            Request::Task { job, task, waits } => return self.task(job, task, waits).await,
            Request::Rerun { job, token, time_limit, mem_mib } => {
                return self.rerun(job, token, (time_limit, mem_mib)).await;
            }
            Request::Why(number) => {
                let job = self.look_up(number).await?;
                Reply::Why(views::why(&node.peer.borrow(), &job).into())
            }
            Request::Signal { targets, signal, reach } => self.signal(targets, signal, reach).await?,
            Request::Tasks(number) => {
                let job = self.look_up(number).await?;
                Reply::Tasks(views::tasks(&node.peer.borrow(), &job))
            }
            Request::Report { job, task } => return self.report(job, task).await,
            Request::History { filter, before, count } => return Ok(self.history(filter, before, count).await),
            Request::Usage(filter) => return Ok(self.usage(filter).await),
            Request::Shares => Reply::Shares(views::shares(&node.peer.borrow())),
            Request::Rules(edits) => self.edit_rules(edits).await?,
            Request::Set { setting, is_confirmed } => self.set(setting, is_confirmed).await?,
        }))
    }

    async fn send(&mut self, reply: &Reply) -> Answer<()> {
        write_frame(&mut self.stream, reply).await.map_err(|error| error.to_string())
    }

    /// Returns `None` if the client goes away first.
    async fn while_present<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            result = work => Some(result),
            _ = self.stream.read_u8() => None,
        }
    }

    fn is_admin(&self) -> bool {
        !self.is_guest && is_admin(&self.node, &self.user)
    }

    fn require_admin(&self, deed: &str) -> Answer<()> {
        if self.is_admin() {
            Ok(())
        } else if self.is_guest {
            Err(format!("only an admin may {deed}, and a guest never is one\ntry: on a member"))
        } else {
            Err(format!("only an admin may {deed}\ntry: again as root, or ask an admin"))
        }
    }

    fn require_owner(&self, info: &JobInfo, deed: &str) -> Answer<()> {
        if info.user == self.user || self.is_admin() {
            return Ok(());
        }
        let JobInfo { number, user, .. } = info;
        Err(format!(
            "permission denied: job {number} belongs to {}, and only its owner or an admin may {deed}",
            user.name
        ))
    }
}
