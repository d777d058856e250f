"""The quantised formats, from their definitions. Every cast is ml_dtypes'."""

import ml_dtypes
import numpy as np

E4M3, E2M1, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
BLOCKS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
F = np.float32


def ceil_div(a, b):
    return -(-a // b)


def _padded(array, multiple):
    return np.pad(array, [(0, 0), (0, -array.shape[1] % multiple)])


def _cast(values, dtype):
    """Saturates, and gives a NaN no sign."""
    most = F(ml_dtypes.finfo(dtype).max)
    return np.where(np.isnan(values), F("nan"), np.clip(values, -most, most)).astype(dtype)


def _power_above(values):
    fraction, exponent = np.frexp(values)
    return np.where(np.isfinite(values), np.ldexp(1.0, exponent - (fraction == 0.5)), np.inf)


def _scaled(values, largest, format, global_scale):
    """Gives the values to cast, and each block's scale."""
    if format == "fp8_per_token":
        scales = np.maximum(largest / F(448), F(1 / (448 * 512)))
        return values / scales, scales
    if format == "nvfp4":
        scales = _cast(global_scale * (largest * F(1 / 6)), E4M3)
        factors = np.where(scales == 0, F(0), F(1) / (scales.astype(F) * (F(1) / global_scale)))
        sound = np.isfinite(largest) & np.isfinite(factors) & (2.0**-126 <= global_scale < np.inf)
        return values * factors, np.where(sound, scales, E4M3("nan"))
    if format in BLOCKS:
        quotient = largest.astype(np.float64) / (6 if format == "mxfp4" else 448)
        scales = _power_above(np.maximum(quotient, 2.0**-127))
        return values * (1 / scales).astype(F), scales.astype(E8M0)
    largest = np.maximum(largest, F(1e-4))
    if format == "fp8":
        return values * (F(448) / largest), largest * F(1 / 448)
    scales = _power_above(largest * F(1 / 448)).astype(F)
    return values * (1 / scales), scales.astype(E8M0 if format == "fp8_ue8m0" else F)


def quantise(rows, format, global_scale=1):
    """The rows' bytes and scale words."""
    (tokens, hidden), fp4 = rows.shape, format.endswith("fp4")
    block = hidden if format == "fp8_per_token" else BLOCKS.get(format, 128)
    values = _padded(np.asarray(rows, F), block).reshape(tokens, ceil_div(hidden, block), block)
    with np.errstate(all="ignore"):
        largest = (np.maximum if fp4 else np.fmax).reduce(abs(values), 2, keepdims=True, initial=0)
        values, scales = _scaled(values, largest, format, F(global_scale))
        if fp4:
            values = np.where(np.isnan(scales), F(0), values)
        codes = _cast(values, E2M1 if fp4 else E4M3).view(np.uint8)
    codes = codes.reshape(tokens, codes.shape[1] * block)[:, :hidden]
    if fp4:
        codes = _padded(codes, 2)
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    scales = np.ascontiguousarray(scales[..., 0]).view(np.uint8)
    return codes, np.ascontiguousarray(_padded(scales, 4)).view(np.uint32)


def dequantise(codes, words, format, hidden, global_scale=1):
    """As a GEMM reads them, in float64."""
    if format.endswith("fp4"):
        values = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1).view(E2M1)
    else:
        values = codes.view(E4M3)
    dtype = E4M3 if format == "nvfp4" else E8M0 if format in (*BLOCKS, "fp8_ue8m0") else F
    scales = np.ascontiguousarray(words).view(dtype).astype(np.float64)
    block = hidden if format == "fp8_per_token" else BLOCKS.get(format, 128)
    with np.errstate(all="ignore"):
        values = values[:, :hidden].astype(np.float64) * scales.repeat(block, 1)[:, :hidden]
    return values / (global_scale if format == "nvfp4" else 1)


def by_row(words, order, parts, capacity):
    """An output's scale words, as [parts * capacity, words]."""
    if order == "column_major":
        words = words.reshape(parts, -1, capacity).transpose(0, 2, 1)
    elif order == "swizzled":
        tiles = words.reshape(parts, ceil_div(capacity, 128), -1, 32, 4).transpose(0, 1, 4, 3, 2)
        words = tiles.reshape(parts, -1, tiles.shape[-1])[:, :capacity]
    return words.reshape(parts * capacity, -1)


def awkward_values(rng, size):
    """Each token has its own magnitude, and some tokens have special values sprinkled in."""
    magnitudes = rng.choice([1e-44, 1e-39, 1e-7, 1e-4, 1, 1, 3e3, 1e37], (size[0], 1))
    values = rng.standard_normal(size) * magnitudes
    special = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-45, -1e-40, 6e-8, 65504, 3.38e38]
    sprinkled = rng.random(size) < rng.choice([0, 0.01, 0.3, 1], (size[0], 1))
    values[sprinkled] = rng.choice(special, sprinkled.sum())
    values[0], values[1] = -0.0, np.nan
    return values
