//! Sizes, spans of time and array ranges, as people type them.

use std::time::Duration;

use peerq_model::{Array, Error, Result, Span, limits};

/// `512M`, `40G`, `1.5TB` or `4GiB`, all in steps of 1,024. A bare number is MiB, as in Slurm.
pub fn parse_size_mib(text: &str) -> Result<u64> {
    let (number, unit) =
        split_number(text.trim()).ok_or_else(|| Error::invalid("give a positive size, such as 512M or 40G"))?;
    let mib_each = match unit.trim().to_lowercase().as_str() {
        "k" | "kb" | "kib" => 1.0 / 1024.0,
        "" | "m" | "mb" | "mib" => 1.0,
        "g" | "gb" | "gib" => 1024.0,
        "t" | "tb" | "tib" => 1024.0 * 1024.0,
        _ => return Err(Error::invalid(format!("{unit:?} is not a unit of size; use K, M, G or T"))),
    };
    let mib = (number * mib_each).ceil();
    if (1.0..=limits::MEMORY_MIB as f64).contains(&mib) {
        Ok(mib as u64)
    } else {
        Err(Error::invalid("a size must be between 1M and 1024T"))
    }
}

/// `90s`, `10m`, `1.5h`, `2d` or `1h30m`, to the second.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let (mut rest, mut seconds) = (text.trim(), 0.0);
    while !rest.is_empty() {
        let (number, after) =
            split_number(rest).ok_or_else(|| Error::invalid("give a positive time, such as 90s, 10m, 2h or 1d"))?;
        let after = after.trim_start();
        let (unit, after) = after.split_at(after.find(|letter: char| !letter.is_alphabetic()).unwrap_or(after.len()));
        seconds += number
            * match unit.to_lowercase().as_str() {
                "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
                "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
                "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
                "d" | "day" | "days" => 86_400.0,
                "" => return Err(Error::invalid(format!("{number} needs a unit: s, m, h or d"))),
                _ => return Err(Error::invalid(format!("{unit:?} is not a unit of time; use s, m, h or d"))),
            };
        rest = after.trim_start();
    }
    in_range(seconds)
}

/// As [`parse_duration`], or Slurm's forms: `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`.
pub fn parse_time_limit(text: &str) -> Result<Duration> {
    let text = text.trim();
    if text.contains(char::is_alphabetic) {
        return parse_duration(text);
    }
    let unreadable = || Error::invalid("give a positive time, such as 90s, 10m, 2h or 1-12:00:00");
    let whole = |field: &str| field.parse::<u64>().ok().filter(|_| !field.starts_with('+')).map(|number| number as f64);
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let fields: Vec<f64> = clock.split(':').map(whole).collect::<Option<_>>().ok_or_else(unreadable)?;
    let scales: &[f64] = match (days, fields.len()) {
        (None, 1 | 2) => &[60.0, 1.0],
        (_, 1..=3) => &[3600.0, 60.0, 1.0],
        _ => return Err(unreadable()),
    };
    let days = days.map_or(Some(0.0), whole).ok_or_else(unreadable)?;
    in_range(days * 86_400.0 + fields.iter().zip(scales).map(|(field, scale)| field * scale).sum::<f64>())
}

/// `1-100`, `0-90:10`, `1,5,9-12`, each with an optional `%N`.
pub fn parse_array(text: &str) -> Result<Array> {
    let number = |field: &str| {
        let hint = "write a range such as 1-100 or 1-100%8";
        let unreadable = |_| Error::invalid(format!("{field:?} is not a whole number from 0 to {}; {hint}", u32::MAX));
        field.trim().parse::<u32>().map_err(unreadable)
    };
    let (ranges, limit) = text.split_once('%').map_or((text, None), |(ranges, limit)| (ranges, Some(limit)));
    let mut spans = Vec::new();
    for range in ranges.split(',') {
        let (ends, step) = range.split_once(':').unwrap_or((range, "1"));
        let (first, last) = ends.split_once('-').unwrap_or((ends, ends));
        let span = Span { first: number(first)?, last: number(last)?, step: number(step)? };
        if span.last < span.first || span.step == 0 {
            return Err(Error::invalid(format!("the range {range} must rise, by a step of at least 1")));
        }
        spans.push(span);
    }
    spans.sort_by_key(|span| span.first);
    Ok(Array { spans, max_running: limit.map(number).transpose()? })
}

