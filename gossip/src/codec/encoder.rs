//! Writes values. Bincode's own serializer gives no way to put a length in front of a struct.

use bincode::{Encode, config, error::EncodeError};
use serde::{
    Serialize,
    ser::{self, Error as _},
};

type Result<T = ()> = std::result::Result<T, EncodeError>;

/// Bincode writes a number below this as that one byte.
const ONE_BYTE_LIMIT: usize = 251;

pub struct Encoder(pub Vec<u8>);

/// The fields of a struct or variant, as they are written.
pub struct Body<'a> {
    encoder: &'a mut Encoder,
    /// Where the variant's tag starts, and its index.
    variant: Option<(usize, u32)>,
    start: usize,
    /// The end of the last field that is not zero.
    end: usize,
}

impl Encoder {
    #[inline]
    fn put(&mut self, value: impl Encode) -> Result {
        bincode::encode_into_std_write(value, &mut self.0, config::standard()).map(drop)
    }

    fn put_length(&mut self, length: Option<usize>) -> Result<&mut Self> {
        self.put(length.ok_or_else(|| EncodeError::custom("a list must know its length"))?).map(|()| self)
    }

    /// The tag's lowest bit says whether a body follows.
    fn put_tag(&mut self, index: u32, has_body: bool) -> Result {
        self.put(index << 1 | u32::from(has_body))
    }

    fn begin(&mut self, index: Option<u32>) -> Result<Body<'_>> {
        let variant = index.map(|index| (self.0.len(), index));
        index.map_or(Ok(()), |index| self.put_tag(index, true))?;
        // Room for a short length.
        self.0.push(0);
        let start = self.0.len();
        Ok(Body { encoder: self, variant, start, end: start })
    }
}

impl Body<'_> {
    fn field<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        let start = self.encoder.0.len();
        value.serialize(&mut *self.encoder).map(|()| self.keep_unless_zero(start))
    }

    fn keep_unless_zero(&mut self, start: usize) {
        if self.encoder.0[start..].iter().any(|&byte| byte != 0) {
            self.end = self.encoder.0.len();
        }
    }

    fn finish(self) -> Result {
        let (bytes, length) = (&mut self.encoder.0, self.end - self.start);
        bytes.truncate(self.end);
        match self.variant {
            Some((tag_start, index)) if length == 0 => {
                bytes.truncate(tag_start);
                return self.encoder.put_tag(index, false);
            }
            _ if length < ONE_BYTE_LIMIT => bytes[self.start - 1] = length as u8,
            _ => {
                let mut header = [0; 9];
                let used = bincode::encode_into_slice(length, &mut header, config::standard())?;
                bytes.splice(self.start - 1..self.start, header[..used].iter().copied());
            }
        }
        Ok(())
    }
}

macro_rules! as_bincode_does {
    ($($method:ident: $type:ty),*) => {$(
        fn $method(self, value: $type) -> Result {
            self.put(value)
        }
    )*};
}

impl<'a> ser::Serializer for &'a mut Encoder {
    type Ok = ();
    type Error = EncodeError;
    type SerializeSeq = Self;
    type SerializeMap = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeStruct = Body<'a>;
    type SerializeTupleVariant = Body<'a>;
    type SerializeStructVariant = Body<'a>;

    as_bincode_does! {
        serialize_bool: bool, serialize_char: char, serialize_str: &str, serialize_bytes: &[u8],
        serialize_u8: u8, serialize_u16: u16, serialize_u32: u32, serialize_u64: u64, serialize_u128: u128,
        serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64,
        serialize_f32: f32, serialize_f64: f64
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn serialize_none(self) -> Result {
        self.put(false)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        self.put(true)?;
        value.serialize(self)
    }

    fn serialize_unit(self) -> Result {
        Ok(())
    }

    fn serialize_unit_struct(self, _: &str) -> Result {
        self.put(0u8)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result {
        value.serialize(self)
    }

    fn serialize_seq(self, length: Option<usize>) -> Result<Self> {
        self.put_length(length)
    }

    fn serialize_map(self, length: Option<usize>) -> Result<Self> {
        self.put_length(length)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self> {
        Ok(self)
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Self> {
        Ok(self)
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Body<'a>> {
        self.begin(None)
    }

    fn serialize_unit_variant(self, _: &str, index: u32, _: &str) -> Result {
        self.put_tag(index, false)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, _: &str, index: u32, _: &str, value: &T) -> Result {
        let mut body = self.begin(Some(index))?;
        body.field(value)?;
        body.finish()
    }

    fn serialize_tuple_variant(self, _: &str, index: u32, _: &str, _: usize) -> Result<Body<'a>> {
        self.begin(Some(index))
    }

    fn serialize_struct_variant(self, _: &str, index: u32, _: &str, _: usize) -> Result<Body<'a>> {
        self.begin(Some(index))
    }
}

macro_rules! in_a_row {
    ($($trait:ident: $($method:ident)+),*) => {$(
        impl ser::$trait for &mut Encoder {
            type Ok = ();
            type Error = EncodeError;

            $(fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
                value.serialize(&mut **self)
            })+

            fn end(self) -> Result {
                Ok(())
            }
        }
    )*};
}

in_a_row! {
    SerializeSeq: serialize_element, SerializeTuple: serialize_element, SerializeTupleStruct: serialize_field,
    SerializeMap: serialize_key serialize_value
}

macro_rules! in_a_body {
    ($($trait:ident($($name:ty)?)),*) => {$(
        impl ser::$trait for Body<'_> {
            type Ok = ();
            type Error = EncodeError;

            fn serialize_field<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Result {
                self.field(value)
            }

            fn end(self) -> Result {
                self.finish()
            }
        }
    )*};
}

in_a_body! { SerializeStruct(&'static str), SerializeStructVariant(&'static str), SerializeTupleVariant() }
