checks for orders:
  - row_count between 90 and 100: { name: row_count_between }
  - row_count between (90 and 100: { name: row_count_excluding_lower_end }
  - row_count > 45: { name: row_count_filter, filter: channel = 'web' }
  - row_count:
      name: row_count_not_between
      warn: when not between 91 and 100
      fail: when < 90

  - missing_count(id) = 0: { name: id_missing }
  - missing_count(email) < 20: { name: email_missing_strict }
  - missing_count(email) <= 20: { name: email_missing_inclusive }
  - missing_count(email) < 21%: { name: email_percent_sign_on_count }
  - missing_percent(email) <= 20%: { name: email_missing_percent }
  - missing_percent(email) = 0: { name: email_missing_percent_rounded }
  - missing_percent(email) <= 20: { name: email_missing_percent_filter, filter: channel = 'web' }
  - missing_count(email) <= 24: { name: email_missing_values, missing values: [N/A] }
  - missing_count(status) = 0: { name: status_missing_values, missing values: [N/A] }
  - missing_count(email):
      name: email_fail_wins
      warn: when > 0
      fail: when > 20
  - missing_count(email):
      name: email_warn_only
      warn: when >= 21

  - duplicate_count(id) = 0: { name: id_duplicates }
  - duplicate_count(code) = 0: { name: code_duplicates }
  - duplicate_count(code) <= 2: { name: code_counts_keys }
  - duplicate_percent(code) <= 2%: { name: code_percent_of_all_rows }
  - duplicate_count(code) <= 1: { name: code_duplicates_filter, filter: channel = 'web' }
  - duplicate_count(warehouse, slot) = 0: { name: slot_duplicates }
  - duplicate_count(warehouse, slot) <= 2: { name: slot_counts_keys }

  # Soda 3 does not escape the values that it quotes.
  - invalid_count(status) = 0:
      name: status_invalid
      valid values: [open, paid, "won''t ship"]
  - invalid_count(status) = 0:
      name: status_missing_is_not_invalid
      valid values: [open, paid, "won''t ship"]
      missing values: [N/A]
  - invalid_percent(status) <= 4%:
      name: status_invalid_percent
      valid values: [open, paid, "won''t ship"]
  - invalid_percent(status) <= 6%:
      name: status_invalid_percent_filter
      valid values: [open, paid, "won''t ship"]
      filter: channel = 'web'
  - invalid_count(status) <= 4: { name: status_invalid_values, invalid values: [lost, void, held] }
  - invalid_count(priority) = 0: { name: priority_invalid, valid values: [1, 2, 3] }
  - invalid_count(sku) = 0: { name: sku_regex, valid regex: "[A-Z]{3}-[0-9]+" }
  - invalid_count(sku) = 0: { name: sku_length, valid min length: 8, valid max length: 13 }
  # One row of `outside` breaks both keys, and counts once.
  - invalid_count(sku) <= 5: { name: sku_several_keys, valid regex: "[A-Z]{3}-[0-9]+", valid min length: 8 }
  - invalid_count(quantity) = 0: { name: quantity_range, valid min: 1, valid max: 100 }
  - invalid_count(quantity) <= 4: { name: quantity_range_tolerance, valid min: 1, valid max: 100 }

  - avg(amount) between 45 and 55: { name: amount_mean }
  - avg(amount) < 55: { name: amount_mean_strict }
  - avg(quantity) between 6 and 7: { name: quantity_mean_of_valid_rows, valid min: 1, valid max: 100 }
  - min(quantity) > 1: { name: quantity_minimum }
  - max(quantity) <= 100: { name: quantity_maximum }
  - sum(amount) >= 4950: { name: amount_sum }
  - max_length(sku) <= 13: { name: sku_maximum_length }
  - refund_share between 0 and 0.12: { name: refund_metric, refund_share expression: sum(refunded) / sum(amount) }
  - failed rows: { name: refund_condition, fail condition: refunded > amount }

  - values in (customer_id) must exist in customers (id): { name: customer_exists }
  - values in (customer_id, region) must exist in customers (id, region): { name: customer_region_exists }

  - freshness(created_at) < 6h: { name: created_freshness }
  - freshness(created_at):
      name: created_freshness_levels
      warn: when > 2h
      fail: when > 1d12h
  - freshness(shipped_on) < 1d: { name: shipped_from_end_of_day }

  - schema:
      name: required_columns
      warn: { when required column missing: [id, note] }
  - schema:
      name: column_types
      fail: { when wrong column type: { weight: integer, code: text } }
