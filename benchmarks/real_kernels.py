"""Fetch other projects' FP4 kernels from their wheels, and validate them unedited, or with faults planted.

python3 run.py real-kernels [NAME ...]            a verdict for each of examples/kernels/real
python3 run.py real-kernels --faults [NAME ...]   plant the faults of real_kernel_faults.yaml, one at a time
"""

import argparse
import fnmatch
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
import zipfile
from pathlib import Path
from typing import Any

from hwbed import InputError
from hwbed.core.io.documents import read_yaml, yaml_text
from hwbed.methods import kernels

ROOT = Path(__file__).resolve().parents[1]
DESCRIPTIONS, FETCHED = Path("examples/kernels/real"), Path("build/real-kernels")
WHEELS = {
    "flashinfer-python==0.7.8.post1": [
        "flashinfer/data/csrc/fp4_kv_*.cu",
        "flashinfer/data/csrc/tvm_ffi_utils.h",
        "flashinfer/data/csrc/nvfp4_attention_sm120/*",
        "flashinfer/data/csrc/nv_internal/*common/*",
        "flashinfer/data/csrc/nv_internal/tensorrt_llm/kernels/quantization*",
        "flashinfer/data/include/*",
        "flashinfer/*/native_qmma_reference.cu",
    ],
    "sglang==1.0.1": [
        "sglang/kernels/jit/include/*",
        "sglang/kernels/jit/csrc/*fp4*",
        "sglang/kernels/ops/quantization/mxfp4_quant_rows.py",
    ],
    "vllm==0.36.0": ["vllm/*/nvfp4_emulation_utils.py", "vllm/third_party/triton_kernels/*/mxfp_details/*"],
    "nvidia-modelopt==0.49.0": ["modelopt/torch/kernels/quantization/*.py"],
}
# Only source files are taken, so every machine asks for the same wheels.
_PLATFORM = ["--python-version=3.11", *(f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (28, 34))]


def fetch() -> None:
    for requirement, patterns in WHEELS.items():
        stamp, wanted = ROOT / FETCHED / f"{requirement}.fetched", "\n".join(patterns)
        if stamp.exists() and stamp.read_text() == wanted:
            continue
        print(f"Fetching {requirement} into {FETCHED} ...", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            options = ["-q", "--no-deps", "--only-binary=:all:", *_PLATFORM, "-d", folder]
            if subprocess.call([sys.executable, "-m", "pip", "download", *options, requirement]):
                sys.exit(f"pip could not download {requirement}.")
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                names = [name for each in patterns for name in fnmatch.filter(wheel.namelist(), each)]
                wheel.extractall(ROOT / FETCHED, names)
        stamp.write_text(wanted)


def verdicts(names: list[str]) -> None:
    for name in names:
        started, found = time.process_time(), kernels.validate(ROOT / DESCRIPTIONS / f"{name}.yaml")
        row = found.table.iloc[0]
        counts = f"{row['cases']} cases, {row['mismatches']:,} of {row['compared']:,} mismatch"
        print(
            f"{name}: {row['result']} ({row['check']}; {counts}; {time.process_time() - started:.0f} CPU s)"
        )
        for text in (*found.findings, *found.warnings):
            print(textwrap.indent(text, "    "), flush=True)


def _validate_copy(name: str, limits: dict[str, Any], fault: dict[str, Any] | None) -> kernels.Validation:
    with tempfile.TemporaryDirectory() as folder:
        for part in (DESCRIPTIONS, FETCHED):
            shutil.copytree(ROOT / part, folder / part)
        path = folder / DESCRIPTIONS / f"{name}.yaml"
        keys = read_yaml(path).data | limits
        path.write_text(yaml_text(keys))
        if fault:
            source = path.parent / keys["source"]
            source = source.with_name(fault.get("file", source.name))
            lines, at = source.read_text(encoding="utf-8").split("\n"), fault["line"] - 1
            if fault["old"] not in lines[at]:
                raise InputError(f"line {fault['line']} of {source.name} has no `{fault['old']}`.")
            lines[at] = lines[at].replace(fault["old"], fault["new"], 1)
            source.write_text("\n".join(lines), encoding="utf-8")
        return kernels.validate(path, backend="ptx")


def planted(names: list[str]) -> bool:
    """A fault counts as caught only if the unedited kernel passes the same cases."""
    plans, caught = read_yaml(Path(__file__).with_name("real_kernel_faults.yaml")).data, []
    for name in filter(plans.__contains__, names):
        limits, faults = plans[name]["with"], plans[name]["faults"]
        passes = _validate_copy(name, limits, None).ok
        print(f"{name}: {'ok' if passes else 'FAILS'} unedited")
        for about, fault in faults.items():
            found = _validate_copy(name, limits, fault)
            caught.append(passes and not found.ok)
            print(f"    {about}: {'MISSED' if found.ok else found.table['result'].iloc[0]}", flush=True)
    print(f"{sum(caught)} of {len(caught)} planted faults were caught.")
    return bool(caught) and all(caught)


def main() -> None:
    known = sorted(path.stem for path in (ROOT / DESCRIPTIONS).glob("*.yaml"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--faults", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.names).difference(known):
        parser.error(f"unknown kernel {min(unknown)}. Choose from: {', '.join(known)}.")
    fetch()
    if given.faults:
        sys.exit(not planted(given.names or known))
    verdicts(given.names or known)


if __name__ == "__main__":
    main()
