//! How Slurm's commands choose jobs by state, user, node, partition and name.

use nix::unistd::{Uid, User};
use peerq_api::history;
use peerq_model::{JobState, Result};

use crate::{
    client::USER_NAME,
    compat::common::{Args, JobRow, hosts, reject},
    spec::{STATES, states_of_jobs},
};

/// A filter may name these, and no job is ever in them.
const OTHER_STATES: &str = "BF BOOT_FAIL CF CONFIGURING CG COMPLETING DL DEADLINE PR PREEMPTED RD RESV_DEL_HOLD RF \
    REQUEUE_FED RH REQUEUE_HOLD RQ REQUEUED RS RESIZING RV REVOKED SI SIGNALING SE SPECIAL_EXIT SO STAGE_OUT ST STOPPED";

pub struct Filter<'a> {
    args: &'a Args,
    pub states: Option<Vec<JobState>>,
    users: Option<Vec<String>>,
    nodes: Option<Vec<String>>,
    partitions: Vec<&'a str>,
}

impl<'a> Filter<'a> {
    const PLAIN: [&'static str; 4] = ["--name", "--account", "--qos", "--partition"];

    pub fn of(args: &'a Args) -> Result<Self> {
        let named = |user: &str| {
            let by_uid = user.parse().ok().and_then(|uid| User::from_uid(Uid::from_raw(uid)).ok()?);
            by_uid.map_or(user.into(), |user| user.name)
        };
        let users = args.has("--user").then(|| args.list("--user").into_iter().map(named).collect());
        let nodes = args.value("--nodelist").map(hosts).transpose()?;
        Ok(Self {
            args,
            states: args.has("--states").then(|| parse_states(&args.list("--states"))).transpose()?,
            users: if args.has("--me") { Some(vec![USER_NAME.clone()]) } else { users },
            nodes,
            partitions: args.list("--partition"),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.states.is_none()
            && self.users.is_none()
            && self.nodes.is_none()
            && !Self::PLAIN.iter().any(|it| self.args.has(it))
    }

    /// What the node can leave out for it. That is less than [`Self::admits`] does, which must still be asked.
    pub fn for_node(&self) -> history::Filter {
        // A name may have commas of its own.
        let values = |option| {
            let whole = self.args.each().filter(|(name, ..)| *name == option).map(|(_, _, value)| value);
            whole.chain(self.args.list(option)).map(String::from).collect::<Vec<_>>()
        };
        let accounts = Some(values("--account")).filter(|names| !names.iter().any(|name| name == "(null)"));
        let filter = history::Filter {
            users: self.users.clone().unwrap_or_default(),
            accounts: accounts.unwrap_or_default(),
            names: values("--name"),
            states: states_of_jobs(self.states.as_deref().unwrap_or_default()),
            nodes: self.nodes.clone().unwrap_or_default(),
            ..history::Filter::default()
        };
        if filter.check().is_ok() { filter } else { history::Filter::default() }
    }

    /// An empty filter, as from a variable that is not set, admits nothing.
    pub fn admits(&self, row: &JobRow) -> bool {
        self.states.as_ref().is_none_or(|states| states.contains(&row.state)) && self.admits_in_any_state(row)
    }

    pub fn admits_in_any_state(&self, row: &JobRow) -> bool {
        let (job, args) = (&row.job, self.args);
        self.users.as_ref().is_none_or(|users| users.contains(&job.user))
            && self.nodes.as_ref().is_none_or(|nodes| row.nodes.iter().any(|node| nodes.contains(node)))
            && (!args.has("--partition") || (!self.partitions.is_empty() && row.is_in(&self.partitions)))
            && args.admits("--name", &job.name)
            && args.admits("--account", job.account.as_deref().unwrap_or("(null)"))
            && args.admits("--qos", job.qos.as_deref().unwrap_or("(null)"))
    }
}

fn parse_states(words: &[&str]) -> Result<Vec<JobState>> {
    let mut states = Vec::new();
    for word in words.iter().map(|word| word.to_uppercase()) {
        let named = STATES.iter().filter(|(_, long, short)| word == "ALL" || word == *long || word == *short);
        let before = states.len();
        states.extend(named.map(|(state, ..)| *state));
        if states.len() == before && !OTHER_STATES.split(' ').any(|other| other == word) {
            let all = STATES.map(|(_, long, _)| long).join(", ");
            reject!("Invalid job state specified: {word}", remedy = "all, or {all}");
        }
    }
    Ok(states)
}
