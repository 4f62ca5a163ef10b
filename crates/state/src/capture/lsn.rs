//! A position in the WAL.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A byte offset in the WAL, stored as Postgres prints it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> Self {
        lsn.to_string()
    }
}

impl TryFrom<String> for Lsn {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (high, low) = text.split_once('/').unwrap_or_default();
        let parse_half = |half| u32::from_str_radix(half, 16).map(u64::from);
        Ok(Self(parse_half(high)? << 32 | parse_half(low)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_lsn_has_the_text_of_postgres() {
        assert_eq!(Lsn::try_from("1A/0B374D48".to_owned()), Ok(Lsn(0x1A_0B37_4D48)));
        assert_eq!(Lsn(0x1A_0B37_4D48).to_string(), "1A/B374D48");
        assert!(Lsn::try_from("1A".to_owned()).is_err());
    }
}
