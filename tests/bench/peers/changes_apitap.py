"""Usage: changes_apitap.py URL TABLE ICEBERG_URL"""

import sys

import apitap  # type: ignore[import-not-found]

url, table, destination = sys.argv[1:]
apitap.transfer(url, destination, table=f"public.{table}", mode="log_based")
