use clap::Parser;
use peerq_chaos::{fairness, model, real, sim};

/// Tests Peerq's promises under faults.
#[derive(Parser)]
#[command(name = "peerq-chaos")]
enum Command {
    /// Runs whole clusters in a deterministic simulator
    Sim(sim::Args),
    /// Measures how fast real nodes start jobs
    Bench(peerq_chaos::bench::Args),
    /// Times a key's echo and `peerq fetch` between two real nodes
    BenchInteractive(peerq_chaos::bench::interactive::Args),
    /// Times `squeue` over many waiting jobs, in Peerq and in Slurm (needs root)
    BenchSqueue(peerq_chaos::bench::squeue::Args),
    /// Compares Peerq's scheduling with an ideal central scheduler's
    Fairness(fairness::Args),
    /// Checks the grant, lease and pin rules in every state of a small cluster
    Model(model::Bounds),
    /// Injects faults into real nodes and jobs, and checks what clients were told and what the jobs wrote (needs root)
    Real(real::Args),
    /// Measures how soon real nodes get over a dead machine and a partition (needs root)
    Recovery(real::recovery::Args),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Sim(args) => sim::main(args),
        Command::Bench(args) => peerq_chaos::bench::main(args),
        Command::BenchInteractive(args) => peerq_chaos::bench::interactive::main(args),
        Command::BenchSqueue(args) => peerq_chaos::bench::squeue::main(args),
        Command::Fairness(args) => fairness::main(args),
        Command::Model(bounds) => model::main(bounds),
        Command::Real(args) => real::main(args),
        Command::Recovery(args) => real::recovery::main(args),
    }
}
