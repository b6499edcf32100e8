"""A test problem whose epilogue also quantizes its result."""

from dataclasses import dataclass
from unittest import mock

import jax

from jaxgemm.kernels import quantizing
from tests import quantizing_epilogues as q
from tests.kernels import expected
from tests.kernels.cases import DTYPES, Case


@dataclass(frozen=True)
class Quantizing(Case):
    """`matmul` or `ragged_dot` with an epilogue of one result. The kernel stores that, and its
    quantized copies, which must have the bits of quantizing what it stores."""

    narrow: str = "e4m3"

    def _copies(self, result):
        return (q.by_rows if self.groups else q.both_ways)(result, DTYPES[self.narrow])

    @property
    def _epilogue(self):
        plain = super()._epilogue

        def function(*inputs):
            result = plain.function(*inputs).astype(DTYPES[self.kernel.out])
            return result, self._copies(result)

        return plain._replace(function=function)

    def check(self, backend):
        with mock.patch.object(quantizing, "sink", wraps=quantizing.sink) as sink:
            result, copies = self.run(backend, self.arrays, self._seed)
        assert sink.called, "the kernel did not quantize"
        expected.verify(self, result)
        q.assert_same_bits(jax.device_get(copies), q.on_the_cpu(self._copies, result))
