//! What a job runs, and with what. A client hands in a [`Payload`]. Its node cuts that into blobs, and from then on only a
//! [`PayloadRef`] travels with the job.

use std::fmt;

use peerq_gossip::codec::{self, DecodeError, Unknown};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{Environment, limits};

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    Script {
        body: ByteBuf,
        arguments: Vec<ByteBuf>,
    },
    Program(Vec<ByteBuf>),
    /// Only holds its resources, for steps.
    #[default]
    Nothing,
}

/// The part of a job that only its owner and admins may see.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Payload {
    pub command: Command,
    pub inherited: Inherited,
    /// The files of `--send`, which the client has uploaded first.
    pub bundle: Option<Bundle>,
    /// The absolute path of the file that the script was read from.
    pub script_path: Option<ByteBuf>,
}

/// What a job takes over from the process that submitted it. It may hold secrets, so it is erased soon after the job.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inherited {
    pub environment: Environment,
    pub umask: u32,
    /// The soft limit, or 0 for the node's own.
    pub open_files: u64,
    /// The other soft limits that it passes on.
    pub limits: Vec<(ResourceLimit, u64)>,
    /// With this, the user's login environment on the runner lies beneath `environment`, and these folders go in front
    /// of its `PATH`.
    pub login_path: Option<ByteBuf>,
    pub unknown: Unknown,
}

/// The limits of `setrlimit` that Slurm passes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ResourceLimit {
    AddressSpace,
    Core,
    Cpu,
    Data,
    FileSize,
    LockedMemory,
    OpenFiles,
    Processes,
    Resident,
    Stack,
}

/// A BLAKE3 hash. It names a blob only among the blobs of one user.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BlobId(pub [u8; 32]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BlobRef {
    pub id: BlobId,
    pub bytes: u32,
}

/// Bytes that are no secret from whoever stores the job.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// So short that storing it apart would cost more than repeating it.
    Inline(ByteBuf),
    Stored(BlobRef),
}

/// The files of `--send`: a tar that is cut into pieces, each of which is a blob.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bundle {
    /// An encoded [`Manifest`].
    pub manifest: BlobRef,
    /// The size of all its pieces.
    pub bytes: u64,
}

/// A bundle's pieces, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub pieces: Vec<BlobRef>,
}

/// Names the parts of a [`Payload`], among the blobs of the job's owner.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PayloadRef {
    /// The encoded words of the command line, or the script's arguments.
    pub words: Content,
    pub script: Option<Content>,
    /// An encoded [`Inherited`].
    pub inherited: BlobRef,
    pub bundle: Option<Bundle>,
    /// Always inline, as a node that does not know this field would not copy its blob.
    pub script_path: Option<Box<Content>>,
    pub unknown: Unknown,
}

impl BlobRef {
    pub fn of(bytes: &[u8]) -> Self {
        Self { id: BlobId(blake3::hash(bytes).into()), bytes: bytes.len().try_into().unwrap_or(u32::MAX) }
    }
}

impl Content {
    pub fn stored(&self) -> Option<BlobRef> {
        if let Self::Stored(blob) = self { Some(*blob) } else { None }
    }

    /// `read` is asked for a stored one.
    pub fn bytes<E>(&self, read: impl FnOnce(BlobRef) -> Result<Vec<u8>, E>) -> Result<Vec<u8>, E> {
        match self {
            Self::Inline(bytes) => Ok(bytes.to_vec()),
            Self::Stored(blob) => read(*blob),
        }
    }
}

impl Default for Content {
    fn default() -> Self {
        Self::Inline(ByteBuf::new())
    }
}

impl Command {
    /// The program and its arguments, or the script's arguments.
    pub fn words(&self) -> &[ByteBuf] {
        match self {
            Self::Script { arguments, .. } | Self::Program(arguments) => arguments,
            Self::Nothing => &[],
        }
    }

    pub fn script(&self) -> Option<&[u8]> {
        if let Self::Script { body, .. } = self { Some(body) } else { None }
    }
}

