"""The functions of a complete module. JAX makes one for each `jit`, and shares equal ones."""

from collections import defaultdict
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from jaxgemm.jax_internals.producers import function_name, operations_in


class Functions:
    def __init__(self, module: Any) -> None:
        self._module, self._symbols = module, ir.SymbolTable(module.operation)
        self._callers: dict[str | None, list[Any]] = defaultdict(list)
        for call in operations_in(module, func.CallOp):
            self._callers[_callee_name(call)].append(call)

    @property
    def calls(self) -> list[Any]:
        return [x for calls in self._callers.values() for x in calls]

    def callers(self, function: Any) -> list[Any]:
        return self._callers[function_name(function.operation)]

    def callee(self, call: Any) -> Any:
        return self._symbols[_callee_name(call)]

    def own_callee(self, call: Any) -> Any:
        """Gives a call its own copy of a function that others share, which must call nothing."""
        function = self.callee(call)
        if not (others := [x for x in self.callers(function) if x != call]):
            return function
        copy = function.operation.clone(ip=ir.InsertionPoint(self._module.body))
        call.attributes["callee"] = ir.FlatSymbolRefAttr.get(self._symbols.insert(copy).value)
        self.callers(function)[:], self.callers(copy)[:] = others, [call]
        return copy


def body_of(function: Any) -> Any:
    return function.regions[0].blocks[0]


def callee_of(call: Any, module: Any) -> Any:
    """Returns a call's function, which is complete even while the module is not.

    The call itself may be in no module yet, as JAX lowers some rules apart and then inlines them.
    """
    return ir.SymbolTable(module.operation)[_callee_name(call)]


def _callee_name(call: Any) -> str:
    return ir.FlatSymbolRefAttr(call.attributes["callee"]).value
