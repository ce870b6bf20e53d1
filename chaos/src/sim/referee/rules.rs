//! That nodes agree on partitions, caps and maintenance windows, and keep to those that all of them know.

use std::collections::BTreeMap;

use peerq_model::{Rule, RuleKind};
use peerq_placement::Peer;

use crate::sim::{
    Check, Rare, Violation,
    run::Run,
    verdict::{Agreed, RuleName},
    world::{SECOND, World},
};

impl World {
    /// Every node must come to have the same rules, each of them just as some admin wrote it.
    pub fn check_agreed_rules(&mut self, is_connected: bool) -> Result<(), Violation> {
        // Longer than a node puts off storing what it hears.
        self.pass(2 * SECOND)?;
        self.pass_until(10 * SECOND, |world| world.disagreement().is_none())?;
        self.pass(2 * SECOND)?;
        let Some((_, first)) = self.peers().next() else { return Ok(()) };
        let (rules, settings) = (rules_of(first), &first.gossip().state().settings);
        let was_written = |(name, rule)| self.referee.rules.written.get(name).is_some_and(|all| all.contains(rule));
        let is_agreed = self.peers().all(|(_, peer)| rules_of(peer) == rules) && rules.iter().all(was_written);
        let windows = self.members().filter_map(|host| Some((host, settings.window(self.hosts[host].id)?))).collect();
        self.require(is_agreed, Check::Rules, |_| format!("not every node has {rules:?}, or no admin wrote that"));
        let is_whole = self.peers().count() == self.members().count() && self.disagreement().is_none();
        self.referee.rules.agreed =
            is_whole.then_some(Agreed { first_job: self.jobs.len(), rules, windows, is_connected });
        self.referee.verdict()
    }

    /// A run is launched.
    pub(super) fn check_rules(&mut self, place: usize) {
        let (run, job) = (&self.runs[place], &self.jobs[self.runs[place].job]);
        let Some(agreed) = self.referee.rules.agreed.as_ref().filter(|it| run.job >= it.first_job) else { return };
        let (class, host) = (&job.work.request.class, &self.hosts[run.host]);
        let partition = class.partition.clone().and_then(|name| agreed.rules.get(&(RuleKind::Partition, name)));
        let is_inside = partition.is_none_or(|rule| rule.has_node(&host.profile.name));

        let window = agreed.windows.get(&run.host).copied();
        let shortest = job.asked.time_limits.iter().chain([&run.time_limit, &class.time_limit]).flatten().min();
        let ends_in_time = window.is_none_or(|window| shortest.is_some_and(|&limit| job.submitted + limit <= window));

        // Amid faults of the network, a cap is exact only within one ledger.
        let counts = |other: &&Run| {
            let of = &self.jobs[other.job];
            (agreed.is_connected || other.key.ledger == run.key.ledger)
                && of.work.user == job.work.user
                && other.job >= agreed.first_job
                && other.is_executing()
                && !other.is_placeholder
                && !of.may_be_left_running(other.task)
        };
        let cap = agreed.rules.get(&(RuleKind::User, job.work.user.clone()));
        let cap = cap.filter(|_| !self.is_salvaged(run.job) && !job.may_be_left_running(run.task));
        let spare = cap.filter(|_| !run.is_placeholder && !run.is_past_deadline(self.now)).and_then(|cap| {
            let running = self.runs.iter().filter(counts).chain([run]);
            let classes = Vec::from_iter(running.map(|it| &self.jobs[it.job].work.request.class));
            let gpus = classes.iter().map(|class| class.gpu_count()).sum();
            let cpus = classes.iter().map(|class| class.needs.cpus.unwrap_or(1) * class.nodes).sum();
            let used = [(cap.max_jobs, classes.len() as u32), (cap.max_gpus, gpus), (cap.max_cpus, cpus)];
            used.into_iter().filter_map(|(most, used)| Some(i64::from(most?) - i64::from(used))).min()
        });

        if window.is_some() {
            self.note(Rare::BeforeWindow);
        }
        if spare == Some(0) {
            self.note(Rare::AtCap);
        }
        for (holds, fault) in [
            (is_inside, "is outside its partition"),
            (ends_in_time, "would run into a maintenance window"),
            (spare.is_none_or(|spare| spare >= 0), "is over its user's cap"),
        ] {
            self.require(holds, Check::Rules, |world| format!("{} {fault}", world.label(place)));
        }
    }
}

fn rules_of(peer: &Peer) -> BTreeMap<RuleName, Rule> {
    let of_kind = |kind| peer.gossip().state().settings.rules(kind).iter().map(move |it| (kind, it));
    RuleKind::ALL
        .into_iter()
        .flat_map(of_kind)
        .map(|(kind, (name, rule))| ((kind, name.clone()), rule.clone()))
        .collect()
}