impl Payload {
    /// Also returns the blobs that the reference names, apart from the bundle's.
    pub fn split(&self) -> (PayloadRef, Vec<(BlobRef, Vec<u8>)>) {
        let mut blobs = Vec::new();
        let mut store = |bytes: Vec<u8>| {
            let blob = BlobRef::of(&bytes);
            blobs.push((blob, bytes));
            blob
        };
        let inherited = store(codec::encode(&self.inherited));
        let mut content = |bytes: Vec<u8>| match bytes.len() {
            ..=limits::INLINE_BYTES => Content::Inline(bytes.into()),
            _ => Content::Stored(store(bytes)),
        };
        let words = content(codec::encode(&self.command.words()));
        let script = self.command.script().map(|body| content(body.into()));
        let script_path = self.script_path.clone().map(|path| Content::Inline(path).into());
        (PayloadRef { words, script, inherited, bundle: self.bundle, script_path, unknown: Unknown::NONE }, blobs)
    }
}

impl PayloadRef {
    /// The blobs of the command line and the script, which are kept with the job's record.
    pub fn command_blobs(&self) -> impl Iterator<Item = BlobRef> {
        self.words.stored().into_iter().chain(self.script.as_ref().and_then(Content::stored))
    }

    /// Every blob that it names itself. The manifest among them names the rest.
    pub fn blobs(&self) -> impl Iterator<Item = BlobRef> {
        self.command_blobs().chain([self.inherited]).chain(self.bundle.map(|bundle| bundle.manifest))
    }

    pub fn command<E: From<DecodeError>>(
        &self,
        mut read: impl FnMut(BlobRef) -> Result<Vec<u8>, E>,
    ) -> Result<Command, E> {
        let words: Vec<ByteBuf> = codec::decode(&self.words.bytes(&mut read)?)?;
        Ok(match &self.script {
            Some(script) => Command::Script { body: script.bytes(read)?.into(), arguments: words },
            None if words.is_empty() => Command::Nothing,
            None => Command::Program(words),
        })
    }

    pub fn script_path(&self) -> Option<ByteBuf> {
        if let Some(Content::Inline(path)) = self.script_path.as_deref() { Some(path.clone()) } else { None }
    }

    /// The reverse of [`Payload::split`].
    pub fn join<E: From<DecodeError>>(
        &self,
        mut read: impl FnMut(BlobRef) -> Result<Vec<u8>, E>,
    ) -> Result<Payload, E> {
        let inherited = codec::decode(&read(self.inherited)?)?;
        Ok(Payload { command: self.command(read)?, inherited, bundle: self.bundle, script_path: self.script_path() })
    }
}

impl fmt::Debug for Inherited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(private)")
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(private)")
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inline(bytes) => write!(f, "({} private bytes)", bytes.len()),
            Self::Stored(blob) => blob.fmt(f),
        }
    }
}

impl fmt::Display for BlobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        blake3::Hash::from(self.0).fmt(f)
    }
}

impl fmt::Debug for BlobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.8}", self.to_string())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #[test]
        fn a_payload_comes_back_whole_and_its_environment_is_never_inline(
            script in prop::option::of(vec(any::<u8>(), 0..2 * limits::INLINE_BYTES)),
            words in vec(vec(any::<u8>(), 0..limits::INLINE_BYTES).prop_map(ByteBuf::from), 0..4),
        ) {
            let command = match script {
                Some(body) => Command::Script { body: body.into(), arguments: words },
                None if words.is_empty() => Command::Nothing,
                None => Command::Program(words),
            };
            let environment = [("TOKEN", "a secret")].into_iter().collect();
            let script_path = command.script().map(|_| b"/home/ada/job.sh".to_vec().into());
            let inherited = Inherited { environment, ..Inherited::default() };
            let payload = Payload { command, inherited, bundle: None, script_path };
            let (reference, blobs) = payload.split();
            let blobs = BTreeMap::from_iter(blobs);
            prop_assert!(!codec::encode(&reference).windows(8).any(|bytes| bytes == b"a secret"));
            prop_assert_eq!(reference.join(|blob| Ok::<_, DecodeError>(blobs[&blob].clone())).unwrap(), payload);
        }
    }
}
