//! A run's step runners: starting them, and following them until they exit.

use std::{fs::File, io};

use peerq_model::Error;

use super::{
    context::Context,
    run::{Phase, Run},
};
use crate::{
    child::job::Job,
    error::cannot,
    poller::Token,
    protocol::{Event, StepKey},
    relay::Relay,
    step::{MAX_STEPS, MAX_STEPS_PER_RUN},
    sys::{self, Pid},
};

impl Run {
    pub fn start_step(&mut self, ctx: &mut Context, key: StepKey) -> Result<(), Error> {
        if self.step_runners.len() >= MAX_STEPS_PER_RUN || ctx.steps.0.len() >= MAX_STEPS {
            let limits = format!("a node allows {MAX_STEPS_PER_RUN} for a job, and {MAX_STEPS} in all");
            let error = Error::unavailable(format!("too many steps are running ({limits})"));
            return Err(error.remedy("wait for one to end, or start more ranks in one step"));
        }
        let (pid, relay, record) = self.spawn_step_runner(ctx, key).map_err(cannot("start a step"))?;
        ctx.children.insert(pid, Some(self.id));
        ctx.steps.0.insert(key, (pid, relay));
        self.step_runners.push(pid);
        self.step_records.on_start(pid, record);
        self.follow_step_runners(ctx);
        Ok(())
    }

    fn spawn_step_runner(&self, ctx: &Context, key: StepKey) -> io::Result<(Pid, Relay, File)> {
        let account = self.account.as_ref().ok_or_else(|| io::Error::other("the job's user is unknown"))?;
        let (relay, streams) = Relay::new(&ctx.poller, Token::Step(key), key.uid, true)?;
        let job = Job { slot: None, script: None, ..self.job(ctx.defaults, &ctx.fences.env_marker, streams) };
        let record = sys::memfd(c"step")?;
        Ok((job.spawn_step_runner(account, &record)?, relay, record))
    }

    /// Without cgroups each step runner is the root of another tree, which the daemon must know of too.
    fn follow_step_runners(&mut self, ctx: &mut Context) {
        self.update_slot(|slot| slot.set_step_runners(&self.step_runners));
        if self.fence.as_mut().is_some_and(|fence| ctx.fences.follow(fence, &self.step_runners))
            && let Some(handle) = self.handle().filter(|_| self.is_live())
        {
            ctx.emit(&Event::HandleChanged { run: self.id, handle });
        }
    }

    pub fn on_step_runner_exit(&mut self, ctx: &mut Context, pid: Pid) {
        self.step_runners.retain(|&other| other != pid);
        self.step_records.on_exit(pid);
        self.follow_step_runners(ctx);
        for (_, relay) in ctx.steps.0.values_mut().filter(|(step_runner, _)| *step_runner == pid) {
            relay.end();
            relay.pump();
        }
        let is_abandoned = self.launch.is_placeholder && self.cause.is_some() && self.step_runners.is_empty();
        if matches!(self.phase, Phase::Clearing { .. }) || (is_abandoned && self.is_live()) {
            self.clear(ctx);
        }
    }
}
