//! Made-up runs whose truth is known, put through the whole report.

use peerq_model::JobState;
use proptest::prelude::*;

use super::*;

const READING_MS: u64 = 100;

fn computing(cpus: f32) -> Sample {
    Sample { cpus, runnable: cpus, mem_mib: 500, ..Sample::default() }
}

fn on_gpus(cpus: f32, percents: &[u8]) -> Sample {
    let gpu = |&it: &u8| GpuSample { use_percent: Some(it.into()), peak_percent: Some(it), mem_mib: Some(100) };
    Sample { gpus: percents.iter().map(gpu).collect(), ..computing(cpus) }
}

/// A completed job of 8 cores and 8G that went through these stretches, each of so many seconds.
fn job(stretches: &[(f64, Sample)]) -> Evidence {
    let mut trace = Trace::default();
    for (seconds, sample) in stretches {
        (0..(seconds * 1e3) as u64 / READING_MS)
            .for_each(|_| trace.push(Sample { span_ms: READING_MS, ..sample.clone() }));
    }
    let whole = trace.whole();
    let gpu = |it: &GpuSample| GpuUse {
        mean_use_percent: it.use_percent,
        peak_use_percent: it.peak_percent,
        ..GpuUse::default()
    };
    let run = Run {
        state: JobState::Completed,
        seconds: trace.seconds(),
        cpus: 8,
        mem_mib: 8192,
        peak_mem_mib: Some(whole.mem_mib),
        gpus: whole.gpus.iter().map(gpu).collect(),
        trace,
        ..Run::default()
    };
    Evidence { runs: vec![run], nodes: 1, tasks: 1, max_cpus: 64, max_mem_mib: 1 << 20, ..Evidence::default() }
}

#[track_caller]
fn check(evidence: &Evidence, bottleneck: Bottleneck, options: &str, finding: &str) {
    let report = Report::of(evidence, 1.0);
    assert_eq!((report.bottleneck, &report.suggest.options()[..]), (bottleneck, options), "{report:?}");
    let findings = report.findings.join(" ");
    assert!(findings.contains(finding) && findings.is_empty() == finding.is_empty(), "{findings}");
}

#[test]
fn each_kind_of_work_gets_its_verdict() {
    let (steadily, usual) = (|sample| job(&[(20.0, sample)]), "--cpus 1 --mem 576M --time 25s");
    check(&steadily(computing(3.0)), Bottleneck::Cpu, "--cpus 3 --mem 576M --time 25s", "");
    check(&steadily(computing(0.0)), Bottleneck::Waiting, usual, "");
    check(&steadily(Sample { blocked: 0.8, ..computing(0.2) }), Bottleneck::Io, usual, "");
    check(
        &steadily(Sample { mem_mib: 8000, ..computing(1.0) }),
        Bottleneck::Memory,
        "--cpus 1 --mem 9G --time 25s",
        "",
    );
    let with_one = "--cpus 1 --mem 576M --gpus 1 --time 25s";
    check(&steadily(on_gpus(1.0, &[95])), Bottleneck::Gpu, with_one, "");
    check(&steadily(on_gpus(1.0, &[30])), Bottleneck::Cpu, with_one, "GPUs would not help");
    check(&steadily(on_gpus(1.0, &[95, 0])), Bottleneck::Gpu, with_one, "held 2 GPUs and used 1");
    check(&steadily(on_gpus(1.0, &[0, 2])), Bottleneck::IdleGpu, usual, "ask for none");
    let unread = Sample { gpus: vec![GpuSample::default()], ..computing(1.0) };
    check(&steadily(unread), Bottleneck::NotEnoughData, with_one, "");
}

#[test]
fn the_mean_use_of_cores_leaves_out_a_checkpoint() {
    let mut evidence = job(&[(10.0, computing(1.0)), (10.0, computing(2.0))]);
    let mut mean_with = |total_s| {
        evidence.runs[0].cpu_seconds = Some(total_s);
        Report::of(&evidence, 1.0).used.mean_cpus.unwrap()
    };
    assert_eq!(mean_with(32.0), 1.6);
    assert!((mean_with(90.0) - 1.5).abs() < 0.01);
}

#[test]
fn a_crowded_machine_does_not_change_the_verdict() {
    let starved = job(&[(20.0, Sample { runnable: 4.0, ..computing(0.8) })]);
    check(&starved, Bottleneck::Cpu, "--cpus 4 --mem 576M --time 25s", "crowded");
    let polling = job(&[(20.0, Sample { runnable: 0.4, ..computing(0.02) })]);
    check(&polling, Bottleneck::Waiting, "--cpus 1 --mem 576M --time 25s", "");
    let writing = job(&[(20.0, Sample { runnable: 0.7, blocked: 0.3, ..computing(0.05) })]);
    check(&writing, Bottleneck::Io, "--cpus 1 --mem 576M --time 25s", "");
    let never_seen_blocked = job(&[(20.0, Sample { runnable: 0.9, io_mib_per_s: 85.0, ..computing(0.04) })]);
    assert_eq!(Report::of(&never_seen_blocked, 1.0).bottleneck, Bottleneck::Io);
}

