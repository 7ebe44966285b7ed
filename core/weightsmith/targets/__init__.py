"""File dialects. Each target only declares a layout; `codec` does the arithmetic for all of them."""

from ..recipe import TargetName
from .compressed_tensors import COMPRESSED_TENSORS
from .layout import Target
from .modelopt import MODELOPT
from .ranks import RANKS

TARGETS: dict[TargetName, Target] = {target.name: target for target in (MODELOPT, COMPRESSED_TENSORS, RANKS)}
