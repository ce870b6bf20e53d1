//! Each test spoils a sound history in one way, and names the rules that must notice.

use std::collections::BTreeSet;

use super::{Rule::*, *};

const TRAIN: usize = 0;
const SWEEP: usize = 1;

fn run(label: &str, task: u32, attempt: u32, machine: &str, gpus: &[u32], seconds: (u64, u64)) -> Run {
    let (id, spans) = (if label == "train" { 11 } else { 21 }, vec![(seconds.0 * SECOND, seconds.1 * SECOND)]);
    let [label, script, environment] = [label; 3].map(String::from);
    Run {
        label,
        script,
        environment,
        id,
        task,
        attempt,
        machine: machine.into(),
        gpus: gpus.into(),
        spans,
        is_done: true,
    }
}

/// `train` dies with a, and runs again on b. Meanwhile the two tasks of `sweep` take turns on b's other GPU.
fn sound() -> History {
    let job = |label: &str| Job { cores: 1, gpus: 1, ..Job::new(label) };
    let sweep = Job { array: Some(2), max_at_once: Some(1), ..job("sweep") };
    let submit = |(job, id)| Submit { job, machine: "a".into(), sent: 0, reply: Reply::Acknowledged(id) };
    let answer = |label: &str, machine: &str| Answer {
        label: label.into(),
        machine: machine.into(),
        heard: 30 * SECOND,
        state: "completed".into(),
    };
    let (kind, machines) = (FaultKind::PowerCut, vec!["a".into()]);
    History {
        machines: vec!["a".into(), "b".into()],
        cores: 2,
        gpus: 2,
        surveys: Vec::new(),
        accounts: Vec::new(),
        faults: vec![Fault { kind, machines, detail: String::new(), from: 5 * SECOND, until: 9 * SECOND }],
        submits: [(job("train"), 11), (sweep, 21)].map(submit).into(),
        answers: vec![answer("train", "a"), answer("train", "b"), answer("sweep", "a"), answer("sweep", "b")],
        runs: vec![
            Run { is_done: false, ..run("train", 0, 1, "a", &[0], (1, 5)) },
            run("train", 0, 2, "b", &[0], (10, 20)),
            run("sweep", 1, 1, "b", &[1], (8, 12)),
            run("sweep", 2, 1, "b", &[1], (13, 17)),
        ],
    }
}

#[track_caller]
fn breaks(expected: &[Rule], spoil: impl FnOnce(&mut History)) {
    let mut history = sound();
    spoil(&mut history);
    let found = check(&history);
    assert_eq!(BTreeSet::from_iter(found.iter().map(|it| &it.rule)), BTreeSet::from_iter(expected), "{found:#?}");
}

fn call_train(history: &mut History, state: &str) {
    history.answers[..2].iter_mut().for_each(|answer| answer.state = state.into());
}

#[test]
fn a_sound_history_passes() {
    breaks(&[], |_| {});
}

/// Both machines remember the sound history.
fn remember(history: &mut History) {
    let row = |run: &Run| Row {
        id: run.id,
        task: Some(run.task).filter(|task| *task > 0),
        attempt: run.attempt,
        name: run.label.clone(),
        node: Some(run.machine.clone()),
        state: if run.is_done { "completed" } else { "lost" }.into(),
    };
    let account = |machine: &String| Account {
        machine: machine.clone(),
        when: "at the end".into(),
        heard: 40 * SECOND,
        rows: history.runs.iter().map(row).collect(),
        usage: [("attempts".into(), 4.0), ("gpu_hours_held".into(), 0.006)].into(),
    };
    history.accounts = history.machines.iter().map(account).collect();
}

