//! `sbatch`, and the options that it shares with `#SBATCH`, `srun` and `salloc`.

use std::{env, ffi::OsString, fs::File, io::Read, process::ExitCode, sync::Arc};

use itertools::Itertools;
use jiff::Zoned;
use peerq_api::{Forecast, request, units::fold_hosts};
use peerq_model::{After, Dependency, Dialect, Error, NodeSet, ONLY_QUEUE, Reach, Result, Warning, limits};

use super::{
    constraint,
    format::{date, or_null},
    refused_options,
    values::{self, size_mib},
};
use crate::{
    client::Daemon,
    compat::{
        common::{
            CommandLine, Header, OptionReader, Setter, Style, Syntax, array, count_within, cpu_count, invalid,
            node_count, non_empty, parse_u64, priority, put, rank_count, reject, split_list,
        },
        lsf::bsub::Bsub,
        pbs::qsub::Qsub,
    },
    output::{remark, say},
    session::{prepare, read_stdin_script, submit},
    spec::{Export, JobRef, JobSpec, Per, Program, Propagation, parse_job_ref, parse_warning},
};

#[derive(Default)]
pub struct Sbatch {
    pub spec: JobSpec,
    wrapped: Option<String>,
    ignores_pbs: bool,
    is_parsable: bool,
    is_quiet: bool,
    pub is_test: bool,
    /// The list of nodes has an entry for each task.
    is_arbitrary: bool,
    /// Variables that pass the text of some options on to the job.
    variables: Vec<(&'static str, String)>,
}

pub const SYNTAX: Syntax<Setter<Sbatch>> = Syntax {
    style: Style::Getopt,
    supported: &[
        ("-A --account=", |it, name| put(&mut it.spec.class().payer.account, non_empty(name))),
        ("-a --array=", |it, range| put(&mut it.spec.request.array, Some(array(range)?))),
        ("-b --begin=", |it, when| put(&mut it.spec.request.begin, Some(values::parse_time(when, &Zoned::now())?))),
        ("-D --workdir --chdir=", |it, dir| put(&mut it.spec.workdir, non_empty(dir))),
        ("--comment=", |it, text| put(&mut it.spec.request.comment, non_empty(text))),
        ("-C --constraint=", Sbatch::constrain),
        ("--cpus-per-gpu=", |it, count| it.set_cpus("--cpus-per-gpu", Per::Gpu, count)),
        ("-c --cpus-per-task=", |it, count| it.set_cpus("--cpus-per-task", Per::Rank, count)),
        ("-d --dependency=", Sbatch::depend),
        ("-m --distribution=", |it, text| {
            put(&mut it.set_variable("SLURM_DISTRIBUTION", text).is_arbitrary, text.starts_with("arbitrary"))
        }),
        ("-e --error=", |it, path| put(&mut it.spec.request.error, pattern(path).map(Into::into))),
        ("-x --exclude=", |it, list| put(&mut it.spec.class().needs.not_on, values::hosts(list)?)),
        ("--exclusive?", |it, whom| match whom {
            "" | "exclusive" | "user" | "mcs" | "topo" => put(&mut it.spec.class().needs.exclusive, true),
            _ => Err(invalid!("leave the value out")),
        }),
        ("--export=", Sbatch::export),
        ("--export-file=", Sbatch::export_file),
        ("--get-user-env?", |it, _| put(&mut it.spec.export.has_login, true)),
        ("-G --gpus=", |it, gpus| it.set_variable("SLURM_GPUS", gpus).set_gpus(Per::Job, gpus)),
        ("--gpus-per-node=", |it, gpus| it.set_variable("SLURM_GPUS_PER_NODE", gpus).set_gpus(Per::Node, gpus)),
        ("--gpus-per-task=", |it, gpus| it.set_gpus(Per::Rank, gpus)),
        ("--gres=", Sbatch::set_resources),
        ("-H --hold", |it, _| put(&mut it.spec.request.held, true)),
        ("--ignore-pbs", |it, _| put(&mut it.ignores_pbs, true)),
        ("-i --input=", |it, path| put(&mut it.spec.request.input, pattern(path).map(Into::into))),
        ("-J --job-name=", |it, name| put(&mut it.spec.name, non_empty(name))),
        ("--kill-on-invalid-dep=", |it, answer| match &*answer.to_lowercase() {
            "yes" => put(&mut it.spec.request.outlives_dependency, false),
            "no" => put(&mut it.spec.request.outlives_dependency, true),
            _ => Err(invalid!("give yes or no")),
        }),
        ("--mail-type=", Sbatch::mail),
        ("--mail-user=", |it, list| put(&mut it.spec.mail.to, split_list(list))),
        ("--mem=", |it, size| it.set_memory("--mem", Per::Node, size)),
        ("--mem-per-cpu=", |it, size| it.set_memory("--mem-per-cpu", Per::Cpu, size)),
        ("--mem-per-gpu=", |it, size| it.set_memory("--mem-per-gpu", Per::Gpu, size)),
        ("--mincpus=", |it, count| put(it.spec.shape.cpus.entry(Per::Node).or_default(), cpu_count(count)?)),
        ("--nice?", |it, by| put(&mut it.spec.class().priority, -priority(if by.is_empty() { "100" } else { by })?)),
        ("--no-requeue", |it, _| put(&mut it.spec.request.no_requeue, true)),
        ("-F --nodefile=", |it, path| put(&mut it.spec.class().needs.on, values::hosts_in(path)?)),
        ("-w --nodelist=", |it, list| put(&mut it.spec.class().needs.on, values::hosts(list)?)),
        ("-N --nodes=", |it, range| {
            let (min, max) = range.split_once('-').unwrap_or((range, range));
            let min = node_count(min)?;
            put(&mut it.spec.shape.nodes, Some(min..=count_within(max, min, limits::GANG_NODES)?))
        }),
        ("-n --ntasks=", |it, count| put(&mut it.spec.shape.ranks, Some(rank_count(count)?))),
        ("--ntasks-per-gpu=", |it, count| {
            put(&mut it.set_variable("SLURM_NTASKS_PER_GPU", count).spec.shape.ranks_per_gpu, Some(rank_count(count)?))
        }),
        ("--tasks-per-node --ntasks-per-node=", |it, count| {
            put(&mut it.spec.shape.ranks_per_node, Some(rank_count(count)?))
        }),
        ("--open-mode=", |it, mode| {
            let mode =
                ["append", "truncate"].into_iter().find(|it| !mode.is_empty() && it.starts_with(&mode.to_lowercase()));
            let appends = mode.ok_or(invalid!("give append or truncate"))? == "append";
            (it.spec.request.append_output, it.spec.request.append_error) = (appends, appends);
            Ok(())
        }),
        ("-o --output=", |it, path| put(&mut it.spec.request.output, pattern(path).map(Into::into))),
        ("-O --overcommit", |it, _| put(&mut it.spec.shape.ranks_share_cores, true)),
        ("--parsable", |it, _| put(&mut it.is_parsable, true)),
        ("-p --partition=", |it, names| put(&mut it.spec.partitions, split_list(names))),
        ("--priority=", |it, rank| {
            put(&mut it.spec.class().priority, priority(if rank.eq_ignore_ascii_case("top") { "1000" } else { rank })?)
        }),
        ("--propagate?", |it, list| put(&mut it.spec.propagation, Propagation::parse(list)?)),
        ("-q --qos=", |it, name| put(&mut it.spec.class().qos, non_empty(name))),
        ("-Q --quiet", |it, _| put(&mut it.is_quiet, true)),
        // It only allows a requeue. Peerq's own `--requeue` asks for one at the time limit.
        ("--requeue", |it, _| put(&mut it.spec.request.no_requeue, false)),
        ("--signal=", Sbatch::warn),
        ("--test-only", |it, _| put(&mut it.is_test, true)),
        ("-t --time=", |it, time| put(&mut it.spec.class().time_limit, values::time_limit(time)?)),
        ("--tmp=", |it, size| put(&mut it.spec.class().needs.tmp_mib, size_mib(size)?)),
        ("--tres-per-task=", Sbatch::set_per_task),
        ("-W --wait", |it, _| put(&mut it.spec.waits, true)),
        ("--wrap=", |it, line| put(&mut it.wrapped, Some(non_empty(line).ok_or(invalid!("give a command"))?))),
    ],
    ignored: "--acctg-freq=, --cluster-constraint=, -M --cluster --clusters=, --contiguous, --cores-per-socket=, \
        --delay-boot=, -B --extra-node-info=, --gpu-bind=, --gres-flags=, \
        --hint=, --mcs-label=, --mem-bind=, --network=, --ntasks-per-core=, \
        --ntasks-per-socket=, -s --oversubscribe, --prefer=, --profile=, --sockets-per-node=, \
        --spread-job, --switches=, --threads-per-core=, --time-min=, --tres-bind=, --use-min-nodes, -v --verbose, \
        --wait-all-nodes=, --wckey=",
    refused: refused_options::BY_SBATCH,
};

/// The `SBATCH_*` variables whose names are not simply their options' names in capitals.
const VARIABLES: [(&str, &str); 6] = [
    ("ARRAY_INX", "array"),
    ("DEBUG", "verbose"),
    ("MEM_PER_NODE", "mem"),
    ("REQ_SWITCH", "switches"),
    ("TIMELIMIT", "time"),
    ("WAIT4SWITCH", "switches"),
];
const PLAIN_VARIABLES: &str = "account acctg-freq batch clusters constraint container core-spec cpus-per-gpu \
    delay-boot distribution error exclusive export get-user-env gpu-bind gpu-freq gpus gpus-per-node gpus-per-task \
    gres gres-flags hint ignore-pbs input job-name mem-bind mem-per-cpu mem-per-gpu network no-kill no-requeue \
    open-mode output overcommit partition power profile qos requeue reservation signal spread-job thread-spec \
    threads-per-core use-min-nodes wait wait-all-nodes wckey";

impl OptionReader for Sbatch {
    fn spec(&mut self) -> &mut JobSpec {
        &mut self.spec
    }
}

impl Sbatch {
    pub fn of(spec: JobSpec) -> Self {
        Self { spec, ..Self::default() }
    }

