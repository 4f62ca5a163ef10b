dataset: warehouse/shop/public/orders

# Checks of one type on one column need distinct qualifiers.
checks:
  - schema: { name: columns, allow_extra_columns: true, allow_other_column_order: true }
  - row_count: { name: row_count_default, filter: id > 95 }
  - row_count:
      name: row_count_between
      qualifier: between
      threshold: { must_be_between: { greater_than_or_equal: 90, less_than_or_equal: 100 } }
  - row_count:
      name: row_count_excluding_lower_end
      qualifier: exclusive
      threshold: { must_be_between: { greater_than: 90, less_than_or_equal: 100 } }
  - duplicate: { name: slot_duplicates, columns: [warehouse, slot] }
  - duplicate:
      name: slot_counts_surplus_rows
      qualifier: count
      columns: [warehouse, slot]
      threshold: { must_be_less_than_or_equal: 22 }
  - duplicate:
      name: slot_percent
      qualifier: percent
      columns: [warehouse, slot]
      threshold: { metric: percent, must_be_less_than_or_equal: 22 }
  - failed_rows: { name: refund_condition, expression: refunded > amount }
  - failed_rows:
      name: refund_tolerance
      qualifier: tolerance
      expression: refunded > amount
      threshold: { must_be_less_than: 5 }
  - metric:
      name: refund_metric
      expression: sum(refunded) / sum(amount)
      threshold: { must_be_between: { greater_than_or_equal: 0, less_than: 0.12 } }
  - freshness:
      name: created_freshness
      column: created_at
      threshold: { unit: hour, must_be_less_than: 6 }
  - freshness:
      name: shipped_from_start_of_day
      qualifier: date
      column: shipped_on
      threshold: { unit: day, must_be_less_than: 2 }

columns:
  - name: id
    data_type: integer
    checks:
      - missing: { name: id_missing }
      - duplicate: { name: id_duplicates }
  - name: customer_id
    checks:
      - invalid:
          name: customer_exists
          valid_reference_data: { dataset: warehouse/shop/public/customers, column: id }
      - invalid:
          name: customer_counts_rows
          qualifier: count
          valid_reference_data: { dataset: warehouse/shop/public/customers, column: id }
          threshold: { must_be_less_than_or_equal: 4 }
  - name: code
    data_type: text
    checks:
      - duplicate: { name: code_duplicates }
      - duplicate: { name: code_counts_surplus_rows, qualifier: count, threshold: { must_be_less_than_or_equal: 3 } }
      - duplicate:
          name: code_percent_of_non_null
          qualifier: percent
          threshold: { metric: percent, must_be_less_than_or_equal: 4 }
      - duplicate:
          name: code_duplicates_filter
          qualifier: filter
          filter: channel = 'store'
          threshold: { level: warn, must_be: 0 }
  - name: status
    valid_values: [open, paid, won't ship]
    checks:
      - invalid: { name: status_invalid }
      - invalid:
          name: status_invalid_percent
          qualifier: percent
          threshold: { metric: percent, must_be_less_than_or_equal: 4 }
      - invalid:
          name: status_invalid_percent_filter
          qualifier: filter
          filter: channel = 'web'
          threshold: { metric: percent, must_be_less_than_or_equal: 6 }
      - invalid: { name: status_missing_is_not_invalid, qualifier: missing, missing_values: [N/A] }
      - missing: { name: status_missing_values, missing_values: [N/A] }
  - name: priority
    checks:
      - invalid: { name: priority_invalid, valid_values: [1, 2, 3] }
      - invalid:
          name: priority_invalid_values
          qualifier: listed
          invalid_values: [0, 9]
          threshold: { must_be_less_than: 5 }
  - name: sku
    checks:
      - invalid: { name: sku_regex, valid_format: { name: SKU, regex: "[A-Z]{3}-[0-9]+" } }
      - invalid: { name: sku_length, qualifier: length, valid_min_length: 8, valid_max_length: 13 }
      # One row of `outside` breaks both keys, and counts once.
      - invalid:
          name: sku_several_keys
          qualifier: several
          valid_format: { name: SKU, regex: "[A-Z]{3}-[0-9]+" }
          valid_min_length: 8
          threshold: { must_be_less_than_or_equal: 5 }
  - name: email
    checks:
      - missing: { name: email_missing_strict, threshold: { must_be_less_than: 20 } }
      - missing: { name: email_warn, qualifier: warn, threshold: { level: warn, must_be_less_than_or_equal: 20 } }
      - missing:
          name: email_missing_percent
          qualifier: percent
          threshold: { metric: percent, must_be_less_than_or_equal: 20 }
      - missing: { name: email_missing_percent_zero, qualifier: zero, threshold: { metric: percent, must_be: 0 } }
      - missing:
          name: email_missing_values
          qualifier: values
          missing_values: [N/A]
          threshold: { must_be_less_than_or_equal: 24 }
  - name: quantity
    checks:
      - invalid: { name: quantity_range, valid_min: 1, valid_max: 100 }
      - aggregate: { name: quantity_minimum, function: min, threshold: { must_be_greater_than: 1 } }
      - aggregate:
          name: quantity_mean_ignores_validity
          qualifier: valid
          function: avg
          valid_min: 1
          valid_max: 100
          threshold: { must_be_between: { greater_than_or_equal: 6, less_than_or_equal: 7 } }
  - name: amount
    checks:
      - aggregate:
          name: amount_mean
          function: avg
          threshold: { must_be_between: { greater_than_or_equal: 45, less_than_or_equal: 55 } }
      - aggregate: { name: amount_mean_strict, qualifier: strict, function: avg, threshold: { must_be_less_than: 55 } }
      - aggregate:
          name: amount_sum
          qualifier: sum
          function: sum
          threshold: { must_be_greater_than_or_equal: 4950 }
  - name: weight
    data_type: integer
  - name: note
