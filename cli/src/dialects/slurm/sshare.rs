//! `sshare`

use std::{collections::BTreeMap, ffi::OsString, io::Write, process::ExitCode};

use anyhow::{Result, bail};
use peerq_placement::{model::RuleKind, policy::DEFAULT_HEAD_START};

use super::{
    associations::{Association, Register},
    listing::{Field, Listing, title},
};
use crate::{
    dialects::{
        Command,
        rows::stdout,
        syntax::{Style, Syntax},
    },
    survey::OWN_NAME,
};

pub const COMMAND: Command = Command { name: "sshare", operands: "", syntax: &SYNTAX, main };

const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    works: &["-A --accounts=, -a --all, -o --format=, -e --helpformat, -l --long, -n --noheader, -p --parsable, \
              -P --parsable2, -u --users=, -U --Users"],
    idle: "-M --cluster --clusters=, -m --partition, -v --verbose",
    refused: &[("--json, --yaml", "use `peerq shares --json`")],
};

struct Share {
    of: Association,
    indent: usize,
    core_seconds: f64,
    /// These two are parts of what it and its siblings have together.
    part_of_shares: f64,
    part_of_usage: f64,
    part_of_all_usage: f64,
    /// From 1, for no usage, down to 0. Only a user has one.
    standing: Option<f64>,
}

const FIELDS: &[Field<Share>] = &[
    ("Account", -20, |it| it.of.account.as_ref().map(|name| " ".repeat(it.indent) + name).unwrap_or_default()),
    ("User", 10, |it| it.of.user.clone().unwrap_or_default()),
    ("RawShares", 10, |it| it.of.shares().to_string()),
    ("NormShares", 11, |it| format!("{:.6}", it.part_of_shares)),
    ("RawUsage", 11, |it| format!("{:.0}", it.core_seconds)),
    ("NormUsage", 11, |it| format!("{:.6}", it.part_of_all_usage)),
    ("EffectvUsage", 13, |it| format!("{:.6}", it.part_of_usage)),
    ("FairShare", 10, |it| it.standing.map(|standing| format!("{standing:.6}")).unwrap_or_default()),
    ("LevelFS", 10, |it| format!("{:.6}", it.part_of_shares / it.part_of_usage)),
];
const USUAL: &str = "Account User RawShares NormShares RawUsage EffectvUsage FairShare";

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let (given, mut out) = (SYNTAX.read(words)?, stdout());
    let titles: Vec<_> = FIELDS.iter().map(title).collect();
    if let Some(stray) = given.operands.first() {
        bail!("Unknown arguments: {stray}\ntry: -u for a user, or -A for an account");
    } else if given.has("--helpformat") {
        writeln!(out, "{}", titles.join("\n"))?;
        return Ok(out.flush().map(|()| ExitCode::SUCCESS)?);
    }
    let names = match given.list("--format") {
        names if !names.is_empty() => names,
        _ if given.has("--long") => titles,
        _ => vec![USUAL],
    };
    let listing = Listing::new(&names, FIELDS, &given)?;
    let users = match given.list("--users") {
        _ if given.has("--all") => Vec::new(),
        users if users.is_empty() => vec![OWN_NAME.as_str()],
        users => users,
    };
    let (accounts, only_users) = (given.list("--accounts"), given.has("--Users"));
    let mut rows = shares(Register::fetch(&users)?.associations(), only_users);
    rows.retain(|Share { of, .. }| {
        of.has_account_in(&accounts) && if of.user.is_some() { of.has_user_in(&users) } else { !only_users }
    });
    // Clients take any line for the name of an account.
    let shows_user = listing.columns.iter().any(|field| field.0 != "Account");
    rows.retain(|row| shows_user || row.of.account.is_some());
    listing.print(&mut out, &rows)?;
    Ok(ExitCode::SUCCESS)
}

fn shares(associations: Vec<Association>, is_flat: bool) -> Vec<Share> {
    // A user with no account stands beside the accounts.
    let parent = |of: &Association| of.user.as_ref().and(of.account.clone());
    let mut sums: BTreeMap<Option<String>, (f64, f64)> = BTreeMap::new();
    for of in &associations {
        let (shares, usage) = sums.entry(parent(of)).or_default();
        (*shares, *usage) = (*shares + f64::from(of.shares()), *usage + core_seconds(of));
    }
    let part = |amount: f64, all: f64| if all > 0.0 { amount / all } else { 0.0 };
    let share = |of: Association| {
        let ((shares, usage), core_seconds) = (sums[&parent(&of)], core_seconds(&of));
        Share {
            indent: if is_flat { 0 } else { 1 + usize::from(of.user.is_some()) },
            core_seconds,
            part_of_shares: part(of.shares().into(), shares),
            part_of_usage: part(core_seconds, usage),
            part_of_all_usage: part(core_seconds, sums[&None].1),
            standing: standing(&of),
            of,
        }
    };
    associations.into_iter().map(share).collect()
}

fn core_seconds(of: &Association) -> f64 {
    let usage = of.register.usage.iter().filter(|it| it.account == of.account);
    let own = usage.filter(|it| of.user.as_ref().is_none_or(|user| *user == it.user));
    own.fold(0.0, |sum, it| sum + it.core_hours * 3600.0)
}

/// The user's head start, as a part of the longest.
fn standing(of: &Association) -> Option<f64> {
    let (user, register) = (of.user.as_ref()?, &of.register);
    let longest =
        register.rules(RuleKind::FairShare).find_map(|(_, rule)| rule.head_start).unwrap_or(DEFAULT_HEAD_START);
    let own = register.usage.iter().find(|it| it.user == *user && it.account == of.account);
    Some(own.map_or(1.0, |own| own.head_start_s as f64 / longest.as_secs_f64()))
}
