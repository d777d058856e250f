"""An expert-parallel implementation for transformers. Importing this registers it as "expertd".

    import expertd.transformers

    split = DistributedConfig(fsdp_size=4, ep_size=4, ep_implementation="expertd")
    model = AutoModelForCausalLM.from_pretrained(name, distributed_config=split)

It serves every family whose `ep_plan` has an "ep_dispatch_experts" rule, with gradients.
After `configure(pool=NAME)`, a plain `from_pretrained` leaves its experts to that pool instead.
"""

import transformers

try:
    from transformers.distributed.expert_parallel import EPImplementationInterface
except ImportError as error:
    raise ImportError(
        "expertd.transformers needs the EPImplementationInterface of transformers 5.27, "
        f"which transformers {transformers.__version__} does not provide: {error}"
    ) from error

from ._groups import configure
from ._layer import ExpertdEP

__all__ = ["ExpertdEP", "configure"]

EPImplementationInterface.register("expertd", ExpertdEP)
