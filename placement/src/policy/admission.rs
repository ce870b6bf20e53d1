//! Refuses at submit what no known node could ever run, so that it never sits in the queue.

use std::{collections::BTreeSet, sync::Arc};

use peerq_gossip::{Gossip, NodeId};

use super::{
    Room, counted,
    exclusive::with_all_gpus,
    gpus::{is_large_enough, suits},
    kind_matches, listed,
    nodes::{Node, allows, choose_nodes},
    size_text,
    sizes::with_most_sizes,
    terms::settle,
};
use crate::{
    Settings, Shared,
    model::{Class, Dialect, Error, ErrorKind, Gpu, GpuNeeds, Machine, Needs, Request, RuleKind, Terms, limits},
};

/// The members, up or not, that are large enough and that the rules allow.
pub fn able_nodes<'a>(gossip: &'a Gossip<Shared>, class: &'a Class) -> impl Iterator<Item = NodeId> {
    let shared = gossip.state();
    let is_able = |name, id| {
        shared.machine(id).is_some_and(|machine| {
            allows(&shared.settings, class, (name, machine)) && Room::empty(name, machine).fit(&class.needs).is_ok()
        })
    };
    gossip
        .members()
        .current()
        .filter(move |member| is_able(&member.profile.name, member.id()))
        .map(|member| member.id())
}

/// The request's terms as they will be queued. A partition that could not run it is left out, unless that leaves none.
pub fn admit_terms(request: &Request, gossip: &Gossip<Shared>) -> Result<Terms, Error> {
    let (shared, asked) = (gossip.state(), request.class.as_asked());
    let members = gossip.members().current();
    let nodes = Vec::from_iter(members.filter_map(|it| Some((it.profile.name.as_str(), shared.machine(it.id())?))));
    let in_partition = |partition: &Option<String>| {
        let mut class = Class { partition: partition.clone(), ..asked.clone() };
        settle(&mut class, &shared.settings)?;
        let mut needs = admit(&class, &shared.settings, &nodes);
        // Other schedulers do not mind mixed types, so their jobs get one type only where there are enough of one.
        if needs.is_err() && request.dialect != Dialect::Native && class.is_gang() {
            class.mixes_gpus = true;
            needs = admit(&class, &shared.settings, &nodes);
        }
        let classes = with_all_gpus(Class { needs: needs?, ..class }, &shared.settings, &nodes)?;
        with_most_sizes(classes, &shared.settings, &nodes)
    };
    let (mut classes, mut refusal) = (Vec::<Arc<Class>>::new(), None);
    for named in request.classes() {
        match in_partition(&named.partition) {
            Ok(found) if classes.iter().any(|known| known.partition == found[0].partition) => {}
            Ok(found) => classes.extend(found.into_iter().map(Arc::new)),
            Err(unknown) if unknown.kind == ErrorKind::NotFound => return Err(unknown),
            Err(error) => refusal = refusal.or(Some(error)),
        }
    }
    if classes.len() > limits::ALTERNATIVES {
        let cause = format!("the job's partitions and sizes of node make over {} choices", limits::ALTERNATIVES);
        return Err(Error::invalid(cause).remedy("fewer partitions, or --on with some of the nodes"));
    }
    let mut classes = classes.into_iter();
    let class = classes.next().ok_or_else(|| refusal.unwrap_or(Error::invalid("the job names no partition")))?;
    Ok(Terms { class, alternatives: classes.collect(), layout: request.layout })
}

