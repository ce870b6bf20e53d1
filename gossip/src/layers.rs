//! The members and the caller's state, replicated as one.

use serde::{Deserialize, Serialize};

use crate::{MemberFact, Members, NodeId, State, members::MemberKey, replica};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Layer<M, A> {
    Members(M),
    Above(A),
}

#[derive(Default)]
pub struct Layers<S> {
    pub members: Members,
    pub members_revision: u64,
    pub above: S,
}

/// What the record of a fact holds: the writes that it stands for, and the fact.
pub type FactRecord<S> = (Vec<(NodeId, u64)>, Layer<MemberFact, <S as State>::Fact>);

/// The key of that record.
pub fn fact_record_key<S: State>((_, fact): &FactRecord<S>) -> Vec<u8> {
    replica::record_key(&Layers::<S>::key(fact))
}

/// The fact of the caller's state that a record holds, if it holds one.
pub fn stored_fact<S: State>(key: &[u8], value: &[u8]) -> Option<S::Fact> {
    if let Layer::Above(fact) = replica::stored_fact::<Layers<S>>(key, value)? { Some(fact) } else { None }
}

impl<S: State> State for Layers<S> {
    type Key = Layer<MemberKey, S::Key>;
    type Fact = Layer<MemberFact, S::Fact>;

    fn key(fact: &Self::Fact) -> Self::Key {
        match fact {
            Layer::Members(fact) => Layer::Members(Members::key(fact)),
            Layer::Above(fact) => Layer::Above(S::key(fact)),
        }
    }

    fn merge(&mut self, fact: Self::Fact) -> bool {
        match fact {
            Layer::Members(fact) => {
                let changed = self.members.merge(fact);
                self.members_revision += u64::from(changed);
                changed
            }
            Layer::Above(fact) => self.above.merge(fact),
        }
    }

    fn fact(&self, key: &Self::Key) -> Option<Self::Fact> {
        match key {
            Layer::Members(key) => self.members.fact(key).map(Layer::Members),
            Layer::Above(key) => self.above.fact(key).map(Layer::Above),
        }
    }

    fn cover(&self, key: &Self::Key) -> Option<Self::Key> {
        if let Layer::Above(key) = key { self.above.cover(key).map(Layer::Above) } else { None }
    }

    fn take_covered(&mut self) -> Vec<Self::Key> {
        self.above.take_covered().into_iter().map(Layer::Above).collect()
    }
}
