"""A Databricks workspace. Tenants are identified by their credentials."""
