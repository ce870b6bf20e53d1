//! Requests that decode, and that no `peerq` would send.

use std::{io::Write, os::unix::net::UnixStream, path::Path};

use peerq_api::{
    Client, ClientError, Frame, MAX_REQUEST_BYTES, SOCKET_NAME,
    request::{AnyRequest, GetStatus, Logs, Rerun, Submit},
};
use peerq_gossip::codec;
use peerq_model::ErrorKind;

use crate::support::{Cluster, PATIENCE, noise::Noise};

/// Decodes every item and the reply as the types that belong to the request.
fn ask(dir: &Path, request: &AnyRequest) -> Result<(), ClientError> {
    macro_rules! ask_as {
        ($($name:ident),*) => {
            match request {
                $(AnyRequest::$name(request) => Client::send(dir, request)?.receive_within(PATIENCE).map(drop),)*
            }
        };
    }
    ask_as! {
        GetStatus, ListNodes, ListGpus, ListShares, GetSettings, Doctor, ListJobs, Show, ShowDetails, GetScript, Wait, Why,
        ListTasks, Submit, GetRerun, Rerun, ChangeJobs, SignalJobs, Logs, Attach, Fetch, GetStepContext, TakeSlots,
        OpenStep, ConnectStep, Forward, GetReport, GetHistory, GetUsage, GetAudit, Invite, Down, Leave, RemoveNode, Drain,
        Set, EditRules, CheckLogin, Upload, Backup, GetUpdates, UpdateJobs, TestJob, ListCommands, ListRunning, ListTurns,
        AwaitDrained
    }
}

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
        use AnyRequest::{Attach, Down, Drain, Wait};
        let request = match noise.value() {
            // These would do as they say, or wait for a job that the noise has submitted.
            None | Some(Down(_) | Drain(_) | Wait(_) | Attach(_)) => continue,
            Some(AnyRequest::Submit(Submit { mail, .. }) | AnyRequest::Rerun(Rerun { mail, .. }))
                if mail.is_wanted() =>
            {
                continue;
            }
            Some(AnyRequest::Logs(Logs { follow: true, .. })) => continue,
            Some(request) => request,
        };
        match ask(&node.dir, &request) {
            Ok(()) => {}
            Err(ClientError::Refused(refusal)) if refusal.kind != ErrorKind::Unavailable => {}
            Err(error) => panic!("{request:?} got {error:?}"),
        }
        sent += 1;
    }
    assert_eq!(node.show(&finished)["state"], "failed");
}

#[test]
fn a_request_over_the_limit_is_refused_by_its_length_alone() {
    let cluster = Cluster::of(1);
    let mut socket = UnixStream::connect(cluster[0].dir.join("peerq.sock")).unwrap();
    socket.write_all(&(MAX_REQUEST_BYTES as u32 + 1).to_le_bytes()).unwrap();
    let reply: Frame<GetStatus> = codec::read_frame(&mut socket, 4096).unwrap();
    assert!(matches!(&reply, Err(error) if error.cause.contains("over the limit")), "{reply:?}");
}

#[test]
fn a_request_of_a_later_release_is_refused_with_a_remedy() {
    let cluster = Cluster::of(1);
    let mut socket = UnixStream::connect(cluster[0].dir.join(SOCKET_NAME)).unwrap();
    let unknown_variant = 200u32;
    codec::write_frame(&mut socket, &unknown_variant).unwrap();
    let refusal = codec::read_frame::<Frame<GetStatus>>(&mut socket, 4096).unwrap().unwrap_err();
    assert_eq!(refusal.kind, ErrorKind::Unsupported);
    assert!(refusal.remedy.unwrap().contains("release"));
}
