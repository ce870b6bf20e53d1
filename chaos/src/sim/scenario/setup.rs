//! The commands that describe machines and weather.

use std::time::Duration;

use peerq_model::{OnLost, Setting};
use peerq_placement::Input;

use super::words::{Parsed, Words, malformed, number, probability, span};
use crate::sim::{
    action::Action,
    host::{Fate, Shape},
    net::Weather,
    world::{HostId, MS, Micros, SECOND, World},
};

impl World {
    pub(super) fn add_node(&mut self, words: &mut Words) -> Parsed<()> {
        let name = words.needed("the node's name")?;
        let contact = words.option("via", |name| self.host_called(name))?;
        let delay = words.option("after", span)?;
        self.plug_in(Shape { name: name.into(), ..shape(words)? }, contact, delay)
    }

    /// Adds equal machines, and waits until they know each other.
    pub(super) fn add_cluster(&mut self, words: &mut Words) -> Parsed<()> {
        let (names, shape) = (words.needed("the list of nodes")?, shape(words)?);
        for name in names.split(',') {
            self.plug_in(Shape { name: name.into(), ..shape.clone() }, None, None)?;
        }
        self.pass(2 * SECOND)
    }

    pub(super) fn set_weather(&mut self, words: &mut Words) -> Parsed<()> {
        let mut chance = |key| words.option(key, probability).map(Option::unwrap_or_default);
        let (loss, repeat, straggle, lost_answers) =
            (chance("loss")?, chance("repeat")?, chance("straggle")?, chance("lost-answers")?);
        let jitter = words.option("jitter", span)?.unwrap_or(0);
        let slowest_sync = words.option("sync", span)?.map_or(Weather::CALM.slowest_sync, |sync| sync.max(MS));
        self.net.weather = Weather { loss, repeat, straggle, jitter, slowest_sync, lost_answers };
        Ok(())
    }

    pub(super) fn set_defaults(&mut self, words: &mut Words) -> Parsed<()> {
        let by = words.required("by", |name| self.host_called(name))?;
        let lease = words.option("lease", span)?.map(|lease| Setting::DefaultLease(Some(Duration::from_micros(lease))));
        let mode = words.option("on-lost", on_lost)?.map(Setting::DefaultOnLost);
        let retention = words.option("retention", span)?.map(|span| Setting::Retention(Duration::from_micros(span)));
        lease.into_iter().chain(mode).chain(retention).for_each(|setting| self.input(by, Input::Set(setting)));
        Ok(())
    }

    /// The first machine founds the cluster.
    fn plug_in(&mut self, shape: Shape, contact: Option<HostId>, delay: Option<Micros>) -> Parsed<()> {
        if self.host_called(&shape.name).is_ok() {
            return Err(malformed(format!("there is a node {:?} already", shape.name)));
        }
        self.referee.rules.doubt();
        let joiner = self.add_host(shape);
        let join = Action::Join { joiner, contact: contact.unwrap_or(0) };
        match delay {
            _ if joiner == 0 => {
                self.hosts[joiner].fate = Fate::Member;
                self.act(Action::Start(joiner));
            }
            Some(delay) => self.after(delay, join),
            None => self.act(join),
        }
        Ok(())
    }
}

fn shape(words: &mut Words) -> Parsed<Shape> {
    let drift = words.option::<i16>("drift", number)?.unwrap_or(0).clamp(-500, 500);
    Ok(Shape {
        name: String::new(),
        cpus: words.option::<u8>("cpus", number)?.unwrap_or(2).into(),
        gpus: words.option::<u8>("gpus", number)?.unwrap_or(0).into(),
        lends_gpus: words.flag("lends-gpus"),
        zone: words.text("zone").map(Into::into),
        part_time: words.flag("part-time"),
        clock_rate: SECOND.saturating_add_signed(i64::from(drift) * 1000),
    })
}

pub(super) fn on_lost(text: &str) -> Parsed<OnLost> {
    let found = [OnLost::Retry, OnLost::Wait, OnLost::Race].into_iter().find(|mode| mode.to_string() == text);
    found.ok_or_else(|| malformed("on-lost= takes retry, wait or race"))
}
