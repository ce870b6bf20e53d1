//! A guest's whole daemon. It passes each client of its socket on to a member, which decides what that client may do.

use std::{cell::RefCell, io, rc::Rc, time::Duration};

use anyhow::bail;
use peerq_api::{
    Frame, MAX_REQUEST_BYTES, Response,
    request::{AnyRequest, Down},
    text::printable,
};
use peerq_model::{Error, Result};
use peerq_net::{Contact, Directory, Net, ResumableStream, read_frame, write_frame};
use tokio::{
    net::{UnixListener, UnixStream, unix::UCred},
    signal::unix::{SignalKind, signal},
    sync::Notify,
    task::spawn_local,
    time::{sleep, timeout},
};

use crate::{
    cluster::{HINTS_NOTE, Identity, guests::Greeting, rpc::splice},
    store::Store,
    system::{
        clients::{self, ClientLimits},
        systemd,
        users::{self, Users},
    },
};

const GREETING_BYTES: usize = 16 << 10;
/// Three members' worth of this stays within a client's patience.
const GREETING_LIMIT: Duration = Duration::from_secs(5);
/// A guest connects this often, to hear of new members and of its own revocation.
const HEARTBEAT: Duration = Duration::from_secs(10);

struct GuestProxy {
    name: String,
    user: String,
    store: Store,
    net: Net,
    /// The first is the member that answered last.
    contacts: RefCell<Vec<Contact>>,
    users: Users,
    limits: ClientLimits,
    stopped: Notify,
    revoked: Notify,
}

pub async fn run(store: Store, mut identity: Identity, user: String, listener: UnixListener) -> anyhow::Result<()> {
    let contacts = identity.hints.clone();
    // Nothing that a member could send unasked is read.
    let (net, _) = Net::start(&identity.secret, None)?;
    net.set_directory(Directory { members: contacts.clone(), ..Directory::default() });
    tracing::info!("{} is a guest: it runs no jobs, and acts as {user}", identity.name);
    let proxy = Rc::new(GuestProxy {
        name: identity.name.clone(),
        user,
        store,
        net,
        contacts: contacts.into(),
        users: Users::default(),
        limits: ClientLimits::for_guest(),
        stopped: Notify::new(),
        revoked: Notify::new(),
    });
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    spawn_local(proxy.clone().heartbeat());
    spawn_local(proxy.clone().accept(listener));
    systemd::announce_ready();
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = proxy.stopped.notified() => {}
        () = proxy.revoked.notified() => {
            identity.retired = Some("it was revoked".into());
            identity.save(&proxy.store)?;
            bail!(Error::denied("this guest was revoked").remedy("`peerq up --join TICKET`, with a new ticket from an admin"));
        }
    }
    Ok(())
}

impl GuestProxy {
    async fn heartbeat(self: Rc<Self>) {
        loop {
            drop(self.connect().await);
            sleep(HEARTBEAT).await;
        }
    }

    async fn accept(self: Rc<Self>, listener: UnixListener) {
        loop {
            let (client, credentials) = clients::accept(&listener).await;
            spawn_local(self.clone().forward(client, credentials));
        }
    }

    async fn forward(self: Rc<Self>, mut client: UnixStream, credentials: UCred) -> io::Result<()> {
        let (uid, Self { name, user, .. }) = (credentials.uid(), &*self);
        if !users::is_operator(uid) && !self.users.with_uid(uid).await.is_ok_and(|it| it.name == *user) {
            let error = Error::denied(format!("{name} is a guest that serves only {user}"));
            return refuse(&mut client, error.remedy("a login on a member")).await;
        }
        let request = timeout(clients::REQUEST_LIMIT, read_frame(&mut client, MAX_REQUEST_BYTES)).await??;
        if let AnyRequest::Down(_) = request {
            let reply: Frame<Down> = Ok(Response::Reply(format!("stopped {name}")));
            write_frame(&mut client, &reply).await?;
            self.stopped.notify_one();
            // The client takes the end of the connection for the end of the daemon.
            return std::future::pending().await;
        }
        let _slot = match self.limits.admit(uid, credentials.pid()) {
            Ok(slot) => slot,
            Err(error) => return refuse(&mut client, error).await,
        };
        match self.connect().await {
            Ok(mut member) => {
                write_frame(&mut member, &request).await?;
                splice(&mut client, &mut member).await
            }
            Err(error) => refuse(&mut client, error).await,
        }
    }

    async fn connect(&self) -> Result<ResumableStream> {
        let (caller, contacts) = (self.net.caller(), self.contacts.borrow().clone());
        let mut failures = Vec::new();
        for contact in contacts {
            let asking = async {
                let mut stream = caller.visit(contact.key.id()).await?;
                io::Result::Ok((read_frame(&mut stream, GREETING_BYTES).await?, stream))
            };
            let cause = match timeout(GREETING_LIMIT, asking).await.unwrap_or_else(|late| Err(late.into())) {
                Ok((Greeting::Welcome(others), stream)) => {
                    self.remember(contact, others);
                    return Ok(stream);
                }
                Ok((Greeting::Revoked, _)) => {
                    self.revoked.notify_one();
                    return Err(Error::unavailable("this guest was revoked"));
                }
                Ok((Greeting::NotHere(error), _)) => printable(&error.cause).to_string(),
                Err(error) => error.to_string(),
            };
            failures.push(format!("{contact} ({cause})"));
        }
        let error = Error::unavailable(format!("no member answers this guest: {}", failures.join("; ")));
        Err(error.remedy("check the network, or a VPN"))
    }

    fn remember(&self, member: Contact, mut others: Vec<Contact>) {
        let key = member.key;
        let member = others.extract_if(.., |other| other.key == key).last().unwrap_or(member);
        let contacts = [vec![member], others].concat();
        if self.contacts.replace(contacts.clone()) != contacts {
            self.store.set_note(HINTS_NOTE, &contacts).unwrap_or_else(|error| tracing::warn!("{error}"));
            self.net.set_directory(Directory { members: contacts, ..Directory::default() });
        }
    }
}

/// A refusal has the same bytes whatever was asked.
async fn refuse(client: &mut UnixStream, error: Error) -> io::Result<()> {
    write_frame(client, &Err::<(), _>(error)).await
}
