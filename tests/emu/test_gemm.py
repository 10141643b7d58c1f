"""Both accumulation contracts against rational arithmetic, and the Hopper model against an H200."""

import re
from fractions import Fraction

import numpy as np
import pytest
from fp4 import BF16, E2M1, E4M3, MAIN_FORMATS, assert_same_bits, each_backend, nibbles, spread
from hypothesis import given, settings, strategies as st

from hwbed import InputError, emu

CONTRACTS = ("ordered", "exact")


def fl(number):
    """Round a fraction to float32 once, with ties to even."""
    near = np.float32(float(number))
    around = [near, *(np.nextafter(near, np.float32(end)) for end in ("-inf", "inf"))]
    return min(around, key=lambda x: (abs(Fraction(float(x)) - number), x.view(np.uint32) & 1))


def rational(q):
    """Return [row, block, element] values without the tensor scale, and that scale."""
    sevenths, rows = q.format.name == "if4", []
    for codes, byte in zip(
        nibbles(q).reshape(-1, q.format.block_size).tolist(), q.scales.ravel().tolist(), strict=True
    ):
        if q.format.name == "mxfp4":
            scale, integer = Fraction(2) ** (byte - 127), False
        else:
            scale, integer = Fraction(float(E4M3[byte & 0x7F])), byte >> 7
        if integer:
            values = [6 * ((c ^ 8) - 8) if sevenths else (c & 7) * (-1) ** (c >> 3) for c in codes]
        else:
            values = [Fraction(float(E2M1[c])) * (7 if sevenths else 1) for c in codes]
        rows.append([value * scale for value in values])
    return np.array(rows).reshape(*q.scales.shape, -1), q.tensor_scale / np.float32(7 if sevenths else 1)


@each_backend
@pytest.mark.parametrize(
    "formats", [*zip(MAIN_FORMATS, MAIN_FORMATS, strict=True), ("nvfp4", "mixfp4")], ids="×".join
)
def test_both_contracts_against_fractions(formats, backend):
    qa, qb = (emu.quantize(spread(seed, (4 + seed, 512), 14), name) for seed, name in enumerate(formats))
    (a, ga), (b, gb) = rational(qa), rational(qb)
    ordered, exact = np.zeros((2, len(a), len(b)), np.float32)
    for m, n in np.ndindex(ordered.shape):
        terms = (a[m] * b[n]).sum(axis=1)
        exact[m, n] = fl(sum(terms))
        for term in terms:
            ordered[m, n] += fl(term)
    assert (ordered != exact).any()
    for contract, sums in zip(CONTRACTS, (ordered, exact), strict=True):
        assert_same_bits(emu.matmul(qa, qb, accumulate=contract, backend=backend), sums * (ga * gb))


@settings(max_examples=80)
@given(
    seed=st.integers(0, 2**30),
    shape=st.tuples(st.integers(0, 9), st.integers(0, 40), st.integers(0, 6)),
    format=st.sampled_from([*emu.FORMATS, *(emu.get_format("mixfp4", block_size=n) for n in (8, 256))]),
    octaves=st.sampled_from([0, 8, 16]),
    contract=st.sampled_from(CONTRACTS),
)
def test_twins_on_ragged_shapes(seed, shape, format, octaves, contract):
    m, n, blocks = shape
    a, b = (
        emu.quantize(spread(seed + i, (rows, 256 * blocks), octaves), format) for i, rows in enumerate((m, n))
    )
    product = emu.matmul(a, b, accumulate=contract)
    assert_same_bits(product, emu.matmul(a, b, accumulate=contract, backend="numpy"))
    left, right = (emu.dequantize(q).astype(float) for q in (a, b))
    assert (np.abs(product - left @ right.T) <= 1e-5 * np.abs(left) @ np.abs(right).T).all()


@pytest.mark.parametrize("contract", CONTRACTS)
def test_twins_on_a_product_that_threads_share(contract):
    a, b = emu.quantize(spread(0, (3, 43, 1024))), emu.quantize(spread(1, (517, 1024)))
    product = emu.matmul(a, b, accumulate=contract)
    assert product.shape == (3, 43, 517)
    assert_same_bits(product, emu.matmul(a, b, accumulate=contract, backend="numpy"))


