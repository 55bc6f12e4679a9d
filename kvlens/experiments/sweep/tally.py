"""From cells to each cache's figures, with intervals bootstrapped over prompts."""

import numpy as np
from numpy.typing import NDArray

from kvlens.experiments.sweep.cells import Cell
from kvlens.measure.statistics import bootstrap
from kvlens.runs.sweep.rows import Estimate, Figures, Row

GROWTH = 1.05  # figures are made anew once the cells have grown by this factor, which keeps the cost linear
_MEANS = (
    "log_prob",
    "reference_log_prob",
    "probability_change",
    "squared_probability_change",
    "top1_agreement",
    "share_reading_codes",
    "cache_bytes",
    "bits_per_value",
)


class Tally:
    """One cache's cells. Its figures do not depend on the order in which they came."""

    def __init__(self, row: Row, prompts: int, seed: int) -> None:
        self._row, self._prompts, self._seed = row, prompts, seed
        self._cells: dict[int, tuple[NDArray[np.float64], NDArray[np.float64]]] = {}  # KL by token; means

    @property
    def failed(self) -> bool:
        return self._row.error is not None

    def add(self, prompt: int, cell: Cell) -> None:
        if not self.failed:
            self._cells[prompt] = np.array(cell.kl), np.array([getattr(cell, name) for name in _MEANS])

    def fail(self, reason: str) -> None:
        """Figures from only the prompts that it survived would flatter it."""
        self._cells.clear()
        self.update(error=self._row.error or reason, figures=None, speed=None)

    def update(self, **fields: object) -> None:
        self._row = self._row.model_copy(update=fields)

    def row(self) -> Row:
        covered, count = self._row.figures.prompts if self._row.figures else 0, len(self._cells)
        if count > covered and (count >= GROWTH * covered or count == self._prompts):
            self.update(figures=self._figures())
        return self._row

    def _figures(self) -> Figures:
        order = sorted(self._cells)
        kl, table = (np.stack([self._cells[prompt][part] for prompt in order]) for part in (0, 1))
        by_prompt, kl_means = dict(zip(_MEANS, table.T, strict=True)), kl.mean(1)
        log_ratio = by_prompt["reference_log_prob"] - by_prompt["log_prob"]
        kl_mean, log_ratio_mean, change, agreement = bootstrap(
            np.stack([kl_means, log_ratio, by_prompt["probability_change"], by_prompt["top1_agreement"]]),
            self._seed,
        )
        known = dict(zip(order, kl_means.tolist(), strict=True))
        return Figures(
            prompts=len(order),
            cache_bytes=round(by_prompt["cache_bytes"].mean()),
            bits_per_value=by_prompt["bits_per_value"].mean(),
            kl_mean=_estimate(kl_mean),
            kl_median=np.median(kl),
            kl_p99=np.quantile(kl, 0.99),
            kl_max=kl.max(),
            perplexity=float(_exp(-by_prompt["log_prob"].mean())),
            perplexity_ratio=_estimate(_exp(log_ratio_mean)),
            probability_change=_estimate(change),
            probability_change_rms=np.sqrt(by_prompt["squared_probability_change"].mean()),
            top1_agreement=_estimate(agreement),
            share_reading_codes=by_prompt["share_reading_codes"].mean(),
            kl_by_prompt=[known.get(prompt) for prompt in range(self._prompts)],
        )


def _estimate(figures: NDArray[np.float64]) -> Estimate:
    value, *ends = figures.tolist()
    return Estimate(value=value, interval=(ends[0], ends[1]) if ends else None)


def _exp(nats: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.exp(np.minimum(nats, 700.0))  # JSON has no infinity