/// Returns the needs as they will be queued.
fn admit(class: &Class, settings: &Settings, nodes: &[Node]) -> Result<Needs, Error> {
    let needs = &class.needs;
    let is_named = |node: &Node, name: &String| name.eq_ignore_ascii_case(node.0);
    let included = class.node_set.iter().flat_map(|set| &set.including);
    if let Some(unknown) = needs.on.iter().chain(included).find(|name| !nodes.iter().any(|node| is_named(node, name))) {
        let names = listed(nodes.iter().map(|node| node.0).collect::<BTreeSet<_>>());
        return Err(Error::invalid(format!("no node is named {unknown:?}")).remedy(format!("--on with one of {names}")));
    }
    let mut allowed: Vec<Node> = nodes.iter().copied().filter(|it| allows(settings, class, *it)).collect();
    allowed.retain(|node| needs.on.is_empty() || needs.on.iter().any(|name| is_named(node, name)));
    if !allowed.is_empty() && allowed.iter().all(|node| needs.not_on.iter().any(|name| is_named(node, name))) {
        return Err(Error::invalid("this job excludes every node that it may use").remedy("exclude fewer nodes"));
    }
    allowed.retain(|node| needs.allows(node.0));
    if allowed.is_empty() && !nodes.is_empty() {
        return Err(no_allowed_node(class, settings));
    }
    let lacking = allowed.iter().find_map(|node| node.1.lacks(needs));
    allowed.retain(|node| node.1.lacks(needs).is_none());
    if let (Some(capability), true) = (lacking, allowed.is_empty()) {
        let cause =
            format!("this job needs {capability:?}, and every node that it may use runs a release without that");
        return Err(Error::new(ErrorKind::Unsupported, cause)
            .remedy("upgrade one, and restart it while it runs no job, which replaces its supervisor"));
    }
    let mut needs = needs.clone();
    if let Some(wanted) = &mut needs.gpus {
        wanted.whole_only = wanted.kinds.is_empty() && offered(&allowed).any(|gpu| !gpu.is_mig);
    }
    if allowed.iter().any(|(name, machine)| Room::empty(name, machine).fit(&needs).is_ok()) {
        return check_node_count(class, &needs, settings, &allowed).map(|()| needs);
    }
    let which = match &class.partition {
        _ if !needs.on.is_empty() => "none of the nodes named by --on".into(),
        _ if !needs.features.is_empty() => "no node that meets --constraint".into(),
        Some(partition) => format!("no node of partition {partition}"),
        None => "no known node".into(),
    };
    Err(misfit(&needs, &allowed).within(format!("{which} can run this job")))
}

fn no_allowed_node(class: &Class, settings: &Settings) -> Error {
    let among = if class.needs.on.is_empty() { "no node" } else { "none of the nodes named by --on" };
    let partition = class.partition.as_deref().unwrap_or_default();
    if class.needs.features.is_empty() {
        return Error::invalid(format!("{among} is in partition {partition}"))
            .remedy("another --partition; `peerq set` lists them");
    }
    let features: BTreeSet<&String> = settings.rules(RuleKind::Node).values().flat_map(|rule| &rule.features).collect();
    let wanted = class.needs.features.iter().map(|all| all.join("&")).collect::<Vec<_>>().join("|");
    let remedy = if features.is_empty() {
        "`peerq set node NAME features=...`, as an admin".into()
    } else {
        format!("the features {}", listed(features))
    };
    let within = if partition.is_empty() { String::new() } else { format!(" in partition {partition}") };
    Error::invalid(format!("{among}{within} has the features {wanted}")).remedy(remedy)
}

fn check_node_count(class: &Class, needs: &Needs, settings: &Settings, nodes: &[Node]) -> Result<(), Error> {
    let able_with = |kind| {
        Vec::from_iter(
            nodes.iter().copied().filter(|(name, it)| Room::empty(name, it).of_kind(kind).fit(needs).is_ok()),
        )
    };
    let has_nodes_with = |kind| choose_nodes(settings, class, able_with(kind), |node| *node).is_some();
    let (wanted, able) = (counted(class.nodes, "node"), able_with(None).len());
    if able < class.nodes as usize {
        let cause = format!("this job needs {wanted}, and only {able} could run it");
        return Err(Error::invalid(cause).remedy(format!("--nodes {able} or fewer, or ask for less on each node")));
    }
    if !has_nodes_with(None) {
        let cause = format!("no {wanted} that could run this job are, together, the ones that it names or counts");
        return Err(Error::invalid(cause).remedy("fewer conditions; `peerq nodes` lists the nodes' features"));
    }
    let kinds: BTreeSet<&str> = offered(nodes).map(|gpu| gpu.kind.as_str()).collect();
    let is_alike = || kinds.iter().any(|kind| has_nodes_with(Some(kind)));
    if class.is_gang() && needs.gpus.is_some() && !class.mixes_gpus && !is_alike() {
        let cause = format!("no {wanted} that could run this job have the same type of GPU");
        return Err(Error::invalid(cause).remedy("--mixed-gpus"));
    }
    Ok(())
}

