//! The records of a run's steps.

use std::{collections::BTreeMap, fs::File};

use peerq_model::limits::RECORDED_STEPS;

use crate::{
    child::step_meter::read_record,
    protocol::{Ending, StepRecord, StepsSoFar},
    sys::Pid,
};

#[derive(Default)]
pub struct StepRecords {
    /// The file in which each step runner keeps its record.
    running: BTreeMap<Pid, File>,
    /// Those with the lowest numbers are kept, so that the nodes of a job list the same steps.
    ended: Vec<StepRecord>,
    unlisted: u32,
}

impl StepRecords {
    pub fn on_start(&mut self, step_runner: Pid, file: File) {
        self.running.insert(step_runner, file);
    }

    pub fn on_exit(&mut self, step_runner: Pid) {
        let Some(record) = self.running.remove(&step_runner).and_then(|file| read_record(&file)) else { return };
        self.ended.insert(self.ended.partition_point(|other| other.number <= record.number), record);
        if self.ended.len() > RECORDED_STEPS {
            self.ended.pop();
            self.unlisted = self.unlisted.saturating_add(1);
        }
    }

    pub fn so_far(&self) -> StepsSoFar {
        let (running, exited): (_, Vec<_>) =
            self.running.values().filter_map(read_record).partition(|step| step.exit_code.is_none());
        StepsSoFar { ended: [&self.ended[..], &exited].concat(), running }
    }

    /// Includes the steps whose runners have outlived KILL.
    pub fn add_to(mut self, ending: &mut Ending) {
        while let Some(&step_runner) = self.running.keys().next() {
            self.on_exit(step_runner);
        }
        // A step's samples count shared pages once for each process, and its job's count them once.
        if let Some(job_mib) = ending.usage.peak_memory_bytes.map(|bytes| bytes.div_ceil(1 << 20)) {
            self.ended.iter_mut().flat_map(|step| &mut step.used.peak_mem_mib).for_each(|mib| *mib = job_mib.min(*mib));
        }
        (ending.steps, ending.more_steps) = (self.ended, self.unlisted);
    }
}

#[cfg(test)]
mod tests {
    use peerq_gossip::codec;

    use super::*;
    use crate::{protocol::Outcome, sys};

    #[test]
    fn the_first_steps_are_listed_and_the_rest_are_counted() {
        let (mut records, listed) = (StepRecords::default(), RECORDED_STEPS as u32);
        for number in (0..listed + 7).rev() {
            let mut file = sys::memfd(c"step").unwrap();
            codec::write_frame(&mut file, &StepRecord { number, ..StepRecord::default() }).unwrap();
            records.on_start(number as Pid, file);
            if number != 5 {
                records.on_exit(number as Pid);
            }
        }
        let mut ending = Ending::of(Outcome::Lost);
        records.add_to(&mut ending);
        assert!(ending.steps.iter().map(|step| step.number).eq(0..listed));
        assert_eq!(ending.more_steps, 7);
    }
}
