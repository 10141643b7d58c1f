"""The `etf-lora` study: its cells and its jobs. Only running it imports torch."""

from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.study import Cell, Context, Metric
from hwbed.methods.etf_lora.study.examples import Corpus, read_corpus
from hwbed.methods.etf_lora.study.settings import UNTRAINED, EtfLora
from hwbed.methods.etf_lora.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs

# The singular directions that an arm takes from each weight or gradient, for each unit of rank.
_DIRECTIONS = {"pissa": 1, "lora-ga": 2}
_MOST_CUT = 0.1


def _require_directions(settings: EtfLora, layers: dict[str, Any]) -> None:
    narrowest = min(min(layer.weight.shape) for layer in layers.values())
    for arm in settings.arms:
        if (each := _DIRECTIONS.get(arm, 0)) * settings.rank > narrowest:
            message = f"{arm} takes a rank of at most {narrowest // each:,} in these layers."
            raise InputError(message, key=("rank",))


def _most_tokens(settings: EtfLora, corpus: Corpus) -> int:
    """Use the records' lengths, not the limits, so that short records suit a model of short context."""
    examples = (*corpus.training, *corpus.tuning, *corpus.held_out)
    lengths = [len(each.prompt) + len(each.answer) for each in examples]
    if settings.accuracy:
        lengths += [len(each.prompt) + settings.answer_tokens for each in corpus.held_out]
    return max(lengths)


def cells_of(settings: EtfLora) -> list[Cell]:
    model, tokenizer = settings.checked()
    from hwbed.methods.etf_lora.study.cells import Run, Training
    from hwbed.methods.etf_lora.study.survey import Survey
    from hwbed.methods.etf_lora.study.training import target_layers

    _require_directions(settings, target_layers(model, settings))
    corpus = read_corpus(settings, tokenizer)
    settings.require_room(_most_tokens(settings, corpus), "answer_tokens")
    cut = sum(example.cut for example in corpus.held_out)
    if settings.accuracy and cut > _MOST_CUT * len(corpus.held_out):
        message = f"this cuts the final number off {cut:,} held-out answers, so accuracy would mean little."
        raise InputError(f"{message} Raise it.", key=("answer_tokens",))
    runs = [Run(UNTRAINED), *(Run(arm, rate) for arm in settings.arms for rate in settings.learning_rates)]
    if settings.top_layers:  # The runs share the layers below, so they share a cell.
        cells = [Cell(Training(settings, corpus, runs))]
    else:
        cells = [Cell(Training(settings, corpus, [run]), run._asdict()) for run in runs]
    if settings.capture_draws:
        cells.append(Cell(Survey(settings, corpus, settings.capture_draws), {"part": "capture"}, once=True))
    return cells


def jobs_of(settings: EtfLora, context: Context) -> Jobs:
    from hwbed.methods.etf_lora.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(
    settings=EtfLora,
    cells=cells_of,
    summarize=summarize,
    costing=Costing(jobs_of, weightless=True, require=EtfLora.require_config),
    rivals="arm",
    metrics=(
        Metric("held_out_loss", "Held-out loss", higher_is_better=False),
        Metric("accuracy", "Accuracy", higher_is_better=True),
    ),
)
