"""Translates the flags of Edge-LLM's quantize-llm and quantize-draft."""

from weightsmith import Refused

from .flags import Flag, one_of
from .translation import DEVICE, DTYPE, NOT_CALIBRATED, Script, Translation

_FLAGS = (
    Flag("--model_dir", "`MODEL`"),
    Flag("--draft_model_dir", "`MODEL`, for an EAGLE-3 draft"),
    Flag("--base_model_dir", "`--base-model`", idle="it goes with --draft_model_dir"),
    Flag("--output_dir", "`-o`", {"required": True}),
    Flag("--quantization", "`--format`. Default `full_prec`", one_of("fp8 int4_awq nvfp4 int8_sq mxfp8")),
    Flag("--lm_head_quantization", "`--lm-head`", one_of("fp8 int4_awq nvfp4 mxfp8")),
    Flag("--kv_cache_quantization", "`--kv-cache`", one_of("fp8")),
    Flag("--calib_dataset --dataset_dir", "`--calib`. Default `cnn_dailymail`", idle=NOT_CALIBRATED),
    DTYPE,
    DEVICE,
)


def _translate(to: Translation) -> None:
    given = to.given
    to.take_model("model_dir", "draft_model_dir")
    if "draft_model_dir" in given:
        if "base_model_dir" not in given:
            raise Refused("A draft is calibrated on the model that it was trained for.", "Add --base_model_dir.")
        to.copy(base_model="base_model_dir")
    to.settings |= {"runtime": "edge-llm", "format": given.take("quantization", "full_prec")}
    to.copy(output="output_dir", lm_head="lm_head_quantization", kv_cache="kv_cache_quantization")
    to.take_dtype()
    to.take_device()
    to.take_calibration()
    # Upstream quantizes any model, and leaves it to the exporter to turn one down.
    causes = to.problems_that_go_with(runtime=None, target="modelopt")
    if causes:
        to.settings |= {"runtime": None, "target": "modelopt"}
        to.warn(f"The files are written in ModelOpt's layout, but not for Edge-LLM. {' '.join(causes)}")


EDGE_LLM = Script("edge_llm", "Edge-LLM's quantize-llm and quantize-draft.", _FLAGS, _translate)
