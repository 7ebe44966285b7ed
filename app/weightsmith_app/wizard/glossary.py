"""The glossary, which explains every term that the wizard uses in plain words."""

from collections.abc import Iterable, Sequence

from rich.text import Text

from ..drawing import ACCENT, joined, lines, plain

TERMS = {
    "Hub": "Hugging Face's site of published models. A model there has an id such as owner/name.",
    "Gated": "The publisher wants you to accept its terms, on the model's Hub page. A token then proves who you are.",
    "Token (Hub)": "A password for programs, made at huggingface.co/settings/tokens. The wizard writes it nowhere.",
    "Source, result": "The source is the original model, and the result is the converted one.",
    "Family": "Models that are built alike, such as Llama or Qwen. Each runtime knows certain families.",
    "Parameters": "The numbers that a model has learnt, also called weights. 8B is eight billion of them.",
    "Layer": "A model is a stack of layers that text passes through in turn. weightsmith holds one at a time.",
    "Heads": "A layer's attention is divided into heads. A GPU takes whole ones, which limits the TP sizes.",
    "Runtime": "The program that will serve the model. Each wants its own file layout, and runs only some formats.",
    "Target": "The layout of the files. It follows from the runtime and the format.",
    "Kernel": "The GPU code that computes in a format. A format is fast only on the GPUs that have one.",
    "Capability": "NVIDIA's number for a generation of GPUs: sm90 is an H100. Newer does not always run more.",
    "Token (text)": "A piece of text, about three quarters of an English word.",
    "Context length": "The most tokens in one request: the prompt and the answer together.",
    "Concurrency": "How many requests are served at the same moment.",
    "KV cache": "What the GPU remembers of each token of each running request. It grows with length and concurrency.",
    "TP": "Tensor parallel. Each layer is split across GPUs, which work on every token together. It needs fast links.",
    "PP": "Pipeline parallel. Each stage of GPUs holds a run of whole layers. It adds memory, but little speed.",
    "Fits, tight, too big": "Fits is up to 90% of the memory, and tight is up to all of it. These are estimates.",
    "Quantization": "Storing numbers in fewer bits. The model gets smaller and often faster, and a little less exact.",
    "Activations": "The numbers that flow between layers. With fewer bits for these too, the arithmetic gets faster.",
    "FP8, FP4, INT8, INT4": "Floats or integers, of 8 or 4 bits. Models are published in 16. W4A8 has 4-bit weights "
    "and 8-bit activations; MXFP8 and NVFP4 give each small block of numbers a scale of its own.",
    "AWQ": "Activation-aware quantization. It sees from sample text which weights matter most, and protects those.",
    "GPTQ": "Rounds the weights a column at a time, and adjusts the rest to make up for each error.",
    "Fisher": "GPTQ that first measures which weights matter most to the model's answers, and rounds those best.",
    "SmoothQuant": "Moves the outliers of the activations into the weights, so that both fit 8-bit integers.",
    "Loss": "How far the answers drift from the original's. The list gives the usual loss; m measures your model's.",
    "Speed": "How fast it is served, beside the original. It comes from published figures, and is not measured here.",
    "Measured mix": "The job measures how much each linear suffers, and gives more bits to the worst.",
    "Linear": "One matrix of weights. A layer has about seven, and they hold nearly all of a model.",
    "Zero point": "An offset that is stored with each scale of integer weights. It makes the loss a little smaller, "
    "and the files a little larger.",
    "Group size": "How many weights share one scale. Smaller groups lose less and take a little more room.",
    "Head (lm_head)": "The last matrix, which scores each possible next token. It usually stays in 16 bits.",
    "Draft heads": "Medusa and EAGLE guess several tokens ahead, for the model to check at once. That speeds it up.",
    "Calibration": "Running sample text through the model to see how large its numbers get. It is not training.",
    "Recipe": "A small YAML file with every choice. 'weightsmith run' repeats the conversion from it.",
    "Job": "A conversion in a process of its own. It outlives this terminal, and resumes if it is stopped.",
    "Detach": "Leave the wizard while the job goes on. 'weightsmith attach' comes back to it, from any terminal.",
    "Partial output": "The hidden folder in which an output grows. Clearing it loses the layers that were finished.",
    "Layer error": "How much rounding changed a layer. A few percent is usual; only one that stands out matters.",
    "KL": "How far the converted model's next-token odds are from the original's. 0 is identical; under 0.05 is close.",
    "Perplexity": "How surprised a model is by real text. Lower is better; what matters is the change.",
    "Recovery": "The result's score on a test, in percent of the source's. 100% means that nothing was lost.",
    "Top-1": "How often both models would pick the same next token.",
}


def defined(terms: Iterable[str]) -> Text:
    return lines(joined((term, "bold"), ": ", TERMS[term]) for term in terms)


def glossary(first: Sequence[str]) -> Text:
    others, style = sorted(TERMS.keys() - set(first), key=str.lower), f"bold {ACCENT}"
    return lines([plain("On this screen", style), defined(first), "", plain("Other terms", style), defined(others)])
