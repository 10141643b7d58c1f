"""The `detailmaster` study's cells."""

import io
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import pandas as pd

from hwbed.core.errors import about
from hwbed.core.study import Context, Result, unwatched
from hwbed.methods.detailmaster.construction import checked_sources, construct
from hwbed.methods.detailmaster.evaluation import joined_under, with_tokens
from hwbed.methods.detailmaster.generation import generate, name_of, planned, require_pipeline
from hwbed.methods.detailmaster.items import DIMENSIONS, Item, items_of, numbered
from hwbed.methods.detailmaster.panel import convened, opened_store
from hwbed.methods.detailmaster.pictures import find_pictures
from hwbed.methods.detailmaster.records import CLASSES, read_records, records_text
from hwbed.methods.detailmaster.rules import BOXES
from hwbed.methods.detailmaster.scenes import Scene, random_scenes
from hwbed.methods.detailmaster.scoring import bias_warnings, scored, work_by_picture
from hwbed.methods.detailmaster.study import inputs
from hwbed.methods.detailmaster.study.control import mixed_up
from hwbed.methods.detailmaster.study.settings import Captions, DetailMaster, Images, Scenes
from hwbed.methods.detailmaster.truncation import audit, token_ends, tokenizer_of
from hwbed.methods.detailmaster.validation import with_truth


def _seed(context: Context, purpose: str) -> int:
    return int(context.rng(purpose).integers(2**31))


def _between(context: Context, start: float, end: float) -> Callable[[float], None]:
    return lambda done: context.progress(start + (end - start) * done)


def _folded(item: Item) -> tuple[str, ...]:
    return tuple(part.casefold() for part in item)


def _reuse_warnings(count: int, settings: DetailMaster) -> list[str]:
    text = (
        f"{count:,} replies were reused from {settings.cache}. Delete it if a model of your own has changed "
        "outside its Python file, under the same name."
    )
    return [text] if count else []


def _png(scene: Scene) -> bytes:
    scene.picture().save(content := io.BytesIO(), "PNG")
    return content.getvalue()


@dataclass(frozen=True)
class Audit:
    settings: DetailMaster

    def run(self, context: Context) -> Result:
        records = list(numbered(inputs.records_of(self.settings, context)).values())
        tokenizer, windows = tokenizer_of(self.settings.tokenizer), self.settings.windows
        audits = {window: audit(records, tokenizer=tokenizer, window=window) for window in windows}
        table = joined_under("window", audits)
        tokens = pd.Series([len(token_ends(tokenizer, record.polished_prompt)) for record in records])
        items = [item for record in records for item in items_of(record)]
        every = Counter(item.kind for item in items)
        last = Counter(item.kind for record in records for item in items_of(record, repeated_names="last"))
        styles = Counter(item.text for item in items if item.kind == "style")
        counts = {
            "records": len(records),
            **{kind: every[kind] for kind in DIMENSIONS},
            **{f"{kind}_last": last[kind] for kind in CLASSES},
            "mean_tokens": round(tokens.mean(), 2),
            "min_tokens": tokens.min(),
            "max_tokens": tokens.max(),
            "kept_percent": round(100 * table["share"].iloc[0], 1),
            "with_the_commonest_style": max(styles.values(), default=0),
        }
        counted = pd.DataFrame({"count": list(counts), "value": list(counts.values())})
        return Result({}, {"truncation": table, "counts": counted, "lengths": tokens.to_frame("tokens")})


