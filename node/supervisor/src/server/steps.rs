//! The loop's account of steps: it starts their step runners, and relays between each and its client.

use std::{collections::HashMap, io};

use super::{
    Server, World,
    run::{Phase, Run},
};
use crate::{
    child::job::Job,
    fence::Fence,
    link::Link,
    poller::Token,
    protocol::{Event, FromJob, Micros, RunId},
    relay::Relay,
    step::{MAX_STEPS, MAX_STEPS_PER_RUN, PATIENCE, StepKey},
    sys::{self, Pid},
};

/// Each step runner and its relay. Dropping the relay closes the step runner's input, upon which it ends its ranks.
#[derive(Default)]
pub struct Steps(HashMap<StepKey, (Pid, Relay)>);

impl Steps {
    pub fn pump(&mut self, key: StepKey) {
        if let Some((_, relay)) = self.0.get_mut(&key) {
            relay.pump();
        }
    }

    pub fn end(&mut self, key: StepKey) {
        self.0.remove(&key);
    }

    pub fn next_wake(&self) -> Option<Micros> {
        self.0.values().filter_map(|(_, relay)| patience_ends(relay)).min()
    }

    /// A client cannot connect again while it is frozen.
    pub fn wait_afresh(&mut self, run: RunId) {
        for (_, (_, relay)) in self.0.iter_mut().filter(|(key, _)| key.run == run) {
            relay.alone_since = relay.alone_since.map(|_| sys::now());
        }
    }
}

fn patience_ends(relay: &Relay) -> Option<Micros> {
    relay.alone_since.map(|since| sys::after(since, PATIENCE))
}

impl Server {
    pub(super) fn open_step(&mut self, link: Link, key: StepKey, is_new: bool) {
        let refusal = match self.runs.get_mut(&key.run) {
            _ if self.world.steps.0.contains_key(&key) => None,
            Some(run) if run.launch.user.uid != key.uid => Some(format!(
                "permission denied: the job belongs to {}, and only its owner may start a step",
                run.launch.user.name
            )),
            _ if !is_new => Some("its ranks were ended while they could not be reached".into()),
            Some(run) if !run.is_live() => Some("the job has ended there".into()),
            Some(run) if run.started && run.may_run() => run.start_step(&mut self.world, key).err(),
            // Its launch may still be on its way. With no answer, the client comes again.
            _ => return,
        };
        if let Some(reason) = refusal {
            return link.close_with(&FromJob::Refused(reason));
        }
        if let Some((_, relay)) = self.world.steps.0.get_mut(&key) {
            link.socket.wake(Token::Step(key));
            relay.attach(link);
            relay.pump();
        }
    }

    pub(super) fn end_deserted_steps(&mut self, now: Micros) {
        self.world.steps.0.retain(|key, (_, relay)| {
            if patience_ends(relay).is_none_or(|time| now < time) {
                return true;
            }
            relay.alone_since = Some(now);
            self.runs.get(&key.run).is_some_and(|run| run.is_live() && !run.may_run())
        });
    }
}

impl Run {
    fn start_step(&mut self, world: &mut World, key: StepKey) -> Result<(), String> {
        if self.step_runners.len() >= MAX_STEPS_PER_RUN || world.steps.0.len() >= MAX_STEPS {
            return Err(format!(
                "too many steps are running (a node allows {MAX_STEPS_PER_RUN} for a job, and {MAX_STEPS} in all)\n\
                 try: wait for one to end, or start more ranks in one step"
            ));
        }
        let (pid, relay) =
            self.spawn_step_runner(world, key).map_err(|error| format!("cannot start a step: {error}"))?;
        world.children.insert(pid, Some(self.id));
        world.steps.0.insert(key, (pid, relay));
        self.step_runners.push(pid);
        self.follow_step_runners(world);
        Ok(())
    }

    fn spawn_step_runner(&mut self, world: &World, key: StepKey) -> io::Result<(Pid, Relay)> {
        let account = self.account.as_ref().ok_or_else(|| io::Error::other("the job's user is unknown"))?;
        let (relay, streams) = Relay::new(&world.poller, Token::Step(key), key.uid, true)?;
        let job = Job {
            launch: &self.launch,
            slot: None,
            inheritance: world.inheritance,
            account: Some(account),
            cgroup: self.fence.as_mut().and_then(Fence::cgroup).map(|cgroup| cgroup.doorway()),
            mark: &world.fences.mark,
            scratch: self.scratch.as_deref(),
            script: None,
            streams,
        };
        Ok((job.spawn_step_runner(account)?, relay))
    }

    /// Without cgroups each step runner is the root of another tree, which the daemon must know of too.
    fn follow_step_runners(&mut self, world: &mut World) {
        self.share(|slot| slot.set_step_runners(&self.step_runners));
        if self.fence.as_mut().is_some_and(|fence| world.fences.follow(fence, &self.step_runners))
            && let Some(handle) = self.handle().filter(|_| self.is_live())
        {
            world.emit(&Event::Regrouped { run: self.id, handle });
        }
    }

    pub fn on_step_runner_exit(&mut self, world: &mut World, pid: Pid) {
        self.step_runners.retain(|&other| other != pid);
        self.follow_step_runners(world);
        for (_, relay) in world.steps.0.values_mut().filter(|(step_runner, _)| *step_runner == pid) {
            relay.end();
            relay.pump();
        }
        let is_deserted = self.launch.is_placeholder && self.cause.is_some() && self.step_runners.is_empty();
        if matches!(self.phase, Phase::Clearing { .. }) || (is_deserted && self.is_live()) {
            self.clear(world);
        }
    }
}
