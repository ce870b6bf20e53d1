//! `sacctmgr`, which only lists.

use std::{ffi::OsString, process::ExitCode};

use anyhow::{Result, bail};
use peerq_placement::model::{CLUSTER_NAME, Rule, RuleKind};

use super::{
    associations::{Association, Register},
    format::long_time,
    listing::{Field, Listing},
};
use crate::dialects::{
    Command,
    rows::stdout,
    syntax::{Style, Syntax},
};

pub const COMMAND: Command = Command {
    name: "sacctmgr",
    operands: "list account | association | cluster | qos | user [NAME]... [format=FIELDS]",
    syntax: &SYNTAX,
    main,
};

const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    works: &["-s --associations, -n --noheader, -p --parsable, -P --parsable2, -r --readonly"],
    idle: "-i --immediate, -Q --quiet, -v --verbose",
    refused: &[("--json, --yaml", "use `peerq set --json`")],
};

/// The limits that Peerq lacks have their columns, which stay empty as they do in Slurm where none is set.
const FIELDS: &[Field<Association>] = &[
    ("Cluster", 10, |_| CLUSTER_NAME.into()),
    ("Account,Acct", 10, |it| text(&it.account)),
    ("User", 10, |it| text(&it.user)),
    ("Def Acct,DefAcct,DefaultAccount", 10, |it| {
        text(&it.user.as_ref().and_then(|user| it.register.default_account(user)))
    }),
    ("Admin,AdminLevel", 9, |it| {
        let is_admin = |user: &String| user == "root" || it.register.admins.contains(user);
        text(&it.user.as_ref().map(|user| if is_admin(user) { "Administrator" } else { "None" }))
    }),
    ("Descr,Description", 20, |it| text(&it.account)),
    ("Org,Organization", 20, |it| text(&it.account)),
    ("ParentName", 10, |it| text(&it.user.is_none().then_some("root"))),
    ("Share,Shares,FairShare", 9, |it| it.shares().to_string()),
    ("GrpJobs", 7, |it| text(&it.field(|rule| rule.max_jobs).filter(|_| it.user.is_none()))),
    ("MaxJobs", 7, |it| text(&it.field(|rule| rule.max_jobs).filter(|_| it.user.is_some()))),
    ("GrpTRES", 13, |it| gpus(it.field(|rule| rule.max_gpus))),
    ("QOS,QOSLevel", 20, |it| open_qos(it).map(|(name, _)| &**name).collect::<Vec<_>>().join(",")),
    ("Def QOS,DefQOS,DefaultQOS", 9, |it| text(&open_qos(it).find(|(_, rule)| rule.is_default).map(|it| it.0))),
    ("Partition", 10, unset),
    ("Priority", 10, unset),
    ("GrpSubmit,GrpSubmitJobs", 9, unset),
    ("GrpWall", 11, unset),
    ("GrpTRESMins", 13, unset),
    ("MaxTRES,MaxTRESPerJob", 13, unset),
    ("MaxTRESPerNode", 14, unset),
    ("MaxSubmit,MaxSubmitJobs", 9, unset),
    ("MaxWall,MaxWallDurationPerJob", 11, unset),
    ("MaxTRESMins", 13, unset),
    ("GrpTRESRunMins", 13, unset),
    ("MaxNodes", 8, unset),
    ("MaxCPUs", 8, unset),
    ("MaxCPUMins", 11, unset),
];

const QOS_FIELDS: &[Field<(String, Rule)>] = &[
    ("Name", 10, |it| it.0.clone()),
    ("Priority", 10, |it| it.1.priority.to_string()),
    ("MaxWall,MaxWallDurationPerJob", 11, |it| text(&it.1.max_time.map(|most| long_time(most.as_secs())))),
    ("MaxTRESPU,MaxTRESPerUser", 13, |it| gpus(it.1.max_gpus)),
    ("MaxJobsPU,MaxJobsPerUser", 9, |it| text(&it.1.max_jobs)),
    ("GrpTRES", 13, unset),
    ("GrpJobs", 7, unset),
    ("MaxTRES,MaxTRESPerJob", 13, unset),
    ("MaxSubmitPU,MaxSubmitJobsPerUser", 11, unset),
    ("MinTRES", 13, unset),
];

const OF_ASSOCIATIONS: &str = "Cluster Account User Partition Share Priority GrpJobs GrpTRES GrpSubmit GrpWall \
    GrpTRESMins MaxJobs MaxTRES MaxTRESPerNode MaxSubmit MaxWall MaxTRESMins QOS DefQOS GrpTRESRunMins";
const OF_USERS_ASSOCIATIONS: &str = "User DefAcct Admin Cluster Account Partition Share Priority MaxJobs MaxNodes \
    MaxCPUs MaxSubmit MaxWall MaxCPUMins QOS DefQOS";

#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Accounts,
    Associations,
    Clusters,
    Qos,
    Users,
}

