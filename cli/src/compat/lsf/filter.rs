//! How LSF's commands choose jobs: by id, and by filters.

use peerq_model::Result;

use crate::{
    client::is_own,
    compat::common::{Args, JobRow, invalid, parse_ids},
    spec::{Selection, matches_pattern},
};

/// LSF exits with this status where a job is not found, and scripts test for it.
pub const FAILURE: u8 = 255;

pub const NO_GROUPS: (&str, &str) = ("-app=, -g=, -sla=", "Peerq's jobs have no groups; select them by name or id");

/// `11`, `11[5]` or `11[1-3,7]`.
pub fn parse_jobs(words: &[String]) -> Result<Vec<Selection>> {
    let parse = |word: &String| {
        parse_ids(&[word.replacen('[', "_[", 1)])
            .map_err(|_| invalid!("{word}: Illegal job ID", remedy = "11, or '11[5]'"))
    };
    Ok(words.iter().map(parse).collect::<Result<Vec<_>>>()?.concat())
}

/// The filters that the commands share. Without `-u`, they mean the user's own jobs.
pub fn admits(args: &Args, row: &JobRow) -> bool {
    args.value("-u").map_or(is_own(&row.job), |user| user == "all" || user == row.job.user)
        && args.value("-J").is_none_or(|name| matches_pattern(name, &row.job.name))
        && args.value("-m").is_none_or(|host| row.nodes.iter().any(|node| node.eq_ignore_ascii_case(host)))
        && args.admits("-P", row.job.account.as_deref().unwrap_or("default"))
        && row.is_in(args.value("-q").as_slice())
}
