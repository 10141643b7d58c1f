"""Matrix instructions, against CUTLASS's layouts and MMA-Sim's sums."""

import hashlib
import re

import ml_dtypes
import numpy as np
import pytest
from cuda_runs import run_ptx

from hwbed.emu.cuda.device import KernelFault
from hwbed.emu.reference import mma_forms

TILES = 6
FP4, K32 = "m16n8k64.row.col.kind::", "m16n8k32.row.col."
FORMS = [
    ("sm_120a", FP4 + "mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3", "d6dce08c47"),
    ("sm_120a", FP4 + "mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue8m0", "148de169c3"),
    ("sm_120a", FP4 + "mxf4nvf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0", "0226d1cac1"),
    ("sm_120a", FP4 + "mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0", "0226d1cac1"),
    ("sm_120a", K32 + "kind::mxf8f6f4.block_scale.f32.e4m3.e2m1.f32.ue8m0", "ae128c4f34"),
    ("sm_120a", K32 + "kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e2m3.e5m2.f32.ue8m0", "595061aa7f"),
    ("sm_120a", K32 + "kind::f8f6f4.f32.e2m1.e3m2.f32", "a7b098211d"),
    ("sm_120a", K32 + "kind::f8f6f4.f16.e2m3.e4m3.f16", "3337604746"),
    ("sm_120a", K32 + "f32.e4m3.e5m2.f32", "14f89913f7"),
    ("sm_120a", "m16n8k16.row.col.f32.e4m3.e4m3.f32", "a243e19f4c"),
    ("sm_89", K32 + "f32.e4m3.e4m3.f32", "5b706132ec"),
    ("sm_89", K32 + "f16.e5m2.e4m3.f16", "d76732d9e6"),
    ("sm_80", "m16n8k16.row.col.f16.f16.f16.f16", "099cc70c0b"),
    ("sm_80", "m16n8k16.row.col.f32.bf16.bf16.f32", "180b109cbf"),
    ("sm_80", "m16n8k8.row.col.f32.tf32.tf32.f32", "cf90252c47"),
    ("sm_90", "m16n8k8.row.col.f32.f16.f16.f32", "c04ccf5ea1"),
    ("sm_90", "m16n8k4.row.col.f32.tf32.tf32.f32", "dbcd645e01"),
]
"""The digests are of what the mmasim 2.1.1 package gives for `operands`."""
WIDE = {"f32": np.float32, "tf32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
NARROW = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def types_of(form):
    return [*re.findall(r"\.([bt]?f\d\d|u?e\dm\d)\b", form), ""][:5]


def scale_count(form):
    return int(found[1]) if (found := re.search(r"(\d)X", form)) else 2 if "k64" in form else 1


def operands(form, tiles):
    """Return the bytes of A, B, C and the scales. Sizes are far apart, and some terms are all zero."""
    rng, (total, left, right, _, scale) = np.random.default_rng(7), types_of(form)
    k = int(re.search(r"k(\d+)", form)[1])

    def matrix(type, *shape):
        kept = (rng.random(shape) < rng.choice([0.05, 0.6, 1], (*shape[:-1], 1))).astype(np.uint8)
        if type in WIDE | NARROW:
            values = rng.standard_normal(shape) * 2.0 ** rng.integers(-9, 5, shape) * kept
            return values.astype((WIDE | NARROW)[type]).view(np.uint8)
        if k == 64:
            return rng.integers(0, 256, (*shape[:-1], 32), np.uint8) * kept[..., :32]
        return (
            rng.integers(0, 16, shape, np.uint8) * 4 * kept
            if type == "e2m1"
            else rng.integers(0, 64, shape, np.uint8) * kept
        )

    def scales(rows):
        if scale == "ue4m3":
            return rng.integers(0, 256, (tiles, rows, 4), np.uint8)
        centres = rng.choice([0, 58, 127, 127, 190, 250], (tiles, rows, 1))
        return np.clip(centres + rng.integers(-14, 14, (tiles, rows, 4)), 0, 255).astype(np.uint8)

    return (
        matrix(left, tiles, 16, k),
        matrix(right, tiles, 8, k),
        matrix(total, tiles, 16, 8),
        scales(16),
        scales(8),
    )


def positions(shape, stride, count):
    """Evaluate a CuTe layout at each index below `count`."""
    return np.dot(stride, np.unravel_index(np.arange(count), shape, order="F"))


def fragments(matrix, shape, stride):
    """Return [tiles, lanes, values] of [tiles, rows, k], by a layout from (lane, value) to row + rows * k."""
    where = positions(shape, stride, np.prod(shape)).reshape(-1, 32).T
    return np.ascontiguousarray(matrix.swapaxes(1, 2).reshape(len(matrix), -1)[:, where])


def words(matrix, rows, bits):
    """The layouts are those of CUTLASS 4.2.0's MMA_Traits, whose shapes differ only in `each`."""
    if bits == 4:
        matrix = np.stack([matrix & 15, matrix >> 4], -1).reshape(*matrix.shape[:2], -1)
    matrix, each = matrix.view(f"u{max(bits // 8, 1)}"), 32 // bits
    shape = (4, 8, each, rows // 8, matrix.shape[2] // each // 4)
    held = fragments(matrix, shape, (rows * each, 1, rows, 8, 4 * rows * each))
    return np.ascontiguousarray(held[..., ::2] | held[..., 1::2] << 4 if bits == 4 else held).view(np.uint32)


def on_interpreter(architecture, form, a, b, c, a_scales, b_scales, selectors="{0,0} {0,0}", lanes=(0, 0)):
    total, left, *_, scale = types_of(form)
    bits = 4 if "k64" in form else 8 * np.dtype(WIDE.get(left, np.uint8)).itemsize
    c_layout = (4, 8, 2, 2), (32, 1, 16, 8)
    held = [words(a, 16, bits), words(b, 8, bits), fragments(c.view(WIDE[total]), *c_layout).view(np.uint32)]
    if scale:
        rows = positions((2, 2, 8), (8, 0, 1), 32), positions((4, 8), (0, 1), 32)  # SFALayout and SFBLayout
        serving = np.arange(32) % 4 // 2 == lanes[0], np.arange(32) % 4 == lanes[1]
        held += [
            x.view(np.uint32)[:, r] * s[:, None]
            for x, r, s in zip((a_scales, b_scales), rows, serving, strict=True)
        ]
    registers = np.ascontiguousarray(np.concatenate(held, 2))
    names = iter(f"r{index}" for index in range(99))
    x, y, z, *scales = (",".join(next(names) for _ in range(each.shape[2])) for each in held)
    more = "".join(f", {name}, {pair}" for name, pair in zip(scales, selectors.split(), strict=False))
    run_ptx(
        f"mma.sync.aligned.{form} {{{z}}}, {{{x}}}, {{{y}}}, {{{z}}}{more};",
        registers,
        architecture=architecture,
    )
    start = held[0].shape[2] + held[1].shape[2]
    d = np.empty((len(a), 128), WIDE[total])
    d[:, positions(*c_layout, 128).reshape(-1, 32).T] = registers[..., start : start + held[2].shape[2]].view(
        d.dtype
    )
    return np.ascontiguousarray(d.reshape(-1, 8, 16).swapaxes(1, 2))


@pytest.mark.parametrize(("architecture", "form", "digest"), FORMS)
def test_mma_equals_mma_sim(architecture, form, digest):
    d = on_interpreter(architecture, form, *operands(form, TILES))
    assert hashlib.sha256(d.tobytes()).hexdigest()[:10] == digest


def values(data, type, packed):
    small = {
        "e2m1": ml_dtypes.float4_e2m1fn,
        "e2m3": ml_dtypes.float6_e2m3fn,
        "e3m2": ml_dtypes.float6_e3m2fn,
    }
    if type == "e2m1":
        data = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:2], -1) if packed else data >> 2
    elif type in ("tf32", "ue4m3"):
        data = data.view(np.uint32) >> 13 << 13 if type == "tf32" else data & 127
    return data.view(
        (WIDE | NARROW | small | {"ue4m3": NARROW["e4m3"], "ue8m0": ml_dtypes.float8_e8m0fnu})[type]
    )