/// `a,gpu[01-03,7]` is a, gpu01, gpu02, gpu03 and gpu7.
pub fn expand_hosts(text: &str) -> Result<Vec<String>> {
    let (mut names, mut is_inside) = (Vec::new(), false);
    let ends_name = |letter: char| {
        is_inside = letter == '[' || (is_inside && letter != ']');
        letter == ',' && !is_inside
    };
    for pattern in text.split(ends_name).map(str::trim).filter(|pattern| !pattern.is_empty()) {
        let room = limits::RULE_NAMES.saturating_sub(names.len());
        let unreadable =
            || Error::invalid(format!("write names as in a,gpu[01-08], and no more than {}", limits::RULE_NAMES));
        names.extend(expand_host(pattern, room).ok_or_else(unreadable)?);
    }
    Ok(names)
}

/// One name with any number of ranges, as in `rack[1-2]gpu[01-08]`.
fn expand_host(pattern: &str, max: usize) -> Option<Vec<String>> {
    let mut parts = pattern.split('[');
    let mut names = vec![parts.next()?.trim().to_string()];
    for part in parts {
        let (ranges, suffix) = part.split_once(']').filter(|_| names[0].len() <= limits::PATH_BYTES)?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (from, to, width) = (first.parse::<u32>().ok()?, last.parse::<u32>().ok()?, first.len().min(10));
            if (numbers.len() + to.checked_sub(from)? as usize + 1) * names.len() > max {
                return None;
            }
            numbers.extend((from..=to).map(|number| format!("{number:0width$}{}", suffix.trim())));
        }
        names = names.iter().flat_map(|stem| numbers.iter().map(move |number| format!("{stem}{number}"))).collect();
    }
    (!names[0].contains(']')).then_some(names)
}

/// Undoes [`expand_hosts`], and keeps the order.
pub fn fold_hosts(names: &[impl AsRef<str>]) -> String {
    fn split(name: &str) -> (&str, Option<(u32, &str)>) {
        let (stem, digits) = name.split_at(name.trim_end_matches(|letter: char| letter.is_ascii_digit()).len());
        digits.parse().ok().filter(|_| digits.len() < 10).map_or((name, None), |number| (stem, Some((number, digits))))
    }
    let names: Vec<_> = names.iter().map(|name| split(name.as_ref())).collect();
    let groups = names.chunk_by(|one, next| one.0 == next.0 && one.1.is_some() && next.1.is_some()).map(|group| {
        let numbers: Vec<(u32, &str)> = group.iter().filter_map(|name| name.1).collect();
        let runs = numbers.chunk_by(|one, next| format!("{:01$}", one.0 + 1, one.1.len()) == next.1);
        let ranges: Vec<String> = runs
            .map(|run| if let [first, .., last] = run { format!("{}-{}", first.1, last.1) } else { run[0].1.into() })
            .collect();
        let (stem, ranges) = (group[0].0, ranges.join(","));
        if group.len() > 1 { format!("{stem}[{ranges}]") } else { format!("{stem}{ranges}") }
    });
    groups.collect::<Vec<_>>().join(",")
}

fn split_number(text: &str) -> Option<(f64, &str)> {
    let (number, rest) =
        text.split_at(text.find(|letter: char| !letter.is_ascii_digit() && letter != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, rest))
}

fn in_range(seconds: f64) -> Result<Duration> {
    // Taking off a microsecond keeps 1.1h, which is a hair over 3,960 s in binary, from becoming 3,961.
    let span = Duration::try_from_secs_f64((seconds - 1e-6).ceil().max(0.0)).ok();
    span.filter(|span| limits::TIME_LIMIT.contains(span))
        .ok_or_else(|| Error::invalid("a time must be between 1s and 3650d"))
}

