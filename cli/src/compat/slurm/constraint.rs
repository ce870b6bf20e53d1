//! The syntax of `--constraint`.

use peerq_model::{NodeSet, Result, limits};

use crate::{compat::common::invalid, spec::Constraint};

const MAX_DEPTH: usize = 8;

/// What each node must have, and what they must have together.
pub fn parse(text: &str) -> Result<(Constraint, NodeSet)> {
    let text: String = text.split_whitespace().collect();
    let mut reader = Reader { rest: &text, set: NodeSet::default(), has_brackets: false };
    let features =
        if text.is_empty() { Some(Vec::new()) } else { reader.expression(0).filter(|_| reader.rest.is_empty()) };
    let forms = "write a&b, a|b, (a|b)&c, [a|b] for one of them on all nodes, or [a*2&b*1] to count nodes";
    let features = features.ok_or_else(|| invalid!("{forms}, with at most {} features", limits::FEATURES))?;
    // A count alone asks nothing of the other nodes.
    Ok((if features.iter().any(Vec::is_empty) { Vec::new() } else { features }, reader.set))
}

struct Reader<'a> {
    rest: &'a str,
    set: NodeSet,
    has_brackets: bool,
}

impl Reader<'_> {
    /// Slurm has no precedence: it reads from left to right. `a&(b|c)` is a and b, or else a and c.
    fn expression(&mut self, depth: usize) -> Option<Constraint> {
        let (mut choices, mut operator, counts) = (vec![Vec::new()], '&', self.set.counts.len());
        loop {
            let next = self.term(depth)?;
            choices = match operator {
                '|' if self.set.counts.len() > counts => return None,
                '|' => [choices, next].concat(),
                _ => choices.iter().flat_map(|one| next.iter().map(|other| [&one[..], other].concat())).collect(),
            };
            if choices.iter().map(|all| all.len().max(1)).sum::<usize>() > limits::FEATURES {
                return None;
            }
            let Some(after) = self.rest.strip_prefix(['&', ',', '|']) else { return Some(choices) };
            (operator, self.rest) = (self.rest.chars().next()?, after);
        }
    }

    fn term(&mut self, depth: usize) -> Option<Constraint> {
        let choices = if self.takes('(') {
            self.inner(depth, ')')?
        } else if self.takes('[') {
            let choices = self.inner(depth, ']').filter(|_| !std::mem::replace(&mut self.has_brackets, true))?;
            self.set.is_matched = choices.len() > 1;
            choices
        } else {
            vec![vec![Some(self.word().to_lowercase()).filter(|name| !name.is_empty() && !name.contains('!'))?]]
        };
        if !self.takes('*') {
            return Some(choices);
        }
        let count = self.word().parse().ok().filter(|count| *count > 0)?;
        self.set.counts.push((choices, count));
        Some(vec![Vec::new()])
    }

    fn inner(&mut self, depth: usize, end: char) -> Option<Constraint> {
        (depth < MAX_DEPTH).then(|| self.expression(depth + 1)).flatten().filter(|_| self.takes(end))
    }

    fn takes(&mut self, sign: char) -> bool {
        self.rest.strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn word(&mut self) -> &str {
        let end = self.rest.find(['&', ',', '|', '(', ')', '[', ']', '*']).unwrap_or(self.rest.len());
        let word;
        (word, self.rest) = self.rest.split_at(end);
        word
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Option<String> {
        let written = |lists: &Constraint| Vec::from_iter(lists.iter().map(|all| all.join("&"))).join("|");
        let (features, set) = parse(text).ok()?;
        let counts =
            String::from_iter(set.counts.iter().map(|(lists, count)| format!(" {count} of {}", written(lists))));
        Some(format!("{}{}{counts}", written(&features), if set.is_matched { " matched" } else { "" }))
    }

    #[test]
    fn every_form_of_the_manual_is_read() {
        for (text, expected) in [
            ("", ""),
            ("A&(b|c)", "a&b|a&c"),
            ("a|b&c", "a&c|b&c"),
            ("[rack1|rack2]&ib", "rack1&ib|rack2&ib matched"),
            ("graphics*4", " 4 of graphics"),
            ("ib&[(r1|r2)*1&(knl&flat)*4]", "ib 1 of r1|r2 4 of knl&flat"),
        ] {
            assert_eq!(read(text).as_deref(), Some(expected), "{text}");
        }
        assert_eq!(["a&", "(a", "a*0", "a*x", "[a|b]&[c|d]", "a*1|b", "!a"].map(read), [const { None }; 7]);
    }
}
