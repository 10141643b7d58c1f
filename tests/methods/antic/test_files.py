"""ANTIC's file, and the npy and HDF5 files that it reads."""

import bz2
import errno
import json
import os
import struct
import subprocess
import sys
import zlib
from itertools import product

import h5py
import numpy as np
import pytest
from antic_parts import TINY, hdf5, wave, written
from checkout import ROOT

from hwbed import InputError
from hwbed.methods import antic

# Never remake these: every later hwbed must read them. The npz has what their writer decoded.
STORED = ROOT / "tests/released/stored/antic"
NAMES = ["low-rank", "adapter"]


def records(data):
    """Yield each record's start, end, kind and body, as docs/methods/antic.md specifies them."""
    assert data[:12] in (b"\x89ANTIC\r\n\x01\0\0\0", b"\x89ANTIC\r\n\x02\0\0\0")
    start, count = 12, 0
    while start < len(data):
        mark, kind, number, length, checksum, own = struct.unpack_from("<4scIQII", data, start)
        body = data[start + 25 : start + 25 + length]
        assert (mark, number) == (b"\xa7REC", count)
        assert (checksum, own) == (zlib.crc32(body), zlib.crc32(data[start : start + 21]))
        yield start, (start := start + 25 + length), kind.decode(), body
        count += 1


def corrected_by_the_specification(guess, packed, shape):
    if not packed:
        return guess
    method, width, channels = packed[0], packed[1], guess.shape[1]
    if method == 2:
        return np.frombuffer(bz2.decompress(packed[2:]), "<f8").reshape(guess.shape)
    step, low, high = np.frombuffer(packed, "<f8", 3 * channels, 2).reshape(3, -1)
    q = np.frombuffer(bz2.decompress(packed[2 + 24 * channels :]), f"<i{width}").reshape(-1, channels)
    if method == 1:
        counts, m = iter(q), np.zeros((*shape, channels))
        m[(0,) * len(shape)] = next(counts)
        for s, axis in product(2 ** np.arange(12)[::-1], range(len(shape))):
            along = [range(s * (a == axis), n, s if a < axis else 2 * s) for a, n in enumerate(shape)]
            for point in product(*along):
                i, n, line = point[axis], shape[axis], m[(*point[:axis], slice(None), *point[axis + 1 :])]
                found = line[i - s] if i + s >= n else (line[i - s] + line[i + s]) / 2
                if 3 * s <= i < n - 3 * s:
                    found = (9 * (line[i - s] + line[i + s]) - (line[i - 3 * s] + line[i + 3 * s])) / 16
                m[point] = found + next(counts)
        q = m.reshape(guess.shape)
    return np.clip(guess + step * q, low, high)


def decoded_by_the_specification(data):
    """Yield each snapshot's time and values, using only numpy and the docs."""
    (*_, header), *frames, _ = records(data)
    h = json.loads(header)
    axes, channels, width, rank = len(h["shape"]), len(h["channels"] or [0]), h["width"], h["rank"]
    inputs = [2 * h["frequencies"]] + [width] * (h["layers"] - 1)
    x = np.indices(h["shape"]).reshape(axes, -1).T * 2 * np.pi / h["shape"]

    def take(*shape, dtype=h["precision"]):
        nonlocal body
        values = np.frombuffer(body, np.dtype(dtype).newbyteorder("<"), np.prod(shape))
        body = body[values.nbytes :]
        return values.reshape(shape).astype(float)

    before = None
    for *_, kind, body in frames:
        times = take(int(take(1, dtype="u4")[0]), dtype="f8")
        low, high, centre, spread, _, _ = take(6, channels, dtype="f8")
        if kind == "B":
            frequencies = take(axes, h["frequencies"], dtype="f4")
            base = layers = [(take(n, width), *take(3, width)) for n in inputs]
            last = take(width, channels), take(channels)
        elif kind in "RA":
            parent = layers if kind == "R" else base
            layers = [(w + take(len(w), rank) @ take(rank, width), *rest) for w, *rest in parent]
        y = np.zeros((len(x), channels))
        if kind not in "CP":
            y = np.hstack([np.cos(x @ frequencies), np.sin(x @ frequencies)])
            for w, bias, gain, shift in layers:
                y = y @ w + bias
                y = (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-5) * gain + shift
                y = y / (1 + np.exp(-y))
            y = y @ last[0] + last[1]
        values = np.clip(np.maximum(abs(low), abs(high)) * (centre + spread * y), low, high)
        packed = [take(int(take(1, dtype="u8")[0]), dtype="u1") for _ in times if "tolerance" in h]
        packed = [each.astype("u1").tobytes() for each in packed] or [b""] * len(times)
        assert not body
        values = corrected_by_the_specification(values, packed[-1], h["shape"])
        for time, own in zip(times[:-1], packed, strict=False):
            share = (time - before[0]) / (times[-1] - before[0])
            guess = (1 - share) * before[1] + share * values
            yield time, corrected_by_the_specification(guess, own, h["shape"])
        yield (before := (times[-1], values))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.antic"


