//! Reads values, from bytes that may be damaged or hostile, or written by another release.

use std::{fmt, mem};

use bincode::{Decode, config};
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::unknown;

/// Raise this only when a type changes in some other way than by gaining a last field or a last variant.
pub const FORMAT: u8 = 2;

/// The largest frame. It has room for the snapshot of a full ledger.
pub const MAX_FRAME_BYTES: usize = 48 << 20;

/// One byte can stand for a large struct of zeros, so the memory that a value takes has a limit of its own.
const MAX_DECODED_BYTES: usize = 4 * MAX_FRAME_BYTES;

/// A missing field is read from here.
static ZEROS: [u8; 256] = [0; 256];

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("it is from an earlier release, which this one cannot work with")]
    Older,
    #[error("it is from a newer release, and holds something that this one does not know")]
    Newer,
    #[error("it is damaged (it is cut short)")]
    CutShort,
    #[error("it is damaged ({0})")]
    Damaged(String),
}

type Result<T> = std::result::Result<T, DecodeError>;

/// Given the name of a struct or variant and how many fields it has today, says how many were written.
pub type FieldCount = fn(&str, usize) -> usize;

#[derive(Clone, Copy)]
pub enum Mode {
    /// Skips fields that it does not know, except inside a struct that is passed on.
    Lenient,
    /// Fails rather than skip a field.
    Whole,
    /// Expects no lengths.
    Plain(FieldCount),
}

pub struct Decoder<'de> {
    /// What is left of the innermost body.
    input: &'de [u8],
    mode: Mode,
    room: usize,
    /// Whether `input` is [`ZEROS`].
    is_filling: bool,
}

impl<'de> Decoder<'de> {
    pub fn read<T: DeserializeOwned>(bytes: &'de [u8], format: u8, mode: Mode) -> Result<T> {
        let mut decoder = Self::begin(bytes, format, mode)?;
        let value = T::deserialize(&mut decoder)?;
        if decoder.input.is_empty() { Ok(value) } else { Err(de::Error::custom("bytes follow its end")) }
    }

    fn begin(bytes: &'de [u8], format: u8, mode: Mode) -> Result<Self> {
        match bytes.split_first().ok_or(DecodeError::CutShort)? {
            (&found, input) if found == format => Ok(Self { input, mode, room: MAX_DECODED_BYTES, is_filling: false }),
            (0, _) => Err(de::Error::custom("it has no format")),
            (&found, _) => Err(if found < format { DecodeError::Older } else { DecodeError::Newer }),
        }
    }

    #[inline]
    fn scalar<T: Decode<()>>(&mut self) -> Result<T> {
        let (value, used) = bincode::decode_from_slice(self.input, config::standard()).map_err(explain)?;
        self.input = &self.input[used..];
        Ok(value)
    }

    /// Of a list, a string or a body. Each item takes a byte at least, so a false length allocates nothing.
    fn length(&mut self) -> Result<usize> {
        self.scalar()
            .and_then(|length| if length <= self.input.len() { Ok(length) } else { Err(DecodeError::CutShort) })
    }

    fn bytes(&mut self) -> Result<&'de [u8]> {
        let length = self.length()?;
        self.input.split_off(..length).ok_or(DecodeError::CutShort)
    }

    fn charge(&mut self, bytes: usize) -> Result<()> {
        let room = self.room.checked_sub(bytes).ok_or_else(|| DecodeError::Damaged("it is too large".into()))?;
        self.room = room;
        Ok(())
    }

    /// Narrows the input to a struct's or variant's fields. Only the visit is generic, which keeps the binary small.
    fn enter(&mut self, name: &str, fields: Fields, has_body: bool) -> Result<Body<'_, 'de>> {
        let outer_mode = self.mode;
        if let (Mode::Plain(field_count), false) = (self.mode, self.is_filling) {
            let written = field_count(name, fields.count);
            return Ok(Body { decoder: self, written: Some(written), after: None, outer_mode });
        }
        let body = if has_body { self.bytes()? } else { &[] };
        let after = Some(mem::replace(&mut self.input, body));
        if fields.is_passed_on && matches!(self.mode, Mode::Lenient) {
            self.mode = Mode::Whole;
        }
        Ok(Body { decoder: self, written: None, after, outer_mode })
    }
}

fn explain(error: bincode::error::DecodeError) -> DecodeError {
    match error {
        bincode::error::DecodeError::UnexpectedEnd { .. } => DecodeError::CutShort,
        error => de::Error::custom(error),
    }
}

impl de::Error for DecodeError {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::Damaged(cause.to_string())
    }
}

/// What this release knows of a struct or variant.
struct Fields {
    count: usize,
    /// Whether an [`unknown::Unknown`] follows them.
    is_passed_on: bool,
}

impl Fields {
    fn named(names: &[&str]) -> Self {
        let is_passed_on = names.last() == Some(&unknown::NAME);
        Self { count: names.len() - usize::from(is_passed_on), is_passed_on }
    }

    fn unnamed(count: usize) -> Self {
        Self { count, is_passed_on: false }
    }
}

/// The fields of one struct or variant, as they are read.
struct Body<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    /// How many fields are still to come, where there is no length to tell.
    written: Option<usize>,
    /// The input that follows, where there is a length.
    after: Option<&'de [u8]>,
    outer_mode: Mode,
}

