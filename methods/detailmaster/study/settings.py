"""The settings of the `detailmaster` study."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    model_validator,
)

from hwbed.core.errors import InputError, Key
from hwbed.core.io.code_setting import Code, CodeSetting
from hwbed.core.io.documents import inline
from hwbed.core.io.files import PathText
from hwbed.core.memory import Need
from hwbed.core.models.hub import is_hub_id
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    FileSetting,
    NonNegative,
    OpenShare,
    Settings,
    Sources,
    Whole,
    one_of,
)
from hwbed.methods.detailmaster.default_judge import JUDGE
from hwbed.methods.detailmaster.items import DIMENSIONS, REPEATED_NAMES, SUFFIXES
from hwbed.methods.detailmaster.rules import BOXES, LOCATIONS, Rules
from hwbed.methods.detailmaster.truncation import TOKENIZER
from hwbed.methods.shared.experiment.settings import Workload
from hwbed.methods.shared.language.model import MODEL_FILES

PARTS = ("window", "audit", "evaluation", "validation", "construction")
TOKEN_COUNTS = ("mean_tokens", "min_tokens", "max_tokens", "kept_percent")
COUNTS = ("records", *DIMENSIONS, "object_last", "animal_last", "person_last", *TOKEN_COUNTS)


def _path(value: Any, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path):
        raise InputError(f"expected a path, got {inline(value)}.")
    return Sources.of(info).path(value)


def _source(value: Any, info: ValidationInfo) -> str:
    if (folder := _path(value, info)).is_dir():
        return PathText(Sources.of(info).record_folder(folder, *MODEL_FILES))
    if not is_hub_id(str(value)):
        raise InputError(f"'{inline(value)}' is not a model's folder, or a Hugging Face id (owner/name).")
    return str(value)


def _source_or_code(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, Code) or ".py:" in str(value) or str(value).endswith(".py"):
        return TypeAdapter(CodeSetting).validate_python(value, context=info.context)
    return _source(value, info)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


PathSetting = Annotated[Path, PlainValidator(_path), PlainSerializer(str)]
Source = Annotated[str, PlainValidator(_source)]
SourceOrCode = Annotated[Any, PlainValidator(_source_or_code), PlainSerializer(str)]
Dtype = Annotated[str, one_of("dtype", "float32", "bfloat16", "float16")]
BoxRule = Annotated[str, one_of("rule", *BOXES)]


class Model(Settings):
    shorthand = "model"

    model: SourceOrCode
    """A Hugging Face id or folder; or your own object, as mine.py:name."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        if isinstance(self.model, Code):
            yield from (
                ((key,), Because("the model is your own object", "set it in that object"))
                for key, _ in self
                if key != "model"
            )


class DetectorModel(Model):
    """An OWL-ViT model, or an object with `detect`."""

    model: SourceOrCode = TOKENIZER
    """A Hugging Face id or folder; or your own object, as mine.py:name."""
    threshold: OpenShare = 0.05
    """The least score of a box."""


class JudgeModel(Model):
    """A vision-language model, or an object with `ask`."""

    model: SourceOrCode = JUDGE
    """A Hugging Face id or folder; or your own object, as mine.py:name. The default is the paper's judge,
    which has 17 GB of weights."""
    dtype: Dtype | None = None
    """By default float32 on a CPU, and bfloat16 on a GPU."""
    tiles: bool = False
    """Let SmolVLM split a picture into as many as 17 parts, each as costly as the whole."""
    batch_size: Count = 16
    """Questions answered together."""


class Images(Settings):
    """A folder of pictures, each named by its record: docci_test_03408.png for docci and test_03408.jpg."""

    shorthand = "folder"

    folder: PathSetting
    """Its name labels its scores."""
    pipeline: Source | None = None
    """A diffusers pipeline's id or folder. It makes the pictures that the folder lacks."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Passed to each call of the pipeline, such as num_inference_steps and max_sequence_length."""
    dtype: Dtype | None = None
    """By default float32 on a CPU, and bfloat16 on a GPU."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        if not self.pipeline:
            yield from (
                ((key,), Because("there is no `pipeline`", "set `pipeline`")) for key in ("options", "dtype")
            )

    @model_validator(mode="after")
    def _recorded(self, info: ValidationInfo) -> Self:
        Sources.of(info).record_folder(self.folder, *SUFFIXES, ".json")
        if self.pipeline:
            Sources.of(info).written.add(self.folder)
        return self


class Scoring(Settings):
    """Where the official code and its intent differ."""

    boxes: BoxRule = "similarity"
    """When the detector's and the judge's boxes disagree: `similarity` keeps the crop more like the name, and
    `official` calls the character absent. `detector` never asks the judge for a box."""
    repeated_names: Annotated[str, one_of("rule", *REPEATED_NAMES)] = "all"
    """Score `all` entries of a repeated name, or only the `last`, as the official code does."""
    location: Annotated[str, one_of("rule", *LOCATIONS)] = "nearest"
    """Test the box against the `regions`; do so, but give a box that is in none the `nearest`; or ask the
    `judge`, as the official code does."""
    mini: bool = False
    """Score only each record's mini_bench_target."""

    @property
    def as_rules(self) -> Rules:
        return Rules(**dict(self))


class Window(Settings):
    """Pictures that a faultless generator draws from the start of a prompt, and from all of it."""

    scenes: Count = 200
    """Prompts in each repeat, each about four shapes."""
    tokens: Annotated[Count, Field(ge=3)] = 77
    """The short window, with its special tokens."""
    others: tuple[Annotated[Count, Field(ge=3)], ...] = (24, 48, 100, 128)
    """More windows, for the figure."""

    def memory(self) -> Iterator[Need]:
        yield Need(("scenes",), 600_000 * self.scenes)


