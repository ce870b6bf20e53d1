//! The signals that a step's client forwards to its ranks.

use std::{mem, ptr, sync::mpsc::Sender, thread};

use anyhow::{Context, Result};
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

use super::event::Event;

const CAUGHT: [Signal; 7] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH];

/// Turns them into events. Call it in the main thread.
pub fn catch(sender: Sender<Event>) -> Result<()> {
    let caught: SigSet = CAUGHT.into_iter().filter(|signal| !is_ignored(*signal)).collect();
    caught.thread_block()?;
    let signals = SignalFd::new(&caught)?;
    spawn(move || {
        while let Ok(Some(signal)) = signals.read_signal() {
            let has_reached_ranks = signal.ssi_code == libc::SI_QUEUE && signal.ssi_ptr == SENT_TO_ALL as u64;
            drop(sender.send(Event::Signal { number: signal.ssi_signo as i32, has_reached_ranks }));
        }
    })
    .map(drop)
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

/// The thread takes no signal, so that each goes to whichever waits for it.
pub fn spawn(task: impl FnOnce() + Send + 'static) -> Result<thread::JoinHandle<()>> {
    // It inherits the mask.
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let spawned = thread::Builder::new().spawn(task);
    before.thread_set_mask()?;
    spawned.context("cannot start a thread; the job may be at its limit on processes")
}
