"""Says in plain words what a measured loss means, how it compares with the format's usual one, and what to try."""

from typing import NamedTuple

from .report import Quality

# The least and the most KL that weightsmith's files have in each format, on SmolLM2-135M and GPT-2.
# docs/quality.md has the method.
USUAL_KL = {
    "int8_wo": (0.001, 0.003),
    "fp8": (0.02, 0.04),
    "fp8_dynamic": (0.02, 0.03),
    "mxfp8": (0.025, 0.045),
    "int8_sq": (0.006, 0.08),
    "nvfp4_wo": (0.03, 0.07),
    "int4_awq": (0.03, 0.14),
    "w4a8_awq": (0.06, 0.11),
    "mxfp4": (0.06, 0.7),
    "nvfp4": (0.13, 0.19),
    "int4_wo": (0.15, 0.3),
}
_MARGIN = 1.5  # another text moves the KL by about this factor
_WORTH_ADVICE = 0.05
_CLOSER = "--format int8_wo, which loses the least"
_MORE_BITS = "--layer-format down_proj=int8_wo, or --format fp8"
_REMEDIES = {
    "full_prec": "--dtype with the source's own type",
    "int8_wo": "--exclude for the layers with the largest error",
    "int4_wo": "--format int4_awq, which is calibrated and has the same size",
    **dict.fromkeys(("fp8_dynamic", "fp8_block", "mxfp8"), _CLOSER),
    **dict.fromkeys(("fp8", "int8_sq"), f"--calib with text like your own, or {_CLOSER}"),
    **dict.fromkeys(("int4_awq", "w4a8_awq"), f"--calib with text like your own, --zero-point, {_MORE_BITS}"),
    **dict.fromkeys(("nvfp4", "nvfp4_wo", "mxfp4"), _MORE_BITS),
    "auto": "a larger --max-size",
}


class Verdict(NamedTuple):
    """A measurement in whole sentences."""

    summary: str
    meaning: str
    comparison: str | None  # None for a format whose usual loss is not known
    advice: str | None  # None where the loss is small, and no more than usual

    @classmethod
    def of(cls, quality: Quality, format: str) -> "Verdict":
        usual = USUAL_KL.get(format) if quality.perplexity is not None else None
        is_unusual = usual is not None and quality.kl > usual[1] * _MARGIN
        advice = remedy(quality, format) if is_unusual or not quality.kl <= _WORTH_ADVICE else None
        return cls(quality.verdict, _meaning(quality), usual and _comparison(quality.kl, format, *usual), advice)


def remedy(quality: Quality, format: str) -> str:
    """A sentence that says what would lower the loss."""
    if quality.kl_without_cache is not None and quality.kl > 2 * quality.kl_without_cache:
        return "To lose less, convert without --kv-cache, which causes most of the loss."
    return f"To lose less, try {_REMEDIES.get(format, 'a format with more bits')}."


def _meaning(quality: Quality) -> str:
    if quality.perplexity is None:
        return f"It makes the same first choice as the source in {quality.top1:.1%} of the cases."
    if quality.top1 >= 1:
        return "It picked the same next token as the source everywhere in the text."
    every = 1 / (1 - quality.top1)
    how_often = f"about 1 time in {every:,.0f}" if every >= 2 else "most of the time"
    return f"Its next token differs from the source's {how_often}, so long answers will not match word for word."


def _comparison(kl: float, format: str, least: float, most: float) -> str:
    relation = "less than" if kl < least / _MARGIN else "about what" if kl <= most * _MARGIN else "more than"
    return f"That is {relation} {format} usually loses on a small model (KL {least:g} to {most:g})."
