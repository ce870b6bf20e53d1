//! The fields of a struct that a later release has added.

use std::{fmt, sync::Arc};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, Visitor},
    ser::SerializeTuple,
};
use serde_bytes::ByteBuf;

/// The name of the field, and the name by which the type asks the decoder for the rest of its struct.
pub(super) const NAME: &str = "unknown";

/// Keeps what this release cannot read of a struct, and writes it back as it came.
///
/// A struct that one node passes to the next has this as its last field, named `unknown`. New fields go just before it.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Unknown(Option<Arc<ByteBuf>>);

impl Unknown {
    pub const NONE: Self = Self(None);

    pub fn bytes(&self) -> &[u8] {
        self.0.as_deref().map_or(&[], |bytes| bytes)
    }
}

impl fmt::Debug for Unknown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({} bytes)", self.bytes().len())
    }
}

impl Serialize for Unknown {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // A tuple has no length in front.
        let mut tuple = serializer.serialize_tuple(self.bytes().len())?;
        self.bytes().iter().try_for_each(|byte| tuple.serialize_element(byte))?;
        tuple.end()
    }
}

impl<'de> Deserialize<'de> for Unknown {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_newtype_struct(NAME, Self::NONE)
    }
}

impl Visitor<'_> for Unknown {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the rest of a struct")
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Self, E> {
        Ok(Self(bytes.iter().any(|&byte| byte != 0).then(|| Arc::new(bytes.to_vec().into()))))
    }
}