#[test]
fn a_record_that_is_missing_repeated_or_untrue_is_noticed_even_if_all_nodes_agree() {
    let on_every_node = |expected: &[Rule], spoil: fn(&mut Vec<Row>)| {
        breaks(expected, |history| {
            remember(history);
            history.accounts.iter_mut().for_each(|account| spoil(&mut account.rows));
        });
    };
    on_every_node(&[], |_| {});
    on_every_node(&[OneRecord, SameUsage], |rows| drop(rows.remove(0)));
    on_every_node(&[OneRecord, SameUsage], |rows| rows.push(rows[1].clone()));
    on_every_node(&[OneRecord], |rows| rows[0].node = Some("b".into()));
    on_every_node(&[OneRecord], |rows| rows[0].state = "completed".into());
    on_every_node(&[OneRecord], |rows| rows[3].state = "failed".into());
}

#[test]
fn nodes_that_remember_differently_are_noticed() {
    breaks(&[SameUsage], |history| {
        remember(history);
        history.accounts[1].usage.insert("gpu_hours_held".into(), 0.005);
    });
    breaks(&[OneRecord], |history| {
        remember(history);
        history.accounts[1].rows[0].state = "cancelled".into();
    });
}

#[test]
fn a_run_with_another_jobs_script_or_environment_is_noticed() {
    breaks(&[OwnPayload], |history| history.runs[1].script = "sweep".into());
    breaks(&[OwnPayload], |history| history.runs[1].environment = String::new());
}

#[test]
fn a_job_that_vanishes_is_lost_only_if_it_was_acknowledged() {
    let vanish = |history: &mut History| {
        history.runs.drain(..2);
        history.answers.drain(..2);
    };
    breaks(&[NoJobLost, EveryJobEnds], vanish);
    for reply in [Reply::Unconfirmed(11), Reply::Unknown, Reply::Refused("no room".into())] {
        breaks(&[], |history| {
            vanish(history);
            history.submits[TRAIN].reply = reply;
        });
    }
}

#[test]
fn a_job_called_completed_must_have_run_every_task_to_its_end() {
    breaks(&[NoJobLost], |history| history.runs[1].is_done = false);
    breaks(&[NoJobLost], |history| drop(history.runs.pop()));
}

#[test]
fn a_job_may_be_called_lost_only_after_its_last_attempt() {
    for (attempt, expected) in [(4, &[NoJobLost][..]), (5, &[])] {
        breaks(expected, |history| {
            (history.runs[1].attempt, history.runs[1].is_done) = (attempt, false);
            call_train(history, "lost");
        });
    }
}

#[test]
fn a_job_that_may_not_be_rerun_runs_once_and_is_lost_only_with_its_machine() {
    breaks(&[AttemptsCount], |history| history.submits[TRAIN].job.mode = Mode::NoRequeue);
    for (victim, expected) in [("a", &[][..]), ("b", &[NoJobLost])] {
        breaks(expected, |history| {
            history.submits[TRAIN].job.mode = Mode::NoRequeue;
            history.faults[0].machines = vec![victim.into()];
            history.runs.remove(1);
            call_train(history, "lost");
        });
    }
}

#[test]
fn one_beat_after_the_next_attempt_began_is_an_overlap_unless_the_job_races() {
    for (mode, expected) in [(Mode::Retry, &[NoOverlap][..]), (Mode::Wait, &[NoOverlap]), (Mode::Race, &[])] {
        breaks(expected, |history| {
            history.submits[TRAIN].job.mode = mode;
            history.runs[0].spans.push((25 * SECOND, 25 * SECOND));
        });
    }
}

#[test]
fn an_attempt_number_is_never_repeated_and_never_falls() {
    breaks(&[AttemptsCount], |history| history.runs[1].attempt = 1);
    breaks(&[AttemptsCount], |history| history.runs[0].attempt = 3);
}

#[test]
fn a_gpu_that_two_runs_can_open_is_noticed_even_while_one_is_frozen() {
    breaks(&[NoGpuTwice], |history| history.runs[2].gpus = vec![0]);
    breaks(&[NoGpuTwice], |history| {
        history.runs[1].spans = vec![(10 * SECOND, 11 * SECOND), (19 * SECOND, 20 * SECOND)];
        history.runs[3].gpus = vec![0];
    });
    breaks(&[NoGpuTwice], |history| history.runs[0].gpus = vec![0, 1]);
}

