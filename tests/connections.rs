//! Commands between nodes whose links are dropped, slow or behind NAT, on real networks.

use std::{
    cell::Cell,
    collections::BTreeSet,
    fs::{self, File, Permissions},
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::{Child, Command, Stdio},
    thread,
};

use anyhow::Result;
use nix::{
    sched::{CloneFlags, setns},
    unistd::Pid,
};
use peerq_chaos::real::lab::{Client, Lab, Role, until};
use rand::{RngCore, SeedableRng, rngs::StdRng};

use crate::{
    lab_life::{in_a_lab, in_a_lab_of},
    support::{AWAIT_GO, BINARY, Outcome, PATIENCE},
};

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    StdRng::seed_from_u64(1).fill_bytes(&mut bytes);
    bytes
}

/// Returns the id of a job that has printed `hello`, and runs until the file `go` exists.
fn start_job(lab: &Lab, client: &Client, runner: &str, then: &str) -> Result<String> {
    let shell = format!("trap 'echo > signalled' USR1; echo hello; echo > started; {AWAIT_GO}; {then}");
    let id = client.ask(&["submit", "--on", runner, "--", "sh", "-c", &shell])?.trim().to_string();
    await_file(lab, "started")?;
    until("the job to be seen running", || Ok(client.json(&["show", &id])?["state"] == "running"))?;
    Ok(id)
}

fn await_file(lab: &Lab, name: &str) -> Result<()> {
    until(name, || Ok(fs::metadata(lab.witness.dir.join(name))?.len() > 0))
}

/// A machine's established connections, each with its two ends and how often it has resent in vain.
fn connections(daemon: Pid) -> Result<Vec<(String, String, u32)>> {
    let table = fs::read_to_string(format!("/proc/{daemon}/net/tcp"))?;
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace())).filter(|row| row[3] == "01");
    rows.map(|row| Ok((row[1].into(), row[2].into(), u32::from_str_radix(row[6], 16)?))).collect()
}

fn every_command_reaches_c(lab: &Lab, a: &Client) -> Result<()> {
    assert_eq!(a.ask(&["run", "--on", "c", "--", "printenv", "PEERQ_NODE"])?, "c\n");
    let (aimed, mut srun) = (a.command(&[]), Command::new(BINARY));
    srun.arg0("srun").envs(aimed.get_envs().filter_map(|(name, value)| Some((name, value?))));
    srun.args(["-w", "c", "printenv", "PEERQ_NODE"]).current_dir(&lab.witness.dir).stdin(Stdio::null());
    assert_eq!(Outcome::of(&mut srun).ok(), "c\n");
    let id = start_job(lab, a, "c", "true")?;
    assert_eq!(a.ask(&["logs", &id])?, "hello\n");
    assert_eq!(a.ask(&["exec", &id, "--", "printenv", "PEERQ_NODE"])?, "c\n");
    a.ask(&["fetch", &id, "started", "--into", "fetched"])?;
    await_file(lab, "fetched/started")?;
    a.ask(&["signal", "USR1", &id])?;
    await_file(lab, "signalled")?;
    // A node tries the port of whoever asks. So this shows that c knows its caller, and does not take the relay for it.
    let doctor = Outcome::of(&mut a.command(&["doctor"])).out;
    assert!(doctor.contains("c cannot connect") && doctor.contains("all answer"), "{doctor}");
    fs::write(lab.witness.dir.join("go"), "")?;
    a.ask(&["wait", &id])?;
    for command in [&["history"][..], &["report", &id]] {
        let answer = Outcome::of(&mut a.command(command));
        assert!(answer.code == Some(0) && answer.err.is_empty() && answer.out.contains(&id), "{answer:?}");
    }
    Ok(())
}

#[test]
fn every_command_goes_round_a_dropped_link() {
    in_a_lab_of(3, |lab, nodes| {
        let _cut = lab.switch.drop_link(0, 2)?;
        every_command_reaches_c(lab, &nodes[0])
    });
}

#[test]
fn every_command_works_between_two_nodes_behind_nat() {
    let hide = |lab: &mut Lab| drop(lab.switch.hide_behind_nat(&[1, 2]).unwrap());
    in_a_lab(3, hide, |lab, nodes| every_command_reaches_c(lab, &nodes[1]));
}

