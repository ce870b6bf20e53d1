use std::time::Duration;

use peerq_gossip::State;
use proptest::prelude::*;

use super::*;
use crate::{
    ledger::job::Job,
    model::{JobInfo, Load, Machine, Needs, Request, Tenancy},
    replicated::shared::Fact,
    testing::{self, gpus, machine},
};

const NOW: WallTime = WallTime(1_000_000);

/// Nodes are known by their places, and jobs by the order in which they were added.
struct Cluster {
    shared: Shared,
    nodes: Vec<(Machine, Load)>,
}

fn class(needs: Needs, limit_s: Option<u64>) -> Class {
    Class { needs, time_limit: limit_s.map(Duration::from_secs), ..Class::default() }
}

fn cores(cpus: u32) -> Needs {
    Needs { cpus: Some(cpus), ..Needs::default() }
}

fn ago(seconds: u64) -> WallTime {
    WallTime(NOW.0 - seconds * 1000)
}

impl Cluster {
    fn of(machines: impl IntoIterator<Item = Machine>) -> Self {
        Self { shared: Shared::default(), nodes: machines.into_iter().map(|it| (it, Load::default())).collect() }
    }

    fn add(&mut self, class: Class, submitted: WallTime, is_running: bool) -> JobKey {
        let key = JobKey { ledger: LedgerId(1), index: self.shared.queue.all().count() as u16 };
        let request = Request { class: class.into(), ..Request::default() };
        let info = JobInfo { submitted, request, origin: NodeId(0), ..testing::job_info(key.index.into(), None) };
        let mut summary = Job::new(info.into(), testing::payload(), 1).summary(key);
        if is_running {
            (summary.waiting, summary.claimable, summary.running) = (0, 0, 1);
        }
        self.shared.merge(Fact::Job(summary.into()));
        key
    }

    fn waits(&mut self, class: Class, waited_s: u64) -> u16 {
        self.add(class, ago(waited_s), false).index
    }

    fn runs(&mut self, node: usize, class: Class, age_s: u64) -> Option<u16> {
        let (machine, load) = &self.nodes[node];
        let tenant = Tenant::reserving(&Room::under("", machine, load).take(&class.needs)?, &class, ago(age_s));
        let job = self.add(class, ago(age_s), true);
        self.nodes[node].1.tenants.push(Tenant { job: Some(job), attempt: 1, tenancy: Tenancy::Running, ..tenant });
        Some(job.index)
    }

    fn plan(&self) -> Planner<'_> {
        let targets =
            (0..).zip(&self.nodes).map(|(id, (machine, load))| TargetNode::new(NodeId(id), "", (machine, load), None));
        let mut planner = Planner::new(&self.shared, NOW, targets.collect(), None);
        planner.run(|_| true);
        planner
    }

    fn starts(&self) -> Vec<(u16, Vec<u64>)> {
        self.plan()
            .starts
            .iter()
            .map(|it| (it.job.key.index, it.parts.iter().map(|(node, _)| node.0).collect()))
            .collect()
    }

    fn evictions(&self) -> Vec<(u16, bool)> {
        self.plan().evictions.iter().map(|(victim, eviction)| (victim.index, eviction.suspends)).collect()
    }
}

#[test]
fn only_what_cannot_delay_the_blocked_job_is_backfilled() {
    let mut cluster = Cluster::of([machine(8, &[])]);
    cluster.runs(0, class(cores(4), Some(100)), 0);
    cluster.waits(class(cores(7), None), 9);
    cluster.waits(class(cores(2), Some(101)), 8);
    let (short, spare) = (cluster.waits(class(cores(2), Some(100)), 7), cluster.waits(class(cores(1), None), 6));
    cluster.waits(class(cores(1), None), 5);
    assert_eq!(cluster.starts(), [(short, vec![0]), (spare, vec![0])]);
}

#[test]
fn room_is_kept_behind_a_job_with_no_limit_only_while_that_is_young() {
    for (age, is_kept) in [(49, true), (50, false)] {
        let mut cluster = Cluster::of([machine(4, &[])]);
        cluster.runs(0, class(cores(1), None), age);
        cluster.waits(class(cores(4), None), 100);
        cluster.waits(class(cores(1), None), 1);
        assert_eq!(cluster.starts().is_empty(), is_kept);
    }
}

