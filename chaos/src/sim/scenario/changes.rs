//! The commands by which owners change their jobs, and admins the rules.

use peerq_model::{Amendment, Held, Rule, RuleKind, TaskChange};

use super::words::{Parsed, Words, duration, list, malformed, number, span};
use crate::sim::{owners::Role, world::World};

impl World {
    pub(super) fn change_job(&mut self, verb: &str, words: &mut Words) -> Parsed<()> {
        let names = words.needed("the job")?;
        let host = words.required("by", |name| self.host_called(name))?;
        let by = (host, words.option("as", role)?.unwrap_or(Role::Admin));
        if verb == "cancel" && names.contains(',') {
            let jobs = names.split(',').map(|name| self.job_called(name)).collect::<Parsed<Vec<_>>>()?;
            self.cancel(by, &jobs);
            return Ok(());
        }
        let job = self.job_called(names)?;
        let tasks = words.option("tasks", tasks)?;
        // The daemon refuses to name tasks of a job that has none.
        let of_array = tasks.filter(|_| self.jobs[job].work.request.array.is_some());
        match verb {
            "cancel" => match tasks {
                Some((first, last)) => self.amend(by, job, Amendment::CancelTasks(first, last)),
                None => self.cancel(by, &[job]),
            },
            "hold" | "release" => {
                let change = TaskChange::Hold((verb == "hold").then_some(Held::ByOwner));
                self.amend(by, job, Amendment::of_tasks(of_array, change));
            }
            "suspend" | "resume" => self.amend(by, job, Amendment::Suspend(verb == "suspend")),
            "requeue" => self.requeue(by, job),
            _ => {
                let priority = words.option::<i16>("priority", number)?;
                let priority = priority.map(|priority| TaskChange::Priority { priority, is_raised: false });
                let terms = words.option::<u32>("cpus", number)?.and_then(|cpus| {
                    let known = self.peer(host)?.gossip().state().queue.get(self.jobs[job].latest_key()?)?;
                    let terms = known.info.request.terms().edited(|it| it.needs.cpus = Some(cpus)).into();
                    Some(TaskChange::Terms { terms, keeps_time_limit: true })
                });
                let changes = priority.into_iter().chain(terms).map(|change| Amendment::of_tasks(of_array, change));
                let limit = words.option("time", |text| (text != "none").then(|| duration(text)).transpose())?;
                changes.chain(limit.map(Amendment::TimeLimit)).for_each(|it| self.amend(by, job, it));
            }
        }
        Ok(())
    }

    pub(super) fn write_rule(&mut self, words: &mut Words) -> Parsed<()> {
        let (kind, name) = (words.needed("the kind of rule")?, words.needed("the rule's name")?);
        let kind = RuleKind::ALL.into_iter().find(|it| it.word() == kind);
        let kind = kind.ok_or_else(|| malformed("there is no such kind of rule"))?;
        let by = words.required("by", |name| self.host_called(name))?;
        let rule = Rule {
            nodes: words.option("nodes", list)?.unwrap_or_default(),
            is_default: words.flag("default"),
            preemptible: words.flag("preemptible"),
            priority: words.option("priority", number)?.unwrap_or(0),
            max_time: words.option("max-time", duration)?,
            max_jobs: words.option("max-jobs", number)?,
            max_gpus: words.option("max-gpus", number)?,
            max_cpus: words.option("max-cpus", number)?,
            gpu_time: words.option("gpu-time", duration)?,
            period: words.option("period", duration)?,
            ..Rule::default()
        };
        self.set_rule(by, kind, name, Some(rule).filter(|_| !words.flag("removed")));
        Ok(())
    }

    pub(super) fn write_window(&mut self, words: &mut Words) -> Parsed<()> {
        let host = self.host_called(words.needed("the node")?)?;
        let by = words.option("by", |name| self.host_called(name))?.unwrap_or(host);
        self.set_window(by, host, words.option("in", span)?.map(|delay| self.true_wall(delay)));
        Ok(())
    }
}

fn role(text: &str) -> Parsed<Role> {
    match text {
        "owner" => Ok(Role::Owner),
        "stranger" => Ok(Role::Stranger),
        "admin" => Ok(Role::Admin),
        "guest" => Ok(Role::Guest),
        _ => Err(malformed(format!("{text:?} is not owner, stranger, admin or guest"))),
    }
}

fn tasks(text: &str) -> Parsed<(u32, u32)> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Ok((number(first)?, number(last)?))
}