    /// `SBATCH_*`
    pub fn read_variables(&mut self) -> Result<()> {
        let plain = PLAIN_VARIABLES.split(' ').map(|option| (option.to_uppercase().replace('-', "_"), option));
        for (name, option) in plain.chain(VARIABLES.map(|(name, option)| (name.into(), option))) {
            let Ok(value) = env::var(format!("SBATCH_{name}")) else { continue };
            self.spec.diagnostics.location = format!("SBATCH_{name}: ");
            let parsed = SYNTAX.parse(vec![format!("--{option}={value}").into()], true);
            // Parsing fails only for an option that takes no value.
            let is_on =
                value.is_empty() || value.eq_ignore_ascii_case("yes") || parse_u64(&value).is_some_and(|it| it > 0);
            match parsed.ok().filter(|_| option != "exclusive" || parse_u64(&value).is_none()) {
                Some(parsed) => self.read(&parsed)?,
                None if is_on => self.read(&SYNTAX.parse(vec![format!("--{option}").into()], true)?)?,
                None => {}
            }
        }
        self.spec.diagnostics.next_layer();
        Ok(())
    }

    /// Takes one of its options from another command, which calls it `typed`.
    pub fn set(&mut self, option: &str, typed: &str, value: &str) -> Result<()> {
        let (_, set) = SYNTAX.find_supported(option).ok_or(invalid!("{typed} does not describe a job"))?;
        set(self, value).map_err(|error| error.within(format!("{typed} cannot be {value:?}")))
    }

