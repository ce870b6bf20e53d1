//! One node's archive: its records by position, and the positions at which it has every record that exists.

use std::{collections::BTreeMap, rc::Rc};

use peerq_gossip::NodeId;
use peerq_model::{ClaimId, JobKey, Position, Positions, Record};

/// Far fewer than in a real batch, so that short runs too need several.
const BATCH_RECORDS: usize = 24;

#[derive(Clone, Default)]
pub struct Archive {
    pub coverage: Positions,
    rows: BTreeMap<Position, Rc<Record>>,
    subjects: BTreeMap<Subject, Position>,
}

/// All the records at some positions.
#[derive(Default)]
pub struct Batch {
    pub positions: Positions,
    pub records: Vec<(Position, Rc<Record>)>,
}

/// What a record is of. An archive keeps one record of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Attempt(NodeId, ClaimId),
    Job(JobKey),
    Audit(Position),
}

impl Subject {
    pub fn of(position: Position, record: &Record) -> Self {
        match record {
            Record::Attempt(attempt) => Self::Attempt(attempt.runner, attempt.claim),
            Record::Job(job) => Self::Job(job.summary.key),
            Record::Audit(_) => Self::Audit(position),
        }
    }
}

impl Archive {
    pub fn rows(&self) -> &BTreeMap<Position, Rc<Record>> {
        &self.rows
    }

    pub fn record_of(&self, subject: Subject) -> Option<&Record> {
        self.subjects.get(&subject).map(|position| &*self.rows[position])
    }

    pub fn read(&self, wanted: &Positions) -> Batch {
        let positions = wanted.within(&self.coverage);
        let mut rows = positions.ranges().flat_map(|range| self.rows.range(range));
        let records = rows.by_ref().take(BATCH_RECORDS).map(|(position, record)| (*position, record.clone())).collect();
        let positions = rows.next().map_or_else(|| positions.clone(), |(&end, _)| positions.before(end));
        Batch { positions, records }
    }

    pub fn store(&mut self, batch: &Batch) {
        let rank = |position, record: &Record| (matches!(record, Record::Job(job) if job.payload.is_none()), position);
        for &(position, ref record) in &batch.records {
            let held = self.subjects.entry(Subject::of(position, record)).or_insert(position);
            if self.rows.get(held).is_none_or(|rival| rank(position, record) < rank(*held, rival)) {
                self.rows.remove(&std::mem::replace(held, position));
                self.rows.insert(position, record.clone());
            }
        }
        self.coverage.add(&batch.positions);
    }

    /// Returns the positions of the records that it had.
    pub fn remove(&mut self, positions: &Positions) -> Vec<Position> {
        self.coverage.remove(positions);
        self.subjects.retain(|_, position| !positions.contains(*position));
        self.rows.extract_if(.., |position, _| positions.contains(*position)).map(|(position, _)| position).collect()
    }
}
