//! What is left in one real peer, and on its disk, after very many tasks have finished.

use std::{collections::BTreeSet, mem, sync::Arc, time::Duration};

use anyhow::{Result, bail, ensure};
use peerq_gossip::{NodeKey, Now, Profile, Time, WallTime, journal::Records};
use peerq_model::{
    Array, Cause, Command, Hardware, Machine, Outcome, Payload, Request, Span, Submission, Submitted, Token, User,
};
use peerq_placement::{Effect, Input, Peer};

use crate::{bench::processes, idle_archive};

const SLOTS: u32 = 64;
const STEP: Duration = Duration::from_millis(10);
/// Long enough for the last ledger to close and retire, and for the pruning that follows.
const REST: Duration = Duration::from_secs(2 * 3600);
const REST_STEP: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    tasks: u32,
}

pub struct Remains {
    peer: Peer,
    disk: Records,
    now: Now,
    inbox: Vec<Input>,
    ended: u32,
}

pub fn main(args: Args) -> Result<()> {
    println!(
        "| {} finished tasks | Jobs still listed | Stored, MiB | Memory of the peer, MiB |\n|---|---|---|---|",
        args.tasks
    );
    for (name, is_array) in [("One array", true), ("A job each", false)] {
        let before = memory_mib();
        let mut remains = finish(args.tasks, is_array)?;
        let (jobs, stored) = (remains.jobs(), remains.stored_bytes() as f64 / f64::from(1 << 20));
        remains.disk.clear();
        println!("| {name} | {jobs} | {stored:.1} | {:.1} |", memory_mib() - before);
    }
    Ok(())
}

/// Free memory is given back first, as the daemon does every minute.
fn memory_mib() -> f64 {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and touches only memory that is already free.
    unsafe {
        nix::libc::malloc_trim(0);
    }
    processes::mib(&[std::process::id()], processes::Memory::Resident)
}

/// Runs the tasks as one array, or as a job each, at a few thousand a simulated second. Then it rests.
pub fn finish(tasks: u32, is_array: bool) -> Result<Remains> {
    let now = Now { time: Time(1), wall: WallTime(1_800_000_000_000) };
    let profile = Profile::new(NodeKey([7; 32]), "alone".into(), String::new());
    let machine = Machine { cpus: SLOTS, mem_mib: 512 << 10, ..Machine::default() };
    let hardware = Input::Hardware(Hardware { machine, cores: Vec::new() });
    let inbox = vec![hardware, Input::Supervised(BTreeSet::new()), idle_archive::loaded()];
    let peer = Peer::recover(now, 0, profile, Vec::new(), &Records::new())?;
    let mut node = Remains { peer, disk: Records::new(), now, inbox, ended: 0 };
    let array = is_array.then(|| Array { spans: vec![Span { first: 1, last: tasks, step: 1 }], max_running: None });
    let (mut jobs, mut idle_steps) = (0..if is_array { 1 } else { tasks }, 0);
    while node.ended < tasks {
        let before = node.ended;
        node.inbox.extend(jobs.by_ref().take(SLOTS as usize / 2).map(|job| submission(job, array.clone())));
        node.step(STEP)?;
        idle_steps = if node.ended == before { idle_steps + 1 } else { 0 };
        ensure!(idle_steps < 10_000, "no task starts any more, after {before}");
    }
    (0..REST.div_duration_f64(REST_STEP) as u32).try_for_each(|_| node.step(REST_STEP))?;
    Ok(node)
}

impl Remains {
    pub fn jobs(&self) -> usize {
        self.peer.gossip().state().queue.all().count()
    }

    pub fn stored_bytes(&self) -> usize {
        self.disk.iter().map(|(key, value)| key.len() + value.len()).sum()
    }

    fn step(&mut self, span: Duration) -> Result<()> {
        self.now = Now { time: self.now.time + span, wall: self.now.wall + span };
        mem::take(&mut self.inbox).into_iter().for_each(|input| self.peer.handle(self.now, input));
        let effects = self.peer.commit(self.now, |batch| {
            for (key, value) in batch.writes {
                match value {
                    Some(value) => self.disk.insert(key.clone(), value.clone()),
                    None => self.disk.remove(key),
                };
            }
            Ok(())
        });
        for effect in effects {
            match effect {
                Effect::Launch(launch) => {
                    let outcome = Outcome { exit_code: Some(0), ..Cause::Exited.into() };
                    self.inbox.extend([Input::Started(launch.claim), Input::Ended(launch.claim, outcome, None)]);
                    self.ended += 1;
                }
                Effect::Archive(task) => {
                    self.inbox
                        .extend(idle_archive::perform(self.peer.gossip().me().id(), task).map(|(_, input)| input));
                }
                Effect::Submitted(_, Submitted::Accepted { .. }) => {}
                Effect::Submitted(_, other) => bail!("a submit was not accepted: {other:?}"),
                _ => {}
            }
        }
        Ok(())
    }
}

fn submission(job: u32, array: Option<Array>) -> Input {
    let workdir = b"/home/ada/projects/experiment".to_vec().into();
    let request = Request { name: format!("experiment-{job}"), array, workdir, ..Request::default() };
    let command = Command::Program(vec![b"true".to_vec().into()]);
    let payload = Arc::new(Payload { command, ..Payload::default() }.split().0);
    Input::Submit(
        User { name: "ada".into(), uid: 1000 },
        Submission { token: Token(job.into()), request, payload }.into(),
    )
}
