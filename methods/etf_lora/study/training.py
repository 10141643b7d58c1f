"""Builds one arm's adapters on a model, and trains them."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwbed.core.errors import InputError, require_packages, suggest
from hwbed.core.study import Context
from hwbed.methods.etf_lora.initialization import initialize
from hwbed.methods.etf_lora.study.examples import Example
from hwbed.methods.etf_lora.study.scoring import Scorer
from hwbed.methods.etf_lora.study.settings import Arm, EtfLora
from hwbed.methods.etf_lora.study.shortcuts import FrozenOutputs, blocks_of, trimmed
from hwbed.methods.shared.torch_setup import seed_of, seeded

_WARM_UP = 0.03


def target_layers(model: Any, settings: EtfLora) -> dict[str, Any]:
    """Return the linear layers to adapt, by name. The output head is never one."""
    require_packages("LoRA needs one more package", "peft")
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL
    from transformers.pytorch_utils import Conv1D

    adapted = blocks_of(model)[-settings.top_layers :] if settings.top_layers else model
    allowed = set(adapted.modules()) - {model.get_output_embeddings()}
    linear = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, (torch.nn.Linear, Conv1D)) and layer in allowed
    }
    chosen = set()
    for target in settings.targets or USUAL.get(model.config.model_type, ["all"]):
        if not (found := [name for name in linear if target == "all" or f".{name}".endswith(f".{target}")]):
            endings = ["all", *dict.fromkeys(name.rpartition(".")[2] for name in linear)]
            message = f"{settings.model.name} has no linear layer '{target}'. {suggest(target, endings)}"
            raise InputError(message, key=("targets",))
        chosen.update(found)
    return {name: layer for name, layer in linear.items() if name in chosen}


def width_of(layer: Any) -> int:
    return int(layer.weight.shape[1 if isinstance(layer, torch.nn.Linear) else 0])


def sampled(layers: Mapping[str, Any], most: int) -> dict[str, Any]:
    names = list(layers)
    places = np.linspace(0, len(names) - 1, min(most, len(names))).round().astype(int)
    return {names[place]: layers[names[place]] for place in places}


def _rate_share(settings: EtfLora, step: int) -> float:
    """The schedule. As a method of `Trainer`, it would make a reference cycle that keeps models in memory."""
    if settings.schedule == "constant":
        return 1.0
    steps, warm = settings.steps, math.ceil(_WARM_UP * settings.steps)
    if step < warm:
        return (step + 1) / warm
    return (1 + math.cos(math.pi * min((step - warm) / max(steps - warm, 1), 1))) / 2


class Trainer:
    """A model with one arm's adapters, and their optimizer. Dropout is off: arms differ only at the start."""

    def __init__(
        self,
        settings: EtfLora,
        arm: Arm,
        rate: float,
        first: Sequence[Example],
        context: Context,
        vocabulary: Sequence[int] = (),
        frozen: FrozenOutputs | None = None,
    ) -> None:
        """LoRA-GA starts from the gradient of the batch `first`."""
        import peft

        self.settings, base = settings, trimmed(settings.load(context.device), vocabulary)
        self.scorer = Scorer(settings.micro_batch, vocabulary, frozen)
        self.layers = target_layers(base, settings)
        config = peft.LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,
            target_modules=list(self.layers),
            fan_in_fan_out=not isinstance(next(iter(self.layers.values())), torch.nn.Linear),
            init_lora_weights=arm.start,
            **({"lora_ga_config": peft.LoraGAConfig()} if arm.start == "lora_ga" else {}),
        )

        def first_gradient() -> None:
            passes = -(-len(first) // settings.micro_batch)  # peft divides the gradient by these.
            Scorer(settings.micro_batch, vocabulary).backward(base.eval(), first, passes)

        with seeded(context, "adapters"):
            if arm.start == "lora_ga":
                with base.get_input_embeddings().register_forward_hook(lambda _, __, x: x.requires_grad_()):
                    peft.preprocess_loraga(base, config, first_gradient)
            self.model = peft.get_peft_model(base, config).eval()
        adapted = {name: base.get_submodule(name) for name in self.layers}
        self.a = {name: layer.lora_A["default"].weight for name, layer in adapted.items()}
        self.b = {name: layer.lora_B["default"].weight for name, layer in adapted.items()}
        self.peft_norms = self.norms() if arm.kind else torch.empty(0)
        start = partial(initialize, seed=seed_of(context, "frames"), steps=settings.coherence_steps)
        self.report = start(self.model, kind=arm.kind, norm=arm.norm) if arm.kind else None
        for weight in self.a.values():
            weight.requires_grad_(settings.train_a)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.SGD
        self._optimizer = optimizer(trained, lr=rate, weight_decay=0, foreach=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimizer, partial(_rate_share, settings))

    def norms(self) -> Tensor:
        return torch.stack([weight.detach().norm() for weight in self.a.values()]).cpu()

    def backward(self, batch: Sequence[Example]) -> Tensor:
        self._optimizer.zero_grad()
        return self.scorer.backward(self.model, batch)

    def follows(self, name: str, gradient: Tensor) -> bool:
        """Return whether B's gradient, after `backward`, is s·GAᵀ for this gradient G of the layer."""
        expected = self.settings.alpha / self.settings.rank * gradient @ self.a[name].detach().float().T
        tolerance = 1e-3 if self.settings.dtype == "float32" else 0.1
        return bool((self.b[name].grad - expected).norm() <= tolerance * expected.norm())

    def update(self) -> None:
        self._optimizer.step()
        self._schedule.step()
