//! Carries out a plan of faults.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{
    clients::Clients,
    lab::{Cut, Lab, Role, now},
    plan::Planned,
};
use crate::check::{Fault, FaultKind::*, History, Rule, Violation};

/// How long a power cut waits for an acknowledgement to follow hard upon.
const AMBUSH: Duration = Duration::from_secs(1);
/// A fault that finds no process to hit within this time is put off until the rest are cured.
const TARGET_LIMIT: Duration = Duration::from_secs(2);

enum Cure {
    None,
    Heal(Cut),
    Continue(Pid),
    StartDaemon,
    RestartDaemon,
    LiftLimit,
    Boot,
    MakeRoom,
    MendDisk,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Begin,
    Flap,
    End,
}

pub struct Injector<'a> {
    pub lab: &'a mut Lab,
    pub clients: &'a Clients,
    pub announce: &'a mut dyn FnMut(&Fault),
    pub history: History,
    pub crashes: Vec<Violation>,
}

impl Injector<'_> {
    /// Returns with every fault cured, but for the clocks, which stay wrong. Users stop as the last fault begins.
    pub fn play(&mut self, plan: &[Planned]) -> Result<()> {
        let steps = plan.iter().enumerate().flat_map(|(index, fault)| {
            let flaps = fault.flaps().map(move |at| (at, index, Step::Flap));
            flaps.chain([(fault.at, index, Step::Begin), (fault.until, index, Step::End)])
        });
        let steps = BTreeSet::from_iter(steps);
        let (mut cures, mut put_off) = (BTreeMap::new(), Vec::new());
        let (mut last_due, mut last_began) = (Duration::ZERO, Instant::now());
        for (due, index, step) in steps {
            // A slow step delays the rest, and does not squeeze them together.
            sleep((due - last_due).saturating_sub(last_began.elapsed()));
            (last_due, last_began) = (due, Instant::now());
            self.revive()?;
            let planned = &plan[index];
            match (step, cures.remove(&index)) {
                (Step::Begin, _) if self.has_target(planned) => _ = cures.insert(index, self.begin(planned)?),
                (Step::Begin, _) => put_off.push(planned),
                (Step::Flap, Some((place, cure))) => _ = cures.insert(index, (place, self.flap(planned, cure)?)),
                (Step::End, Some((place, cure))) => self.cure(planned, place, cure)?,
                (_, None) => {}
            }
            if index + 1 == plan.len() {
                self.clients.set_open(false);
            }
        }
        put_off.into_iter().try_for_each(|planned| self.play_alone(planned, |_, _| Ok(())))
    }

    /// The fault lasts for its planned time, and then until `meanwhile` returns.
    pub fn play_alone(
        &mut self,
        planned: &Planned,
        meanwhile: impl FnOnce(&mut Self, Fault) -> Result<()>,
    ) -> Result<()> {
        let (place, cure) = self.begin(planned)?;
        sleep(planned.until - planned.at);
        meanwhile(self, self.history.faults[place].clone())?;
        self.cure(planned, place, cure)
    }

    /// A machine that has just booted, or has booted with a full disk, may lack the process that a fault is aimed at.
    fn has_target(&self, Planned { kind, victims, .. }: &Planned) -> bool {
        let needs_process =
            [RestartDaemon, KillDaemon, KillSupervisor, StopDaemon, StopSupervisor, HungSupervisor, FailingDisk]
                .contains(kind);
        let began = Instant::now();
        while needs_process && self.lab[victims[0]].processes().is_none() {
            if began.elapsed() > TARGET_LIMIT {
                return false;
            }
            sleep(TARGET_LIMIT / 20);
        }
        true
    }

    /// Notes each daemon that has ended unasked, and starts it again.
    pub fn revive(&mut self) -> Result<()> {
        for machine in &mut self.lab.machines {
            if let Some(status) = machine.exit_status() {
                let what = format!("the daemon of {} ended with {status}", machine.client.name);
                self.crashes.push(Violation { rule: Rule::NoCrash, at: now(), what });
                machine.start_daemon()?;
            }
        }
        Ok(())
    }

    /// Returns the fault's place in the history, and its cure.
    fn begin(&mut self, planned: &Planned) -> Result<(usize, Cure)> {
        let Planned { kind, victims, others, .. } = planned;
        let victims = &if *kind == DroppedLink { self.link_in_use(victims) } else { victims.clone() };
        let (lab, victim) = (&mut *self.lab, victims[0]);
        let names = |side: &[usize]| Vec::from_iter(side.iter().map(|&place| lab[place].client.name.clone()));
        let (machines, other_names) = (names(victims), names(others).join(","));
        let detail = match kind {
            Partition | BridgedPartition => format!("from {other_names}"),
            OneWayPartition if planned.is_outward => format!("unheard by {other_names}"),
            OneWayPartition => format!("deaf to {other_names}"),
            ClockJump => format!("to {:+} s", planned.clock_offset_s),
            FlappingLink => format!("every {:.1} s", planned.flap_period.as_secs_f64()),
            LimitedBandwidth => format!("to {} kbit/s", planned.kilobits_per_second),
            _ => String::new(),
        };
        let cure = match kind {
            Partition | BridgedPartition | FlappingLink => Cure::Heal(lab.switch.part(victims, others)?),
            OneWayPartition if planned.is_outward => Cure::Heal(lab.switch.mute(victims, others)?),
            OneWayPartition => Cure::Heal(lab.switch.mute(others, victims)?),
            DroppedLink => Cure::Heal(lab.switch.drop_link(victim, victims[1])?),
            LimitedBandwidth => {
                lab[victim].limit_bandwidth(Some(planned.kilobits_per_second)).map(|()| Cure::LiftLimit)?
            }
            RestartDaemon => lab[victim].terminate().map(|()| Cure::RestartDaemon)?,
            KillDaemon => lab[victim].kill(Role::Daemon).map(|()| Cure::StartDaemon)?,
            KillSupervisor => lab[victim].kill(Role::Supervisor).map(|()| Cure::None)?,
            KillMachine => lab[victim].crash().map(|()| Cure::Boot)?,
            StopDaemon | StopSupervisor | HungSupervisor => {
                let pid = lab[victim].pid(if *kind == StopDaemon { Role::Daemon } else { Role::Supervisor })?;
                kill(pid, Signal::SIGSTOP).map(|()| Cure::Continue(pid))?
            }
            ClockJump => lab[victim].set_clock(planned.clock_offset_s).map(|()| Cure::None)?,
            FullDisk => lab[victim].disk.fill().map(|()| Cure::MakeRoom)?,
            FailingDisk => lab[victim].set_disk_failing(true).map(|()| Cure::MendDisk)?,
            PowerCut | Blackout => {
                self.clients.await_acknowledgement(AMBUSH);
                victims.iter().try_for_each(|&place| lab[place].halt())?;
                Cure::Boot
            }
        };
        let fault = Fault { kind: *kind, machines, detail, from: now(), until: now() };
        if matches!(kind, PowerCut | Blackout) {
            victims.iter().try_for_each(|&place| lab[place].cut_power())?;
        }
        (self.announce)(&fault);
        self.history.faults.push(fault);
        Ok((self.history.faults.len() - 1, cure))
    }

    /// In a large cluster most pairs of nodes never talk, so a pair that keeps no ledger gives way to one that does.
    fn link_in_use(&self, planned: &[usize]) -> Vec<usize> {
        let machines = &self.history.machines;
        // The first machine is left out for the sake of `status`'s words, as in the plan.
        let place = |name: &String| machines.iter().position(|it| it == name).filter(|&place| place > 0);
        let ledgers = self.history.surveys.last().into_iter().flat_map(|it| &it.statuses).flat_map(|it| &it.ledgers);
        let mut groups = Vec::from_iter(ledgers.map(|it| Vec::from_iter(it.voters.iter().filter_map(place))));
        groups.retain(|voters| voters.len() >= 2);
        if groups.is_empty() || groups.iter().any(|voters| planned.iter().all(|end| voters.contains(end))) {
            return planned.into();
        }
        groups[planned[0] % groups.len()][..2].into()
    }

    fn flap(&mut self, Planned { victims, others, .. }: &Planned, cure: Cure) -> Result<Cure> {
        match cure {
            Cure::Heal(cut) => self.lab.switch.heal(cut).map(|()| Cure::None),
            _ => self.lab.switch.part(victims, others).map(Cure::Heal),
        }
    }

    fn cure(&mut self, Planned { victims, .. }: &Planned, place: usize, cure: Cure) -> Result<()> {
        let lab = &mut *self.lab;
        if matches!(cure, Cure::RestartDaemon) {
            lab[victims[0]].await_exit()?;
        }
        self.history.faults[place].until = now();
        match cure {
            Cure::None => Ok(()),
            Cure::Heal(cut) => lab.switch.heal(cut),
            Cure::Continue(pid) => Ok(kill(pid, Signal::SIGCONT)?),
            Cure::StartDaemon | Cure::RestartDaemon => lab[victims[0]].start_daemon(),
            Cure::LiftLimit => lab[victims[0]].limit_bandwidth(None),
            Cure::Boot => victims.iter().try_for_each(|&place| lab[place].boot()),
            Cure::MakeRoom => lab[victims[0]].disk.make_room(),
            Cure::MendDisk => lab[victims[0]].set_disk_failing(false),
        }
    }
}
