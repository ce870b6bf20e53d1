//! `peerq forward`. The test's own listener stands for the job's server, since all nodes share this machine.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    thread,
};

use crate::support::{AWAIT_GO, Cluster, NOBODY, Outcome, has_root};

/// Returns its port.
fn echo_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let echo = |stream: TcpStream| drop(thread::spawn(move || io::copy(&mut &stream, &mut &stream)));
    thread::spawn(move || listener.incoming().flatten().for_each(echo));
    port.to_string()
}

fn forward(cluster: &Cluster, uid: Option<u32>, port: &str) -> (Child, SocketAddr) {
    let submit = ["submit", "--on", "b", "--", "sh", "-c", &format!("echo >up{port}; {AWAIT_GO}")];
    let id = Outcome::of(&mut cluster[0].command_as(uid, &submit)).ok();
    cluster.await_line(&format!("up{port}"));
    let mut command = cluster[0].command_as(uid, &["forward", id.trim(), port]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    (child, line.trim().trim_start_matches("http://").trim_end_matches('/').parse().unwrap())
}

fn exchange(address: SocketAddr, sent: &[u8]) -> Vec<u8> {
    let (stream, mut received) = (TcpStream::connect(address).unwrap(), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(sent).and_then(|()| stream.shutdown(Shutdown::Write)));
        drop((&stream).read_to_end(&mut received));
    });
    received
}

#[test]
fn connections_cross_nodes_whole_until_the_job_ends() {
    let cluster = Cluster::of(2);
    let (client, address) = forward(&cluster, None, &echo_server());
    thread::scope(|scope| {
        for seed in 1..5u32 {
            let sent: Vec<u8> = (0..600_000u32).map(|index| (index * seed / 7) as u8).collect();
            scope.spawn(move || assert!(exchange(address, &sent) == sent));
        }
    });
    cluster.write("go", "");
    let outcome = Outcome::of_child(client);
    assert!(outcome.code == Some(0) && outcome.err.contains("has ended, as completed"), "{}", outcome.err);
    cluster[0].run(&["forward", "11", "70000"]).refused("1 to 65535");
}

#[test]
fn neither_end_is_open_to_another_user() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(2);
    let (client, address) = forward(&cluster, Some(NOBODY), &echo_server());
    assert_eq!(exchange(address, b"root"), b"");
    let mut owner = Command::new("bash");
    owner.uid(NOBODY).args(["-c", &format!("cat </dev/tcp/127.0.0.1/{}", address.port())]).current_dir("/");
    assert_eq!(Outcome::of(&mut owner).out, "");
    cluster.write("go", "");
    let said = Outcome::of_child(client).err;
    assert!(said.contains("from another user of this machine (uid 0)") && said.contains("is not nobody's"), "{said}");
}
