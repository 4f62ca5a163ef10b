packages:
  - { package: dbt-labs/dbt_utils, version: 1.3.3 }
  - { package: metaplane/dbt_expectations, version: 0.10.8 }