@pytest.mark.parametrize(("architecture", "form", "digest"), FORMS)
def test_the_reference_equals_mma_sim(architecture, form, digest):
    (total, left, right, _, scale), packed = types_of(form), "k64" in form
    a, b, c, *scales = (
        values(data, type or "e4m3", packed)
        for data, type in zip(operands(form, TILES), (left, right, total, scale, scale), strict=True)
    )
    rule = (
        mma_forms.NVFP4._replace(scale=scale)
        if packed
        else mma_forms.form_of(architecture, left, right, total, scale)
    )
    d = mma_forms.product(rule, a, b, *(each[..., : scale_count(form)] for each in scales if scale), c=c)
    bits = np.where(np.isnan(d), 2 ** (8 * c.itemsize - 1) - 1, d.astype(c.dtype).view(f"u{c.itemsize}"))
    assert hashlib.sha256(bits.tobytes()).hexdigest()[:10] == digest


def test_selectors_choose_the_lanes_and_bytes_that_hold_the_scales():
    _, form, _ = FORMS[2]
    a, b, c, a_scales, b_scales = operands(form, 2)
    moved = on_interpreter("sm_120a", form, a, b, c, np.roll(a_scales, 2, 2), b_scales, "{2,1} {0,3}", (1, 3))
    assert moved.tobytes() == on_interpreter("sm_120a", form, a, b, c, a_scales, b_scales).tobytes()


