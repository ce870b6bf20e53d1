//! `sacctmgr`, which only lists.

use std::process::ExitCode;

use anyhow::{Result, bail};
use peerq_model::{CLUSTER_NAME, Rule, RuleKind};

use super::{
    accounting_table::{AccountingTable, Field},
    associations::{AccountDatabase, Association},
    format::long_time,
};
use crate::compat::common::{Args, Stdout, Style, Syntax, invalid, reject};

pub const OPERANDS: &str = "list account | association | cluster | qos | user [NAME]... [format=FIELDS]";

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-s --associations, -n --noheader, -p --parsable, -P --parsable2, -r --readonly"],
    ignored: "-i --immediate, -Q --quiet, -v --verbose",
    refused: &[("--json, --yaml", "use `peerq set --json`")],
};

/// The limits that Peerq lacks have their columns, which stay empty as they do in Slurm where none is set.
const FIELDS: &[Field<Association>] = &[
    ("Cluster", 10, |_| CLUSTER_NAME.into()),
    ("Account,Acct", 10, |it| text(&it.account)),
    ("User", 10, |it| text(&it.user)),
    ("Def Acct,DefAcct,DefaultAccount", 10, |it| {
        text(&it.user.as_ref().and_then(|user| it.database.default_account(user)))
    }),
    ("Admin,AdminLevel", 9, |it| {
        let is_admin = |user: &String| user == "root" || it.database.admins.contains(user);
        text(&it.user.as_ref().map(|user| if is_admin(user) { "Administrator" } else { "None" }))
    }),
    ("Descr,Description", 20, |it| text(&it.account)),
    ("Org,Organization", 20, |it| text(&it.account)),
    ("ParentName", 10, |it| text(&it.user.is_none().then_some("root"))),
    ("Share,Shares,FairShare", 9, |it| it.shares().to_string()),
    ("GrpJobs", 7, |it| text(&it.field(|rule| rule.max_jobs).filter(|_| it.user.is_none()))),
    ("MaxJobs", 7, |it| text(&it.field(|rule| rule.max_jobs).filter(|_| it.user.is_some()))),
    ("GrpTRES", 13, |it| {
        resources(it.field(|rule| rule.max_cpus), it.field(|rule| rule.max_mem_mib), it.field(|rule| rule.max_gpus))
    }),
    ("QOS,QOSLevel", 20, |it| allowed_qos(it).map(|(name, _)| &**name).collect::<Vec<_>>().join(",")),
    ("Def QOS,DefQOS,DefaultQOS", 9, |it| text(&allowed_qos(it).find(|(_, rule)| rule.is_default).map(|it| it.0))),
    ("Partition", 10, unset),
    ("Priority", 10, unset),
    ("GrpSubmit,GrpSubmitJobs", 9, |it| text(&it.field(|rule| rule.max_waiting).filter(|_| it.user.is_none()))),
    ("GrpWall", 11, unset),
    ("GrpTRESMins", 13, |it| {
        text(&it.field(|rule| rule.gpu_time).map(|time| format!("gres/gpu={}", (time.as_secs() + 30) / 60)))
    }),
    ("MaxTRES,MaxTRESPerJob", 13, unset),
    ("MaxTRESPerNode", 14, unset),
    ("MaxSubmit,MaxSubmitJobs", 9, |it| text(&it.field(|rule| rule.max_waiting).filter(|_| it.user.is_some()))),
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
    ("MaxWall,MaxWallDurationPerJob", 11, |it| text(&it.1.max_time.map(|max| long_time(max.as_secs())))),
    ("MaxTRESPU,MaxTRESPerUser", 13, |it| resources(it.1.max_cpus, it.1.max_mem_mib, it.1.max_gpus)),
    ("MaxJobsPU,MaxJobsPerUser", 9, |it| text(&it.1.max_jobs)),
    ("GrpTRES", 13, unset),
    ("GrpJobs", 7, unset),
    ("MaxTRES,MaxTRESPerJob", 13, unset),
    ("MaxSubmitPU,MaxSubmitJobsPerUser", 11, |it| text(&it.1.max_waiting)),
    ("MinTRES", 13, unset),
];

