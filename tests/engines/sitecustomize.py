"""The engines' processes find this on their path. Collections take a sixth of their imports."""

import gc
import os

gc.set_threshold(300_000)
# vLLM collects several times in each child, which would copy every page of its parent's objects.
os.register_at_fork(before=gc.freeze)
