//! Seeded searches. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` take them further.

use peerq_placement::model::Class;
use proptest::{prelude::*, sample::select};

use super::{reading, script, work};
use crate::dialects::{COMMANDS, read_directives};

const PIECES: &str = "0 1 2 7 60 1024 65536 4294967295 4294967296 18446744073709551615 99999999999999999999999 - : , = \
    % + . / [ ] ( ) * & | && || ! ? @ # $ ${ } ' \" \\ é – “ \0 \t G gb kw gpu gpu: a100 now am T nodes= select= :ppn= \
    :ncpus= :mpiprocs= :ngpus= :mem= mem= pmem= procs= tpn= ncpus= place= scatter pack walltime= depend= afterok: done( \
    rusage[mem= span[ptile= span[hosts= select[ hname num= /task /job gmodel= ALL B: USR1 ^array_index^";

fn noise() -> impl Strategy<Value = String> {
    prop::collection::vec(select(PIECES.split(' ').collect::<Vec<_>>()), 0..6).prop_map(|pieces| pieces.concat())
}

/// Real options of one dialect, with values that are pieced together from what its parsers look for.
fn noisy_script() -> impl Strategy<Value = String> {
    select(&[("sbatch", "#SBATCH"), ("qsub", "#PBS"), ("bsub", "#BSUB")]).prop_flat_map(|(name, mark)| {
        let [works, ..] = COMMANDS.iter().find(|command| command.name == name).unwrap().syntax.listing();
        // These three would read the files that their values name.
        let is_inert = |name: &&str| !["--nodefile", "--nodelist", "--exclude"].iter().any(|it| name.ends_with(it));
        let mut names: Vec<_> = works.into_iter().filter(is_inert).flat_map(|names| names.split(' ')).collect();
        names.extend(["-l", "-R", "-gpu"].repeat(if name == "sbatch" { 0 } else { 8 }));
        let line = (select(names), noise()).prop_map(|(name, value)| format!("{name} {value}"));
        prop::collection::vec(line, 1..4).prop_map(move |lines| script(mark, &lines.join(" ; ")))
    })
}

/// Sound options that bear on a job's size, with small and enormous counts.
fn sizes() -> impl Strategy<Value = String> {
    let count = prop_oneof![9 => 1..9u32, 1 => select(&[1024, 65_536, 1 << 20][..])];
    let names = ["-N", "-n", "-c", "-G", "--ntasks-per-node", "--gpus-per-node", "--gpus-per-task", "--ntasks-per-gpu"];
    prop::collection::vec((select(names.to_vec()), count).prop_map(|(name, count)| format!("{name} {count}")), 1..5)
        .prop_map(|lines| script("#SBATCH", &lines.join(" ; ")))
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
                prop_assert_eq!(reading(saved).map(|it| it.replace("cpus_per_task=1 ", "")), Ok(expected.clone()));
            }
        }
    }

    #[test]
    fn the_nodes_together_hold_all_that_was_asked_for(script in sizes()) {
        let Ok(spec) = read_directives(&work(script)) else { return Ok(()) };
        let Ok(counts) = spec.shape.node_counts() else { return Ok(()) };
        prop_assert!(!counts.is_empty());
        for nodes in counts.take(9) {
            let mut class = Class::default();
            let layout = spec.shape.spread(nodes, &mut class);
            let fullest = layout.spread(nodes).max().unwrap();
            prop_assert!(layout.spread(nodes).all(|ranks| ranks > 0));
            prop_assert!(class.needs.cpus.unwrap_or(1) >= fullest.saturating_mul(layout.cpus_per_rank.unwrap_or(1)));
            prop_assert!(layout.ranks_per_node.is_none_or(|most| fullest <= most));
            prop_assert!(spec.shape.gpus.values().all(|asked| u64::from(class.gpu_count()) >= *asked));
        }
    }

    #[test]
    fn fuzzed_options_are_read_or_refused_with_their_line(scripts in prop::collection::vec(noisy_script(), 16)) {
        for script in scripts {
            let work = work(script);
            match read_directives(&work) {
                Ok(spec) => prop_assert!(spec.understood(&work).is_ok() == spec.shape.node_counts().is_ok()),
                Err(refusal) => prop_assert!(refusal.to_string().starts_with("line "), "{}", refusal),
            }
        }
    }

    #[test]
    fn damaged_scripts_are_read_or_refused_with_a_cause(
        (scripts, _) in one_job(),
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop::option::of(any::<u8>())), 1..6),
    ) {
        for mut bytes in scripts.map(String::into_bytes) {
            for (place, byte) in &damage {
                let place = place.index(bytes.len());
                bytes.splice(place..=place, *byte);
            }
            let refusal = reading(bytes).err();
            prop_assert!(refusal.as_ref().is_none_or(|it| it.starts_with("line ") || it.contains("\ntry: ")), "{:?}", refusal);
        }
    }
}
