import math

import pytest
from support.models import tiny_model
from support.trainers import logged, scripted, values

from swe2_trl import SyncError


def off_by(shift):
    return scripted(lambda key: ["abc"], own_weights=True, shift=shift)


def test_mismatch_kl_follows_its_definition(make_trainer):
    trainer = make_trainer(backend_class=off_by(0.2), max_mismatch_kl=1.0, gradient_accumulation_steps=2)
    trainer.train()
    ratio = math.exp(-0.2)
    assert logged(trainer)[0]["mismatch/kl"] == pytest.approx(ratio - 1 - math.log(ratio), rel=1e-4)
    assert logged(trainer)[0]["mismatch/max_logprob_gap"] == pytest.approx(0.2, rel=1e-4)


def test_the_limit_follows_the_precision(make_trainer):
    with pytest.raises(SyncError, match="at most 1e-05 was expected"):
        make_trainer(backend_class=off_by(0.05)).train()
    assert make_trainer(backend_class=off_by(0.05), bf16=True).train().global_step == 1
    with pytest.raises(SyncError, match=r"at most 0\.05 was expected"):
        make_trainer(backend_class=off_by(1.0), bf16=True).train()


def test_reusing_a_batch_is_not_mistaken_for_a_mismatch(make_trainer):
    trainer = make_trainer(num_iterations=2, steps_per_generation=2, max_steps=6, learning_rate=0.05)
    trainer.train()
    assert max(values(logged(trainer), "clip_ratio/region_mean")) > 0, "the policy did move"
    assert max(values(logged(trainer), "mismatch/kl")) < 1e-10


def test_dropout_that_the_user_keeps_is_named_and_does_not_stop_the_run(make_trainer, caplog):
    trainer = make_trainer(model=tiny_model("absolute_positions"), disable_dropout=False, max_steps=2)
    assert trainer.train().global_step == 2
    assert caplog.text.count("the model has dropout") == 1


def test_mixed_precision_that_comes_from_accelerate_counts_too(make_trainer, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    trainer = make_trainer(backend_class=off_by(0.05))
    assert trainer.accelerator.mixed_precision == "bf16"
    assert trainer.train().global_step == 1
