"""A pasted server command, as `hwbed import` reads it. The page keeps its own GPU and traffic."""

from hwbed.core.errors import InputError
from hwbed.explorer.allowed import SETUP, written_out
from hwbed.explorer.job import Answer, Job
from hwbed.explorer.setups import only, without
from hwbed.serving.commands import import_command

_KEPT = ("seed", "repeats", "gpu", "workload", "targets")
_NOTES_FOR_THE_COMMAND_LINE = ("No GPU was given", "The workload", "The model was not fetched")


def answer(job: Job) -> Answer:
    """Nothing is loaded here. The set-up meets the gate when the page asks for its figures."""
    text, setup = job.request.get("text"), job.request.get("setup")
    if not isinstance(text, str) or not isinstance(setup, dict):
        raise InputError("expected a command's text, and the present set-up.")
    imported = import_command(text, folder=None)  # With no folder it reads no file.
    server = written_out(SETUP, without(imported.scenario, "study", *_KEPT))
    return {
        "setup": only(setup, *_KEPT) | server,
        "notes": [note for note in imported.notes if not note.startswith(_NOTES_FOR_THE_COMMAND_LINE)],
    }