def test_the_reference_chains_instructions_along_k():
    _, form, _ = FORMS[0]
    a, b, c, a_scales, b_scales = operands(form, 3)
    d = c[:1]
    for step in range(3):
        x, y, p, q = (each[step : step + 1] for each in (a, b, a_scales & 126, b_scales & 126))
        d = on_interpreter("sm_120a", form, x, y, d, p, q)
    x, y = (
        np.stack([each & 15, each >> 4], -1).view(ml_dtypes.float4_e2m1fn)
        for each in (np.hstack(a), np.hstack(b))
    )
    p, q = (np.hstack(each & 126).view(NARROW["e4m3"]) for each in (a_scales, b_scales))
    ours = mma_forms.product(
        mma_forms.NVFP4, x.reshape(16, -1), y.reshape(8, -1), p, q, c[0].view(np.float32)
    )
    assert ours.tobytes() == d.tobytes()


@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_stmatrix_stores_what_ldmatrix_would_load(transposed):
    body = f""".shared .b8 s[512]; .reg .b32 at; mov.u32 at, s; mad.lo.u32 at, t, 16, at;
      stmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16 [at], {{r0, r1, r2, r3}}; bar.warp.sync -1;
      ld.shared.v4.b32 {{r0, r1, r2, r3}}, [at];"""
    tiles = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    registers = np.hstack([fragments(tile[None], (4, 8, 2), (16, 1, 8))[0] for tile in tiles])[None].view(
        np.uint32
    )
    run_ptx(body, registers)
    np.testing.assert_array_equal(
        registers.view(np.uint16).reshape(4, 8, 8), tiles.mT if transposed else tiles
    )


def test_ldmatrix_transposes_bytes_as_cutlass_has_it():
    """SM100_U8x8_LDSM_T: its layouts in bytes, and the shuffle that it applies to the two registers."""
    body = """.shared .b8 s[512]; .reg .b32 at; mov.u32 at, s; mad.lo.u32 at, t, 16, at;
      st.shared.v4.b32 [at], {r0, r1, r2, r3}; bar.warp.sync -1;
      ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {r2, r3}, [at];
      prmt.b32 r0, r2, r3, 0x5410; prmt.b32 r1, r2, r3, 0x7632;"""
    held = positions((2, 2, 4, 2, 16), (16, 128, 32, 0, 1), 512).reshape(1, 16, 32).mT.astype(np.uint8, "C")
    run_ptx(body, held.view(np.uint32))
    np.testing.assert_array_equal(
        held[0, :, :8].T.ravel(), positions((4, 8, 2, 2, 2), (32, 1, 16, 8, 128), 256)
    )


@pytest.mark.parametrize(
    ("shape", "type", "total", "orders", "counts"),
    [
        ((16, 16, 16), "f16", "f32", ("row", "col", "row"), (8, 8, 8)),
        ((32, 8, 16), "f16", "f16", ("col", "row", "col"), (8, 8, 4)),
        ((8, 32, 16), "bf16", "f32", ("row", "row", "col"), (2, 8, 8)),
        ((16, 16, 8), "tf32", "f32", ("col", "col", "row"), (4, 4, 8)),
        ((8, 32, 16), "s8", "s32", ("row", "col", "row"), (1, 4, 8)),
    ],
)
def test_wmma_multiplies_matrices_in_memory(shape, type, total, orders, counts):
    (m, n, k), rng, kinds = shape, np.random.default_rng(3), WIDE | {"s8": np.int8, "s32": np.int32}
    a, b, c = (rng.integers(-5, 6, each) for each in ((m, k), (k, n), (m, n)))
    memory, name = np.zeros((3, 32, 128), np.uint8), f"m{m}n{n}k{k}"
    x, y, z = ("{" + ",".join(f"f{8 * i + j}" for j in range(count)) + "}" for i, count in enumerate(counts))
    body = ".reg .b32 f<24>; .reg .b64 p; ld.param.u64 p, [held];"
    for i, (matrix, kind, held) in enumerate(zip((a, b, c), (type, type, total), (x, y, z), strict=True)):
        stored, view = matrix.T if orders[i] == "col" else matrix, memory[i].view(kinds[kind])
        view[: len(stored), : stored.shape[1]] = stored
        where = f"[p+{4096 * i}]"
        body += (
            f"wmma.load.{'abc'[i]}.sync.aligned.{orders[i]}.{name}.{kind} {held}, {where}, {view.shape[1]};"
        )
    named = f"{total}.{total}" if type == "f16" else f"{total}.{type}.{type}.{total}"
    body += f"""wmma.mma.sync.aligned.{orders[0]}.{orders[1]}.{name}.{named} {z}, {x}, {y}, {z}; bar.sync 0;
      wmma.store.d.sync.aligned.row.{name}.global.{total} [p+8192], {z}; ret;"""
    run_ptx(body, memory.reshape(1, 32, -1).view(np.uint32))
    np.testing.assert_array_equal(memory[2].view(kinds[total]).ravel()[: m * n].reshape(m, n), a @ b + c)


def test_a_selector_that_the_isa_leaves_undefined_is_a_fault():
    _, form, _ = FORMS[0]
    with pytest.raises(KernelFault, match=r"undefined operand.*\{2, 0\}"):
        on_interpreter("sm_120a", form, *operands(form, 1), "{2,0} {0,0}")
