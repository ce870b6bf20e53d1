//! One connection as its handler sees it: what may be sent back, and what becomes of it afterwards.

use std::marker::PhantomData;

use futures::future::LocalBoxFuture;
use peerq_api::{Frame, HandsOver, Request, Response};
use peerq_model::{Error, Result};
use peerq_net::write_frame;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use crate::cluster::rpc::{Pipe, splice};

type AfterReply = Box<dyn FnOnce(UnixStream) -> LocalBoxFuture<'static, ()>>;

/// A client that has sent an `R`.
pub struct Client<R> {
    stream: UnixStream,
    after_reply: Option<AfterReply>,
    request: PhantomData<R>,
}

impl<R: Request> Client<R> {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, after_reply: None, request: PhantomData }
    }

    pub async fn send(&mut self, item: R::Item) -> Result<()> {
        write_frame(&mut self.stream, &Frame::<R>::Ok(Response::Item(item))).await.map_err(Error::failed)
    }

    /// Gives up on `work` if the client goes away first.
    pub async fn while_connected<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            result = work => Ok(result),
            _ = self.stream.read_u8() => Err(Error::unavailable("the client has disconnected")),
        }
    }

    /// What to do with the connection after the reply. It is done even if the client has gone by then.
    pub fn after_reply(&mut self, work: impl AsyncFnOnce(UnixStream) + 'static) {
        self.after_reply = Some(Box::new(|stream| Box::pin(work(stream))));
    }

    pub async fn finish(mut self, reply: Result<R::Reply>) {
        let frame: Frame<R> = reply.map(Response::Reply);
        drop(write_frame(&mut self.stream, &frame).await);
        if let Some(work) = self.after_reply {
            work(self.stream).await;
        }
    }
}

impl<R: HandsOver> Client<R> {
    pub fn hand_over(&mut self, pipe: Box<dyn Pipe>) {
        self.hand_over_after(Vec::new(), pipe);
    }

    /// `taken` is what has already been read from the pipe.
    pub fn hand_over_after(&mut self, taken: Vec<u8>, mut pipe: Box<dyn Pipe>) {
        self.after_reply(async move |mut stream| {
            if stream.write_all(&taken).await.is_ok() {
                drop(splice(&mut stream, &mut pipe).await);
            }
        });
    }
}

/// Keeps a connection open until the client closes it.
pub async fn until_closed(mut stream: UnixStream) {
    drop(stream.read_u8().await);
}
