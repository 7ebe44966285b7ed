"""The file layouts that runtimes read. A target only declares its layout, and `codec` packs the tensors for all."""

from ..recipe import TargetName
from .compressed_tensors import COMPRESSED_TENSORS
from .gpt_oss import GPT_OSS
from .layout import Target
from .modelopt import MODELOPT
from .trtllm_ranks.target import RANKS

TARGETS: dict[TargetName, Target] = {target.name: target for target in (MODELOPT, COMPRESSED_TENSORS, RANKS, GPT_OSS)}
