//! Who may do what to a job. The daemon says who is asking, and [`authorize`] decides.

use std::time::Duration;

use peerq_model::{Amendment, Class, Error, ErrorKind, Held, JobInfo, JobKey, Result, Summary, TaskChange, User};

use super::{check_time_limit, removed_rule};
use crate::{Settings, Shared, breaks::Break};

/// Whoever makes a request.
#[derive(Clone, Debug)]
pub struct Actor {
    pub user: User,
    /// The user is root, or the one that the node runs as.
    pub is_operator: bool,
    /// The request came from a guest machine, which vouches for no admin.
    pub is_guest: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The whole job, or some of its tasks.
    Cancel,
    /// Any change that has no action of its own.
    Change,
    /// Suspends, resumes or requeues the job with this key.
    Interrupt(JobKey),
    /// Of these tasks of the job with this key.
    SetPriority(JobKey, (u32, u32)),
    /// Holds or releases these tasks of the job with this key.
    ChangeHold(JobKey, (u32, u32)),
    SetTimeLimit(Option<Duration>),
    Signal,
    ReadOutput,
    /// Its command line and its script.
    ReadCommand,
    FetchFiles,
    Rerun,
    /// Waits for the job, which is cancelled if the client goes away.
    Tether,
    /// Takes over the job's input and output.
    Attach,
    /// Starts a step, or forwards a port.
    Enter,
}

/// Every refusal is of kind [`ErrorKind::Denied`]. Whether the action suits the job's state is not judged here.
pub fn authorize(actor: &Actor, action: Action, job: &JobInfo, shared: &Shared) -> Result<()> {
    let (number, owner) = (job.number, &job.user.name);
    let (is_owner, is_admin) = (job.user == actor.user, || actor.is_admin(&shared.settings));
    let is_held_by_admin = |key, (first, last)| {
        shared.queue.requested_holds(key).overlapping(first..=last).any(|(_, held)| *held == Some(Held::ByAdmin))
            && !Break::IgnoreAdminHold.is_on()
    };
    let refuse = |who: &str| {
        let cause =
            format!("permission denied: job {number} belongs to {owner}, and only {who} may {}", action.description());
        Err(Error::denied(cause).remedy(format!("ask {owner}")))
    };
    match action {
        // Not even an admin acts inside another user's job.
        Action::Attach | Action::Enter if !is_owner => refuse("its owner"),
        Action::Attach if !job.request.attached => {
            let cause =
                format!("permission denied: `peerq run` did not start job {number}, so nobody may attach to it");
            Err(Error::denied(cause).remedy(format!("`peerq logs {number}`")))
        }
        _ if !is_owner && !is_admin() => refuse("its owner or an admin"),
        Action::ChangeHold(key, tasks) if is_held_by_admin(key, tasks) && !is_admin() => {
            let cause = format!("job {number} is held by an admin, and only an admin may change that");
            Err(Error::denied(cause).remedy("ask an admin"))
        }
        Action::Interrupt(key) if shared.queue.is_suspended_by_admin(key) && !is_admin() => {
            let cause = format!("job {number} is suspended by an admin, and only an admin may change that");
            Err(Error::denied(cause).remedy("ask an admin"))
        }
        Action::SetPriority(key, tasks)
            if shared.queue.get(key).is_some_and(|it| it.has_fixed_priority(tasks)) && !is_admin() =>
        {
            let cause = format!("the priority of job {number} was set by an admin, and only an admin may change it");
            Err(Error::denied(cause).remedy("ask an admin, whose priority of 0 gives the choice back"))
        }
        Action::SetTimeLimit(limit) if !is_admin() => {
            let of_tasks = shared.queue.numbered(number).flat_map(|job| &job.groups).flat_map(|groups| {
                groups
                    .terms
                    .iter()
                    .flat_map(|(terms, _)| terms.classes())
                    .chain(groups.classes.iter().map(|it| &it.class))
            });
            let checked =
                job.request.classes().chain(of_tasks).try_for_each(|it| check_new_limit(it, limit, &shared.settings));
            checked.map_err(|error| Error { kind: ErrorKind::Denied, ..error })
        }
        _ => Ok(()),
    }
}

fn check_new_limit(class: &Class, limit: Option<Duration>, settings: &Settings) -> Result<()> {
    match removed_rule(settings, class).filter(|_| class.is_extended_by(limit)) {
        Some((kind, name)) => {
            let cause = format!("{} {name} was removed, so only an admin may give its jobs more time", kind.word());
            Err(Error::denied(cause).remedy("ask an admin"))
        }
        None => check_time_limit(class, limit, settings),
    }
}

/// Whether a job may be submitted that runs as `owner`.
pub fn authorize_submit(owner: &User, settings: &Settings) -> Result<()> {
    if owner.uid == 0 && !settings.allows_root_jobs() {
        let remedy = "as an ordinary user, or `peerq set root-jobs allow`";
        return Err(Error::denied("this cluster takes no jobs from root").remedy(remedy));
    }
    Ok(())
}