impl<'de> Body<'_, 'de> {
    fn visit<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        let value = visitor.visit_seq(&mut self)?;
        self.leave().map(|()| value)
    }

    fn field<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<T::Value> {
        let interrupted = self.fill_if_missing();
        let value = seed.deserialize(&mut *self.decoder);
        if let Some(interrupted) = interrupted {
            (self.decoder.input, self.decoder.is_filling) = interrupted;
        }
        value
    }

    fn fill_if_missing(&mut self) -> Option<(&'de [u8], bool)> {
        let is_missing = self.written.map_or(self.decoder.input.is_empty(), |written| written == 0);
        self.written = self.written.map(|written| written.saturating_sub(1));
        let Decoder { input, is_filling, .. } = &mut *self.decoder;
        is_missing.then(|| (mem::replace(input, &ZEROS), mem::replace(is_filling, true)))
    }

    fn leave(self) -> Result<()> {
        let Some(after) = self.after else { return Ok(()) };
        let skipped = mem::replace(&mut self.decoder.input, after);
        match mem::replace(&mut self.decoder.mode, self.outer_mode) {
            Mode::Whole if !skipped.is_empty() => Err(DecodeError::Newer),
            _ => Ok(()),
        }
    }
}

impl<'de> de::SeqAccess<'de> for Body<'_, 'de> {
    type Error = DecodeError;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        self.field(seed).map(Some)
    }
}

/// The items of a list, tuple or map, and how many are left.
struct Items<'a, 'de>(&'a mut Decoder<'de>, usize);

impl<'de> de::SeqAccess<'de> for Items<'_, 'de> {
    type Error = DecodeError;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        let Some(left) = self.1.checked_sub(1) else { return Ok(None) };
        self.1 = left;
        self.0.charge(size_of::<T::Value>())?;
        seed.deserialize(&mut *self.0).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.1)
    }
}

impl<'de> de::MapAccess<'de> for Items<'_, 'de> {
    type Error = DecodeError;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        self.0.charge(size_of::<V::Value>())?;
        seed.deserialize(&mut *self.0)
    }
}

struct Variant<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    index: u32,
    name: &'static str,
    has_body: bool,
}

impl<'a, 'de> Variant<'a, 'de> {
    fn read(decoder: &'a mut Decoder<'de>, names: &[&'static str]) -> Result<Self> {
        let tag: u32 = decoder.scalar()?;
        let (index, has_body) =
            if matches!(decoder.mode, Mode::Plain(_)) { (tag, false) } else { (tag >> 1, tag & 1 == 1) };
        let name = names.get(index as usize).ok_or(DecodeError::Newer)?;
        Ok(Self { decoder, index, name, has_body })
    }

    fn enter(self, fields: Fields) -> Result<Body<'a, 'de>> {
        self.decoder.enter(self.name, fields, self.has_body)
    }
}

impl<'de> de::EnumAccess<'de> for Variant<'_, 'de> {
    type Error = DecodeError;
    type Variant = Self;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, Self)> {
        Ok((seed.deserialize(IntoDeserializer::<DecodeError>::into_deserializer(self.index))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_, 'de> {
    type Error = DecodeError;

    fn unit_variant(self) -> Result<()> {
        self.enter(Fields::unnamed(0))?.leave()
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value> {
        let mut body = self.enter(Fields::unnamed(1))?;
        let value = body.field(seed)?;
        body.leave().map(|()| value)
    }

    fn tuple_variant<V: Visitor<'de>>(self, count: usize, visitor: V) -> Result<V::Value> {
        self.enter(Fields::unnamed(count))?.visit(visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &[&str], visitor: V) -> Result<V::Value> {
        self.enter(Fields::named(fields))?.visit(visitor)
    }
}

macro_rules! as_bincode_does {
    ($($method:ident: $visit:ident),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit(self.scalar()?)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &mut Decoder<'de> {
    type Error = DecodeError;

    as_bincode_does! {
        deserialize_bool: visit_bool, deserialize_char: visit_char, deserialize_f32: visit_f32, deserialize_f64: visit_f64,
        deserialize_u8: visit_u8, deserialize_u16: visit_u16, deserialize_u32: visit_u32, deserialize_u64: visit_u64,
        deserialize_i8: visit_i8, deserialize_i16: visit_i16, deserialize_i32: visit_i32, deserialize_i64: visit_i64,
        deserialize_u128: visit_u128
    }

    serde::forward_to_deserialize_any! { identifier ignored_any }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value> {
        Err(de::Error::custom("the format does not describe itself"))
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_str(str::from_utf8(self.bytes()?).map_err(<DecodeError as de::Error>::custom)?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bytes(self.bytes()?)
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.scalar()? { visitor.visit_some(self) } else { visitor.visit_none() }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    /// It is a struct that has no fields yet.
    fn deserialize_unit_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value> {
        self.enter(name, Fields::unnamed(0), true)?.leave().and_then(|()| visitor.visit_unit())
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value> {
        match name {
            unknown::NAME if self.is_filling => visitor.visit_bytes(&[]),
            unknown::NAME => visitor.visit_bytes(mem::take(&mut self.input)),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let length = self.length()?;
        visitor.visit_seq(Items(self, length))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let length = self.length()?;
        visitor.visit_map(Items(self, length))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Items(self, length))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &str, length: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(self, name: &str, fields: &[&str], visitor: V) -> Result<V::Value> {
        self.charge(size_of::<V::Value>())?;
        self.enter(name, Fields::named(fields), true)?.visit(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, names: &[&'static str], visitor: V) -> Result<V::Value> {
        visitor.visit_enum(Variant::read(self, names)?)
    }
}