    /// Resolves what depends on several options.
    pub fn finish(&mut self) {
        if self.is_arbitrary || (self.spec.request.class.needs.on.is_empty() && has_host_file()) {
            self.size_by_hosts();
        }
        let spec = &mut self.spec;
        let class = Arc::make_mut(&mut spec.request.class);
        for names in [&mut class.needs.on, &mut class.needs.not_on] {
            *names = names.drain(..).sorted().dedup().collect();
        }
        let named = class.needs.on.len() as u32;
        let counted =
            class.node_set.iter().flat_map(|set| &set.counts).map(|(_, count)| *count).fold(0, u32::saturating_add);
        match &spec.shape.nodes {
            None if counted > named => spec.shape.set_nodes(counted),
            _ if named == 0 => {}
            None => spec.shape.set_nodes(named.min(spec.shape.ranks.unwrap_or(named))),
            Some(stated) if *stated.start() <= named => spec.shape.set_nodes(named.min(*stated.end())),
            Some(_) => class.node_set.get_or_insert_default().including = std::mem::take(&mut class.needs.on),
        }
        spec.export.set.extend(self.variables.drain(..).map(|(name, value)| (name.into(), value.into())));
    }

    /// Every node gets what the one with the most tasks needs.
    fn size_by_hosts(&mut self) {
        let on = &mut self.spec.class().needs.on;
        if let (true, Ok(path)) = (on.is_empty(), env::var("SLURM_HOSTFILE")) {
            match values::hosts_in(&path) {
                Ok(hosts) => *on = hosts,
                Err(error) => return self.spec.diagnostics.refuse("SLURM_HOSTFILE", &error.cause),
            }
        }
        let (mut hosts, shape) = (on.clone(), &mut self.spec.shape);
        hosts.truncate(shape.ranks.map_or(usize::MAX, |ranks| ranks as usize));
        let Some(most) = hosts.iter().counts().into_values().max() else { return };
        let each = shape.cpus.get(&Per::Rank).copied().unwrap_or(1);
        shape.ranks = Some(hosts.len() as u32);
        shape.cpus.insert(Per::Node, each.saturating_mul(most as u64));
        self.set_variable("SLURM_ARBITRARY_NODELIST", &hosts.join(","));
        self.spec.class().needs.on = hosts;
    }

