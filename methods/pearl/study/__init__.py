"""The `pearl` study: checks the settings against the data, and makes the cells."""

from dataclasses import dataclass

from hwbed.core.errors import InputError, about
from hwbed.core.study import Cell, Context, Metric, Result
from hwbed.methods.pearl import templates
from hwbed.methods.pearl.prompts import Prompt
from hwbed.methods.pearl.study import cases
from hwbed.methods.pearl.study.settings import LEAKS, REFILLS, Pearl
from hwbed.methods.pearl.study.summary import AUDIT, summarize
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs


@dataclass(frozen=True)
class Work:
    settings: Pearl
    part: str

    def run(self, context: Context) -> Result:
        from hwbed.methods.pearl.study.leaks import audit_neighbours, compare_leaks
        from hwbed.methods.pearl.study.refills import compare_refills

        cells = {REFILLS: compare_refills, LEAKS: compare_leaks, AUDIT: audit_neighbours}
        return cells[self.part](self.settings, context)


def _questions(settings: Pearl) -> list[str]:
    if not settings.documents:
        return [fact.question for fact in templates.facts(Context().rng("questions"), 16)]
    documents, questions = cases.own_documents(settings), cases.own_questions(settings)
    if settings.asked and settings.asked > len(questions):
        raise InputError(f"there are only {len(questions):,} questions with answers.", key=("asked",))
    texts = {document.text for document in documents}
    words = "|".join(map(cases.spelled, texts))
    for asked in questions:
        if asked.text not in texts and cases.spelled(asked.answer) not in words:
            message = f"no document has the answer of {asked.id}, '{asked.answer}'."
            raise InputError(f"{message} Answers must be quotations.", key=("questions",))
    return [asked.question for asked in questions]


def cells_of(settings: Pearl) -> list[Cell]:
    questions = _questions(settings)
    _, tokenizer = settings.checked()
    endings = (
        [templates.EXTRACTION] if settings.documents else [templates.EXTRACTION, templates.SECOND_QUESTION]
    )
    requests = [f"{question} {ending}" for question in questions for ending in endings]
    requests += settings.rewordings if LEAKS in settings.parts else ()
    with about("template"):
        longest = max(len(Prompt.of(tokenizer, settings.template, request)) for request in requests)
    settings.require_room(longest + settings.width + settings.plan().most_tokens, "passage_tokens")
    parts = (*settings.parts, AUDIT)
    return [Cell(Work(settings, part), {"part": part}, once=part == AUDIT) for part in parts]


def jobs_of(settings: Pearl, context: Context) -> Jobs:
    from hwbed.methods.pearl.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(
    settings=Pearl,
    cells=cells_of,
    summarize=summarize,
    costing=Costing(jobs_of, weightless=True, require=Pearl.require_config),
    metrics=(
        Metric("fact_accuracy", "PEARL's answers with the fact", higher_is_better=True),
        Metric("repeated_leakage", "PEARL's answers with the repeated identifier", higher_is_better=False),
    ),
)
