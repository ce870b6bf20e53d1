//! Which of a job's nodes a step takes, and which tasks and GPUs go where.

use std::{collections::BTreeMap, env};

use peerq_api::{SlotRequest, StepContext};
use peerq_model::{Result, text::counted};
use peerq_supervisor::step::MAX_RANKS_PER_NODE;

use crate::{
    compat::{
        common::{Args, invalid, parse_u64, reject},
        slurm::values,
    },
    session::steps::RunningJob,
    spec::{JobSpec, Per, Shape},
};

pub struct StepLayout {
    among: Vec<u32>,
    /// How many there are on each node that it takes.
    pub ranks: Vec<u32>,
    /// Their numbers.
    pub numbers: Vec<Vec<u32>>,
    pub cpus_per_rank: u32,
    /// On each node. `None` sees all of the job's GPUs, and keeps none from other steps.
    pub gpus: Option<Vec<u32>>,
    binding: Binding,
    /// As `SLURM_DISTRIBUTION` names it.
    pub distribution: &'static str,
}

/// Which of a step's GPUs each rank sees.
enum Binding {
    All,
    PerRank(u32),
    RanksPerGpu(u32),
    Even,
    Map(Vec<u32>),
}

impl StepLayout {
    /// `inherited` is the count of ranks where the step states none.
    pub fn of(job: &RunningJob, spec: &JobSpec, args: &Args, inherited: Option<u32>) -> Result<Self> {
        let (context, shape) = (&*job.context, &spec.shape);
        // The tasks of a batch job are spread as `sbatch` was told. A step's own variable describes that step alone.
        let of_job = env::var("SLURM_DISTRIBUTION").ok().filter(|_| env::var_os("SLURM_STEP_ID").is_none());
        let text = args.value("--distribution").or(of_job.as_deref()).unwrap_or_default();
        let is_listed =
            !args.has("--nodelist") && !args.has("--nodefile") && crate::compat::slurm::sbatch::has_host_file();
        let method = if is_listed { "arbitrary" } else { text.split([':', ',']).next().unwrap_or_default() };
        let (among, numbers) = match method {
            "arbitrary" => as_listed(job, spec, args)?,
            _ => {
                let among = allowed(job, spec, args)?;
                let counts = Self::spread(context, shape, &among, inherited)?;
                (among, deal(&counts, method)?)
            }
        };
        let ranks: Vec<u32> = numbers.iter().map(|own| own.len() as u32).collect();
        let cpus_per_rank = cpus_per_rank(context, shape, ranks.iter().copied().max().unwrap_or(1))?;
        let (gpus, binding) = gpus(context, shape, args, &ranks, &among)?;
        let distribution = match method {
            "arbitrary" => "arbitrary",
            _ if method.starts_with("plane") => "plane",
            _ if method == "cyclic" || ranks.iter().all(|count| *count == 1) => "cyclic",
            _ => "block",
        };
        Ok(Self { among, ranks, numbers, cpus_per_rank, gpus, binding, distribution })
    }

    /// How many ranks each node gets, of so many that the step may use. Earlier nodes have the remainder.
    fn spread(context: &StepContext, shape: &Shape, allowed: &[u32], inherited: Option<u32>) -> Result<Vec<u32>> {
        let (of_job, among) = (context.info.request.layout, allowed.len());
        let stated_nodes = shape.nodes.as_ref().map(|range| (*range.end()).min(among as u32).max(*range.start()));
        let by_ranks = shape.ranks.zip(shape.ranks_per_node).map(|(all, each)| all.div_ceil(each));
        let nodes = stated_nodes.or(by_ranks).unwrap_or(among as u32);
        let is_whole = nodes as usize == context.nodes.len();
        let default = match (inherited, of_job.ranks_per_node) {
            (Some(ranks), _) if is_whole => ranks,
            (_, Some(each)) => each.saturating_mul(nodes),
            (ranks, None) => ranks.map_or(nodes, |ranks| ranks.min(context.cpus.saturating_mul(nodes))),
        };
        let world = shape.ranks.or(shape.ranks_per_node.map(|each| each.saturating_mul(nodes))).unwrap_or(default);
        let nodes = nodes.min(world);
        if nodes as usize > among || by_ranks.is_some_and(|min| min > nodes) {
            reject!("the step needs more nodes than the {among} that it may use", remedy = "fewer nodes or tasks");
        }
        if world.div_ceil(nodes) > MAX_RANKS_PER_NODE {
            reject!("a step has at most {MAX_RANKS_PER_NODE} tasks on a node", remedy = "fewer tasks");
        }
        let gpus_per_rank = shape.gpus.get(&Per::Rank).map_or(0, |each| *each as u32);
        let room = allowed.iter().filter_map(|&node| context.gpus_on(node).checked_div(gpus_per_rank));
        Ok(share_out(world, nodes as usize, room.filter(|ranks| *ranks > 0).collect()))
    }

