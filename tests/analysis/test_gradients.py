import numpy as np
import pytest
import torch
from rich.console import Console
from support.models import tiny_model
from support.trainers import ONE_EFFORT, fixed_scores, tasks

from swe2_trl import InputError, diagnose_gradients
from swe2_trl.analysis import gradients


@pytest.mark.parametrize(("sketch_size", "tolerance"), [(gradients.SKETCH_SIZE, 1e-3), (2**13, 0.06)])
def test_the_diagnosis_matches_plain_autograd(make_trainer, monkeypatch, sketch_size, tolerance):
    monkeypatch.setattr(gradients, "SKETCH_SIZE", sketch_size)
    stops = {"generation_kwargs": {"eos_token_id": list(range(3, 20))}, "max_completion_length": 40}
    trainer = make_trainer(efforts=ONE_EFFORT, cost_penalty=0, train_dataset=tasks(8), **stops)
    episodes, play = [], trainer.sampler.play
    trainer.sampler.play = lambda batch, toolboxes: (episodes.extend(batch), play(batch, toolboxes))
    diagnosis = diagnose_gradients(trainer, groups=8)

    model, scores = tiny_model(), []
    for episode in episodes:
        ids = torch.tensor(episode.prompt_ids + episode.completion_ids)
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        parts = torch.autograd.grad(logprobs[len(episode.prompt_ids) - 1 :].sum(), list(model.parameters()))
        scores.append(torch.cat([part.flatten() for part in parts]).double().numpy())
    scores = np.reshape(scores, (8, 4, -1))
    rewards = np.reshape([episode.completion_ids[0] % 2 == 0 for episode in episodes], (8, 4))
    lengths, squares = np.reshape([episode.length for episode in episodes], (8, 4)), (scores**2).sum(-1)

    assert diagnosis.squared_norms == pytest.approx(squares.ravel(), rel=1e-3)
    assert diagnosis.correlation == pytest.approx(np.corrcoef(lengths.ravel(), squares.ravel())[0, 1], abs=1e-3)
    for name, weights in (("mean", None), ("length_weighted", lengths), ("optimal", squares)):
        advantages = rewards - np.average(rewards, axis=1, weights=weights, keepdims=True)
        variance = (advantages[..., None] * scores).mean(1).var(0, ddof=1).sum()
        assert diagnosis.variance[name] == pytest.approx(variance, rel=tolerance)
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
    console = Console(record=True, width=80)
    console.print(diagnosis)
    assert f"{diagnosis.relative_variance['optimal']:.2f}" in console.export_text()


def test_equal_rewards_leave_nothing_to_diagnose(make_trainer):
    with pytest.raises(InputError, match="all rewards were equal"):
        diagnose_gradients(make_trainer(reward_funcs=fixed_scores(1), cost_penalty=0), groups=2)
