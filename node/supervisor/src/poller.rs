//! Epoll, with descriptors that leave it when they are dropped.

use std::{
    cell::RefCell,
    collections::HashMap,
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    rc::Rc,
};

use nix::{
    errno::Errno,
    sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
};

use crate::{
    protocol::{RunId, StepKey},
    sys::{self, Pid},
};

pub const READ: EpollFlags = EpollFlags::EPOLLIN;
pub const WRITE: EpollFlags = EpollFlags::EPOLLOUT;
pub const HANGUP: EpollFlags = EpollFlags::EPOLLRDHUP;
pub const NOTHING: EpollFlags = EpollFlags::empty();

/// Which handler a descriptor wakes. Every handler copes with being woken for nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token {
    Listener,
    Signals,
    Timer,
    StateDir,
    NewConnection(u64),
    Control,
    Run(RunId),
    Relay(RunId),
    Step(StepKey),
    Reader(Pid),
}

#[derive(Clone)]
pub struct Poller(Rc<(Epoll, RefCell<HashMap<RawFd, Token>>)>);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Rc::new((Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, RefCell::default()))))
    }

    pub fn watch(&self, fd: impl Into<OwnedFd>, token: Token, interest: EpollFlags) -> io::Result<Watched> {
        let mut watched = Watched { file: fd.into().into(), poller: self.clone(), interest: NOTHING };
        watched.set_token(token);
        watched.want(interest)?;
        Ok(watched)
    }

    /// Watches the end of a pipe, which from then on never blocks.
    pub fn watch_pipe(&self, end: File, token: Token, interest: EpollFlags) -> io::Result<Watched> {
        sys::set_blocking(&end, false)?;
        self.watch(end, token, interest)
    }

    pub fn wait(&self) -> io::Result<Vec<Token>> {
        let (epoll, tokens) = &*self.0;
        let mut events = [EpollEvent::empty(); 64];
        let count = match epoll.wait(&mut events, EpollTimeout::NONE) {
            Err(Errno::EINTR) => 0,
            other => other?,
        };
        let tokens = tokens.borrow();
        Ok(events[..count].iter().filter_map(|event| tokens.get(&(event.data() as RawFd)).copied()).collect())
    }
}

pub struct Watched {
    pub file: File,
    poller: Poller,
    interest: EpollFlags,
}

impl Watched {
    pub fn set_token(&self, token: Token) {
        self.poller.0.1.borrow_mut().insert(self.file.as_raw_fd(), token);
    }

    /// With no interest the descriptor leaves epoll, which would otherwise go on reporting a hangup.
    pub fn want(&mut self, interest: EpollFlags) -> io::Result<()> {
        let epoll = &self.poller.0.0;
        let mut event = EpollEvent::new(interest, self.file.as_raw_fd() as u64);
        if interest == self.interest {
            return Ok(());
        } else if interest == NOTHING {
            epoll.delete(&self.file)?;
        } else if self.interest == NOTHING {
            epoll.add(&self.file, event)?;
        } else {
            epoll.modify(&self.file, &mut event)?;
        }
        self.interest = interest;
        Ok(())
    }
}

impl Drop for Watched {
    /// Closing is not enough: a child that was just forked still holds a copy.
    fn drop(&mut self) {
        let _ = self.want(NOTHING);
        self.poller.0.1.borrow_mut().remove(&self.file.as_raw_fd());
    }
}
