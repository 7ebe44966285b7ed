"""Translates the flags of TensorRT-LLM's convert_checkpoint.py scripts for GPT, Gemma, ChatGLM, Llama and Medusa."""

from collections.abc import Iterator

from weightsmith import Refused, hardware

from .flags import FRACTION, NUMBER, SWITCH, Flag, one_of, without_effect
from .translation import CALIBRATION, DTYPE, MEDUSA, NEMO, PARALLELISM, Script, Translation

_PRECISIONS = {
    "int8": "int8_wo",
    "int4": "int4_wo",
    "int4_awq": "int4_awq",
    "w4a16_awq": "int4_awq",
    "w4a8_awq": "w4a8_awq",
}
_PRECISION = one_of(" ".join((*_PRECISIONS, "int4_gptq", "int8_gptq")))
# The switches that choose a format, in the order in which upstream lets one win over another.
_FORMAT_SWITCHES = {"use_fp8": "fp8", "use_smooth_quant": "int8_sq", "use_fp8_rowwise": "fp8_dynamic"}
_GEMMA_ONLY = ("ckpt_type", "output_model_dir", "use_weight_only_with_precision")
_REFUSED = {
    "save_config_only": ("A config is never written without its weights.", "'weightsmith plan' shows the files."),
    "disable_weight_only_quant_plugin": ("Weight-only files are written only for the plugin.", "Drop the flag."),
    "use_meta_fp8_rowwise_recipe": (
        "Rank files in fp8_dynamic cannot leave the attention and some layers in floats.",
        "Drop the flag, or use 'weightsmith convert --format fp8_dynamic --exclude PATTERN' for another runtime.",
    ),
}
_OUTRANKED, _NO_PLUGIN = "another flag chooses the format", "it goes with --smoothquant"
_FROM_CONFIG, _STREAMED = "the model's own config says this", "the model is read a layer at a time, in one process"

_FLAGS = (
    Flag("--model_dir", "`MODEL`"),
    NEMO,
    Flag("--meta_ckpt_dir", "Refused: give the same model in the Hugging Face layout"),
    Flag("--output_dir", "`-o`. Default `tllm_checkpoint`", idle="--output_model_dir names the output"),
    Flag("--output_model_dir", "`-o`"),
    Flag("--tokenizer_dir", "`--tokenizer`"),
    Flag("--chatglm_version --model_version", "`--variant`"),
    DTYPE,
    Flag("--logits_dtype", "`--logits-dtype`"),
    *PARALLELISM,
    Flag("--moe_ep_size", "`--ep`", NUMBER),
    Flag("--moe_tp_size", "`--ep`, as TP divided by this", NUMBER),
    Flag("--use_parallel_embedding", "`--parallel-embedding`", SWITCH),
    Flag("--embedding_sharding_dim", "`--embedding-sharding-dim`", NUMBER, "the embedding is not split"),
    Flag("--use_embedding_sharing", "`--share-embedding` where that is possible, or else a warning", SWITCH),
    Flag("--use_weight_only", "`--format int8_wo`, or as the next flag says", SWITCH),
    Flag(
        "--weight_only_precision",
        "`--format int8_wo`, `int4_wo`, `int4_awq` or `w4a8_awq`. Only importing a GPTQ checkpoint is refused",
        _PRECISION | {"nargs": "?", "const": "int8"},
        "it goes with --use_weight_only",
    ),
    Flag("--use_weight_only_with_precision", "The two flags above in one", _PRECISION),
    Flag("--group_size", "`--group-size`", NUMBER, "only AWQ has groups"),
    Flag("--use_int8_weight_only_embedding", "`--int8-embedding`", SWITCH, "it goes with INT8 weights"),
    Flag("--smoothquant --use_smooth_quant_plugin -sq", "`--format int8_sq --alpha X`", FRACTION, _OUTRANKED),
    Flag("--per_channel", "`--smoothquant-form per_channel`, in place of `per_tensor`", SWITCH, _NO_PLUGIN),
    Flag("--per_token", "Adds `_per_token` to that form", SWITCH, _NO_PLUGIN),
    Flag("--use_smooth_quant", "`--format int8_sq`, in ModelOpt's form", SWITCH, _OUTRANKED),
    Flag("--use_fp8 --enable_fp8", "`--format fp8`", SWITCH, _OUTRANKED),
    Flag("--use_fp8_rowwise", "`--format fp8_dynamic`", SWITCH, _OUTRANKED),
    Flag("--int8_kv_cache --calibrate_kv_cache -kv", "`--kv-cache int8`", SWITCH),
    Flag("--fp8_kv_cache", "`--kv-cache fp8`", SWITCH),
    Flag(
        "--quant_ckpt_path --ammo_quant_ckpt_path",
        "`--scales`, for FP8",
        idle="only FP8 scales are read from a file; all else is computed from the model's own weights",
    ),
    *CALIBRATION,
    *MEDUSA,
    *(Flag(f"--{key}", f"Refused. {cause.rstrip('.')}", SWITCH) for key, (cause, _) in _REFUSED.items()),
    *without_effect("the files tell what they are", {}, "--ckpt_type --gpt_variant"),
    Flag("--nemo_rename_key", parsing={"nargs": "+"}, idle="both NeMo's and Megatron Core's names are read"),
    *without_effect(_STREAMED, NUMBER, "--workers"),
    *without_effect(_STREAMED, SWITCH, "--load_model_on_cpu --convert_model_on_cpu --load_nemo_on_gpu --load_by_shard"),
    *without_effect(_FROM_CONFIG, {}, "--vocab_size --n_positions --n_layer --n_head --n_kv_head --n_embd"),
    *without_effect(_FROM_CONFIG, {}, "--inter_size --multiple_of --ffn_dim_multiplier --rms_norm_eps --hidden_act"),
    *without_effect(_FROM_CONFIG, {}, "--rotary_base --moe_num_experts --moe_top_k --moe_renorm_mode"),
    Flag("--rotary_scaling", parsing={"nargs": 2}, idle=_FROM_CONFIG),
    Flag("--per_group", parsing=SWITCH, idle="AWQ always has groups, and the other formats never"),
    Flag("--remove_duplicated_kv_heads", parsing=SWITCH, idle="KV heads are written as the source has them"),
    Flag("--storage_type -t", idle="--dtype sets the type"),
    Flag("--dataset_cache_dir", idle="datasets are streamed"),
    Flag("--log_level", idle="there is one level of messages"),
)


