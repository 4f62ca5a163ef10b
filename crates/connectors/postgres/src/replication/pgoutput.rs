//! Version 1 of the pgoutput protocol, with values as text.

use lakegate_core::{Error, Result};
use lakegate_state::capture::{Commit, Lsn};

/// The tag that the peek puts before the first bytes of a message that is too large to send.
pub const OVERSIZED_TAG: u8 = 0;

/// One message. It borrows the bytes that it was parsed from.
#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    Begin(Commit),
    Relation(Relation<'a>),
    /// An insert, an update or a delete, by its `tag`. [`RowChange::parse`] reads `tuples`.
    Row {
        tag: u8,
        oid: u32,
        tuples: &'a [u8],
    },
    Truncate(Vec<u32>),
    /// A change of the table with this OID, whose values were left out.
    Oversized(u32),
    /// A commit, a type or an origin, none of which adds anything.
    Other,
}

/// The columns of the changes that follow for one table.
#[derive(Debug, PartialEq)]
pub struct Relation<'a> {
    pub oid: u32,
    pub has_full_identity: bool,
    /// Each name, and whether the column is in the replica identity.
    pub columns: Vec<(&'a [u8], bool)>,
}

/// One value of a tuple.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    /// A TOAST value that the update did not touch, and that is not sent.
    Unchanged,
    Text(&'a [u8]),
}

/// The tuples of one change. Each is empty if the change has none.
#[derive(Debug, Default, PartialEq)]
pub struct RowChange<'a> {
    pub old: Vec<Value<'a>>,
    pub new: Vec<Value<'a>>,
}

/// Reads big-endian fields off the front of a slice.
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn read_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    pub fn read_u8(&mut self) -> Option<u8> {
        self.read_array().map(u8::from_be_bytes)
    }

    pub fn read_u16(&mut self) -> Option<u16> {
        self.read_array().map(u16::from_be_bytes)
    }

    pub fn read_u32(&mut self) -> Option<u32> {
        self.read_array().map(u32::from_be_bytes)
    }

    /// Bytes behind their 32-bit length.
    pub fn read_counted(&mut self) -> Option<&'a [u8]> {
        let length = self.read_u32()? as usize;
        self.0.split_off(..length)
    }

    fn read_string(&mut self) -> Option<&'a [u8]> {
        let text = self.0.split_off(..self.0.iter().position(|byte| *byte == 0)?);
        self.read_u8().and(text)
    }

    fn read_tuple(&mut self, values: &mut Vec<Value<'a>>) -> Option<()> {
        for _ in 0..self.read_u16()? {
            values.push(match self.read_u8()? {
                b'n' => Value::Null,
                b'u' => Value::Unchanged,
                b't' => Value::Text(self.read_counted()?),
                _ => return None,
            });
        }
        Some(())
    }
}

/// The error for bytes that do not follow the protocol. It quotes none, since they can be row values.
pub(super) fn build_protocol_error() -> Error {
    Error::internal("a change does not follow the pgoutput protocol")
}

impl<'a> Message<'a> {
    /// Parses one whole message.
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        Self::read(&mut Reader(bytes)).ok_or_else(build_protocol_error)
    }

    fn read(reader: &mut Reader<'a>) -> Option<Self> {
        Some(match reader.read_u8()? {
            tag @ (b'I' | b'U' | b'D') => Self::Row { tag, oid: reader.read_u32()?, tuples: reader.0 },
            b'B' => Self::Begin(Commit {
                lsn: Lsn(reader.read_array().map(u64::from_be_bytes)?),
                time: reader.read_array().map(i64::from_be_bytes)?,
                transaction_id: reader.read_u32()?,
            }),
            b'R' => {
                let (oid, _schema, _name) = (reader.read_u32()?, reader.read_string()?, reader.read_string()?);
                let has_full_identity = reader.read_u8()? == b'f';
                let columns = (0..reader.read_u16()?).map(|_| {
                    let (flags, name, _type) = (reader.read_u8()?, reader.read_string()?, reader.read_array::<8>()?);
                    Some((name, flags & 1 == 1))
                });
                Self::Relation(Relation { oid, has_full_identity, columns: columns.collect::<Option<_>>()? })
            }
            b'T' => {
                let (count, _options) = (reader.read_u32()?, reader.read_u8()?);
                Self::Truncate((0..count).map(|_| reader.read_u32()).collect::<Option<_>>()?)
            }
            OVERSIZED_TAG => Self::Oversized(reader.read_u8().and_then(|_| reader.read_u32())?),
            b'C' | b'Y' | b'O' => Self::Other,
            _ => return None,
        })
    }
}

