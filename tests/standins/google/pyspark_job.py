"""Runs a batch's main file on a local Spark."""

import atexit
import os
import subprocess
import sys
import tempfile
import threading

from ..settings import PySpark
from ..tenant import Batch, Tenant

LOCAL_SPARK = {
    "SPARK_LOCAL_IP": "127.0.0.1",
    "SPARK_LOCAL_HOSTNAME": "localhost",
    "PYSPARK_PYTHON": sys.executable,
    "PYSPARK_SUBMIT_ARGS": "--master local[1] --conf spark.ui.enabled=false --conf spark.sql.shuffle.partitions=1"
    " --driver-java-options -XX:TieredStopAtLevel=1 pyspark-shell",
}


def start_job(tenant: Tenant, batch: Batch, settings: PySpark) -> None:
    job = batch.body["pysparkBatch"]
    main = job["mainPythonFileUri"]
    if main not in settings.files:
        batch.progress.finish("FAILED", f"File not found: {main}")
        return
    directory = tempfile.TemporaryDirectory(prefix="standins-batch-")
    process = subprocess.Popen(
        [sys.executable, settings.files[main], *(settings.files.get(arg, arg) for arg in job.get("args", []))],
        cwd=directory.name,
        env=os.environ | LOCAL_SPARK | settings.env,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    batch.stop = process.terminate
    atexit.register(process.terminate)

    def wait_for_exit() -> None:
        with directory:
            _, errors = process.communicate()
        with tenant.lock:
            if process.returncode == 0:
                batch.progress.finish()
            elif not batch.progress.cancel_requested:
                print(errors, file=sys.stderr, flush=True)
                last_line = errors.strip().rpartition("\n")[2]
                batch.progress.finish("FAILED", f"Job failed with message [{last_line}]")

    threading.Thread(target=wait_for_exit, daemon=True).start()
