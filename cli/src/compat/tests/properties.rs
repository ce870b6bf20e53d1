//! Seeded searches. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` take them further.

use std::collections::BTreeMap;

use peerq_model::{Class, Error, limits};
use proptest::{
    prelude::*,
    sample::{select, subsequence},
};

use super::{program, script, spec, summary_of};
use crate::{
    compat::{COMMANDS, read_directives},
    spec::{Per, Shape},
};

const PIECES: &str = "0 1 2 7 60 1024 65536 4294967295 4294967296 18446744073709551615 99999999999999999999999 - : , = \
    % + . / [ ] ( ) * & | && || ! ? @ # $ ${ } ' \" \\ é – “ \0 \t G gb kw gpu gpu: a100 now am T nodes= select= :ppn= \
    :ncpus= :mpiprocs= :ngpus= :mem= mem= pmem= procs= tpn= ncpus= place= scatter pack walltime= depend= afterok: done( \
    rusage[mem= span[ptile= span[hosts= select[ hname num= /task /job gmodel= ALL B: USR1 ^array_index^";

const SIZE_OPTIONS: [&str; 8] =
    ["-N", "-n", "-c", "-G", "--ntasks-per-node", "--gpus-per-node", "--gpus-per-task", "--ntasks-per-gpu"];

fn noise() -> impl Strategy<Value = String> {
    prop::collection::vec(select(PIECES.split(' ').collect::<Vec<_>>()), 0..6).prop_map(|pieces| pieces.concat())
}

/// Real options of one dialect, with values that are pieced together from what its parsers look for.
/// A valid line that holds the job comes first.
fn noisy_script() -> impl Strategy<Value = String> {
    let dialects = &[("sbatch", "#SBATCH", "-H"), ("qsub", "#PBS", "-h"), ("bsub", "#BSUB", "-H")];
    select(dialects).prop_flat_map(|(name, prefix, hold)| {
        let [supported, ..] = COMMANDS.iter().find(|command| command.name == name).unwrap().option_names();
        // These three would read the files that their values name.
        let is_inert = |name: &&str| !["--nodefile", "--nodelist", "--exclude"].iter().any(|it| name.ends_with(it));
        let mut names: Vec<_> = supported.into_iter().filter(is_inert).flat_map(|names| names.split(' ')).collect();
        names.extend(["-l", "-R", "-gpu"].repeat(if name == "sbatch" { 0 } else { 8 }));
        let line = (select(names), noise()).prop_map(|(name, value)| format!("{name} {value}"));
        prop::collection::vec(line, 1..4)
            .prop_map(move |lines| script(prefix, &format!("{hold} ; {}", lines.join(" ; "))))
    })
}

/// Options that bear on a job's size, with small and enormous counts.
fn sizes() -> impl Strategy<Value = Vec<(&'static str, u32)>> {
    let count = prop_oneof![9 => 1..9u32, 1 => select(&[1024, 65_536, 1 << 20][..])];
    prop::collection::vec((select(&SIZE_OPTIONS[..]), count), 1..5)
}

/// Some of the options that all describe one and the same job, so that none contradicts another.
fn consistent_sizes() -> impl Strategy<Value = Vec<(&'static str, u32)>> {
    (1..20u32, 1..9u32, 1..9u32, 1..4u32).prop_flat_map(|(nodes, tasks, cpus, gpus)| {
        let counts = [nodes, nodes * tasks, cpus, nodes * tasks * gpus, tasks, tasks * gpus, gpus];
        subsequence(SIZE_OPTIONS.into_iter().zip(counts).collect::<Vec<_>>(), 1..=counts.len()).prop_shuffle()
    })
}

fn sized_script(options: &[(&str, u32)]) -> String {
    script("#SBATCH", &options.iter().map(|(name, count)| format!("{name} {count}")).collect::<Vec<_>>().join(" ; "))
}

/// What each of [`SIZE_OPTIONS`] was read as.
fn stated_sizes(shape: &Shape) -> BTreeMap<&'static str, u32> {
    let gpus = |per| shape.gpus.get(&per).map(|count| *count as u32);
    let counts = [
        shape.nodes.as_ref().filter(|range| range.start() == range.end()).map(|range| *range.start()),
        shape.ranks,
        shape.cpus.get(&Per::Rank).map(|count| *count as u32),
        gpus(Per::Job),
        shape.ranks_per_node,
        gpus(Per::Node),
        gpus(Per::Rank),
        shape.ranks_per_gpu,
    ];
    SIZE_OPTIONS.into_iter().zip(counts).filter_map(|(name, count)| Some((name, count?))).collect()
}

fn blamed_line(error: &Error) -> Option<usize> {
    error.cause.strip_prefix("line ")?.split(' ').next()?.parse().ok()
}

