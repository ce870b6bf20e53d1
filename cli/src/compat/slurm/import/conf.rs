//! The syntax of slurm.conf.

use std::path::Path;

use peerq_model::Result;

use super::source::{Line, Location, Pair, Pairs, Sources};
use crate::compat::common::{invalid, reject};

const MAX_INCLUDE_DEPTH: usize = 16;

struct Parser<'a> {
    /// Slurm looks for every included file beside slurm.conf.
    folder: &'a Path,
    sources: &'a mut Sources,
    cluster_name: String,
    records: Vec<Pairs>,
}

/// A record for each line, with continuations joined and included files in their places.
pub fn parse(path: &Path, lines: Vec<Line>, sources: &mut Sources) -> Result<Vec<Pairs>> {
    let folder = path.parent().unwrap_or(path);
    let mut parser = Parser { folder, sources, cluster_name: String::new(), records: Vec::new() };
    parser.read(lines, 0)?;
    Ok(parser.records)
}

impl Parser<'_> {
    fn read(&mut self, lines: Vec<Line>, depth: usize) -> Result<()> {
        let mut lines = lines.into_iter();
        while let Some(Line { location, text, .. }) = lines.next() {
            let mut text = uncommented(&text);
            while text.ends_with('\\') {
                text.pop();
                let Some(next) = lines.next() else { break };
                text += if next.is_indented { " " } else { "" };
                text += &uncommented(&next.text);
            }
            match text.split_once(char::is_whitespace) {
                Some((word, name)) if word.eq_ignore_ascii_case("include") => self.include(name, &location, depth)?,
                _ => self.keep(pairs(&text, &location)?),
            }
        }
        Ok(())
    }

    fn include(&mut self, name: &str, location: &Location, depth: usize) -> Result<()> {
        if depth == MAX_INCLUDE_DEPTH {
            reject!("{location}: includes go more than {MAX_INCLUDE_DEPTH} deep; does a file include itself?");
        }
        let path = self.folder.join(name.trim().replace("%c", &self.cluster_name));
        let lines = self.sources.read(&path).map_err(|error| error.within(location))?;
        self.read(lines, depth + 1)
    }

    fn keep(&mut self, pairs: Pairs) {
        if let Some(name) = pairs.get("ClusterName") {
            self.cluster_name = name.value.to_lowercase();
        }
        self.records.extend(Some(pairs).filter(|pairs| !pairs.0.is_empty()));
    }
}

/// `\#` is a plain `#`.
fn uncommented(text: &str) -> String {
    let end = text.match_indices('#').map(|(at, _)| at).find(|at| !text[..*at].ends_with('\\'));
    text[..end.unwrap_or(text.len())].trim_end().replace("\\#", "#")
}

fn pairs(text: &str, location: &Location) -> Result<Pairs> {
    let (mut pairs, mut rest) = (Vec::new(), text.trim_start());
    let is_key = |key: &str| !key.is_empty() && key.chars().all(|it| it.is_ascii_alphanumeric() || "_.".contains(it));
    let first_word = |text: &str| text.find(char::is_whitespace).unwrap_or(text.len());
    while !rest.is_empty() {
        let Some((key, after)) = rest.split_once('=').filter(|(key, _)| is_key(key.trim_end())) else {
            let word: String = rest[..first_word(rest)].chars().take(40).collect();
            reject!("{location}: {word:?} is not Key=Value; is this a slurm.conf or a `sacctmgr dump`?");
        };
        let (key, start) = (key.trim_end(), after.trim_start());
        let (value, after) = match (start.strip_prefix('"'), start.split_at(first_word(start))) {
            (Some(quoted), _) => {
                quoted.split_once('"').ok_or(invalid!("{location}: the quote after {key}= is not closed"))?
            }
            // `Nodes= Default=YES` has no nodes, though `Nodes = a` has one.
            (None, (word, _))
                if start.len() < after.len() && word.contains('=') && key.eq_ignore_ascii_case("nodes") =>
            {
                ("", start)
            }
            (None, parts) => parts,
        };
        pairs.push(Pair::new(key, value, location));
        rest = after.trim_start();
    }
    Ok(Pairs(pairs))
}