    fn set_variable(&mut self, name: &'static str, value: &str) -> &mut Self {
        self.variables.retain(|(other, _)| *other != name);
        self.variables.push((name, value.into()));
        self
    }

    fn set_cpus(&mut self, option: &'static str, per: Per, count: &str) -> Result<()> {
        self.spec.diagnostics.require_exclusive("cores", option)?;
        self.spec.shape.cpus.retain(|per, _| *per == Per::Node);
        self.spec.shape.cpus.insert(per, cpu_count(count)?);
        self.variables.retain(|(name, _)| *name != "SLURM_CPUS_PER_GPU");
        self.variables.extend((per == Per::Gpu).then(|| ("SLURM_CPUS_PER_GPU", count.into())));
        Ok(())
    }

    fn set_memory(&mut self, option: &'static str, per: Per, size: &str) -> Result<()> {
        self.spec.diagnostics.require_exclusive("memory", option)?;
        self.spec.shape.set_memory(per, size_mib(size)?);
        Ok(())
    }

    fn set_gpus(&mut self, per: Per, text: &str) -> Result<()> {
        let each = text.split(',').map(values::gpus).collect::<Result<Vec<_>>>()?;
        if each.iter().any(|(kind, _)| *kind != each[0].0) {
            self.spec.diagnostics.refuse(text, "a job cannot mix GPU types; ask for one type");
        }
        let shape = &mut self.spec.shape;
        shape.gpus.insert(per, each.iter().map(|(_, count)| count).sum());
        // Keep a GPU type from another option, but not one from an earlier use of this option.
        if each[0].0.is_some() || shape.gpus.len() == 1 {
            shape.gpu_needs.kinds = each[0].0.into_iter().flat_map(|kinds| kinds.split('|')).map(Into::into).collect();
        }
        Ok(())
    }

    fn set_resources(&mut self, list: &str) -> Result<()> {
        let mut gpus = Vec::new();
        for item in split_list(list) {
            let item = item.strip_prefix("gres:").or(item.strip_prefix("gres/")).unwrap_or(&item);
            match item.split_once([':', '=']).unwrap_or((item, "1")) {
                (name, rest) if name.eq_ignore_ascii_case("gpu") => gpus.push(rest.replace('=', ":")),
                (name, _) if name.eq_ignore_ascii_case("none") => {}
                _ => self.spec.diagnostics.refuse(&format!("--gres={item}"), "GPUs are the only GRES; see also --tmp"),
            }
        }
        if gpus.is_empty() {
            self.spec.shape.gpus.remove(&Per::Node);
            return Ok(());
        }
        self.set_gpus(Per::Node, &gpus.join(","))
    }

    /// `cpu=2,gres/gpu:a100=1`
    fn set_per_task(&mut self, list: &str) -> Result<()> {
        for item in split_list(list) {
            let name = item.strip_prefix("gres:").or(item.strip_prefix("gres/")).unwrap_or(&item).replace('=', ":");
            match name.split_once(':').unwrap_or((&name, "1")) {
                ("cpu", count) => self.set_cpus("--cpus-per-task", Per::Rank, count)?,
                ("gpu", gpus) => self.set_gpus(Per::Rank, gpus)?,
                _ => {
                    self.spec.diagnostics.refuse(&format!("--tres-per-task={item}"), "a task has only cpu and gres/gpu")
                }
            }
        }
        Ok(())
    }

    fn constrain(&mut self, text: &str) -> Result<()> {
        let ((features, set), class) = (constraint::parse(text)?, self.spec.class());
        let set = NodeSet { including: class.node_set.take().map(|set| set.including).unwrap_or_default(), ..set };
        (class.needs.features, class.node_set) = (features, (set != NodeSet::default()).then(|| set.into()));
        Ok(())
    }

