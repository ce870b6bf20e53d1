//! CSV that a spreadsheet reads as plain text and numbers, whatever a job is called.

use peerq_api::text::printable;
use serde_json::Value;

/// One line of RFC 4180, except that it ends as Unix lines do.
pub fn line<'a>(cells: impl IntoIterator<Item = &'a Value>) -> String {
    let cell = |value: &Value| match value {
        Value::Null => String::new(),
        Value::String(words) => text(words),
        Value::Array(items) => text(&items.iter().map(Value::to_string).collect::<Vec<_>>().join(" ")),
        other => other.to_string(),
    };
    cells.into_iter().map(cell).collect::<Vec<_>>().join(",") + "\n"
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first. In some languages it also
/// starts a cell at each semicolon, quoted or not.
fn text(words: &str) -> String {
    let defuse = |part: &str| {
        let start = part.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '"');
        let is_formula = start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    let safe = printable(words).split(';').map(defuse).collect::<Vec<_>>().join(";");
    if safe.contains([',', '"', ';']) { format!("\"{}\"", safe.replace('"', "\"\"")) } else { safe }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_stays_text_and_numbers_stay_numbers() {
        let cells =
            json!(["=1+1", " @x", "a;-b", "say \"hi\", twice", "two\nlines\x1b", "plain", -1, 0.5, null, [1, 2]]);
        let expected = r#"'=1+1,' @x,"a;'-b","say ""hi"", twice",two\nlines\u{1b},plain,-1,0.5,,1 2"#;
        assert_eq!(line(cells.as_array().unwrap()), format!("{expected}\n"));
    }
}
