"""The table of calibration methods that `--method` chooses from. Each row names a class in `weightsmith.algorithms`."""

from collections.abc import Callable
from dataclasses import dataclass

from .spec import QuantScheme

MethodName = str
GPTQ_WEIGHTS_AT_ONCE = {"cpu": 2**25, "cuda": 2**27}  # the solver holds three float32 copies of them


@dataclass(frozen=True)
class Method:
    name: MethodName
    title: str
    algorithm: str  # the file in `weightsmith.algorithms` and the class in it, as in "gptq.GPTQ"
    applies_to: Callable[[QuantScheme], bool]
    uses_hessians: bool = False  # which the estimates of memory and time have to count
    reads_text: bool = True  # otherwise the samples give only the scales of inputs, where a format stores any


# A format's default is the first row that applies to it.
_METHODS = (
    Method("gptq", "GPTQ with AWQ-style scaling", "gptq.GPTQ", lambda scheme: scheme.smoothed, uses_hessians=True),
    Method(
        "modelopt",
        "ModelOpt's calibration",
        "modelopt.ModelOpt",
        lambda scheme: scheme.static_inputs or (scheme.smoothed and scheme.weights.element == "int4"),
    ),
    Method(
        "rtn",
        "Round to nearest",
        "rtn.RoundToNearest",
        lambda scheme: scheme.weights.element == "fp4",
        reads_text=False,
    ),
)
METHODS = {method.name: method for method in _METHODS}