const ASSOCIATION_FORMAT: &str = "Cluster Account User Partition Share Priority GrpJobs GrpTRES GrpSubmit GrpWall \
    GrpTRESMins MaxJobs MaxTRES MaxTRESPerNode MaxSubmit MaxWall MaxTRESMins QOS DefQOS GrpTRESRunMins";
const USER_ASSOCIATION_FORMAT: &str = "User DefAcct Admin Cluster Account Partition Share Priority MaxJobs MaxNodes \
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

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let subject = subject(&args.operands)?;
    let query = Query::read(subject, &args.operands[2..])?;
    let is_full = query.has_associations || args.has("--associations");
    let default = match subject {
        Subject::Accounts if is_full => "Account Descr Org Cluster ParentName User Share GrpJobs GrpTRES MaxJobs QOS",
        Subject::Accounts => "Account Descr Org",
        Subject::Associations => ASSOCIATION_FORMAT,
        Subject::Clusters => "Cluster",
        Subject::Qos => "Name Priority MaxWall MaxTRESPU MaxJobsPU",
        Subject::Users if is_full => USER_ASSOCIATION_FORMAT,
        Subject::Users => "User DefAcct Admin",
    };
    let format = if query.format.is_empty() { &[default] } else { &query.format[..] };
    let database = AccountDatabase::fetch(&query.users)?;
    let is_named = |name: &str| query.names.is_empty() || query.names.iter().any(|it| it.eq_ignore_ascii_case(name));
    if subject == Subject::Qos {
        let named = database.rules(RuleKind::Qos).filter(|(name, _)| is_named(name));
        let rows: Vec<_> = named.map(|(name, rule)| (name.clone(), rule.clone())).collect();
        AccountingTable::new(format, QOS_FIELDS, args)?.print(out, &rows)?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut rows = database.associations();
    rows.retain(|row| row.has_account_in(&query.accounts) && row.has_user_in(&query.users));
    match subject {
        Subject::Clusters => rows = vec![Association { database, account: None, user: None }],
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
    // Clients read every line as an account's name.
    let needs_account = subject != Subject::Clusters && (subject != Subject::Users || is_full);
    rows.retain(|row| (row.account.is_some() || !needs_account) && is_named(CLUSTER_NAME));
    AccountingTable::new(format, FIELDS, args)?.print(out, &rows)?;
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
    let word = |index: usize| operands.get(index).map_or("", String::as_str);
    if !abbreviates(word(0), "list", 1) && !abbreviates(word(0), "show", 3) {
        let remedy = "`peerq set account`, `peerq set user` or `peerq set qos`; `peerq import` loads a dump";
        bail!(invalid!("{:?} is not supported; only list and show are", word(0)).remedy(remedy));
    }
    match SUBJECTS.into_iter().find(|(name, min, _)| abbreviates(word(1), name, *min)) {
        Some((.., subject)) => Ok(subject),
        None => bail!(invalid!("cannot list {:?}", word(1)).remedy("account, association, cluster, qos or user")),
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
                _ => reject!("Unknown condition: {word}", remedy = "user=NAME, account=NAME or format=FIELDS"),
            };
            list.extend(values.split(',').filter(|value| !value.is_empty()));
        }
        Ok(query)
    }
}

fn abbreviates(word: &str, whole: &str, min: usize) -> bool {
    word.len() >= min && whole.starts_with(&word.to_lowercase())
}

fn allowed_qos(row: &Association) -> impl Iterator<Item = (&String, &Rule)> {
    row.database.rules(RuleKind::Qos).filter(|(_, rule)| rule.admits(row.user.as_deref().unwrap_or_default()))
}

fn resources(cpus: Option<u32>, mem_mib: Option<u64>, gpus: Option<u32>) -> String {
    let all = [
        cpus.map(|it| format!("cpu={it}")),
        mem_mib.map(|it| format!("mem={it}M")),
        gpus.map(|it| format!("gres/gpu={it}")),
    ];
    Vec::from_iter(all.into_iter().flatten()).join(",")
}

fn text(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

fn unset<T>(_: &T) -> String {
    String::new()
}
