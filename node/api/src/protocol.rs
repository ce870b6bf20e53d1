//! How a node's Unix socket is spoken to. A connection carries one [`Request`], any number of items, and one reply.
//!
//! Every frame from the node is a `Result`, so a refusal reads the same whatever was asked.

use peerq_model::{Result, limits};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// Room for the longest list of changes, which is larger than any submit.
pub const MAX_REQUEST_BYTES: usize = (13 << 20) + (256 << 10);
const _: () = assert!(limits::SCRIPT_BYTES + 2 * limits::ARGUMENT_BYTES < MAX_REQUEST_BYTES);

pub trait Request {
    /// What the node may send any number of before its reply.
    type Item: Serialize + DeserializeOwned;
    type Reply: Serialize + DeserializeOwned;

    /// The frame that the node reads as an [`AnyRequest`](crate::request::AnyRequest).
    fn frame(&self) -> Vec<u8>;
}

/// A request after whose reply the connection is a plain byte stream to somewhere else.
pub trait HandsOver: Request {}

#[derive(Debug, Serialize, Deserialize)]
pub enum Response<Item, Reply> {
    Item(Item),
    Reply(Reply),
}

/// What the node writes in answer to `R`.
pub type Frame<R> = Result<Response<<R as Request>::Item, <R as Request>::Reply>>;

/// The item of a request that has only a reply.
#[derive(Debug, Serialize, Deserialize)]
pub enum NoItems {}

/// Makes a struct of each `Name { fields } streams Item => Reply;`, and the enum of them that goes over the socket.
macro_rules! requests {
    (@item) => { $crate::protocol::NoItems };
    (@item $item:ty) => { $item };
    (@struct $(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Serialize, Deserialize)]
        pub struct $name;
    };
    (@struct $(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $field:ident: $type:ty),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Debug, Serialize, Deserialize)]
        pub struct $name { $($(#[$note])* pub $field: $type),* }
    };
    ($($(#[$doc:meta])* $name:ident $({ $($fields:tt)* })? $(streams $item:ty)? => $reply:ty;)*) => {
        $(requests!(@struct $(#[$doc])* $name $({ $($fields)* })?);)*

        #[derive(Debug, Serialize, Deserialize)]
        pub enum AnyRequest {
            $($name($name),)*
        }

        /// Encodes as `AnyRequest` does, without a copy of a large request.
        #[derive(Serialize)]
        enum Borrowed<'a> {
            $($name(&'a $name),)*
        }

        $(impl $crate::protocol::Request for $name {
            type Item = requests!(@item $($item)?);
            type Reply = $reply;

            fn frame(&self) -> Vec<u8> {
                peerq_gossip::codec::frame(&Borrowed::$name(self))
            }
        })*
    };
}

pub(crate) use requests;
