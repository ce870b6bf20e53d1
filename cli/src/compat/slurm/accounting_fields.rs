//! The columns of `sacct` and `sstat`.

use std::sync::LazyLock;

use itertools::Itertools;
use peerq_model::{CLUSTER_NAME, JobState};

use super::{
    accounting_table::Field,
    format::{cpu_time, date, long_time, size, used_disk, used_memory},
    job_fields as fields, job_paths as paths,
    steps::{CPU_MS, Line, MEMORY_BYTES, Part, READ_BYTES, Reading, Step, WRITTEN_BYTES},
    tres::Tres,
};
use crate::compat::common::JobRow;

/// In the order of their names, by which an abbreviation finds its field.
pub static FIELDS: LazyLock<Vec<Field<Line>>> = LazyLock::new(|| {
    let blank = |(width, titles): &(i16, &'static str)| {
        titles.split(' ').map(|title| -> Field<Line> { (title, *width, |_| String::new()) }).collect_vec()
    };
    let all = KNOWN.iter().copied().chain(BLANK.iter().flat_map(blank));
    all.sorted_by_cached_key(|field| field.0.to_lowercase()).collect()
});

/// By width, the columns of what Peerq does not have or does not measure.
const BLANK: &[(i16, &str)] = &[
    (-21, "DBIndex"),
    (6, "QOSRAW"),
    (7, "AssocID"),
    (8, "FailedNode MaxPages ReservationId"),
    (9, "Layout"),
    (10, "AveCPUFreq AvePages AveVMSize Licenses MaxVMSize ReqCPUFreq SystemCPU UserCPU WCKey WCKeyID"),
    (11, "SegmentSize"),
    (12, "MaxPagesNode McsLabel"),
    (13, "ReqCPUFreqGov ReqCPUFreqMax ReqCPUFreqMin"),
    (14, "ConsumedEnergy Extra MaxPagesTask MaxVMSizeNode MaxVMSizeTask OriginalSLUID SLUID"),
    (15, "AdminComment SystemComment"),
    (16, "BlockID"),
    (17, "ConsumedEnergyRaw"),
    (18, "TRESUsageInMaxTask TRESUsageInMinTask"),
    (19, "Container Flags TRESUsageOutMaxTask TRESUsageOutMinTask"),
    (20, "ReqReservation Reservation"),
];

