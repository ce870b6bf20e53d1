//! `qsub`, and the options that it shares with `#PBS`.

use std::{env, ffi::OsString, os::unix::ffi::OsStringExt, path, process::ExitCode};

use jiff::Zoned;
use peerq_gossip::WallTime;
use peerq_model::{After, Dialect, JobNumber, Result};

use super::{
    job_id::{job_id, parse_job},
    output_files::Files,
    resources::Resources,
};
use crate::{
    client::USER_NAME,
    compat::common::{
        CommandLine, Header, NO_DISPLAY, OptionReader, Setter, Style, Syntax, array, digit_pairs, invalid,
        next_occurrence, non_empty, parse_u64, priority, put, rank_count, reject, split_list, time_of_day,
    },
    output::{remark, say},
    session::{SubmittedJob, read_stdin_script, run_attached, submit, terminal_size},
    spec::{JobRef, JobSpec, Program, Selection},
};

const NO_STAGING: &str = "nodes do not log in to other hosts for a job; copy the files in the script";

#[derive(Default)]
pub struct Qsub {
    pub spec: JobSpec,
    /// What marks a directive, in place of `#PBS`.
    prefix: Option<String>,
    is_quiet: bool,
    /// An interactive job runs its script, and not a shell.
    runs_script: bool,
    /// Stands in for an account where none is named.
    project: Option<String>,
    resources: Resources,
    files: Files,
}

pub const SYNTAX: Syntax<Setter<Qsub>> = Syntax {
    style: Style::Getopt,
    supported: &[
        ("-a=", |it, when| {
            let time = parse_time(when, &Zoned::now()).ok_or(invalid!("write a time as [[[[CC]YY]MM]DD]hhmm[.SS]"))?;
            put(&mut it.spec.request.begin, Some(time))
        }),
        ("-A=", |it, name| put(&mut it.spec.class().payer.account, non_empty(name))),
        ("-C=", |it, prefix| put(&mut it.prefix, Some(prefix.into()))),
        ("-d=", |it, dir| it.start_in(dir).map(|dir| it.spec.export.set.push(("PBS_O_INITDIR".into(), dir)))),
        ("-e=", |it, path| put(&mut it.files.error, non_empty(path))),
        ("-F=", |it, words| put(&mut it.spec.arguments, words.split_whitespace().map(Into::into).collect())),
        ("-h", |it, _| put(&mut it.spec.request.held, true)),
        ("-I", |it, _| put(&mut it.spec.request.attached, true)),
        ("-j=", |it, join| match join {
            "oe" | "eo" | "n" => put(&mut it.files.join, join.into()),
            _ => Err(invalid!("give oe, eo or n")),
        }),
        ("-J=", |it, range| it.set_array(range, false)),
        ("-k=", |it, letters| match letters.chars().all(|letter| "oedn".contains(letter)) {
            true => put(&mut it.files.keep, letters.into()),
            false => Err(invalid!("give n, or some of o, e and d")),
        }),
        ("-l=", |it, list| it.resources.read(&mut it.spec, list)),
        ("-m=", |it, letters| {
            let (mail, has) = (&mut it.spec.mail, |any: &[char]| letters.contains(any) && !letters.contains('n'));
            (mail.on_start, mail.on_end, mail.on_failure) = (has(&['b']), has(&['e']), has(&['a', 'f']));
            Ok(())
        }),
        ("-M=", |it, list| put(&mut it.spec.mail.to, split_list(list))),
        ("-n", |it, _| put(&mut it.spec.class().needs.exclusive, true)),
        ("-N=", |it, name| put(&mut it.spec.name, non_empty(name))),
        ("-o=", |it, path| put(&mut it.files.output, non_empty(path))),
        ("-p=", |it, rank| put(&mut it.spec.class().priority, priority(rank)?)),
        ("-P=", |it, name| put(&mut it.project, non_empty(name))),
        ("-q=", |it, queue| put(&mut it.spec.partitions, split_list(queue.split('@').next().unwrap_or_default()))),
        ("-r=", |it, answer| match answer {
            "y" | "Y" | "n" | "N" => put(&mut it.spec.request.no_requeue, answer.eq_ignore_ascii_case("n")),
            _ => Err(invalid!("give y or n")),
        }),
        ("-S=", |it, list| {
            let shell = list.split(',').find(|path| !path.contains('@')).or(list.split('@').next());
            let shell = shell.filter(|path| path.starts_with('/')).ok_or(invalid!("give the shell's absolute path"))?;
            put(&mut it.spec.shell, Some(shell.into()))
        }),
        ("-t=", |it, range| it.set_array(range, true)),
        ("-u=", |_, list| match list.split(',').all(|user| user.split('@').next() == Some(&USER_NAME)) {
            true => Ok(()),
            false => Err(invalid!("a job runs as whoever submits it; submit as that user")),
        }),
        ("-v=", |it, list| split_list(list).iter().try_for_each(|item| it.spec.export.add(item))),
        ("-V", |it, _| put(&mut it.spec.export.is_bare, false)),
        ("-w=", |it, dir| it.start_in(dir).map(|dir| it.spec.request.submit_dir = Some(dir.into_vec().into()))),
        ("-W=", Qsub::set_attributes),
        ("-x", |it, _| put(&mut it.runs_script, true)),
        ("-z", |it, _| put(&mut it.is_quiet, true)),
    ],
    ignored: "-b=, -c=, -f, -R=",
    refused: &[
        ("-X, -G", NO_DISPLAY),
        ("-D=, -T=", "a job cannot change its root or its prologue; ask an admin"),
        ("-L=", "use -l nodes= or -l select="),
    ],
};

