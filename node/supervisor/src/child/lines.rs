//! Cuts a rank's output into whole lines, so that it can be mixed with other ranks'.

use crate::step::MAX_LINE_BYTES;

pub struct Lines {
    /// What each line starts with. It may be empty.
    label: String,
    /// The start of a line that has not ended.
    held: Vec<u8>,
    /// Whether what was passed on stops in the middle of a line.
    is_open: bool,
    /// Passes on every byte as it comes.
    is_eager: bool,
}

impl Lines {
    pub fn new(label: String, is_eager: bool) -> Self {
        Self { label, held: Vec::new(), is_open: false, is_eager }
    }

    /// Takes more output, and returns what can be passed on now.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        if self.is_eager {
            return bytes.into();
        }
        self.held.extend(bytes);
        // A progress bar never writes a newline. A return at the very end may yet be followed by one.
        let last = self.held.len().saturating_sub(1);
        let ends_line = |(index, byte): (usize, &u8)| *byte == b'\n' || (*byte == b'\r' && index < last);
        let whole = self.held.iter().enumerate().rposition(ends_line).map_or(0, |index| index + 1);
        let mut ready = self.take(whole);
        if self.held.len() > MAX_LINE_BYTES {
            ready.extend(self.finish(false));
        }
        ready
    }

    /// Returns the rest. With `closes`, or a label, it ends in a newline.
    pub fn finish(&mut self, closes: bool) -> Vec<u8> {
        let mut rest = self.take(self.held.len());
        if self.is_open && (closes || !self.label.is_empty()) {
            rest.push(b'\n');
            self.is_open = false;
        }
        rest
    }

    fn take(&mut self, count: usize) -> Vec<u8> {
        let mut taken = Vec::with_capacity(count);
        let mut after_return = false;
        for piece in self.held[..count].split_inclusive(|byte| b"\r\n".contains(byte)) {
            if !(after_return && piece == b"\n") {
                taken.extend(self.label.as_bytes());
            }
            taken.extend(piece);
            (after_return, self.is_open) = (piece.ends_with(b"\r"), !piece.ends_with(b"\n"));
        }
        self.held.drain(..count);
        taken
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `expected` is what each piece lets through, and then what the end does.
    #[track_caller]
    fn check(label: &str, pieces: &[&str], expected: &[&str]) {
        let mut lines = Lines::new(label.into(), false);
        let mut passed: Vec<_> = pieces.iter().map(|piece| lines.push(piece.as_bytes())).collect();
        passed.push(lines.finish(true));
        assert_eq!(passed.iter().map(|bytes| str::from_utf8(bytes).unwrap()).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn only_whole_lines_pass() {
        check("", &["a", "b\nc\nd"], &["", "ab\nc\n", "d\n"]);
        check("1: ", &["a\n\nb", "\n"], &["1: a\n1: \n", "1: b\n", ""]);
        check("1: ", &["a\r", "\n"], &["", "1: a\r\n", ""]);
        check("1: ", &["10%\r20%", "\r30%"], &["1: 10%\r", "1: 20%\r", "1: 30%\n"]);
    }

    #[test]
    fn an_endless_line_is_not_held() {
        let long = "x".repeat(MAX_LINE_BYTES + 1);
        check("", &[&long], &[&long, "\n"]);
        check("1: ", &[&long], &[&format!("1: {long}\n"), ""]);
    }

    proptest! {
        #[test]
        fn without_a_label_no_byte_changes(pieces: Vec<Vec<u8>>) {
            let mut lines = Lines::new(String::new(), false);
            let mut passed: Vec<u8> = pieces.iter().flat_map(|piece| lines.push(piece)).collect();
            passed.extend(lines.finish(false));
            prop_assert_eq!(passed, pieces.concat());
        }
    }
}
