//! Idle and slow connections do not keep real ones out.

use std::{
    io::{Read, Write},
    net::SocketAddr,
    os::unix::net::UnixStream,
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use peerq_api::MAX_REQUEST_BYTES;
use peerq_net::{Directory, Net, Secret, Ticket};
use tokio::{io::AsyncWriteExt, net::TcpSocket, runtime::Runtime};

use crate::support::{Cluster, NOBODY, has_root, until};

fn runtime() -> Runtime {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// With no second try, so that it cannot pass by outlasting the crowd.
async fn join_and_run(mut cluster: Cluster) {
    let joined = tokio::task::spawn_blocking(move || {
        cluster.add("b", &[]);
        cluster[1].run(&["run", "--on", "a", "--", "true"]).ok();
    });
    joined.await.unwrap();
}

#[test]
fn silent_connections_to_the_port_keep_no_joiner_out() {
    let cluster = Cluster::of(1);
    let port: SocketAddr = cluster[0].view_of("a")["addresses"][0].as_str().unwrap().parse().unwrap();
    runtime().block_on(async {
        let mut silent = Vec::new();
        for _ in 0..700 {
            // The joiner comes from 127.0.0.1.
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind((port.ip(), 0).into()).unwrap();
            silent.push(socket.connect(port).await.unwrap());
        }
        join_and_run(cluster).await;
    });
}

#[test]
fn a_strangers_idle_streams_keep_no_joiner_out() {
    let cluster = Cluster::of(1);
    let members = cluster[0].ticket().parse::<Ticket>().unwrap().contacts;
    runtime().block_on(async {
        let (mut strangers, mut idle) = (Vec::new(), Vec::new());
        for _ in 0..3 {
            let (net, _) = Net::start(&Secret::generate(), None).unwrap();
            net.set_directory(Directory { members: members.clone(), ..Directory::default() });
            for _ in 0..400 {
                // The node may have closed it already.
                if let Ok(mut stream) = net.caller().ask_to_join(members[0].key.id()).await {
                    drop(stream.flush().await);
                    idle.push(stream);
                }
            }
            strangers.push(net);
        }
        join_and_run(cluster).await;
    });
}

#[test]
fn one_users_idle_and_slow_clients_keep_no_other_user_out() {
    if !has_root() {
        return;
    }
    let (_, cluster) = (runtime(), Cluster::of(1));
    let node = &cluster[0];
    let connect = || UnixStream::connect(node.dir.join("peerq.sock")).unwrap();
    let mut slow: Vec<UnixStream> = (0..1024).map(|_| connect()).collect();
    slow.iter_mut().step_by(2).for_each(|it| it.write_all(&(MAX_REQUEST_BYTES as u32).to_le_bytes()).unwrap());
    let mut refusal = Vec::new();
    connect().read_to_end(&mut refusal).unwrap();
    assert!(String::from_utf8_lossy(&refusal).contains("too many clients"));

    cluster.write("large.sh", format!("true\n#{}\n", "x".repeat(1 << 20)));
    let id = node.run_as(NOBODY, &["submit", "large.sh"]).ok();
    node.run_as(NOBODY, &["wait", id.trim()]).ok();
    drop(slow);
    until("their places to be free again", || node.run(&["status"]).code == Some(0));
}
