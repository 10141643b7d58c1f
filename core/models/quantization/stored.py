"""Gives each matrix of a model the precision that its checkpoint stores it in.

Unquantized weights count as 16 bits whatever `torch_dtype` says, since vLLM serves them so.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from hwbed.core.io.documents import Document
from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import BF16, Layer, Matrix, Precision
from hwbed.core.models.model import Model
from hwbed.core.models.precision import grouped, stored_as
from hwbed.core.models.quantization import methods, targeted
from hwbed.core.models.quantization.modelopt import modelopt
from hwbed.core.models.quantization.scheme import Module, Scheme

_METHODS: Mapping[str, Callable[[Config], Scheme]] = {
    "awq": methods.awq,
    "bitsandbytes": methods.bitsandbytes,
    "compressed-tensors": targeted.compressed_tensors,
    "fbgemm_fp8": methods.fbgemm_fp8,
    "fp8": methods.fp8,
    "gptq": methods.gptq,
    "modelopt": modelopt,
    "mxfp4": methods.mxfp4,
    "mxfp8": methods.mxfp8,
    "quark": targeted.quark,
    "w4afp8": methods.w4afp8,
}
_OTHER_NAMES = {
    "auto_awq": "awq",
    "awq_marlin": "awq",
    "auto_gptq": "gptq",
    "gptq_marlin": "gptq",
    "compressed_tensors": "compressed-tensors",
    "deepseek_v4_fp8": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
}
_HEAD = Module("head", ("lm_head", "language_model.lm_head", "head"))


def as_stored(model: Model, outer: Config, text: Config, sidecar: Document | None, layers_name: str) -> Model:
    config = _quantization_config(outer, text, sidecar)
    if config is None:
        return model
    scheme = _scheme(replace(config, defaults={"expert_dtype": text.text("expert_dtype")}))
    if scheme.method == "mxfp4" and not model.expert_layers:
        raise config.error("quant_method", "mxfp4 quantizes only experts, and this model has none.")

    roots = list(dict.fromkeys([layers_name, "model.layers"]))
    if text.document is not outer.document or model.tower_parameters:
        roots += ["language_model.model.layers", "model.language_model.layers"]
    layers = (
        (index, _stored(group.layer, [f"{root}.{index}" for root in roots], scheme))
        for group in model.groups
        for index in group.indices
    )
    mtp = []
    for number, group in enumerate(model.mtp):
        places = [f"{root}.{group.indices[0]}" for root in roots]
        places += [
            f"{root}.{number}" for root in ("mtp", "mtp.layers", "model.mtp.layers", "model.mtp_layers")
        ]
        mtp.append(replace(group, layer=_stored(group.layer, places, scheme, in_mtp=True)))
    return replace(
        model,
        groups=grouped(layers),
        mtp=tuple(mtp),
        head=replace(model.head, precision=BF16 if model.tied_head else scheme.precision(_HEAD)),
        quantization=scheme.method,
        fp8_kv=scheme.fp8_kv,
        notes=model.notes + scheme.notes,
    )


def _quantization_config(outer: Config, text: Config, sidecar: Document | None) -> Config | None:
    beside = Config(sidecar, fixed={"quant_method": "modelopt"}) if sidecar else None
    own, inner = outer.section("quantization_config"), text.section("quantization_config")
    found = (
        each for each in (own, beside, inner, outer.section("compression_config")) if each and each.written()
    )
    config = next(found, None)
    if config is None:
        return None
    if beside and config.get("quant_algo") == "MIXED_PRECISION" and config.get("quantized_layers") is None:
        return beside
    if outer.get("model_type") == "kimi_k3" and config.get("format") == "mxfp4-pack-quantized":
        return config.fixing(
            quant_method="mxfp4"
        )  # Its `ignore` misses some 16-bit matrices. vLLM does this too.
    return config


def _scheme(config: Config) -> Scheme:
    method = config.text("quant_method").lower()
    if method.startswith("modelopt") or (
        not method and (config.get("quant_algo") or config.get("quantization"))
    ):
        method = "modelopt"
    elif not method and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        method = "bitsandbytes"
    if not method:
        raise config.error("quant_method", "this is required, and missing.")
    read = _METHODS.get(_OTHER_NAMES.get(method, method))
    if read is None:
        raise config.error(
            "quant_method", f"cannot cost the quantization '{method}'. Known: {', '.join(_METHODS)}."
        )
    return read(config)


def _stored(layer: Layer, places: Sequence[str], scheme: Scheme, *, in_mtp: bool = False) -> Layer:
    """`places` are the spellings of the layer's own name."""

    def spelled(*names: str) -> tuple[str, ...]:
        return tuple(f"{place}.{name}" for name in dict.fromkeys(names) for place in places)

    def dense(matrix: Matrix) -> Precision:
        fused = f"{matrix.name.rpartition('.')[0]}.{matrix.fused}" if matrix.fused else matrix.name
        return scheme.precision(Module("linear", spelled(matrix.name, fused), in_mtp=in_mtp))

    routed = BF16
    if layer.experts:
        last = layer.experts.matrices[-1].name
        module = last.partition(".0.")[0]
        routed = scheme.precision(
            Module("experts", spelled(module), spelled(last, f"{module}.0.down_proj"), in_mtp)
        )
    return _unfused_where_mixed(stored_as(layer, dense, routed))


def _unfused_where_mixed(layer: Layer) -> Layer:
    """Matrices in different formats cannot run as one product."""
    first: dict[str, Precision] = {}
    mixed = {
        each.fused
        for each in layer.matrices
        if first.setdefault(each.fused, each.precision) != each.precision
    }
    if mixed <= {""}:
        return layer
    return replace(
        layer,
        matrices=tuple(replace(each, fused="") if each.fused in mixed else each for each in layer.matrices),
    )
