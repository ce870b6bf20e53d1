//! `sshare`

use std::{collections::BTreeMap, io::Write, process::ExitCode};

use anyhow::Result;
use peerq_model::{DEFAULT_HEAD_START, RuleKind};

use super::{
    accounting_table::{AccountingTable, Field, title},
    associations::{AccountDatabase, Association},
};
use crate::{
    client::USER_NAME,
    compat::common::{Args, Stdout, Style, Syntax, reject},
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-A --accounts=, -a --all, -o --format=, -e --helpformat, -l --long, -n --noheader, -p --parsable, \
        -P --parsable2, -u --users=, -U --Users"],
    ignored: "-M --cluster --clusters=, -m --partition, -v --verbose",
    refused: &[("--json, --yaml", "use `peerq shares --json`")],
};

struct ShareRow {
    of: Association,
    indent: usize,
    core_seconds: f64,
    /// These two are fractions of what it and its siblings have together.
    norm_shares: f64,
    effective_usage: f64,
    norm_usage: f64,
    /// From 1, for no usage, down to 0. Only a user has one.
    fair_share: Option<f64>,
}

const FIELDS: &[Field<ShareRow>] = &[
    ("Account", -20, |it| it.of.account.as_ref().map(|name| " ".repeat(it.indent) + name).unwrap_or_default()),
    ("User", 10, |it| it.of.user.clone().unwrap_or_default()),
    ("RawShares", 10, |it| it.of.shares().to_string()),
    ("NormShares", 11, |it| format!("{:.6}", it.norm_shares)),
    ("RawUsage", 11, |it| format!("{:.0}", it.core_seconds)),
    ("NormUsage", 11, |it| format!("{:.6}", it.norm_usage)),
    ("EffectvUsage", 13, |it| format!("{:.6}", it.effective_usage)),
    ("FairShare", 10, |it| it.fair_share.map(|fair_share| format!("{fair_share:.6}")).unwrap_or_default()),
    ("LevelFS", 10, |it| format!("{:.6}", it.norm_shares / it.effective_usage)),
];
const DEFAULT_FORMAT: &str = "Account User RawShares NormShares RawUsage EffectvUsage FairShare";

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let titles: Vec<_> = FIELDS.iter().map(title).collect();
    if let Some(stray) = args.operands.first() {
        reject!("Unknown arguments: {stray}", remedy = "-u for a user, or -A for an account");
    } else if args.has("--helpformat") {
        writeln!(out, "{}", titles.join("\n"))?;
        return Ok(ExitCode::SUCCESS);
    }
    let names = match args.list("--format") {
        names if !names.is_empty() => names,
        _ if args.has("--long") => titles,
        _ => vec![DEFAULT_FORMAT],
    };
    let table = AccountingTable::new(&names, FIELDS, args)?;
    let users = match args.list("--users") {
        _ if args.has("--all") => Vec::new(),
        users if users.is_empty() => vec![USER_NAME.as_str()],
        users => users,
    };
    let (accounts, only_users) = (args.list("--accounts"), args.has("--Users"));
    let mut rows = shares(AccountDatabase::fetch(&users)?.associations(), only_users);
    rows.retain(|ShareRow { of, .. }| {
        of.has_account_in(&accounts) && if of.user.is_some() { of.has_user_in(&users) } else { !only_users }
    });
    // Clients read every line as an account's name.
    let shows_user = table.columns.iter().any(|field| field.0 != "Account");
    rows.retain(|row| shows_user || row.of.account.is_some());
    table.print(out, &rows)?;
    Ok(ExitCode::SUCCESS)
}

fn shares(associations: Vec<Association>, is_flat: bool) -> Vec<ShareRow> {
    // A user with no account is on the level of the accounts.
    let parent = |of: &Association| of.user.as_ref().and(of.account.clone());
    let mut sums: BTreeMap<Option<String>, (f64, f64)> = BTreeMap::new();
    for of in &associations {
        let (shares, usage) = sums.entry(parent(of)).or_default();
        (*shares, *usage) = (*shares + f64::from(of.shares()), *usage + core_seconds(of));
    }
    let fraction = |amount: f64, all: f64| if all > 0.0 { amount / all } else { 0.0 };
    let share = |of: Association| {
        let ((shares, usage), core_seconds) = (sums[&parent(&of)], core_seconds(&of));
        ShareRow {
            indent: if is_flat { 0 } else { 1 + usize::from(of.user.is_some()) },
            core_seconds,
            norm_shares: fraction(of.shares().into(), shares),
            effective_usage: fraction(core_seconds, usage),
            norm_usage: fraction(core_seconds, sums[&None].1),
            fair_share: fair_share(&of),
            of,
        }
    };
    associations.into_iter().map(share).collect()
}

fn core_seconds(of: &Association) -> f64 {
    let usage = of.database.usage.iter().filter(|it| it.account == of.account);
    let own = usage.filter(|it| of.user.as_ref().is_none_or(|user| *user == it.user));
    own.fold(0.0, |sum, it| sum + it.core_hours * 3600.0)
}

/// The user's head start, as a fraction of the longest.
fn fair_share(of: &Association) -> Option<f64> {
    let (user, database) = (of.user.as_ref()?, &of.database);
    let longest =
        database.rules(RuleKind::FairShare).find_map(|(_, rule)| rule.head_start).unwrap_or(DEFAULT_HEAD_START);
    let own = database.usage.iter().find(|it| it.user == *user && it.account == of.account);
    Some(own.map_or(1.0, |own| own.head_start_s as f64 / longest.as_secs_f64()))
}