/// Starts `run`, `exec`, `logs -f` and `fetch` to `c`, calls `cut` while each is in the middle, and checks every byte.
fn streams_outlive(lab: &mut Lab, client: &Client, cut: impl FnOnce(&mut Lab) -> Result<()>) -> Result<()> {
    let (work, file) = (lab.witness.dir.clone(), noise(12 << 20));
    fs::set_permissions(&work, Permissions::from_mode(0o777))?;
    fs::write(work.join("file"), &file)?;
    // The job's end would end the step.
    let id = start_job(lab, client, "c", "seq 200000; until [ -e said ]; do sleep 0.1; done")?;
    let shell = format!("echo hello; {AWAIT_GO}; seq 200000");
    let commands = [
        &["run", "--on", "c", "--", "sh", "-c", &shell][..],
        &["exec", &id, "--", "sh", "-c", &shell],
        &["logs", "-f", &id],
    ];
    let mut clients = Vec::new();
    for command in commands {
        let output = File::create(work.join(command[0]))?;
        clients.push(client.command(command).stdout(output).stderr(Stdio::piped()).spawn()?);
        await_file(lab, command[0])?;
    }
    // So that the fetch is still under way at the cut.
    lab.machines.iter().try_for_each(|machine| machine.limit_bandwidth(Some(8000)))?;
    clients.push(client.command(&["fetch", &id, "file", "--into", "here"]).stderr(Stdio::piped()).spawn()?);
    until("the fetch to begin", || Ok(fs::read_dir(work.join("here"))?.count() > 0))?;
    cut(lab)?;
    assert!(!work.join("here/file").exists(), "the fetch was over before the cut");
    lab.machines.iter().try_for_each(|machine| machine.limit_bandwidth(None))?;
    fs::write(work.join("go"), "")?;
    Outcome::of_child(clients.remove(1)).ok();
    fs::write(work.join("said"), "")?;
    clients.into_iter().for_each(|client| drop(Outcome::of_child(client).ok()));
    let expected = (1..=200_000).fold(String::from("hello\n"), |text, line| text + &format!("{line}\n"));
    for name in ["run", "exec", "logs"] {
        assert!(fs::read_to_string(work.join(name))? == expected, "the output of {name} differs");
    }
    assert!(fs::read(work.join("here/file"))? == file);
    Ok(())
}

#[test]
fn streams_go_on_whole_when_their_link_is_dropped() {
    in_a_lab_of(3, |lab, nodes| streams_outlive(lab, &nodes[0], |lab| lab.switch.drop_link(0, 2).map(drop)));
}

#[test]
fn streams_go_on_whole_when_their_relay_is_cut_off() {
    in_a_lab_of(4, |lab, nodes| {
        let (_direct, spare) = (lab.switch.drop_link(0, 2)?, lab.switch.drop_link(0, 3)?);
        streams_outlive(lab, &nodes[0], |lab| {
            lab.switch.heal(spare)?;
            lab.switch.drop_link(1, 2).map(drop)
        })
    });
}

#[test]
fn a_guests_streams_go_on_whole_when_the_link_to_its_host_is_dropped() {
    let laptop = Cell::new(None);
    in_a_lab(
        4,
        |lab| laptop.set(lab.machines.pop()),
        |lab, nodes| {
            let mut laptop = laptop.take().unwrap();
            laptop.options = vec!["--join".into(), nodes[0].ask(&["invite", "--user", "nobody"])?.trim().into()];
            laptop.boot()?;
            laptop.await_answer()?;
            let client = laptop.client.clone();
            until("the guest to be known", || Ok(nodes[1].json(&["set"])?["guests"]["d"] == "nobody"))?;
            lab.machines.push(laptop);
            streams_outlive(lab, &client, |lab| lab.switch.drop_link(3, 0).map(drop))
        },
    );
}

