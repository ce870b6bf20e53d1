//! How the tar of `--send` is stored: cut into pieces, each of which is compressed alone.
//!
//! The content decides where the cuts fall, so an edit changes only the pieces around it. A release that cut or
//! compressed in another way would cost each user one whole upload, and nothing else.

use std::io::{self, BufRead, Cursor, ErrorKind, Read, Write};

use fastcdc::v2020::FastCDC;
use flate2::read::GzDecoder;
use peerq_gossip::codec;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// Shorter pieces would make a smaller upload of an edit, but more files on each node.
const MIN_CUT_BYTES: usize = 256 << 10;
const USUAL_CUT_BYTES: usize = 512 << 10;
const MAX_CUT_BYTES: usize = 1 << 20;
/// The largest piece, as it is stored.
pub const MAX_PIECE_BYTES: usize = MAX_CUT_BYTES + 64;
/// Format 1 unpacked 64 MiB, with 4 KiB of headers for each of 20,000 files.
const FORMAT_1_TAR_BYTES: u64 = (64 << 20) + 20_000 * 4096;

#[derive(Serialize, Deserialize)]
enum Piece {
    Plain(ByteBuf),
    /// An LZ4 block.
    Lz4(ByteBuf),
}

fn compress(bytes: &[u8]) -> Vec<u8> {
    let block = lz4_flex::block::compress(bytes);
    codec::encode(&if block.len() < bytes.len() {
        Piece::Lz4(block.into())
    } else {
        Piece::Plain(bytes.to_vec().into())
    })
}

/// The part of the tar that a piece holds. No piece can expand to more than the longest cut.
pub fn expand(piece: &[u8]) -> io::Result<Vec<u8>> {
    let unreadable = |cause: String| io::Error::new(ErrorKind::InvalidData, format!("a piece is unreadable: {cause}"));
    match codec::decode(piece).map_err(|error| unreadable(error.to_string()))? {
        Piece::Plain(bytes) => Ok(bytes.into_vec()),
        Piece::Lz4(block) => {
            lz4_flex::block::decompress(&block, MAX_CUT_BYTES).map_err(|error| unreadable(error.to_string()))
        }
    }
}

/// Cuts what is written to it, and passes on each piece. The pieces do not depend on how the writes were divided.
pub struct PieceWriter<F> {
    uncut: Vec<u8>,
    on_piece: F,
}

impl<F: FnMut(Vec<u8>) -> io::Result<()>> PieceWriter<F> {
    pub fn new(on_piece: F) -> Self {
        Self { uncut: Vec::new(), on_piece }
    }

    /// Passes on the last pieces.
    pub fn finish(mut self) -> io::Result<()> {
        while !self.uncut.is_empty() {
            self.cut()?;
        }
        Ok(())
    }

    fn cut(&mut self) -> io::Result<()> {
        let first = FastCDC::new(&self.uncut, MIN_CUT_BYTES, USUAL_CUT_BYTES, MAX_CUT_BYTES).next();
        let length = first.map_or(self.uncut.len(), |chunk| chunk.length);
        let piece = compress(&self.uncut[..length]);
        self.uncut.drain(..length);
        (self.on_piece)(piece)
    }
}

impl<F: FnMut(Vec<u8>) -> io::Result<()>> Write for PieceWriter<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.uncut.len() == MAX_CUT_BYTES {
            self.cut()?;
        }
        let count = bytes.len().min(MAX_CUT_BYTES - self.uncut.len());
        self.uncut.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    /// A cut here would depend on more than the content.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads the tar that pieces hold. `next_piece` returns `None` after the last.
pub struct PieceReader<F> {
    expanded: Cursor<Vec<u8>>,
    next_piece: Option<F>,
}

impl<F: FnMut() -> io::Result<Option<Vec<u8>>>> PieceReader<F> {
    pub fn new(next_piece: F) -> Self {
        Self { expanded: Cursor::default(), next_piece: Some(next_piece) }
    }
}

