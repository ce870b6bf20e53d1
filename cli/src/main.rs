//! `peerq`: the node, its supervisor and every client command, in one binary.

mod allocation;
mod attached;
mod changes;
mod console;
mod dialects;
mod download;
mod help;
mod daemon;
mod ids;
mod import;
mod job_options;
mod progress;
mod render;
mod spec;
mod steps;
mod survey;
mod unit;
mod verbs;

use std::{io, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser};

/// A batch scheduler for GPU machines, with no master.
#[derive(Parser)]
#[command(name = "peerq", version, max_term_width = 110, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    verb: Option<verbs::Verb>,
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

fn command() -> clap::Command {
    help::with_examples(Arguments::command())
}

fn run_verb() -> anyhow::Result<ExitCode> {
    let verb = verbs::Verb::parse_frequent()
        .or_else(|| Arguments::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit()).verb);
    render::colour::allow_on_terminal();
    verb.map_or_else(verbs::welcome::run, verbs::Verb::run)
}

fn main() -> ExitCode {
    match dialects::run_if_named().unwrap_or_else(run_verb) {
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