/// Forwards to an echo server on `c`, and returns a connection that has been seen to work.
fn forward_to_c(lab: &Lab, a: &Client) -> Result<(Child, TcpStream)> {
    let network = File::open(format!("/proc/{}/ns/net", lab[2].pid(Role::Daemon)?))?;
    let listen = move || setns(network, CloneFlags::CLONE_NEWNET).map(|()| TcpListener::bind("127.0.0.1:8888"));
    let server = thread::spawn(listen).join().unwrap()??;
    thread::spawn(move || server.accept().and_then(|(stream, _)| io::copy(&mut &stream, &mut &stream)));
    Outcome::of(Command::new("ip").args(["link", "set", "lo", "up"])).ok();
    let id = start_job(lab, a, "c", "true")?;
    let mut client = a.command(&["forward", &id, "8888"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    BufReader::new(client.stdout.as_mut().unwrap()).read_line(&mut String::new())?;
    let mut stream = TcpStream::connect("127.0.0.1:8888")?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"ping")?;
    stream.read_exact(&mut [0; 4])?;
    Ok((client, stream))
}

fn end_forwarding(work: &Path, client: Child) -> Result<String> {
    fs::write(work.join("go"), "")?;
    Ok(Outcome::of_child(client).err)
}

#[test]
fn a_forwarded_connection_goes_on_whole_when_its_link_is_dropped() {
    in_a_lab_of(3, |lab, nodes| {
        let (client, stream) = forward_to_c(lab, &nodes[0])?;
        let (sent, mut received) = (noise(8 << 20), vec![0; 1 << 20]);
        thread::scope(|scope| {
            scope.spawn(|| (&stream).write_all(&sent).and_then(|()| stream.shutdown(Shutdown::Write)));
            (&stream).read_exact(&mut received)?;
            let _cut = lab.switch.drop_link(0, 2)?;
            anyhow::Ok((&stream).read_to_end(&mut received)?)
        })?;
        assert!(received == sent, "{} of {} bytes came back", received.len(), sent.len());
        end_forwarding(&lab.witness.dir, client).map(drop)
    });
}

#[test]
fn a_forwarded_connection_that_cannot_go_on_is_reset_and_not_ended() {
    in_a_lab_of(3, |lab, nodes| {
        let (client, mut stream) = forward_to_c(lab, &nodes[0])?;
        lab[2].kill(Role::Daemon)?;
        assert_eq!(stream.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
        lab[2].start_daemon()?;
        assert!(end_forwarding(&lab.witness.dir, client)?.contains("connection was reset"));
        Ok(())
    });
}

#[test]
fn a_slow_link_carries_a_large_file_and_a_large_script_on_the_connection_that_it_had() {
    in_a_lab_of(2, |lab, nodes| {
        let (work, file, daemon) = (&lab.witness.dir, noise(600 << 10), lab[0].pid(Role::Daemon)?);
        let ends = || anyhow::Ok(BTreeSet::from_iter(connections(daemon)?.into_iter().map(|it| (it.0, it.1))));
        fs::write(work.join("file"), &file)?;
        fs::write(work.join("large.sh"), format!("#!/bin/sh\n#{}\n", "x".repeat(300 << 10)))?;
        let id = start_job(lab, &nodes[0], "b", "true")?;
        let before = ends()?;
        lab[0].limit_bandwidth(Some(500))?;
        // Its copy travels to `a` as one message.
        nodes[1].ask(&["submit", "--hold", "large.sh"])?;
        nodes[0].ask(&["fetch", &id, "file", "--into", "here"])?;
        assert!(fs::read(work.join("here/file"))? == file);
        assert!(!before.is_disjoint(&ends()?), "every connection was replaced");
        Ok(())
    });
}

/// Past 17 nodes, most connections join nodes that do not ping each other.
#[test]
fn a_large_cluster_keeps_no_dead_connection_through_a_partition_and_finds_a_relay() {
    const SIZE: usize = 24;
    /// TCP would now wait 25 s before it tried again, however soon the partition healed.
    const LONG_BACK_OFF: u32 = 7;
    in_a_lab_of(SIZE, |lab, nodes| {
        let everywhere = ["submit", "--nodes", "24", "--", "true"];
        let finish = |id: String| nodes[0].await_ending(id.trim().parse()?).map(|it| assert_eq!(it, "completed"));
        let places = Vec::from_iter(0..SIZE);
        let (near, far) = places.split_at(SIZE - 2);
        let daemons = near.iter().map(|&place| lab[place].pid(Role::Daemon)).collect::<Result<Vec<_>>>()?;
        finish(nodes[0].ask(&everywhere)?)?;

        let cut = lab.switch.part(near, far)?;
        let waiting = nodes[0].ask(&everywhere)?;
        // The kernel prints the last byte of an address first.
        let is_far = |address: &str| far.iter().any(|place| address.starts_with(&format!("{:02X}", place + 1)));
        until("the dead connections to be closed", || {
            let all = daemons.iter().map(|&daemon| connections(daemon)).collect::<Result<Vec<_>>>()?;
            let dead = Vec::from_iter(all.into_iter().flatten().filter(|(_, remote, _)| is_far(remote)));
            assert!(dead.iter().all(|(.., resent)| *resent < LONG_BACK_OFF), "{dead:?}");
            Ok(dead.is_empty())
        })?;
        lab.switch.heal(cut)?;
        finish(waiting)?;

        let _nat = lab.switch.hide_behind_nat(far)?;
        let _cut = lab.switch.drop_link(far[0], far[1])?;
        let runner = &nodes[far[1]].name;
        let output = nodes[far[0]].ask(&["run", "--on", runner, "--", "printenv", "PEERQ_NODE"])?;
        assert_eq!(output.trim(), runner);
        Ok(())
    });
}
