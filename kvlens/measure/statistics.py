"""Means with their uncertainty. The tokens of one text are alike, and never count as independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 1000
BLOCK_TOKENS = 16

# Student's t for a 95% interval, by degrees of freedom.
# Between two entries the larger value is taken, which errs on the wide side.
_STUDENT_T = {1: 12.71, 2: 4.31, 3: 3.19, 4: 2.78, 5: 2.58, 6: 2.45, 7: 2.37, 9: 2.27, 14: 2.15, 24: 2.07}
_STUDENT_T |= {40: 2.03, 120: 1.98}


def student_t(samples: int) -> float:
    return min(value for freedom, value in _STUDENT_T.items() if freedom < samples)


def mean_and_error(samples: Sequence[float], block: int = 1) -> tuple[float | None, float | None]:
    """The standard error takes runs of `block` neighbouring samples as independent, and needs two runs."""
    if not samples:
        return None, None
    mean = fmean(samples)
    sums = [math.fsum(x - mean for x in samples[at : at + block]) for at in range(0, len(samples), block)]
    if len(sums) < 2:
        return mean, None
    return mean, math.hypot(*sums) * math.sqrt(len(sums) / (len(sums) - 1)) / len(samples)


def bootstrap(
    by_prompt: NDArray[np.float64], seed: int, weights: NDArray[np.float64] | None = None
) -> NDArray[np.float64]:
    """[figures, prompts] -> [figures, 3]: each mean and the ends of its 95% interval; from one prompt, the
    mean alone. Whole prompts are drawn, since the tokens of one are not independent. With each prompt's
    number of tokens as its weight, the means are over tokens."""
    count = by_prompt.shape[1]
    weights = np.ones(count) if weights is None else weights
    sums = by_prompt * weights
    means = sums.sum(1, keepdims=True) / weights.sum()
    if count < 2:
        return means
    generator = np.random.default_rng(seed)
    batches = (generator.integers(count, size=(100, count)) for _ in range(RESAMPLES // 100))
    resampled = np.hstack([sums[:, draws].sum(-1) / weights[draws].sum(-1) for draws in batches])
    # Plain percentiles take the sample's spread for the true one. Widen them as Student's t would.
    tail = NormalDist().cdf(-student_t(count) * (count / (count - 1)) ** 0.5)
    return np.hstack([means, np.quantile(resampled, [tail, 1 - tail], axis=1).T])


def wilson_interval(passed: int, cases: int) -> tuple[float, float]:
    """95%, of a share. Unlike a bootstrap's, it has a width also when every case passed."""
    z = NormalDist().inv_cdf(0.975)
    centre = (passed + z * z / 2) / (cases + z * z)
    spread = z * math.sqrt(passed * (cases - passed) / cases + z * z / 4) / (cases + z * z)
    return max(0.0, centre - spread), min(1.0, centre + spread)


def kl_ratio(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float, float] | None:
    """The ratio of two caches' mean KL on the same texts, and its paired 95% interval (the delta method)."""
    if len(ours) < 2 or not (mean := fmean(ours)) or not (their_mean := fmean(theirs)):
        return None
    gaps = [kl / mean - their_kl / their_mean for kl, their_kl in zip(ours, theirs, strict=True)]
    ratio, spread = mean / their_mean, math.exp(half_width(gaps))
    return ratio, ratio / spread, ratio * spread


def half_width(samples: Sequence[float]) -> float:
    """By Student's t: on so few texts a bootstrap's interval is too narrow."""
    return student_t(len(samples)) * stdev(samples) / math.sqrt(len(samples))