/// One job, in all three dialects.
fn one_job() -> impl Strategy<Value = ([String; 3], String)> {
    (1..20u32, 1..64u32, 1..9u32, 1..900u32, 1..9000u32, 2..500u32).prop_map(|(nodes, each, gpus, gib, minutes, last)| {
        let (hours, rest, tasks) = (minutes / 60, minutes % 60, nodes * each);
        let slurm = format!(
            "-N{nodes} --ntasks-per-node {each} -c 1 ; --gres=gpu:{gpus} --mem={gib}G ; -t {}-{}:{rest} -a 1-{last}",
            hours / 24,
            hours % 24
        );
        let pbs = format!("-l nodes={nodes}:ppn={each}:gpus={gpus},mem={}gb ; -lwalltime={hours}:{rest}:00 -t 1-{last}", gib * nodes);
        let lsf = format!("-n {tasks} -R 'span[ptile={each}] rusage[mem={gib}GB]' ; -gpu num={gpus} -W {hours}:{rest} -J [1-{last}]");
        let expected = format!(
            "array_count={last} gpus_per_node={gpus} gpus_total={} mem_mib_per_node={} nodes={nodes} tasks={tasks} time_limit_s={}",
            gpus * nodes,
            gib * 1024,
            minutes * 60
        );
        ([script("#SBATCH", &slurm), script("#PBS", &pbs), script("#BSUB", &lsf)], expected)
    })
}

proptest! {
    #[test]
    fn one_job_reads_the_same_in_every_dialect_however_it_is_saved((scripts, expected) in one_job()) {
        for clean in scripts {
            let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
            let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let others = [clean.replace('\n', " \t\n"), clean.replace("#!/bin/sh", ""), clean.replace('\n', " # note\n\n"), windows];
            for saved in others.map(String::into_bytes).into_iter().chain([utf16, clean.into_bytes()]) {
                prop_assert_eq!(summary_of(saved).map(|it| it.replace("cpus_per_task=1 ", "")), Ok(expected.clone()));
            }
        }
    }

    #[test]
    fn a_size_is_read_as_it_is_written_unless_it_is_over_its_limit(options in sizes()) {
        let is_over = |&(name, count): &(&str, u32)| {
            (name == "-N" && count > limits::GANG_NODES) || (name == "-c" && count > limits::CPUS)
        };
        let read = read_directives(&program(sized_script(&options)));
        let expected = match options.iter().position(is_over) {
            Some(index) => Err(Some(index + 2)),
            None => Ok(options.into_iter().collect()),
        };
        prop_assert_eq!(read.map(|spec| stated_sizes(&spec.shape)).map_err(|error| blamed_line(&error)), expected);
    }

    #[test]
    fn the_nodes_together_hold_all_that_was_asked_for(
        (options, must_fit) in prop_oneof![(consistent_sizes(), Just(true)), (sizes(), Just(false))],
    ) {
        let read = read_directives(&program(sized_script(&options)));
        let (counts, spec) = match read.and_then(|spec| Ok((spec.shape.node_counts()?, spec))) {
            Ok(accepted) => accepted,
            Err(error) if must_fit => return Err(TestCaseError::fail(error.to_string())),
            Err(_) => return Ok(()),
        };
        if let Some(&(_, nodes)) = options.iter().find(|(name, _)| must_fit && *name == "-N") {
            prop_assert_eq!(counts.clone(), nodes..=nodes);
        }
        prop_assert!(!counts.is_empty());
        for nodes in counts.take(9) {
            let mut class = Class::default();
            let layout = spec.shape.distribute(nodes, &mut class);
            let fullest = layout.spread(nodes).max().unwrap();
            prop_assert!(layout.spread(nodes).all(|ranks| ranks > 0));
            prop_assert!(class.needs.cpus.unwrap_or(1) >= fullest.saturating_mul(layout.cpus_per_rank.unwrap_or(1)));
            prop_assert!(layout.ranks_per_node.is_none_or(|max| fullest <= max));
            prop_assert!(spec.shape.gpus.values().all(|asked| u64::from(class.gpu_count()) >= *asked));
        }
    }

    #[test]
    fn fuzzed_options_are_read_or_refused_with_their_line(scripts in prop::collection::vec(noisy_script(), 16)) {
        for script in scripts {
            let whole = program(script.clone());
            match read_directives(&whole) {
                Ok(spec) => {
                    prop_assert!(spec.request.held, "{}", script);
                    prop_assert_eq!(spec.summary(&whole).is_ok(), spec.shape.node_counts().is_ok());
                }
                Err(error) => {
                    // The blamed line is a fuzzed one, and the lines before it are accepted.
                    let line = blamed_line(&error).unwrap_or(0);
                    prop_assert!(line > 2, "{}", error);
                    let before: String = script.split_inclusive('\n').take(line - 1).collect();
                    prop_assert!(spec(&before).request.held, "{}", script);
                }
            }
        }
    }

    #[test]
    fn damaged_scripts_are_read_or_refused_with_a_cause(
        (scripts, _) in one_job(),
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop::option::of(any::<u8>())), 1..6),
    ) {
        for mut bytes in scripts.map(String::into_bytes) {
            prop_assert!(summary_of(bytes.clone()).is_ok());
            let mut intact = bytes.len();
            for (index, byte) in &damage {
                let index = index.index(bytes.len());
                bytes.splice(index..=index, *byte);
                intact = intact.min(index);
            }
            let first_damaged = 1 + bytes[..intact].iter().filter(|byte| **byte == b'\n').count();
            if let Err(error) = summary_of(bytes) {
                // An error about the job as a whole has no line.
                let is_fair = blamed_line(&error).map_or(error.remedy.is_some(), |line| line >= first_damaged);
                prop_assert!(is_fair, "line {} is the first with damage: {}", first_damaged, error);
            }
        }
    }
}
