//! What one plan has learnt of the classes that cannot start, so that thousands of like ones cost a look-up each, and
//! not a look at every node. There is no limit on their number, since one would stop the jobs behind them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::model::{Class, Needs};

/// So many like classes may still try to book. More would use up the plan's tries, and find what the first found.
const MAX_BOOKERS: u32 = 3;

#[derive(Default)]
pub struct Blocked {
    /// Easier forms of blocked classes that have no place either, with how many classes each has stood for.
    hopeless: BTreeMap<Class, u32>,
    /// Those that have one, until the plan gives more away.
    hopeful: BTreeSet<Class>,
}

impl Blocked {
    /// `None` if the class may have a place, and otherwise whether it should still try to book one.
    pub fn look_up(&mut self, class: &Class) -> Option<bool> {
        if self.hopeless.is_empty() {
            return None;
        }
        easier_forms(class).find_map(|form| {
            let count = self.hopeless.get_mut(&form)?;
            *count = count.saturating_add(1);
            Some(*count <= MAX_BOOKERS)
        })
    }

    /// Takes a class that found no place.
    pub fn note(&mut self, class: &Class, has_place: impl Fn(&Class) -> bool) {
        for form in easier_forms(class) {
            if !self.hopeful.contains(&form) && !has_place(&form) {
                self.hopeless.insert(form, 1);
                return;
            }
            self.hopeful.insert(form);
        }
    }

    pub fn forget_hopes(&mut self) {
        self.hopeful.clear();
    }
}

/// The class with the least of all amounts, and with only the least time. Where either has no place, nor has the class.
fn easier_forms(class: &Class) -> impl Iterator<Item = Class> {
    [true, false].into_iter().map(|is_least| {
        let mut form = Class { time_limit: Some(Duration::ZERO), payer: Default::default(), ..class.clone() };
        if is_least {
            form.needs = Needs { cpus: Some(1), mem_mib: Some(0), mem_rate: None, tmp_mib: 0, ..form.needs };
        }
        form
    })
}
