"""Download a public dataset's files, and check each against its SHA-256."""

import hashlib
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Files:
    """The files of one version of a dataset.

    Attributes:
        title: What errors call the dataset, such as "MoNLI at commit 5bf388a".
        url: The address of the folder that holds the files.
        sha256: The checksum of each file, by its name.
    """

    title: str
    url: str
    sha256: Mapping[str, str]

    def locate(self, data: Path | None, out: Path) -> Path:
        """The folder to read: a recipe's `--data` if given, or else a download in `out`/data."""
        if data is not None:
            return data
        self.download(out / "data")
        return out / "data"

    def download(self, folder: Path) -> None:
        """Fetch the files that `folder` lacks. Each is kept only once its checksum is right."""
        folder.mkdir(parents=True, exist_ok=True)
        for name in self.sha256:
            if (folder / name).exists():
                continue
            url = f"{self.url}/{name}"
            try:
                with urllib.request.urlopen(url, timeout=30) as response:
                    content = response.read()
            except OSError as error:
                raise SystemExit(
                    f"Could not download {url}: {error}. Pass a local copy with --data DIR."
                ) from None
            partial = folder / f"{name}.partial"
            partial.write_bytes(self._checked(name, content, url))
            partial.replace(folder / name)

    def read(self, folder: Path, name: str) -> bytes:
        """The content of one file in `folder`, once its checksum is known to be right."""
        path = folder / name
        if not path.is_file():
            raise SystemExit(f"{folder} has no {name}. It needs {', '.join(self.sha256)}.")
        return self._checked(name, path.read_bytes(), path)

    def _checked(self, name: str, content: bytes, origin: object) -> bytes:
        checksum = hashlib.sha256(content).hexdigest()
        # Git on Windows may have rewritten a local copy's line ends.
        with_unix_line_ends = hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
        if self.sha256[name] not in (checksum, with_unix_line_ends):
            raise SystemExit(
                f"{origin} has SHA-256 {checksum}, not {self.sha256[name]}. It is not the "
                f"{name} of {self.title}."
            )
        return content
