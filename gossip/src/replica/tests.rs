use proptest::prelude::*;

use super::*;

/// Its value covers all the keys below that number.
const FLOOR: u8 = u8::MAX;

/// With the keys that the floor has just covered.
#[derive(Default, Debug, PartialEq)]
struct Maxima(BTreeMap<u8, u32>, Vec<u8>);

impl State for Maxima {
    type Key = u8;
    type Fact = (u8, u32);

    fn key(fact: &(u8, u32)) -> u8 {
        fact.0
    }

    fn merge(&mut self, (key, value): (u8, u32)) -> bool {
        let grows = self.0.get(&key).is_none_or(|held| *held < value) && self.cover(&key).is_none();
        if grows {
            self.0.insert(key, value);
        }
        if key == FLOOR {
            self.1.extend(self.0.extract_if(..value as u8, |_, _| true).map(|(key, _)| key));
        }
        grows
    }

    fn fact(&self, key: &u8) -> Option<(u8, u32)> {
        self.0.get(key).map(|value| (*key, *value))
    }

    fn cover(&self, key: &u8) -> Option<u8> {
        (u32::from(*key) < *self.0.get(&FLOOR)?).then_some(FLOOR)
    }

    fn take_covered(&mut self) -> Vec<u8> {
        mem::take(&mut self.1)
    }
}

struct Node {
    replica: Replica<Maxima>,
    journal: Journal,
    disk: Records,
}

impl Node {
    fn new(id: u64) -> Self {
        let disk = Records::new();
        Self { replica: Replica::recover(NodeId(id), &disk).unwrap(), journal: Journal::default(), disk }
    }

    fn sync(&mut self) {
        for (key, value) in self.journal.writes().clone() {
            match value {
                Some(value) => self.disk.insert(key, value),
                None => self.disk.remove(&key),
            };
        }
        self.journal.mark_synced();
    }

    fn write(&mut self, fact: (u8, u32)) -> Vec<Delta> {
        self.replica.write(fact);
        let deltas = self.replica.publish(&mut self.journal);
        self.sync();
        deltas
    }

    fn save(&mut self) {
        self.replica.save(&mut self.journal);
        self.sync();
    }

    fn crash(&mut self) {
        self.journal = Journal::default();
        self.replica = Replica::recover(self.replica.me, &self.disk).unwrap();
    }
}

fn pull(nodes: &mut [Node], into: usize, from: usize) {
    let (deltas, _) = nodes[from].replica.missing_from(nodes[into].replica.versions());
    let node = &mut nodes[into];
    deltas.into_iter().for_each(|delta| node.replica.apply(delta, &mut node.journal).unwrap());
}

#[test]
fn a_fact_that_cannot_be_read_is_set_aside_kept_and_passed_on() {
    let mut nodes = [Node::new(1), Node::new(2)];
    let facts = vec![(1, ByteBuf::from(vec![9, 9])), (2, codec::encode(&(4u8, 7u32)).into())];
    let first = &mut nodes[0];
    first.replica.apply(Delta { author: NodeId(3), after: 0, through: 2, facts }, &mut first.journal).unwrap();
    first.save();
    first.crash();
    pull(&mut nodes, 1, 0);
    for node in &nodes {
        assert_eq!((node.replica.set_aside(), node.replica.state.fact(&4)), (1, Some((4, 7))));
    }
}

#[test]
fn a_write_that_was_stored_with_anothers_and_never_published_is_published_after_a_crash() {
    let mut nodes = [Node::new(1), Node::new(2)];
    nodes[0].write((1, 1));
    pull(&mut nodes, 1, 0);
    nodes[1].replica.write((1, 2));
    nodes[1].save();
    nodes[1].crash();
    assert!(nodes[1].replica.has_unpublished());
    nodes[1].write((2, 2));
    pull(&mut nodes, 0, 1);
    assert_eq!(nodes[0].replica.state, nodes[1].replica.state);
}

#[test]
fn a_delta_after_a_gap_is_refused() {
    let (mut author, mut reader) = (Node::new(1), Node::new(2));
    author.write((1, 1));
    let second = author.write((2, 2)).remove(0);
    assert_eq!(reader.replica.apply(second, &mut reader.journal), Err(Gap));
    assert_eq!(reader.replica.state, Maxima::default());
}

#[test]
fn hearsay_is_stored_at_once_and_published_only_if_gossip_does_not_bring_it() {
    let mut nodes = [Node::new(1), Node::new(2)];
    nodes[0].write((1, 1));
    nodes[0].write((2, 1));
    [(1, 1), (2, 2)].into_iter().for_each(|fact| nodes[1].replica.write_hearsay(fact));
    assert_eq!(nodes[1].write((3, 1))[0].facts.len(), 1);
    assert_eq!(Replica::<Maxima>::recover(NodeId(2), &nodes[1].disk).unwrap().unpublished, [1, 2].into());
    pull(&mut nodes, 1, 0);
    nodes[1].replica.adopt_hearsay();
    assert_eq!(nodes[1].replica.unpublished, [2].into());
}

#[test]
fn whoever_is_sent_a_covered_write_is_sent_its_cover() {
    let mut nodes = [Node::new(1), Node::new(2), Node::new(3)];
    nodes[0].write((1, 1));
    pull(&mut nodes, 1, 0);
    pull(&mut nodes, 2, 0);
    nodes[0].write((1, 2));
    pull(&mut nodes, 1, 0);
    nodes[1].write((FLOOR, 2));
    let (mut deltas, _) = nodes[1].replica.missing_from(nodes[2].replica.versions());
    deltas.retain(|delta| delta.author == NodeId(1));
    nodes[2].replica.apply(deltas.remove(0), &mut Journal::default()).unwrap();
    assert_eq!(nodes[2].replica.state.0, [(FLOOR, 2)].into());
}

proptest! {
    #[test]
    fn replicas_converge_and_keep_nothing_covered_whatever_is_lost_or_repeated(
        steps in prop::collection::vec((0..5u8, 0..3usize, 0..7u8, 0..50u32, any::<prop::sample::Index>()), 0..80),
    ) {
        let mut nodes = [Node::new(1), Node::new(2), Node::new(3)];
        let (mut sent, mut expected) = (Vec::new(), Maxima::default());
        for (action, at, key, value, pick) in steps {
            let node = &mut nodes[at];
            match action {
                0 => {
                    let fact = if key == 6 { (FLOOR, value % 5) } else { (key, value) };
                    expected.merge(fact);
                    sent.extend(node.write(fact));
                }
                1 if !sent.is_empty() => drop(node.replica.apply(pick.get(&sent).clone(), &mut node.journal)),
                2 => node.save(),
                3 => node.crash(),
                _ => pull(&mut nodes, at, pick.index(3)),
            }
        }
        for (into, from) in [(1, 0), (2, 1), (1, 2), (0, 1)] {
            pull(&mut nodes, into, from);
        }
        let digest = nodes[0].replica.digest();
        for node in &mut nodes {
            prop_assert_eq!((&node.replica.state.0, node.replica.digest()), (&expected.0, digest));
            prop_assert!(node.replica.dots.keys().eq(expected.0.keys()));
            let dots: usize = node.replica.dots.values().map(Vec::len).sum();
            prop_assert_eq!(node.replica.writes.values().map(BTreeMap::len).sum::<usize>(), dots);
            node.save();
            let stored = node.disk.iter().filter_map(|(key, value)| stored_fact::<Maxima>(key, value));
            prop_assert_eq!(&stored.collect::<BTreeMap<_, _>>(), &expected.0);
        }
    }
}
