//! `peerq`: the node, its supervisor and every client command, in one binary.

mod allocation;
mod attached;
mod console;
mod dialects;
mod home;
mod ids;
mod import;
mod job_options;
mod render;
mod steps;
mod survey;
mod verbs;
mod wish;

use std::{io, process::ExitCode};

use clap::Parser;

/// A batch scheduler for GPU machines, with no master.
#[derive(Parser)]
#[command(name = "peerq", version, max_term_width = 110, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    verb: verbs::Verb,
}

const EXAMPLES: &str = "\
Examples:
  peerq run -- echo hello                    run a command through the queue
  peerq submit --gpus a100:2 train.sh        queue a script, and print its id
  peerq logs -f 11                           follow its output, from any node
  peerq up                                   found a cluster on this machine
  peerq up --join TICKET                     join one, with a ticket from `peerq invite`

PEERQ_DIR names the node's state folder, for `up` and for every other command.";

/// What a shell reports for a command whose reader has gone.
const CLOSED_PIPE: u8 = 141;

fn main() -> ExitCode {
    match dialects::run_if_named().unwrap_or_else(|| Arguments::parse().verb.run()) {
        Ok(status) => status,
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) => {
            CLOSED_PIPE.into()
        }
        Err(error) => {
            console::remark(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
