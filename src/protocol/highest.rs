//! The highest whole number in a JSON value, found without building the value.

use serde::de::{Deserialize, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use std::fmt;

pub(super) struct Highest(pub u64);

impl<'de> Deserialize<'de> for Highest {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self(0))
    }
}

macro_rules! pass_over {
    ($($visit:ident($($kind:ty)?)),*) => {$(
        fn $visit<E: Error>(self $(, _: $kind)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for Highest {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    pass_over!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_f64(f64), visit_str(&str));

    fn visit_u64<E: Error>(self, number: u64) -> Result<Self, E> {
        Ok(Self(number))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Self(number)) = items.next_element()? {
            self.0 = self.0.max(number);
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((IgnoredAny, Self(number))) = fields.next_entry()? {
            self.0 = self.0.max(number);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_value_is_passed_on_the_way() {
        let json = r#"{"a":null,"b":[5,{}],"c":-1,"d":1e9,"e":"98\n","f":true,"g":{"h":7},"i":3}"#;
        assert_eq!(serde_json::from_str::<Highest>(json).unwrap().0, 7);
    }
}
