//! `scontrol show`

use std::{env, io::Write, process::ExitCode};

use peerq_api::{
    request::GetStatus,
    text::printable,
    units::{expand_hosts, fold_hosts},
};
use peerq_model::{CLUSTER_NAME, Result, limits};
use serde_json::Value;

use super::{
    accounting_fields::node_list,
    format::{date, host_order, long_time, or_null, size},
    job_fields as fields, job_lookups, job_paths as paths, json,
    node_fields::{Host, gres, hosts, names, total_tres},
    steps::{Line, Named, Step},
    tres::Tres,
};
use crate::{
    client::{Daemon, Queue},
    compat::common::{
        Args, JobRow, SLURM_RELEASE, Stdout, invalid, parse_ids, reject, rows_of_all, unfinished_rows, with_attempts,
    },
    output::Gaps,
    spec::Selection,
};

const ENTITIES: &str = "job, step, node, partition, config, hostnames or hostlist";

pub fn show(words: &[String], args: &Args, out: &mut Stdout) -> anyhow::Result<ExitCode> {
    let words: Vec<&str> = words.iter().flat_map(|word| word.splitn(2, '=')).collect();
    let (subject, name) = (words.first().unwrap_or(&"").to_lowercase(), words.get(1).copied());
    let is_about = |names: &[&str]| subject.len() > 2 && names.iter().any(|name| name.starts_with(&subject));
    let (has_details, mut gaps) = (args.has("--details"), Gaps::default());
    let mut printer = Printer { out, args };
    if is_about(&["jobs", "jobid"]) {
        let rows = jobs(&Daemon::find()?, name, &mut gaps)?;
        printer.print("jobs", &rows, |row| job(row, has_details), json::queued_job, "No jobs in the system")?;
    } else if is_about(&["steps"]) {
        let lines = steps(&Daemon::find()?, name)?;
        printer.print("steps", &lines, step, json::running_step, "No job steps in the system")?;
    } else if is_about(&["nodes", "nodename"]) {
        let hosts = nodes(&Daemon::find()?, name)?;
        printer.print("nodes", &hosts, |host| node(host, has_details), json::node, "No nodes in the system")?;
    } else if is_about(&["partitions", "partitionname"]) {
        let daemon = Daemon::find()?;
        let (hosts, mut queues) = (hosts(&daemon)?, daemon.queues()?);
        queues.retain(|queue| name.is_none_or(|name| queue.has_name(name)));
        if let (Some(name), []) = (name, &queues[..]) {
            reject!("Partition {name} not found", remedy = "`sinfo`");
        }
        let all = Vec::from_iter(&hosts);
        printer.print("partitions", &queues, |it| partition(it, &all), |it| json::partition(it, &all), "")?;
    } else if is_about(&["reservations"]) {
        printer.print_none("reservations", "No reservations in the system")?;
    } else if is_about(&["licenses"]) {
        printer.print_none("licenses", "No licenses configured in Slurm.")?;
    } else if is_about(&["configuration"]) {
        config(out)?;
    } else if is_about(&["hostnames"]) {
        let list = name.map(Into::into).or(env::var("SLURM_JOB_NODELIST").ok());
        let list: String = list.ok_or(invalid!("host list is empty", remedy = "a list such as gpu[1-4]"))?;
        expand_hosts(&list)?.iter().try_for_each(|host| writeln!(out, "{}", printable(host)))?;
    } else if is_about(&["hostlistsorted"]) {
        let mut names = name.map(expand_hosts).transpose()?.unwrap_or_default();
        if subject.ends_with("sorted") {
            names.sort_by_cached_key(|name| host_order(name));
        }
        writeln!(out, "{}", printable(&fold_hosts(&names)))?;
    } else {
        reject!("invalid entity:{subject} for keyword:show", remedy = "{ENTITIES}");
    }
    Ok(gaps.report())
}

struct Printer<'a> {
    out: &'a mut Stdout,
    args: &'a Args,
}

