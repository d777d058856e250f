"""Names for groups that serve a model."""

import re
import secrets

STEM_BYTES = 39  # With the longest tenant's name before it, and a group's purpose after it.

# A snapshot in Hugging Face's cache is named by a hash, and its grandparent by the model.
_SNAPSHOT = re.compile(r"(?:^|/)models--(?:[^/]*?--)?([^/]+)/snapshots/[^/]+/*$")


def stem(model: str) -> str:
    """The last part of a model's name or path, in bytes that need no shell quoting."""
    snapshot = _SNAPSHOT.search(model)
    parts = [snapshot[1]] if snapshot else model.split("/")
    for part in reversed(parts):
        # A leading dash would read as a flag to expertctl.
        plain = re.sub(r"[^\w.+@-]+", "-", part).lstrip("-.")
        if cut := plain.encode()[:STEM_BYTES].decode(errors="ignore").rstrip("-."):
            return cut
    return "model"


def draw(stem: str) -> tuple[str, str]:
    """A name and a secret for one rank to give the others, so that two replicas never meet."""
    return f"{stem}-{secrets.token_hex(4)}", secrets.token_hex(32)
