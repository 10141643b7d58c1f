"""The Fatigue Index's arithmetic, and its monitor against full forward passes."""

import json
import threading
from dataclasses import asdict

import numpy as np
import pandas as pd
import peft
import pytest
import tiny_models
import torch
import transformers

from hwbed import InputError
from hwbed.methods.fatigue import PUBLISHED, Monitor, Preset, calibrate
from hwbed.methods.fatigue.calibration import read_as_written
from hwbed.methods.fatigue.loops import LoopMeter

EVERY = Preset(probe_every=1, prompt_start=5)
PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12], [9, 4, 3]]
BATCH = {
    "input_ids": torch.tensor([PROMPTS[0], [0] * 5 + PROMPTS[1]]),
    "attention_mask": torch.tensor([[1] * 8, [0] * 5 + [1] * 3]),
    "max_new_tokens": 6,
}
SIGNALS = ["attention_mean", "attention_sum", "entropy", "drift"]
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
FAMILIES = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 7},
    "gemma2": GROUPED | {"head_dim": 8, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16, "init_std": 0.3},
    "falcon": {},
    "bloom": {},
}


def build(family="llama", **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.3, **sizes, **tokens, **FAMILIES[family]
    )
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


@pytest.fixture(scope="module")
def model():
    return build()


def watched(model, preset=EVERY, **arguments):
    with Monitor(model, preset=preset) as monitor:
        model.generate(**arguments)
    return monitor


def full_pass(eager, prompt, reply, start=5):
    """Every step's signals from one unpadded pass, with no cache: [1 + len(reply), 4]."""
    with torch.no_grad():
        output = eager(torch.tensor([prompt + reply]), output_attentions=True, output_hidden_states=True)
    last = len(prompt) - 1
    weights, hidden = (
        output.attentions[-1][0, :, last:, : min(start, len(prompt))],
        output.hidden_states[-1][0],
    )
    entropy = torch.distributions.Categorical(logits=output.logits[0, last:]).entropy()
    drift = (hidden[last:] - hidden[last]).norm(dim=-1)
    return torch.stack([weights.mean((0, 2)), weights.mean(0).sum(1), entropy, drift], 1).numpy()


def assert_true_signals(monitor, eager, prompts=PROMPTS):
    table = monitor.table()
    for row, prompt in enumerate(prompts):
        reply, own = monitor.output[row, -6:].tolist(), table[table.row == row]
        assert own.step.tolist() == [1, 2, 3, 4, 5] and own.token.tolist() == reply[1:]
        np.testing.assert_allclose(own[SIGNALS], full_pass(eager, prompt, reply)[1:6], rtol=1e-3, atol=1e-5)


def state(model):
    return [
        (sorted(vars(each)), len(each._forward_hooks), len(each._forward_pre_hooks))
        for each in model.modules()
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PUBLISHED.index(np.nan, 1, 1), "attention must be between"),
        (lambda: PUBLISHED.index(0.1, -1, 1), "entropy must be finite"),
        (lambda: PUBLISHED.index(0.1, 1, np.inf), "drift must be finite"),
        (lambda: PUBLISHED.index([0.1, 0.2], [1, 2, 3], 1), "shapes differ"),
        (lambda: PUBLISHED.score(pd.DataFrame({"row": [0]})), "no column attention_mean"),
        (lambda: PUBLISHED.score(pd.DataFrame(0, [0, 1], ["row", "step", *SIGNALS])), "steps must rise"),
        (lambda: Preset(weights=(1, 1, 1)), "sum to 1"),
        (lambda: Preset(weights=(0.5, 0.5)), "3 numbers"),
        (lambda: Preset(entropy_band=(5, 3)), "low ≤ high"),
        (lambda: Preset(drift_scale=float("nan")), "above 0"),
        (lambda: Preset(alert_on=0.3), "alert_off < alert_on"),
        (lambda: Preset(probe_every=0), "at least 1"),
        (lambda: Preset(attention="max"), "mean, sum"),
        (lambda: Monitor("gpt2"), "causal language model"),
        (lambda: Monitor(None, preset="published"), "expected a Preset"),
    ],
)
def test_bad_values_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize("family", FAMILIES)
def test_signals_equal_a_full_pass_and_tokens_are_unchanged(family):
    model = build(family)
    options = BATCH | {"do_sample": True, "temperature": 1.5, "top_k": 9, "repetition_penalty": 1.3}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    before = state(model)
    torch.manual_seed(1)
    plain = model.generate(**options)
    torch.manual_seed(1)
    monitor = watched(model, **options)
    assert torch.equal(torch.stack(monitor.output.logits), torch.stack(plain.logits))
    monitor.output = monitor.output.sequences
    assert torch.equal(monitor.output, plain.sequences) and state(model) == before
    assert_true_signals(monitor, build(family, attn_implementation="eager"))