/// The words after the subject.
#[derive(Default)]
struct Query<'a> {
    format: Vec<&'a str>,
    users: Vec<&'a str>,
    accounts: Vec<&'a str>,
    /// Of a QOS or a cluster.
    names: Vec<&'a str>,
    has_associations: bool,
}

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let given = SYNTAX.read(words)?;
    let subject = subject(&given.operands)?;
    let query = Query::read(subject, &given.operands[2..])?;
    let is_full = query.has_associations || given.has("--associations");
    let usual = match subject {
        Subject::Accounts if is_full => "Account Descr Org Cluster ParentName User Share GrpJobs GrpTRES MaxJobs QOS",
        Subject::Accounts => "Account Descr Org",
        Subject::Associations => OF_ASSOCIATIONS,
        Subject::Clusters => "Cluster",
        Subject::Qos => "Name Priority MaxWall MaxTRESPU MaxJobsPU",
        Subject::Users if is_full => OF_USERS_ASSOCIATIONS,
        Subject::Users => "User DefAcct Admin",
    };
    let format = if query.format.is_empty() { &[usual] } else { &query.format[..] };
    let register = Register::fetch(&query.users)?;
    let is_named = |name: &str| query.names.is_empty() || query.names.iter().any(|it| it.eq_ignore_ascii_case(name));
    if subject == Subject::Qos {
        let named = register.rules(RuleKind::Qos).filter(|(name, _)| is_named(name));
        let rows: Vec<_> = named.map(|(name, rule)| (name.clone(), rule.clone())).collect();
        Listing::new(format, QOS_FIELDS, &given)?.print(&mut stdout(), &rows)?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut rows = register.associations();
    rows.retain(|row| row.has_account_in(&query.accounts) && row.has_user_in(&query.users));
    match subject {
        Subject::Clusters => rows = vec![Association { register, account: None, user: None }],
        Subject::Accounts if !is_full => {
            rows.iter_mut().for_each(|row| row.user = None);
            rows.dedup_by(|next, kept| next.account == kept.account);
        }
        Subject::Users => {
            rows.retain(|row| row.user.is_some());
            rows.sort_by(|one, other| one.user.cmp(&other.user));
            if !is_full {
                rows.dedup_by(|next, kept| next.user == kept.user);
            }
        }
        _ => {}
    }
    // Clients take any line for the name of an account.
    let needs_account = subject != Subject::Clusters && (subject != Subject::Users || is_full);
    rows.retain(|row| (row.account.is_some() || !needs_account) && is_named(CLUSTER_NAME));
    Listing::new(format, FIELDS, &given)?.print(&mut stdout(), &rows)?;
    Ok(ExitCode::SUCCESS)
}

fn subject(operands: &[String]) -> Result<Subject> {
    const SUBJECTS: [(&str, usize, Subject); 5] = [
        ("accounts", 3, Subject::Accounts),
        ("associations", 2, Subject::Associations),
        ("clusters", 2, Subject::Clusters),
        ("qos", 1, Subject::Qos),
        ("users", 1, Subject::Users),
    ];
    let word = |place: usize| operands.get(place).map_or("", String::as_str);
    if !abbreviates(word(0), "list", 1) && !abbreviates(word(0), "show", 3) {
        bail!(
            "only list and show work here, and {:?} does not\n\
             try: `peerq set account`, `peerq set user` or `peerq set qos`; `peerq import` loads a dump",
            word(0)
        );
    }
    match SUBJECTS.into_iter().find(|(name, least, _)| abbreviates(word(1), name, *least)) {
        Some((.., subject)) => Ok(subject),
        None => bail!("there is no list of {:?}\ntry: account, association, cluster, qos or user", word(1)),
    }
}

impl<'a> Query<'a> {
    fn read(subject: Subject, words: &'a [String]) -> Result<Self> {
        let mut query = Self::default();
        for word in words {
            let (key, values) = word.split_once('=').unwrap_or(("names", word));
            let is_name = abbreviates(key, "names", 1);
            let list = match subject {
                _ if ["where", "tree"].iter().any(|it| word.eq_ignore_ascii_case(it)) => continue,
                _ if abbreviates(word, "withassociations", 5) => {
                    query.has_associations = true;
                    continue;
                }
                _ if abbreviates(key, "format", 1) => &mut query.format,
                // There is one cluster, whatever it used to be called.
                _ if abbreviates(key, "clusters", 1) => continue,
                Subject::Qos | Subject::Clusters if is_name => &mut query.names,
                Subject::Users if is_name => &mut query.users,
                Subject::Accounts if is_name => &mut query.accounts,
                _ if subject != Subject::Qos && abbreviates(key, "users", 1) => &mut query.users,
                _ if subject != Subject::Qos && abbreviates(key, "accounts", 2) => &mut query.accounts,
                _ => bail!("Unknown condition: {word}\ntry: user=NAME, account=NAME or format=FIELDS"),
            };
            list.extend(values.split(',').filter(|value| !value.is_empty()));
        }
        Ok(query)
    }
}

fn abbreviates(word: &str, whole: &str, least: usize) -> bool {
    word.len() >= least && whole.starts_with(&word.to_lowercase())
}

fn open_qos(row: &Association) -> impl Iterator<Item = (&String, &Rule)> {
    row.register.rules(RuleKind::Qos).filter(|(_, rule)| rule.admits(row.user.as_deref().unwrap_or_default()))
}

fn gpus(most: Option<u32>) -> String {
    text(&most.map(|most| format!("gres/gpu={most}")))
}

fn text(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

fn unset<T>(_: &T) -> String {
    String::new()
}
