"""The record stream on disk, as JSON Lines."""

import json
import os
import time
from pathlib import Path

from paceline._protocol.jsonable import jsonable
from paceline._protocol.records import Record

FORMAT = 1
MAX_BYTES = 32 * 2**20


class RecordLog:
    """Appends to `records.jsonl`. A full file becomes `records.1.jsonl`, replacing the last."""

    def __init__(self, folder: Path, max_bytes: int = MAX_BYTES) -> None:
        self.path = folder / "records.jsonl"
        self._max_bytes = max_bytes
        self._fd: int | None = None
        self._size_bytes = 0

    def write(self, record: Record) -> None:
        """Raises `OSError` if the record was not written. A later one may be."""
        fields = {"time": round(time.time(), 3), **jsonable(record)}
        try:
            if self._fd is not None and self._size_bytes > self._max_bytes:
                self.close()
                self.path.replace(self.path.with_name("records.1.jsonl"))
            if self._fd is None:
                self._open()
            self._append(json.dumps(fields) + "\n")
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _open(self) -> None:
        self._fd = os.open(self.path, os.O_CREAT | os.O_APPEND | os.O_RDWR, 0o644)
        self._size_bytes = os.fstat(self._fd).st_size
        if self._size_bytes == 0:
            self._append(json.dumps({"type": "format", "version": FORMAT}) + "\n")
        elif os.pread(self._fd, 1, self._size_bytes - 1) != b"\n":
            self._append("\n")  # A torn last line must not take the next one with it.

    def _append(self, text: str) -> None:
        assert self._fd is not None
        data = text.encode()
        while data:
            written = os.write(self._fd, data)
            self._size_bytes += written
            data = data[written:]
