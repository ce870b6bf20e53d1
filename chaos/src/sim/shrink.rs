//! Shortening a failing scenario, by dropping the lines and options without which the same check still fails.

use super::{
    Check, Detail, replay,
    scenario::{span, span_text},
};

/// Without these a check could fail for want of its own premise.
const KEPT: [&str; 6] = ["seed", "break", "heal", "settle", "back-up", "mend"];

pub fn shrink(mut lines: Vec<String>, check: Check) -> Vec<String> {
    let try_instead = |lines: &mut Vec<String>, shorter: Vec<String>| {
        let report = replay(&shorter.join("\n"), 0, Detail::Nothing);
        let still_fails = report.violation.is_some_and(|violation| violation.check == check);
        if still_fails {
            *lines = report.scenario;
        }
        still_fails
    };
    loop {
        let before = lines.clone();
        for length in [32, 16, 8, 4, 2, 1] {
            for start in (0..lines.len()).step_by(length).rev() {
                let stays = |(place, line): &(usize, &String)| {
                    !(start..start + length).contains(place) || KEPT.iter().any(|verb| line.starts_with(verb))
                };
                let shorter: Vec<String> = lines.iter().enumerate().filter(stays).map(|(_, it)| it.clone()).collect();
                if shorter.len() < lines.len() {
                    try_instead(&mut lines, shorter);
                }
            }
        }
        lines.dedup_by(join_waits);
        for place in (0..lines.len()).rev() {
            let line = lines.get(place).cloned().unwrap_or_default();
            for option in line.split(' ').skip(1).filter(|word| word.contains('=') && !word.starts_with("for=")) {
                let mut shorter = lines.clone();
                let Some(line) = shorter.get_mut(place) else { break };
                *line = line.split(' ').filter(|word| *word != option).collect::<Vec<_>>().join(" ");
                try_instead(&mut lines, shorter);
            }
        }
        if lines == before {
            return lines;
        }
    }
}

#[expect(clippy::ptr_arg, reason = "`dedup_by` hands over the elements as they are")]
fn join_waits(later: &mut String, earlier: &mut String) -> bool {
    let wait = |line: &str| span(line.strip_prefix("wait ")?).ok();
    let Some((first, second)) = wait(earlier).zip(wait(later)) else { return false };
    *earlier = format!("wait {}", span_text(first + second));
    true
}
