//! The signals that a step's client forwards to its ranks.

use std::{mem, ptr, sync::mpsc::Sender};

use anyhow::Result;
use nix::{
    libc,
    sys::{
        signal::{
            SigSet, SigmaskHow,
            Signal::{self, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH},
        },
        signalfd::SignalFd,
    },
};
use peerq_supervisor::step::SENT_TO_ALL;

use super::{News, spawn};

const CAUGHT: [Signal; 7] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH];

/// Turns them into news. Call it in the main thread.
pub fn catch(tell: Sender<News>) -> Result<()> {
    let caught: SigSet = CAUGHT.into_iter().filter(|signal| !is_ignored(*signal)).collect();
    caught.thread_block()?;
    let signals = SignalFd::new(&caught)?;
    spawn(move || {
        while let Ok(Some(signal)) = signals.read_signal() {
            let has_reached_ranks = signal.ssi_code == libc::SI_QUEUE && signal.ssi_ptr == SENT_TO_ALL as u64;
            drop(tell.send(News::Signal { number: signal.ssi_signo as i32, has_reached_ranks }));
        }
    })
    .map(drop)
}

/// A thread that `start` starts inherits the mask.
pub fn with_all_blocked<T>(start: impl FnOnce() -> T) -> nix::Result<T> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let started = start();
    before.thread_set_mask().map(|()| started)
}

/// What `nohup` ignores stays ignored.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and with no new action this only reads the present one.
    unsafe {
        let mut present: libc::sigaction = mem::zeroed();
        libc::sigaction(signal as i32, ptr::null(), &mut present);
        present.sa_sigaction == libc::SIG_IGN
    }
}