impl Actor {
    pub fn is_admin(&self, settings: &Settings) -> bool {
        !self.is_guest && (self.is_operator || settings.is_admin(&self.user.name))
    }

    /// For what concerns the cluster and no single job. `deed` completes "only an admin may".
    pub fn require_admin(&self, deed: &str, settings: &Settings) -> Result<()> {
        match (self.is_admin(settings), self.is_guest) {
            (true, _) => Ok(()),
            (_, true) => Err(Error::denied(format!("only an admin may {deed}, and a guest is never an admin"))
                .remedy("the same command on a node of the cluster")),
            _ => Err(Error::denied(format!("only an admin may {deed}")).remedy("again as root, or ask an admin")),
        }
    }

    /// Whether this priority also puts a job ahead of other users' jobs, and not only of its owner's.
    pub fn raises(&self, priority: i16, settings: &Settings) -> bool {
        priority > 0 && self.is_admin(settings)
    }

    /// The hold that this actor places, once it is authorized to.
    pub fn hold_on(&self, job: &JobInfo) -> Held {
        if job.user == self.user { Held::ByOwner } else { Held::ByAdmin }
    }

    /// What this actor writes to suspend or resume a job, once it is authorized to. An admin's resume ends both kinds.
    pub fn suspension(&self, job: &Summary, suspends: bool, shared: &Shared) -> Vec<Amendment> {
        let is_of_admin = job.info.user != self.user || shared.queue.is_suspended_by_admin(job.key);
        let own = (!is_of_admin || !suspends).then_some(Amendment::Suspend(suspends));
        own.into_iter().chain(is_of_admin.then_some(Amendment::AdminSuspend(suspends))).collect()
    }

    /// The change by which this actor sets a priority, once it is authorized to.
    pub fn priority_change(&self, job: &Summary, tasks: (u32, u32), priority: i16, settings: &Settings) -> TaskChange {
        match job.info.user != self.user || job.has_fixed_priority(tasks) {
            true => TaskChange::AdminPriority(priority),
            false => TaskChange::Priority { priority, is_raised: self.raises(priority, settings) },
        }
    }

    /// As [`Self::priority_change`], for a time limit. An owner's must pass [`super::check_extension`] too.
    pub fn time_limit_change(&self, job: &Summary, limit: Option<Duration>, settings: &Settings) -> TaskChange {
        match self.is_admin(settings) {
            true => TaskChange::TimeLimit(limit),
            false => TaskChange::CheckedTimeLimit { limit, version: job.version },
        }
    }
}

impl Action {
    fn description(self) -> &'static str {
        match self {
            Self::Cancel => "cancel it",
            Self::Change
            | Self::Interrupt(_)
            | Self::SetPriority(..)
            | Self::ChangeHold(..)
            | Self::SetTimeLimit(_) => "change it",
            Self::Signal => "signal it",
            Self::ReadOutput => "read its output",
            Self::ReadCommand => "read its command and script",
            Self::FetchFiles => "fetch its files",
            Self::Rerun => "rerun it",
            Self::Tether | Self::Attach => "attach to it",
            Self::Enter => "start a step or another command in it, or forward its ports",
        }
    }
}

#[cfg(test)]
mod tests {
    use peerq_gossip::{NodeId, WallTime};
    use peerq_model::Setting;

    use super::*;
    use crate::testing::job_info;

    #[test]
    fn admins_may_do_all_but_enter_a_job_and_no_guest_is_one() {
        let (mut shared, mut job) = (Shared::default(), job_info(1, None));
        let appointment = Setting::Admin { user: "cy".into(), is_admin: true };
        shared.settings.merge(shared.settings.stamped(appointment, NodeId(1), WallTime(1)));
        job.request.attached = true;
        for (name, uid, is_guest, may_manage, may_enter) in [
            ("ada", 1000, false, true, true),
            ("ada", 1000, true, true, true),
            ("ada", 1001, false, false, false),
            ("bob", 1002, false, false, false),
            ("cy", 1003, false, true, false),
            ("cy", 1003, true, false, false),
            ("root", 0, false, true, false),
            ("root", 0, true, false, false),
        ] {
            let actor = Actor { user: User { name: name.into(), uid }, is_operator: uid == 0, is_guest };
            let may = |action| authorize(&actor, action, &job, &shared).is_ok();
            use Action::*;
            let managing =
                [Cancel, Change, SetTimeLimit(None), Signal, ReadOutput, ReadCommand, FetchFiles, Rerun, Tether];
            assert_eq!((managing.map(may), [Attach, Enter].map(may)), ([may_manage; 9], [may_enter; 2]), "{actor:?}");
        }
        job.request.attached = false;
        let owner = Actor { user: job.user.clone(), is_operator: false, is_guest: false };
        assert_eq!(authorize(&owner, Action::Attach, &job, &shared).unwrap_err().kind, ErrorKind::Denied);
    }
}