const KNOWN: &[Field<Line>] = &[
    ("JobID", -12, |it| it.id(fields::id(&it.row))),
    ("JobIDRaw", -12, |it| it.id(fields::raw_id(&it.row))),
    ("JobName", 10, |it| it.step.as_ref().map_or(&it.row.job.name, |step| &step.name).clone()),
    ("Account", 10, |it| it.row.job.account.clone().unwrap_or_default()),
    ("Cluster", 10, |_| CLUSTER_NAME.into()),
    ("State", 10, Line::state),
    ("ExitCode", 8, |it| fields::ending_text(it.ending())),
    ("AllocCPUS", 10, |it| it.cpus().to_string()),
    ("NCPUS", 10, |it| it.cpus().to_string()),
    ("AllocNodes", 10, |it| it.tres().map_or(0, |tres| tres.nodes).to_string()),
    ("AllocTRES", 10, |it| it.tres().map(Tres::sorted_text).unwrap_or_default()),
    ("ReqCPUS", 8, |it| asked(it).cpus.to_string()),
    ("ReqNodes", 8, |it| asked(it).nodes.to_string()),
    ("NNodes", 8, |it| asked(it).nodes.to_string()),
    ("NodeList", 15, node_list),
    ("Submit", 19, |it| date(Some(it.step.as_ref().map_or(it.row.job.submitted_ms, |step| step.started_ms)), "")),
    ("Eligible", 19, |it| date(it.step.as_ref().map(|it| it.started_ms).or(fields::eligible_ms(&it.row)), "Unknown")),
    ("Start", 19, |it| date(it.started_ms(), if it.row.state.is_final() { "None" } else { "Unknown" })),
    ("End", 19, |it| date(it.ended_ms(), "Unknown")),
    ("Elapsed", 10, |it| long_time(it.elapsed_s())),
    ("ElapsedRaw", 10, |it| it.elapsed_s().to_string()),
    ("Suspended", 10, |it| long_time(it.suspended_s())),
    ("CPUTime", 10, |it| long_time(it.elapsed_s().saturating_mul(it.cpus()))),
    ("CPUTimeRAW", 10, |it| it.elapsed_s().saturating_mul(it.cpus()).to_string()),
    ("TotalCPU", 10, |it| cpu_time(it.total(CPU_MS).unwrap_or(0))),
    // Only a job has these.
    ("User", 9, |it| of_job(it, |row| row.job.user.clone())),
    ("UID", 6, |it| of_job(it, |row| row.job.uid.to_string())),
    ("Group", 9, |it| of_job(it, |row| fields::group(row).map(|(name, _)| name).unwrap_or_default())),
    ("GID", 6, |it| of_job(it, |row| fields::group(row).map(|(_, gid)| gid.to_string()).unwrap_or_default())),
    ("Partition", 10, |it| of_job(it, |row| row.queue().into())),
    ("QOS", 10, |it| of_job(it, |row| row.job.qos.clone().unwrap_or_default())),
    ("QOSREQ", 10, |it| of_job(it, |row| row.job.qos.clone().unwrap_or_default())),
    ("Comment", 14, |it| of_job(it, |row| row.job.comment.clone().unwrap_or_default())),
    ("Constraints", 19, |it| of_job(it, fields::features)),
    ("Exclusive", 14, |it| of_job(it, fields::exclusive)),
    ("OverSubscribe", 14, |it| of_job(it, |_| "NO".into())),
    ("Priority", 10, |it| of_job(it, |row| fields::priority(row).to_string())),
    ("Reason", 22, |it| of_job(it, fields::reason)),
    ("DerivedExitCode", 15, |it| of_job(it, |_| fields::ending_text(it.derived_ending()))),
    ("Restarts", 8, |it| of_job(it, |row| fields::restarts(row).to_string())),
    ("ReqMem", 10, |it| of_job(it, |row| fields::asked_tres(row).mem_mib.map(size).unwrap_or_default())),
    ("ReqTRES", 10, |it| of_job(it, |row| fields::asked_tres(row).sorted_text())),
    ("Planned", 10, |it| of_job(it, |row| long_time(fields::waited_s(row)))),
    ("PlannedCPU", 10, |it| of_job(it, |row| long_time(waited_core_s(row)))),
    ("PlannedCPURAW", 13, |it| of_job(it, |row| waited_core_s(row).to_string())),
    ("Timelimit", 10, |it| of_job(it, |row| row.job.time_limit_s.map_or("UNLIMITED".into(), long_time))),
    ("TimelimitRaw", 10, |it| {
        of_job(it, |row| row.job.time_limit_s.map_or("UNLIMITED".into(), |limit| limit.div_ceil(60).to_string()))
    }),
    ("WorkDir", 20, |it| of_job(it, |row| row.job.workdir.clone())),
    ("StdIn", 20, |it| of_job(it, paths::input)),
    ("StdOut", 20, |it| of_job(it, |row| paths::output(row).unwrap_or_default())),
    ("StdErr", 20, |it| of_job(it, |row| paths::error(row).unwrap_or_default())),
    ("SubmitLine", 20, |it| of_job(it, submit_line)),
    // Slurm puts this in the state, as "CANCELLED by UID", which Snakemake would take for a job that has not ended.
    ("CancelledBy", 11, |it| of_job(it, cancelled_by)),
    // Only a step has these.
    ("NTasks", 8, |it| of_step(it, |step| Some(step.ranks().to_string()))),
    ("AveCPU", 10, |it| of_step(it, |step| step.mean(CPU_MS).map(whole_time))),
    ("MinCPU", 10, |it| of_step(it, |step| least(step, CPU_MS).map(|(ms, _)| whole_time(ms)))),
    ("MinCPUNode", 10, |it| of_step(it, |step| least(step, CPU_MS).map(node))),
    ("MinCPUTask", 10, |it| only_rank(it, CPU_MS)),
    ("AveRSS", 10, |it| of_step(it, |step| step.mean(MEMORY_BYTES).map(used_memory))),
    ("MaxRSS", 10, |it| of_step(it, |step| most(step, MEMORY_BYTES).map(|(bytes, _)| used_memory(bytes)))),
    ("MaxRSSNode", 10, |it| of_step(it, |step| most(step, MEMORY_BYTES).map(node))),
    ("MaxRSSTask", 10, |it| only_rank(it, MEMORY_BYTES)),
    ("AveDiskRead", 14, |it| of_step(it, |step| step.mean(READ_BYTES).map(used_disk))),
    ("MaxDiskRead", 12, |it| of_step(it, |step| most(step, READ_BYTES).map(|(bytes, _)| used_disk(bytes)))),
    ("MaxDiskReadNode", 15, |it| of_step(it, |step| most(step, READ_BYTES).map(node))),
    ("MaxDiskReadTask", 15, |it| only_rank(it, READ_BYTES)),
    ("AveDiskWrite", 14, |it| of_step(it, |step| step.mean(WRITTEN_BYTES).map(used_disk))),
    ("MaxDiskWrite", 12, |it| of_step(it, |step| most(step, WRITTEN_BYTES).map(|(bytes, _)| used_disk(bytes)))),
    ("MaxDiskWriteNode", 16, |it| of_step(it, |step| most(step, WRITTEN_BYTES).map(node))),
    ("MaxDiskWriteTask", 16, |it| only_rank(it, WRITTEN_BYTES)),
    ("TRESUsageInAve", 14, |it| amounts(it, TAKEN_IN, Step::mean)),
    ("TRESUsageInMax", 14, |it| amounts(it, TAKEN_IN, |step, reading| Some(most(step, reading)?.0))),
    ("TRESUsageInMin", 14, |it| amounts(it, TAKEN_IN, |step, reading| Some(least(step, reading)?.0))),
    ("TRESUsageInTot", 14, |it| amounts(it, TAKEN_IN, Step::total)),
    ("TRESUsageInMaxNode", 18, |it| places(it, TAKEN_IN, most)),
    ("TRESUsageInMinNode", 18, |it| places(it, TAKEN_IN, least)),
    ("TRESUsageOutAve", 15, |it| amounts(it, PUT_OUT, Step::mean)),
    ("TRESUsageOutMax", 15, |it| amounts(it, PUT_OUT, |step, reading| Some(most(step, reading)?.0))),
    ("TRESUsageOutMin", 15, |it| amounts(it, PUT_OUT, |step, reading| Some(least(step, reading)?.0))),
    ("TRESUsageOutTot", 15, |it| amounts(it, PUT_OUT, Step::total)),
    ("TRESUsageOutMaxNode", 19, |it| places(it, PUT_OUT, most)),
    ("TRESUsageOutMinNode", 19, |it| places(it, PUT_OUT, least)),
];