#[test]
fn among_equal_fits_a_job_joins_those_that_end_just_after_it() {
    for (limit_s, node) in [(Some(5), 1), (Some(50), 2), (Some(500), 0), (None, 0)] {
        let mut cluster = Cluster::of([(); 3].map(|()| machine(4, &[])));
        for (node, limit_s) in [None, Some(10), Some(100)].into_iter().enumerate() {
            cluster.runs(node, class(cores(2), limit_s), 0);
        }
        let job = cluster.waits(class(cores(1), limit_s), 1);
        assert_eq!(cluster.starts(), [(job, vec![node])]);
    }
}

#[test]
fn a_job_keeps_off_the_node_that_is_likeliest_to_empty_though_it_fits_there_best() {
    let mut cluster = Cluster::of([machine(64, &["a100"; 8]), machine(64, &["a100"; 8])]);
    cluster.runs(0, class(gpus(6, &[]), Some(7200)), 0);
    (0..3).for_each(|_| _ = cluster.runs(1, class(gpus(1, &[]), Some(7200)), 0));
    let job = cluster.waits(class(gpus(1, &[]), Some(7200)), 0);
    assert_eq!(cluster.starts(), [(job, vec![1])]);
}

#[test]
fn a_job_with_no_gpu_takes_spare_cores_and_gives_way_beside_an_idle_gpu() {
    let with_gpu = |cpus| class(Needs { cpus: Some(cpus), mem_mib: Some(1024), ..gpus(1, &[]) }, Some(100));
    let mut cluster = Cluster::of([machine(4, &["a100"])]);
    let (plain, trainer) = (cluster.waits(class(cores(2), None), 9), cluster.waits(with_gpu(3), 1));
    assert_eq!(cluster.starts(), [(trainer, vec![0])]);

    let mut cluster = Cluster::of([machine(4, &["a100"])]);
    assert_eq!(cluster.waits(class(cores(2), None), 1), plain);
    cluster.runs(0, with_gpu(2), 0);
    cluster.waits(with_gpu(2), 9);
    assert_eq!(cluster.starts(), [(plain, vec![0])]);
}

#[test]
fn a_gang_gets_one_type_of_gpu_unless_it_mixes() {
    for (mixes_gpus, expected) in [(false, vec![0, 2]), (true, vec![0, 1])] {
        let mut cluster = Cluster::of([machine(4, &["a100"]), machine(4, &["h100"]), machine(4, &["a100"])]);
        cluster.waits(Class { nodes: 2, mixes_gpus, ..class(gpus(1, &[]), None) }, 0);
        assert_eq!(cluster.starts(), [(0, expected)]);
    }
}

#[test]
fn an_ordinary_users_priority_orders_only_their_own_jobs() {
    let of = |user: &str, priority, is_raised| {
        let payer = crate::model::Payer { user: user.into(), account: None };
        Class { priority, is_raised, payer, ..Class::default() }
    };
    let mut cluster = Cluster::of([machine(8, &[])]);
    let classes = [of("a", -1, false), of("b", 0, false), of("c", 0, false), of("c", 900, false), of("d", 1, true)];
    (0..).zip(classes).for_each(|(place, class)| _ = cluster.waits(class, 9 - place));
    assert_eq!(cluster.starts().iter().map(|(job, _)| *job).collect::<Vec<_>>(), [4, 1, 3, 2, 0]);
}

#[test]
fn the_fewest_willing_jobs_are_preempted_and_by_suspension_where_memory_allows() {
    let sized = |cpus, gib: u64| class(Needs { mem_mib: Some(gib << 10), ..cores(cpus) }, None);
    let willing = |cpus| Class { preemptible: true, ..sized(cpus, 2) };
    for (gib, suspends) in [(2, true), (4, false)] {
        let mut cluster = Cluster::of([machine(8, &[]), machine(8, &[])]);
        cluster.runs(0, sized(8, 1), 0);
        let [_, _, large] = [2, 2, 4].map(|cpus| cluster.runs(1, willing(cpus), 10).unwrap());
        cluster.waits(willing(4), 9);
        assert_eq!(cluster.evictions(), []);
        cluster.waits(sized(4, gib), 0);
        assert_eq!(cluster.evictions(), [(large, suspends)]);
    }
}