impl Printer<'_> {
    /// `key` names the list in JSON, and `if_none` is what the text says of an empty one.
    fn print<T>(
        &mut self,
        key: &str,
        all: &[T],
        text: impl Fn(&T) -> Vec<String>,
        value: impl Fn(&T) -> Value,
        if_none: &str,
    ) -> std::io::Result<()> {
        if all.is_empty() {
            return self.print_none(key, if_none);
        } else if self.args.has("--json") {
            return json::print(self.out, key, all.iter().map(value));
        }
        let (gap, end) = if self.args.has("--oneliner") { (" ", "") } else { ("\n   ", "\n") };
        for lines in all.iter().map(text) {
            let lines: Vec<_> = lines.iter().filter(|line| !line.is_empty()).map(|line| printable(line)).collect();
            writeln!(self.out, "{}{end}", lines.join(gap))?;
        }
        Ok(())
    }

    fn print_none(&mut self, key: &str, text: &str) -> std::io::Result<()> {
        if self.args.has("--json") { json::print(self.out, key, []) } else { writeln!(self.out, "{text}") }
    }
}

/// Clients skip its first line.
fn config(out: &mut Stdout) -> anyhow::Result<()> {
    let values = [
        // This is how clients tell that `sacct` works.
        ("AccountingStorageType", "accounting_storage/slurmdbd"),
        ("ClusterName", CLUSTER_NAME),
        ("GresTypes", "gpu"),
        ("MaxArraySize", &limits::ARRAY_TASKS.to_string()),
        ("SelectType", "select/cons_tres"),
        // The local node stands for the controller.
        ("SlurmctldHost[0]", &Daemon::find()?.call(&GetStatus)?.node),
        ("SLURM_VERSION", SLURM_RELEASE),
    ];
    writeln!(out, "Configuration data as of {}", date(Some(fields::now_ms()), ""))?;
    Ok(values.iter().try_for_each(|(key, value)| writeln!(out, "{key:<23} = {}", printable(value)))?)
}

/// Without ids, all that have not ended.
fn named_rows(daemon: &Daemon, ids: &[Selection]) -> Result<Vec<JobRow>> {
    let (named, missing) = rows_of_all(daemon, ids)?;
    if !missing.is_empty() {
        reject!("Invalid job id specified", remedy = "`sacct`");
    }
    if ids.is_empty() { unfinished_rows(daemon) } else { Ok(named) }
}

fn jobs(daemon: &Daemon, ids: Option<&str>, gaps: &mut Gaps) -> Result<Vec<JobRow>> {
    let rows = named_rows(daemon, &parse_ids(ids.as_slice())?)?;
    let mut rows = fields::by_task(with_attempts(daemon, rows, gaps)?, false);
    job_lookups::add_all(daemon, &mut rows).map(|()| rows)
}

fn steps(daemon: &Daemon, ids: Option<&str>) -> Result<Vec<Line>> {
    let named = Named::parse(&ids.iter().flat_map(|ids| ids.split(',')).collect::<Vec<_>>())?;
    let lines = Line::running_steps(daemon, named_rows(daemon, &named.jobs())?)?;
    Ok(lines.into_iter().filter(|line| named.admits(line)).collect())
}

fn nodes(daemon: &Daemon, list: Option<&str>) -> Result<Vec<Host>> {
    let (mut hosts, names) = (hosts(daemon)?, list.map(expand_hosts).transpose()?);
    let is_unknown = |name: &&String| !hosts.iter().any(|host| host.node.name == **name);
    if let Some(unknown) = names.iter().flatten().find(is_unknown) {
        reject!("Node {unknown} not found", remedy = "`sinfo -N`");
    }
    hosts.retain(|host| names.as_ref().is_none_or(|names| names.contains(&host.node.name)));
    Ok(hosts)
}

/// An empty line is left out.
fn optional(key: &str, value: Option<impl std::fmt::Display>) -> String {
    value.map(|value| format!("{key}={value}")).unwrap_or_default()
}

