"""Saved timings beside their demands, and how well some weights choose among them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxgemm import target as targets
from jaxgemm.kernels.config import Candidates, Config
from jaxgemm.kernels.cost import model
from jaxgemm.kernels.cost.demand import joined
from jaxgemm.kernels.cost.model import Weights
from tools.fit.records import Record


class Samples:
    """Each array has an entry for each timed config, with those of one problem side by side."""

    def __init__(self, records: Sequence[Record]) -> None:
        (card,) = {x.card for x in records}
        self.target = targets.named(card)
        self.kinds = np.array([x.case.kind for x in records])
        self.problem = np.repeat(np.arange(len(records)), [len(x.us) for x in records])
        self.starts = np.unique(self.problem, return_index=True)[1]
        demands, rows = [], []
        for case, _, us in records:
            by_kind: dict[type[Config], list[Config]] = defaultdict(list)
            for config in us:
                by_kind[type(config)].append(config)
            for kind, configs in by_kind.items():
                found = Candidates.of(configs)
                demands.append(kind.demand(case.problem, self.target, found))
                offered = [x.is_candidate(case.problem, self.target) for x in found.configs]
                pairs = zip(configs, found.numbers, strict=True)
                rows += [(us[x], x.fixed_shape, offered[number]) for x, number in pairs]
        self.us, is_fixed, self.is_offered = map(np.array, zip(*rows, strict=True))
        self.demand = joined(demands)._replace(fixed_shape=is_fixed.astype(float))

    def estimates(self, weights: Weights) -> np.ndarray:
        return model.estimate_us(self.demand, self.target, weights)

    def least(self, values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values, self.starts)

    def total(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts)

    def choices(self, weights: Weights) -> np.ndarray:
        """Returns for each problem the index of the timed config that the model likes best."""
        order = np.lexsort((self.estimates(weights), ~self.is_offered, self.problem))
        return order[self.starts]

    def regrets(self, weights: Weights) -> np.ndarray:
        """Returns by what share each choice is slower than the best config, offered or not."""
        return self.us[self.choices(weights)] / self.least(self.us) - 1