#[test]
fn threads_that_wait_for_cores_get_twice_as_many_at_most() {
    let threaded = job(&[(20.0, Sample { runnable: 64.0, ..computing(8.0) })]);
    check(&threaded, Bottleneck::Cpu, "--cpus 16 --mem 576M --time 25s", "");
}

#[test]
fn long_preparation_should_be_a_job_of_its_own() {
    let report = Report::of(&job(&[(12.0, on_gpus(1.0, &[0])), (8.0, on_gpus(1.0, &[90]))]), 1.0);
    assert_eq!(report.bottleneck, Bottleneck::Gpu);
    assert!(report.findings[0].contains("for 12s, 60% of the run") && report.findings[0].contains("--after-ok"));
}

#[test]
fn a_gpu_that_worked_for_a_moment_of_a_long_run_is_kept() {
    let brief = job(&[(3000.0, on_gpus(1.0, &[0])), (0.1, on_gpus(1.0, &[80])), (3000.0, on_gpus(1.0, &[0]))]);
    assert_eq!(Report::of(&brief, 1.0).suggest.gpus, Some(1));
}

#[test]
fn short_runs_get_no_guess() {
    let short = job(&[(2.0, computing(1.0))]);
    check(&short, Bottleneck::NotEnoughData, "", "");
    check(&Evidence::default(), Bottleneck::NotEnoughData, "", "");
    check(&Evidence { jobs_alike: 300, ..short.clone() }, Bottleneck::Scheduling, "", "--array 1-300");
    check(&Evidence { tasks: 300, ..short }, Bottleneck::Scheduling, "", "several inputs");
}

#[test]
fn only_a_whole_run_shortens_the_time_limit() {
    let mut evidence = Evidence { time_limit_s: Some(3600), is_resumed: true, ..job(&[(20.0, computing(1.0))]) };
    check(&evidence, Bottleneck::Cpu, "--cpus 1 --mem 576M --time 1h", "");
    (evidence.is_resumed, evidence.runs[0].state) = (false, JobState::Failed);
    check(&evidence, Bottleneck::Cpu, "--cpus 1 --mem 576M --time 1h", "has not completed");
}

#[test]
fn memory_that_keeps_growing_is_scaled_and_memory_that_settles_is_not() {
    let holding = |mem_mib| (1.0, Sample { mem_mib, ..computing(1.0) });
    let advised = |stretches: Vec<_>| Report::of(&job(&stretches), 10.0).suggest.mem_mib.unwrap();
    assert!((2100..4200).contains(&advised((1..=20).map(|second| holding(100 + 10 * second)).collect())));
    assert!((300..600).contains(&advised((1..=20).map(|second| holding(100 * second.min(3))).collect())));
}

#[test]
fn a_lull_that_comes_again_is_work_and_not_start_up() {
    let rounds: Vec<_> = (0..4).flat_map(|_| [(3.0, computing(0.0)), (3.0, computing(1.0))]).collect();
    assert!(Report::of(&job(&rounds), 100.0).estimate.unwrap().seconds > 2350.0);
}

#[test]
fn the_task_or_node_that_took_most_sets_the_request() {
    let mut evidence = Evidence { nodes: 3, ..job(&[(20.0, computing(1.0))]) };
    evidence.runs.extend(job(&[(20.0, Sample { mem_mib: 1700, ..computing(4.0) })]).runs);
    evidence.runs.extend(job(&[(20.0, computing(0.0))]).runs);
    check(&evidence, Bottleneck::Cpu, "--cpus 4 --mem 2G --time 25s", "nothing on 1 of its 3 nodes");
}

fn any_sample() -> impl Strategy<Value = Sample> {
    let gpus = prop::collection::vec(any::<(Option<f32>, Option<u8>, Option<u64>)>(), 0..3);
    (prop_oneof![0..5000u64, any::<u64>()], prop::array::uniform4(prop::num::f32::ANY), any::<u64>(), gpus).prop_map(
        |(span_ms, [cpus, runnable, blocked, io_mib_per_s], mem_mib, gpus)| {
            let gpu = |(use_percent, peak_percent, mem_mib)| GpuSample { use_percent, peak_percent, mem_mib };
            Sample {
                span_ms,
                cpus,
                runnable,
                blocked,
                io_mib_per_s,
                mem_mib,
                gpus: gpus.into_iter().map(gpu).collect(),
            }
        },
    )
}

