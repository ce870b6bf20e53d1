//! Parsers for the values of job options, and for the ids of jobs and tasks.

use std::{fmt, time::Duration};

use jiff::{Zoned, civil};
use nix::sys::signal::Signal;
use peerq_api::{JobChange, units::parse_duration};
use peerq_gossip::WallTime;
use peerq_model::{Error, GpuNeeds, JobNumber, Reach, Result, Warning, limits};

/// As in Slurm.
const DEFAULT_NOTICE: Duration = Duration::from_secs(60);

/// A node must have every feature of one of these lists.
pub type Constraint = Vec<Vec<String>>;

/// `+2h` or `now+2h`; the next `22:00`; or `2027-01-05 08:00`, in local time.
pub fn parse_moment(text: &str) -> Result<WallTime> {
    let forms = "give a time from now (+2h), a time of day (22:00), or a date with or without one (2027-01-05T08:00)";
    let millis = moment(text, &Zoned::now()).and_then(|it| it.timestamp().as_millisecond().try_into().ok());
    millis.map(WallTime).ok_or_else(|| Error::invalid(forms))
}

fn moment(text: &str, now: &Zoned) -> Option<Zoned> {
    let text = text.trim().to_lowercase();
    let span = text.strip_prefix("now").unwrap_or(&text).trim_start_matches(['+', ' ']);
    if let Some(span) = (text == "now").then_some(Duration::ZERO).or(parse_duration(span).ok()) {
        return now.checked_add(span).ok();
    }
    if let Ok(when) = text.parse::<civil::DateTime>() {
        return when.to_zoned(now.time_zone().clone()).ok();
    }
    let time: civil::Time = text.contains(':').then(|| format!("{text:0>5}").parse().ok())??;
    let today = now.with().time(time).build().ok()?;
    if today > *now { Some(today) } else { today.tomorrow().ok() }
}

/// `USR1@120`: a name or number, and the seconds before the limit. `all:` sends it to every process.
pub fn parse_warning(text: &str) -> Result<Warning> {
    let text = text.trim().to_uppercase();
    let first = (Reach::First, text.trim_start_matches("B:"));
    let (reach, text) = text.strip_prefix("ALL:").map_or(first, |rest| (Reach::All, rest));
    let (name, before) = text.split_once('@').map_or((text, None), |(name, before)| (name, Some(before)));
    let signal = parse_signal(name)?;
    let notice = |text: &str| {
        text.parse::<u32>().map(|seconds| Duration::from_secs(seconds.into())).or_else(|_| parse_duration(text))
    };
    Ok(Warning { signal, before: before.map_or(Ok(DEFAULT_NOTICE), notice)?, reach })
}

/// A time, of which a bare number is seconds.
pub fn parse_grace(text: &str) -> Result<Duration> {
    let seconds = text.trim().trim_end_matches('s').parse().map(Duration::from_secs);
    let grace = seconds.or_else(|_| parse_duration(text)).ok().filter(|grace| *grace <= limits::GRACE);
    grace.ok_or_else(|| Error::invalid("give a time from 0s to 1h"))
}

/// `USR1`, `sigusr1` or `10`.
pub fn parse_signal(text: &str) -> Result<i32> {
    let name = text.trim().to_uppercase();
    let named = || format!("SIG{}", name.trim_start_matches("SIG")).parse().ok().map(|signal: Signal| signal as i32);
    let signal = name.parse().ok().or_else(named).filter(|signal| limits::SIGNALS.contains(signal));
    signal.ok_or_else(|| Error::invalid(format!("{text:?} is not a signal; give a name such as USR1, or 1 to 64")))
}

/// `a&b|c` is both a and b, or else c. A comma means `&`.
pub fn parse_constraint(text: &str) -> Result<Constraint> {
    let all_of = |text: &str| text.split(['&', ',']).map(|name| name.trim().to_lowercase()).collect::<Vec<_>>();
    let choices: Vec<Vec<String>> = text.split('|').map(all_of).collect();
    let is_plain = |name: &String| !name.is_empty() && !name.contains(['(', ')', '[', ']', '*', '!']);
    if !choices.iter().flatten().all(is_plain) {
        return Err(Error::invalid("join features with & and |, without brackets"));
    }
    Ok(choices)
}

/// A type may be all digits (`3090:1`), so only what follows a colon, or stands alone, is a count.
pub fn parse_gpus(text: &str) -> Result<GpuNeeds> {
    let is_count = |text: &str| !text.contains(|letter: char| letter.is_alphabetic());
    let (kinds, count) = text.rsplit_once(':').unwrap_or(if is_count(text) { ("", text) } else { (text, "1") });
    let count = count.trim().parse().ok().filter(|count| *count <= limits::GPUS);
    let forms = || format!("give a count from 0 to {}, with or without a type: 2, or a100:2", limits::GPUS);
    let count = count.ok_or_else(|| Error::invalid(forms()))?;
    let kinds = kinds.split('|').map(str::trim).filter(|kind| !kind.is_empty()).map(Into::into).collect();
    Ok(GpuNeeds { count, kinds, ..GpuNeeds::default() })
}

