"""The tests' child processes find this on their path."""

import gc

# Full collections take a tenth of torch's import, and in a forked rank they copy every page.
gc.set_threshold(700, 10, 1000)