proptest! {
    #[test]
    fn a_trace_stays_small_and_keeps_its_time_work_and_peak(
        readings in prop::collection::vec((1..3000u64, 0.0..16f32, 0..99_999u64), 1..1500),
    ) {
        let mut trace = Trace::default();
        for &(span_ms, cpus, mem_mib) in &readings {
            trace.push(Sample { span_ms, cpus, mem_mib, ..Sample::default() });
            prop_assert!(trace.samples.len() <= MAX_SAMPLES);
        }
        let (whole, work) = (trace.whole(), readings.iter().map(|it| it.0 as f64 * f64::from(it.1)).sum::<f64>());
        prop_assert_eq!(whole.span_ms, readings.iter().map(|it| it.0).sum::<u64>());
        prop_assert_eq!(Some(whole.mem_mib), readings.iter().map(|it| it.2).max());
        prop_assert!((whole.span_ms as f64 * f64::from(whole.cpus) - work).abs() <= work * 1e-3);
    }

    #[test]
    fn a_smoke_run_s_advice_covers_the_full_run_and_less_than_twice_it(
        (startup_s, is_loading) in (0..20u8, any::<bool>()),
        paces in prop::collection::vec(0.75..1f32, 10..60),
        (cores, mem_mib, has_gpu) in (1..8u8, 20..4000u64, any::<bool>()),
        scale in 1.0..1000f64,
    ) {
        let at = |cpus, percent: u8| Sample { mem_mib, ..on_gpus(cpus, &[percent][..has_gpu.into()]) };
        let startup = Sample { blocked: u8::from(is_loading).into(), ..at(0.1, 0) };
        let work = paces.iter().map(|pace| (1.0, at(f32::from(cores) * pace, (pace * 100.0) as u8)));
        let smoke = job(&[(f64::from(startup_s), startup)].into_iter().chain(work).collect::<Vec<_>>());
        let (advised, needed_s) = (Report::of(&smoke, scale).suggest, f64::from(startup_s) + paces.len() as f64 * scale);
        prop_assert!((needed_s..=2.0 * needed_s).contains(&(advised.time_limit_s.unwrap() as f64)), "{advised:?}");
        prop_assert!((mem_mib + 1..=2 * mem_mib).contains(&advised.mem_mib.unwrap()), "{advised:?}");
        prop_assert!((u32::from(cores) * 3 / 4..=cores.into()).contains(&advised.cpus.unwrap()), "{advised:?}");
        prop_assert_eq!(advised.gpus, Some(has_gpu.into()));
    }

    #[test]
    fn a_job_that_ran_out_is_advised_upward_however_short_it_was(seconds in 1..40u64, mem_mib in 1..99_999u64) {
        let mut evidence = Evidence { time_limit_s: Some(seconds), ..job(&[(seconds as f64, computing(1.0))]) };
        (evidence.runs[0].state, evidence.runs[0].mem_mib) = (JobState::OutOfMemory, mem_mib);
        let advised = Report::of(&evidence, 1.0).suggest;
        prop_assert!(advised.mem_mib >= Some(2 * mem_mib) && advised.time_limit_s == Some(seconds));
        evidence.runs[0].state = JobState::Timeout;
        let report = Report::of(&evidence, 1.0);
        prop_assert_eq!((report.suggest.cpus, report.suggest.mem_mib), (Some(8), Some(mem_mib)));
        prop_assert!(report.suggest.time_limit_s >= Some(2 * seconds) && report.findings[0].contains("--signal USR1@"));
    }

    #[test]
    fn whatever_a_peer_sends_the_advice_is_a_valid_request(
        samples in prop::collection::vec(any_sample(), 0..30),
        (seconds, cpus, mem_mib, limit) in (prop::num::f64::ANY, any::<u32>(), 1..u64::MAX, any::<Option<u64>>()),
        state in prop::sample::select(&[JobState::Completed, JobState::Running, JobState::Timeout, JobState::OutOfMemory][..]),
        scale in SCALES,
    ) {
        let mut evidence = Evidence { time_limit_s: limit, ..job(&[(1.0, on_gpus(1.0, &[50]))]) };
        let run = &mut evidence.runs[0];
        (run.seconds, run.cpus, run.mem_mib, run.state) = (seconds, cpus.max(1), mem_mib, state);
        samples.into_iter().for_each(|sample| run.trace.push(sample));
        let advised = Report::of(&evidence, scale).suggest;
        prop_assert!(advised.cpus != Some(0) && advised.mem_mib != Some(0));
        prop_assert!(advised.time_limit_s.is_none_or(|limit| (1..=3650 * 86_400).contains(&limit)));
    }
}
