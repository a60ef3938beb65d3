//! Finds the values that JSON would change: those that become `null` and do not come back.

use serde::Serialize;
use serde::ser::{self, Error as _, Serializer};
use serde_json::Error;

/// Walks a value and writes nothing.
#[derive(Clone, Copy)]
pub(super) struct NullCheck {
    pub(super) is_in_some: bool,
}

type Checked = Result<(), Error>;

const OUTSIDE: NullCheck = NullCheck { is_in_some: false };

macro_rules! accept {
    ($($method:ident($($argument:ty),*) -> $output:ty = $value:expr;)*) => {$(
        fn $method(self, $(_: $argument),*) -> Result<$output, Error> {
            Ok($value)
        }
    )*};
    ($($method:ident($argument:ty)),*) => { accept!($($method($argument) -> () = ();)*); };
}

impl Serializer for NullCheck {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    accept!(
        serialize_bool(bool),
        serialize_char(char),
        serialize_str(&str),
        serialize_bytes(&[u8]),
        serialize_i8(i8),
        serialize_i16(i16),
        serialize_i32(i32),
        serialize_i64(i64),
        serialize_u8(u8),
        serialize_u16(u16),
        serialize_u32(u32),
        serialize_u64(u64),
        serialize_i128(i128),
        serialize_u128(u128)
    );
    accept! {
        serialize_unit_variant(&'static str, u32, &'static str) -> () = ();
        serialize_seq(Option<usize>) -> Self = OUTSIDE;
        serialize_tuple(usize) -> Self = OUTSIDE;
        serialize_tuple_struct(&'static str, usize) -> Self = OUTSIDE;
        serialize_tuple_variant(&'static str, u32, &'static str, usize) -> Self = OUTSIDE;
        serialize_map(Option<usize>) -> Self = OUTSIDE;
        serialize_struct(&'static str, usize) -> Self = OUTSIDE;
        serialize_struct_variant(&'static str, u32, &'static str, usize) -> Self = OUTSIDE;
    }

    fn serialize_f32(self, number: f32) -> Checked {
        self.serialize_f64(number.into())
    }

    fn serialize_f64(self, number: f64) -> Checked {
        number.is_finite().then_some(()).ok_or_else(|| Error::custom("JSON has no infinity or NaN"))
    }

    fn serialize_unit(self) -> Checked {
        let message = "JSON cannot tell `Some` of a null, a unit or a `None` from `None`";
        if self.is_in_some { Err(Error::custom(message)) } else { Ok(()) }
    }

    fn serialize_unit_struct(self, _: &'static str) -> Checked {
        self.serialize_unit()
    }

    fn serialize_none(self) -> Checked {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Checked {
        value.serialize(Self { is_in_some: true })
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        value: &T,
    ) -> Checked {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        value: &T,
    ) -> Checked {
        value.serialize(OUTSIDE)
    }
}

macro_rules! check_parts {
    ($($compound:ident { $($method:ident($($name:ty)?)),* })*) => {$(
        impl ser::$compound for NullCheck {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? part: &T) -> Checked {
                part.serialize(OUTSIDE)
            })*

            fn end(self) -> Checked {
                Ok(())
            }
        }
    )*};
}

check_parts! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(&'static str) }
    SerializeStructVariant { serialize_field(&'static str) }
}
