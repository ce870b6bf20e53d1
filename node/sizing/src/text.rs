//! Numbers as a report writes them.

use peerq_model::text::duration_text;

/// A size that reads back as exactly the same.
pub fn exact_size(mib: u64) -> String {
    if mib >= 1024 && mib.is_multiple_of(512) { format!("{}G", mib as f64 / 1024.0) } else { format!("{mib}M") }
}

/// A measured time.
pub fn time_text(seconds: f64) -> String {
    match seconds {
        ..0.095 if seconds > 0.0 => format!("{:.0}ms", seconds * 1e3),
        ..9.95 if seconds > 0.0 => format!("{seconds:.1}s"),
        _ => duration_text(seconds.round() as u64),
    }
}

pub(crate) fn percent(part: f64) -> String {
    format!("{:.0}%", part * 100.0)
}