@dataclass(frozen=True)
class Scored:
    settings: DetailMaster
    images: Images
    has_control: bool = False

    def check(self) -> None:
        records, images = inputs.records_of(self.settings, Context()), self.images
        keys = work_by_picture(records, self.settings.rules.as_rules)
        if images.pipeline:
            planned(records, name_of(images.pipeline), images.folder, None, images.options, images.dtype)
            require_pipeline(images.pipeline)
        else:
            find_pictures(images.folder, keys)

    def run(self, context: Context) -> Result:
        settings, images, warnings = self.settings, self.images, []
        records, middle = inputs.records_of(settings, context), 0.5 if images.pipeline else 0.0
        if images.pipeline:
            made = generate(
                records,
                images.pipeline,
                images.folder,
                seed=context.seed,
                options=images.options,
                device=context.device,
                dtype=images.dtype,
                progress=_between(context, 0, middle),
            )
            if withheld := (made["status"] == "withheld").sum():
                warnings.append(f"The safety checker of {images.pipeline} withheld {withheld:,} pictures.")
        with convened(**inputs.models(settings, context.device), cache=settings.cache) as panel:
            rules, progress = settings.rules.as_rules, _between(context, middle, 1)
            result, tables = scored(panel, records, images.folder, rules, progress), {}
            if self.has_control:
                tables["mixed_up"] = mixed_up(panel, records, images.folder, rules, result.items)[
                    ["image", "passed"]
                ]
        warnings += [*bias_warnings(result.items), *_reuse_warnings(result.reused, settings)]
        items = with_tokens(result, settings.tokenizer)
        return Result({"unscorable": result.unscorable}, {"items": items, **tables}, warnings=warnings)


@dataclass(frozen=True)
class Validated:
    settings: DetailMaster

    def run(self, context: Context) -> Result:
        settings, seed = self.settings, _seed(context, "scenes")
        rules = replace(settings.rules.as_rules, mini=False)
        sizes = settings.validation or Scenes()
        scenes = random_scenes(sizes.scenes, 2, seed)
        few = scenes[: sizes.compared_scenes]
        with convened(**inputs.models(settings, context.device), cache=None) as panel:
            main = with_truth(panel, scenes, seed, rules, _between(context, 0, 0.9))
            tables = {"planted": with_tokens(main, settings.tokenizer)}
            regions = with_truth(panel, scenes, seed, replace(rules, location="regions"), unwatched).items
            tables["planted_regions"] = regions[regions["kind"] == "location"]
            if few:
                others = {b: with_truth(panel, few, seed, replace(rules, boxes=b), unwatched) for b in BOXES}
                tables["planted_rules"] = pd.concat(each.items.assign(boxes=b) for b, each in others.items())
        files = {f"shapes_{scene.name}.png": _png(scene) for scene in scenes}
        files["planted.json"] = records_text(main.records).encode()
        tables = {name: table.reset_index(drop=True) for name, table in tables.items()}
        return Result({"unscorable": main.unscorable}, tables, files)


@dataclass(frozen=True)
class Constructed:
    settings: DetailMaster

    @property
    def own(self) -> Captions:
        return self.settings.construction or Captions()

    def scenes(self, context: Context) -> list[Scene]:
        own = self.own
        return [] if own.captions else random_scenes(own.scenes, 4, _seed(context, "captioned scenes"))

    def check(self) -> None:
        own = self.own
        checked_sources(inputs.captioned(own, Context(), self.scenes(Context())), own.dataset)

    def run(self, context: Context) -> Result:
        own, scenes = self.own, self.scenes(context)
        built = construct(
            inputs.captioned(own, context, scenes),
            **inputs.models(self.settings, context.device),
            dataset=own.dataset,
            characters=own.characters,
            boxes=own.boxes,
            max_tokens=own.max_tokens,
            cache=self.settings.cache if own.captions else None,
            progress=context.progress,
        )
        truths = {f"{scene.name}.png": set(map(_folded, scene.truths())) for scene in scenes}
        rows = [
            (record.image_id, *item, record.polished_prompt, _folded(item) in truths.get(record.image_id, ()))
            for record in built.records
            for item in items_of(record)
        ]
        kept = pd.DataFrame(rows, columns=["image", "kind", "character", "text", "prompt", "in_the_scene"])
        kept = kept if scenes else kept.drop(columns="in_the_scene")
        files = {f"{own.dataset}_{scene.name}.png": _png(scene) for scene in scenes}
        files |= {"benchmark.json": records_text(built.records).encode()} if built.records else {}
        tables = {"decisions": built.log, "annotations": kept}
        warnings = _reuse_warnings(built.reused, self.settings)
        return Result({"records": len(built.records)}, tables, files, warnings=warnings)


def require_inputs(settings: DetailMaster) -> None:
    if settings.benchmark:
        read_records(settings.benchmark.path)
    cached = "evaluation" in settings.chosen or bool(settings.captions)
    inputs.require_models(settings, named=cached)
    with about("tokenizer"):
        tokenizer_of(settings.tokenizer)
    with about("cache"), opened_store(settings.cache if cached else None):
        pass
