"""What `import deep_ep` finds after the opt-in, which puts this folder first on the path."""

import sys

import expertd.deep_ep
import expertd.deep_ep.utils

sys.modules["deep_ep"] = expertd.deep_ep
sys.modules["deep_ep.utils"] = expertd.deep_ep.utils
