//! `peerq update`

use std::{process::ExitCode, time::Duration};

use anyhow::{Result, bail};
use clap::{ArgGroup, Args};
use peerq_api::units::parse_time_limit;
use peerq_model::Error;

use super::{
    change::Tasks,
    job_options::{Resources, Scheduling},
};
use crate::{
    client::Daemon,
    output::{print_error, report_change, success_if},
    session,
    spec::JobSpec,
};

#[derive(Args)]
#[command(mut_args(|arg| if arg.is_positional() { arg } else { arg.group("changes") }))]
#[command(group(ArgGroup::new("changes").required(true).multiple(true)))]
pub struct Update {
    #[command(flatten)]
    tasks: Tasks,
    /// A new time limit, counted from the job's start, or `none`
    #[arg(long, short = 't', value_parser = parse_limit, allow_hyphen_values = true)]
    time: Option<Limit>,
    /// A new name
    #[arg(long, short = 'J', allow_hyphen_values = true)]
    name: Option<String>,
    /// A new note for `peerq show`
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    comment: Option<String>,
    /// How many of an array's tasks may run at once, or 0 for any number
    #[arg(long, value_name = "N")]
    max_running: Option<u32>,
    #[command(flatten)]
    resources: Resources,
    /// Drop --on, --not-on and --constraint
    #[arg(long)]
    anywhere: bool,
    /// Share its nodes with other jobs
    #[arg(long, conflicts_with = "exclusive")]
    no_exclusive: bool,
    #[command(flatten)]
    scheduling: Scheduling,
    /// Wait for no other job. Any option that names some also replaces all the earlier ones
    #[arg(long)]
    no_dependencies: bool,
}

#[derive(Clone, Copy)]
struct Limit(Option<Duration>);

impl Update {
    pub fn run(self) -> Result<ExitCode> {
        let (ids, mut has_failed) = (&self.tasks.ids, false);
        for (id, result) in ids.iter().zip(session::update(&Daemon::find()?, ids, |spec| self.apply(spec))?) {
            has_failed |= !result.inspect_err(print_error).is_ok_and(|result| report_change(id.0, &result, false));
        }
        Ok(success_if(!has_failed))
    }

    fn apply(&self, mut spec: JobSpec) -> Result<JobSpec> {
        if self.no_dependencies || self.scheduling.has_dependencies() {
            spec.clear_dependencies();
        }
        let class = spec.class();
        if self.anywhere {
            (class.needs.on, class.needs.not_on, class.needs.features, class.node_set) = Default::default();
        }
        class.needs.exclusive &= !self.no_exclusive;
        class.time_limit = self.time.map_or(class.time_limit, |limit| limit.0);
        self.resources.clone().apply(&mut spec)?;
        self.scheduling.clone().apply(&mut spec);
        spec.name = self.name.clone().or(spec.name);
        spec.request.comment = self.comment.clone().or(spec.request.comment);
        match (self.max_running, &mut spec.request.array) {
            (Some(most), Some(array)) => array.max_running = Some(most).filter(|most| *most > 0),
            (Some(_), None) => bail!(Error::invalid("--max-running is for an array, and this job is none")),
            (None, _) => {}
        }
        Ok(spec)
    }
}

fn parse_limit(text: &str) -> Result<Limit, Error> {
    (!text.eq_ignore_ascii_case("none")).then(|| parse_time_limit(text)).transpose().map(Limit)
}
