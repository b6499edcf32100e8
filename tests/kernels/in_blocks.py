"""Ragged sums of 8-bit operands, whose groups are whole blocks of K."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxgemm.ops.operands import Scaled
from jaxgemm.ops.product import Product
from jaxgemm.primitive.spec import GROUP, RAGGED, Aval, Contraction
from jaxgemm.problem import GROUP_BLOCK, Role
from tests.kernels import operands, reference
from tests.kernels.cases import DTYPES, Case, Kernel
from tests.kernels.choices import Choice

_CONTRACTION = Contraction((0, RAGGED, 2), (1, RAGGED, 2), (GROUP, 0, 1))


@dataclass(frozen=True)
class InBlocks(Case):
    """Each group's result is K x N, as in a "ragged gradient". M and the sizes count blocks."""

    @classmethod
    def of(cls, kind, number=0, dtype="e4m3", splits=1, **changes):
        kernel = Kernel(Choice(kind, number, splits), "NT", dtype, "f32")
        fields = {"m": 9, "n": 88, "k": 72, "groups": (1, 0, 5, 2, 0), "clusters": 4}
        return cls(kernel, **fields | changes)

    def check(self, backend):
        a, b = (x.dequantized() for x in self.factors)
        runs = [slice(x.start * GROUP_BLOCK, x.stop * GROUP_BLOCK) for x in self.runs]
        wanted = np.stack([reference.product(a[:, run], b[:, run].T) for run in runs])
        reference.assert_exact(self.run(backend, self.arrays, self._seed), wanted)

    def function(self, a, b, a_scale, b_scale, sizes):
        pairs = (a, a_scale), (b, b_scale)
        factors = [Scaled(x, {Role.SCALE: scale}, (1, 1, GROUP_BLOCK)) for x, scale in pairs]
        result = Aval((len(sizes), len(a), len(b)), DTYPES[self.kernel.out])
        return Product.of(_CONTRACTION, factors, result, None, False, sizes).compute()

    def _assert_unconverted(self, problem, target):
        super()._assert_unconverted(problem, target)
        assert problem.groups.in_blocks and all(problem.scales)

    @cached_property
    def arrays(self):
        flat = [x.values for x in self.factors] + [x.scale for x in self.factors]
        return [*(x.reshape(len(x), self.m, -1) for x in flat), np.int32(self.groups)]

    @cached_property
    def factors(self):
        """Blocks of no group are spoilt. With tainted data, so is one of every two groups."""
        rng, block = self._rng("factors"), (1, GROUP_BLOCK)
        factors = [
            operands.draw(rng, (rows, self.m * GROUP_BLOCK), DTYPES[name], "integers", block)
            for rows, name in zip((self.k, self.n), self.kernel.dtypes, strict=True)
        ]
        spoilt = [slice(self.runs[-1].stop, self.m)]
        if self.data in operands.TAINTED_GROUPS:
            used = [x for x in self.runs if x.stop > x.start]
            spoilt += used[operands.TAINTED_GROUPS.index(self.data) :: 2]
        for x, run in ((x, run) for x in factors for run in spoilt):
            x.scale[::3, run] = np.nan
            if operands.is_float(x.values):
                x.values[1::3, run.start * GROUP_BLOCK : run.stop * GROUP_BLOCK] = np.nan
        return factors
