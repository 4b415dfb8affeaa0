"""What reaches the loss: rewards, advantages and gradients, against TRL's own trainer and plain autograd."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support.models import byte_tokenizer, tiny_model
from support.trainers import (
    ONE_EFFORT,
    SECONDS_ONLY,
    TRL_SETTINGS,
    fixed_scores,
    gradients_of,
    logged,
    rollouts,
    scripted,
    starts_even,
    tasks,
    tool_call,
    values,
)
from trl import GRPOConfig, GRPOTrainer

from swe2_trl import InputError


def canned(lengths, seconds):
    def rollout(prompts, trainer):
        ids = [[10 + index] * (length - 1) + [2] for index, length in enumerate(lengths)]
        return {"prompt_ids": [[5, 6]] * len(ids), "completion_ids": ids, "logprobs": None, "tool_seconds": seconds}

    return rollout


def one_group(make_trainer, scores, lengths, seconds, **options):
    size = {"num_generations": len(lengths), "per_device_train_batch_size": len(lengths)}
    options = {"reward_funcs": fixed_scores(*scores), "cost_penalty": 0.001, "max_grad_norm": 0} | size | options
    trainer = make_trainer(rollout_func=canned(lengths, seconds), efforts=ONE_EFFORT, cost=SECONDS_ONLY, **options)
    return trainer, gradients_of(trainer)[0]


@pytest.mark.parametrize("success", [0.0, 1.0])
def test_a_group_that_differs_only_in_cost_is_trained_on_and_lambda_is_not_scaled_away(make_trainer, success):
    trainer, gradient = one_group(make_trainer, [success], [5] * 4, [1, 2, 3, 4])
    assert values(rollouts(trainer), "advantage") == pytest.approx([0.0015, 0.0005, -0.0005, -0.0015])
    _, tenfold = one_group(make_trainer, [success], [5] * 4, [1, 2, 3, 4], cost_penalty=0.01)
    assert gradient.norm() > 0
    torch.testing.assert_close(tenfold, 10 * gradient, rtol=1e-3, atol=1e-7)


def test_an_unscored_episode_stays_out_of_the_baseline_and_is_counted(make_trainer):
    trainer, _ = one_group(make_trainer, [1, None, 0], [10, 50, 30], [0, 0, 0])
    assert values(rollouts(trainer), "advantage") == [0.75, 0, -0.25]
    assert logged(trainer)[0]["unscored"] == pytest.approx(1 / 3)
    assert logged(trainer)[0]["effort/only/solve_rate"] == 0.5


def test_the_cost_penalty_does_not_hide_a_missing_score(make_trainer):
    trainer, gradient = one_group(make_trainer, [None], [5] * 4, [1, 2, 3, 4])
    assert {(row["success"], row["reward"], row["advantage"]) for row in rollouts(trainer)} == {(None, None, 0)}
    assert not gradient.any()


def test_success_reward_gives_the_solve_rate_and_its_none_is_decisive(make_trainer):
    def style(completions, **_):
        return [0.5] * len(completions)

    functions = {"reward_funcs": [fixed_scores(1, None, 0), style], "reward_weights": [1.0, 0.5]}
    summed, _ = one_group(make_trainer, [], [5] * 3, [0] * 3, **functions)
    named, _ = one_group(make_trainer, [], [5] * 3, [0] * 3, success_reward="fixed", **functions)
    assert values(rollouts(summed), "success") == [1.25, 0.25, 0.25]
    assert values(rollouts(named), "success") == [1, None, 0]
    assert values(rollouts(named), "reward") == [1.25, None, 0.25]


@pytest.mark.parametrize("seconds", [math.nan, -1.0])
def test_a_nan_or_negative_cost_is_refused(make_trainer, seconds):
    with pytest.raises(InputError, match="`tool_seconds` is"):
        one_group(make_trainer, [1], [5, 5], [1, seconds])


def test_trl_logs_the_rewards_and_advantages_that_are_trained_on(make_trainer):
    trainer = make_trainer(per_device_train_batch_size=12, cost_penalty=300.0, log_completions=True)
    trainer.train()
    rows, log = rollouts(trainer), logged(trainer)[0]
    table = pd.read_parquet(next(Path(trainer.args.output_dir).glob("completions/*.parquet")))
    rewards = [row["success"] - 300 * row["cost"] for row in rows]
    assert values(rows, "reward") == pytest.approx(rewards)
    assert (log["reward"], log["reward_std"]) == pytest.approx((np.mean(rewards), np.std(rewards, ddof=1)))
    assert table["advantage"].tolist() == pytest.approx(values(rows, "advantage"))
    assert table["swe2/effort"].tolist() == values(rows, "effort")
    for effort in ("medium", "high", "max"):
        own = [row for row in rows if row["effort"] == effort]
        for name, key in (("solve_rate", "success"), ("cost", "cost"), ("reward", "reward"), ("length", "length")):
            assert log[f"effort/{effort}/{name}"] == pytest.approx(np.mean(values(own, key)))


def replaying(episodes):
    """A rollout_func that returns these episodes, one batch for each call."""
    batches = iter(episodes)

    def rollout(prompts, trainer):
        batch = next(batches)
        fields = {"prompt_ids": "prompt_ids", "completion_ids": "completion_ids", "env_mask": "sampled_mask"}
        return {"logprobs": None} | {key: [getattr(e, name) for e in batch] for key, name in fields.items()}

    return rollout


def keeping_episodes(trainer):
    batches, play = [], trainer.sampler.play
    trainer.sampler.play = lambda episodes, toolboxes: (batches.append(episodes), play(episodes, toolboxes))
    return batches


@pytest.mark.parametrize(
    "shared",
    [
        {},
        {"gradient_accumulation_steps": 3, "temperature": 0.7, "loss_type": "dr_grpo"},
        {"num_iterations": 2, "loss_type": "cispo"},
        {"scale_rewards": "batch", "per_device_train_batch_size": 8},
        {"scale_rewards": "group", "loss_type": "grpo"},
        {"multi_objective_aggregation": "normalize_then_sum", "per_device_train_batch_size": 8},
    ],
    ids=lambda shared: ",".join(shared) or "defaults",
)
def test_with_one_effort_no_lambda_and_the_mean_baseline_gradients_are_grpos(make_trainer, tmp_path, shared):
    shared = {"max_steps": 2, "scale_rewards": "none", "optim": "sgd"} | shared
    stops = {"generation_kwargs": {"eos_token_id": list(range(3, 60))}, "strict_objective": False}
    ours = make_trainer(efforts=ONE_EFFORT, cost_penalty=0, baseline="mean", **stops, **shared)
    episodes = keeping_episodes(ours)
    found = gradients_of(ours)
    stock = GRPOTrainer(
        tiny_model(),
        starts_even,
        GRPOConfig(str(tmp_path / "stock"), **TRL_SETTINGS | shared),
        tasks(),
        processing_class=byte_tokenizer(),
        rollout_func=replaying(episodes),
    )
    assert len({episode.length for batch in episodes for episode in batch}) > 1
    assert max(gradient.norm() for gradient in found) > 0.01
    torch.testing.assert_close(found, gradients_of(stock), rtol=1e-4, atol=1e-6)


def test_a_rollout_func_gets_the_same_rewards_and_advantages_as_the_loop(make_trainer):
    options = {"per_device_train_batch_size": 12, "cost_penalty": {"medium": 900, "high": 300, "max": 100}}
    ours = make_trainer(**options)
    episodes = keeping_episodes(ours)
    ours.train()
    theirs = make_trainer(rollout_func=replaying(episodes), **options)
    theirs.train()
    for key in ("task_id", "effort", "cost", "reward", "length", "advantage", "ending"):
        assert values(rollouts(theirs), key) == values(rollouts(ours), key)


def test_the_gradient_is_the_policy_gradient_of_the_sampled_tokens_alone(make_trainer):
    def echo(text: str) -> str:
        """Repeat.

        Args:
            text: What to repeat.
        """
        return text * 3

    trainer = make_trainer(
        backend_class=scripted(lambda key: [tool_call("echo", text="ab" * key)] * (key % 3) + ["z" * key]),
        tools=[echo],
        reward_funcs=fixed_scores(1, 0, 0),
        cost_penalty={"medium": 90, "high": 30, "max": 10},
        max_completion_length=600,
        max_grad_norm=0,
        gradient_accumulation_steps=2,
    )
    episodes = keeping_episodes(trainer)
    (found,), rows, model = gradients_of(trainer), rollouts(trainer), tiny_model()

    objective = 0
    for episode, row in zip(episodes[0], rows, strict=True):
        group = [other for other in rows if other["group_id"] == row["group_id"]]
        baseline = np.average(values(group, "reward"), weights=values(group, "length"))
        ids = torch.tensor(episode.prompt_ids + episode.completion_ids)
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        sampled = logprobs[len(episode.prompt_ids) - 1 :] @ torch.tensor(episode.sampled_mask).float()
        objective += (row["reward"] - baseline) * sampled / sum(values(rows, "length"))
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(-objective, list(model.parameters()))])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_long_episodes_keep_their_weight_and_the_samplers_logprobs_reach_the_gradient(make_trainer):
    def gradient(shift):
        trainer = make_trainer(
            backend_class=scripted(lambda key: ["ab"[key] * 3999], own_weights=True, shift=shift),
            reward_funcs=fixed_scores(1, 0),
            num_generations=2,
            per_device_train_batch_size=2,
            max_completion_length=4000,
            max_grad_norm=0,
        )
        return gradients_of(trainer)[0]

    exact, shifted = gradient(0.0), gradient(0.001)
    assert float(shifted @ exact / (exact @ exact)) == pytest.approx(math.exp(-0.001), abs=1e-4)
