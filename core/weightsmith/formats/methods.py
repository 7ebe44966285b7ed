"""The table of calibration methods that `--method` chooses from. Each row names a class in `weightsmith.algorithms`."""

from collections.abc import Callable
from dataclasses import dataclass

from .spec import BITS, QuantScheme

MethodName = str
ROW_CHUNKS = 8  # in which the Fisher method quantizes a weight
GRAM_BLOCK = 1536  # the most rows in one block of its Gram matrix of gradients
GPTQ_WEIGHTS_AT_ONCE = {"cpu": 2**25, "cuda": 2**27}  # the solver holds three float32 copies of them


@dataclass(frozen=True)
class Method:
    name: MethodName
    title: str
    algorithm: str  # the file in `weightsmith.algorithms` and the class in it, as in "gptq.GPTQ"
    applies_to: Callable[[QuantScheme], bool]
    uses_hessians: bool = False  # which the estimates of memory and time have to count
    uses_gradients: bool = False  # it needs a pass forward and back through the model before the layer loop
    reads_text: bool = True  # otherwise the samples give only the scales of inputs, where a format stores any


# A format's default is the first row that applies to it.
_METHODS = (
    Method(
        "fisher",
        "GPTQ weighted by the loss, with each layer corrected for those before it",
        "fisher.Fisher",
        lambda scheme: scheme.smoothed and BITS[scheme.weights.element] == 4,
        uses_hessians=True,
        uses_gradients=True,
    ),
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