#[test]
fn no_job_starts_in_the_way_of_one_that_waits_only_for_a_clean_up() {
    let mut cluster = Cluster::of([machine(8, &[]), machine(1, &[])]);
    cluster.runs(1, Class { preemptible: true, ..class(cores(1), None) }, 10);
    cluster.runs(0, class(cores(4), None), 10);
    cluster.nodes[0].1.tenants[0].tenancy = Tenancy::Cleaning;
    cluster.waits(class(cores(8), None), 9);
    cluster.waits(Class { preemptible: true, ..class(cores(2), None) }, 0);
    assert_eq!((cluster.starts(), cluster.evictions()), (vec![], vec![]));
}

#[test]
fn any_number_of_blocked_classes_stops_no_later_start_booking_or_preemption() {
    let too_wide = |at: u64| class(cores(8), Some(9000 - at));
    let too_large = |at: u64| class(Needs { mem_mib: Some(16_000 - at), ..cores(1) }, None);
    let without_gpu = |at: u64| class(Needs { mem_mib: Some(1 + at), ..gpus(1, &[]) }, Some(1 + at));
    for blocked in [too_wide, too_large, without_gpu] {
        let mut cluster = Cluster::of([machine(4, &[])]);
        let victim = cluster.runs(0, Class { preemptible: true, ..class(cores(3), None) }, 1000).unwrap();
        (0..3000).for_each(|at| _ = cluster.waits(blocked(at), 9));
        let small = cluster.waits(class(cores(1), None), 2);
        cluster.waits(class(cores(3), None), 1);
        assert_eq!(cluster.starts(), [(small, vec![0])]);
        assert_eq!(cluster.evictions().iter().map(|(job, _)| *job).collect::<Vec<_>>(), [victim]);
    }
    let mut cluster = Cluster::of([machine(4, &[])]);
    cluster.runs(0, class(cores(2), Some(100)), 0);
    (0..3000).for_each(|at| _ = cluster.waits(too_wide(at), 9));
    cluster.waits(class(cores(4), None), 2);
    cluster.waits(class(cores(1), None), 1);
    assert_eq!(cluster.starts(), []);
}

proptest! {
    #[test]
    fn a_plan_overfills_no_node_and_never_delays_the_first_blocked_job(
        running in prop::collection::vec((0..3usize, 1..5u32, 1..100u64), 0..8),
        waiting in prop::collection::vec((1..5u32, 1..3u32, 1..100u64), 1..10),
    ) {
        let mut cluster = Cluster::of([0, 1, 2].map(|_| machine(8, &["a100"; 4])));
        running.into_iter().for_each(|(node, count, limit)| _ = cluster.runs(node, class(gpus(count, &[]), Some(limit)), 0));
        let first = cluster.shared.queue.all().count() as u16;
        for (place, &(count, nodes, limit)) in (0..).zip(&waiting) {
            cluster.waits(Class { nodes, ..class(gpus(count, &[]), Some(limit)) }, 100 - place);
        }
        let plan = cluster.plan();
        for target in &plan.targets {
            let held: Vec<_> = target.tenants.iter().flat_map(|tenant| &tenant.gpus).collect();
            prop_assert_eq!(held.iter().collect::<BTreeSet<_>>().len(), held.len());
        }
        prop_assert!(plan.starts.iter().all(|start| start.parts.len() == start.job.class().nodes as usize));

        let is_started = |index| plan.starts.iter().any(|start| start.job.key.index == index);
        let Some(blocked) = cluster.shared.queue.all().skip(first.into()).find(|job| !is_started(job.key.index)) else {
            return Ok(());
        };
        let mut before = Planner::new(&cluster.shared, NOW, Vec::new(), None);
        before.targets = (0..).zip(&cluster.nodes).map(|(id, (it, load))| TargetNode::new(NodeId(id), "", (it, load), None)).collect();
        before.run(|job| job.key < blocked.key);
        let estimate = EndEstimate { now: NOW, waited: Duration::ZERO };
        let opening = |plan: &Planner| plan.opening(blocked, estimate, |_| NOW).map(|(at, ..)| at);
        prop_assert_eq!(opening(&plan), opening(&before));
    }
}