fn job(row: &JobRow, has_details: bool) -> Vec<String> {
    let (job, hosts) = (&row.job, |names: &[String]| or_null(Some(fold_hosts(names))));
    let throttle = job.array.as_ref().and_then(|array| array.indices.max_running);
    let array = row.tasks.as_ref().map(|tasks| format!(" ArrayJobId={} ArrayTaskId={tasks}", job.id));
    let array = array.unwrap_or_default() + &optional(" ArrayTaskThrottle", throttle);
    let (account, qos, state) = (or_null(job.account.as_ref()), or_null(job.qos.as_ref()), fields::state(row));
    let group = or_null(fields::group(row).map(|(name, gid)| format!("{name}({gid})")));
    let (requeue, restarts, batch) = (u8::from(job.may_rerun), fields::restarts(row), u8::from(fields::is_batch(row)));
    let (limit, ending) = (job.time_limit_s.map_or("UNLIMITED".into(), long_time), fields::ending(row));
    let (cpus, ranks, each) = (row.all_cpus(), fields::ranks(row), job.layout.cpus_per_rank.unwrap_or(1));
    let memory = format!("{}={}", fields::mem_per_cpu_mib(row).map_or("Node", |_| "CPU"), fields::memory(row));
    let (when, planned) = (|ms| date(ms, "Unknown"), Some(fields::planned_nodes(row)).filter(|it| !it.is_empty()));
    let mut lines = vec![
        format!("JobId={}{array} JobName={}", fields::raw_id(row), job.name),
        format!("UserId={}({}) GroupId={group} MCS_label=N/A", job.user, job.uid),
        format!("Priority={} Nice={} Account={account} QOS={qos}", fields::priority(row), -job.priority),
        format!("JobState={state} Reason={} Dependency={}", fields::reason(row), fields::dependency(row)),
        format!(
            "Requeue={requeue} Restarts={restarts} BatchFlag={batch} Reboot=0 ExitCode={}",
            fields::ending_text(ending)
        ),
        format!("RunTime={} TimeLimit={limit} TimeMin=N/A", long_time(row.elapsed_s())),
        format!("SubmitTime={} EligibleTime={}", when(Some(job.submitted_ms)), when(fields::eligible_ms(row))),
        format!("StartTime={} EndTime={} Deadline=N/A", when(fields::start_ms(row)), when(fields::end_ms(row))),
        format!("Partition={} AllocNode:Sid={}:0", row.queues(), job.origin),
        format!("ReqNodeList={} ExcNodeList={}", hosts(&job.on), hosts(&job.not_on)),
        format!("NodeList={}{}", fields::nodes(row), optional(" SchedNodeList", planned)),
        optional("BatchHost", row.nodes.first()),
        format!("NumNodes={} NumCPUs={cpus} NumTasks={ranks} CPUs/Task={each} ReqB:S:C:T=0:0:*:*", job.node_count),
        format!("ReqTRES={}", fields::asked_tres(row).text()),
        format!("AllocTRES={}", or_null(fields::given_tres(row).map(Tres::text))),
        format!("Socks/Node=* NtasksPerN:B:S:C={}:0:*:* CoreSpec=*", job.layout.ranks_per_node.unwrap_or(0)),
    ];
    if let Some((_, mem_mib)) = row.given().filter(|_| has_details && row.is_live()) {
        lines.push(format!("JOB_GRES={}", or_null(row.gpus.as_ref().map(|gpus| gres(gpus.iter())))));
        lines
            .extend(row.nodes.iter().map(|it| format!("  Nodes={it} Mem={mem_mib} GRES={}", fields::gres_on(row, it))));
    }
    let (min_cpus, scratch) = (fields::min_cpus(row), size(job.tmp_mib.unwrap_or(0)));
    let of_batch = |line: String| if fields::is_batch(row) { line } else { String::new() };
    lines.extend([
        format!("MinCPUsNode={min_cpus} MinMemory{memory} MinTmpDiskNode={scratch}"),
        format!("Features={} DelayBoot=00:00:00", or_null(Some(fields::features(row)))),
        format!("OverSubscribe=NO Exclusive={} Contiguous=0 Licenses=(null) Network=(null)", fields::exclusive(row)),
        format!("Command={}", or_null(row.command.as_ref())),
        format!("WorkDir={}", job.workdir),
        optional("Comment", job.comment.as_ref()),
        of_batch(format!("StdErr={}", or_null(paths::error(row)))),
        of_batch(format!("StdIn={}", paths::input(row))),
        of_batch(format!("StdOut={}", or_null(paths::output(row)))),
        optional("TresPerNode", fields::gres(row)),
        optional("TresPerTask", fields::tres_per_task(row)),
    ]);
    lines
}

