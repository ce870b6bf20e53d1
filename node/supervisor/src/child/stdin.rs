//! Gives each piece of a client's input to every rank that reads it.

use std::{
    fs::File,
    io::Write,
    os::fd::{AsFd, BorrowedFd},
};

use crate::sys;

#[derive(Default)]
pub struct StdinFanout {
    /// Each with how much of `piece` it has had.
    pipes: Vec<(File, usize)>,
    piece: Option<Vec<u8>>,
}

impl StdinFanout {
    pub fn extend(&mut self, pipe: Option<File>) {
        self.pipes.extend(pipe.map(|pipe| (pipe, 0)));
    }

    /// A piece that comes before the last was taken is dropped.
    pub fn offer(&mut self, piece: Vec<u8>) {
        self.piece.get_or_insert(piece);
    }

    /// The pipes that have yet to take the piece.
    pub fn pending(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let length = self.piece.as_ref().map_or(0, Vec::len);
        self.pipes.iter().filter(move |(_, had)| *had < length).map(|(pipe, _)| pipe.as_fd())
    }

    /// Once all have taken the piece, tells whether any is still open.
    pub fn feed(&mut self) -> Option<bool> {
        let piece = self.piece.as_ref()?;
        self.pipes.retain_mut(|(pipe, had)| match pipe.write(&piece[*had..]) {
            Ok(count) => {
                *had += count;
                true
            }
            Err(error) => sys::would_block(&error),
        });
        if self.pending().next().is_some() {
            return None;
        }
        self.piece = None;
        self.pipes.iter_mut().for_each(|(_, had)| *had = 0);
        Some(!self.pipes.is_empty())
    }
}
