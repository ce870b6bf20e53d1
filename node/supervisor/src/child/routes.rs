//! Where a rank's input comes from, and where its output goes.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    io::Write,
    os::fd::{AsFd, BorrowedFd},
    os::unix::fs::OpenOptionsExt,
};

use peerq_model::Error;

use super::{lines::Lines, output::open_with_folder};
use crate::{
    error::cannot,
    protocol::Stream,
    step::{Rank, Ranks, Route},
    sys, terminal,
};

pub struct OutputPipe {
    pub pipe: File,
    pub stream: Stream,
    pub lines: Lines,
}

/// The step runner's ends of those streams that lead to the client. They never block.
#[derive(Default)]
pub struct RankPipes {
    pub stdin: Option<File>,
    pub outputs: Vec<OutputPipe>,
}

/// Opens each file once before any rank starts, since several may write to one.
pub fn prepare_files(ranks: &Ranks) -> Result<(), Error> {
    let routes = ranks.each.iter().flat_map(|rank| rank.routes.iter().enumerate());
    let files =
        routes.filter_map(|(fd, route)| if let Route::File(path) = route { Some((fd > 0, path)) } else { None });
    for (is_written, path) in files.collect::<BTreeSet<_>>() {
        let flags = if is_written && !ranks.appends { libc::O_TRUNC } else { 0 };
        open(path, is_written, flags).map_err(cannot(format_args!("open {}", sys::path(path).display())))?;
    }
    Ok(())
}

/// Returns the rank's own three streams too.
pub fn connect(ranks: &Ranks, rank: &Rank) -> io::Result<([File; 3], RankPipes)> {
    let output_pipe = |pipe: File, stream| {
        let width = (ranks.world_size - 1).to_string().len();
        let label = if ranks.label { format!("{:>width$}: ", rank.number) } else { String::new() };
        let lines = Lines::new(label, rank.terminal.is_some() || !(ranks.label || ranks.keeps_lines));
        sys::set_blocking(&pipe, false).map(|()| OutputPipe { pipe, stream, lines })
    };
    if let Some(size) = rank.terminal {
        let (ours, theirs) = terminal::open(size, nix::unistd::geteuid().as_raw())?;
        let pipes = RankPipes { stdin: Some(ours.try_clone()?), outputs: vec![output_pipe(ours, Stream::Stdout)?] };
        return Ok(([theirs.try_clone()?, theirs.try_clone()?, theirs], pipes));
    }
    let mut pipes = RankPipes::default();
    let mut stream = |route: &Route, output: Option<Stream>| match (route, output) {
        (Route::Nowhere, _) => open(b"/dev/null", output.is_some(), 0),
        (Route::File(path), _) => open(path, output.is_some(), 0),
        (Route::Client, None) => {
            let (theirs, ours) = sys::pipe()?;
            sys::set_blocking(pipes.stdin.insert(ours), false).map(|()| theirs)
        }
        (Route::Client, Some(stream)) => {
            let (ours, theirs) = sys::pipe()?;
            pipes.outputs.push(output_pipe(ours, stream)?);
            Ok(theirs)
        }
    };
    let [input, output, error] = &rank.routes;
    Ok(([stream(input, None)?, stream(output, Some(Stream::Stdout))?, stream(error, Some(Stream::Stderr))?], pipes))
}

fn open(path: &[u8], is_written: bool, flags: i32) -> io::Result<File> {
    let mut options = File::options();
    options.read(!is_written).append(is_written).create(is_written);
    options.custom_flags(flags | libc::O_NOCTTY);
    if is_written { open_with_folder(&options, sys::path(path)) } else { options.open(sys::path(path)) }
}

/// Gives each piece of a client's input to every rank that reads it.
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