/// The names of readings in the `TRESUsage` columns, with how each is written.
type Usage = &'static [(&'static str, Reading, fn(u64) -> String)];

const TAKEN_IN: Usage =
    &[("cpu", CPU_MS, whole_time), ("fs/disk", READ_BYTES, |it| it.to_string()), ("mem", MEMORY_BYTES, used_memory)];
const PUT_OUT: Usage = &[("fs/disk", WRITTEN_BYTES, |it| it.to_string())];

pub fn node_list(line: &Line) -> String {
    match &line.step {
        Some(step) => step.nodes(),
        None if line.row.nodes.is_empty() => "None assigned".into(),
        None => fields::nodes(&line.row),
    }
}

/// A script that came from no file goes by its job's name.
pub fn submit_line(row: &JobRow) -> String {
    row.command.as_deref().map(|line| if line.is_empty() { &row.job.name } else { line }).unwrap_or_default().into()
}

pub fn cancelled_by(row: &JobRow) -> String {
    if row.state == JobState::Cancelled { row.cancelled_by().unwrap_or(&row.job.user).into() } else { String::new() }
}

pub fn most(step: &Step, reading: Reading) -> Option<(u64, &Part)> {
    step.by_node(reading).max_by_key(|(amount, _)| *amount)
}

pub fn least(step: &Step, reading: Reading) -> Option<(u64, &Part)> {
    step.by_node(reading).min_by_key(|(amount, _)| *amount)
}

fn of_job(line: &Line, value: impl Fn(&JobRow) -> String) -> String {
    if line.step.is_none() { value(&line.row) } else { String::new() }
}

fn of_step(line: &Line, value: impl Fn(&Step) -> Option<String>) -> String {
    line.step.as_ref().and_then(value).unwrap_or_default()
}

fn asked(line: &Line) -> Tres {
    line.tres().filter(|_| line.step.is_some()).unwrap_or_else(|| fields::asked_tres(&line.row))
}

fn waited_core_s(row: &JobRow) -> u64 {
    fields::waited_s(row).saturating_mul(fields::asked_tres(row).cpus)
}

fn whole_time(ms: u64) -> String {
    long_time(ms / 1000)
}

fn node((_, part): (u64, &Part)) -> String {
    part.node.clone()
}

/// Which of several ranks used the most is not known.
fn only_rank(line: &Line, reading: Reading) -> String {
    of_step(line, |step| step.total(reading).filter(|_| step.ranks() == 1).map(|_| "0".into()))
}

/// The GPUs are measured for the job, so their readings go with its batch step.
fn amounts(line: &Line, usage: Usage, amount: fn(&Step, Reading) -> Option<u64>) -> String {
    of_step(line, |step| {
        let own =
            usage.iter().filter_map(|(name, reading, text)| Some(format!("{name}={}", text(amount(step, *reading)?))));
        let has_gpus = step.number.is_none() && usage.len() == TAKEN_IN.len();
        let gpus = line.attempt.as_ref().and_then(|attempt| attempt.gpu_use).filter(|_| has_gpus);
        let gpus = gpus.map(|(percent, mib)| format!("gres/gpumem={},gres/gpuutil={percent}", size(mib)));
        Some(own.chain(gpus).sorted().join(","))
    })
}

fn places(line: &Line, usage: Usage, find: fn(&Step, Reading) -> Option<(u64, &Part)>) -> String {
    let place = |step, name, reading| Some(format!("{name}={}", node(find(step, reading)?)));
    let all = line.step.iter().flat_map(|step| usage.iter().filter_map(move |it| place(step, it.0, it.1)));
    all.format(",").to_string()
}