impl<F: FnMut() -> io::Result<Option<Vec<u8>>>> Read for PieceReader<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.expanded.fill_buf()?.is_empty()
            && let Some(next_piece) = &mut self.next_piece
        {
            match next_piece()? {
                Some(piece) => self.expanded = Cursor::new(expand(&piece)?),
                None => self.next_piece = None,
            }
        }
        self.expanded.read(buffer)
    }
}

/// The pieces, in order, of a bundle as format 1 stored it.
pub fn from_gzipped_tar(gzipped: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let mut pieces = Vec::new();
    let mut writer = PieceWriter::new(|piece| {
        pieces.push(piece);
        Ok(())
    });
    io::copy(&mut GzDecoder::new(gzipped).take(FORMAT_1_TAR_BYTES), &mut writer)?;
    writer.finish()?;
    Ok(pieces)
}

#[cfg(test)]
mod tests {
    use flate2::{Compression, write::GzEncoder};
    use proptest::prelude::*;

    use super::*;

    fn noise(length: usize) -> Vec<u8> {
        let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
        std::iter::successors(Some(1), next).map(|state| (state >> 56) as u8).take(length).collect()
    }

    fn cut(bytes: &[u8], write_bytes: usize) -> Vec<Vec<u8>> {
        let mut pieces = Vec::new();
        let mut writer = PieceWriter::new(|piece| {
            pieces.push(piece);
            Ok(())
        });
        bytes.chunks(write_bytes).for_each(|chunk| writer.write_all(chunk).unwrap());
        writer.finish().unwrap();
        pieces
    }

    fn join(pieces: Vec<Vec<u8>>) -> Vec<u8> {
        let (mut pieces, mut bytes) = (pieces.into_iter(), Vec::new());
        PieceReader::new(|| Ok(pieces.next())).read_to_end(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn pieces_depend_only_on_the_content_and_an_insertion_changes_few() {
        let mut bytes = [noise(8 << 20), vec![0; 3 << 20]].concat();
        let pieces = cut(&bytes, 4099);
        assert!(pieces == cut(&bytes, usize::MAX));
        assert!(pieces.iter().all(|piece| piece.len() <= MAX_PIECE_BYTES));
        assert!(pieces.iter().map(Vec::len).sum::<usize>() < (8 << 20) + (64 << 10));
        assert!(join(pieces.clone()) == bytes);

        bytes.insert(1 << 20, 7);
        let changed = cut(&bytes, 4099).into_iter().filter(|piece| !pieces.contains(piece)).count();
        assert!((1..=2).contains(&changed), "{changed} of {}", pieces.len());
    }

    #[test]
    fn the_longest_cut_fits_a_piece_and_no_piece_expands_past_it() {
        assert!(compress(&noise(MAX_CUT_BYTES)).len() <= MAX_PIECE_BYTES);
        assert_eq!(expand(&compress(&vec![0; MAX_CUT_BYTES])).unwrap().len(), MAX_CUT_BYTES);
        assert!(expand(&compress(&vec![0; MAX_CUT_BYTES + 1])).is_err());
    }

    #[test]
    fn a_bundle_of_format_1_becomes_the_same_pieces() {
        let (bytes, mut encoder) = (noise(600 << 10), GzEncoder::new(Vec::new(), Compression::fast()));
        encoder.write_all(&bytes).unwrap();
        assert!(from_gzipped_tar(&encoder.finish().unwrap()).unwrap() == cut(&bytes, 512));
    }

    proptest! {
        #[test]
        fn any_block_is_refused_or_bounded(block: Vec<u8>) {
            let expanded = expand(&codec::encode(&Piece::Lz4(block.into())));
            prop_assert!(expanded.ok().is_none_or(|bytes| bytes.len() <= MAX_CUT_BYTES));
        }
    }
}