/// A job, or one task of an array.
#[derive(Clone, Copy, PartialEq)]
pub struct JobRef(pub JobNumber, pub Option<u32>);

/// A job, or its tasks between two indices.
#[derive(Clone, Copy)]
pub struct Selection(pub JobNumber, pub Option<(u32, u32)>);

impl Selection {
    /// The change for these tasks alone, if some are named.
    pub fn narrow(self, change: JobChange) -> Result<(JobNumber, JobChange)> {
        let Self(job, Some((first, last))) = self else { return Ok((self.0, change)) };
        let change = match change {
            JobChange::Cancel => JobChange::CancelTasks(first, last),
            JobChange::Hold | JobChange::Pause => JobChange::HoldTasks(first, last),
            JobChange::HoldForOwner(_) => JobChange::HoldForOwner(Some((first, last))),
            JobChange::Release | JobChange::Unpause => JobChange::ReleaseTasks(first, last),
            JobChange::Requeue(_) if first == last => JobChange::Requeue(Some(first)),
            JobChange::RequeueHeld(_) if first == last => JobChange::RequeueHeld(Some(first)),
            _ => {
                let error = Error::invalid(format!("this applies only to the whole of array {job}"));
                return Err(error.remedy(format!("the id {job} alone")));
            }
        };
        Ok((job, change))
    }
}

impl fmt::Display for JobRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f).and_then(|()| self.1.map_or(Ok(()), |task| write!(f, "_{task}")))
    }
}

pub fn parse_id(text: &str) -> Result<JobNumber> {
    let number = text.trim().parse().map(JobNumber);
    number.map_err(|_| Error::invalid("a job's id is the number that `peerq submit` printed"))
}

pub fn parse_job_ref(text: &str) -> Result<JobRef> {
    match parse_selection(text)? {
        Selection(_, Some((first, last))) if first != last => Err(Error::invalid("name one task, as in 11_5")),
        Selection(job, tasks) => Ok(JobRef(job, tasks.map(|(task, _)| task))),
    }
}

/// `11`, `11_5`, `11_5-9` or `11_[5-9]`.
pub fn parse_selection(text: &str) -> Result<Selection> {
    let Some((job, tasks)) = text.trim().split_once('_') else {
        let (job, task) = parse_id(text)?.split_task_id();
        return Ok(Selection(job, task.map(|task| (task, task))));
    };
    let tasks = tasks.trim_start_matches('[').trim_end_matches(']');
    let (first, last) = tasks.split_once('-').unwrap_or((tasks, tasks));
    let range = first.parse().ok().zip(last.parse().ok());
    let range = range.ok_or_else(|| Error::invalid("a task is written ID_INDEX, as in 11_5"))?;
    Ok(Selection(parse_id(job)?, Some(range)))
}

/// In `pattern`, `*` stands for any text.
pub fn matches_pattern(pattern: &str, text: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(head).and_then(|text| text.strip_suffix(tail));
    inner.and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moments_read_as_people_mean_them() {
        let now = civil::date(2027, 1, 4).at(9, 30, 0, 0).to_zoned(jiff::tz::TimeZone::UTC).unwrap();
        let read = |text| moment(text, &now).map(|it| it.strftime("%d %H:%M").to_string());
        let forms = [
            ("now", "04 09:30"),
            ("+2h", "04 11:30"),
            ("Now+1day", "05 09:30"),
            ("22:00", "04 22:00"),
            ("8:00", "05 08:00"),
        ];
        for (text, expected) in forms.into_iter().chain([("2027-01-09", "09 00:00"), ("2027-01-09T08:15", "09 08:15")])
        {
            assert_eq!(read(text).as_deref(), Some(expected), "{text}");
        }
        assert_eq!(["", "soon", "25:00", "2027-13-01", "10"].map(read), [const { None }; 5]);
    }

    #[test]
    fn warnings_take_names_numbers_and_a_notice() {
        let read = |text| parse_warning(text).ok().map(|it| (it.signal, it.before.as_secs(), it.reach == Reach::All));
        assert_eq!(
            ["USR1@120", "B:sigterm", "all:12@2m"].map(read),
            [(10, 120, false), (15, 60, false), (12, 120, true)].map(Some)
        );
        assert_eq!(["", "USR9", "USR1@", "USR1@-3"].map(read), [None; 4]);
    }
}