@pytest.mark.parametrize(
    "options", [{"cache_implementation": "static"}, {"use_cache": False}, {"prefill_chunk_size": 3}], ids=str
)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_other_caches(family, options):
    assert_true_signals(
        watched(build(family), **BATCH, **options), build(family, attn_implementation="eager")
    )


def test_other_ways_to_give_a_prompt(model):
    eager, tokens, prompts = build(attn_implementation="eager"), BATCH["input_ids"][:1], PROMPTS[:1]
    for arguments in (
        {"inputs": tokens},
        {"inputs": tokens, "use_cache": False},
        {"inputs": tokens, "guidance_scale": 2.0},  # It runs the model a second time at each step.
        {"inputs_embeds": model.get_input_embeddings()(tokens)},
    ):
        assert_true_signals(watched(model, **arguments, max_new_tokens=6), eager, prompts)
    twice = watched(model, **BATCH, do_sample=True, num_return_sequences=2)
    assert_true_signals(twice, eager, [prompt for prompt in PROMPTS for _ in range(2)])


def test_a_lora_model_is_followed_and_a_prompt_learner_is_refused():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    tuned = peft.get_peft_model(build(), config).eval()
    monitor = watched(tuned, **BATCH)
    tuned.set_attn_implementation("eager")
    assert_true_signals(monitor, tuned)
    with pytest.raises(InputError, match="prompt-learning"):
        Monitor(
            peft.get_peft_model(build(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
        )


def test_every_layer_stays_fused(model):
    calls = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **kwargs or {})

    with Counting():
        watched(model, **BATCH)
    assert calls.count(torch.nn.functional.scaled_dot_product_attention) == 2 * 6


def test_a_row_that_ends_gives_no_more_readings(model):
    whole = watched(model, **BATCH)
    end = whole.output[1, 8 + 2].item()
    assert (whole.output[:, 8:] == end).sum() == 1
    expected = [each for each in whole.readings if each.row == 0 or each.step <= 2]
    for ending in (
        {"eos_token_id": end},
        {"stopping_criteria": [lambda tokens, scores: tokens[:, -1] == end]},
    ):
        assert watched(model, **BATCH, **ending).readings == expected


def test_readings_arrive_between_a_streamers_tokens_and_score_alike_afterwards(model):
    events = []

    class Streamer:
        def put(self, tokens):
            events.append("text")

        def end(self):
            events.append("end")

    with Monitor(model, on_reading=lambda reading: events.append(reading.step)) as monitor:
        model.generate(**BATCH | {"max_new_tokens": 1})
        assert monitor.table().empty and PUBLISHED.score(monitor.table()).empty
        model.generate(**BATCH, streamer=Streamer())
    assert events == ["text"] * 3 + [2, 2, "text", "text", 4, 4, "text", "text", "end"]
    pd.testing.assert_frame_equal(Preset().score(monitor.table()), monitor.table())


def forced(model, replies, **options):
    """Return the readings of a default monitor while the model is made to write these replies."""
    replies = torch.tensor(replies)
    prompts = torch.tensor([PROMPTS[0]] * len(replies))

    def force(tokens, scores):
        chosen = replies[:, tokens.shape[1] - prompts.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0)

    with Monitor(model, **options) as monitor:
        model.generate(prompts, max_new_tokens=replies.shape[1], logits_processor=[force])
    return monitor.table()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_default_alert_is_quiet_on_sound_text_and_on_in_a_loop(family):
    fresh = np.random.default_rng(0).integers(2, 64, 80).tolist()
    sound = {
        "prose": fresh,
        "a passage said twice": fresh[:40] * 2,
        "indented lines": [token for line in range(4) for token in [1] * 16 + fresh[4 * line :][:4]],
    }
    loops = {"a phrase": fresh[:8] * 10, "one token": [7] * 80, "one that ends": fresh[:5] * 8 + fresh[40:]}
    table = forced(build(family), [*sound.values(), *loops.values()])
    on = table[table.alert].groupby("row").step.agg(["min", "max"])
    # A phrase of 8 scores ½ from step 11 and 1 from step 19, so its latest 20 sum to 14 at step 28.
    assert on.T.to_dict("list") == {3: [28, 78], 4: [34, 78], 5: [24, 48]}
    published = PUBLISHED.score(table)
    assert published["index"].tolist() == pytest.approx(table["index"].tolist())
    assert published.query("row == 0").alert.any()


def test_only_a_threshold_makes_the_alert_follow_the_index(model):
    replies = [list(range(2, 20)) + [7, 8] * 15]
    default, each = forced(model, replies), forced(model, replies, preset=Preset(probe_every=1))
    assert each.query("step % 2 == 0")[["looping", "alert"]].values.tolist() == (
        default[["looping", "alert"]].values.tolist()
    )
    assert not default.alert.iloc[0] and default.alert.iloc[-1]
    assert Preset(alert_on=0.6).thresholds == (0.6, 0.4) and Preset(alert_off=0.3).thresholds == (0.5, 0.3)
    assert Preset(alert_on=0.1, alert_off=0).score(default.drop(columns="looping")).alert.all()
    with pytest.raises(InputError, match="no column looping"):
        Preset().score(default.drop(columns="looping"))
    read = read_as_written(model, np.array([PROMPTS[0] + replies[0]]), 8, PUBLISHED, 1)
    assert read.looping.tolist() == default.looping.tolist()


def test_a_loop_has_little_that_is_new_between_its_turns():
    phrase = list(range(30))  # With no repeats, what is left is a run of one token.
    # A counter in each turn, an idiom among new lines, and a phrase from too long ago.
    for gap, looping in ((1, 1), (30, 1 / 2), (600, 1 / 50)):
        between = [range(1000 * turn, 1000 * turn + gap) for turn in (1, 2)]
        assert LoopMeter().update([*phrase, *between[0], *phrase, *between[1], *phrase]) == looping


def test_a_preset_that_the_first_release_saved_keeps_its_alert(tmp_path):
    path = tmp_path / "preset.json"
    path.write_text(
        '{"format_version": 1, "preset": {"weights": [0.4, 0.35, 0.25], "attention": "mean", '
        '"prompt_start": 64, "entropy_band": [3.8, 5.0], "entropy_scale": 5.0, "drift_scale": 20.0, '
        '"probe_every": 2, "window": 5, "alert_on": 0.5, "alert_off": 0.4}}'
    )
    assert Preset.load(path) == PUBLISHED
    Preset().save(path)
    assert Preset.load(path) == Preset() != PUBLISHED


def test_the_iterator_yields_during_generation_and_closing_it_stops_that(model):
    before, monitor, gate = state(model), Monitor(model, preset=EVERY), threading.Event()
    assert list(monitor.stream(**BATCH)) == watched(model, **BATCH).readings

    def held(tokens, scores):
        assert tokens.shape[1] < 10 or gate.wait(60)
        return scores

    readings = monitor.stream(**BATCH | {"max_new_tokens": 1500}, logits_processor=[held])
    assert next(readings).step == 1 and monitor.output is None
    gate.set()
    readings.close()
    assert monitor.output.shape[1] < 1500 and state(model) == before
    with pytest.raises(InputError, match="beam search"):
        list(monitor.stream(**BATCH, num_beams=2))
    with monitor, torch.autocast("cpu", torch.bfloat16):
        model.generate(**BATCH)
        direct = monitor.readings
        assert list(monitor.stream(**BATCH)) == direct != []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"generation_config": transformers.GenerationConfig(num_beams=2, do_sample=True)}, "beam sample"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"custom_generate": lambda *args, **kwargs: None}, "custom_generate"),
        ({"cache_implementation": "paged"}, "continuous batching"),
        ({"attention_mask": BATCH["attention_mask"].flip(1)}, "padded on the right"),
    ],
)
def test_what_it_cannot_follow_is_refused(model, options, message):
    before = state(model)
    with pytest.raises(InputError, match=message):
        watched(model, **BATCH | options)
    assert state(model) == before