/// 2, 2, 2 and 1 are `2(x3),1`.
pub fn fold_counts(counts: impl Iterator<Item = u32>) -> String {
    let counts: Vec<u32> = counts.collect();
    let spell = |run: &[u32]| if run.len() > 1 { format!("{}(x{})", run[0], run.len()) } else { run[0].to_string() };
    counts.chunk_by(u32::eq).map(spell).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use peerq_model::text::{duration_text, size_text};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_read_as_people_mean_them() {
        for (text, mib) in [("512", 512), ("4G", 4096), ("4 gb", 4096), ("1.5GiB", 1536), ("1k", 1), ("2T", 2 << 20)] {
            assert_eq!(parse_size_mib(text), Ok(mib), "{text}");
        }
        for text in ["", "0", "-1G", "4X", "G", "1e9", "1.2.3G", "99999999999999999999G", "nan", "1,5G"] {
            assert!(parse_size_mib(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_read_as_people_and_slurm_mean_them() {
        let forms = [("90s", 90), ("1h30m", 5400), ("1.1H", 3960), ("10", 600), ("10:30", 630), ("1:00:00", 3600)];
        for (text, seconds) in forms.into_iter().chain([("2-12", 216_000), ("0-4:30", 16_200), ("1-12:00:01", 129_601)])
        {
            assert_eq!(parse_time_limit(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for text in ["", "0", "0s", "-5", "-5m", "5x", "1h30", "1:2:3:4", "1--2", "9999999d", "h", "1.5"] {
            assert!(parse_time_limit(text).is_err(), "{text}");
        }
    }

    #[test]
    fn arrays_have_lists_steps_and_a_limit() {
        assert_eq!(parse_array("9-12,0-6:3,7%2").unwrap().to_string(), "0-6:3,7,9-12%2");
        for text in ["", "5-1", "1-5:0", "-3", "1-", "a-b", "1-5%", "1-99999999999"] {
            assert!(parse_array(text).is_err(), "{text}");
        }
    }

    #[test]
    fn host_ranges_expand() {
        assert_eq!(expand_hosts("a, gpu[09-10,7]x,b*").unwrap(), ["a", "gpu09x", "gpu10x", "gpu7x", "b*"]);
        assert_eq!(expand_hosts("r[1-2]n[7,9]").unwrap(), ["r1n7", "r1n9", "r2n7", "r2n9"]);
        for text in ["a[", "a]", "a[3-1]", "a[x]", "a[1-999999999]", "a[1-99][1-99]", "a[1[2]]"] {
            assert!(expand_hosts(text).is_err(), "{text}");
        }
    }

    #[test]
    fn hosts_fold_as_slurm_folds_them() {
        assert_eq!(fold_hosts(&["a", "gpu09", "gpu10", "gpu12", "n9", "n10", "m1"]), "a,gpu[09-10,12],n[9-10],m1");
    }

    proptest! {
        #[test]
        fn folded_hosts_expand_to_the_same(names in prop::collection::vec("[ab]0?[0189]{0,2}", 0..9)) {
            prop_assert_eq!(expand_hosts(&fold_hosts(&names)).unwrap(), names);
        }

        #[test]
        fn what_is_shown_reads_back_and_never_as_more(mib in 1..limits::MEMORY_MIB, seconds in 1..300_000_000u64) {
            let size = parse_size_mib(&size_text(mib)).unwrap();
            prop_assert!(size <= mib && size * 11 >= mib * 10);
            let time = parse_duration(&duration_text(seconds)).unwrap().as_secs();
            prop_assert!(time <= seconds && time * 25 >= seconds * 24);
        }

        #[test]
        fn whatever_is_accepted_is_within_the_limits(text in "[-0-9:.,% smhdGTé]{0,12}") {
            prop_assert!(parse_size_mib(&text).iter().all(|mib| (1..=limits::MEMORY_MIB).contains(mib)));
            prop_assert!(parse_time_limit(&text).iter().all(|time| limits::TIME_LIMIT.contains(time)));
            prop_assert!(parse_array(&text).iter().all(|array| array.count() > 0));
        }
    }
}