@pytest.fixture(scope="module")
def sample():
    """The bytes, the records' starts, and the reader, of a file whose records are H B R C R B R E."""
    file = STORED / "low-rank.antic"
    starts, _, kinds, _ = zip(*records(file.read_bytes()), strict=True)
    assert "".join(kinds) == "HBRCRBRE"
    return file.read_bytes(), starts, antic.Reader(file, device="cpu")


@pytest.mark.parametrize("name", NAMES)
def test_version_1_files_decode_as_they_did_and_as_specified(name):
    reader = antic.Reader(STORED / f"{name}.antic")
    with np.load(STORED / "decoded.npz") as expected:
        np.testing.assert_allclose([each for _, each in reader], expected[name], atol=1e-4)
    specified = dict(decoded_by_the_specification((STORED / f"{name}.antic").read_bytes()))
    assert reader.complete and list(specified) == reader.times.tolist()
    for time in reversed(specified):
        np.testing.assert_allclose(reader.at(time).ravel(), specified[time].ravel(), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "noise", "target", "update"),
    [
        ((19, 24), 0, {"tolerance": 0.001}, "low-rank"),
        ((19, 24), 1, {"max_error": 0.01}, "low-rank"),
        ((5, 1, 9), 0, {"tolerance": 0.001}, "plain"),
        ((3, 4), 0, {"max_error": 1e-30}, "plain"),
    ],
)
def test_corrected_snapshots_decode_as_specified(shape, noise, target, update, path):
    run = np.array([np.stack([wave(t, shape), t * wave(-t, shape)], -1) for t in range(4)])
    run += noise * 9 * np.random.default_rng(0).normal(size=run.shape)
    codec = TINY | {"update": "low-rank"}
    reader = written(path, run, codec, antic.Uniform(every=3), channels=True, **target)
    assert reader.frames["update"][1] == update and path.read_bytes()[8] == 2
    specified = [values.reshape(*shape, 2) for _, values in decoded_by_the_specification(path.read_bytes())]
    np.testing.assert_allclose(specified, run, atol=target.get("max_error", 0.003), rtol=0)


def test_a_fresh_process_decodes_what_the_encoder_measured_while_it_still_writes(path):
    codec = antic.Codec(**TINY, update="low-rank", rank=2)
    code = "import sys, numpy; from hwbed.methods import antic; r = antic.Reader(sys.argv[1])\n"
    code += "numpy.save(sys.argv[2], [r.at(2), r.at(0.5)]); print(r.complete, r.times)"
    with antic.Compressor(path, codec, antic.Uniform(every=5), tolerance=None, warn_above=None) as compressor:
        for time in range(3):
            compressor.add(wave(time))
        compressor.flush()
        printed = subprocess.check_output([sys.executable, "-c", code, path, f"{path}.npy"], text=True)
    (last, between), reader = np.load(f"{path}.npy"), antic.Reader(path)
    assert printed.strip() == "False [0. 1. 2.]"
    assert np.abs(last - wave(2)).max() / wave(2).std() == pytest.approx(reader.frames["max_error"][1])
    np.testing.assert_allclose(between, reader.at(0.5), atol=1e-6)
    *_, (_, specified) = decoded_by_the_specification(path.read_bytes())
    np.testing.assert_allclose(last.ravel(), specified.ravel(), atol=1e-4)


def test_a_file_cut_at_any_byte_gives_its_complete_frames(sample, path):
    data, starts, whole = sample
    times = whole.frames["time"].tolist()
    path.write_bytes(data)
    for size in reversed(range(len(data))):
        os.truncate(path, size)
        if not (frames := sum(end <= size for end in starts[2:])):
            with pytest.raises(InputError, match="no complete frame"):
                antic.Reader(path, device="cpu")
            continue
        reader, last = antic.Reader(path, device="cpu"), times[frames - 1]
        assert not reader.complete and reader.times.tolist() == [t for t in whole.times.tolist() if t <= last]
        if size in starts:
            assert np.array_equal(reader.at(last), whole.at(last))
            with pytest.raises(InputError, match="not complete"):
                reader.at(last + 0.1)


