//! `bsub`, and the options that it shares with `#BSUB`.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
    path::Path,
    process::ExitCode,
    time::Duration,
};

use itertools::Itertools;
use jiff::Zoned;
use peerq_gossip::WallTime;
use peerq_model::{After, Dialect, JobNumber, ONLY_QUEUE, Reach, Result, Warning, limits};

use super::resources::{memory_mib, read_gpus, read_requirement, size_mib};
use crate::{
    compat::common::{
        CommandLine, Header, NO_DISPLAY, OptionReader, Setter, Style, Syntax, array, count_within, hosts, invalid,
        next_occurrence, node_count, non_empty, numbers, parse_u64, priority, put, rank_count, reject, seconds,
        split_list, time_limit, time_of_day,
    },
    output::say,
    session::{SubmittedJob, read_stdin_script, run_attached, submit, terminal_size},
    spec::{Export, JobRef, JobSpec, Per, Program, Propagation, parse_signal},
};

/// How long before the time limit `-wa` signals a job that has no `-wt`.
const DEFAULT_NOTICE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Bsub {
    spec: JobSpec,
    mem_limit: Option<String>,
    warning_signal: Option<i32>,
    notice: Option<Duration>,
    /// The command is a file, which is copied at once.
    spools: bool,
}

pub const SYNTAX: Syntax<Setter<Bsub>> = Syntax {
    style: Style::SingleDash,
    supported: &[
        ("-b=", |it, when| {
            let time =
                parse_time(when, &Zoned::now()).ok_or(invalid!("write a time as [[[YEAR:]MONTH:]DAY:]HOUR:MINUTE"))?;
            put(&mut it.spec.request.begin, Some(time))
        }),
        ("-B", |it, _| put(&mut it.spec.mail.on_start, true)),
        ("-cwd=", |it, dir| match dir.contains("%J") || dir.contains("%I") {
            true => {
                it.spec.diagnostics.refused("-cwd with a pattern", "make the folder in the script, with $LSB_JOBID")
            }
            false => put(&mut it.spec.workdir, non_empty(dir)),
        }),
        ("-e=", |it, path| it.set_error(path, true)),
        ("-env=", Bsub::export),
        ("-eo=", |it, path| it.set_error(path, false)),
        ("-gpu=", |it, text| read_gpus(&mut it.spec, text)),
        ("-H", |it, _| put(&mut it.spec.request.held, true)),
        ("-i=", |it, path| put(&mut it.spec.request.input, Some(pattern(path, "in")?.into()))),
        ("-I, -IS", |it, _| put(&mut it.spec.request.attached, true)),
        ("-Ip, -Is, -ISp, -ISs", |it, _| {
            it.spec.request.terminal = terminal_size();
            put(&mut it.spec.request.attached, true)
        }),
        ("-J=", Bsub::name),
        ("-Jd=", |it, text| put(&mut it.spec.request.comment, non_empty(text))),
        ("-K", |it, _| put(&mut it.spec.waits, true)),
        ("-L=", |it, _| {
            (it.spec.export.is_bare, it.spec.export.has_login) = (true, true);
            Ok(())
        }),
        ("-m=", |it, list| {
            // A preference, as in `a+2`, still allows the host.
            let names: Vec<&str> = list.split_whitespace().filter_map(|name| name.split(['+', '!']).next()).collect();
            let allowed = if names.contains(&"others") { Vec::new() } else { hosts(&names.join(","))? };
            put(&mut it.spec.class().needs.on, allowed)
        }),
        ("-M=", |it, size| {
            let size = size.trim_end_matches('!');
            put(&mut it.mem_limit, (size_mib(size, "kb")? > 0).then(|| size.into()))
        }),
        ("-n=", |it, range| {
            let (min, max) = range.split_once(',').unwrap_or((range, range));
            let min = rank_count(min)?;
            put(&mut it.spec.shape.ranks, count_within(max, min, limits::RANKS).map(|_| Some(min))?)
        }),
        ("-N", |it, _| put(&mut it.spec.mail.on_end, true)),
        ("-Ne", |it, _| put(&mut it.spec.mail.on_failure, true)),
        ("-nnodes=", |it, count| {
            it.spec.shape.set_nodes(node_count(count)?);
            put(&mut it.spec.class().needs.exclusive, true)
        }),
        ("-o=", |it, path| it.set_output(path, true)),
        ("-oo=", |it, path| it.set_output(path, false)),
        ("-P=", |it, name| put(&mut it.spec.class().payer.account, non_empty(name))),
        ("-q=", |it, names| put(&mut it.spec.partitions, names.split_whitespace().map(Into::into).collect())),
        ("-r", |it, _| put(&mut it.spec.request.no_requeue, false)),
        ("-R=", |it, text| read_requirement(&mut it.spec, text)),
        ("-rn", |it, _| put(&mut it.spec.request.no_requeue, true)),
        ("-sp=", |it, rank| put(&mut it.spec.class().priority, priority(rank)?)),
        ("-u=", |it, list| put(&mut it.spec.mail.to, split_list(list))),
        ("-ul", |it, _| put(&mut it.spec.propagation, Propagation::parse("ALL")?)),
        ("-w=", |it, text| depend(&mut it.spec, text)),
        ("-W=", |it, time| put(&mut it.spec.class().time_limit, time_limit(duration(time)?)?)),
        ("-wa=", |it, signal| put(&mut it.warning_signal, Some(parse_signal(signal)?))),
        ("-wt=", |it, time| put(&mut it.notice, time_limit(duration(time)?)?)),
        ("-x", |it, _| put(&mut it.spec.class().needs.exclusive, true)),
        ("-Zs", |it, _| put(&mut it.spools, true)),
    ],
    ignored: "-a=, -alloc_flags=, -app=, -ar, -c=, -C=, -clusters=, -D=, -F=, -freq=, -g=, -G=, -hl, -k=, -Lp=, \
        -mig=, -network=, -notify=, -p=, -S=, -sla=, -T=, -ti, -v=, -We=",
    refused: &[
        ("-IX, -XF", NO_DISPLAY),
        ("-tty", "an interactive job writes to its files or to the terminal; use `tee`"),
        ("-jsdl=, -pack=", "a file of jobs is not read; give the options themselves"),
        ("-E=, -Ep=, -f=, -is=, -outdir=, -data=, -stage=", "do that in the script"),
        ("-Q=", "call `brequeue $LSB_BATCH_JID` in the script, or use `peerq submit --retries`"),
        ("-ext=, -hostfile=, -s=, -t=, -U=", "Peerq has no equivalent; leave it out"),
    ],
};