#[test]
fn a_machine_runs_no_more_than_its_cores_and_an_array_no_more_than_its_limit() {
    breaks(&[NoCoreTwice], |history| history.submits[SWEEP].job.cores = 2);
    breaks(&[ArrayLimit], |history| history.runs[3] = run("sweep", 2, 1, "a", &[1], (11, 17)));
}

#[test]
fn every_node_tells_the_one_true_ending() {
    breaks(&[EveryJobEnds], |history| drop(history.answers.pop()));
    breaks(&[OneOutcome], |history| history.answers[1].state = "lost".into());
    breaks(&[OneOutcome], |history| history.answers[0].heard = 15 * SECOND);
    breaks(&[OneOutcome], |history| call_train(history, "failed"));
}

#[test]
fn a_submit_makes_one_job_with_its_own_id_or_none() {
    breaks(&[OneJobPerSubmit], |history| history.runs[1].id = 31);
    breaks(&[OneJobPerSubmit], |history| history.submits[TRAIN].reply = Reply::Refused("no room".into()));
    breaks(&[OneJobPerSubmit], |history| drop(history.submits.pop()));
    breaks(&[OneJobPerSubmit], |history| {
        history.submits[SWEEP].reply = Reply::Unconfirmed(11);
        history.runs.iter_mut().for_each(|run| run.id = 11);
    });
}

/// Faults stopped at 100 s. `train` began at 101 s on c, where it takes one core and one GPU, and runs to 200 s.
fn calm(asked_s: u64) -> History {
    let machines = Vec::from(["a", "b", "c"].map(String::from));
    let status = |machine: &String| Status {
        machine: machine.clone(),
        passes_check: true,
        ledgers: vec![Ledger { id: "1".into(), voters: machines.clone() }],
        unfinished: vec!["train".into(), "next".into()],
        ..Status::default()
    };
    let (asked, statuses) = (asked_s * SECOND, machines.iter().map(status).collect());
    let job = Job { gpus: 1, lease_s: 10, ..Job::new("train") };
    History {
        cores: 2,
        gpus: 2,
        submits: vec![Submit { job, machine: "a".into(), sent: 0, reply: Reply::Acknowledged(11) }],
        runs: vec![run("train", 0, 1, "c", &[0], (101, 200))],
        surveys: vec![Survey { since: 100 * SECOND, fault: None, asked, heard: asked, statuses }],
        machines,
        ..History::default()
    }
}

/// The rules must allow until `due_s`, and no longer.
#[track_caller]
fn breaks_at(due_s: u64, expected: &[Rule], spoil: impl Fn(&mut History)) {
    for (asked_s, expected) in [(due_s - 1, &[][..]), (due_s, expected)] {
        let mut history = calm(asked_s);
        spoil(&mut history);
        let found = Vec::from_iter(progress::violations(&history));
        assert_eq!(BTreeSet::from_iter(found.iter().map(|it| &it.rule)), BTreeSet::from_iter(expected), "{found:#?}");
        assert!(found.iter().all(|late| check(&history).iter().any(|it| it.what == late.what)));
    }
}

fn status_of_b(history: &mut History) -> &mut Status {
    &mut history.surveys[0].statuses[1]
}

fn add_next(history: &mut History, job: Job) {
    let job = Job { label: "next".into(), ..job };
    history.submits.push(Submit { job, machine: "a".into(), sent: 0, reply: Reply::Acknowledged(21) });
}

#[test]
fn thirty_seconds_after_the_faults_every_node_is_healthy_with_full_voters_and_no_pin() {
    breaks_at(130, &[], |_| {});
    breaks_at(130, &[FullVoters], |history| status_of_b(history).ledgers[0].voters.truncate(1));
    breaks_at(130, &[FullVoters], |history| history.machines.extend(["d".into(), "e".into()]));
    breaks_at(130, &[NoPinLeft], |history| status_of_b(history).pinned.push("train".into()));
    breaks_at(130, &[Healthy], |history| status_of_b(history).passes_check = false);
    breaks_at(130, &[Healthy], |history| status_of_b(history).problems.push("Down: c".into()));
    breaks_at(130, &[Healthy], |history| status_of_b(history).not_up.push("c".into()));
}

