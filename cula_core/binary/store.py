"""A directory of files that many processes fill at once, and of which none is ever read half written.

An entry is one line of JSON, then its payload. The line holds the format's version, and a digest of the key and
the payload, so an entry that is cut short, altered or under another's name counts as missing.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

VERSION = 1


@dataclass(frozen=True)
class Entry:
    directory: Path
    key: str

    @property
    def path(self) -> Path:
        return self.directory / f"{self.key}.kernel"

    def read(self) -> bytes | None:
        """The payload, if there is a whole one."""
        try:
            header, _, payload = self.path.read_bytes().partition(b"\n")
        except OSError:
            return None
        return payload if header == self._header(payload) else None

    def write(self, payload: bytes) -> None:
        """Raises `OSError` if the directory cannot take it."""
        draft = self.directory / f"{self.key}.{uuid4().hex}.part"
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(self._header(payload) + b"\n" + payload)
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def turn(self, patience: float = 300) -> Iterator[None]:
        """Wait for whoever is making this entry. The lock only saves work, so without it the block runs anyway."""
        with ExitStack() as stack:
            with suppress(OSError):  # a timeout is one too
                self.directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.directory / f"{self.key}.lock", timeout=patience))
                for abandoned in self.directory.glob(f"{self.key}.*.part"):
                    abandoned.unlink()
            yield

    def _header(self, payload: bytes) -> bytes:
        digest = hashlib.sha256(self.key.encode() + payload).hexdigest()
        return json.dumps({"version": VERSION, "sha256": digest}).encode()
