//! Scenarios: a run as lines of text. `docs/internals/simulator.md` lists the commands.
//!
//! A seed's plan does nothing but write such lines, so every run can be saved, shortened and replayed exactly.

mod changes;
mod expect;
mod faults;
mod setup;
mod words;
mod work;

use words::{Parsed, Words, malformed, number, probability};
pub use words::{span, span_text};

use super::{
    Check, Violation,
    dice::Dice,
    world::{World, tell},
};
use crate::breaks::{self, Break};

impl World {
    /// Carries out one line, and keeps it.
    pub fn perform(&mut self, line: &str) -> Result<(), Violation> {
        self.scenario.push(line.into());
        let mut words = Words::new(line);
        let result = match words.plain() {
            Some(verb) => {
                tell!(self, None, "> {line}");
                self.dispatch(verb, &mut words)
            }
            None => Ok(()),
        };
        result.and_then(|()| words.finish()).map_err(|Violation { check, what }| {
            let is_about_line = matches!(check, Check::WellFormed | Check::Expected);
            Violation {
                check,
                what: if is_about_line { format!("line {}: {what}", self.scenario.len()) } else { what },
            }
        })?;
        self.referee.verdict()
    }

    fn dispatch(&mut self, verb: &str, words: &mut Words) -> Parsed<()> {
        match verb {
            "seed" => self.dice = Dice::new(number(words.needed("the seed")?)?),
            "break" => Break::choose(Some(breaks::named(words.needed("the break")?).map_err(malformed)?)),
            "garble" => self.net.garble = probability(words.needed("the share of messages")?)?,
            "node" => self.add_node(words)?,
            "cluster" => self.add_cluster(words)?,
            "weather" => self.set_weather(words)?,
            "defaults" => self.set_defaults(words)?,
            "submit" => self.submit_as_written(words)?,
            "cancel" | "hold" | "release" | "suspend" | "resume" | "requeue" | "change" => {
                self.change_job(verb, words)?
            }
            "rule" => self.write_rule(words)?,
            "window" => self.write_window(words)?,
            "wait" => {
                self.pass(span(words.needed("the time")?)?)?;
                self.check_complete_nodes();
            }
            "heal" => self.heal()?,
            "settle" => self.settle()?,
            "check" => self.check(words)?,
            "expect" => self.expect(words)?,
            _ => self.strike(verb, words)?,
        }
        Ok(())
    }

    fn check(&mut self, words: &mut Words) -> Parsed<()> {
        match words.needed("what to check")? {
            "available" => self.check_available(self.host_called(words.needed("the node")?)?),
            "split" => self.check_split(&words.plain().map_or(Ok(Vec::new()), |names| self.hosts_called(names))?),
            "rollback" => self.check_rollback(self.host_called(words.needed("the node")?)?),
            "progress" => self.check_progress(),
            "undisturbed" => self.check_undisturbed(),
            "orders" => self.check_orders(),
            "rules" => self.check_agreed_rules(words.flag("connected")),
            "records" => self.check_records(),
            "usage" => self.check_usage(&self.hosts_called(words.needed("the nodes to lose")?)?),
            "retirement" => self.check_retirement(),
            "pruning" => self.check_pruning(),
            other => Err(malformed(format!("there is no check {other:?}"))),
        }
    }
}
