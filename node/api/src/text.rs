//! Text as people really save it, and text that is safe to show.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

/// Takes a byte order mark off, turns UTF-16 into UTF-8, and makes Windows line ends plain.
///
/// Line ends change only if the first line has them, so a Unix script keeps any CRLF in its data.
pub fn normalize(bytes: Vec<u8>) -> Vec<u8> {
    let mut bytes = match Encoding::for_bom(&bytes) {
        None => bytes,
        // Decoding would replace the bytes that are not UTF-8, and a script may need them.
        Some((encoding, bom_length)) if encoding == UTF_8 => bytes[bom_length..].to_vec(),
        // An odd last byte, such as a newline that a Unix tool appended, is dropped.
        Some((utf16, _)) => utf16.decode_with_bom_removal(&bytes[..bytes.len() / 2 * 2]).0.into_owned().into_bytes(),
    };
    if !bytes.contains(&b'\n') {
        bytes.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
    }
    let mut lines = bytes.split_inclusive(|&byte| byte == b'\n').peekable();
    if lines.peek().is_none_or(|first| !first.ends_with(b"\r\n")) {
        return bytes;
    }
    let plain = lines.flat_map(|line| line.strip_suffix(b"\r\n").map_or([line, b""], |text| [text, b"\n"]));
    plain.flatten().copied().collect()
}

/// Spells out whatever a terminal would obey, or that would reorder a line.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe =
        |letter: char| letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    // Nearly all text is plain ASCII, which this can check many bytes at a time.
    let is_plain = text.bytes().fold(true, |is_plain, byte| is_plain & (b' '..=b'~').contains(&byte));
    if is_plain || !text.contains(is_unsafe) {
        return text.into();
    }
    let spell = |letter: char| if is_unsafe(letter) { letter.escape_default().to_string() } else { letter.to_string() };
    text.chars().map(spell).collect::<String>().into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_unix_script_keeps_the_crlf_in_its_data() {
        let script = b"#!/bin/sh\nprintf 'a\r\n'\n".to_vec();
        assert_eq!(normalize(script.clone()), script);
    }

    #[test]
    fn bytes_that_are_not_utf8_stay_with_or_without_a_byte_order_mark() {
        assert_eq!(normalize(b"echo \xe9\xff\n".to_vec()), b"echo \xe9\xff\n");
        assert_eq!(normalize(b"\xef\xbb\xbfecho \xe9\xff\n".to_vec()), b"echo \xe9\xff\n");
    }

    #[test]
    fn big_endian_utf16_is_read_up_to_its_last_whole_unit() {
        assert_eq!(normalize(b"\xfe\xff\0l\0s\0\n\n".to_vec()), b"ls\n");
    }

    #[test]
    fn escapes_are_spelt_out() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    }

    proptest! {
        #[test]
        fn every_way_of_saving_reads_the_same(lines in prop::collection::vec("[ -~é]{0,12}", 1..6)) {
            let clean = lines.join("\n") + "\n";
            let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
            let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
            for saved in [utf16, windows.into_bytes(), clean.replace('\n', "\r").into_bytes()] {
                prop_assert_eq!(normalize(saved), clean.as_bytes());
            }
        }
    }
}
