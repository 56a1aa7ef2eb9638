"""Try one of ms-swift's losses on the first of several ranks, with none of them there."""

import builtins
from types import FunctionType
from typing import Any

from mcore_gradfix.patching.trial import Blank, Trial


class OnFirstRank(Trial):
    """An all-reduce multiplies by `total`. Other ranks have matrices with their columns reversed,
    and the same vectors."""

    def __init__(
        self, subject: str, *, dp: int = 1, cp: int = 1, tp: int = 1, total: int = 1, **others: Any
    ) -> None:
        def all_gather(parts: list[Any], own: Any, **_: Any) -> None:
            for rank, part in enumerate(parts):
                part.copy_(own.detach().flip(1) if rank and own.dim() == 2 else own.detach())

        self._mpu = Blank()
        for axis, size in (("data", dp), ("context", cp), ("tensor_model", tp)):
            vars(self._mpu).update(_axis(f"get_{axis}_parallel", size))
        self._importing: dict[FunctionType, FunctionType] = {}
        collectives = {
            "all_reduce": lambda own, **_: own.data.mul_(total),
            "all_gather": all_gather,
        }
        super().__init__(subject, collectives, mpu=self._mpu, **others)

    def copy(self, function: FunctionType) -> FunctionType:
        """Some import `mpu` inside the function, where a stand-in for a global does not reach."""
        if function not in self._importing:
            scope = function.__globals__ | {
                "__builtins__": vars(builtins) | {"__import__": self._import}
            }
            made = FunctionType(
                function.__code__, scope, None, function.__defaults__, function.__closure__
            )
            made.__kwdefaults__, self._importing[function] = function.__kwdefaults__, made
        return super().copy(self._importing[function])

    def _import(self, name: str, *args: Any) -> Any:
        if name.startswith("megatron"):
            return Blank(mpu=self._mpu, parallel_state=self._mpu)
        return builtins.__import__(name, *args)


def _axis(getter: str, size: int) -> dict[str, Any]:
    return {
        f"{getter}_world_size": lambda **_: size,
        f"{getter}_rank": lambda **_: 0,
        f"{getter}_group": lambda **_: Blank(size=lambda: size, rank=lambda: 0),
    }
