//! Progress bars, which only a terminal gets. Each is erased when it is dropped.

use std::{
    env,
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use peerq_api::ArrayView;
use peerq_model::{JobState, text::duration_text};

/// A shorter transfer shows nothing.
const TRANSFER_DELAY: Duration = Duration::from_millis(200);

pub struct TransferBar {
    action: &'static str,
    done: u64,
    total: u64,
    began: Instant,
    /// It is made only once the delay has passed.
    bar: Option<ProgressBar>,
}

/// How many of an array's tasks have ended.
pub struct ArrayBar {
    bar: ProgressBar,
    /// The estimate of the time left goes only by the tasks that end while the bar is shown.
    ended_before: u32,
}

impl TransferBar {
    pub fn new(action: &'static str, total: u64) -> Self {
        Self { action, done: 0, total, began: Instant::now(), bar: None }
    }

    pub fn advance(&mut self, bytes: u64) {
        self.done = self.total.min(self.done.saturating_add(bytes));
        if self.began.elapsed() >= TRANSFER_DELAY {
            let template = "{msg} {bar:24} {decimal_bytes}/{decimal_total_bytes}, {decimal_bytes_per_sec}";
            let create = || bar(self.total, template).with_message(self.action).with_elapsed(self.began.elapsed());
            self.bar.get_or_insert_with(create).set_position(self.done);
        }
    }
}

impl ArrayBar {
    pub fn new(array: &ArrayView) -> Self {
        Self { bar: bar(array.count.into(), "{bar:24} {pos}/{len}, {wide_msg}"), ended_before: ended_tasks(array) }
    }

    pub fn update(&self, array: &ArrayView) {
        let (ended, count) = (ended_tasks(array), |state| array.states.get(&state).copied().unwrap_or(0));
        let mut message = format!("{} running", count(JobState::Running));
        if ended > count(JobState::Completed) {
            message += &format!(", {} not completed", ended - count(JobState::Completed));
        }
        if ended > self.ended_before && ended < array.count {
            let each = self.bar.elapsed().as_secs_f64() / f64::from(ended - self.ended_before);
            message +=
                &format!(", about {} left", duration_text((each * f64::from(array.count - ended)).ceil() as u64));
        }
        self.bar.set_position(ended.into());
        self.bar.set_message(message);
    }
}

pub fn shows_progress() -> bool {
    io::stderr().is_terminal() && env::var_os("TERM").is_some_and(|it| it != "dumb")
}

fn bar(total: u64, template: &str) -> ProgressBar {
    let bar = if shows_progress() { ProgressBar::new(total) } else { ProgressBar::hidden() };
    bar.with_style(ProgressStyle::with_template(template).expect("the templates in this file are valid"))
}

fn ended_tasks(array: &ArrayView) -> u32 {
    array.states.iter().filter(|(state, _)| state.is_final()).map(|(_, count)| count).sum()
}
