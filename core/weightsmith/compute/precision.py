"""Sets how torch computes on a GPU during a job. Each setting is the caller's again afterwards."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_NONDETERMINISM_WARNINGS = (
    r".*(not have a deterministic implementation|non-deterministic algorithm|is not deterministic)"
)


@contextmanager
def repeatable_arithmetic() -> Iterator[None]:
    """Asks for deterministic kernels, and for sums and float32 products in full precision.

    An operation with no deterministic kernel still runs, since a job is worth more than the same bytes twice.
    """
    products, mode = torch.backends.cuda.matmul, torch.get_deterministic_debug_mode()
    with ExitStack() as stack:
        stack.callback(torch.set_deterministic_debug_mode, mode)
        torch.set_deterministic_debug_mode(mode or "warn")
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", _NONDETERMINISM_WARNINGS)
        # That mode would also write to every new tensor, which takes time and touches memory that is only reserved.
        stack.enter_context(_setting(torch.utils.deterministic, "fill_uninitialized_memory", False))
        stack.enter_context(_setting(torch.backends.cudnn, "benchmark", False))
        stack.enter_context(_setting(products, "fp32_precision", "ieee"))
        for name in ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"):
            stack.callback(setattr, products, name, (getattr(products, name), getattr(products, f"{name}_split_k")))
            setattr(products, name, False)
        yield


@contextmanager
def fastest_products(device: torch.device) -> Iterator[None]:
    """Lets a GPU's tensor cores take the float32 products as TF32, with 10 bits of fraction. Verification does not."""
    with ExitStack() as stack:
        if device.type == "cuda":
            # torch.get_float32_matmul_precision raises once a caller has used this newer setting.
            stack.enter_context(_setting(torch.backends.cuda.matmul, "fp32_precision", "tf32"))
        yield


@contextmanager
def _setting(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