    fn depend(&mut self, list: &str) -> Result<()> {
        let spec = &mut self.set_variable("SLURM_JOB_DEPENDENCY", list).spec;
        spec.clear_dependencies();
        if list.contains('?') && list.contains(',') {
            reject!("join all the dependencies with , or all with ?");
        }
        spec.request.needs_one_dependency = list.contains('?');
        for item in split_list(&list.to_lowercase().replace('?', ",")) {
            let (after, ids) = match item.split_once(':') {
                None if item == "singleton" => {
                    spec.request.singleton = true;
                    continue;
                }
                // An id alone has the kind of the one before it.
                None => (spec.request.after.last().map_or(After::Any, |last| last.after), &*item),
                Some(("after", ids)) => (After::StartOrEnd, ids),
                Some(("afterany" | "afterburstbuffer", ids)) => (After::Any, ids),
                Some(("afterok", ids)) => (After::Ok, ids),
                Some(("afternotok", ids)) => (After::NotOk, ids),
                Some(("aftercorr", ids)) => (After::EachOk, ids),
                Some(_) => reject!("use after, afterany, afterok, afternotok, aftercorr or singleton"),
            };
            for id in ids.split(':') {
                // `squeue` prints a state after each, and people paste that back.
                let id = id.split('(').next().unwrap_or(id);
                let (id, minutes) = id.split_once('+').filter(|_| after == After::StartOrEnd).unwrap_or((id, "0"));
                let form = || invalid!("write it as in afterok:11:21_5, or after:11+10 for ten minutes later");
                let JobRef(number, task) = parse_job_ref(id.trim_end_matches("_*")).map_err(|_| form())?;
                let delay_s = minutes.parse::<u32>().ok().and_then(|it| it.checked_mul(60)).ok_or_else(form)?;
                spec.request.after.push(Dependency { task, delay_s, ..Dependency::on(after, number) });
            }
        }
        Ok(())
    }

    /// As in Slurm, a job that does not get all of the submitter's variables gets those of a login, except with NIL.
    fn export(&mut self, list: &str) -> Result<()> {
        let export = &mut self.set_variable("SLURM_EXPORT_ENV", list).spec.export;
        let is_asked = export.has_login && !export.is_bare;
        *export = Export { is_bare: true, has_login: true, ..Export::default() };
        for item in split_list(list) {
            match &*item.to_uppercase() {
                "ALL" => (export.is_bare, export.has_login) = (false, is_asked),
                "NIL" => export.has_login = false,
                "NONE" => {}
                _ => export.add(&item)?,
            }
        }
        Ok(())
    }