@each_backend
def test_the_exact_contract_holds_the_largest_values_up_to_its_length(backend):
    def largest(length):
        return emu.Quantized(
            np.full((1, length // 2), 0x77, np.uint8), np.full((1, length // 16), 0xFE, np.uint8), 1, "mixfp4"
        )

    assert emu.matmul(largest(2**19), largest(2**19), accumulate="exact", backend=backend) == 2**19 * 3136**2
    with pytest.raises(InputError, match="64-bit"):
        emu.matmul(largest(2**20), largest(2**20), accumulate="exact", backend=backend)


def test_a_shared_rotation_keeps_the_product():
    x, y = spread(0, (8, 256), 0), spread(1, (8, 256), 0)
    format = emu.get_format("mixfp4", hadamard_seed=7)
    assert emu.qsnr(x @ y.T, emu.matmul(emu.quantize(x, format), emu.quantize(y, format))) > 15


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (lambda x: emu.quantize(x[:, :16]), {}, "got [2, 32] and [2, 16]"),
        (lambda x: emu.quantize(x, "mxfp4"), {}, "same block_size; got 16 and 32"),
        (lambda x: emu.quantize(x, emu.get_format("nvfp4", hadamard_seed=1)), {}, "same hadamard_seed"),
        (lambda x: x, {}, "got ndarray"),
        (emu.quantize, {"accumulate": "exactly"}, "Did you mean 'exact'?"),
        (lambda x: emu.quantize(x * 1e38), {}, "product[0, 0] (and 3 more): this overflows"),
    ],
)
def test_bad_products(b, options, message):
    x = np.ones((2, 32), np.float32)
    with pytest.raises(InputError, match=re.escape(message)):
        emu.matmul(emu.quantize(x), b(x), **options)


@pytest.mark.parametrize(("file", "dtype"), [("h200_bf16.npz", "bfloat16"), ("h200_fp16.npz", "float16")])
def test_the_hopper_model_gives_every_capture(data, file, dtype):
    with np.load(data / "tensor-core" / file) as captured:
        a, b, c, d = (captured[name] for name in "abcd")
    assert len(d) == 5000
    assert_same_bits(emu.hopper_dot(a, b, c, dtype=dtype), d)
    rounded_once = ((a.astype(float) * b).sum(axis=1) + c).astype(np.float32)
    assert 0.5 < np.mean(rounded_once == d) < 0.7  # so the captures do tell models apart


@pytest.mark.parametrize(
    ("a", "b", "c", "dtype", "expected"),
    [
        ([1] * 4, [2.0**-25] * 4, 1, "bfloat16", 1 + 2.0**-23),  # Two bits past float32 are kept,
        ([1] * 8, [2.0**-26] * 8, 1, "bfloat16", 1),  # and no third.
        ([-1] * 3, [2.0**-25] * 3, -1, "bfloat16", -1),  # The sum is truncated toward zero.
        ([1.5, *[1] * 8], [1.5, *[2.0**-25] * 8], 0, "bfloat16", 2.25 + 2.0**-22),  # 2.25 has the exponent 0.
        ([2.0**-24], [1], 2.0**-40, "float16", 2.0**-24),  # A subnormal has the exponent -14,
        ([2.0**-24], [1], 2.0**-40, "bfloat16", 2.0**-24 + 2.0**-40),
        ([0], [2.0**100], 2.0**-140, "bfloat16", 2.0**-140),  # and a zero has none.
        ([2.0**127], [-2], 0, "bfloat16", -np.inf),
    ],
)
def test_the_hopper_models_rules(a, b, c, dtype, expected):
    assert (
        emu.hopper_dot(*(np.pad(np.array(v, float), (0, 16 - len(v))) for v in (a, b)), c, dtype=dtype)
        == expected
    )


def test_tensor_cores_give_the_ordered_contract_only_if_not_chained():
    qa, qb = (emu.quantize(spread(seed, (12, 1024), 8) * 400, tensor_scale=1) for seed in (0, 1))
    a, b = emu.dequantize(qa), emu.dequantize(qb)
    terms = emu.hopper_dot(a.reshape(12, 1, -1, 16).astype(BF16), b.reshape(12, -1, 16))
    assert_same_bits(np.add.accumulate(terms, axis=-1)[..., -1], emu.matmul(qa, qb))
    chained = emu.hopper_dot(a[:, None], b)
    assert (chained != emu.matmul(qa, qb)).any()
    first_half = emu.hopper_dot(a[:, None, :512], b[:, :512])
    assert_same_bits(emu.hopper_dot(a[:, None, 512:], b[:, 512:], first_half), chained)


def test_the_hopper_model_refuses_what_a_tensor_core_cannot_take():
    with pytest.raises(InputError, match=r"b\[0\].*not a bfloat16 value"):
        emu.hopper_dot(np.ones(16), np.full(16, 0.1))
    with pytest.raises(InputError, match="multiple of 16"):
        emu.hopper_dot(np.ones(8), np.ones(8))
    with pytest.raises(InputError, match="do not broadcast"):
        emu.hopper_dot(np.ones((2, 16)), np.ones((3, 16)))
