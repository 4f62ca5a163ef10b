"""MinIO as S3: the AWS emulator is too slow to measure against."""

import secrets
from pathlib import Path

import boto3
from botocore.config import Config

from stack import environment, paths, web
from stack.deployment import generate_unique_name
from stack.processes import HOST, Server, find_free_port


class Minio:
    def __init__(self, server: Server) -> None:
        self.port = find_free_port()
        self.url = f"http://{HOST}:{self.port}"
        self._user, self._password = "bench", secrets.token_hex(12)
        settings = {
            "MINIO_ROOT_USER": self._user,
            "MINIO_ROOT_PASSWORD": self._password,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        address = f"--address={HOST}:{self.port}"
        server.start(
            [paths.TOOLS / "minio/bin/minio", "server", address, server.directory / "data"], self._is_ready, settings
        )
        session = boto3.Session(self._user, self._password, region_name=environment.REGION)
        config = Config(s3={"addressing_style": "path"}, proxies={})
        self.client = session.client("s3", endpoint_url=self.url, config=config)

    def build_env(self, endpoint: str) -> dict[str, str]:
        """The environment of a process that reaches it at `endpoint`."""
        keys = {"AWS_ACCESS_KEY_ID": self._user, "AWS_SECRET_ACCESS_KEY": self._password}
        return environment.build_aws_settings(endpoint) | keys

    def format_duckdb_secret(self) -> str:
        """The options of DuckDB's CREATE SECRET for it."""
        return (
            f"type s3, key_id '{self._user}', secret '{self._password}', region '{environment.REGION}', "
            f"endpoint '{HOST}:{self.port}', url_style 'path', use_ssl false"
        )

    def create_bucket(self, name: str | None = None) -> str:
        name = name or generate_unique_name("bench")
        self.client.create_bucket(Bucket=name)
        return name

    def download_objects(self, bucket: str, prefix: str, directory: Path) -> list[Path]:
        """Downloads the objects under `prefix` into `directory`, except the `_SUCCESS` markers."""
        keys = [key for key in self._list_keys(bucket, prefix) if Path(key).name != "_SUCCESS"]
        files = [directory / f"{index}-{Path(key).name}" for index, key in enumerate(keys)]
        for key, file in zip(keys, files, strict=True):
            self.client.download_file(bucket, key, str(file))
        return files

    def empty_bucket(self, bucket: str) -> None:
        for key in self._list_keys(bucket, ""):
            self.client.delete_object(Bucket=bucket, Key=key)

    def _list_keys(self, bucket: str, prefix: str) -> list[str]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def _is_ready(self) -> bool:
        try:
            web.request_bytes("GET", f"{self.url}/minio/health/cluster")
        except OSError, RuntimeError:
            return False
        return True
