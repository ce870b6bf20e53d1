use clap::Parser;
use peerq_chaos::{bench, fairness, model, real, replay, scale, sim};

/// Tests Peerq's promises under faults.
#[derive(Parser)]
#[command(name = "peerq-chaos")]
enum Command {
    /// Runs whole clusters in a deterministic simulator
    Sim(sim::Args),
    /// Measures real nodes beside Slurm, HyperQueue and bare fork and exec (needs root)
    Bench(bench::side_by_side::Args),
    /// Measures real nodes behind ever more jobs and tasks
    BenchGrowth(bench::growth::Args),
    /// Checks real nodes under floods, slow peers, slow readers and busy cores
    BenchOverload(bench::overload::Args),
    /// Times a key's echo and `peerq fetch` between two real nodes
    BenchInteractive(bench::interactive::Args),
    /// Measures the memory of real nodes while jobs with large scripts wait
    BenchScripts(bench::scripts::Args),
    /// Measures real nodes that hold a year of records
    BenchRecords(bench::records::Args),
    /// Measures what `--send` costs its origin, on links of a given speed (needs root)
    BenchSend(real::sending::Args),
    /// Compares Peerq's scheduling with an ideal central scheduler's
    Fairness(fairness::Args),
    /// Plays traces of real clusters through real peers, and says how long their jobs waited
    Replay(replay::Args),
    /// Measures gossip and starts in simulated clusters of 100 and 1,000 nodes
    Scale(scale::Args),
    /// Measures what is left in one simulated node after very many tasks have finished
    Finished(scale::finished::Args),
    /// Measures idling, gossip and catching up among 10 and 100 real daemons
    BenchNodes(bench::nodes::Args),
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
        Command::Bench(args) => bench::side_by_side::main(args),
        Command::BenchGrowth(args) => bench::growth::main(args),
        Command::BenchOverload(args) => bench::overload::main(args),
        Command::BenchInteractive(args) => bench::interactive::main(args),
        Command::BenchScripts(args) => bench::scripts::main(args),
        Command::BenchRecords(args) => bench::records::main(args),
        Command::BenchSend(args) => real::sending::main(args),
        Command::Fairness(args) => fairness::main(args),
        Command::Replay(args) => replay::main(args),
        Command::Scale(args) => scale::main(args),
        Command::Finished(args) => scale::finished::main(args),
        Command::BenchNodes(args) => bench::nodes::main(args),
        Command::Model(bounds) => model::main(bounds),
        Command::Real(args) => real::main(args),
        Command::Recovery(args) => real::recovery::main(args),
    }
}
