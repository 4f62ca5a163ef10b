"""Creates the stack's three Iceberg catalogs, which Trino has mounted and tests share by namespace."""

from stack.aws import Aws
from stack.environment import ACCESS_KEY, ACCOUNT, REGION
from standins.client import Tenant

FAKE_WAREHOUSE = "shared"
# ministack routes every path that starts with /iceberg to its catalogs, so no bucket name can start with that word.
FAKE_BUCKET = "rest-catalog"
GLUE_BUCKET = "glue-catalog"
TABLE_BUCKET = "table-bucket"
TABLE_BUCKET_ARN = f"arn:aws:s3tables:{REGION}:{ACCOUNT}:bucket/{TABLE_BUCKET}"


def build_ministack_settings(aws_url: str, warehouse: str = ACCOUNT) -> dict[str, str]:
    """The settings of a reader of Glue, or of S3 Tables if `warehouse` is the ARN of a table bucket."""
    # ministack ignores the token, but DuckDB needs one.
    return {"url": f"{aws_url}/iceberg", "token": ACCESS_KEY, "warehouse": warehouse, "s3_endpoint": aws_url}


def create_catalogs(aws_url: str, fakes_url: str) -> dict[str, dict[str, str]]:
    """Returns the `iceberg` setting of stack.json. It keeps whatever exists."""
    aws, tenant = Aws(aws_url), Tenant(fakes_url, "iceberg-readers")
    fake_location, glue_location = (f"s3://{aws.create_bucket(name)}/warehouse/" for name in (FAKE_BUCKET, GLUE_BUCKET))
    tenant.create_warehouse(FAKE_WAREHOUSE, location=fake_location, s3_endpoint=aws_url)
    s3tables = aws.create_client("s3tables")
    if not s3tables.list_table_buckets(prefix=TABLE_BUCKET)["tableBuckets"]:
        s3tables.create_table_bucket(name=TABLE_BUCKET)
    fake = tenant.addresses["iceberg"]
    catalogs = {
        "rest": {"url": fake["url"], "token": fake["token"], "warehouse": FAKE_WAREHOUSE, "location": fake_location},
        "glue": build_ministack_settings(aws_url) | {"location": glue_location},
        "s3tables": build_ministack_settings(aws_url, TABLE_BUCKET_ARN),
    }
    return {
        kind: catalog | {"s3_endpoint": aws_url, "trino_catalog": f"iceberg_{kind}"}
        for kind, catalog in catalogs.items()
    }
