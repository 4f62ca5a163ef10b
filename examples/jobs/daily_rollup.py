"""The Dataproc batch of `daily_rollup`: totals one day's events by kind.

On Dataproc it reads BigQuery and writes to Cloud Storage. A local Spark has neither connector, so ROLLUP_SOURCE can
name a Parquet file to read instead, and ROLLUP_TARGET a directory to write to.
"""

import argparse
import os
import sys
from datetime import date

from pyspark.sql import DataFrame, SparkSession, functions

TABLE = "analytics.source_events"
TARGET = "gs://my-bucket/rollups"


def read_events(spark: SparkSession) -> DataFrame:
    file = os.environ.get("ROLLUP_SOURCE")
    return spark.read.parquet(file) if file else spark.read.format("bigquery").load(TABLE)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--date", type=date.fromisoformat, required=True)
    day = parser.parse_args().date

    spark = SparkSession.builder.appName(f"daily_rollup {day}").getOrCreate()
    events = read_events(spark).where(functions.col("event_date") == functions.lit(day))
    if null_amount_count := events.where(functions.col("amount").isNull()).count():
        sys.exit(f"{null_amount_count} events of {day} have no amount")

    rollup = events.groupBy("kind").agg(
        functions.count("*").alias("events"),
        functions.count_distinct("customer_id").alias("customers"),
        functions.sum("amount").alias("amount"),
    )
    # Overwriting one day's directory makes the job idempotent.
    rollup.write.mode("overwrite").parquet(f"{os.environ.get('ROLLUP_TARGET', TARGET)}/dt={day}")


if __name__ == "__main__":
    main()