    pub fn slot_request(&self, context: &StepContext, overlaps: bool) -> SlotRequest {
        let need = |(node, ranks): (usize, &u32)| {
            let cpus = ranks.saturating_mul(self.cpus_per_rank).min(context.cpus);
            (cpus, self.gpus.as_ref().map_or(0, |gpus| gpus[node]))
        };
        let needs = self.ranks.iter().enumerate().map(need).collect();
        SlotRequest::New { among: self.among.clone(), needs, overlaps }
    }

    pub fn world_size(&self) -> u32 {
        self.ranks.iter().sum()
    }

    /// Which of the step's GPUs on its node a rank sees.
    pub fn gpus_of(&self, node: usize, local: u32, all: &[u32]) -> Vec<u32> {
        let (count, ranks) = (all.len() as u32, self.ranks[node]);
        let (first, each) = match &self.binding {
            Binding::All => (0, count),
            Binding::PerRank(each) => (local.saturating_mul(*each), *each),
            Binding::RanksPerGpu(sharers) => (local / sharers, 1),
            Binding::Even => (local * count / ranks, (count / ranks).max(1)),
            Binding::Map(indices) => (indices[local as usize % indices.len()], 1),
        };
        all.iter().cycle().skip(first as usize % all.len().max(1)).take(each.min(count) as usize).copied().collect()
    }
}

/// Shares an amount out as evenly as it can. `room` counts where it is known for every node, and is enough in all.
fn share_out(amount: u32, nodes: usize, mut room: Vec<u32>) -> Vec<u32> {
    if room.len() != nodes || room.iter().sum::<u32>() < amount {
        room = vec![amount; nodes];
    }
    let (mut shares, mut left) = (vec![0; nodes], amount);
    while left > 0 {
        let open = Vec::from_iter((0..nodes).filter(|&node| shares[node] < room[node]));
        let each = (left / open.len() as u32).max(1);
        for node in open {
            let more = each.min(room[node] - shares[node]).min(left);
            (shares[node], left) = (shares[node] + more, left - more);
        }
    }
    shares
}

/// Numbers the ranks, where each node has this many, by handing them out some at a time.
fn deal(counts: &[u32], method: &str) -> Result<Vec<Vec<u32>>> {
    let at_a_time = match method.strip_prefix("plane=").map(parse_u64) {
        None if ["", "*", "block", "pack", "nopack"].contains(&&*method.to_lowercase()) => u32::MAX,
        None if method == "cyclic" => 1,
        Some(Some(size @ 1..)) => size.min(u32::MAX.into()) as u32,
        _ => reject!("--distribution cannot be {method:?}", remedy = "block, cyclic, plane=2 or arbitrary"),
    };
    let (mut numbers, mut left) = (vec![Vec::new(); counts.len()], 0..counts.iter().sum::<u32>());
    while !left.is_empty() {
        for (own, count) in numbers.iter_mut().zip(counts) {
            own.extend(left.by_ref().take(at_a_time.min(count - own.len() as u32) as usize));
        }
    }
    Ok(numbers)
}

/// The nodes, in the job's order, and the ranks of each, where a list has a node for each rank in turn.
fn as_listed(job: &RunningJob, spec: &JobSpec, args: &Args) -> Result<(Vec<u32>, Vec<Vec<u32>>)> {
    let variable = |name| env::var(name).ok();
    let hosts =
        match (args.value("--nodelist"), args.value("--nodefile").map(Into::into).or(variable("SLURM_HOSTFILE"))) {
            (Some(list), _) => values::hosts(list)?,
            (None, Some(path)) => values::hosts_in(&path)?,
            (None, None) => variable("SLURM_ARBITRARY_NODELIST").map_or(Ok(Vec::new()), |list| values::hosts(&list))?,
        };
    let stated = spec.shape.ranks.or_else(|| args.value("--ntasks")?.parse().ok());
    let world = stated.map_or(hosts.len(), |ranks| ranks as usize);
    if world == 0 || hosts.len() < world {
        let listed = counted(hosts.len(), "node");
        reject!(
            "-m arbitrary needs a node for each task, and has {listed}",
            remedy = "a longer --nodelist or SLURM_HOSTFILE"
        );
    }
    let mut numbers: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
    for (rank, host) in (0..).zip(&hosts[..world]) {
        numbers.entry(job.node_index(host)?).or_default().push(rank);
    }
    Ok(numbers.into_iter().unzip())
}