impl<'a> RowChange<'a> {
    /// Replaces the tuples with those of a [`Message::Row`].
    pub fn parse(&mut self, tuples: &'a [u8]) -> Result<()> {
        self.old.clear();
        self.new.clear();
        let mut reader = Reader(tuples);
        while let Some(kind) = reader.read_u8() {
            let values = match kind {
                b'K' | b'O' if self.old.is_empty() && self.new.is_empty() => &mut self.old,
                b'N' if self.new.is_empty() => &mut self.new,
                _ => return Err(build_protocol_error()),
            };
            reader.read_tuple(values).ok_or_else(build_protocol_error)?;
        }
        Ok(())
    }
}

/// Appends a tuple of `kind`, as [`RowChange::parse`] reads it. A value whose index fails `is_stored` becomes NULL.
pub fn write_tuple(
    output: &mut Vec<u8>,
    kind: u8,
    values: &[Value<'_>],
    is_stored: impl Fn(usize) -> bool,
    write_text: impl Fn(usize, &[u8], &mut Vec<u8>),
) {
    if values.is_empty() {
        return;
    }
    output.push(kind);
    output.extend((values.len() as u16).to_be_bytes());
    for (index, value) in values.iter().enumerate() {
        match value {
            Value::Unchanged if is_stored(index) => output.push(b'u'),
            Value::Text(text) if is_stored(index) => {
                output.extend(b"t\0\0\0\0");
                let start = output.len();
                write_text(index, text, output);
                let length = (output.len() - start) as u32;
                output[start - 4..start].copy_from_slice(&length.to_be_bytes());
            }
            Value::Null | Value::Unchanged | Value::Text(_) => output.push(b'n'),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn generate_tuple<'a>(random: &mut fastrand::Rng, text: &'a [u8]) -> Vec<Value<'a>> {
        let generate_value = |_| match random.u8(..4) {
            0 => Value::Null,
            1 => Value::Unchanged,
            _ => Value::Text(&text[random.usize(..=text.len())..]),
        };
        (0..text.len() % 7).map(generate_value).collect()
    }

    #[test]
    fn written_tuples_parse_to_their_values_and_no_cut_inside_one_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let text: Vec<u8> = (0..random.usize(..40)).map(|_| random.u8(..)).collect();
            let expected =
                RowChange { old: generate_tuple(&mut random, &text), new: generate_tuple(&mut random, &text) };
            let (mut bytes, mut ends) = (Vec::new(), vec![0]);
            for (kind, values) in [(b'O', &expected.old), (b'N', &expected.new)] {
                write_tuple(&mut bytes, kind, values, |_| true, |_, text, output| output.extend(text));
                ends.push(bytes.len());
            }
            let mut change = RowChange::default();
            for length in 0..=bytes.len() {
                assert_eq!(change.parse(&bytes[..length]).is_ok(), ends.contains(&length));
            }
            assert_eq!(change, expected);
        }
    }

    const RELATION: &[u8] =
        b"R\0\0\x40\x01public\0t\0d\0\x02\x01id\0\0\0\0\x17\xff\xff\xff\xff\0a\0\0\0\0\x19\xff\xff\xff\xff";
    const BEGIN: &[u8] = b"B\0\0\0\x01\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\x04";
    const TRUNCATE: &[u8] = b"T\0\0\0\x02\x01\0\0\0\x07\0\0\0\x08";

    #[test]
    fn messages_have_the_layout_of_the_protocol() {
        let columns = vec![(&b"id"[..], true), (b"a", false)];
        for (bytes, expected) in [
            (RELATION, Message::Relation(Relation { oid: 0x4001, has_full_identity: false, columns })),
            (BEGIN, Message::Begin(Commit { lsn: Lsn(0x1_0000_0002), time: 3, transaction_id: 4 })),
            (TRUNCATE, Message::Truncate(vec![7, 8])),
            (b"\0U\0\0\0\x09", Message::Oversized(9)),
        ] {
            assert_eq!(Message::parse(bytes), Ok(expected));
            assert!((0..bytes.len()).all(|length| Message::parse(&bytes[..length]).is_err()));
        }
    }

    #[test]
    fn an_unknown_tag_or_a_count_past_the_end_is_an_error() {
        for bytes in [&b"S\0\0\0\x01\x01"[..], b"T\xff\xff\xff\xff\0", b"R\0\0\0\x01\0\0d\xff\xff"] {
            assert_eq!(Message::parse(bytes), Err(build_protocol_error()));
        }
        for tuples in [&b"N\0\x01b\0\0\0\0"[..], b"N\0\x01t\xff\xff\xff\xff", b"N\0\x01nO\0\x01n"] {
            assert_eq!(RowChange::default().parse(tuples), Err(build_protocol_error()));
        }
    }
}
