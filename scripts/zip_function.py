"""zip_function.py BINARY ZIP LEVEL: packs a binary as Lambda's `bootstrap`."""

import stat
import sys
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo


def zip_function(binary: Path, archive: Path, level: int) -> None:
    # The entry has no date, so the same binary gives the same zip and is not deployed again.
    entry = ZipInfo("bootstrap")
    entry.external_attr = (stat.S_IFREG | 0o755) << 16
    archive.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = archive.with_suffix(".tmp")
    with ZipFile(temporary_file, "w") as zipped:
        zipped.writestr(entry, binary.read_bytes(), ZIP_DEFLATED, level)
    temporary_file.replace(archive)


if __name__ == "__main__":
    zip_function(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
