//! Decides by column bounds which files and row groups can have one of a set of keys.

use arrow_array::ArrayRef;

use crate::{Column, datum::Datum, manifest::ContentFile};

/// Each takes 16 bytes for each distinct value.
const MAX_COLUMNS: usize = 2;

/// The values that some keys have in their first columns. The default one matches everything.
#[derive(Default)]
pub struct KeyFilter {
    /// For each column, the ranks of its values. They are sorted by [`Self::finish`].
    ranks: Vec<Vec<u128>>,
}

impl KeyFilter {
    /// Adds the key at `row` of `columns`.
    pub fn add_key(&mut self, columns: &[ArrayRef], row: usize) {
        self.ranks.resize_with(columns.len().min(MAX_COLUMNS), Vec::new);
        for (ranks, column) in self.ranks.iter_mut().zip(columns) {
            let rank = Datum::from_array(column, row).map(|datum| datum.to_rank());
            ranks.extend(rank.filter(|rank| ranks.last() != Some(rank)));
        }
    }

    /// Makes it ready for use.
    pub fn finish(&mut self) {
        self.ranks.iter_mut().for_each(|ranks| ranks.sort_unstable());
    }

    /// Whether a key can lie within the bounds that `get_bounds` gives for the index of a key column.
    pub(crate) fn may_match(&self, get_bounds: impl Fn(usize) -> Option<(Datum, Datum)>) -> bool {
        self.ranks.iter().enumerate().all(|(index, ranks)| {
            get_bounds(index).is_none_or(|(lower, upper)| {
                ranks
                    .get(ranks.partition_point(|rank| *rank < lower.to_rank()))
                    .is_some_and(|rank| *rank <= upper.to_rank())
            })
        })
    }

    pub(crate) fn may_match_file(&self, file: &ContentFile, key: &[Column]) -> bool {
        self.may_match(|index| {
            let (kind, [lower, upper]) = (key[index].kind.as_primitive()?, file.find_bounds(key[index].id)?);
            Datum::from_bound(lower, kind).zip(Datum::from_bound(upper, kind))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::Int32Array;

    use super::*;

    #[test]
    fn bounds_match_only_if_a_key_lies_within_them() {
        let (columns, mut filter) = ([Arc::new(Int32Array::from(vec![30, -10])) as ArrayRef], KeyFilter::default());
        (0..2).for_each(|row| filter.add_key(&columns, row));
        filter.finish();
        let may_match = |(lower, upper)| filter.may_match(|_| Some((Datum::Integer(lower), Datum::Integer(upper))));
        assert_eq!([(-20, -10), (-9, 29), (30, 30), (31, 99)].map(may_match), [true, false, true, false]);
        assert!(filter.may_match(|_| None));
    }
}
