//! Requests that decode, and that no `peerq` would send.

use std::{io::Write, os::unix::net::UnixStream};

use peerq_api::{Client, ClientError, MAX_REQUEST_BYTES, Reply, Request};
use peerq_gossip::codec;

use crate::support::{Cluster, PATIENCE, noise::Noise};

#[test]
fn every_senseless_request_gets_an_answer() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let finished = node.submit(&["--array", "0-3"], "false");
    node.finished(&finished);
    // So that no command that the noise spells is ever run.
    node.run(&["drain"]).ok();
    let (mut noise, mut sent) = (Noise::new(), 0);
    while sent < 500 {
        use Request::*;
        let request = match noise.value() {
            // These would do as they say, or wait for a job that the noise has submitted.
            None | Some(Down { .. } | Drain(..) | Wait(_) | Tether(_) | Attach { .. }) => continue,
            Some(Submit(_, mail)) if mail.is_wanted() => continue,
            Some(Logs { follow: true, .. } | Task { waits: true, .. }) => continue,
            Some(request) => request,
        };
        let answer = Client::send(&node.dir, &request).unwrap().receive_within(PATIENCE);
        assert!(matches!(answer, Ok(_) | Err(ClientError::Refused(_))), "{request:?} got {answer:?}");
        sent += 1;
    }
    assert_eq!(node.show(&finished)["state"], "failed");
}

#[test]
fn a_request_over_the_limit_is_refused_by_its_length_alone() {
    let cluster = Cluster::of(1);
    let mut socket = UnixStream::connect(cluster[0].dir.join("peerq.sock")).unwrap();
    socket.write_all(&(MAX_REQUEST_BYTES as u32 + 1).to_le_bytes()).unwrap();
    let reply = codec::read_frame(&mut socket, 4096).unwrap();
    assert!(matches!(&reply, Reply::Refused(cause) if cause.contains("over the limit")), "{reply:?}");
}
