"""Translates the flags of TensorRT-LLM's examples/quantization/quantize.py."""

from weightsmith import Refused

from .flags import FRACTION, NUMBER, SWITCH, Flag, one_of, without_effect
from .translation import CALIBRATION, DEVICE, DTYPE, MEDUSA, NEMO, NOT_CALIBRATED, PARALLELISM, Script, Translation

_AWQ_SAMPLES, _SEED = 32, 1234
_INPUT_FLOORS = {"gptnext": 0.01, "llama": 0}

_FLAGS = (
    Flag("--model_dir", "`MODEL`"),
    NEMO,
    Flag("--output_dir", "`-o`. Default `exported_model`"),
    Flag(
        "--qformat",
        "`--format`. Default `full_prec`; `fp8_pc_pt` is `fp8_dynamic`",
        one_of("full_prec fp8 fp8_pc_pt nvfp4 int8_sq int4_awq w4a8_awq int8_wo int4_wo"),
    ),
    Flag("--kv_cache_dtype", "`--kv-cache`", one_of("int8 fp8 none")),
    Flag("--awq_block_size", "`--group-size`. Default: the largest that fits", NUMBER, "only AWQ has groups"),
    Flag("--quantize_lm_head", "`--lm-head`, in the format of the layers", SWITCH, "nothing is quantized"),
    DTYPE,
    DEVICE,
    *PARALLELISM,
    *CALIBRATION,
    Flag("--batch_size", "`--calib-batch-size`", NUMBER, NOT_CALIBRATED),
    Flag("--seed", f"`--seed`. Default {_SEED}", NUMBER, NOT_CALIBRATED),
    Flag(
        "--decoder_type",
        "`--min-input-scale`: 0.01 for `gptnext`, the default, and 0 for `llama`",
        one_of(" ".join(_INPUT_FLOORS)),
        "it only bounds the input scales of a NeMo checkpoint in fp8 or int8_sq",
    ),
    *MEDUSA,
    Flag("--auto_quantize_bits", "Refused: rank files have one format for all layers", FRACTION),
    *without_effect("one device calibrates a model of any size", {}, "--calib_tp_size --calib_pp_size --device_map"),
    Flag("--tokenizer_max_seq_length", parsing=NUMBER, idle="text is cut only to the length of a sample"),
)


def _translate(to: Translation) -> None:
    given = to.given
    if "auto_quantize_bits" in given:
        raise Refused("Rank files are written in one format for all layers.", "Drop --auto_quantize_bits.")
    to.take_model("model_dir", "nemo_ckpt_path")
    name = given.take("qformat", "full_prec").replace("pc_pt", "dynamic")
    to.settings |= {"output": given.take("output_dir", "exported_model"), "target": "trtllm-ranks", "format": name}
    to.settings["parallel_embedding"] = True  # as ModelOpt's exporter always has it
    to.copy(kv_cache="kv_cache_dtype")
    to.take_dtype()
    to.take_device()
    to.take_parallelism()
    to.take_medusa()
    if name != "full_prec" and given.take("quantize_lm_head"):
        to.settings["lm_head"] = name
    if "nemo_ckpt_path" in given and name in ("fp8", "int8_sq"):
        to.settings["min_input_scale"] = _INPUT_FLOORS[given.take("decoder_type", "gptnext")]
    if name.endswith("_wo"):  # this script leaves the rounding to the loader, whatever the GPU
        to.settings["weight_order"] = to.settings.get("weight_order") or "portable"
    if not name.endswith("awq"):
        to.take_calibration(seed=_SEED)
        return
    to.copy(group_size="awq_block_size")
    to.take_calibration(_AWQ_SAMPLES, seed=_SEED)
    if (samples := given.take("calib_size", 0)) > _AWQ_SAMPLES:
        to.note(f"All {samples} samples of --calib_size are used. Upstream cut them to {_AWQ_SAMPLES} for AWQ.")


QUANTIZE = Script("quantize", "TensorRT-LLM's quantize.py.", _FLAGS, _translate)
