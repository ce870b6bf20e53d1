//! Streams the files of `--send` to the supervisor, which unpacks them as the job's user before the launch.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fmt::Display,
    io,
    pin::pin,
    rc::{Rc, Weak},
    time::Duration,
};

use futures::{Stream, StreamExt};
use peerq_model::{Cause, User};
use peerq_net::{read_frame, write_frame};
use peerq_supervisor::protocol::{Fault, FromUnpacker, MAX_STREAM_FRAME_BYTES, Open, ToUnpacker};
use tokio::{
    net::{UnixStream, unix::WriteHalf},
    sync::{Mutex, Semaphore},
    time::timeout,
};

/// Folders that are being filled at once, each of which holds a few pieces in memory. The others wait.
const MAX_STREAMS: usize = 8;
/// For the answer to whether the folder is there, which may wait for an earlier try to be cleared away.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

pub(super) struct Unpacking {
    /// The tasks of an array share a folder, so they take turns, and only the first finds it missing.
    turns: RefCell<BTreeMap<Vec<u8>, Weak<Mutex<()>>>>,
    streams: Semaphore,
}

impl Unpacking {
    pub fn new() -> Self {
        Self { turns: RefCell::default(), streams: Semaphore::new(MAX_STREAMS) }
    }

    pub async fn run(
        &self,
        connect: impl AsyncFnOnce(&Open) -> io::Result<UnixStream>,
        user: &User,
        folder: &[u8],
        pieces: impl Stream<Item = Result<Vec<u8>, Cause>>,
    ) -> Result<(), Cause> {
        let turns = self.turns_at(folder);
        let _turn = turns.lock().await;
        let unanswered = |cause: &dyn Display| Cause::NodeFault(format!("its supervisor does not answer: {cause}"));
        let open = Open::Unpack { user: user.clone(), folder: folder.to_vec().into() };
        let mut stream = connect(&open).await.map_err(|error| unanswered(&error))?;
        let (mut reader, writer) = stream.split();
        let first = timeout(ANSWER_LIMIT, read_frame(&mut reader, MAX_STREAM_FRAME_BYTES)).await;
        let mut answer = first.map_err(|error| unanswered(&error))?;
        if let Ok(FromUnpacker::Wanted) = answer {
            answer = tokio::select! {
                Err(cause) = self.feed(writer, pieces) => return Err(cause),
                answer = read_frame(&mut reader, MAX_STREAM_FRAME_BYTES) => answer,
            };
        }
        match answer {
            Ok(FromUnpacker::Done) => Ok(()),
            Ok(FromUnpacker::Failed { reason, fault: Fault::Job }) => Err(Cause::Declined(reason)),
            Ok(FromUnpacker::Failed { reason, fault: Fault::Node }) => Err(Cause::NodeFault(reason)),
            Ok(FromUnpacker::Wanted) | Err(_) => Err(Cause::Declined(format!(
                "unpacking its files in {} hung or was killed; check that its file system is responding",
                String::from_utf8_lossy(folder)
            ))),
        }
    }

    fn turns_at(&self, folder: &[u8]) -> Rc<Mutex<()>> {
        let mut all = self.turns.borrow_mut();
        all.retain(|_, turns| turns.strong_count() > 0);
        let turns = all.get(folder).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(folder.into(), Rc::downgrade(&turns));
        turns
    }

    /// A write that fails is no error here, since the answer says why.
    async fn feed(
        &self,
        mut writer: WriteHalf<'_>,
        pieces: impl Stream<Item = Result<Vec<u8>, Cause>>,
    ) -> Result<(), Cause> {
        let (_place, mut pieces) = (self.streams.acquire().await, pin!(pieces));
        while let Some(piece) = pieces.next().await {
            if write_frame(&mut writer, &ToUnpacker::Piece(piece?.into())).await.is_err() {
                return Ok(());
            }
        }
        drop(write_frame(&mut writer, &ToUnpacker::End).await);
        Ok(())
    }
}