impl OptionReader for Bsub {
    fn spec(&mut self) -> &mut JobSpec {
        &mut self.spec
    }
}

impl Bsub {
    /// Adds a header, and then a command line, to a job spec of any dialect.
    pub fn read_all(spec: JobSpec, header: &Header, line: Option<&CommandLine<Setter<Self>>>) -> Result<JobSpec> {
        let mut bsub = Self { spec, ..Self::default() };
        bsub.read_header(&SYNTAX, header)?;
        line.map_or(Ok(()), |line| bsub.read(line))?;
        let Self { mut spec, mem_limit, warning_signal, notice, .. } = bsub;
        if spec.request.dialect == Dialect::Lsf {
            settle_slots(&mut spec);
        }
        limit_memory(&mut spec, mem_limit)?;
        if let Some(signal) = warning_signal {
            let before = notice.unwrap_or(DEFAULT_NOTICE);
            spec.request.warning = Some(Warning { signal, before, reach: Reach::All });
        } else if notice.is_some() {
            spec.diagnostics.ignore("-wt without -wa");
        }
        if spec.request.dialect == Dialect::Lsf && !spec.request.attached {
            spec.request.output.get_or_insert(b"lsf-%j.out".to_vec().into());
        }
        Ok(spec)
    }

    /// For `bmod`, whose options are those of `bsub`, and the same with an `n` to undo each.
    pub fn modify(spec: JobSpec, options: &[(&str, &str)]) -> Result<JobSpec> {
        let (array, has) = (spec.request.array.clone(), |name| options.iter().any(|(it, _)| *it == name));
        let most = options.iter().find_map(|(name, value)| value.strip_prefix('%').filter(|_| *name == "-J"));
        let tile = spec.shape.ranks_per_node;
        let mut bsub = Self { spec, ..Self::default() };
        let stated = options.iter().copied().filter(|(name, _)| most.is_none() || *name != "-J");
        bsub.restate(&SYNTAX, stated, |Self { spec, mem_limit, .. }| {
            if has("-n") || spec.shape.ranks_per_node != tile {
                spec.shape.cpus.entry(Per::Rank).or_insert(spec.request.layout.cpus_per_rank.unwrap_or(1).into());
                spec.shape.ranks_share_cores = false;
                spec.shape.nodes.take_if(|_| {
                    spec.shape.is_spread || spec.request.layout.ranks.is_none() || spec.shape.ranks_per_node != tile
                });
            }
            limit_memory(spec, mem_limit.take())
        })?;
        let mut spec = bsub.spec;
        spec.request.array = spec.request.array.or(array);
        if let Some(most) = most {
            let array =
                spec.request.array.as_mut().ok_or(invalid!("-J %{most} is for an array, and this job is none"))?;
            array.max_running = Some(rank_count(most)?);
        }
        for (name, _) in options {
            match *name {
                "-bn" => spec.request.begin = None,
                "-mn" => spec.class().needs.on.clear(),
                "-spn" => spec.class().priority = 0,
                "-wn" => spec.clear_dependencies(),
                "-Wn" => spec.class().time_limit = None,
                "-xn" => spec.class().needs.exclusive = false,
                _ => {}
            }
        }
        Ok(spec)
    }

