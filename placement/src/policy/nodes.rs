//! Which nodes a class may use, alone and together.

use crate::{
    Settings,
    model::{Class, Machine, NodeSet, RuleKind, kind_matches},
};

/// A node's name and hardware.
pub type Node<'a> = (&'a str, &'a Machine);

/// A partition, QOS or account that the class names, and that is no longer there. Its limits have gone with it, so the
/// class may not start.
pub fn removed_rule<'a>(settings: &Settings, class: &'a Class) -> Option<(RuleKind, &'a str)> {
    let named = [
        (RuleKind::Partition, &class.partition),
        (RuleKind::Qos, &class.qos),
        (RuleKind::Account, &class.payer.account),
    ];
    let mut named = named.into_iter().filter_map(|(kind, name)| Some((kind, name.as_deref()?)));
    named.find(|&(kind, name)| settings.rule(kind, Some(name)).is_none())
}

/// Whether the rules let a class use a node.
pub fn allows(settings: &Settings, class: &Class, node: Node) -> bool {
    let (partition, features) = (settings.rule(RuleKind::Partition, class.partition.as_deref()), &class.needs.features);
    removed_rule(settings, class).is_none()
        && partition.is_none_or(|rule| rule.has_node(node.0))
        && (features.is_empty() || meets(settings, features, node))
}

/// Whether the node has every feature of one of the lists. The type of each of its GPUs is a feature too.
fn meets(settings: &Settings, lists: &[Vec<String>], (name, machine): Node) -> bool {
    let given = settings.rule(RuleKind::Node, Some(&name.to_lowercase())).map_or(&[][..], |rule| &rule.features);
    let has = |feature: &String| {
        given.iter().any(|it| it.eq_ignore_ascii_case(feature))
            || machine.gpus.iter().any(|gpu| gpu.is_offered() && kind_matches(feature, gpu))
    };
    lists.iter().any(|all| all.iter().all(has))
}

/// As many of `ranked` as the class has nodes: the earliest that together are what it asks for, in their order.
pub fn choose_nodes<'a, T>(
    settings: &Settings,
    class: &Class,
    mut ranked: Vec<T>,
    node: impl Fn(&T) -> Node<'a>,
) -> Option<Vec<T>> {
    let count = class.nodes.max(1) as usize;
    let Some(set) = class.node_set.as_deref().filter(|_| ranked.len() >= count) else {
        ranked.truncate(count);
        return (ranked.len() == count).then_some(ranked);
    };
    let (nodes, features): (Vec<Node>, _) = (ranked.iter().map(node).collect(), &class.needs.features);
    let size = if set.is_matched { 1 } else { features.len().max(1) };
    let kinds = features.chunks(size).map(Some).chain(features.is_empty().then_some(None));
    let of_kind = |lists: Option<&[Vec<String>]>| {
        let alike = (0..nodes.len()).filter(|&it| lists.is_none_or(|lists| meets(settings, lists, nodes[it])));
        choose_set(settings, set, count, &nodes, alike.collect())
    };
    let chosen = kinds.filter_map(of_kind).min_by_key(|chosen| chosen.last().copied())?;
    Some(ranked.into_iter().enumerate().filter(|(at, _)| chosen.binary_search(at).is_ok()).map(|(_, it)| it).collect())
}

/// `left` and the result are indices of `nodes`.
fn choose_set(
    settings: &Settings,
    set: &NodeSet,
    count: usize,
    nodes: &[Node],
    mut left: Vec<usize>,
) -> Option<Vec<usize>> {
    let is_named = |at: &usize| set.including.iter().any(|name| name.eq_ignore_ascii_case(nodes[*at].0));
    if !set.including.iter().all(|name| left.iter().any(|&at| name.eq_ignore_ascii_case(nodes[at].0))) {
        return None;
    }
    // A named node is taken anyway, so it fills a count before another does.
    left.sort_by_key(|at| !is_named(at));
    // The rarest features choose first, so that a node with two of them is not used up for the commoner.
    let mut counts = Vec::from_iter(&set.counts);
    counts.sort_by_cached_key(|(lists, _)| left.iter().filter(|&&at| meets(settings, lists, nodes[at])).count());
    let mut chosen = Vec::new();
    for (lists, wanted) in counts {
        let before = chosen.len();
        chosen.extend(left.extract_if(.., |at| meets(settings, lists, nodes[*at])).take(*wanted as usize));
        if chosen.len() - before < *wanted as usize {
            return None;
        }
    }
    chosen.extend(left.extract_if(.., |at| is_named(at)));
    chosen.extend(left.into_iter().take(count.saturating_sub(chosen.len())).collect::<Vec<_>>());
    chosen.sort_unstable();
    (chosen.len() == count).then_some(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::machine;

    /// The nodes are `a` to `e`, and their GPUs' types are their features.
    fn chosen(nodes: u32, features: &[&str], set: NodeSet) -> Option<String> {
        let machines = [&["x"][..], &["y"], &["x", "y"], &["y"], &[]].map(|kinds| machine(1, kinds));
        let mut class = Class { nodes, node_set: Some(set.into()), ..Class::default() };
        class.needs.features = features.iter().map(|name| vec![name.to_string()]).collect();
        let settings = Settings::default();
        let ranked = ["a", "b", "c", "d", "e"].into_iter().zip(&machines).filter(|it| allows(&settings, &class, *it));
        Some(choose_nodes(&settings, &class, ranked.collect(), |it| *it)?.iter().map(|it| it.0).collect())
    }

    #[test]
    fn nodes_are_matched_counted_and_included() {
        let matched = || NodeSet { is_matched: true, ..NodeSet::default() };
        assert_eq!(chosen(2, &["x", "y"], NodeSet::default()).unwrap(), "ab");
        assert_eq!(
            [2, 3, 4].map(|it| chosen(it, &["x", "y"], matched())),
            [Some("ac".into()), Some("bcd".into()), None]
        );
        let counted = |x, y| NodeSet {
            counts: vec![(vec![vec!["y".into()]], y), (vec![vec!["x".into()]], x)],
            ..NodeSet::default()
        };
        assert_eq!([chosen(4, &[], counted(2, 2)), chosen(5, &[], counted(2, 3))], [Some("abcd".into()), None]);
        assert_eq!(chosen(2, &[], NodeSet { including: vec!["E".into()], ..counted(0, 1) }).unwrap(), "be");
        assert_eq!(chosen(2, &["x"], NodeSet { including: vec!["e".into()], ..NodeSet::default() }), None);
    }
}
