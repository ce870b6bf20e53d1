//! What `srun` and `salloc` share: the options that describe a job, which mean what they do to `sbatch`.

use std::{env, ffi::OsString, time::Duration};

use peerq_model::{Dialect, Result};

use super::sbatch::Sbatch;
use crate::{
    compat::common::{Args, invalid, parse_u64},
    spec::Program,
};

pub const JOB_OPTIONS: &str = "-A --account=, -b --begin=, --comment=, -C --constraint=, --cpus-per-gpu=, \
    -c --cpus-per-task=, -d --dependency=, -x --exclude=, --exclusive?, -G --gpus=, --gpus-per-node=, \
    --gpus-per-task=, --gres=, -H --hold, -J --job-name=, --mem=, --mem-per-cpu=, --mem-per-gpu=, --mincpus=, \
    --nice?, -F --nodefile=, -w --nodelist=, -N --nodes=, -n --ntasks=, --ntasks-per-gpu=, \
    --tasks-per-node --ntasks-per-node=, -O --overcommit, -p --partition=, --priority=, -q --qos=, --signal=, \
    -t --time=, --tmp=, --tres-per-task=, -m --distribution=";

/// `variables` pairs environment variables with the options that they set. The command line overrides them.
pub fn read_job(args: &Args, variables: impl IntoIterator<Item = (String, &'static str)>) -> Result<Sbatch> {
    let mut job = Sbatch::default();
    job.spec.request.dialect = Dialect::Slurm;
    for (variable, option) in variables {
        if let Ok(value) = env::var(&variable) {
            job.set(option, &variable, &value)?;
        }
    }
    job.spec.diagnostics.next_layer();
    let is_for_job = |name: &str| JOB_OPTIONS.split([' ', ',', '=', '?']).any(|known| known == name);
    for (name, typed, value) in args.each().filter(|(name, ..)| is_for_job(name)) {
        job.set(name, typed, value)?;
    }
    Ok(job)
}

/// Such as `SALLOC_PARTITION`.
pub fn variables(prefix: &str) -> impl Iterator<Item = (String, &'static str)> {
    let plain = ["--account", "--constraint", "--gres", "--partition", "--qos", "--signal", "--cpus-per-gpu", "--gpus"];
    let plain = plain.into_iter().chain(["--gpus-per-node", "--gpus-per-task", "--mem-per-cpu", "--mem-per-gpu"]);
    let named = plain.map(|option| (option[2..].to_uppercase().replace('-', "_"), option));
    let all = named.chain([("TIMELIMIT".into(), "--time"), ("MEM_PER_NODE".into(), "--mem")]);
    all.map(move |(name, option)| (format!("{prefix}_{name}"), option))
}

/// An option's value in seconds. `bare` is its value if it is given without one.
pub fn seconds(args: &Args, option: &str, bare: &str) -> Result<Option<Duration>> {
    let read = |text: &str| {
        let count = parse_u64(if text.is_empty() { bare } else { text });
        count.map(Duration::from_secs).ok_or(invalid!("{option} cannot be {text:?}: give a number of seconds"))
    };
    args.value(option).map(read).transpose()
}

/// A job takes its command's name.
pub fn name_of(words: &[OsString]) -> Result<String> {
    Ok(Program::command(words.iter().take(1).cloned().collect())?.name)
}
