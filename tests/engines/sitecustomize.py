"""The engines' processes find this on their path. Collections take a sixth of their imports."""

import gc

gc.set_threshold(300_000)
