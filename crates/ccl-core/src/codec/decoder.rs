//! Reads a serde value from the CBOR that the encoder writes.

use ciborium_ll::{Header, simple, tag};
use serde::de::value::{MapAccessDeserializer, SeqDeserializer, StrDeserializer};
use serde::de::{self, Deserialize, DeserializeSeed, Error as _, Visitor};

use super::{CodecError, MAX_DEPTH, SOME};

type Result<T> = std::result::Result<T, CodecError>;

/// A position in the bytes that are being read.
#[derive(Clone)]
pub(super) struct Decoder<'de> {
    rest: &'de [u8],
    depth: usize,
}

/// An array or a map that is being read.
struct Items<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    /// How many items are left, or `None` if a break ends them and has not been reached.
    left: Option<usize>,
}

impl<'de> Decoder<'de> {
    pub fn new(bytes: &'de [u8]) -> Self {
        Self { rest: bytes, depth: 0 }
    }

    fn header(&mut self) -> Result<Header> {
        ciborium_ll::Decoder::from(&mut self.rest).pull().map_err(|_| malformed())
    }

    fn peek(&self) -> Result<Header> {
        self.clone().header()
    }

    fn bytes(&mut self, len: usize) -> Result<&'de [u8]> {
        self.rest.split_off(..len).ok_or_else(malformed)
    }

    /// Reads the number that follows the tag of a big integer.
    fn big_integer(&mut self) -> Result<u128> {
        let Header::Bytes(Some(len)) = self.header()? else { return Err(malformed()) };
        self.bytes(len)?.try_into().map(u128::from_be_bytes).map_err(|_| malformed())
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(CodecError::custom(format!("it is nested more than {MAX_DEPTH} deep")));
        }
        self.depth += 1;
        let value = read(self);
        self.depth -= 1;
        value
    }

    fn items<T>(
        &mut self,
        len: Option<usize>,
        read: impl FnOnce(&mut Items<'_, 'de>) -> Result<T>,
    ) -> Result<T> {
        self.nested(|decoder| {
            let mut items = Items { decoder, left: len };
            let value = read(&mut items)?;
            if items.advance()? {
                return Err(CodecError::custom("it has more elements than that type"));
            }
            Ok(value)
        })
    }
}

/// Calls the visitor's method for the type that it has asked for, which may be its only one. The
/// type's own visitor does the converting.
macro_rules! convert {
    ($($visit:ident($type:ty): $($method:ident)+;)*) => {$($(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit(<$type>::deserialize(AsWritten(self))?)
        }
    )+)*};
}

impl<'de> de::Deserializer<'de> for &mut Decoder<'de> {
    type Error = CodecError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.header()? {
            Header::Simple(simple::FALSE) => visitor.visit_bool(false),
            Header::Simple(simple::TRUE) => visitor.visit_bool(true),
            Header::Simple(simple::NULL) => visitor.visit_none(),
            Header::Simple(simple::UNDEFINED) => visitor.visit_unit(),
            Header::Tag(SOME) => self.nested(|decoder| visitor.visit_some(decoder)),
            Header::Positive(number) => visitor.visit_u64(number),
            Header::Negative(number) => match i64::try_from(number) {
                Ok(number) => visitor.visit_i64(!number),
                Err(_) => visitor.visit_i128(!i128::from(number)),
            },
            Header::Tag(tag::BIGPOS) => visitor.visit_u128(self.big_integer()?),
            Header::Tag(tag::BIGNEG) => {
                visitor.visit_i128(!i128::try_from(self.big_integer()?).map_err(|_| malformed())?)
            }
            Header::Float(number) => visitor.visit_f64(number),
            Header::Bytes(Some(len)) => visitor.visit_borrowed_bytes(self.bytes(len)?),
            Header::Text(Some(len)) => visitor
                .visit_borrowed_str(str::from_utf8(self.bytes(len)?).map_err(|_| malformed())?),
            Header::Array(len) => self.items(len, |items| visitor.visit_seq(items)),
            Header::Map(len) => self.items(len, |items| visitor.visit_map(items)),
            _ => Err(malformed()),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.peek()? {
            Header::Simple(simple::NULL | simple::UNDEFINED) | Header::Tag(SOME) => {
                self.deserialize_any(visitor)
            }
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    /// A type may write itself as bytes, and be read as a `Vec<u8>`.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let Header::Bytes(_) = self.peek()? else { return self.deserialize_any(visitor) };
        SeqDeserializer::new(<&[u8]>::deserialize(self)?.iter().copied()).deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.peek()? {
            Header::Text(_) => visitor.visit_enum(StrDeserializer::new(<&str>::deserialize(self)?)),
            Header::Map(len) => {
                self.header()?;
                self.items(len, |items| visitor.visit_enum(MapAccessDeserializer::new(items)))
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    convert! {
        visit_i64(i64): deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64;
        visit_i128(i128): deserialize_i128;
        visit_u128(u128): deserialize_u128;
        visit_char(char): deserialize_char;
    }

    serde::forward_to_deserialize_any! {
        bool u8 u16 u32 u64 f32 f64 str string bytes byte_buf unit unit_struct tuple tuple_struct
        map struct identifier ignored_any
    }
}

/// Gives a value as it was written, whichever type is asked for.
struct AsWritten<'a, 'de>(&'a mut Decoder<'de>);

impl<'de> de::Deserializer<'de> for AsWritten<'_, 'de> {
    type Error = CodecError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.0.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier
        ignored_any
    }
}

impl Items<'_, '_> {
    /// Moves on to the next item, and says whether there is one.
    fn advance(&mut self) -> Result<bool> {
        match self.left {
            Some(0) => return Ok(false),
            Some(left) => self.left = Some(left - 1),
            None if self.decoder.peek()? == Header::Break => {
                self.decoder.header()?;
                self.left = Some(0);
                return Ok(false);
            }
            None => {}
        }
        Ok(true)
    }
}

impl<'de> de::SeqAccess<'de> for Items<'_, 'de> {
    type Error = CodecError;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        if self.advance()? { seed.deserialize(&mut *self.decoder).map(Some) } else { Ok(None) }
    }

    fn size_hint(&self) -> Option<usize> {
        self.left.map(|left| left.min(self.decoder.rest.len()))
    }
}

impl<'de> de::MapAccess<'de> for Items<'_, 'de> {
    type Error = CodecError;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        seed.deserialize(&mut *self.decoder)
    }

    fn size_hint(&self) -> Option<usize> {
        de::SeqAccess::size_hint(self)
    }
}

fn malformed() -> CodecError {
    CodecError::custom("it is truncated or not CBOR")
}
