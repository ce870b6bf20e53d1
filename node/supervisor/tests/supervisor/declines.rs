//! Launches that this node cannot serve.

use std::{
    fs,
    os::{
        fd::AsRawFd,
        unix::fs::{PermissionsExt, symlink},
    },
};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use peerq_supervisor::protocol::*;

use crate::{harness::*, reading::read_all};

#[track_caller]
fn check_reason(outcome: Outcome, expected: &str) {
    let Outcome::Declined { reason, fault: Fault::Job } = &outcome else { panic!("{outcome:?}") };
    assert!(reason.contains(expected), "{reason}");
}

/// The launch is declined with that reason, and an earlier attempt's output is untouched.
#[track_caller]
fn check(node: &mut Node, change: impl FnOnce(&mut Launch), expected: &str) {
    let mut job = node.job("echo ran");
    let path = node.output_path(job.run);
    fs::write(&path, "earlier").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).unwrap();
    change(&mut job);
    let (ending, output) = node.finish(job);
    check_reason(ending.outcome, expected);
    assert_eq!((output.as_str(), ending.usage, ending.withheld), ("earlier", Usage::default(), None));
}

#[test]
fn what_is_missing_is_named_before_the_output_is_touched() {
    let node = &mut Node::start();
    fs::write(node.work.join("data"), "").unwrap();
    node.write_program("orphan", "#!/no/such/python\n");
    let command = |word: &'static str| move |job: &mut Launch| (job.script, job.argv) = (None, vec![bytes(word)]);
    let script = |body: &'static str| move |job: &mut Launch| job.script = Some(ByteBuf::from(body));
    check(node, |job| job.workdir = bytes("/no/such"), "working folder /no/such: No such file");
    check(node, |job| job.workdir = bytes("tmp"), "not absolute");
    check(node, |job| job.script = None, "no command");
    check(node, command("no-such"), "command no-such is not on the job's PATH");
    check(node, command("./data"), "command ./data is not executable");
    check(node, command("/tmp"), "command /tmp is not executable");
    check(node, command("./orphan"), "interpreter /no/such/python does not exist");
    check(node, script("#!/no/such\n"), "interpreter /no/such does not exist");
    check(node, script("#!/usr/bin/env no-such\n"), "interpreter no-such is not on the job's PATH");
    check(node, script("#!/bin/sh\r\n"), "Windows line endings");
    check(node, |job| job.argv = vec![bytes("a\0b")], "NUL");
    check(node, |job| job.argv = vec![bytes("a".repeat(4 << 20))], "over the limit");
    check(node, |job| job.output.as_mut().unwrap().path = bytes("/dev/null/out"), "output file /dev/null/out");
}

#[test]
fn a_user_must_exist_here_and_gains_nothing_from_root() {
    if lacks_root() {
        return;
    }
    let node = &mut Node::start();
    check(node, |job| job.user.name = "no-such-user".into(), "user no-such-user is unknown here");
    check(node, |job| job.user.uid = 4321, "has uid 0 here, not 4321");
    let closed = node.dir.clone();
    check(node, |job| (job.user, job.workdir) = (user(NOBODY), bytes(closed)), "Permission denied");

    let (secret, link) = (node.work.join("secret"), node.work.join("link"));
    fs::write(&secret, "root's").unwrap();
    symlink(&secret, &link).unwrap();
    check(node, |job| (job.user, job.output.as_mut().unwrap().path) = (user(NOBODY), bytes(link)), "Permission denied");
    assert_eq!(fs::read_to_string(secret).unwrap(), "root's");
}

#[test]
fn a_hung_mount_declines_its_jobs_and_holds_up_no_other() {
    let fuse = fs::File::options().read(true).write(true).open("/dev/fuse");
    if lacks_private_mounts() || lacks(fuse.is_ok(), "/dev/fuse") {
        return;
    }
    // Nobody answers for this file system.
    let (fuse, mut node) = (fuse.unwrap(), Node::start());
    let hung = node.work.join("hung");
    fs::create_dir(&hung).unwrap();
    // Its output is opened before the mount hides it, so only the reading of its tail hangs.
    let output = Some(Output { path: bytes(hung.join("log")), ..Output::default() });
    let failing = Launch { output, ..node.job("echo lost; until [ -e go ]; do sleep 0.01; done; exit 1") };
    let (failing, _) = node.begin(failing);
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", fuse.as_raw_fd());
    mount(Some("hung"), &hung, Some("fuse"), MsFlags::empty(), Some(options.as_str())).unwrap();

    let file = hung.join("file");
    let output = Some(Output { path: bytes(&file), ..Output::default() });
    let jobs = [
        (Launch { workdir: bytes(&file), ..node.job("") }, "entering the working folder"),
        (node.command(&[file.to_str().unwrap()]), "loading the command hung for 10 s"),
        (Launch { output, ..node.job("") }, "opening the output file"),
    ];
    let runs = jobs.map(|(job, reason)| (node.launch(job), reason));
    let reading = node.open(&Open::Read { user: user(0), path: bytes(&file), offset: 0, follow: None });
    let mut unpacking = node.open(&Open::Unpack { user: user(0), folder: bytes(&file) });
    let job = node.job(": >go; echo fine");
    assert_eq!(node.output_of(job), "fine\n");
    assert!(runs.iter().all(|(run, _)| !node.has_ended(*run)));
    let ending = node.ending(failing);
    assert_eq!((ending.outcome, ending.tail.len()), (exited(1), 0));

    for (run, reason) in runs {
        check_reason(node.ending(run).outcome, reason);
    }
    assert!(read_all(reading).unwrap_err().contains("hung for 10 s"));
    assert_eq!(std::io::Read::read(&mut unpacking, &mut [0]).unwrap(), 0);
    umount2(&hung, MntFlags::MNT_DETACH).unwrap();
}

#[test]
fn a_hung_user_lookup_declines_its_job() {
    if lacks_private_mounts() {
        return;
    }
    let mut node = Node::start();
    let (job, fifo) = (node.job(""), node.work.join("passwd"));
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    mount(Some(&fifo), "/etc/passwd", None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    let outcome = node.finish(job).0.outcome;
    umount2("/etc/passwd", MntFlags::MNT_DETACH).unwrap();
    check_reason(outcome, "looking up user root hung for 10 s");
}