impl OptionReader for Qsub {
    fn spec(&mut self) -> &mut JobSpec {
        &mut self.spec
    }
}

impl Qsub {
    /// Adds a header, and then a command line, to a job spec of any dialect.
    pub fn read_all(spec: JobSpec, header: &Header, line: Option<&CommandLine<Setter<Self>>>) -> Result<Self> {
        let mut qsub = Self { spec, ..Self::default() };
        qsub.read_header(&SYNTAX, header)?;
        line.map_or(Ok(()), |line| qsub.read(line))?;
        // PBS runs a script in a login shell.
        qsub.spec.export.has_login |= qsub.spec.request.dialect == Dialect::Pbs;
        qsub.files.is_openpbs |= qsub.resources.has_select();
        std::mem::take(&mut qsub.resources).finish(&mut qsub.spec);
        if let Some(project) = qsub.project.take() {
            qsub.spec.class().payer.account.get_or_insert(project);
        }
        if !qsub.spec.request.attached {
            qsub.files.name(&mut qsub.spec);
        }
        if qsub.spec.request.dialect == Dialect::Pbs {
            let names = ["HOME", "LANG", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ"];
            let original = names.into_iter().filter_map(|name| Some((format!("PBS_O_{name}"), env::var_os(name)?)));
            qsub.spec.export.set.extend(original.chain([("PBS_O_SYSTEM".into(), "Linux".into())]));
            qsub.spec.request.names_tasks = qsub.files.is_torque_array;
            // A job that states no size may be Torque's, which leaves the variable to its owner.
            let is_given = qsub.spec.export.set.iter().any(|(name, _)| name == "OMP_NUM_THREADS");
            let is_torque = is_given || qsub.files.is_torque_array;
            qsub.spec.shape.threads.take_if(|_| is_torque && !qsub.files.is_openpbs);
        }
        Ok(qsub)
    }

    /// For `qalter`, whose options are those of `qsub`.
    pub fn alter(mut spec: JobSpec, options: &[(&str, &str)]) -> Result<JobSpec> {
        if options.iter().any(|(name, value)| *name == "-W" && value.contains("depend=")) {
            spec.clear_dependencies();
        }
        let mut qsub = Self { spec, ..Self::default() };
        qsub.restate(&SYNTAX, options.iter().copied(), |Self { spec, resources, .. }| {
            let threads = (!resources.has_select()).then_some(spec.shape.threads);
            std::mem::take(resources).finish(spec);
            spec.shape.threads = threads.unwrap_or(spec.shape.threads);
            Ok(())
        })?;
        Ok(qsub.spec)
    }

    /// Returns the folder's absolute path.
    fn start_in(&mut self, dir: &str) -> Result<OsString> {
        let whole = path::absolute(dir).map_err(|_| invalid!("give the path of a folder"))?;
        self.spec.workdir = Some(dir.into());
        Ok(whole.into())
    }

    fn set_array(&mut self, range: &str, is_torque: bool) -> Result<()> {
        (self.files.is_torque_array, self.files.is_openpbs) = (is_torque, !is_torque);
        put(&mut self.spec.request.array, Some(array(range)?))
    }

    fn set_attributes(&mut self, list: &str) -> Result<()> {
        let mut name = String::new();
        for item in split_list(list) {
            // A value may have commas of its own.
            let value = item.split_once('=').map_or(&*item, |(next, value)| {
                name = next.to_lowercase();
                value
            });
            match &*name {
                "" => reject!("write it as NAME=value"),
                "depend" => self.depend(value)?,
                "block" => self.spec.waits = is_true(value),
                "interactive" => self.spec.request.attached = is_true(value),
                "umask" => {
                    let mask = u32::from_str_radix(value, 8).ok().filter(|mask| *mask <= 0o777);
                    self.spec.umask = Some(mask.ok_or(invalid!("write a umask in octal, as in umask=022"))?);
                }
                // Moab's own options, which it also takes under -l.
                "x" => {
                    let moab = |option: &str| option.replacen(':', "=", 1).to_lowercase();
                    value.split(';').try_for_each(|option| self.resources.read(&mut self.spec, &moab(option)))?
                }
                "max_run_subjobs" => match &mut self.spec.request.array {
                    Some(array) => array.max_running = Some(rank_count(value)?),
                    None => reject!("max_run_subjobs needs an earlier -J"),
                },
                "group_list" | "sandbox" | "run_count" | "release_nodes_on_stageout" | "tolerate_node_failures" => {
                    self.spec.diagnostics.ignore(&format!("-W {name}"))
                }
                "stagein" | "stageout" => self.spec.diagnostics.refuse(&format!("-W {name}"), NO_STAGING),
                _ => self.spec.diagnostics.refuse(&format!("-W {name}"), "Peerq has no such attribute; leave it out"),
            }
        }
        Ok(())
    }

    fn depend(&mut self, text: &str) -> Result<()> {
        let spec = &mut self.spec;
        let (kind, ids) = text.split_once(':').ok_or(invalid!("write it as in depend=afterok:11:21"))?;
        let after = match kind.strip_suffix("array").unwrap_or(kind) {
            "after" | "afterstart" => After::Start,
            "afterok" => After::Ok,
            "afternotok" => After::NotOk,
            "afterany" => After::Any,
            _ => return spec.diagnostics.refused(kind, "use after, afterok, afternotok or afterany on the later job"),
        };
        for id in ids.split(':') {
            match parse_job(id)? {
                Selection(job, None) => spec.depend(after, job),
                Selection(job, Some((task, last))) if task == last => spec.depend_on(after, JobRef(job, Some(task))),
                Selection(job, Some(_)) => {
                    spec.diagnostics.refuse(id, &format!("name each task, or the array {job}[]"))
                }
            }
        }
        Ok(())
    }
}

fn is_true(value: &str) -> bool {
    value.to_lowercase().starts_with(['t', 'y', '1'])
}

pub fn parse_time(text: &str, now: &Zoned) -> Option<WallTime> {
    let (digits, second) = text.split_once('.').unwrap_or((text, "0"));
    let pairs = digit_pairs(digits)?;
    let (date, &[hour, minute]) = pairs.split_last_chunk()?;
    let date = match *date {
        [century, year, month, day] => vec![century * 100 + year, month, day],
        [year, month, day] => vec![2000 + year, month, day],
        _ => date.into(),
    };
    next_occurrence(now, &date, time_of_day(hour, minute, parse_u64(second)?)?)
}

pub fn main(words: Vec<OsString>) -> anyhow::Result<ExitCode> {
    let mut line = SYNTAX.parse(words, false)?;
    let early = Qsub::precheck(&line)?;
    let program = match std::mem::take(&mut line.operands) {
        words if words.is_empty() && early.spec.request.attached => {
            Program { name: "STDIN".into(), ..Program::shell() }
        }
        words if words.is_empty() || words == ["-"] => read_stdin_script("STDIN")?,
        words if line.has_dashes => Program::command(words)?,
        words => Program::script(words)?,
    };
    let prefix = early.prefix.or(env::var("PBS_DPREFIX").ok()).unwrap_or("#PBS".into());
    let header = Header::with_prefix(Dialect::Pbs, &prefix, program.text(), &program.source);
    let mut spec = JobSpec::of(Dialect::Pbs);
    header.warn_of_other_dialects(program.text(), &mut spec.diagnostics);
    let mut qsub = Qsub::read_all(spec, &header, Some(&line))?;
    // PBS starts a job in the home folder, which is why its scripts begin with `cd $PBS_O_WORKDIR`.
    qsub.spec.workdir = qsub.spec.workdir.or(env::home_dir().filter(|dir| dir.is_absolute() && dir.is_dir()));
    if qsub.spec.request.attached {
        return interact(qsub, program);
    }
    // PBS hands a script to the login shell. Of those, only a C shell reads one without `#!` in its own language.
    let c_shell = env::var("SHELL").ok().filter(|shell| shell.starts_with('/') && shell.ends_with("csh"));
    qsub.spec.shell = qsub.spec.shell.or(c_shell.filter(|_| program.text().starts_with(b"#")));
    let tasks = qsub.spec.request.array.is_some().then_some("");
    submit(qsub.spec, program, |sent| if qsub.is_quiet { Ok(()) } else { Ok(say(job_id(sent.number.0, tasks))?) })
}

/// A script gives only its directives, unless `-x` says to run it.
fn interact(Qsub { mut spec, runs_script, .. }: Qsub, mut program: Program) -> anyhow::Result<ExitCode> {
    if program.script.is_some() && !runs_script {
        program = Program { name: program.name, ..Program::shell() };
    }
    if let Some(shell) = spec.shell.as_ref().filter(|_| program.words == Program::shell().words) {
        program.words = vec![shell.into()];
    }
    spec.export.add("TERM")?;
    spec.request.terminal = terminal_size();
    let mut id = String::new();
    let announce = |sent: &SubmittedJob| {
        id = job_id(sent.number.0, None);
        remark(format_args!("waiting for job {id} to start"));
        Ok(())
    };
    let on_start = |number: JobNumber, _: &str| remark(format_args!("job {} ready", job_id(number.0, None)));
    let status = run_attached(spec, program, announce, on_start)?;
    remark(format_args!("job {id} completed"));
    Ok(status)
}
