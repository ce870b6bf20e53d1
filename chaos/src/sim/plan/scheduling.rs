//! The features of scheduling that a seed uses: its jobs' options, its owners' changes and its admins' rules.

use super::{Feature, Plan, Played, short};
use crate::sim::world::{MS, SECOND};

impl Plan<'_> {
    /// The partition `all` is never edited, so that a sound node always has room for a canary.
    pub(super) fn write_first_rules(&mut self) -> Played {
        if self.uses(Feature::Rules, 1.0) {
            self.say("rule partition all by=n0 default")?;
            for subject in ["partition some", "user ada"] {
                self.write_rule(subject, "n0")?;
            }
        }
        if self.uses(Feature::Windows, 1.0) {
            self.write_window()?;
        }
        if self.uses(Feature::Rules, 1.0) || self.uses(Feature::Windows, 1.0) {
            self.say("check rules")
        } else {
            Ok(())
        }
    }

    pub(super) fn edit_rules_apart(&mut self) -> Played {
        let (one, other, subject) = (self.member(), self.member(), self.one_of(&["partition some", "user ada"]));
        if one == other || !self.uses(Feature::Rules, 0.5) {
            return Ok(());
        }
        // The storm may have destroyed every node that had the first rules.
        self.say(format!("rule partition all by={one} default"))?;
        self.say(format!("partition {one}"))?;
        for admin in [&one, &other] {
            self.write_rule(subject, admin)?;
            self.wait(SECOND)?;
        }
        self.say("mend")?;
        self.say("check rules")
    }

    /// One user submits on several nodes at the same moment, and perhaps a daemon restarts.
    pub(super) fn race_for_a_cap(&mut self) -> Played {
        if !self.uses(Feature::Rules, 0.5) {
            return Ok(());
        }
        let (by, cap) = (self.member(), self.one_of(&["max-jobs=1", "max-jobs=2", "max-cpus=2", "max-cpus=3"]));
        self.say(format!("rule partition all by={by} default"))?;
        self.say(format!("rule user cy by={by} {cap}"))?;
        self.say("check rules connected")?;
        for number in 0..4 {
            let (origin, shape) = (self.member(), self.one_of(&["", " array=3", " array=3", " nodes=2"]));
            self.say(format!("submit rival{number} at={origin} user=cy mem=256 runs=700ms{shape}"))?;
        }
        self.wait(SECOND)?;
        if self.dice.chance(0.5) {
            let node = self.member();
            self.say(format!("crash {node} for=300ms"))?;
            self.wait(SECOND)?;
        }
        self.say("settle")?;
        self.say("check rules")
    }

    /// More options for a `submit` line, which go with those that it has.
    pub(super) fn scheduling_options(&mut self, line: &str) -> String {
        let mut options = String::new();
        if self.features.is_empty() {
            return options;
        }
        options += self.sometimes(0.3, " user=bob");
        if self.theme.is_crowded() {
            options += self.sometimes(0.6, " mem=256");
        }
        if self.uses(Feature::Gangs, 0.4) && !line.contains("=race") && !line.contains(" on=") {
            options += self.one_of(&[" nodes=2", " nodes=2", " nodes=3"]);
        }
        if self.uses(Feature::Dependencies, 0.5) {
            options += &self.dependency(line);
        }
        if self.uses(Feature::Singletons, 0.4) {
            options += " singleton=nightly";
        }
        if self.uses(Feature::Changes, 0.1) {
            options += " held";
        }
        let is_limited = self.uses(Feature::TimeLimits, 0.5) || self.uses(Feature::Windows, 0.5);
        if is_limited {
            options += self.one_of(&[" time=2s", " time=3s", " time=6s", " time=20s"]);
            if !line.contains("no-requeue") && !line.contains("attached") {
                options += self.sometimes(0.5, " requeue");
            }
        }
        let is_preemptible = self.uses(Feature::Preemption, 0.5);
        if is_preemptible {
            options += " preemptible";
        }
        if is_limited || is_preemptible {
            options += self.one_of(&["", "", " warn=1s", " warn=1s", " warn=2s deaf"]);
        }
        if line.contains("gpus=") && (is_preemptible || self.uses(Feature::Suspension, 1.0)) {
            options += self.one_of(&["", "", "", " checkpoint=fails", " checkpoint=spoils"]);
        }
        if self.uses(Feature::Rules, 0.3) {
            options += " partition=some";
        }
        options
    }

    /// Perhaps has somebody try to change a job, or an admin a rule.
    pub(super) fn meddle(&mut self) -> Played {
        let by = self.member();
        if self.uses(Feature::Rules, 0.02) {
            let subject = self.one_of(&["partition some", "user ada", "user bob"]);
            self.write_rule(subject, &by)?;
        }
        if self.uses(Feature::Windows, 0.02) {
            self.write_window()?;
        }
        let choices: [(Feature, f64, &[&str]); 6] = [
            (Feature::Changes, 0.3, &["hold", "release", "requeue", "change priority=5", "change priority=-5"]),
            (Feature::Changes, 0.15, &["cancel tasks=1", "cancel tasks=2-4"]),
            (Feature::Changes, 0.15, &["hold tasks=1", "hold tasks=2-4", "release tasks=1-2"]),
            (Feature::Changes, 0.15, &["change cpus=1", "change tasks=1-3 cpus=1", "change tasks=3-5 priority=-5"]),
            (Feature::TimeLimits, 0.2, &["change time=2s", "change time=8s", "change time=none"]),
            (Feature::Suspension, 0.5, &["suspend", "resume"]),
        ];
        for (feature, probability, commands) in choices {
            if self.uses(feature, probability) {
                let command = self.one_of(commands);
                let (verb, option) = command.split_at(command.find(' ').unwrap_or(command.len()));
                let Some(job) = self.job_to(verb) else { continue };
                let role = self.one_of(&["owner", "owner", "owner", "admin", "admin", "admin", "stranger", "guest"]);
                self.say(format!("{verb} {job}{option} by={by} as={role}"))?;
            }
        }
        Ok(())
    }

    /// An unfinished job on which the command has something to do.
    fn job_to(&mut self, verb: &str) -> Option<String> {
        let unfinished = self.world.jobs.iter().filter(|job| job.key.is_some() && job.ending.is_none());
        let fitting = unfinished.filter(|job| match verb {
            "cancel" => job.work.request.array.is_some(),
            "suspend" | "requeue" => !job.runs.is_empty(),
            "resume" => job.asked.suspension,
            _ => true,
        });
        let names: Vec<&str> = fitting.map(|job| &*job.work.name).filter(|it| !it.starts_with("canary")).collect();
        (!names.is_empty()).then(|| self.dice.pick(&names).into())
    }

    fn dependency(&mut self, line: &str) -> String {
        let recent = &self.world.jobs[self.world.jobs.len().saturating_sub(4)..];
        if recent.is_empty() || self.dice.chance(0.2) {
            return format!(" begin={}", short(self.dice.span(100 * MS..20 * SECOND)));
        }
        let other = &recent[self.dice.between(0..recent.len() as u64) as usize].work;
        let (name, span) = (other.name.clone(), other.request.array.as_ref().map(|array| array.spans[0]));
        match span.filter(|_| !line.contains("array=") && !line.contains("attached")) {
            Some(span) => format!(" after-each={name} array={} step={}", span.last, span.step),
            None => format!(" {}={name}", self.one_of(&["after-start", "after-ok", "after-not-ok", "after-any"])),
        }
    }

    fn write_rule(&mut self, subject: &str, by: &str) -> Played {
        let mut line = format!("rule {subject} by={by}");
        if subject.starts_with("partition") {
            line += self.one_of(&["", " nodes=n0", " nodes=n1,n2", " nodes=n0,n2,n3"]);
            line += self.one_of(&["", " preemptible", " priority=3"]);
            line += self.one_of(&["", "", " max-time=6s", " max-jobs=2"]);
        } else {
            line += self.one_of(&[" max-jobs=1", " max-jobs=2", " max-jobs=3", " max-gpus=2"]);
        }
        line += self.sometimes(0.1, " removed");
        self.say(line)
    }

    fn write_window(&mut self) -> Played {
        let (node, by, delay) = (self.member(), self.member(), self.dice.between(5 * SECOND..40 * SECOND));
        self.say(format!("window {node} by={by} in={}", short(delay)))
    }

    fn uses(&mut self, feature: Feature, probability: f64) -> bool {
        self.features.contains(&feature) && self.dice.chance(probability)
    }
}
