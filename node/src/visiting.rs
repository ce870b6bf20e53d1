//! A guest's whole daemon. It passes each client of its socket on to a member, which decides what that client may do.

use std::{cell::RefCell, io, rc::Rc, time::Duration};

use anyhow::{Result, bail};
use peerq_api::{MAX_REQUEST_BYTES, Reply, Request, text::printable};
use peerq_net::{Contact, Directory, Net, ResumableStream, read_frame, write_frame};
use tokio::{
    net::{UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    sync::Notify,
    task::spawn_local,
    time::{sleep, timeout},
};

use crate::{
    calls::splice,
    crowd::Crowd,
    guests::Greeting,
    identity::{HINTS_NOTE, Identity},
    serve,
    store::Store,
    systemd,
    users::Users,
};

const GREETING_BYTES: usize = 16 << 10;
/// Three members' worth of this stays within a client's patience.
const GREETING_LIMIT: Duration = Duration::from_secs(5);
/// A guest visits this often, to hear of new members and of its own revocation.
const HEARTBEAT: Duration = Duration::from_secs(10);

struct Visitor {
    name: String,
    user: String,
    store: Store,
    net: Net,
    /// The first is the host: the member that answered last.
    contacts: RefCell<Vec<Contact>>,
    users: Users,
    crowd: Crowd,
    stopped: Notify,
    revoked: Notify,
}

pub async fn run(store: Store, mut identity: Identity, user: String, listener: UnixListener) -> Result<()> {
    let contacts = identity.hints.clone();
    // Nothing that a member could send unasked is read.
    let (net, _) = Net::start(&identity.secret, None)?;
    net.set_directory(Directory { members: contacts.clone(), ..Directory::default() });
    tracing::info!("{} is a guest: it runs no jobs, and acts as {user}", identity.name);
    let visitor = Rc::new(Visitor {
        name: identity.name.clone(),
        user,
        store,
        net,
        contacts: contacts.into(),
        users: Users::default(),
        crowd: Crowd::of_guest(),
        stopped: Notify::new(),
        revoked: Notify::new(),
    });
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    spawn_local(visitor.clone().beat());
    spawn_local(visitor.clone().accept(listener));
    systemd::announce_ready();
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = visitor.stopped.notified() => {}
        () = visitor.revoked.notified() => {
            identity.retired = Some("it was revoked".into());
            identity.save(&visitor.store)?;
            bail!("this guest was revoked\ntry: `peerq up --join TICKET`, with a new ticket from an admin");
        }
    }
    Ok(())
}

impl Visitor {
    async fn beat(self: Rc<Self>) {
        loop {
            drop(self.visit().await);
            sleep(HEARTBEAT).await;
        }
    }

    async fn accept(self: Rc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((client, _)) => drop(spawn_local(self.clone().pass_on(client))),
                Err(_) => sleep(serve::ACCEPT_RETRY).await,
            }
        }
    }

    async fn pass_on(self: Rc<Self>, mut client: UnixStream) -> io::Result<()> {
        let (uid, Self { name, user, .. }) = (client.peer_cred()?.uid(), &*self);
        if !serve::is_operator(uid) && !self.users.with_uid(uid).await.is_ok_and(|it| it.name == *user) {
            let refusal = format!("{name} is a guest that serves only {user}\ntry: a login on a member");
            return write_frame(&mut client, &Reply::Refused(refusal)).await;
        }
        let request = timeout(serve::REQUEST_LIMIT, read_frame(&mut client, MAX_REQUEST_BYTES)).await??;
        if let Request::Down { .. } = request {
            write_frame(&mut client, &Reply::Done(format!("stopped {name}"))).await?;
            self.stopped.notify_one();
            // The client takes the end of the connection for the end of the daemon.
            return std::future::pending().await;
        }
        let _place = match self.crowd.enter(uid, client.peer_cred()?.pid()) {
            Ok(place) => place,
            Err(refusal) => return write_frame(&mut client, &Reply::Refused(refusal)).await,
        };
        match self.visit().await {
            Ok(mut host) => {
                write_frame(&mut host, &request).await?;
                splice(&mut client, &mut host).await
            }
            Err(cause) => write_frame(&mut client, &Reply::Unavailable(cause)).await,
        }
    }

    async fn visit(&self) -> Result<ResumableStream, String> {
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
                    return Err("this guest was revoked".into());
                }
                Ok((Greeting::NotHere(cause), _)) => printable(&cause).to_string(),
                Err(error) => error.to_string(),
            };
            failures.push(format!("{contact} ({cause})"));
        }
        Err(format!("no member answers this guest: {}\ntry: check the network, or a VPN", failures.join("; ")))
    }

    fn remember(&self, host: Contact, mut others: Vec<Contact>) {
        let key = host.key;
        let host = others.extract_if(.., |other| other.key == key).last().unwrap_or(host);
        let contacts = [vec![host], others].concat();
        if self.contacts.replace(contacts.clone()) != contacts {
            self.store.set_note(HINTS_NOTE, &contacts).unwrap_or_else(|error| tracing::warn!("{error}"));
            self.net.set_directory(Directory { members: contacts, ..Directory::default() });
        }
    }
}
