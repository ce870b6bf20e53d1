//! `submit`: a job as it is asked for, and how it behaves.

use std::{sync::Arc, time::Duration};

use peerq_model::{After, Array, Class, Reach, Span, Warning};

use super::{
    setup::on_lost,
    words::{Parsed, Words, duration, list, malformed, number, span},
};
use crate::sim::{
    clients::{Checkpoint, Work},
    world::{SECOND, World},
};

const DEPENDENCIES: [(&str, After); 5] = [
    ("after-start", After::Start),
    ("after-ok", After::Ok),
    ("after-not-ok", After::NotOk),
    ("after-any", After::Any),
    ("after-each", After::EachOk),
];
const USR1: i32 = 10;

impl World {
    pub(super) fn submit_as_written(&mut self, words: &mut Words) -> Parsed<()> {
        let name = words.needed("the job's name")?;
        let origin = words.required("at", |name| self.host_called(name))?;
        let names: Vec<String> = match words.option::<u16>("copies", number)? {
            Some(copies) => (0..copies).map(|copy| format!("{name}.{copy}")).collect(),
            None => vec![name.into()],
        };
        let (mut work, shared_name) = (work(words)?, words.text("singleton"));
        work.request.singleton = shared_name.is_some();
        work.request.begin = words.option("begin", span)?.map(|delay| self.true_wall(delay));
        for (key, after) in DEPENDENCIES {
            work.after.extend(words.option(key, |name| self.job_called(name))?.map(|job| (after, job)));
        }
        let are_distinct = words.flag("distinct");
        for name in names {
            if self.job_named(&name).is_some() {
                return Err(malformed(format!("there is a job {name:?} already")));
            }
            let mut work = work.clone();
            if are_distinct {
                Arc::make_mut(&mut work.request.class).time_limit =
                    Some(Duration::from_secs(3600 + self.jobs.len() as u64));
            }
            (work.request.name, work.name) = (shared_name.unwrap_or(&name).into(), name);
            self.submit(origin, work);
        }
        Ok(())
    }
}

fn work(words: &mut Words) -> Parsed<Work> {
    let class = class(words)?;
    let mut work = Work::new(String::new(), class.needs.clone(), words.option("runs", span)?.unwrap_or(SECOND));
    work.user = words.text("user").map_or(work.user, Into::into);
    work.exit_code = words.option("exit", number)?.unwrap_or(0);
    work.script_bytes = words.option::<u32>("script", number)?.map_or(work.script_bytes, |bytes| bytes as usize);
    work.declined_on = words.option("declined-on", list)?.unwrap_or_default();
    work.sends = words.option("sends", span)?;
    work.is_deaf = words.flag("deaf");
    work.checkpoint = match words.text("checkpoint") {
        None => Checkpoint::Works,
        Some("fails") => Checkpoint::Fails,
        Some("spoils") => Checkpoint::Spoils,
        Some(_) => return Err(malformed("checkpoint= takes fails or spoils")),
    };
    let request = &mut work.request;
    request.class = Arc::new(class);
    request.retries = words.option("retries", number)?.unwrap_or(0);
    request.lease = words.option("lease", duration)?;
    request.on_lost = words.option("on-lost", on_lost)?;
    request.warning =
        words.option("warn", duration)?.map(|before| Warning { signal: USR1, before, reach: Reach::First });
    (request.no_requeue, request.attached) = (words.flag("no-requeue"), words.flag("attached"));
    (request.requeue, request.held) = (words.flag("requeue"), words.flag("held"));
    if let Some(last) = words.option("array", number)? {
        let spans = vec![Span { first: 1, last, step: words.option("step", number)?.unwrap_or(1) }];
        request.array = Some(Array { spans, max_running: words.option("at-once", number)? });
    }
    Ok(work)
}

fn class(words: &mut Words) -> Parsed<Class> {
    let (cpus, gpus) = (words.option("cpus", number)?.unwrap_or(1), words.option("gpus", number)?.unwrap_or(0));
    let mut needs = Work::needs(cpus, gpus, words.option("share", number)?);
    needs.mem_mib = words.option("mem", number)?.or(needs.mem_mib);
    needs.on = words.option("on", list)?.unwrap_or_default();
    let priority = words.option("priority", number)?.unwrap_or(0);
    Ok(Class {
        priority,
        is_raised: priority > 0,
        needs,
        nodes: words.option("nodes", number)?.unwrap_or(1),
        time_limit: words.option("time", duration)?,
        partition: words.text("partition").map(Into::into),
        preemptible: words.flag("preemptible"),
        ..Class::default()
    })
}
