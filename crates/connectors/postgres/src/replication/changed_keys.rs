//! Decodes only which rows the stored changes of a table touch. It never reads the source.

use arrow_array::ArrayRef;
use lakegate_core::{Error, Result};

use super::{
    columns::TableColumns,
    pgoutput::{RowChange, Value},
    segment::{Record, TRUNCATE_TAG, parse_records},
};
use crate::copy::column::ColumnDecoder;

/// One array for each of the key columns `names`, with the old and the new row of each change in `block`.
/// `None` if a change can affect rows that it does not identify, as a truncate does.
pub fn decode_changed_keys(
    columns: &TableColumns<'_>,
    names: &[String],
    block: &[u8],
) -> Result<Option<Vec<ArrayRef>>> {
    let find_index = |name: &String| {
        let index = columns.plans.iter().position(|plan| plan.field.name() == name);
        index.ok_or_else(|| Error::internal(format!("the column `{name}` is not delivered")))
    };
    let indices = names.iter().map(find_index).collect::<Result<Vec<_>>>()?;
    let mut decoders: Vec<_> = indices.iter().map(|index| ColumnDecoder::new(&columns.plans[*index].wire)).collect();
    let (mut change, mut positions, mut row_count) = (RowChange::default(), Vec::new(), 0);
    for record in parse_records(block) {
        match record? {
            Record::Commit { .. } => continue,
            Record::Change { tag: TRUNCATE_TAG, .. } => return Ok(None),
            Record::Change { tuples, .. } => change.parse(tuples)?,
            Record::Layout(numbers) => {
                let find_position = |index: &usize| {
                    numbers.iter().position(|number| *number == columns.columns[*index].0.identity.number)
                };
                positions = indices.iter().map(find_position).collect();
                continue;
            }
        }
        for tuple in [&change.old, &change.new].into_iter().filter(|tuple| !tuple.is_empty()) {
            let mut is_decoded = true;
            for (decoder, position) in decoders.iter_mut().zip(&positions) {
                let get_value = |tuple: &[_]| position.and_then(|position| tuple.get(position).copied());
                let text = match (get_value(tuple), get_value(&change.old)) {
                    (Some(Value::Text(text)), _) | (Some(Value::Unchanged), Some(Value::Text(text))) => text,
                    _ => return Ok(None),
                };
                is_decoded &= decoder.push_text(Some(text)).is_ok();
            }
            // No table can have a row with a value that its type cannot hold.
            if is_decoded {
                row_count += 1;
            } else {
                decoders.iter_mut().for_each(|decoder| decoder.truncate_rows(row_count));
            }
        }
    }
    decoders.iter_mut().map(ColumnDecoder::take_array).collect::<Result<_, _>>().map(Some).map_err(Error::internal)
}
