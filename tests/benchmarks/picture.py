"""Draws the quality benchmark's rows as bars, in an SVG file."""

from html import escape

TITLES = {
    "int4_awq": "INT4",
    "int4_awq+zero-point": "INT4 with zero points",
    "nvfp4_wo": "NVFP4, weights only",
    "nvfp4": "NVFP4 with activations",
    "mxfp4+weight-only": "MXFP4, weights only",
    "mxfp4": "MXFP4 with activations",
}
TOOLS = {
    "modelopt": "ModelOpt",
    "llm-compressor": "llm-compressor, GPTQ",
    "llm-compressor-awq": "llm-compressor, AWQ",
    "auto-round": "auto-round",
    "auto-round-batch-2": "auto-round, batches of 2",
    "weightsmith-gptq": "weightsmith, --method gptq",
    "weightsmith": "weightsmith",
}
COLOURS = {"weightsmith": "#0b6bcb", "weightsmith-gptq": "#8cb8e6"}
WIDTH, LINE, COLUMNS, LONGEST = 860, 19, (210, 500), 230


def text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def draw(model, results_by_case):
    """Each format has a scale of its own, on which its largest KL fills the column."""
    bold, y = 'font-weight="bold"', 52
    parts = [text(12, 24, f"KL from the float {model}, on held-out text. Shorter is better.", f'{bold} font-size="15"')]
    parts += [text(x, y - 4, title, bold) for x, title in zip((*COLUMNS, 790), ("Prose", "Code", "CPU s"), strict=True)]
    for case, results in results_by_case.items():
        parts.append(text(12, y := y + LINE + 2, TITLES[case], bold))
        largest = max(kl for found in results.values() for kl in found["kl"])
        for tool, found in results.items():
            parts += [text(24, y := y + LINE, TOOLS[tool]), text(790, y, f"{found['cpu_seconds']:,.0f}")]
            for x, kl in zip(COLUMNS, found["kl"], strict=True):
                length, colour = LONGEST * kl / largest, COLOURS.get(tool, "#a8adb3")
                parts.append(f'<rect x="{x}" y="{y - 12}" width="{length:.1f}" height="14" fill="{colour}"/>')
                parts.append(text(x + length + 5, y, f"{kl:.3f}"))
    size = f'width="{WIDTH}" height="{y + 14}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join((start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"))