    fn set_output(&mut self, path: &str, appends: bool) -> Result<()> {
        self.spec.request.append_output = appends;
        put(&mut self.spec.request.output, Some(pattern(path, "out")?.into()))
    }

    fn set_error(&mut self, path: &str, appends: bool) -> Result<()> {
        self.spec.request.append_error = appends;
        put(&mut self.spec.request.error, Some(pattern(path, "err")?.into()))
    }

    /// `name[1-10:2,15]%4`
    fn name(&mut self, text: &str) -> Result<()> {
        let (name, rest) = text.split_once('[').map_or((text, None), |(name, rest)| (name, Some(rest)));
        let tasks = |rest: &str| {
            let parts = rest.split_once(']').filter(|(_, limit)| limit.is_empty() || limit.starts_with('%'));
            let (range, limit) = parts.ok_or(invalid!("write an array as in name[1-100]%8"))?;
            array(&format!("{range}{limit}"))
        };
        self.spec.request.array = rest.map(tasks).transpose()?;
        put(&mut self.spec.name, non_empty(name))
    }

    fn export(&mut self, list: &str) -> Result<()> {
        let export = &mut self.spec.export;
        *export = Export { is_bare: true, ..Export::default() };
        for item in split_list(list) {
            match item.trim() {
                "all" => export.is_bare = false,
                "none" => {}
                item => match item.strip_prefix('~') {
                    Some(name) => export.except.push(name.into()),
                    None => export.add(item)?,
                },
            }
        }
        Ok(())
    }
}

