//! Reads a step's input, no faster than its ranks take it.

use std::{fs::File, io::Read, sync::mpsc, thread::sleep, time::Duration};

use anyhow::Result;
use peerq_supervisor::{
    protocol::MAX_CHUNK_BYTES,
    terminal::{Escape, is_in_background},
};

use super::{event::Event, signals::spawn};

/// How often a step in the background checks whether it has the terminal again. Nothing announces that.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(250);

/// After each piece it waits for a message on the channel that is returned.
pub fn read(mut input: File, is_keyboard: bool, sender: mpsc::Sender<Event>) -> Result<mpsc::Sender<()>> {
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
