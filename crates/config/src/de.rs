//! Reads the file's types from the expanded tree. Text fields get a scalar's source text, and errors get its position.

use lakegate_core::Error;
use serde::{
    Deserializer,
    de::{
        self, DeserializeSeed, IntoDeserializer, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};

use crate::{
    node::{Content, Node},
    problem::Problem,
};

impl Node {
    /// The node as a list: nothing is an empty list, and a scalar a list of one, as in `to: slack`.
    pub fn read_items(&self) -> Result<&[Self], Problem> {
        match &self.content {
            Content::List(items) => Ok(items),
            Content::Null => Ok(&[]),
            Content::Scalar { .. } => Ok(std::slice::from_ref(self)),
            Content::Map(_) => Err(self.build_mismatch("a list, each item after `- `")),
        }
    }

    /// The problem that this node is not what `expected` describes.
    pub fn build_mismatch(&self, expected: &str) -> Problem {
        let found = match &self.content {
            Content::Null => "nothing".into(),
            Content::Scalar { text, .. } => format!("`{}`", lakegate_core::truncate_text(text, 40)),
            Content::List(_) => "a list".into(),
            Content::Map(_) => "keys".into(),
        };
        Problem::at(
            self.position,
            Error::invalid(format!("expected {expected}, found {found}")).with_fix(format!("write {expected} here")),
        )
    }

    fn add_position<T>(&self, result: Result<T, Problem>) -> Result<T, Problem> {
        result.map_err(|problem| problem.or_at(self.position))
    }

    fn parse_scalar<T: std::str::FromStr>(&self, expected: &str) -> Result<T, Problem> {
        self.text()
            .and_then(|text| text.to_lowercase().replace('_', "").parse().ok())
            .ok_or_else(|| self.build_mismatch(expected))
    }
}

macro_rules! deserialize_integers {
    ($($method:ident),*) => {
        $(fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
            self.add_position(visitor.visit_u64(self.parse_scalar("a whole number")?))
        })*
    };
}

impl<'de> Deserializer<'de> for &'de Node {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match &self.content {
            Content::Null => self.add_position(visitor.visit_unit()),
            Content::Scalar { typed, .. } => {
                self.add_position(typed.deserialize_any(visitor).map_err(de::Error::custom))
            }
            Content::List(_) => self.deserialize_seq(visitor),
            Content::Map(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_bool(self.parse_scalar("true or false")?)
    }

    deserialize_integers!(deserialize_u16, deserialize_u32, deserialize_u64, deserialize_i64);

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.add_position(visitor.visit_str(self.text().ok_or_else(|| self.build_mismatch("text"))?))
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.deserialize_str(visitor)
    }

    /// A key with nothing after it is never taken as absent: a forgotten `where:` or `max:` must not pass.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.add_position(visitor.visit_some(self))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.add_position(visitor.visit_seq(SeqDeserializer::new(self.read_items()?.iter())))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        Body { node: self, tag: None }.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Problem> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, name: &str, variants: &[&str], visitor: V) -> Result<V::Value, Problem> {
        let one_of = || self.build_mismatch(&format!("exactly one of {}", variants.join(", ")));
        let variant = match &self.content {
            _ if name == "Connection" => {
                let tag = self
                    .get("type")
                    .ok_or_else(|| self.build_mismatch(&format!("`type:` with one of {}", variants.join(", "))))?;
                Variant { tag, body: Some(Body { node: self, tag: Some("type") }) }
            }
            Content::Scalar { .. } => Variant { tag: self, body: None },
            Content::Map(entries) if entries.len() == 1 => {
                Variant { tag: &entries[0].0, body: Some(Body { node: &entries[0].1, tag: None }) }
            }
            Content::Map(entries) if entries.len() > 1 => {
                let (first, second) = (entries[0].0.text().unwrap_or_default(), &entries[1].0);
                let error =
                    Error::invalid(format!("`{}` cannot stand beside `{first}`", second.text().unwrap_or_default()));
                return Err(Problem::at(
                    second.position,
                    error.with_fix(format!("indent it under `{first}`, or give it an entry of its own")),
                ));
            }
            _ => return Err(one_of()),
        };
        self.add_position(visitor.visit_enum(variant))
    }

    forward_to_deserialize_any! {
        i8 i16 i32 u8 f32 f64 char bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct ignored_any
    }
}

impl<'de> IntoDeserializer<'de, Problem> for &'de Node {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// A mapping without its `tag` key.
struct Body<'a> {
    node: &'a Node,
    tag: Option<&'static str>,
}

impl<'de> Deserializer<'de> for Body<'de> {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        if !matches!(self.node.content, Content::Map(_) | Content::Null) {
            return Err(self.node.build_mismatch("keys with values"));
        }
        let entries = self.node.entries().iter().filter(|(key, _)| key.text() != self.tag);
        self.node.add_position(visitor.visit_map(MapDeserializer::new(entries.map(|(key, value)| (key, value)))))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

struct Variant<'a> {
    tag: &'a Node,
    body: Option<Body<'a>>,
}

impl<'de> de::EnumAccess<'de> for Variant<'de> {
    type Error = Problem;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Problem> {
        Ok((seed.deserialize(self.tag)?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'de> {
    type Error = Problem;

    fn unit_variant(self) -> Result<(), Problem> {
        self.body.map_or(Ok(()), |body| Err(body.node.build_mismatch("nothing")))
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Problem> {
        static NULL_NODE: Node = Node { position: crate::problem::Position::new(1, 1), content: Content::Null };
        match self.body {
            Some(Body { node, tag: None }) => seed.deserialize(node),
            Some(body) => seed.deserialize(body),
            // `- row_count` for `- row_count: {}`.
            None => seed.deserialize(&NULL_NODE).map_err(|problem| Problem::at(self.tag.position, problem.error)),
        }
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, _: V) -> Result<V::Value, Problem> {
        Err(de::Error::custom("the file format has no tuple variants"))
    }

    fn struct_variant<V: Visitor<'de>>(self, _: &[&str], _: V) -> Result<V::Value, Problem> {
        Err(de::Error::custom("the file format has no struct variants"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_yaml<T: de::DeserializeOwned>(text: &str) -> Result<T, String> {
        T::deserialize(&Node::parse(text).unwrap()).map_err(|problem| problem.error.message)
    }

    #[test]
    fn scalar_is_a_list_of_one() {
        assert_eq!(parse_yaml::<Vec<String>>("slack").unwrap(), ["slack"]);
    }

    #[test]
    fn null_is_not_an_absent_option() {
        assert_eq!(parse_yaml::<Option<String>>("~").unwrap_err(), "expected text, found nothing");
    }

    #[test]
    fn whole_numbers_allow_underscores_but_no_fraction() {
        assert_eq!(parse_yaml::<u64>("10_000"), Ok(10_000));
        assert_eq!(parse_yaml::<u64>("1.5").unwrap_err(), "expected a whole number, found `1.5`");
    }

    #[test]
    fn enum_takes_exactly_one_key() {
        assert_eq!(parse_yaml::<crate::file::Rule>("nulls:\nmax: 1").unwrap_err(), "`max` cannot stand beside `nulls`");
    }
}
