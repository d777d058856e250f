"""A checkpoint's safetensors files, and a name for the weights in them."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ._errors import InvalidError

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_MOST_SAMPLES, _SAMPLE_BYTES = 1024, 256


def files_of(model: str, revision: str | None = None, cache: str | None = None) -> list[str]:
    """Of a folder, or of a hub's model, which is downloaded if need be."""
    from transformers.utils import cached_file

    def find(name: str) -> str | None:
        options = {"revision": revision, "cache_dir": cache}
        found = cached_file(model, name, _raise_exceptions_for_missing_entries=False, **options)
        return None if found is None else str(found)

    names = [_SINGLE]
    if not find(_SINGLE) and (index := find(_INDEX)):
        names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    files = [find(name) for name in names]
    if None in files:
        raise InvalidError(
            f"a pool needs safetensors, but {model} lacks {names[files.index(None)]}"
        )
    return [file for file in files if file]


def fingerprint(kind: str, files: Iterable[str]) -> str:
    """Equal for equal weights, wherever they lie and however they are cut into files.

    It hashes every tensor's name and shape, and the first bytes of about 1,000 of them. That tells
    a fine-tune from its base, but it is no checksum.
    """
    tensors: dict[str, tuple[Any, str, int]] = {}
    for file in files:
        with open(file, "rb") as opened:
            size = int.from_bytes(opened.read(8), "little")
            header = json.loads(opened.read(min(size, os.path.getsize(file))))
        header.pop("__metadata__", None)
        tensors |= {name: (about, file, 8 + size) for name, about in header.items()}
    digest, step = hashlib.sha256(), len(tensors) // _MOST_SAMPLES + 1
    for name, (about, file, start) in sorted(tensors.items()):
        digest.update(json.dumps([name, about["dtype"], about["shape"]]).encode())
        first, end = about["data_offsets"]
        # By chance and not by turns, which could fall in step with the names and skip one kind.
        if zlib.crc32(name.encode()) % step == 0:
            with open(file, "rb", buffering=0) as opened:
                digest.update(
                    os.pread(opened.fileno(), min(end - first, _SAMPLE_BYTES), start + first)
                )
    return f"{kind}@{digest.hexdigest()[:16]}"
