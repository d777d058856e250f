"""Usage: python vllm_models.py FOLDER NAME...

Saves a tiny model with seeded weights for each family that is named, and the float32 greedy tokens
that transformers gives for it. A name with a slash is a pretrained model, of which only the tokens
are saved.
"""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

VOCABULARY, NEW_TOKENS = 256, 12
# No DeepEP kernel takes this hidden size, and 10 experts do not divide among 3 or 4 ranks.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 160,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,  # Large enough for the experts to decide the tokens.
    "bos_token_id": None,
    "eos_token_id": None,
}
SPARSE = {"moe_intermediate_size": 64, "norm_topk_prob": True}
FAMILIES = {
    "qwen3_moe": {"num_experts": 10, "num_experts_per_tok": 3, **SPARSE},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "glm4_moe": {  # It has shared experts, and routes by groups.
        "n_routed_experts": 10,
        "num_experts_per_tok": 4,
        "n_shared_experts": 1,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 1.5,
        **SPARSE,
    },
    "llama": {},
}
# Sizes that vLLM's DeepEP back ends take.
FAMILIES["qwen3_moe-even"] = FAMILIES["qwen3_moe"] | {"num_experts": 8, "hidden_size": 256}
TEXTS = (
    "The capital of France is",
    "Water is made of hydrogen and",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "A mixture-of-experts model sends each token to only a few of its",
)


def seeded(name, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.split("-")[0], **SIZES | FAMILIES[name])
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    words = {f"w{number}": number for number in range(VOCABULARY)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter)
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    return model, [torch.randint(VOCABULARY, (n,)).tolist() for n in (1, 2, 7, 19, 40, 150)]


def pretrained(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, [tokenizer(text).input_ids for text in TEXTS]


def greedy(model, prompt):
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        eos_token_id=[],
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return {
        "prompt": prompt,
        "tokens": output.sequences[0, len(prompt) :].tolist(),
        "logprobs": torch.cat(output.logits).log_softmax(-1).amax(-1).tolist(),
    }


def main(folder, *names):
    for name in names:
        place = Path(folder, name)
        place.mkdir(parents=True, exist_ok=True)
        model, prompts = pretrained(name) if "/" in name else seeded(name, place)
        if name != "llama":
            model.set_experts_implementation("eager")
        answers = [greedy(model.eval(), prompt) for prompt in prompts]
        (place / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
