//! The one encoding, for the wire, the disk and the local sockets.
//!
//! Numbers, strings and lists are bincode's. On top of that, a struct or an enum's variant has its length in front,
//! which lets it gain fields at its end with no new format:
//!
//! - A field that is missing reads as zero: `None`, `0`, `false`, empty, or an enum's first variant.
//! - Fields that are zero are left off the end, so a value that uses no new field has the same bytes in every release.
//! - A reader skips the fields that it does not know, or keeps them in an [`Unknown`] to pass them on.
//!
//! Every value starts with [`FORMAT`]. A frame is a value behind its length.

mod decoder;
mod encoder;
mod unknown;

use std::io::{self, Read, Write};

use serde::{Serialize, de::DeserializeOwned};

pub use self::{
    decoder::{DecodeError, FORMAT, FieldCount, MAX_FRAME_BYTES},
    unknown::Unknown,
};
use self::{
    decoder::{Decoder, Mode},
    encoder::Encoder,
};

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    append(Vec::with_capacity(128), value)
}

/// Reads a message, or a record that only this node uses. Fields from a later release may be skipped.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    Decoder::read(bytes, FORMAT, Mode::Lenient)
}

/// Reads what is replicated. It fails with [`DecodeError::Newer`] rather than lose a field.
pub fn decode_whole<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    Decoder::read(bytes, FORMAT, Mode::Whole)
}

/// Reads plain bincode, which format 1 was. It has no lengths, so `field_count` says how many fields a type had.
pub fn decode_format_1<T: DeserializeOwned>(bytes: &[u8], field_count: FieldCount) -> Result<T, DecodeError> {
    Decoder::read(bytes, 1, Mode::Plain(field_count))
}

/// Whether a value replaces one that is held, each given with its version. Two releases may make different values of
/// one version, and every release then keeps the same one, whichever of their fields it knows.
pub fn supersedes<V: Ord, T: Serialize + PartialEq>(new: (V, &T), held: (V, &T)) -> bool {
    new.0 > held.0 || (new.0 == held.0 && new.1 != held.1 && encode(new.1) > encode(held.1))
}

/// Encodes `value` behind its length: four bytes, little-endian.
pub fn frame<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut header = Vec::with_capacity(128);
    header.extend([0; 4]);
    let mut bytes = append(header, value);
    // An oversized length saturates, so that the reader refuses it.
    let length = u32::try_from(bytes.len() - 4).unwrap_or(u32::MAX);
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    bytes
}

/// Reads a frame's header, refusing a length above `max_bytes` before anything is allocated.
pub fn frame_length(header: [u8; 4], max_bytes: usize) -> io::Result<usize> {
    let length = u32::from_le_bytes(header) as usize;
    if length > max_bytes {
        let cause = format!("a message of {length} bytes is over the limit of {max_bytes}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
    }
    Ok(length)
}

pub fn write_frame<T: Serialize + ?Sized>(writer: &mut impl Write, value: &T) -> io::Result<()> {
    writer.write_all(&frame(value))
}

pub fn read_frame<T: DeserializeOwned>(reader: &mut impl Read, max_bytes: usize) -> io::Result<T> {
    let mut header = [0; 4];
    reader.read_exact(&mut header)?;
    let mut body = vec![0; frame_length(header, max_bytes)?];
    reader.read_exact(&mut body)?;
    Ok(decode(&body)?)
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read a message: {0}")]
pub struct UnreadableMessage(pub DecodeError);

impl From<DecodeError> for io::Error {
    fn from(error: DecodeError) -> Self {
        io::Error::new(io::ErrorKind::InvalidData, UnreadableMessage(error))
    }
}

fn append<T: Serialize + ?Sized>(mut bytes: Vec<u8>, value: &T) -> Vec<u8> {
    bytes.push(FORMAT);
    let mut encoder = Encoder(bytes);
    value.serialize(&mut encoder).expect("our own types encode into memory");
    encoder.0
}

#[cfg(test)]
mod tests;
