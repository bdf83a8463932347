"""A directory of files that many processes fill at once, and of which none is ever read half written.

An entry is one line of JSON, then its payload. The line holds the format's version, and a digest of the key and
the payload, so an entry that is cut short, altered or under another's name counts as missing. A read renews the
entry's time, so that `trim` removes what was used longest ago.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

VERSION = 1

_OURS = re.compile(r"(.+-[\da-f]{32})\.(kernel|lock|[\da-f]{32}\.part)")
_ABANDONED_SECONDS = 24 * 3600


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
        if header != self._header(payload):
            return None
        with suppress(OSError):
            os.utime(self.path)
        return payload

    def write(self, payload: bytes) -> None:
        """Raises `OSError` if the directory cannot take it."""
        draft = self.directory / f"{self.key}.{uuid4().hex}.part"
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(self._header(payload) + b"\n" + payload)
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def trim(self, limit: int) -> None:
        """Remove other entries until the directory's take at most `limit` bytes, and what dead writers left."""
        entries, now = [], time.time()
        for file in list(os.scandir(self.directory)):
            if name := _OURS.fullmatch(file.name):
                with suppress(OSError):  # another process may be trimming too
                    status = file.stat()
                    if name[2] == "kernel":
                        entries.append((name[1] == self.key, status.st_mtime, status.st_size, Path(file)))
                    elif now - status.st_mtime > _ABANDONED_SECONDS:
                        Path(file).unlink()
        excess = sum(size for _, _, size, _ in entries) - limit
        for is_this, _, size, path in sorted(entries):
            if excess > 0 and not is_this:
                with suppress(OSError):
                    path.unlink(missing_ok=True)
                    excess -= size
                    path.with_suffix(".lock").unlink()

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