    /// A file, or a descriptor's number, with a NUL after each `NAME=value`.
    fn export_file(&mut self, path: &str) -> Result<()> {
        if parse_u64(path).is_some_and(|number| number < 3) {
            reject!("a descriptor must be 3 or higher");
        }
        let path = parse_u64(path).map_or(path.into(), |number| format!("/dev/fd/{number}"));
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|file| file.take(limits::ARGUMENT_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map_err(|error| invalid!("{error}"))?;
        let export = &mut self.spec.export;
        export.is_bare = true;
        String::from_utf8_lossy(&bytes)
            .split('\0')
            .filter(|item| item.contains('='))
            .try_for_each(|item| export.add(item))
    }

    fn mail(&mut self, list: &str) -> Result<()> {
        let (kinds, mail) = (split_list(&list.to_uppercase()), &mut self.spec.mail);
        let has = |kind: &str| kinds.iter().any(|it| it == kind || it == "ALL");
        (mail.on_start, mail.on_end, mail.on_failure) = (has("BEGIN"), has("END"), has("FAIL") || has("TIME_LIMIT"));
        let supported = ["ALL", "BEGIN", "END", "FAIL", "NONE", "TIME_LIMIT"];
        for kind in kinds.iter().filter(|it| !supported.contains(&it.as_str())) {
            self.spec.diagnostics.ignore(&format!("--mail-type={kind}"));
        }
        Ok(())
    }

    fn warn(&mut self, text: &str) -> Result<()> {
        let (flags, rest) = text.split_once(':').unwrap_or(("", text));
        if !flags.chars().all(|flag| "BRbr".contains(flag)) || rest.contains(':') {
            reject!("write it as in USR1@120, or B:USR1@120 for the script's shell");
        }
        let reach = if flags.contains(['B', 'b']) { Reach::First } else { Reach::Steps };
        put(&mut self.spec.request.warning, Some(Warning { reach, ..parse_warning(rest)? }))
    }
}

/// A backslash anywhere turns every `%` into plain text.
pub fn pattern(path: &str) -> Option<Vec<u8>> {
    match path {
        "" => None,
        _ if path.eq_ignore_ascii_case("none") => Some(b"/dev/null".into()),
        _ if path.contains('\\') => Some(path.replace('\\', "").replace('%', "%%").into()),
        _ => Some(path.into()),
    }
}

/// A bad option of a command that submits, for which Slurm has an exit status of its own.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub Error);

pub fn main(words: Vec<OsString>) -> anyhow::Result<ExitCode> {
    let mut line = SYNTAX.parse(words, true).map_err(UsageError)?;
    let early = Sbatch::precheck(&line).map_err(UsageError)?;
    let program = match (early.wrapped, std::mem::take(&mut line.operands)) {
        (Some(_), operands) if !operands.is_empty() => {
            reject!("--wrap takes no script", remedy = "quotes around the command")
        }
        (Some(command), _) => Program::line("wrap", command.as_bytes()),
        (None, operands) if operands.is_empty() => read_stdin_script("sbatch")?,
        (None, operands) => Program::script(operands)?,
    };
    let Sbatch { mut spec, is_parsable, is_quiet, is_test, .. } = read(&program, Some(&line)).map_err(UsageError)?;
    if is_quiet {
        spec.diagnostics.ignored.clear();
    }
    if is_test {
        let request = prepare(spec, program)?.request.into();
        let Forecast { partition, start, cpus } =
            Daemon::find_or_start()?.call_cluster(&request::TestJob { request })?;
        let (time, nodes) = (date(start.as_ref().map(|(at, _)| at.0), "Unknown"), start.map(|(_, it)| fold_hosts(&it)));
        let (nodes, partition) = (or_null(nodes), partition.unwrap_or(ONLY_QUEUE.into()));
        // No id is used up, and scripts look for a number there.
        remark(format_args!(
            "Job 0 to start at {time} using {cpus} processors on nodes {nodes} in partition {partition}"
        ));
        return Ok(ExitCode::SUCCESS);
    }
    submit(spec, program, |sent| match (is_parsable, is_quiet) {
        (true, _) => Ok(say(sent.number)?),
        (false, false) => Ok(say(format_args!("Submitted batch job {}", sent.number))?),
        (false, true) => Ok(()),
    })
}

/// Slurm's order, lowest first: `#SBATCH`, then `#PBS` and `#BSUB`, then `SBATCH_*`, then the command line.
pub fn read(program: &Program, line: Option<&CommandLine<Setter<Sbatch>>>) -> Result<Sbatch> {
    let header = |dialect| Header::of(dialect, program.text(), &program.source);
    let (own, mut sbatch, mut early) = (header(Dialect::Slurm), Sbatch::default(), Sbatch::default());
    let read_rest =
        |sbatch: &mut Sbatch| sbatch.read_variables().and_then(|()| line.map_or(Ok(()), |it| sbatch.read(it)));
    (sbatch.spec.request.dialect, sbatch.spec.request.has_task_ids) = (Dialect::Slurm, true);
    sbatch.read_header(&SYNTAX, &own)?;
    if sbatch.wrapped.is_some() {
        sbatch.spec.diagnostics.refuse("#SBATCH --wrap", "a script has its own commands; take the line out");
    }
    read_rest(&mut early)?;
    let (pbs, lsf) = (header(Dialect::Pbs), header(Dialect::Lsf).before_commands());
    if (pbs.is_present() || lsf.is_present()) && !sbatch.ignores_pbs && !early.ignores_pbs {
        let mut spec = sbatch.spec;
        if own.has_directives() && (pbs.has_directives() || lsf.has_directives()) {
            spec.diagnostics
                .warn("as in Slurm, #PBS and #BSUB lines override #SBATCH; `#SBATCH --ignore-pbs` skips them".into());
        }
        sbatch.spec = Bsub::read_all(Qsub::read_all(spec, &pbs, None)?.spec, &lsf, None)?;
    }
    read_rest(&mut sbatch)?;
    sbatch.finish();
    Ok(sbatch)
}

/// Without `--nodelist`, it stands for that and for `-m arbitrary`.
pub fn has_host_file() -> bool {
    env::var_os("SLURM_HOSTFILE").is_some_and(|path| !path.is_empty())
}
