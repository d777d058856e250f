"""Names for groups that serve a model."""

import re

STEM_BYTES = 64

# A snapshot in Hugging Face's cache is named by a hash, and its grandparent by the model.
_SNAPSHOT = re.compile(r"(?:^|/)models--(?:[^/]*?--)?([^/]+)/snapshots/[^/]+/*$")


def stem(model: str, most_bytes: int = STEM_BYTES) -> str:
    """The last part of a model's name or path, in bytes that need no shell quoting."""
    snapshot = _SNAPSHOT.search(model)
    parts = [snapshot[1]] if snapshot else model.split("/")
    for part in reversed(parts):
        # A leading dash would read as a flag to expertctl.
        plain = re.sub(r"[^\w.+@-]+", "-", part).lstrip("-.")
        if cut := plain.encode()[:most_bytes].decode(errors="ignore").rstrip("-."):
            return cut
    return "model"