/// The indices of the nodes that the step may use, in the job's order.
fn allowed(job: &RunningJob, spec: &JobSpec, args: &Args) -> Result<Vec<u32>> {
    let (needs, nodes) = (&spec.request.class.needs, &job.context.nodes);
    let first =
        args.value("--relative").map(|text| parse_u64(text).ok_or(invalid!("--relative takes a node's index, from 0")));
    let first = first.transpose()?.unwrap_or(0);
    let is_excluded = |name: &String| needs.not_on.iter().any(|other| other.eq_ignore_ascii_case(name));
    let usable = (0..).zip(nodes).filter(|(index, name)| u64::from(*index) >= first && !is_excluded(name));
    let mut indices = needs.on.iter().map(|name| job.node_index(name)).collect::<Result<Vec<_>>>()?;
    let min = spec.shape.nodes.as_ref().map_or(0, |range| *range.start() as usize);
    let more = if indices.is_empty() { nodes.len() } else { min.saturating_sub(indices.len()) };
    let others: Vec<u32> = usable.map(|(index, _)| index).filter(|index| !indices.contains(index)).take(more).collect();
    indices.extend(others);
    indices.sort_unstable();
    indices.dedup();
    if indices.is_empty() {
        reject!("none of the job's nodes is left for the step", remedy = "leave out --exclude and --relative");
    }
    Ok(indices)
}

/// `ranks` is the most on one node.
fn cpus_per_rank(context: &StepContext, shape: &Shape, ranks: u32) -> Result<u32> {
    let (of_job, cpus) = (context.info.request.layout, context.cpus);
    let stated = shape.cpus.get(&Per::Rank).map(|count| *count as u32);
    let fits = |each: &u32| ranks.saturating_mul(*each) <= cpus;
    let each = stated.or(of_job.cpus_per_rank.filter(fits)).unwrap_or(1);
    let is_as_job = of_job.spread(context.nodes.len() as u32).next().is_some_and(|own| own >= ranks) && each == 1;
    if !(fits(&each) || shape.ranks_share_cores || is_as_job) {
        let detail = format!("the step needs {} on a node, and the job has {cpus}", ranks.saturating_mul(each));
        reject!("More processors requested than permitted: {detail}", remedy = "fewer tasks, or --overcommit");
    }
    Ok(each)
}

fn gpus(
    context: &StepContext,
    shape: &Shape,
    args: &Args,
    ranks: &[u32],
    among: &[u32],
) -> Result<(Option<Vec<u32>>, Binding)> {
    let room = Vec::from_iter(among.iter().map(|&node| context.gpus_on(node)));
    let most = room.iter().copied().max().unwrap_or(0);
    let (of_job, mut amounts) = (context.info.request.layout, shape.gpus.clone());
    // An MPI launcher starts one daemon on each node, whose children need all that the job has there.
    let is_regrouped = shape.ranks_per_node.is_some_and(|each| Some(each) != of_job.ranks_per_node);
    if args.value("--gres").is_some_and(|list| list.eq_ignore_ascii_case("none")) {
        amounts.insert(Per::Node, 0);
    } else if amounts.is_empty() && !is_regrouped {
        let inherited = of_job.gpus_per_rank.filter(|each| each * ranks[0] <= most);
        amounts.extend(inherited.map(|each| (Per::Rank, each.into())));
    }
    let total = amounts.get(&Per::Job).map_or(0, |total| u32::try_from(*total).unwrap_or(u32::MAX));
    let of_total = share_out(total, ranks.len(), room.clone());
    let on_node = |(node, count): (usize, &u32)| {
        let scaled = amounts.iter().map(|(per, amount)| match per {
            Per::Job => of_total[node].into(),
            Per::Rank => amount.saturating_mul((*count).into()),
            _ => *amount,
        });
        scaled.max().map(|gpus| u32::try_from(gpus).unwrap_or(u32::MAX))
    };
    let counts: Option<Vec<u32>> = ranks.iter().enumerate().map(on_node).collect();
    let mut nodes = room.iter();
    if let Some(wanted) = counts.iter().flatten().find(|wanted| !nodes.any(|has| has >= wanted)) {
        let (needed, has) =
            (counted(*wanted, "GPU"), if *wanted > most { most } else { room.iter().copied().min().unwrap_or(0) });
        reject!("the step needs {needed} on a node, and the job has {has}", remedy = "fewer GPUs, or a larger job");
    }
    let per_rank = amounts.get(&Per::Rank).map(|each| Binding::PerRank(*each as u32));
    let default = per_rank.or(shape.ranks_per_gpu.map(Binding::RanksPerGpu)).unwrap_or(Binding::All);
    Ok((counts, args.value("--gpu-bind").map_or(Ok(default), binding)?))
}

fn binding(text: &str) -> Result<Binding> {
    let rule = text.trim_start_matches("verbose").trim_start_matches(',');
    let (kind, value) = rule.split_once(':').unwrap_or((rule, ""));
    let numbers = || value.split(',').map(|number| number.parse().ok()).collect::<Option<Vec<u32>>>();
    let count = value.parse().ok().filter(|count| *count > 0);
    let binding = match kind {
        "none" => Some(Binding::All),
        "closest" => Some(Binding::Even),
        "per_task" => count.map(Binding::PerRank),
        "single" => count.map(Binding::RanksPerGpu),
        "map_gpu" => numbers().map(Binding::Map),
        _ => None,
    };
    let remedy = "none, closest, per_task:1, single:2 or map_gpu:0,1";
    binding.ok_or_else(|| invalid!("--gpu-bind cannot be {text:?}").remedy(remedy))
}
