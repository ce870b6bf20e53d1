//! Plays traces of real clusters through real peers, and says how long their jobs waited.

pub mod peers;
pub mod trace;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};

use self::trace::Trace;

/// A job of at least this many GPUs is large.
const LARGE_GPUS: u32 = 16;

#[derive(clap::Args)]
pub struct Args {
    /// NAME.csv with NAME.nodes.csv beside it, or a folder of such clusters, which count as one trace
    #[arg(required = true)]
    traces: Vec<PathBuf>,
    /// Makes every job preemptible. It keeps its work, and each preemption costs it 60 s
    #[arg(long)]
    preemptible: bool,
    /// Decides the nodes' identities, and so breaks ties between them
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn main(args: Args) -> Result<()> {
    println!("| Trace | Jobs | Mean wait, s | Of jobs with {LARGE_GPUS} GPUs or more, s | Longest, s | Preemptions |");
    println!("|---|--:|--:|--:|--:|--:|");
    for path in &args.traces {
        let (mut waits, mut preemptions) = (Vec::<(u32, Duration)>::new(), 0);
        for file in clusters(path)? {
            let trace = Trace::read(&file, args.preemptible)?;
            let runs = peers::schedule(&trace, args.seed).with_context(|| file.display().to_string())?;
            preemptions += runs.iter().map(|run| run.preemptions).sum::<u32>();
            let each = trace.jobs.iter().zip(runs);
            waits.extend(each.map(|(job, run)| (job.class.gpu_count(), run.end.since(job.submitted + job.run_time))));
        }
        let mean = |least_gpus| {
            let those = Vec::from_iter(waits.iter().filter(|(gpus, _)| *gpus >= least_gpus).map(|(_, wait)| *wait));
            let mean = those.iter().sum::<Duration>().checked_div(those.len() as u32);
            mean.map(|mean| mean.as_secs().to_string()).unwrap_or_default()
        };
        let (name, longest) = (path.file_stem().unwrap_or_default(), waits.iter().map(|it| it.1.as_secs()).max());
        let figures = format!("{} | {} | {} | {}", waits.len(), mean(0), mean(LARGE_GPUS), longest.unwrap_or(0));
        println!("| {} | {figures} | {preemptions} |", name.display());
    }
    Ok(())
}

fn clusters(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.with_extension("nodes.csv").exists());
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As a spreadsheet saves them.
    fn trace(jobs: &str) -> Result<Trace> {
        let dir = tempfile::tempdir()?;
        let header = "\u{feff}submit_s,duration_s,gpus,cpus,mem_mib,gpu_type,user,limit_s\r\n";
        fs::write(dir.path().join("lab.csv"), format!("{header}{jobs}"))?;
        fs::write(dir.path().join("lab.nodes.csv"), "count,gpus,gpu_type,cpus,mem_mib\r\n2,8,,,\r\n")?;
        let [file] = &clusters(dir.path())?[..] else { panic!("the file of nodes was taken for a trace") };
        Trace::read(file, false)
    }

    #[test]
    fn a_job_waits_until_its_nodes_are_free() {
        let trace = trace("0,1000,1,,,,u1,\r\n100,50,16,,,,u2,\r\n2000,10,0.5,1,1024,,,\r\n").unwrap();
        let runs = peers::schedule(&trace, 0).unwrap();
        let waits = trace.jobs.iter().zip(runs).map(|(job, run)| run.end.since(job.submitted + job.run_time).as_secs());
        assert_eq!(Vec::from_iter(waits), [0, 900, 0]);
    }

    #[test]
    fn a_bad_row_is_named() {
        let error = format!("{:#}", trace("0,1,1,,,,u1,\r\n0,soon,1,,,,u1,\r\n").err().unwrap());
        assert!(error.contains("lab.csv") && error.contains("record 2"), "{error}");
    }
}
