//! The options that `sbatch`, `salloc` and `srun` refuse, each with its reason.

use crate::compat::common::NO_DISPLAY;

type Refusal = (&'static str, &'static str);

/// Those that all three commands refuse, and then the command's own.
macro_rules! refusals {
    ($($own:expr),+ $(,)?) => {
        &[
            ("--bb=, --bbf=", "there are no burst buffers; --tmp reserves local scratch"),
            ("--container=, --container-id=", "start the container in the script"),
            ("-S --core-spec=, --thread-spec=", "core specialization is not supported; leave it out"),
            ("--cpu-freq=, --gpu-freq=, --power=, --reboot", "a job cannot change its machine; ask an admin"),
            ("--deadline=", "jobs have no deadlines; use --time"),
            ("--gid=, --uid=", "a job runs as whoever submits it; submit as that user"),
            ("--gpus-per-socket=", "use --gpus-per-node or --gpus-per-task"),
            ("-L --licenses=", "licences are not tracked; use a QOS with max_jobs instead"),
            ("--reservation=", "there are no reservations; use a partition with `users` instead"),
            ("--x11?", NO_DISPLAY),
            $($own),+
        ]
    };
}

const NO_KILL: Refusal = ("-k --no-kill?", "a job stops when it loses a node; leave it out");

pub const BY_SBATCH: &[Refusal] = refusals![
    NO_KILL,
    ("--batch=", "the script runs on the job's first node; use --constraint for all of them"),
    ("--pty", "a batch job has no terminal; use `srun --pty`"),
];

pub const BY_SALLOC: &[Refusal] = refusals![NO_KILL];

pub const BY_SRUN: &[Refusal] = refusals![
    ("--bcast?, --bcast-exclude=, --send-libs?", "the command must be on every node; `peerq run --send` ships files"),
    ("--epilog=, --prolog=, --task-epilog=, --task-prolog=", "run it in a script, around the command"),
    ("--het-group=", "all of a job's nodes are alike; use --multi-prog for several programs"),
    ("-Z --no-allocate", "tasks can run only inside a job's allocation"),
    ("--resv-ports?", "each step has one free port, in $PEERQ_MASTER_PORT"),
    ("--test-only", "use `sbatch --test-only`"),
];
