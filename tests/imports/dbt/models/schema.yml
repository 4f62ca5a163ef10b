version: 2
sources:
  - name: shop
    schema: public
    tables:
      - name: customers
      - name: orders
        data_tests:
          - dbt_utils.unique_combination_of_columns:
              name: slot_combination
              arguments: { combination_of_columns: [warehouse, slot] }
          - dbt_utils.unique_combination_of_columns:
              name: slot_combination_tolerance
              arguments: { combination_of_columns: [warehouse, slot] }
              config: { warn_if: ">1", error_if: ">3" }
          - dbt_expectations.expect_compound_columns_to_be_unique:
              name: slot_compound
              arguments: { column_list: [warehouse, slot] }
          - dbt_expectations.expect_compound_columns_to_be_unique:
              name: slot_compound_ignoring_any_null
              arguments: { column_list: [warehouse, slot], ignore_row_if: any_value_is_missing }
          - dbt_utils.expression_is_true:
              name: refund_expression
              arguments: { expression: refunded <= amount }
          - dbt_utils.expression_is_true:
              name: refund_expression_where
              arguments: { expression: refunded <= amount or status = 'open' }
              config: { where: "channel = 'web'", error_if: ">3" }
          - dbt_expectations.expect_column_pair_values_A_to_be_greater_than_B:
              name: refund_pair
              arguments: { column_A: amount, column_B: refunded }
          - dbt_expectations.expect_column_pair_values_A_to_be_greater_than_B:
              name: refund_pair_or_equal
              arguments: { column_A: amount, column_B: refunded, or_equal: true }
          - dbt_expectations.expect_table_row_count_to_be_between:
              name: row_count_between
              arguments: { min_value: 90, max_value: 100 }
          - dbt_expectations.expect_table_row_count_to_be_between:
              name: row_count_strict_condition
              arguments: { min_value: 45, strictly: true, row_condition: "channel = 'web'" }
          - dbt_utils.recency:
              name: created_recency
              arguments: { field: created_at, datepart: hour, interval: 6 }
          - dbt_utils.recency:
              name: shipped_recency_in_days
              arguments: { field: shipped_on, datepart: day, interval: 1, ignore_time_component: true }
        columns:
          - name: id
            data_tests:
              - unique: { name: id_unique }
              - not_null: { name: id_not_null }
          - name: code
            data_tests:
              - unique: { name: code_unique }
              - unique:
                  name: code_unique_error_if
                  config: { error_if: ">2" }
              - unique:
                  name: code_unique_where
                  config: { where: "channel = 'store'", severity: warn }
              - dbt_expectations.expect_column_values_to_be_unique:
                  name: code_expect_unique
                  config: { warn_if: ">2", error_if: ">=10" }
          - name: email
            data_tests:
              - not_null:
                  name: email_warn_if_error_if
                  config: { warn_if: ">1", error_if: ">20" }
              - not_null:
                  name: email_warn_ignores_error_if
                  config: { severity: warn, warn_if: ">=21", error_if: ">1" }
              - not_null:
                  name: email_limit_caps_count
                  config: { limit: 20, error_if: ">20" }
              - not_null:
                  name: email_config_in_arguments
                  arguments: { config: { severity: warn } }
              - dbt_expectations.expect_column_values_to_not_be_null:
                  name: email_not_null_condition
                  arguments: { row_condition: "channel = 'store'" }
              - dbt_utils.not_null_proportion:
                  name: email_proportion
                  arguments: { at_least: 0.8 }
              - dbt_utils.not_empty_string: { name: email_not_blank }
              - dbt_utils.not_empty_string:
                  name: email_not_empty
                  arguments: { trim_whitespace: false }
          - name: status
            data_tests:
              # dbt does not escape the values that it quotes.
              - accepted_values:
                  name: status_accepted
                  arguments: { values: [open, paid, "won''t ship"] }
              - accepted_values:
                  name: status_counts_distinct_values
                  arguments: { values: [open, paid, "won''t ship"] }
                  config: { error_if: ">2" }
              - dbt_expectations.expect_column_values_to_be_in_set:
                  name: status_in_set
                  arguments: { value_set: [open, paid, "won''t ship"] }
                  config: { error_if: ">24" }
              - dbt_utils.not_accepted_values:
                  name: status_not_accepted
                  arguments: { values: [lost, void, held] }
                  config: { error_if: ">2" }
          - name: priority
            data_tests:
              - accepted_values:
                  name: priority_quoted
                  arguments: { values: [1, 2, 3] }
              - accepted_values:
                  name: priority_unquoted
                  arguments: { values: [1, 2, 3], quote: false }
          - name: region
            data_tests:
              - dbt_expectations.expect_column_values_to_be_in_set:
                  name: region_in_set_rejects_null
                  arguments: { value_set: ["'north'", "'south'"], quote_values: false }
          - name: customer_id
            data_tests:
              - relationships:
                  name: customer_exists
                  arguments: { to: "source('shop', 'customers')", field: id }
              - relationships:
                  name: customer_counts_rows
                  arguments: { to: "source('shop', 'customers')", field: id }
                  config: { error_if: ">4" }
              - dbt_utils.relationships_where:
                  name: customer_exists_where
                  arguments: { to: "source('shop', 'customers')", field: id, from_condition: "channel = 'web'" }
                  config: { error_if: ">3" }
          - name: sku
            data_tests:
              - dbt_expectations.expect_column_values_to_match_regex:
                  name: sku_regex_rejects_null
                  arguments: { regex: "[A-Z]{3}-[0-9]+" }
              - dbt_expectations.expect_column_values_to_match_regex:
                  name: sku_regex_ignoring_case
                  arguments: { regex: "[A-Z]{3}-[0-9]+", flags: i, row_condition: sku is not null }
              - dbt_expectations.expect_column_value_lengths_to_be_between:
                  name: sku_length
                  arguments: { min_value: 8, max_value: 13 }
          - name: quantity
            data_tests:
              - dbt_utils.accepted_range:
                  name: quantity_range
                  arguments: { min_value: 1, max_value: 100 }
              - dbt_utils.accepted_range:
                  name: quantity_range_exclusive
                  arguments: { min_value: 1, max_value: 100, inclusive: false }
              - dbt_expectations.expect_column_values_to_be_between:
                  name: quantity_between
                  arguments: { min_value: 1, max_value: 100 }
                  config: { error_if: ">4" }
              - dbt_expectations.expect_column_values_to_be_between:
                  name: quantity_between_strictly
                  arguments: { min_value: 1, strictly: true }
              - dbt_utils.expression_is_true:
                  name: quantity_expression_suffix
                  arguments: { expression: ">= 1" }
          - name: refunded
            data_tests:
              - dbt_utils.accepted_range:
                  name: refunded_range_of_expression
                  arguments: { min_value: 0, max_value: amount }
          - name: amount
            data_tests:
              - dbt_expectations.expect_column_mean_to_be_between:
                  name: amount_mean
                  arguments: { min_value: 45, max_value: 55 }
              - dbt_expectations.expect_column_mean_to_be_between:
                  name: amount_mean_strictly
                  arguments: { min_value: 45, max_value: 55, strictly: true }
          - name: note
            data_tests:
              - dbt_expectations.expect_column_to_exist: { name: note_exists }
