//! What the threads of a step tell the main one, and the threads that wait for signals and input.

use std::{
    fs::File,
    io::Read,
    mem, ptr,
    sync::mpsc::{self, Sender},
    thread::{self, sleep},
    time::Duration,
};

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
use peerq_model::Error;
use peerq_supervisor::{
    protocol::MAX_CHUNK_BYTES,
    step::{FromRanks, SENT_TO_ALL},
    terminal::{Escape, is_in_background},
};

/// A node is named by its index in the step.
pub enum Event {
    Message(usize, FromRanks),
    Lost(usize, Error),
    OutputFailed(std::io::Error),
    Signal {
        number: i32,
        has_reached_ranks: bool,
    },
    /// `None` is the end.
    Input(Option<Vec<u8>>),
    /// The person at the terminal has typed the escape.
    Detached,
}

const CAUGHT: [Signal; 7] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH];

/// Turns the signals that go on to the ranks into events. Call it in the main thread.
pub fn catch_signals(sender: Sender<Event>) -> Result<()> {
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

/// How often a step in the background checks whether it has the terminal again. Nothing announces that.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(250);

/// Reads a step's input, no faster than its ranks take it.
/// After each piece it waits for a message on the channel that is returned.
pub fn read_input(mut input: File, is_keyboard: bool, sender: mpsc::Sender<Event>) -> Result<mpsc::Sender<()>> {
    let (more, wanted) = mpsc::channel();
    let (mut buffer, mut escape) = (vec![0; MAX_CHUNK_BYTES], Escape::default());
    spawn(move || {
        loop {
            let event = match input.read(&mut buffer) {
                Ok(count @ 1..) if is_keyboard => {
                    escape.filter(&buffer[..count]).map_or(Event::Detached, |it| Event::Input(Some(it)))
                }
                Ok(count @ 1..) => Event::Input(Some(buffer[..count].into())),
                // With TTIN blocked, a read from the background fails instead of stopping the process.
                Err(_) if is_in_background(&input) => {
                    sleep(BACKGROUND_PAUSE);
                    continue;
                }
                _ => Event::Input(None),
            };
            if sender.send(event).is_err() || wanted.recv().is_err() {
                return;
            }
        }
    })?;
    Ok(more)
}
