"""Which parameter of a transformers model each tensor of a checkpoint becomes.

transformers renames modules as it loads, stacks experts, and joins or splits some projections.
"""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from hwbed.core.errors import InputError, missing_extra
from hwbed.emu.checkpoint.experts import expert_of
from hwbed.emu.checkpoint.layout import WEIGHT
from hwbed.emu.checkpoint.safe_loading import loading, require_no_kernels, without_hub_kernels
from hwbed.emu.checkpoint.source import CONFIG, Source

_STACK_OF = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "down_proj": "down_proj"}


def has_transformers() -> bool:
    return find_spec("torch") is not None and find_spec("transformers") is not None


def architecture(source: Source) -> tuple[Any, Any]:
    """Return the transformers class that saved a checkpoint, and its config with no quantization."""
    if not has_transformers():
        raise missing_extra("running a model needs more packages", "torch transformers")
    with loading(source.name) as transformers:
        plain, kind = _unquantized(source.config), source.config.get("model_type")
        require_no_kernels(plain)
        if kind not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"transformers has no model of the type '{kind}', and hwbed runs no code of a model's own."
                if kind
                else f"it needs a {CONFIG} with a model_type."
            )
        config = transformers.CONFIG_MAPPING[kind].from_dict(plain)
        saved = [getattr(transformers, name, None) for name in config.architectures or ()]
        heads = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        usual = heads if type(config) in heads else transformers.MODEL_MAPPING
        models = [
            each
            for each in saved
            if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)
        ]
        if not models and type(config) not in usual:
            raise InputError(f"transformers exports no class for the type '{kind}'.")
        return models[0] if models else usual[type(config)], config


def _unquantized(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _unquantized(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def empty_model(source: Source) -> Any:
    """Return the model with no weights, on the meta device."""
    kind, config = architecture(source)
    import torch

    with loading(source.name), without_hub_kernels(), torch.device("meta"):
        return kind(config)


class Renamer:
    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        steps = get_model_conversion_mapping(model)
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]
        self._renamings = [step for step in steps if not isinstance(step, WeightConverter)]
        self._prefix, self._state = model.base_model_prefix, model.state_dict()

    def parameters(self, tensor: str) -> list[str]:
        """Return the parameters that a tensor fills: as a rule one, and none if it is unused."""
        from transformers.core_model_loading import rename_source_key

        first, pattern = rename_source_key(
            tensor, self._renamings, self._converters, self._prefix, self._state
        )
        ends = next(
            (step.target_patterns for step in self._converters if pattern in step.source_patterns), [""]
        )
        names = [first.replace(ends[0], end) for end in ends]
        return [name for name in names if name in self._state] or ([tensor] if tensor in self._state else [])

    def stack_for(self, tensor: str) -> str | None:
        """Return the stack that one expert's matrix belongs in, if transformers would not put it there."""
        expert = expert_of(tensor.removesuffix(WEIGHT))
        if expert is None or expert.part not in _STACK_OF or self.parameters(tensor):
            return None
        stack = f"{expert.container}.{_STACK_OF[expert.part]}"
        return stack if self.parameters(stack) else None

    def layers(self, tensors: Iterable[str]) -> dict[str, list[str]]:
        """Return, by tensor, the names of the modules or stacks that hold it."""
        found = {tensor: self.parameters(self.stack_for(tensor) or tensor) for tensor in tensors}
        return {tensor: [name.removesuffix(WEIGHT) for name in names] for tensor, names in found.items()}
