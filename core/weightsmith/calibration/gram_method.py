"""Our own calibration: smoothing, clipping and error feedback, all from each input's Gram matrix."""

import torch
from torch import Tensor

from ..formats.rounding import (
    ModuleTensors,
    as_multiplied,
    dequantize,
    in_groups,
    nearest,
    round_activations,
    round_weight,
    static_scale,
    steps,
    storable,
    weight_scales,
)
from ..formats.scheme import Scheme
from .feedback import Factored, round_with_feedback
from .statistics import InputStatistics

K = dict(
    tw=0, damp=0.1, ddiag=0.0, clipcost="cost", awqcost="diag", awq=1, neg=0, lo=0.6, order="diag", wpow=0, refit=0
)


def token_weights(hidden: Tensor) -> Tensor | None:
    if not K["tw"]:
        return None
    n = hidden.square().mean(-1).sqrt()
    return (n.median() / n).clamp(max=K["tw"])


def _damped(gram):
    d = gram.diagonal()
    g = gram.clone()
    g.diagonal().add_(K["damp"] * d.mean() + K["ddiag"] * d + 1e-12)
    return g


def search_pre_scale(scheme: Scheme, weights: list[Tensor], inputs: InputStatistics, feasible, alpha):
    if not K["awq"]:
        return None
    weight = torch.cat(weights).float()
    gram = inputs.gram
    energy = gram.diagonal()
    cost = energy
    if K["awqcost"] == "cost":
        cost = Factored.of(_damped(gram), energy.argsort(descending=True)).cost
    sample = inputs.sample
    column_energy = weight.square().sum(0)
    weight = weight[:: max(1, len(weight) // 512)]
    column_energy = weight.square().sum(0)
    floor = lambda v: v.clamp(min=float(v.max()) * 1e-5 + 1e-20)
    if scheme.weights.element == "int8":
        xs, ws = floor(inputs.peak), floor(weight.abs().amax(0))
        cands = [
            ws ** (1 - a) / xs**a for a in ([alpha] if alpha is not None else [0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0])
        ]
    else:
        xs, ws = floor(cost.sqrt()), floor(column_energy.sqrt())
        cands = [ws**b / xs**a for a in (0, 0.2, 0.35, 0.5, 0.7) for b in ((0, 0.5, 1) if K["wpow"] else (0,))]
    best = None
    for p in cands:
        p = feasible(p / p.log().mean().exp())
        w = weight / p
        err = ((dequantize(scheme, round_weight(scheme, w)) - w).square().sum(0) * p.square()) @ cost
        if scheme.inputs:
            x = sample * p
            s = static_scale(scheme.inputs, (inputs.peak * p).amax()) if scheme.static_inputs else None
            err += ((round_activations(scheme.inputs, x, s) - x).square().mean(0) / p.square()) @ column_energy
        if best is None or err < best[0]:
            best = (err, p)
    return best[1]


def fit_weights(scheme: Scheme, weights, peaks, inputs: InputStatistics, pre_scale: Tensor) -> list[ModuleTensors]:
    numbers = scheme.weights
    gram = inputs.gram
    if K.get("dampfirst"):
        gram = _damped(gram) * pre_scale * pre_scale[:, None]
    else:
        gram = _damped(gram * pre_scale * pre_scale[:, None])
    key = gram.diagonal()
    if K["order"] == "raw":
        key = key / pre_scale.square()
    factored = Factored.of(gram, key.argsort(descending=True, stable=True))
    cost = factored.cost if K["clipcost"] == "cost" else gram.diagonal()
    results = []
    for weight, peak in zip(weights, peaks):
        r = weight_scales(scheme, weight, peak * (1.5 if scheme.has_global_scale else 1))
        g = r.get("global_scale")
        if not numbers.per_tensor:
            groups, c = in_groups(weight, numbers.group), in_groups(cost, numbers.group)
            fr = {
                "int4": torch.arange(1.0, K["lo"] - 0.01, -0.05).tolist(),
                "int8": [1.0],
                "fp4": [1, 0.8, 0.9, 1.1, 1.2, 1.35, 1.5, 1.65],
            }[numbers.element]
            if K["neg"]:
                fr += [-f for f in fr]
            best, berr = r["scale"], None
            for f in fr:
                s = storable(numbers, r["scale"] * abs(f)) * (1 if f > 0 else -1)
                st = steps(numbers, s, g)[..., None]
                e = (
                    as_multiplied(scheme, nearest(numbers.element, groups / st).mul_(st), g).sub_(groups).square_() * c
                ).sum(-1)
                if berr is None:
                    best, berr = s, e
                else:
                    best, berr = torch.where(e < berr, s, best), torch.minimum(e, berr)
            r["scale"] = best
        results.append(r)
    allsteps = torch.cat([steps(numbers, r["scale"], r.get("global_scale")) for r in results])
    g = results[0].get("global_scale")

    def near(v, st):
        codes = nearest(numbers.element, v / st)
        return codes, as_multiplied(scheme, codes * st, g)

    W = torch.cat(weights)
    codes = round_with_feedback(W, allsteps, factored, near)
    if K["refit"] and numbers.element == "int4":
        N, G = allsteps.shape
        gs = W.shape[1] // G
        cg = codes.view(N, G, gs)
        for it in range(K["refit"]):
            R = (W - (cg * allsteps[..., None]).flatten(1)) @ gram
            for j in range(G):
                sl = slice(j * gs, (j + 1) * gs)
                ch = cg[:, j] @ gram[sl]
                d = (R[:, sl] * cg[:, j]).sum(1) / (ch[:, sl] * cg[:, j]).sum(1).clamp(min=1e-30)
                allsteps[:, j] += d
                R -= d[:, None] * ch
        for r, s in zip(results, allsteps.split([len(w) for w in weights])):
            r["scale"] = s
    for r, c in zip(results, codes.split([len(w) for w in weights])):
        r["weight"] = c
    return results