class Scenes(Settings):
    """Rendered pictures of two shapes, with true and false prompts."""

    scenes: Count = 12
    """Scenes in each repeat. The judge reads about four views of each."""
    compared_scenes: Whole = 2
    """This many are also scored under each rule for `boxes`."""

    def memory(self) -> Iterator[Need]:
        yield Need(("scenes",), 600_000 * self.scenes)  # Every picture is held, at 512 × 416.


class Captions(Settings):
    """Captioned pictures to make prompts from."""

    shorthand = "captions"

    captions: FileSetting | None = None
    """A table with the columns image and caption; or file_name and text; or image_file and description.
    By default, rendered scenes of four shapes."""
    folder: PathSetting | None = None
    """Where the pictures are. By default, beside the table of captions."""
    scenes: Count = 1
    """How many scenes to render, if there are no `captions`."""
    dataset: str = "own"
    """The records' dataset_target."""
    characters: tuple[Count, Count] = (4, 8)
    """The fewest and most main characters of a picture that is kept."""
    boxes: BoxRule = "similarity"
    """As in `rules`."""
    max_tokens: Count = 1024
    """The most tokens in each reply, and so in the prompt."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.captions:
            yield ("scenes",), Because("there are `captions`", "remove `captions`")
        else:
            yield ("folder",), Because("there are no `captions`", "set `captions`")

    @model_validator(mode="after")
    def _checked_and_recorded(self, info: ValidationInfo) -> Self:
        if self.characters[0] > self.characters[1]:
            raise InputError("give the fewest first, and then the most.", key=("characters",))
        if self.captions:
            Sources.of(info).record_folder(self.folder or self.captions.path.parent, *SUFFIXES)
        return self


class DetailMaster(Workload):
    """DetailMaster: scores pictures against long prompts, builds such prompts, and measures its evaluator."""

    parts: Distinct[Annotated[str, one_of("part", *PARTS)]] | None = None
    """Any of window, audit, evaluation, validation and construction. By default each runs if it has its
    settings: `images` gives audit and evaluation, and a `judge` with no pictures of yours gives validation.
    With none of those, window and audit run."""
    benchmark: FileSetting | None = None
    """The official JSON. By default, the prompts of 40 rendered scenes."""
    images: Annotated[Distinct[Images], BeforeValidator(_listed)] | None = None
    """One or more sets of pictures to score. Each is compared with the one before."""
    detector: DetectorModel = DetectorModel()
    """Finds the characters."""
    judge: JudgeModel = JudgeModel()
    """Answers the questions."""
    matcher: Model | None = None
    """A BLIP retrieval model, or an object with `match`, to choose between boxes. By default, the judge."""
    rules: Scoring = Scoring()
    """How items are scored."""
    cache: PathSetting = Path("detailmaster-replies.sqlite")
    """Keeps the models' replies about your pictures, so that a stopped run resumes."""
    tokenizer: Source = TOKENIZER
    """Measures prompts. The default has CLIP's vocabulary."""
    windows: Distinct[Annotated[Count, Field(ge=3)]] = (77, 256, 512)
    """The text encoders' limits to audit, in tokens."""
    length_bins: Count = 4
    """Bands of prompt length, with about equally many prompts."""
    expected: dict[Annotated[str, one_of("count", *COUNTS)], NonNegative] = Field(default_factory=dict)
    """Values that the table `counts` must have, to check a copy of the benchmark."""
    matters: Annotated[float, Field(gt=0, le=100)] = 2
    """The smallest gain that would matter to you, in points of all items passed."""
    window: Window = Window()
    """Measures what a short window loses."""
    validation: Scenes | None = None
    """Measures the evaluator."""
    construction: Captions | None = None
    """Builds prompts."""

    @property
    def captions(self) -> FileSetting | None:
        return self.construction.captions if self.construction else None

    @property
    def chosen(self) -> tuple[str, ...]:
        is_own = bool(self.images or self.captions)
        is_judged = bool(self.model_fields_set & {"judge", "detector", "matcher"})
        wanted = {
            "window": not (is_own or is_judged or self.validation or self.construction),
            "audit": self.images or not is_own,
            "evaluation": self.images,
            "validation": self.validation or (is_judged and not is_own),
            "construction": self.captions if is_own else self.construction,
        }
        return self.parts or tuple(part for part in PARTS if wanted[part])

    @property
    def uses_models(self) -> bool:
        return bool(set(self.chosen) - {"window", "audit"})

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        for key, part in (("images", "evaluation"), ("expected", "audit"), ("window", "window")):
            if part not in self.chosen:
                yield (key,), Because(f"`parts` has no {part}", f"add {part} to `parts`")
        if "construction" not in self.chosen:
            yield (
                ("construction", "captions"),
                Because("`parts` has no construction", "add construction to `parts`"),
            )
        if not {"audit", "evaluation"} & set(self.chosen):
            yield ("benchmark",), Because("`parts` has no audit or evaluation", "add one of them to `parts`")

    @model_validator(mode="after")
    def _has_its_pictures(self) -> Self:
        if "evaluation" in self.chosen and not self.images:
            raise InputError("the evaluation needs a folder of pictures.", key=("images",))
        names = [each.folder.resolve().name for each in self.images or ()]
        if len(set(names)) < len(names):
            raise InputError("scores go by their folder's name, and two have the same.", key=("images",))
        return self