def test_a_bit_flipped_in_any_byte_is_noticed(sample, path):
    data = sample[0]
    path.write_bytes(data)
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(data):
            file.seek(0)
            file.write(data[:place] + bytes([byte ^ 1 << place % 8]))
            message = "not an ANTIC file" if place < 8 else "format version 1" if place < 12 else "damaged"
            with pytest.raises(InputError, match=message):
                antic.Reader(path, device="cpu")


@pytest.mark.parametrize("fault", ["head", "body", "shortened", "missing"])
@pytest.mark.parametrize(("record", "left"), [(1, [2, 4, 5]), (2, [0, 2, 4, 5]), (5, [0, 1, 2, 3])])
def test_salvage_gives_only_the_frames_that_are_still_right(fault, record, left, sample, path):
    data, starts, whole = sample
    start, end = starts[record : record + 2]
    places = {"head": start + 10, "body": end - 1}
    if fault in places:
        path.write_bytes(data[: places[fault]] + bytes([data[places[fault]] ^ 1]) + data[places[fault] + 1 :])
    else:
        path.write_bytes(data[: start if fault == "missing" else end - 3] + data[end:])
    with pytest.raises(InputError, match="salvage=True"):
        antic.Reader(path)
    reader = antic.Reader(path, salvage=True, device="cpu")
    assert not reader.complete and reader.frames["time"].tolist() == whole.frames["time"][left].tolist()
    assert all(np.array_equal(snapshot, whole.at(time)) for time, snapshot in reader)
    with pytest.raises(InputError, match=r"are lost|outside"):
        reader.at(whole.frames["time"][record - 1])


def test_joined_files_and_a_file_replaced_under_a_reader_are_refused(sample, path):
    path.write_bytes(sample[0])
    reader = antic.Reader(path)
    path.write_bytes(sample[0] * 2)
    with pytest.raises(InputError, match="damaged"):
        antic.Reader(path)
    written(path, [wave(0)], overwrite=True)
    with pytest.raises(InputError, match="has changed"):
        reader.at(0)


def test_nothing_is_overwritten_unasked_or_before_there_is_a_frame(path):
    path.write_text("precious")
    with pytest.raises(InputError, match="overwrite=True"):
        antic.Compressor(path)
    with pytest.raises(InputError, match="NaN"):
        written(path, [np.full((3, 3), np.nan)], overwrite=True)
    assert path.read_text() == "precious"
    assert len(written(path, [wave(0), wave(1)], overwrite=True)) == 2
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupted_compress_leaves_the_old_file(tmp_path, path):
    def interrupt(done):
        raise KeyboardInterrupt

    np.save(source := tmp_path / "a.npy", [wave(t) for t in range(3)])
    path.write_text("precious")
    codec, options = antic.Codec(**TINY), {"overwrite": True, "warn_above": None}
    with pytest.raises(KeyboardInterrupt):
        antic.compress(source, path, codec, progress=interrupt, **options)
    assert path.read_text() == "precious" and set(tmp_path.iterdir()) == {source, path}
    antic.compress(source, path, codec, **options)
    assert antic.Reader(path).complete and set(tmp_path.iterdir()) == {source, path}


def test_compare_spans_the_whole_range_of_float64(tmp_path, path):
    np.save(
        source := tmp_path / "a.npy", np.array([1.5e308, -1.5e308, 1.5e308])[:, None, None] * np.ones((2, 3))
    )
    antic.compress(source, path, selector=antic.Uniform(every=2), tolerance=None)
    errors = antic.compare(source, path)
    assert errors["relative_l2"].tolist() == [0, 2, 0] and errors["max_error"].tolist() == [0, np.inf, 0]


def test_a_simulation_that_crashes_keeps_its_last_snapshot(path):
    with pytest.raises(ZeroDivisionError):
        written(path, (wave(1 / (3 - t)) for t in range(9)), selector=antic.Uniform(every=5))
    reader = antic.Reader(path)
    assert not reader.complete and reader.frames["time"].tolist() == [0, 2]


