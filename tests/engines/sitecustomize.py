"""The engines' processes find this on their path. Collections take a sixth of their imports."""

import gc
import os
import time

gc.set_threshold(300_000)
# vLLM collects several times in each child, which would copy every page of its parent's objects.
os.register_at_fork(before=gc.freeze)
# vLLM's processes wait for each other by yielding in a loop, on cores that others need.
if os.environ.get("DOZE") and os.environ.get("STANDIN") == "cpu":
    os.sched_yield = lambda: time.sleep(0.001)
