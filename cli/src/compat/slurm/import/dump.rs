//! The syntax of `sacctmgr dump`: `Account - 'name':Key=Value:Key='a value'`.

use peerq_model::Result;

use super::source::{Line, Pair, Pairs};
use crate::compat::common::{invalid, reject};

const TITLES: [&str; 5] = ["Cluster", "Parent", "Account", "User", "QOS"];

pub struct DumpEntry {
    /// One of [`TITLES`], and the name.
    pub head: Pair,
    pub pairs: Pairs,
}

pub fn parse(lines: &[Line]) -> Result<Vec<DumpEntry>> {
    lines.iter().filter(|line| !line.is_blank()).map(entry).collect()
}

pub fn split_title(text: &str) -> Option<(&'static str, &str)> {
    let (title, rest) = text.split_once('-')?;
    Some((TITLES.into_iter().find(|it| it.eq_ignore_ascii_case(title.trim()))?, rest))
}

fn entry(Line { location, text, .. }: &Line) -> Result<DumpEntry> {
    let Some((title, rest)) = split_title(text) else {
        reject!("{location}: a line of a dump begins with Cluster, Parent, Account or User, and then a dash");
    };
    let mut fields = fields(rest).ok_or(invalid!("{location}: a quote is not closed"))?.into_iter();
    let pair = |key: &str, value: &str| Pair::new(key.trim(), value.trim(), location);
    let (head, mut pairs) = (pair(title, &fields.next().unwrap_or_default()), Vec::<Pair>::new());
    for field in fields.filter(|field| !field.trim().is_empty()) {
        let is_key = |key: &str| key.trim().chars().all(|it| it.is_ascii_alphabetic() || "+-".contains(it));
        match (field.split_once('=').filter(|(key, _)| is_key(key) && !key.trim().is_empty()), pairs.last_mut()) {
            (Some((key, value)), _) => pairs.push(pair(key, value)),
            // Slurm leaves the colons of `gres/gpu:a100=2` and of `4:00:00` outside quotes.
            (None, Some(last)) if last.value.contains("gres/") || field.starts_with(|it: char| it.is_ascii_digit()) => {
                last.value += &format!(":{}", field.trim())
            }
            (None, _) => reject!("{location}: {field:?} is not Key=Value"),
        }
    }
    Ok(DumpEntry { head, pairs: Pairs(pairs) })
}

/// Splits at the colons outside quotes. Slurm does not escape a quote in a description, so only one that ends its
/// field closes it.
fn fields(text: &str) -> Option<Vec<String>> {
    let (mut fields, mut field, mut quote) = (Vec::new(), String::new(), None);
    for (at, letter) in text.char_indices() {
        let ends_field = || text[at + 1..].trim_start().chars().next().is_none_or(|next| ":#".contains(next));
        match (quote, letter) {
            (Some(open), _) if letter == open && ends_field() => quote = None,
            (None, '\'' | '"') if field.trim_end().chars().last().is_none_or(|last| last == '=') => {
                quote = Some(letter)
            }
            (None, ':') => fields.push(std::mem::take(&mut field)),
            (None, '#') => break,
            _ => field.push(letter),
        }
    }
    fields.push(field);
    quote.is_none().then_some(fields)
}
