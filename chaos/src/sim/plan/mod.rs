//! From a seed to a cluster, its work and its faults, as the lines of a scenario.
//!
//! Each seed turns on only some kinds of fault, since a run with all of them at once never gets far enough to
//! reach the deep states.

mod lasting;
mod scheduling;

use std::ops::Range;

use peerq_model::limits;

use super::{
    Violation,
    dice::Dice,
    host::GPU_MIB,
    scenario::span_text,
    world::{HostId, MS, Micros, SECOND, World},
};

/// Each is a command, but for `blackout`, `bridge`, `link`, `join` and `wipe`.
const FAULTS: [&str; 24] = [
    "crash",
    "power-cut",
    "blackout",
    "kill-supervisor",
    "hang-supervisor",
    "stop",
    "pause",
    "partition",
    "one-way",
    "bridge",
    "link",
    "flap",
    "throttle",
    "jump-clock",
    "fill-disk",
    "damage",
    "fail-launches",
    "outage",
    "hang-mounts",
    "drain",
    "join",
    "leave",
    "revoke",
    "wipe",
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Theme {
    Mixed,
    /// Few nodes, and jobs that use most features of scheduling.
    Crowded,
    /// The same with no fault, so no job may end as lost.
    Faultless,
    /// Long jobs on short leases, and faults that outlast the leases.
    LostRunners,
    /// Only quick restarts of daemons, which no job may notice.
    Restarts,
    /// Only one node's disk fills, again and again, which no job may notice either.
    OneFullDisk,
    /// Scripts large enough to force compaction and snapshots.
    LargeScripts,
    /// One origin fills a ledger.
    Flood,
    /// So many nodes that each watches only some.
    Ring,
    /// So many that the rules for large clusters apply.
    Large,
    /// Thousands of unlike jobs wait for one node.
    Backlog,
    /// A keeper stays down long enough to be replaced.
    LongOutage,
}

#[derive(Clone, Copy, PartialEq)]
enum Feature {
    Gangs,
    Dependencies,
    Singletons,
    Changes,
    TimeLimits,
    Suspension,
    Preemption,
    Rules,
    Windows,
}

impl Feature {
    fn choose(theme: Theme, dice: &mut Dice) -> Vec<Self> {
        use Feature::*;
        let share = match theme {
            Theme::Crowded | Theme::Faultless => dice.pick(&[0.4, 0.7]),
            Theme::Flood | Theme::LargeScripts => 0.0,
            _ => dice.pick(&[0.0, 0.2, 0.4]),
        };
        let all = [Gangs, Dependencies, Singletons, Changes, TimeLimits, Suspension, Preemption, Rules, Windows];
        all.into_iter().filter(|_| dice.chance(share)).collect()
    }
}

struct Plan<'a> {
    world: &'a mut World,
    /// Apart from the world's own, which a replay must roll in the same order.
    dice: Dice,
    theme: Theme,
    features: Vec<Feature>,
    drifts: bool,
    zones: u64,
    submits: usize,
}

type Played = Result<(), Violation>;

pub fn play(world: &mut World, seed: u64) -> Played {
    let mut dice = Dice::new(!seed);
    // By the seed itself, so that any 200 in a row have every theme.
    let theme = match seed % 200 {
        199 => Theme::Flood,
        198 => Theme::Ring,
        194..198 => Theme::LongOutage,
        188..194 => Theme::LargeScripts,
        180..188 => Theme::Restarts,
        174..180 => Theme::OneFullDisk,
        154..174 => Theme::LostRunners,
        146..154 => Theme::Faultless,
        90..146 => Theme::Crowded,
        89 => Theme::Large,
        88 => Theme::Backlog,
        _ => Theme::Mixed,
    };
    let (drifts, zones) = (dice.chance(0.7), dice.pick(&[0, 0, 2, 3]));
    let features = Feature::choose(theme, &mut dice);
    let mut plan = Plan { world, dice, theme, features, drifts, zones, submits: 0 };
    plan.say(format!("seed {seed}"))?;
    plan.found_cluster()?;
    plan.write_first_rules()?;
    let prunes = seed % 3 == 1;
    if prunes {
        let retention = plan.one_of(&["1s", "1s", "3s", "10s"]);
        plan.say(format!("defaults by=n0 retention={retention}"))?;
    }
    plan.storm()?;
    plan.aftermath()?;
    if prunes && !plan.world.is_garbled() { plan.say("check pruning") } else { Ok(()) }
}

