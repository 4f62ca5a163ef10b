"""Checks in the formats of dbt, Soda and Great Expectations, and the verdicts that those tools gave on Postgres."""
