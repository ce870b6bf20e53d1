//! Troubles that begin in a healthy, idle cluster, and that it must get around or get over with no help.

use super::{Plan, Played, short};
use crate::sim::world::{HostId, MS, SECOND};

/// Together they are more than the break `cut-plan-short` lets a plan pass over.
const BACKLOG_BATCHES: usize = 3;
const BATCH_JOBS: usize = 700;

impl Plan<'_> {
    pub(super) fn lasting_fault(&mut self) -> Played {
        let hosts = self.shuffled_members();
        let [a, b, c, ..] = hosts[..] else { return Ok(()) };
        let [a, b, c] = [a, b, c].map(|host| self.world.name(host).to_string());
        let gap = self.dice.span(MS..5 * SECOND);
        match self.dice.between(0..5) {
            0 => {
                self.say(format!("submit kept at={a} user=root held"))?;
                self.say(format!("submit steady at={a} user=root runs=60s lease=30s"))?;
                self.wait(SECOND)?;
                let away = self.dice.pick(&[2, 2, 13]) * SECOND;
                self.say(format!("stop {b} for={}", short(away)))?;
                self.wait(away + 2 * SECOND)?;
            }
            1 => {
                self.say(format!("partition {a} to={b}"))?;
                self.wait(gap)?;
                let on = [&b, &c].map(|name| name.split('.').next().unwrap_or_default()).join(",");
                self.say(format!("submit wide at={a} user=root nodes=2 on={on}"))?;
            }
            2 => {
                self.say(format!("fill-disk {b}"))?;
                self.say(format!("submit first at={a} user=root"))?;
                self.wait(2 * SECOND + gap)?;
                self.say(format!("submit second at={c} user=root"))?;
            }
            3 => return self.cut_off_while_unpinning(&a, &b),
            _ => {
                self.say(format!("submit steady at={a} user=root runs=20s lease=12s"))?;
                self.wait(SECOND + gap)?;
                let is_busy = |host: &HostId| !self.world.hosts[*host].supervisor.held.is_empty();
                let (runner, rest): (Vec<HostId>, Vec<HostId>) = hosts.into_iter().partition(is_busy);
                if let [runner] = runner[..] {
                    self.say(format!("power-cut {}", self.world.name(runner)))?;
                    self.say(format!("flap {} down=2s every=12s", self.names(&rest[..rest.len() / 2])))?;
                }
            }
        }
        self.say("check progress")?;
        self.heal()
    }

    /// A runner loses its links at about the time that its ledger gets a voter back, and so begins to lift its pins.
    fn cut_off_while_unpinning(&mut self, origin: &str, absent: &str) -> Played {
        self.say(format!("power-cut {absent} for=14s"))?;
        self.say(format!("submit steady at={origin} user=root runs=30s lease=2s"))?;
        let wait = self.dice.between(13 * SECOND..16 * SECOND);
        self.wait(wait)?;
        let (fault, runner) = (self.one_of(&["partition", "one-way", "pause"]), self.victim());
        self.say(format!("{fault} {runner} for=10s"))?;
        self.wait(10 * SECOND)?;
        self.heal()
    }

    pub(super) fn backlog(&mut self) -> Played {
        let [busy, idle, ..] = self.shuffled_members()[..] else { return Ok(()) };
        let [on_busy, on_idle] = [busy, idle].map(|host| self.world.hosts[host].profile.name.clone());
        let (at, mem) = (self.member(), self.world.hosts[busy].hardware.machine.mem_mib);
        let first = self.world.jobs.len();
        self.say(format!("submit blocker at={at} user=root on={on_busy} runs=100s"))?;
        for batch in 0..BACKLOG_BATCHES {
            self.wait(SECOND)?;
            self.say(format!("submit b{batch} at={at} user=root on={on_busy} mem={mem} copies={BATCH_JOBS} distinct"))?;
        }
        self.wait(2 * SECOND)?;
        self.say(format!("submit late at={at} user=root on={on_idle}"))?;
        self.say("check progress")?;
        for job in (first..self.world.jobs.len()).rev() {
            self.say(format!("cancel {} by={at}", self.world.jobs[job].work.name))?;
        }
        self.say("settle")
    }

    fn shuffled_members(&mut self) -> Vec<HostId> {
        let mut hosts: Vec<HostId> = self.world.members().collect();
        hosts.sort_by_cached_key(|_| self.dice.between(0..u64::MAX));
        hosts
    }
}