def test_a_full_disk_spoils_no_later_frame(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    codec = antic.Codec(**TINY, update="low-rank")
    with antic.Compressor(path, codec, antic.Uniform(), tolerance=None, warn_above=None) as compressor:
        compressor.add(wave(0), 0)
        with monkeypatch.context() as patch, pytest.raises(InputError, match="No space"):
            patch.setattr(os, "fsync", full)
            compressor.add(wave(1), 1)
        compressor.add(wave(2), 2)
    reader = antic.Reader(path)
    assert reader.complete and reader.times.tolist() == [0, 2]
    assert np.abs(reader.at(2) - wave(2)).max() / wave(2).std() == pytest.approx(
        reader.frames["max_error"][1]
    )


RUN = np.array([10 * wave(t / 10) for t in range(4)]).round()


@pytest.mark.parametrize("stored", [RUN.astype(">f4"), np.asfortranarray(RUN), RUN.astype("i1")])
def test_npy_and_hdf5_in_any_layout_give_the_same_snapshots(stored, tmp_path):
    np.save(tmp_path / "a.npy", stored)
    for source in (tmp_path / "a.npy", hdf5(tmp_path / "a.h5", w=stored)):
        series = antic.Series(source, interval=0.5)
        assert np.array_equal([each for _, each in series], RUN)
        assert (series.times.tolist(), series.nbytes) == ([0, 0.5, 1, 1.5], stored.nbytes)


def test_hdf5_times_and_extents_reach_the_file_and_errors_cover_skipped_frames(tmp_path, path):
    times = [0, 0.1, 0.4, 0.5]
    source = hdf5(tmp_path / "a.h5", w=RUN, clock=times, y=np.arange(10), x=np.linspace(-1, 1, 14))
    with h5py.File(source, "r+") as file:
        file["w"].dims[0].attach_scale(file["clock"])
    antic.compress(source, path, antic.Codec(**TINY), antic.Uniform(every=2), tolerance=None, warn_above=None)
    reader, errors = antic.Reader(path), antic.compare(source, path)
    assert (reader.times.tolist(), reader.extents) == (times, ((0, 9), (-1, 1)))
    assert errors["kept"].tolist() == [True, False, True, True]
    miss = 0.75 * reader.at(0) + 0.25 * reader.at(0.4) - RUN[1]
    assert errors["relative_l2"][1] == pytest.approx(np.linalg.norm(miss) / np.linalg.norm(RUN[1]))
    assert errors["max_error"][1] == pytest.approx(np.abs(miss).max())
    with pytest.raises(InputError, match="times differ"):
        antic.compare(antic.Series(source, interval=1), path)
    with pytest.raises(InputError, match="is the source"):
        antic.compress(source, source, overwrite=True)


@pytest.mark.parametrize(
    ("datasets", "options", "message"),
    [
        ({"u": RUN, "v": RUN}, {}, "one of: u, v"),
        ({"vorticity": RUN}, {"dataset": "vortcity"}, "Did you mean 'vorticity'"),
        ({"step_0": RUN[0]}, {}, "no dataset is"),
        ({"w": RUN, "t": [0, 1, 1, 2]}, {}, "frame 2 has 1"),
        ({"w": RUN}, {"times": [0, 1]}, "expected 4 numbers"),
        ({"w": RUN}, {"times": "t", "interval": 1}, "not both"),
        ({"w": [*RUN, RUN[0] * np.nan]}, {}, "frame 4: .*NaN"),
        ({"w": RUN, "attributes": {"_FillValue": 15}}, {}, "marked as missing"),
        ({"w": np.full((2, 3, 3), 1e20, "f4"), "attributes": {"missing_value": 1e20}}, {}, "as missing"),
        ({"w": RUN, "attributes": {"scale_factor": 2}}, {}, "packed"),
    ],
)
def test_a_bad_source_is_refused_before_any_training(datasets, options, message, tmp_path, path):
    with pytest.raises(InputError, match=message):
        series = antic.Series(hdf5(tmp_path / "a.h5", **datasets), **options)
        antic.compress(series, path, progress=lambda done: pytest.fail("trained"))
    assert not path.exists()


@pytest.mark.parametrize("size", [0, 7, 40, -8])
def test_a_source_cut_short_is_refused(size, tmp_path):
    np.save(tmp_path / "a.npy", RUN)
    for source in (tmp_path / "a.npy", hdf5(tmp_path / "a.h5", w=RUN)):
        source.write_bytes(source.read_bytes()[:size])
        with pytest.raises(InputError, match=source.name):
            antic.Series(source)
