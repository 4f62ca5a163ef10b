"""Temporary keys: a certificate authority, a loopback certificate, and a Google service account."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

GCP_PROJECT = "my-project"


@dataclass(frozen=True)
class Credentials:
    directory: Path

    @property
    def ca(self) -> Path:
        return self.directory / "ca.pem"

    @property
    def server_cert(self) -> Path:
        return self.directory / "server.pem"

    @property
    def server_key(self) -> Path:
        return self.directory / "server.key"

    @property
    def gcp_key(self) -> Path:
        return self.directory / "service-account.json"

    def create(self) -> None:
        self.directory.mkdir(parents=True)
        self._create_certificate(
            "ca", "Lakegate test CA", ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"]
        )
        server_extensions = [
            "basicConstraints=critical,CA:FALSE",
            "extendedKeyUsage=serverAuth",
            "subjectAltName=DNS:localhost,IP:127.0.0.1",
        ]
        self._create_certificate("server", "localhost", server_extensions, "-CA", "ca.pem", "-CAkey", "ca.key")
        account = {
            "type": "service_account",
            "project_id": GCP_PROJECT,
            "private_key_id": "test-key",
            "private_key": generate_rsa_key(),
            "client_email": f"lakegate@{GCP_PROJECT}.iam.gserviceaccount.com",
            "client_id": "1",
        }
        self.gcp_key.write_text(json.dumps(account, indent=2))

    def _create_certificate(self, name: str, subject: str, extensions: list[str], *signer: str) -> None:
        run_openssl(
            *("req", "-x509", "-newkey", "rsa:2048", "-noenc", "-days", "90", "-subj", f"/CN={subject}"),
            *("-keyout", f"{name}.key", "-out", f"{name}.pem", *signer),
            *(f"-addext={extension}" for extension in extensions),
            cwd=self.directory,
        )


def generate_rsa_key() -> str:
    return run_openssl("genpkey", "-algorithm", "RSA", "-pkeyopt", "rsa_keygen_bits:2048")


def run_openssl(*arguments: str, stdin: str = "", cwd: Path | None = None) -> str:
    result = subprocess.run(["openssl", *arguments], input=stdin, cwd=cwd, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"openssl {arguments[0]} failed: {result.stderr}")
    return result.stdout