fn step(line: &Line) -> Vec<String> {
    let (row, tres, step) = (&line.row, line.tres(), line.step.as_ref());
    let (id, started, state) = (line.id(fields::id(row)), date(line.started_ms(), ""), line.state());
    let (ranks, name) = (or_null(step.map(Step::ranks)), or_null(step.map(|step| &step.name)));
    vec![
        format!("StepId={id} UserId={} StartTime={started} TimeLimit=UNLIMITED", row.job.uid),
        format!("State={state} Partition={} NodeList={}", row.queue(), node_list(line)),
        format!("Nodes={} CPUs={} Tasks={ranks} Name={name}", or_null(tres.map(|it| it.nodes)), line.cpus()),
        format!("TRES={}", or_null(tres.map(Tres::sorted_text))),
    ]
}

fn node(host: &Host, has_details: bool) -> Vec<String> {
    let (node, features, [configured, allocated]) = (&host.node, or_null(Some(host.features())), host.tres());
    let (mib, used_mib, free_mib) = (node.mem_mib, node.used_mem_mib, host.free_mem_mib());
    vec![
        format!("NodeName={} CoresPerSocket={}", node.name, node.cpus),
        format!("CPUAlloc={} CPUEfctv={1} CPUTot={1} CPULoad=N/A", node.used_cpus, node.cpus),
        format!("AvailableFeatures={features}"),
        format!("ActiveFeatures={features}"),
        format!("Gres={}", or_null(Some(host.gres()))),
        optional("GresUsed", has_details.then(|| host.gres_used())),
        format!("NodeAddr={} NodeHostName={} Version={SLURM_RELEASE}", host.address(), node.name),
        format!("RealMemory={mib} AllocMem={used_mib} FreeMem={free_mib} Sockets=1 Boards=1"),
        format!("State={} ThreadsPerCore=1 TmpDisk={} Weight=1", host.flags().join("+"), node.tmp_mib),
        format!("Partitions={}", or_null(Some(node.partitions.join(",")))),
        format!("CfgTRES={configured}"),
        format!("AllocTRES={allocated}"),
        // Clients count on the brackets, which in Slurm say who gave the reason and when.
        optional("Reason", node.reason.as_ref().map(|reason| format!("{reason} [Unknown@Unknown]"))),
    ]
}

fn partition(queue: &Queue, hosts: &[&Host]) -> Vec<String> {
    let (members, rule) = (Vec::from_iter(hosts.iter().copied().filter(|host| queue.has(&host.node))), &queue.rule);
    let (tres, yes) = (total_tres(&members), |is_so| if is_so { "YES" } else { "NO" });
    vec![
        format!("PartitionName={}", queue.name),
        format!("AllocNodes=ALL Default={} QoS=N/A", yes(queue.is_default)),
        format!("DefaultTime={} Hidden=NO", rule.default_time.map_or("NONE".into(), |it| long_time(it.as_secs()))),
        format!("MaxNodes=UNLIMITED MaxTime={} MinNodes=0", queue.max_time_s().map_or("UNLIMITED".into(), long_time)),
        format!("Nodes={}", names(&members)),
        format!("RootOnly={} OverSubscribe=NO", yes(rule.users == ["root"])),
        format!("State=UP TotalCPUs={} TotalNodes={}", tres.cpus, tres.nodes),
        format!(
            "DefMemPerNode={} MaxMemPerNode=UNLIMITED",
            rule.default_mem_mib.map_or("UNLIMITED".into(), |it| it.to_string())
        ),
        format!("TRES={}", tres.text()),
    ]
}
