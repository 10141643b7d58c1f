"""The hardware view's jobs: training the full model, and the baseline that has neither module."""

from functools import partial
from typing import Any

import torch

from hwbed.core.errors import about
from hwbed.core.study import Context
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms
from hwbed.methods.shared.torch_setup import initialised_from
from hwbed.methods.tft_dsg import training
from hwbed.methods.tft_dsg.network import GroundingNetwork
from hwbed.methods.tft_dsg.options import Design
from hwbed.methods.tft_dsg.proposals import scale_for
from hwbed.methods.tft_dsg.study.corpus import corpus_of
from hwbed.methods.tft_dsg.study.settings import ARMS, BASELINE, FULL, TftDsg

_SCENES = 4
_ADDED_TOKENS = 3
"""A sentence has about a token for each word, and these: its start, its full stop and its end."""


def jobs(settings: TftDsg, context: Context) -> Jobs:
    """The frozen text encoder runs once for each sentence, so only its width is needed."""
    corpus, budget = corpus_of(settings, context, most_scenes=_SCENES), settings.training
    with about("text_encoder"):
        width = settings.text_encoder.any_config().get_text_config().hidden_size
    sizes = settings.network.model_dump() | {"scale": scale_for(corpus.scans.values(), settings.network)}

    def descending(modules: dict[str, Any], batch: int) -> Call:
        with initialised_from(0):
            network = GroundingNetwork(Design.model_validate(sizes | modules), width).to(context.device)
            said = {
                each.text: torch.randn(len(each.text.split()) + _ADDED_TOKENS, width) for each in corpus.train
            }
        enough = corpus.train * -(-2 * batch // len(corpus.train))
        words, rng = [said[each.text] for each in enough], context.rng("batches")
        return Call(
            training.grounding(network, corpus.scans, enough, words, batch, budget.learning_rate, rng).step
        )

    terms = Terms(
        method="TFT with DSG",
        baseline="the baseline",
        job=f"{budget.steps:,} steps of {budget.batch_size:,} sentences",
        batch_key="training.batch_size",
        batch=budget.batch_size,
        gain="^TFT with DSG beats the baseline",
        left_out="proposals, pretraining, the shared start, the text encoder, and the scenes' memory",
    )
    return Jobs(
        terms,
        [
            Step("a training step", partial(descending, ARMS[FULL]), method=budget.steps),
            Step(
                "a training step of the baseline", partial(descending, ARMS[BASELINE]), baseline=budget.steps
            ),
        ],
    )
