//! The commands that do something to a machine or the network. With `for=`, the remedy follows after that long.

use peerq_gossip::Removal;

use super::words::{Parsed, Words, malformed, number, span};
use crate::sim::{
    action::Action,
    links::Flap,
    world::{HostId, Micros, SECOND, World},
};

type Strike = (Action, Option<Action>);

impl World {
    pub(super) fn strike(&mut self, verb: &str, words: &mut Words) -> Parsed<()> {
        let lasts = words.option("for", span)?;
        let strikes = match verb {
            "mend" => vec![(Action::Mend, None)],
            "partition" | "one-way" => {
                let [from, to] = self.sides(words)?;
                vec![(Action::Cut { from, to, both_ways: verb == "partition" }, Some(Action::Mend))]
            }
            "flap" => {
                let (sides, down, period) =
                    (self.sides(words)?, words.required("down", span)?, words.required("every", span)?);
                vec![(Action::Flap(Flap { sides, since: self.now, down, period: period.max(1) }), Some(Action::Mend))]
            }
            "throttle" => {
                let hosts = self.hosts_called(words.needed("the node to throttle")?)?;
                let rate = words.required("rate", number)?;
                hosts.into_iter().map(|host| (Action::Throttle(host, rate), Some(Action::Mend))).collect()
            }
            _ => {
                let hosts = self.hosts_called(words.needed(&format!("the node to {verb}"))?)?;
                let by = words.option("by", |name| self.host_called(name))?;
                let seconds = words.option::<i32>("seconds", number)?.unwrap_or(0);
                hosts.into_iter().map(|host| on_host(verb, host, by, lasts, seconds)).collect::<Parsed<_>>()?
            }
        };
        for (action, remedy) in strikes {
            self.act(action);
            lasts.zip(remedy).into_iter().for_each(|(span, remedy)| self.after(span, remedy));
        }
        Ok(())
    }

    fn sides(&self, words: &mut Words) -> Parsed<[Vec<HostId>; 2]> {
        let from = self.hosts_called(words.needed("one side")?)?;
        let bridge = words.option("bridge", |name| self.host_called(name))?;
        let rest = || (0..self.hosts.len()).filter(|host| !from.contains(host) && Some(*host) != bridge).collect();
        let to = words.option("to", |names| self.hosts_called(names))?.unwrap_or_else(rest);
        Ok([from, to])
    }
}

fn on_host(verb: &str, host: HostId, by: Option<HostId>, lasts: Option<Micros>, seconds: i32) -> Parsed<Strike> {
    let remove = |removal| Ok(Action::Remove { by: by.ok_or_else(|| malformed("by= is missing"))?, host, removal });
    let drain = |is_drained| Action::Drain { by: by.unwrap_or(host), host, is_drained };
    Ok(match verb {
        "start" => (Action::Start(host), None),
        "crash" => (Action::Crash(host), Some(Action::Start(host))),
        "power-cut" => (Action::PowerCut(host), Some(Action::Start(host))),
        "stop" => (Action::Stop { host, down_for: lasts }, None),
        "pause" => (Action::Pause(host, lasts.ok_or_else(|| malformed("for= is missing"))?), None),
        "kill-supervisor" => (Action::KillSupervisor(host), Some(Action::Supervise(host))),
        "hang-supervisor" => (Action::HangSupervisor(host, true), Some(Action::HangSupervisor(host, false))),
        "jump-clock" => (Action::JumpWall(host, i64::from(seconds) * 1000), None),
        "fill-disk" => (Action::FillDisk(host, true), Some(Action::FillDisk(host, false))),
        "fail-launches" => (Action::BreakLaunches(host, true), Some(Action::BreakLaunches(host, false))),
        "fail-health-check" => (Action::FailHealthCheck(host, true), Some(Action::FailHealthCheck(host, false))),
        "fail-epilog" => (Action::FailEpilog(host), Some(drain(false))),
        "outage" => (Action::Outage(host, Some(0)), Some(Action::Outage(host, None))),
        "hang-mounts" => (Action::Outage(host, Some(10 * SECOND)), Some(Action::Outage(host, None))),
        "damage" => (Action::DamageRecord(host), None),
        "back-up" => (Action::BackUp(host), None),
        "drain" => (drain(true), Some(drain(false))),
        "undrain" => (drain(false), None),
        "leave" => (Action::Leave(host), None),
        "revoke" => (remove(Removal::Revoked)?, None),
        "destroy" => (Action::Destroy(host), lasts.map(|_| remove(Removal::Forgotten)).transpose()?),
        "forget" => (remove(Removal::Forgotten)?, None),
        _ => return Err(malformed(format!("there is no command {verb:?}"))),
    })
}
