//! Where `--input`, `--output` and `--error` send each task's streams.

use std::{
    ffi::OsStr,
    fs::File,
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result};
use nix::libc::O_TRUNC;
use peerq_api::StepContext;
use peerq_model::JobInfo;
use peerq_supervisor::{open_with_folder, step::Route};

use crate::{
    compat::{common::Args, slurm::sbatch::pattern},
    session::steps::Plan,
};

pub struct Streams {
    /// Of stdin, stdout and stderr.
    modes: [Mode; 3],
    /// The job, as if it had been submitted from the step's folder.
    info: JobInfo,
    task: Option<u32>,
    step: u32,
}

#[derive(Clone)]
enum Mode {
    All,
    Only(u32),
    Nowhere,
    /// `srun` opens it, for all tasks.
    Shared(Vec<u8>),
    /// Each node opens its own.
    Own(Vec<u8>),
}

/// What a file name pattern can refer to of a task.
#[derive(Clone, Copy, Default)]
pub struct TaskInfo<'a> {
    pub rank: u32,
    pub node_rank: u32,
    pub node: &'a str,
}

impl Streams {
    pub fn of(args: &Args, context: &StepContext, workdir: &Path, step: u32) -> Self {
        let [input, output, error] = ["--input", "--output", "--error"].map(|option| args.value(option).map(mode));
        let modes = [input, output.clone(), error.or(output)].map(|mode| mode.unwrap_or(Mode::All));
        let mut info = Arc::unwrap_or_clone(context.info.clone());
        info.request.workdir = workdir.as_os_str().as_bytes().to_vec().into();
        Self { modes, info, task: context.task, step }
    }

    pub fn routes(&mut self, task_info: TaskInfo) -> [Route; 3] {
        self.modes.clone().map(|mode| match mode {
            Mode::Only(rank) if rank != task_info.rank => Route::Nowhere,
            Mode::Nowhere => Route::Nowhere,
            Mode::Own(pattern) => Route::File(self.path(&pattern, task_info).into()),
            _ => Route::Client,
        })
    }

    /// Puts the files that all tasks share in the place of this process's streams.
    pub fn open_shared(&mut self, plan: &mut Plan, appends: bool) -> Result<()> {
        let [output, error] = &mut plan.outputs;
        for (fd, stream) in [&mut plan.input, output, error].into_iter().enumerate() {
            let Mode::Shared(pattern) = self.modes[fd].clone() else { continue };
            let (path, mut options) = (self.path(&pattern, TaskInfo::default()), File::options());
            let path = Path::new(OsStr::from_bytes(&path));
            let flags = if fd > 0 && !appends { O_TRUNC } else { 0 };
            options.read(fd == 0).append(fd > 0).create(fd > 0).custom_flags(flags);
            *stream = if fd == 0 { options.open(path) } else { open_with_folder(&options, path) }
                .with_context(|| format!("cannot open {}", path.display()))?;
        }
        Ok(())
    }

    /// Fills in what is the step's, and leaves the rest to the job.
    fn path(&mut self, pattern: &[u8], task_info: TaskInfo) -> Vec<u8> {
        let filled = pieces(pattern).flat_map(|(piece, field)| match field {
            Some((b't', width)) => format!("{:0width$}", task_info.rank).into_bytes(),
            Some((b'n', width)) => format!("{:0width$}", task_info.node_rank).into_bytes(),
            Some((b's', width)) => format!("{:0width$}", self.step).into_bytes(),
            Some((b'J', _)) => [piece, format!(".{}", self.step).as_bytes()].concat(),
            _ => piece.into(),
        });
        self.info.request.output = Some(filled.collect::<Vec<_>>().into());
        self.info.output_path(self.task, task_info.node).unwrap_or_default()
    }
}

fn mode(text: &str) -> Mode {
    match (pattern(text), text.parse()) {
        _ if text.eq_ignore_ascii_case("all") => Mode::All,
        (_, Ok(rank)) => Mode::Only(rank),
        (None, _) => Mode::All,
        (Some(path), _) if path == b"/dev/null" => Mode::Nowhere,
        (Some(path), _) if pieces(&path).any(|(_, field)| matches!(field, Some((b't' | b'n' | b'N', _)))) => {
            Mode::Own(path)
        }
        (Some(path), _) => Mode::Shared(path),
    }
}

/// Each plain byte, and each field such as `%3t` with its letter and width.
fn pieces(mut rest: &[u8]) -> impl Iterator<Item = (&[u8], Option<(u8, usize)>)> {
    std::iter::from_fn(move || {
        let digits = rest.iter().skip(1).take_while(|byte| byte.is_ascii_digit()).count();
        let letter = rest.get(digits + 1).filter(|_| rest[0] == b'%');
        let width = || str::from_utf8(&rest[1..=digits]).ok()?.parse().ok();
        let field = letter.map(|letter| (*letter, width().unwrap_or(0).min(10)));
        let (piece, after) = rest.split_at_checked(if field.is_some() { digits + 2 } else { 1 })?;
        rest = after;
        Some((piece, field))
    })
}
