import numpy as np

from swe2_trl.analysis.report.smoothing import smooth, thin
from swe2_trl.analysis.run import Series


def test_smoothing_removes_noise_without_flattening_the_early_rise():
    steps = np.arange(1.0, 501)
    truth = 0.3 + 0.5 * (1 - np.exp(-steps / 60))
    trend = smooth(Series(steps, truth + np.random.default_rng(0).normal(0, 0.02, 500)))
    assert np.abs(trend.values - np.interp(trend.steps, steps, truth)).max() < 0.025


def test_one_spike_in_20000_steps_survives_thinning():
    steps = np.arange(20_000.0)
    peaks = thin(Series(steps, np.where(steps == 12_345, 0.1, 1e-9)), peaks=True)
    assert len(peaks.steps) <= 240
    assert (peaks.steps[peaks.values.argmax()], peaks.values.max()) == (12_345, 0.1)


def test_a_trend_does_not_wander_with_the_noise():
    noisy = Series(np.arange(1.0, 31), np.random.default_rng(0).normal(0.5, 0.06, 30))
    assert np.abs(np.diff(smooth(noisy).values)).sum() < 0.1 * np.abs(np.diff(noisy.values)).sum()
