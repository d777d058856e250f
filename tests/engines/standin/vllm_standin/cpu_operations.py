"""vLLM's C++ operations for the CPU, in torch."""

import torch
import torch.nn.functional as F

_OPERATIONS = []


def operation(function):
    _OPERATIONS.append(function)
    return function


def install():
    for function in _OPERATIONS:
        setattr(torch.ops._C, function.__name__, function)


def _requests(slots, starts):
    """Each request's place in the batch, its slot, and the range of its tokens."""
    starts = starts.tolist()
    return [(at, slot, starts[at], starts[at + 1]) for at, slot in enumerate(slots.tolist())]


@operation
def init_cpu_memory_env(nodes):
    pass


@operation
def get_scheduler_metadata(*arguments):
    return None


@operation
def gather_block_table_cpu(table, out, slots, blocks, rows):
    for at, slot in enumerate(slots.tolist()):
        out[at, : int(blocks[slot])] = table[slot, : int(blocks[slot])]


@operation
def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, size, enabled, pad):
    mapping.fill_(pad)
    for _, slot, start, end in _requests(slots, starts) if enabled else ():
        places = positions[start:end]
        mapping[start:end] = table[slot][places // size] * size + places % size


@operation
def prepare_prefill_inputs_cpu(ids, next_ids, slots, starts, all_ids, prompt_lengths, computed):
    for _, slot, start, end in _requests(slots, starts):
        if (done := int(computed[slot])) < prompt_lengths[slot]:
            ids[start:end] = all_ids[slot, done : done + end - start]


@operation
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for at, slot, start, end in _requests(slots, starts):
        done = int(computed[slot])
        positions[start:end] = torch.arange(done, done + end - start)
        lengths[at] = done + end - start


@operation
def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prompt_lengths, *_):
    for at, slot, _, end in _requests(slots, starts):
        if lengths[at] > prompt_lengths[slot]:
            ids[end - 1] = last[slot].item()
    return (starts[1 : len(slots) + 1] - 1).long()


@operation
def post_update_cpu(slots, computed, last, bins, sampled, taken, rejected, starts, all_ids, total):
    for at, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        if taken[at]:
            last[slot] = all_ids[slot, total[slot]] = sampled[at, 0]
            total[slot] += 1
            if bins is not None:
                bins[slot, sampled[at, 0]] += 1
        computed[slot] += (0 if starts is None else starts[at + 1] - starts[at]) - rejected[at]


@operation
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    chosen = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if heat := float(temperatures[slot]):
            draws = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))))
            odds = (logits[row].float() / (heat if apply_temperature else 1)).softmax(-1)
            chosen[row] = torch.multinomial(odds, 1, generator=draws)[0]
    return chosen


@operation
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, mapping, *_):
    real = (mapping >= 0).nonzero().flatten()
    blocks, places = mapping[real] // key_cache.shape[2], mapping[real] % key_cache.shape[2]
    key_cache[blocks, :, places] = keys[real]
    value_cache[blocks, :, places] = values[real]


@operation
def cpu_attention_with_kv_cache(
    queries, key_cache, value_cache, out, starts, lengths, scale, causal, alibi, window, table, *_
):
    assert causal and alibi is None
    starts = starts.tolist()
    for at, length in enumerate(lengths.tolist()[: len(starts) - 1]):
        start, end = starts[at : at + 2]
        if start == end:
            continue
        blocks = table[at, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length].float()
            for cache in (key_cache, value_cache)
        )
        seen = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        heads = queries[start:end].transpose(0, 1)[None].float()
        heads = F.scaled_dot_product_attention(
            heads, keys, values, seen, scale=scale, enable_gqa=True
        )
        out[start:end] = heads[0].transpose(0, 1)


@operation
def prepack_moe_weight(weight, out, isa):
    out.copy_(weight)


@operation
def cpu_fused_moe(out, x, w13, w2, b13, b2, weights, ids, weighted, activation, isa):
    """Refuses all that the C++ would misread: it indexes with each id, and ignores strides."""
    assert activation == "silu" and b13 is None and b2 is None
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert all(tensor.is_contiguous() for tensor in (out, x, weights, ids))
    assert len(x) and out.shape == x.shape and weights.shape == ids.shape == (len(x), ids.shape[1])
    assert not weighted or ids.shape[1] == 1
    experts = ids.unique().tolist()
    assert 0 <= experts[0] and experts[-1] < len(w13), f"ids {experts} for {len(w13)} experts"
    sums = torch.zeros(x.shape, dtype=torch.float32)
    for expert in experts:
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[tokens], w13[expert]).chunk(2, -1)
        answers = F.linear(F.silu(gate) * up, w2[expert]).float()
        sums.index_add_(
            0, tokens, answers if weighted else answers * weights[tokens, choices, None]
        )
    out.copy_(sums)