pub fn depend(spec: &mut JobSpec, text: &str) -> Result<()> {
    spec.clear_dependencies();
    // `numdone(11, *)` counts every task of an array, which is what `done(11)` waits for.
    let text = text.split(',').map(str::trim).join(",").replace(",*", "");
    let text = &*text;
    let has_alternatives = text.contains("||");
    if text.contains(['!', ',']) || (has_alternatives && text.contains("&&")) {
        return spec.diagnostics.refused(text, "join all the conditions with &&, or all with ||");
    }
    spec.request.needs_one_dependency = has_alternatives;
    for condition in text.split(if has_alternatives { "||" } else { "&&" }) {
        let condition = condition.trim().trim_start_matches(['(', ' ']).trim_end_matches([')', ' ']);
        let (kind, job) = condition.split_once('(').unwrap_or(("done", condition));
        let after = match kind.trim() {
            "done" | "post_done" | "numdone" => After::Ok,
            "ended" | "numended" => After::Any,
            "exit" => After::NotOk,
            "started" => After::Start,
            _ => return spec.diagnostics.refused(kind, "use done, ended, exit or started"),
        };
        let job = job.trim().trim_matches(['"', '\'']);
        let (job, after) = match job.strip_suffix("[*]") {
            Some(array) if after == After::Ok => (array, After::EachOk),
            _ if job.contains('[') => {
                let task = job.strip_suffix(']').and_then(|it| it.split_once('['));
                match task.and_then(|(id, task)| parse_u64(id).zip(task.parse().ok())) {
                    Some((id, task)) => spec.depend_on(after, JobRef(JobNumber(id), Some(task))),
                    None => spec.diagnostics.refuse(condition, "name one task by its job's id, or use done(ID[*])"),
                }
                continue;
            }
            _ => (job, after),
        };
        match parse_u64(job) {
            Some(id) => spec.depend(after, JobNumber(id)),
            None if job.is_empty() => reject!("write it as in 'done(11) && ended(prepare)'"),
            None if has_alternatives => spec.diagnostics.refuse(condition, "with ||, name each job by its id"),
            None => spec.after_named.push((after, job.into())),
        }
    }
    Ok(())
}

/// Peerq has one amount for both the limit and the reservation, so it takes the larger.
fn limit_memory(spec: &mut JobSpec, limit: Option<String>) -> Result<()> {
    let Some(size) = limit else { return Ok(()) };
    let is_alone = spec.shape.mem_mib.is_empty();
    let mib = if is_alone { memory_mib(spec, &size, "kb") } else { size_mib(&size, "kb") }?;
    spec.shape.mem_mib.entry(Per::Node).and_modify(|held| *held = mib.max(*held)).or_insert(mib);
    Ok(())
}

/// Without `-n` a job has one slot. With `ptile`, every host but the last is full.
fn settle_slots(spec: &mut JobSpec) {
    let (shape, is_exclusive) = (&mut spec.shape, spec.request.class.needs.exclusive);
    if !is_exclusive && (shape.ranks_per_node.is_some() || shape.cpus.contains_key(&Per::Rank)) {
        shape.ranks.get_or_insert(1);
    }
    let is_uneven = |(ranks, tile): &(u32, u32)| ranks > tile && !ranks.is_multiple_of(*tile);
    let Some((_, tile)) = shape.ranks.zip(shape.ranks_per_node).filter(is_uneven) else { return };
    for (amounts, default) in [(&mut shape.cpus, Some(1)), (&mut shape.gpus, None), (&mut shape.mem_mib, None)] {
        if let Some(each) = amounts.get(&Per::Rank).copied().or(default) {
            let on_node = amounts.entry(Per::Node).or_default();
            *on_node = each.saturating_mul(tile.into()).max(*on_node);
        }
    }
}

/// `[HOURS:]MINUTES`. A host to scale it by is dropped, since nodes have no CPU factors.
pub fn duration(text: &str) -> Result<u64> {
    let text = text.trim().split('/').next().unwrap_or_default();
    seconds(text, &[60])
        .or_else(|| seconds(text, &[3600, 60]))
        .ok_or(invalid!("write a time as MINUTES or HOURS:MINUTES"))
}

/// In a folder, the file is named by the job's id.
fn pattern(path: &str, ending: &str) -> Result<Vec<u8>> {
    let pattern = path.replace('%', "%%").replace("%%J", "%A").replace("%%I", "%a");
    match path {
        "" => Err(invalid!("give a path")),
        _ if path.ends_with('/') || Path::new(path).is_dir() => {
            Ok(format!("{}/%j.{ending}", pattern.trim_end_matches('/')).into())
        }
        _ => Ok(pattern.into()),
    }
}