def test_more_refusals(model):
    compiling = transformers.CompileConfig()
    compiling._compile_all_devices = True  # as on a GPU
    with pytest.raises(InputError, match="disable_compile=True"):
        watched(model, **BATCH, cache_implementation="static", compile_config=compiling)
    with Monitor(model), pytest.raises(InputError, match="has a monitor already"):
        watched(model, **BATCH)
    with (
        Monitor(model, on_reading=lambda _: model.generate(**BATCH)),
        pytest.raises(InputError, match="at once"),
    ):
        model.generate(**BATCH)
    with pytest.raises(InputError, match="flex_attention"):
        Monitor(build(attn_implementation="flex_attention"))
    with pytest.raises(InputError, match="no attention layer"):
        Monitor(
            transformers.MambaForCausalLM(
                transformers.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1)
            )
        )


def test_an_error_leaves_the_model_as_it_was_and_keeps_the_readings():
    model, calls = build(), []

    def interrupt(module, args):  # inside the layer that is being listened to
        calls.append(module)
        if len(calls) == 4:
            raise KeyboardInterrupt

    model.model.layers[-1].self_attn.o_proj.register_forward_pre_hook(interrupt)
    before = state(model)
    with pytest.raises(KeyboardInterrupt), Monitor(model, preset=EVERY) as monitor:
        model.generate(**BATCH)
    assert [each.step for each in monitor.readings] == [1, 1, 2, 2]
    assert state(model) == before and not torch.overrides.has_torch_function((torch.ones(1),))
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(InputError, match="entropy is NaN"):
        watched(model, **BATCH)