fn offered<'a>(nodes: &[Node<'a>]) -> impl Iterator<Item = &'a Gpu> {
    nodes.iter().flat_map(|(_, machine)| &machine.gpus).filter(|gpu| gpu.is_offered())
}

fn misfit(needs: &Needs, nodes: &[Node]) -> Error {
    if let Some(misfit) = needs.gpus.as_ref().and_then(|wanted| gpu_misfit(wanted, nodes)) {
        return misfit;
    }
    // Of the nodes that have the GPUs, and then of those that also have the cores.
    let mut left: Vec<Node> = nodes.to_vec();
    let mut among = String::new();
    if let Some(wanted) = &needs.gpus {
        left.retain(|(_, machine)| suitable(wanted, machine) >= wanted.count as usize);
        among = " with those GPUs".into();
    }
    let least_mem_mib =
        left.iter().filter_map(|(name, it)| needs.stated_mem_mib(Room::empty(name, it).size(needs).0, it.mem_mib));
    type Resource = (u64, fn(&Machine) -> u64, fn(u64) -> String, &'static str);
    let resources: [Resource; 3] = [
        (needs.cpus.unwrap_or(1).into(), |machine| machine.cpus.into(), |cpus| counted(cpus, "core"), "fewer cores"),
        (
            least_mem_mib.min().unwrap_or(1),
            |machine| machine.mem_mib,
            |mib| size_text(mib) + " of memory",
            "less memory",
        ),
        (needs.tmp_mib, |machine| machine.tmp_mib, |mib| size_text(mib) + " of scratch", "less scratch"),
    ];
    for (wanted, has, text, less) in resources {
        let Some(&(name, largest)) = left.iter().max_by_key(|(_, machine)| has(machine)) else { break };
        if has(largest) < wanted {
            let cause = format!("it needs {} and the largest{among}, {name}, has {}", text(wanted), text(has(largest)));
            return Error::invalid(cause).remedy(format!("ask for {less} on each node, or add a larger node"));
        }
        let before = left.len();
        left.retain(|(_, machine)| has(machine) >= wanted);
        if left.len() < before {
            among = " that has the rest".into();
        }
    }
    Error::unavailable("no node has reported its hardware yet").remedy("again in a moment")
}

fn suitable(wanted: &GpuNeeds, machine: &Machine) -> usize {
    machine.gpus.iter().filter(|gpu| suits(wanted, gpu)).count()
}

fn gpu_misfit(wanted: &GpuNeeds, nodes: &[Node]) -> Option<Error> {
    let kinds: BTreeSet<&str> = offered(nodes).map(|gpu| gpu.kind.as_str()).collect();
    if kinds.is_empty() {
        let cause = format!("it needs {} and they have none", counted(wanted.count, "GPU"));
        return Some(Error::invalid(cause).remedy("`peerq doctor` on a node that should have some"));
    }
    let is_typed = |gpu: &&Gpu| wanted.kinds.is_empty() || wanted.kinds.iter().any(|kind| kind_matches(kind, gpu));
    let Some(largest) = offered(nodes).filter(is_typed).max_by_key(|gpu| gpu.mem_mib) else {
        let cause = format!("there is no GPU of type {:?}", wanted.kinds.join("|"));
        return Some(Error::invalid(cause).remedy(format!("one of {}", listed(kinds))));
    };
    if !is_large_enough(wanted, largest) {
        let mem_mib = wanted.min_mem_mib.max(wanted.share_mib.unwrap_or(0));
        let (needed, kind, has) = (size_text(mem_mib), &largest.kind, size_text(largest.mem_mib));
        let cause = format!("it needs a GPU with {needed} and the largest, {kind}, has {has}");
        return Some(Error::invalid(cause).remedy(format!("ask for {has} or less")));
    }
    let (name, machine) = nodes.iter().max_by_key(|(_, machine)| suitable(wanted, machine))?;
    let has = suitable(wanted, machine);
    let of_type = if wanted.kinds.is_empty() { String::new() } else { format!(" of type {}", wanted.kinds.join("|")) };
    let has_slices = wanted.whole_only && offered(nodes).any(|gpu| gpu.is_mig);
    let remedy = if has_slices { "name a MIG type to get slices" } else { "add a larger node" };
    (has < wanted.count as usize).then(|| {
        let cause = format!("it needs {}{of_type} and the largest, {name}, has {has}", counted(wanted.count, "GPU"));
        Error::invalid(cause).remedy(format!("ask for fewer, or {remedy}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{gpus, machine};

    fn admitted(needs: Needs) -> Result<Needs, Error> {
        let (cpu, gpu) = (machine(64, &[]), machine(8, &["a100-40gb", "a100-40gb", "3g.20gb"]));
        admit(&Class { needs, ..Class::default() }, &Settings::default(), &[("cpu1", &cpu), ("gpu1", &gpu)])
    }

    fn check(needs: Needs, expected: &str) {
        let refusal = admitted(needs).unwrap_err().to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }

    #[test]
    fn a_job_goes_only_where_its_capabilities_are() {
        let needs = Needs { capabilities: ["containers".into()].into(), ..Needs::default() };
        check(needs.clone(), "needs \"containers\", and every node that it may use runs a release without that");
        let (earlier, later) =
            (machine(8, &[]), Machine { capabilities: needs.capabilities.clone(), ..machine(1, &[]) });
        assert_eq!([&earlier, &later].map(|machine| Room::empty("n", machine).fit(&needs).is_ok()), [false, true]);
        let admitted = |nodes| {
            admit(
                &Class { needs: needs.clone(), nodes, ..Class::default() },
                &Settings::default(),
                &[("a", &earlier), ("b", &later)],
            )
        };
        assert_eq!([1, 2].map(|nodes| admitted(nodes).is_ok()), [true, false]);
    }

    #[test]
    fn a_refusal_says_what_was_asked_and_the_largest_there_is() {
        check(Needs { cpus: Some(65), ..Needs::default() }, "needs 65 cores and the largest, cpu1, has 64 cores");
        check(Needs { mem_mib: Some(1 << 20), ..Needs::default() }, "1T of memory and the largest, cpu1, has 64G");
        check(Needs { cpus: Some(9), ..gpus(1, &[]) }, "the largest with those GPUs, gpu1, has 8 cores");
        check(gpus(3, &["A100"]), "3 GPUs of type A100 and the largest, gpu1, has 2");
        check(gpus(1, &["h100"]), "one of 3g.20gb, a100-40gb");
        check(Needs { on: vec!["gpu2".into()], ..Needs::default() }, "one of cpu1, gpu1");
        check(Needs { on: vec!["cpu1".into()], ..gpus(1, &[]) }, "they have none");
    }

    #[test]
    fn a_request_with_no_type_gets_no_slice_where_whole_gpus_exist() {
        check(gpus(3, &[]), "name a MIG type");
        assert!(admitted(gpus(1, &["h100", "3g.20gb"])).is_ok());
        let class = Class { needs: gpus(1, &[]), ..Class::default() };
        assert!(admit(&class, &Settings::default(), &[("mig", &machine(8, &["1g.5gb"]))]).is_ok());
    }
}
