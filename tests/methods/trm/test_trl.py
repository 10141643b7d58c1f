"""`TrmTrainer` in TRL's real trainer, on a tiny model."""

import copy
from functools import partial

import pytest
import tiny_models
import torch
import trl
from datasets import Dataset

from hwbed import InputError
from hwbed.methods import trm
from hwbed.methods.trm.rollouts import Responses, Sampler

REGION = trm.TrustRegion(max_kl=0.15)
RATE = 0.01


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *_, **__: None)
    tokenizer = tiny_models.tokenizer()
    tokenizer.pad_token, tokenizer.eos_token = "?", "<s>"

    def trainer(kind=trm.TrmTrainer, model=None, rollout_func=None, own=(), **changes):
        config = {
            "per_device_train_batch_size": 8,
            "num_generations": 4,
            "max_completion_length": 4,
            "max_steps": 1,
            "optim": "sgd",
            "learning_rate": RATE,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0,
            "scale_rewards": "none",
            "logging_steps": 1,
            "save_strategy": "no",
            "use_cpu": True,
            "bf16": False,
            "activation_checkpointing": False,
            "disable_tqdm": True,
        }
        return kind(
            model or tiny_models.llama(num_hidden_layers=1),
            lambda completion_ids, **_: [ids[0] / 64 for ids in completion_ids],
            args=trl.GRPOConfig(tmp_path, **config | changes),
            train_dataset=Dataset.from_dict({"prompt": ["w1 w2 w3", "w4 w5 w6"] * 2}),
            processing_class=tokenizer,
            rollout_func=rollout_func,
            **dict(own),
        )

    return trainer


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def from_another_model(seen, prompts, trainer):
    other = tiny_models.llama(num_hidden_layers=1)
    other.lm_head.weight.data *= 1.5
    asked = trainer.processing_class(prompts)["input_ids"]
    seen.append(Sampler(4, range(8), torch.Generator().manual_seed(0)).sample(other, asked, 8))
    tokens = seen[-1].lists()
    scores = [row[: len(ids)] for row, ids in zip(seen[-1].log_probs.tolist(), tokens, strict=True)]
    return {"prompt_ids": asked, "completion_ids": tokens, "logprobs": scores}


@pytest.mark.parametrize(
    "changes",
    [
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
        {"num_iterations": 2, "max_steps": 2, "epsilon": 0.001},  # The second step is stale too.
    ],
)
def test_its_steps_are_those_of_trm_loss(make, changes):
    seen, model = [], tiny_models.llama(num_hidden_layers=1)
    plain, start = copy.deepcopy(model), weights(model)
    trainer = make(
        model=model, rollout_func=partial(from_another_model, seen), own={"region": REGION}, **changes
    )
    trainer.train()
    batch: Responses = seen[0]
    rewards = (batch.tokens[:, 0] / 64).view(2, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
    optimizer = torch.optim.SGD(plain.parameters(), RATE)
    for logged in trainer.state.log_history[:-1]:
        log_probs = trm.token_log_probs(batch.logits(plain), batch.tokens, batch.mask)
        loss, mask = trm.trm_loss(
            log_probs, batch.log_probs, advantages, batch.mask, region=REGION, per="token"
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert 0 < logged["trm/acceptance"] == mask.acceptance < 1
        assert logged["trm/max_kl"] == pytest.approx(mask.max_kl.mean().item(), rel=1e-3)
    assert (weights(plain) - start).abs().max() > 1e-4
    torch.testing.assert_close(weights(model) - start, weights(plain) - start, atol=2e-7, rtol=1e-3)


def test_with_trls_loss_and_nothing_rejected_it_trains_as_trl_does(make):
    changes = {"num_iterations": 2, "max_steps": 2, "epsilon": 0.001, "off_policy_mask_threshold": 1e-6}
    ends = []
    for kind, own in ((trl.GRPOTrainer, {}), (trm.TrmTrainer, {"loss": "trl"})):
        trainer = make(kind, own=own, **changes)
        trainer.train()
        ends.append(weights(trainer.model))
    assert trainer.state.log_history[1]["clip_ratio/region_mean"] > 0
    torch.testing.assert_close(*ends, atol=1e-7, rtol=0)


def test_on_vllms_path_the_ratio_counts_once_and_an_unscored_token_is_no_fault(make):
    trainer = make(model=tiny_models.gpt2(), own={"region": REGION}, loss_type="bnpo")
    trainer.use_vllm, trainer.current_gradient_accumulation_steps = True, 1
    tokens, mask = torch.tensor([[5, 6], [7, 8], [9, 0]]), torch.tensor([[1, 1], [1, 1], [0, 0]])
    batch = Responses([[3]] * 3, tokens, mask, None)
    own = trm.token_log_probs(batch.logits(trainer.model), tokens, mask).detach()
    inputs = {"prompt_ids": torch.full((3, 1), 3), "prompt_mask": torch.ones(3, 1).long()}
    inputs |= {"completion_ids": tokens, "completion_mask": mask, "advantages": torch.ones(3)}
    ratios = torch.tensor([[1.5, torch.nan], [1, 9], [1, 1]])
    # In training mode GPT-2 has dropout, unless the trainer turned it off.
    loss = trainer.compute_loss(
        trainer.model.train(), inputs | {"sampling_per_token_logps": own - ratios.log()}
    )
    assert loss.item() == pytest.approx(-(1.5 + 1) / 4, rel=1e-4)
    assert trainer._metrics["train"]["trm/acceptance"] == [0.5]


def test_a_trl_that_skips_the_mask_is_refused(make):
    trainer = make()
    trainer.off_policy_mask_threshold = None
    with pytest.raises(InputError, match="did not apply the mask"):
        trainer.train()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"own": {"region": "narrow"}}, "unknown region"),
        ({"own": {"loss": "ppo"}}, "unknown loss"),
        ({"loss_type": "cispo"}, "cannot have loss_type='cispo'.*loss='trl'"),
        ({"delta": 2.0}, "cannot have delta"),
        ({"importance_sampling_level": "sequence"}, "cannot have importance_sampling_level"),
    ],
)
def test_bad_options_are_refused(make, changes, message):
    with pytest.raises(InputError, match=message):
        make(**changes)