def _translate(to: Translation) -> None:
    given = to.given
    for key in filter(given.__contains__, _REFUSED):
        raise Refused(f"--{key} is not supported. {_REFUSED[key][0]}", _REFUSED[key][1])
    if "meta_ckpt_dir" in given:
        raise Refused("Meta's own checkpoints are not read.", "Give --model_dir the model in the Hugging Face layout.")
    is_gemmas = any(key in given for key in _GEMMA_ONLY)
    to.take_model("model_dir", "nemo_ckpt_path")
    output = given.take("output_model_dir") or given.take("output_dir", "tllm_checkpoint")
    to.settings |= {"output": output, "target": "trtllm-ranks"}
    to.copy(tokenizer="tokenizer_dir", variant="chatglm_version", logits_dtype="logits_dtype")
    to.take_dtype("auto" if is_gemmas else "float16")
    to.take_parallelism()
    _take_experts(to)
    if given.take("use_parallel_embedding"):
        to.copy(parallel_embedding="use_parallel_embedding", embedding_sharding_dim="embedding_sharding_dim")
    to.settings["format"] = next(_formats(to, is_gemmas=is_gemmas))
    _take_format_options(to)
    to.take_medusa()
    to.take_calibration()
    if given.take("use_embedding_sharing"):
        to.settings["share_embedding"] = True
        if causes := to.problems_that_go_with(share_embedding=False):
            to.settings["share_embedding"] = False
            to.warn(f"--use_embedding_sharing has no effect. {' '.join(causes)}")


def _formats(to: Translation, *, is_gemmas: bool) -> Iterator[str]:
    """Yield the formats that the flags ask for, in upstream's order of precedence.

    The caller reads only the first, so the flags of the others are reported as having no effect.
    """
    given = to.given
    precision = given.take("use_weight_only_with_precision")
    if given.take("use_weight_only") or is_gemmas:  # in Gemma's script a precision is enough
        precision = precision or given.take("weight_only_precision", "int8" if "use_weight_only" in given else None)
    if precision and precision not in _PRECISIONS:
        fix = "Use --weight_only_precision int4_awq on the unquantized model, which also corrects rounding errors."
        raise Refused(f"{precision} imports a GPTQ checkpoint, and those are not read.", fix)
    if precision:
        yield _PRECISIONS[precision]
    for key, name in _FORMAT_SWITCHES.items():
        if given.take(key):
            yield name
        if name == "int8_sq" and "smoothquant" in given:
            form = "per_channel" if given.take("per_channel") else "per_tensor"
            to.settings["smoothquant_form"] = f"{form}_per_token" if given.take("per_token") else form
            yield name
    yield "full_prec"


def _take_format_options(to: Translation) -> None:
    given, name = to.given, to.settings["format"]
    caches = [cache for cache in ("int8", "fp8") if given.take(f"{cache}_kv_cache")]
    if len(caches) > 1:
        raise Refused("--int8_kv_cache and --fp8_kv_cache ask for different caches.", "Keep one of them.")
    to.settings["kv_cache"] = next(iter(caches), None)
    if name == "fp8" or caches == ["fp8"]:
        to.copy(scales="quant_ckpt_path")
    if name == "int8_sq":
        to.copy(alpha="smoothquant")
    if name == "int8_wo":
        to.copy(int8_embedding="use_int8_weight_only_embedding")
    if name.endswith("awq"):
        to.copy(group_size="group_size")
    is_open = not (to.settings.get("gpu") or to.settings.get("weight_order"))
    if name.endswith("_wo") and is_open and (cards := hardware.visible_gpus()):
        to.settings["gpu"] = cards[0].kind
        to.note(f"Upstream packs weights for the GPU that converts them, so --gpu is {cards[0].kind}.")


def _take_experts(to: Translation) -> None:
    """Set expert parallelism from --moe_tp_size and --moe_ep_size. A size of -1 follows from the other."""
    tp, slices, groups = to.recipe.tp, to.given.take("moe_tp_size", -1), to.given.take("moe_ep_size", -1)
    if groups == -1:
        groups = tp // slices if slices > 0 else 1
    if slices != -1 and slices * groups != tp:
        raise Refused(f"--moe_tp_size times --moe_ep_size is not --tp_size, {tp}.", "Give just one of the two.")
    to.settings["ep"] = groups


CONVERT_CHECKPOINT = Script("convert_checkpoint", "TensorRT-LLM's convert_checkpoint.py scripts.", _FLAGS, _translate)
