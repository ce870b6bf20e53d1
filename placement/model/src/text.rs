//! Quantities and lists, as messages show them.

/// The two largest units of a span of time: `45s`, `3m20s`, `2h` or `1d12h`.
pub fn duration_text(seconds: u64) -> String {
    let parts = [(seconds / 86_400, 'd'), (seconds / 3600 % 24, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
    let shown = parts.iter().skip_while(|(count, _)| *count == 0).take(2).filter(|(count, _)| *count > 0);
    if seconds == 0 { "0s".into() } else { shown.map(|(count, unit)| format!("{count}{unit}")).collect() }
}

/// A size as people write it: `512M`, `40G` or `1.5T`.
pub fn size_text(mib: u64) -> String {
    let (unit, letter) =
        [(1 << 20, 'T'), (1 << 10, 'G')].into_iter().find(|(unit, _)| mib >= *unit).unwrap_or((1, 'M'));
    // Rounded down, so that what a node is said to have can be asked for.
    let tenths = u128::from(mib) * 10 / u128::from(unit);
    if tenths % 10 == 0 {
        format!("{}{letter}", tenths / 10)
    } else {
        format!("{}.{}{letter}", tenths / 10, tenths % 10)
    }
}

/// `1 core` or `2 cores`.
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few names, and how many more there are.
pub fn listed<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 12;
    let names: Vec<T> = names.into_iter().collect();
    let shown = names.iter().take(SHOWN).map(T::as_ref).collect::<Vec<_>>().join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

/// Milliseconds as hours, to three decimals at most: `12` or `0.25`.
pub fn hours_text(ms: u64) -> String {
    ((ms / 3600) as f64 / 1000.0).to_string()
}