pub fn parse_time(text: &str, now: &Zoned) -> Option<WallTime> {
    let fields = numbers(text.trim(), &[':'])?;
    let (date, &[hour, minute]) = fields.split_last_chunk()?;
    next_occurrence(now, date, time_of_day(hour, minute, 0)?)
}

pub fn main(words: Vec<OsString>) -> anyhow::Result<ExitCode> {
    let mut line = SYNTAX.parse(words, true)?;
    let early = Bsub::precheck(&line)?;
    let program = match std::mem::take(&mut line.operands) {
        words if words.is_empty() => read_stdin_script("bsub")?,
        words if early.spools || has_directives(&words[0]) => Program::script(words)?,
        words => command(&words),
    };
    let (header, mut spec) = (Header::of(Dialect::Lsf, program.text(), &program.source), JobSpec::of(Dialect::Lsf));
    header.warn_of_other_dialects(program.text(), &mut spec.diagnostics);
    let spec = Bsub::read_all(spec, &header, Some(&line))?;
    let named = spec.partitions.first().cloned();
    let announce = |sent: &SubmittedJob| {
        // The job is queued, so its id must be printed even if this lookup fails.
        let chosen = sent.daemon.job(sent.number).ok().and_then(|job| job.partition);
        let default = if named.is_some() { "" } else { "default " };
        let queue = chosen.or(named).unwrap_or(ONLY_QUEUE.into());
        Ok(say(format_args!("Job <{}> is submitted to {default}queue <{queue}>.", sent.number))?)
    };
    if !spec.request.attached {
        return submit(spec, program, announce);
    }
    let note = |text: &str| drop(writeln!(io::stderr(), "<<{text}>>"));
    let announce = |sent: &SubmittedJob| announce(sent).map(|()| note("Waiting for dispatch ..."));
    run_attached(spec, program, announce, |_, node| note(&format!("Starting on {node}")))
}

/// Such a file is a job script, which is copied. Any other is a command, which the job finds when it runs.
fn has_directives(path: &OsString) -> bool {
    let mut start = Vec::new();
    let is_file = std::fs::metadata(path).is_ok_and(|metadata| metadata.is_file());
    is_file
        && File::open(path).and_then(|file| file.take(64 << 10).read_to_end(&mut start)).is_ok()
        && !start.starts_with(b"\x7fELF")
        && Header::of(Dialect::Lsf, &peerq_api::text::normalize(start), "").is_present()
}

/// The words become a line of shell, so that `input.$LSB_JOBINDEX` and `>` take effect in the job. Among several, one
/// that has a space, a quote, a parenthesis or a backslash stays the word that it was.
fn command(words: &[OsString]) -> Program {
    let quoted = |word: &OsString| {
        let is_kept = |byte: &u8| byte.is_ascii_whitespace() || b"'\"()\\".contains(byte);
        let bytes = word.as_bytes();
        if words.len() == 1 || !(bytes.is_empty() || bytes.starts_with(b"#") || bytes.iter().any(is_kept)) {
            return bytes.to_vec();
        }
        [b"'", &bytes.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&b"'\\''"[..])[..], b"'"].concat()
    };
    let line = words.iter().map(quoted).collect::<Vec<_>>().join(&b' ');
    // LSF names the job by the whole line. Anyone can see a name, and the line may hold a secret.
    let program = String::from_utf8_lossy(words[0].as_bytes());
    let is_plain = |word: &&str| word.chars().all(|it| it.is_alphanumeric() || "/._-+~".contains(it));
    let name = program.split_whitespace().next().filter(is_plain).and_then(|path| path.rsplit('/').next());
    Program::line(name.filter(|name| !name.is_empty()).unwrap_or("bsub"), &line)
}