#[test]
fn a_job_that_fits_must_start_unless_it_is_held() {
    breaks_at(130, &[EveryJobStarts], |history| add_next(history, Job::new("")));
    breaks_at(130, &[], |history| add_next(history, Job { is_held: true, ..Job::new("") }));
    for (cores, gpus, expected) in [(1, 1, &[EveryJobStarts][..]), (2, 0, &[]), (1, 2, &[])] {
        breaks_at(130, expected, |history| {
            history.runs.extend(["a", "b"].map(|machine| run("train", 0, 1, machine, &[0], (101, 200))));
            add_next(history, Job { cores, gpus, ..Job::new("") });
        });
    }
}

#[test]
fn an_arrays_tasks_start_up_to_its_limit() {
    for (max_at_once, expected) in [(1, &[][..]), (2, &[EveryJobStarts])] {
        breaks_at(130, expected, |history| {
            add_next(history, Job { array: Some(3), max_at_once: Some(max_at_once), ..Job::new("") });
            history.runs.extend([run("next", 1, 1, "a", &[], (101, 110)), run("next", 2, 1, "a", &[], (111, 200))]);
        });
    }
}

#[test]
fn a_dead_or_frozen_attempt_has_its_lease_in_addition() {
    for spans in [&[(90, 95)][..], &[(90, 95), (150, 160)]] {
        breaks_at(140, &[EveryJobStarts], |history| {
            history.runs[0].spans = spans.iter().map(|&(first, last)| (first * SECOND, last * SECOND)).collect();
            history.runs[0].is_done = false;
        });
    }
}

#[test]
fn a_survey_goes_on_until_all_is_well_or_the_time_is_up() {
    for (asked_s, passes_check, expected) in [(105, true, true), (129, false, false), (130, false, true)] {
        let mut history = calm(asked_s);
        status_of_b(&mut history).passes_check = passes_check;
        assert_eq!(is_conclusive(&history, &history.surveys[0]), expected);
    }
}

#[test]
fn fifteen_seconds_into_a_lasting_fault_status_says_what_it_is_and_where() {
    use FaultKind::*;
    let suffer = |history: &mut History, kind, victims: &[&str], problem: &str| {
        let machines = victims.iter().map(ToString::to_string).collect();
        let survey = &mut history.surveys[0];
        survey.fault = Some(Fault { kind, machines, detail: String::new(), from: survey.since, until: survey.heard });
        survey.statuses.iter_mut().for_each(|it| (it.passes_check, it.problems) = (false, vec![problem.into()]));
    };
    for (kind, victims, right, wrong) in [
        (KillMachine, &["c"][..], "Down: c", "Down: b, because of the clock"),
        (HungSupervisor, &["c"], "The supervisor of c does not answer", "Down: c"),
        (FullDisk, &["c"], "c is read-only: it cannot write its store", "c is set aside"),
        (DroppedLink, &["b", "c"], "b cannot reach c directly", "Down: c"),
    ] {
        breaks_at(115, &[], |history| suffer(history, kind, victims, right));
        breaks_at(115, &[NamesTheCause], |history| suffer(history, kind, victims, wrong));
        breaks_at(115, &[NamesTheCause], |history| {
            suffer(history, kind, victims, right);
            status_of_b(history).passes_check = true;
        });
    }
    breaks_at(115, &[NamesTheCause], |history| {
        suffer(history, DroppedLink, &["b", "c"], "b cannot reach c directly");
        status_of_b(history).not_up.push("c".into());
    });
}

#[test]
fn the_timeline_shows_each_run_fault_and_violation() {
    let mut history = sound();
    history.runs[2].gpus = vec![0];
    history.faults[0].detail = "a < b & c".into();
    let svg = draw(&history, &check(&history), "a run");
    assert!(history.runs.iter().all(|run| svg.contains(&format!("<title>{run}"))), "{svg}");
    assert!(svg.contains("a &lt; b &amp; c") && svg.contains("NoGpuTwice"), "{svg}");
}
