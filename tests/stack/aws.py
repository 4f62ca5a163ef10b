"""Clients for the AWS emulator, with helpers for the most common calls."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import boto3
import botocore.session
from botocore.config import Config

from stack.environment import ACCESS_KEY, REGION


class Aws:
    def __init__(self, url: str, ca_file: Path | None = None) -> None:
        self.url = url
        self.ca_file = ca_file
        # Without its profile and files, a session cannot pick up the developer's settings.
        unset = (None, None, None, None)
        isolated_session = botocore.session.Session({"profile": unset, "config_file": unset, "credentials_file": unset})
        isolated_session.set_config_variable("config_file", "/dev/null")
        isolated_session.set_config_variable("credentials_file", "/dev/null")
        self._session = boto3.Session(ACCESS_KEY, ACCESS_KEY, region_name=REGION, botocore_session=isolated_session)

    def create_client(self, service: str) -> Any:
        # A retried Invoke would run a function twice.
        config = Config(s3={"addressing_style": "path"}, read_timeout=900, retries={"max_attempts": 0}, proxies={})
        verify = str(self.ca_file) if self.ca_file else None
        return self._session.client(service, endpoint_url=self.url, config=config, verify=verify)

    @cached_property
    def s3(self) -> Any:
        return self.create_client("s3")

    @cached_property
    def stepfunctions(self) -> Any:
        return self.create_client("stepfunctions")

    def put_secret(self, name: str, value: object) -> str:
        """Creates or replaces a secret, from text or from anything that has a JSON form. Returns its name."""
        secrets, text = self.create_client("secretsmanager"), value if isinstance(value, str) else json.dumps(value)
        try:
            secrets.create_secret(Name=name, SecretString=text)
        except secrets.exceptions.ResourceExistsException:
            secrets.put_secret_value(SecretId=name, SecretString=text)
        return name

    def create_bucket(self, name: str) -> str:
        self.s3.create_bucket(Bucket=name)
        return name

    def list_objects(self, bucket: str, prefix: str = "") -> dict[str, int]:
        """The size of each object, by key."""
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return {item["Key"]: item["Size"] for page in pages for item in page.get("Contents", [])}

    def read_object(self, bucket: str, key: str) -> bytes:
        return bytes(self.s3.get_object(Bucket=bucket, Key=key)["Body"].read())

    def invoke_function(self, function: str, event: object) -> Any:
        """Returns the function's JSON response. Raises RuntimeError if the invocation fails."""
        response = self.create_client("lambda").invoke(FunctionName=function, Payload=json.dumps(event))
        payload = response["Payload"].read().decode()
        if "FunctionError" in response:
            raise RuntimeError(f"{function} failed: {payload}")
        return json.loads(payload or "null")

    def read_logs(self, function: str) -> list[str]:
        events = (
            self.create_client("logs")
            .get_paginator("filter_log_events")
            .paginate(logGroupName=f"/aws/lambda/{function}")
        )
        return [event["message"] for page in events for event in page["events"]]
