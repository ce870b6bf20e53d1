//! The options that `sbatch`, `salloc` and `srun` refuse, each with its reason.

use crate::dialects::NO_DISPLAY;

type Refusal = (&'static str, &'static str);

const NO_BUFFERS: Refusal = ("--bb=, --bbf=", "there are no burst buffers; --tmp reserves local scratch");
const NO_CONTAINER: Refusal = ("--container=, --container-id=", "start the container in the script");
const NO_SPARE_CORES: Refusal = ("-S --core-spec=, --thread-spec=", "no cores are set aside; leave it out");
const NO_TUNING: Refusal =
    ("--cpu-freq=, --gpu-freq=, --power=, --reboot", "a job cannot change its machine; ask an admin");
const NO_DEADLINE: Refusal = ("--deadline=", "jobs have no deadlines; use --time");
const NO_OTHER_USER: Refusal = ("--gid=, --uid=", "a job runs as whoever submits it; submit as that user");
const NO_SOCKETS: Refusal = ("--gpus-per-socket=, --tres-per-task=", "use --gpus-per-node or --gpus-per-task");
const NO_LICENCES: Refusal = ("-L --licenses=", "licences are not counted; a QOS with max_jobs can stand in");
const NO_SURVIVAL: Refusal = ("-k --no-kill?", "a job stops when it loses a node; leave it out");
const NO_RESERVATION: Refusal = ("--reservation=", "there are no reservations; a partition with `users` can stand in");
const NO_X11: Refusal = ("--x11?", NO_DISPLAY);

pub const BY_SBATCH: &[Refusal] = &[
    ("--batch=", "the script runs on the job's first node; use --constraint for all of them"),
    NO_BUFFERS,
    NO_CONTAINER,
    NO_SPARE_CORES,
    NO_TUNING,
    NO_DEADLINE,
    ("--export-file=", "use --export"),
    NO_OTHER_USER,
    NO_SOCKETS,
    NO_LICENCES,
    NO_SURVIVAL,
    NO_RESERVATION,
    ("--pty", "a batch job has no terminal; use `srun --pty`"),
    NO_X11,
];

pub const BY_SALLOC: &[Refusal] = &[
    NO_BUFFERS,
    NO_CONTAINER,
    NO_SPARE_CORES,
    NO_TUNING,
    NO_DEADLINE,
    NO_OTHER_USER,
    NO_SOCKETS,
    NO_LICENCES,
    NO_SURVIVAL,
    NO_RESERVATION,
    NO_X11,
];

pub const BY_SRUN: &[Refusal] = &[
    NO_BUFFERS,
    NO_CONTAINER,
    NO_SPARE_CORES,
    NO_TUNING,
    NO_DEADLINE,
    NO_OTHER_USER,
    NO_SOCKETS,
    NO_LICENCES,
    NO_RESERVATION,
    NO_X11,
    ("--bcast?, --bcast-exclude=, --send-libs?", "the command must be on every node; `peerq run --send` ships files"),
    ("--epilog=, --prolog=, --task-epilog=, --task-prolog=", "run it in a script, around the command"),
    ("--multi-prog, --het-group=", "all tasks run one command; let a script choose by $SLURM_PROCID"),
    ("-Z --no-allocate", "every task belongs to a job"),
    ("--resv-ports?", "each step has one free port, in $PEERQ_MASTER_PORT"),
    ("--test-only", "use `sbatch --test-only`"),
];