impl Theme {
    fn is_gentle(self) -> bool {
        matches!(self, Self::Faultless | Self::Restarts | Self::OneFullDisk)
    }

    fn is_crowded(self) -> bool {
        matches!(self, Self::Crowded | Self::Faultless)
    }
}

impl Plan<'_> {
    fn found_cluster(&mut self) -> Played {
        let size = match self.theme {
            Theme::Ring => self.dice.between(18..23),
            Theme::Large => self.dice.between(66..71),
            Theme::Backlog => 3,
            Theme::Flood => self.dice.between(1..4),
            Theme::LongOutage => 4,
            Theme::Crowded | Theme::Faultless => self.dice.pick(&[1, 2, 2, 3, 3, 3, 4]),
            Theme::LostRunners => self.dice.pick(&[3, 3, 4, 5]),
            _ => self.dice.pick(&[1, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3, 3, 4, 4, 5, 5, 5, 6, 7]),
        };
        self.add_node("n0".into(), String::new())?;
        for place in 1..size {
            let contact = self.member();
            self.add_node(format!("n{place}"), format!(" via={contact}"))?;
            let gap = self.dice.span(MS..200 * MS);
            self.wait(gap)?;
        }
        Ok(())
    }

    fn storm(&mut self) -> Played {
        let share = self.dice.pick(&[0.15, 0.3, 0.6]);
        let faults: Vec<&str> = FAULTS.into_iter().filter(|_| self.dice.chance(share)).collect();
        if !self.theme.is_gentle() {
            let weather = [
                self.one_of(&["", "", " loss=0.01", " loss=0.05", " loss=0.2"]),
                self.one_of(&["", " repeat=0.02", " repeat=0.2"]),
                self.one_of(&["", " straggle=0.01", " straggle=0.1"]),
                self.one_of(&["", " jitter=1ms", " jitter=10ms", " jitter=100ms"]),
                self.one_of(&["", " sync=5ms", " sync=5ms", " sync=50ms", " sync=400ms", "", " sync=3s"]),
            ];
            self.say(format!("weather{} lost-answers=0.05", weather.concat()))?;
        }
        if self.theme == Theme::LostRunners {
            return (0..3).try_for_each(|_| self.lose_runner());
        }
        let (steps, pace) = (self.dice.between(12..36), self.dice.pick(&[SECOND, 2 * SECOND, 4 * SECOND]));
        let unlucky = self.member();
        for step in 0..steps {
            let (node, span) = (self.victim(), self.short_or_long(100 * MS..20 * SECOND));
            match self.dice.between(0..40) {
                _ if self.theme == Theme::Flood && step == 5 => {
                    self.say(format!("submit flood at={node} runs=1ms lease=5s copies={}", limits::LEDGER_JOBS))?;
                }
                _ if self.theme == Theme::LongOutage && step == 10 => self.long_outage(&node)?,
                0..20 => self.submit()?,
                20..22 if !self.world.jobs.is_empty() => {
                    let job = self.dice.between(0..self.world.jobs.len() as u64) as usize;
                    self.say(format!("cancel {} by={node}", self.world.jobs[job].work.name))?;
                }
                // Jobs that take little memory may fill every core.
                22 if !self.theme.is_crowded() => self.say(format!("check available {node}"))?,
                _ if self.theme == Theme::Faultless => {}
                _ if self.theme == Theme::Restarts => self.say(format!("crash {node} for=300ms"))?,
                _ if self.theme == Theme::OneFullDisk => {
                    self.say(format!("fill-disk {unlucky} for={}", short(span)))?
                }
                _ if faults.is_empty() => {}
                _ => {
                    let fault = self.dice.pick(&faults);
                    self.strike(fault, &node, span)?;
                }
            }
            self.meddle()?;
            let gap = if self.dice.chance(0.3) { self.dice.span(100..20 * MS) } else { self.dice.between(0..pace) };
            self.wait(gap)?;
        }
        Ok(())
    }

    fn aftermath(&mut self) -> Played {
        if self.world.is_garbled() {
            let all: Vec<HostId> = self.world.members().collect();
            self.say(format!("crash {} for=1s", self.names(&all)))?;
            return self.wait(10 * SECOND);
        }
        self.heal()?;
        if self.theme.is_gentle() {
            self.say("check undisturbed")?;
        }
        if self.theme == Theme::Faultless {
            self.say("expect cluster lost=0")?;
        }
        self.edit_rules_apart()?;
        self.race_for_a_cap()?;
        if self.theme == Theme::Backlog {
            self.backlog()?;
        } else if matches!(self.theme, Theme::Ring | Theme::Large) || self.dice.chance(0.15) {
            self.lasting_fault()?;
        }
        if self.dice.chance(0.3) {
            let side = self.some_hosts();
            self.say(format!("check split {}", self.names(&side)))?;
            self.say("settle")?;
        }
        // It happens in a whole cluster, since a rollback that no peer can notice is outside the promises.
        if self.world.members().count() > 1 && self.dice.chance(0.1) {
            let node = self.member();
            for step in 0..8 {
                if step == 3 {
                    self.say(format!("back-up {node}"))?;
                }
                self.submit()?;
                let gap = self.dice.span(MS..SECOND);
                self.wait(gap)?;
            }
            self.say(format!("check rollback {node}"))?;
            self.heal()?;
        }
        if self.dice.chance(0.5) {
            self.say("check retirement")?;
        }
        if self.dice.chance(0.3) {
            let (victims, count) = ([self.member(), self.member()], self.dice.pick(&[1, 2]));
            self.say(format!("check usage {}", victims[..count].join(",")))?;
        }
        Ok(())
    }

    fn strike(&mut self, fault: &str, node: &str, span: Micros) -> Played {
        let (by, mut side, lasts) = (self.member(), self.some_hosts(), short(span));
        side.retain(|&host| fault != "bridge" || self.world.name(host) != node);
        let side = if fault != "bridge" && self.dice.chance(0.5) { node.into() } else { self.names(&side) };
        let count = self.world.hosts.len();
        match fault {
            "blackout" => self.world.members().collect::<Vec<_>>().into_iter().try_for_each(|host| {
                let lasts = short(self.dice.between(0..span / 4));
                self.say(format!("power-cut {} for={lasts}", self.world.name(host)))
            }),
            "partition" | "one-way" | "bridge" | "flap" if side.is_empty() => Ok(()),
            "partition" | "one-way" => self.say(format!("{fault} {side} for={lasts}")),
            "bridge" => self.say(format!("partition {side} bridge={node} for={lasts}")),
            "link" if node == by => Ok(()),
            "link" => self.say(format!("partition {node} to={by} for={lasts}")),
            "flap" => {
                let (down, rest) = (self.dice.span(300 * MS..3 * SECOND), self.dice.span(SECOND..10 * SECOND));
                self.say(format!(
                    "flap {side} down={} every={} for={}",
                    short(down),
                    short(down + rest),
                    short(3 * span)
                ))
            }
            "throttle" => {
                let rate = self.dice.pick(&[2_000, 20_000, 200_000]);
                self.say(format!("throttle {node} rate={rate} for={lasts}"))
            }
            "outage" | "hang-mounts" => {
                let all: Vec<HostId> = self.world.members().collect();
                let nodes = if self.dice.chance(0.5) { node.into() } else { self.names(&all) };
                self.say(format!("{fault} {nodes} for={lasts}"))
            }
            "jump-clock" => {
                let seconds = self.dice.pick(&[-86_400, -5, 5, 4000, 86_400]);
                self.say(format!("jump-clock {node} seconds={seconds}"))
            }
            "drain" => self.say(format!("drain {node} by={by} for={lasts}")),
            "join" if count % 8 == 7 => Ok(()),
            "join" => self.add_node(format!("n{count}"), format!(" via={node}")),
            "damage" => self.say(format!("damage {node}")),
            "leave" => self.say(format!("leave {node}")),
            "revoke" | "wipe" if node == by => Ok(()),
            "revoke" => self.say(format!("revoke {node} by={by}")),
            "wipe" => {
                self.say(format!("destroy {node} by={by} for={lasts}"))?;
                let name = node.split('.').next().unwrap_or(node);
                self.add_node(format!("{name}.{count}"), format!(" via={by} after={lasts}"))
            }
            _ => self.say(format!("{fault} {node} for={lasts}")),
        }
    }

    /// One fault at a time, so that the rest keep their quorum and can retry.
    fn lose_runner(&mut self) -> Played {
        (0..self.dice.between(1..4)).try_for_each(|_| self.submit())?;
        let gap = self.dice.span(10 * MS..2 * SECOND);
        self.wait(gap)?;
        let faults = ["partition", "partition", "partition", "one-way", "bridge", "pause", "kill-supervisor"];
        let (fault, node, span) = (self.one_of(&faults), self.victim(), self.dice.between(4 * SECOND..14 * SECOND));
        self.strike(fault, &node, span)?;
        self.meddle()?;
        self.wait(span + SECOND)
    }

    /// With a lease so long that the drift of clocks outweighs the expiry margin.
    fn long_outage(&mut self, origin: &str) -> Played {
        self.say(format!("submit long at={origin} runs=150s lease=100s"))?;
        self.wait(SECOND)?;
        let (fault, node) = (self.one_of(&["power-cut", "partition"]), self.victim());
        self.say(format!("{fault} {node} for=325s"))?;
        self.wait(325 * SECOND)
    }

    fn submit(&mut self) -> Played {
        let is_large = self.theme == Theme::LargeScripts;
        let first = self.world.members().next().filter(|_| is_large).map(|host| self.world.name(host).to_string());
        let origin = first.unwrap_or_else(|| self.member());
        let sharing = format!(" gpus=1 share={}", GPU_MIB / 3);
        let mut line = format!("submit j{} at={origin}", self.submits);
        self.submits += 1;
        line += self.one_of(&["", "", "", " gpus=1", " gpus=2", &sharing]);
        for option in [" cpus=2", " exit=3", " priority=5"] {
            line += self.one_of(&["", "", "", option]);
        }
        line += self.one_of(&["", "", "", " on-lost=retry", " on-lost=wait", " on-lost=race"]);
        line += self.sometimes(0.08, " no-requeue");
        if !is_large && self.dice.chance(0.15) {
            line += &format!(" sends={}", short(self.dice.span(10 * MS..6 * SECOND)));
        }
        let lease = match self.theme {
            Theme::LostRunners => self.dice.pick(&[2, 3]),
            theme if theme.is_gentle() => 10,
            _ => self.dice.pick(&[2, 2, 3, 5, 10]),
        };
        line += &format!(" lease={lease}s");
        if self.dice.chance(0.2) {
            // A snapshot is sent only to a keeper that lags by many entries, which a quick array supplies.
            let (last, runs) = (self.dice.between(2..12), short(self.dice.span(MS..2 * SECOND)));
            line += &if is_large { " runs=1ms array=150".into() } else { format!(" runs={runs} array={last}") };
            line += self.one_of(&["", "", " step=3"]);
            line += self.one_of(&["", " at-once=1", " at-once=2", " at-once=4"]);
        } else {
            line += &format!(" runs={}", short(self.short_or_long(200 * MS..12 * SECOND)));
            line += self.sometimes(0.08, " attached");
            if is_large {
                line += &format!(" script={}", self.dice.between(50_000..200_000));
            }
        }
        if self.dice.chance(0.1) {
            line += &format!(" on={}", self.member().split('.').next().unwrap_or_default());
        }
        if self.dice.chance(0.1) {
            let hosts = if self.dice.chance(0.5) { self.some_hosts() } else { (0..self.world.hosts.len()).collect() };
            line += &format!(" declined-on={}", self.names(&hosts));
        }
        if line.contains("exit=") && !line.contains("no-requeue") && !line.contains("attached") {
            line += self.one_of(&["", "", " retries=1", " retries=2"]);
        }
        line += &self.scheduling_options(&line);
        self.say(line)
    }

    fn add_node(&mut self, name: String, joining: String) -> Played {
        let mut line = format!("node {name}{joining}");
        line += self.one_of(&["", "", " cpus=4"]);
        line += self.one_of(&["", " gpus=1", " gpus=2"]);
        line += self.sometimes(0.12, " part-time");
        line += self.sometimes(0.7, " lends-gpus");
        if self.zones > 0 {
            line += &format!(" zone=z{}", self.dice.between(0..self.zones));
        }
        if self.drifts {
            // The fastest runs 9.9% faster than the slowest.
            line += self.one_of(&[" drift=-47", "", " drift=47"]);
        }
        self.say(line)
    }

    fn heal(&mut self) -> Played {
        self.say("heal")?;
        self.say("check progress")?;
        if !self.features.is_empty() {
            self.say("check orders")?;
        }
        self.say("settle")?;
        self.say("check records")
    }

    fn wait(&mut self, span: Micros) -> Played {
        self.say(format!("wait {}", short(span)))
    }

    fn say(&mut self, line: impl AsRef<str>) -> Played {
        self.world.perform(line.as_ref())
    }

    fn one_of<'t>(&mut self, choices: &[&'t str]) -> &'t str {
        self.dice.pick(choices)
    }

    fn sometimes<'t>(&mut self, probability: f64, text: &'t str) -> &'t str {
        if self.dice.chance(probability) { text } else { "" }
    }

    fn member(&mut self) -> String {
        let host = self.dice.pick(&self.world.members().collect::<Vec<_>>());
        self.world.name(host).into()
    }

    /// A fault tells most where a job runs.
    fn victim(&mut self) -> String {
        let world = &*self.world;
        let is_busy =
            |&host: &HostId| world.hosts[host].supervisor.held.values().any(|&run| world.runs[run].is_executing());
        let busy: Vec<HostId> = world.members().filter(is_busy).collect();
        if busy.is_empty() || self.dice.chance(0.3) { self.member() } else { world.name(self.dice.pick(&busy)).into() }
    }

    /// Half are drawn evenly, and so mostly outlast a lease. Jobs whose runners are to be lost run longer still.
    fn short_or_long(&mut self, range: Range<Micros>) -> Micros {
        match self.theme {
            Theme::LostRunners => self.dice.between(range.end..2 * range.end),
            _ if self.dice.chance(0.5) => self.dice.span(range),
            _ => self.dice.between(range),
        }
    }

    fn some_hosts(&mut self) -> Vec<HostId> {
        (0..self.world.hosts.len()).filter(|_| self.dice.chance(0.5)).collect()
    }

    fn names(&self, hosts: &[HostId]) -> String {
        hosts.iter().map(|&host| self.world.name(host)).collect::<Vec<_>>().join(",")
    }
}

/// To three digits, which people can read.
fn short(span: Micros) -> String {
    span_text(span - span % 10u64.pow(span.max(100).ilog10() - 2))
}