def test_calibration_takes_its_percentiles_from_the_text(model):
    tokenizer, words = (
        tiny_models.tokenizer(bos=True),
        np.random.default_rng(0).choice(tiny_models.WORDS, 6 * 19),
    )
    before, eager = state(model), build(attn_implementation="eager")
    preset = calibrate(model, tokenizer, " ".join(words), prompt_tokens=4, new_tokens=16, batch_size=4)
    pieces = [tokenizer(" ".join(piece))["input_ids"] for piece in words.reshape(6, 19)]
    _, total, entropy, drift = np.array([full_pass(eager, p[:4], p[4:])[2:16:2] for p in pieces]).T
    assert preset.entropy_band == pytest.approx(np.percentile(entropy, [10, 90]), rel=1e-4)
    assert preset.drift_scale == pytest.approx(np.percentile(drift, 95), rel=1e-4)
    smoothed = pd.DataFrame(preset.index(total, entropy, drift)).rolling(5, min_periods=1).mean()
    assert (preset.alert_off, preset.alert_on) == pytest.approx(np.percentile(smoothed, [80, 95]), rel=1e-4)
    assert Preset(**json.loads(json.dumps(asdict(preset)))) == preset and state(model) == before
    live = watched(model, preset, **BATCH).table()
    np.testing.assert_allclose(live.attention_penalty, 1 - live.attention_sum)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([], {}, "0 windows"),
        (["w1 w2"] * 99, {}, "join short ones"),
        ([None], {}, "must be strings"),
        ("w1", {"new_tokens": 9999}, "reads at most"),
        ("w1", {"windows": 0}, "at least 1"),
    ],
)
def test_calibration_refuses_bad_text(model, texts, options, message):
    with pytest.raises(InputError, match=message):
        calibrate(model, tiny_models.tokenizer(), texts, **options)


def test_a_preset_is_saved_with_its_version(tmp_path):
    path, preset = tmp_path / "preset.json", Preset(attention="sum", drift_scale=np.float32(3), window=2)
    preset.save(path)
    assert Preset.load(path) == preset
    text = path.read_text()
    for old, new, message in [
        ('"format_version": 1', '"format_version": 2', "Upgrade hwbed"),
        ('"window": 2,', "", "preset.window: this is required"),
        ('"window"', '"windows"', "Did you mean 'window'"),
        ('"window": 2', '"window": 0', "preset.json: preset: window must be"),
    ]:
        path.write_text(text.replace(old, new))
        with pytest.raises(InputError, match=message):
            Preset.load(path)
