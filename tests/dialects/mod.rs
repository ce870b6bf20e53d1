//! The commands of Slurm, PBS and LSF, and the programs that drive them, on real nodes.

mod accounts;
mod clients;
mod differential;
mod failed_lookups;
mod headers;
mod inheriting;
mod listings;
mod lsf;
mod manual;
mod monitors;
mod mpi;
mod pbs;
mod records;
mod samples;
mod slurm;
mod srun;
mod updating;
mod variables;

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::support::{Cluster, Node, Outcome, skip};

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

impl Cluster {
    /// Nodes `n1`, `n2`... of four cores, 4G and two GPUs each.
    fn with_gpus(size: usize) -> Self {
        let mut cluster = Self::empty();
        let config = cluster.write("node.toml", "[[gpu]]\ntype = \"a100\"\nmemory = \"40G\"\n".repeat(2));
        (1..=size).for_each(|number| cluster.add(&format!("n{number}"), &["--config", &config]));
        cluster
    }
}

impl Node {
    /// The folder of `sbatch` and the rest, which is made on first use.
    pub fn links(&self) -> PathBuf {
        let dir = self.dir.with_file_name("links");
        if !dir.exists() {
            self.run(&["links", dir.to_str().unwrap()]).ok();
        }
        dir
    }

    /// Any program, aimed at this node, with the links first on its `PATH`.
    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let search = format!("{}:{}", self.links().display(), env::var("PATH").unwrap());
        let mut command = Command::new(program.as_ref());
        command.env("PATH", search).env("PEERQ_DIR", &self.dir).stdin(Stdio::null());
        // PBS starts its jobs at home.
        command.env("HOME", self.dir.with_file_name("work")).env("TZ", "UTC");
        command.current_dir(self.dir.with_file_name("work"));
        command
    }

    /// Runs a line of shell, such as `squeue -h -o '%i %t'`.
    #[track_caller]
    pub fn shell(&self, line: &str) -> Outcome {
        Outcome::of(self.program("sh").args(["-c", line]))
    }

    #[track_caller]
    fn understand(&self, script: &str) -> serde_json::Value {
        serde_json::from_str(&self.run(&["submit", "--dry-run", "--json", script]).ok()).unwrap()
    }

    /// Runs a line that submits a job, and returns the first number that it prints.
    #[track_caller]
    fn queue(&self, line: &str) -> String {
        self.shell(line).ok().split(|letter: char| !letter.is_ascii_digit()).find(|it| !it.is_empty()).unwrap().into()
    }

    /// As [`Self::queue`], and waits for the job to complete.
    #[track_caller]
    fn complete(&self, line: &str) -> String {
        let id = self.queue(line);
        let job = self.finished(&id);
        assert_eq!(job["state"], "completed", "{job}");
        id
    }

    /// What a line prints, with the padding of its tables taken out.
    #[track_caller]
    fn table(&self, line: &str) -> Vec<String> {
        self.shell(line).ok().lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    }

    /// A program of the Python packages. `None`, with a word about it, where the test must be skipped.
    pub fn installed(&self, program: &str) -> Option<Command> {
        let folder = Path::new(REPOSITORY).join("target/clients/bin");
        if !folder.join(program).exists() {
            skip("the Python packages that .ci/install fetches");
            return None;
        }
        let mut command = self.program(folder.join(program));
        command.env("PATH", format!("{}:{}:{}", self.links().display(), folder.display(), env::var("PATH").unwrap()));
        // The install compiles nothing, so the first to import a module does that for the rest.
        command.env_remove("PYTHONDONTWRITEBYTECODE");
        Some(command)
    }

    /// A program of `tests/clients`.
    pub fn client(&self, file: &str) -> Option<Command> {
        let mut command = self.installed("python")?;
        command.arg(Path::new(REPOSITORY).join("tests/clients").join(file));
        Some(command)
    }
}
