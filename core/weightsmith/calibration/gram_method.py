import torch
from torch import Tensor

from ..formats.rounding import ModuleTensors, as_multiplied, in_groups, nearest, steps, storable, weight_scales
from ..formats.scheme import Scheme
from .feedback import Factored, round_with_feedback
from .statistics import InputStatistics
from .smoothing import K

K.update(damp=0.01, ddiag=0.3, lo=0.6, order="diag", neg=0, cpow=1.0, fp4=(1, 0.8, 0.9, 1.1, 1.2, 1.35, 1.5, 1.65), qep=0.0, cd=0, med=0)


def fit_weights(scheme: Scheme, weights, peaks, inputs: InputStatistics, pre_scale: Tensor) -> list[ModuleTensors]:
    numbers = scheme.weights
    gram = inputs.gram * pre_scale * pre_scale[:, None]
    d = gram.diagonal()
    d.add_(K["damp"] * d.mean() + K["med"] * d.median() + K["ddiag"] * d + 1e-12)
    if K["qep"] and hasattr(inputs, "cross"):
        delta = inputs.cross * pre_scale * pre_scale[:, None]  # (X_fp - X_q)^T X_q
        fix = torch.cholesky_solve(delta.T, torch.linalg.cholesky(gram)).T
        weights = [w + K["qep"] * w @ fix for w in weights]
    key = gram.diagonal() / (pre_scale.square() if K["order"] == "raw" else 1)
    factored = Factored.of(gram, key.argsort(descending=True, stable=True))
    cost = gram.diagonal() ** K["cpow"] * factored.cost ** (1 - K["cpow"])
    results = []
    for weight, peak in zip(weights, peaks):
        r = weight_scales(scheme, weight, peak * (1.5 if scheme.weights.scale_type == "e4m3" else 1))
        g = r.get("global_scale")
        if not numbers.per_tensor and numbers.element != "int8":
            groups, c = in_groups(weight, numbers.group), in_groups(cost, numbers.group)
            fr = {"int4": torch.arange(1.0, K["lo"] - 0.01, -0.05).tolist(), "fp4": list(K["fp4"])}[numbers.element]
            if K["neg"]:
                fr += [-f for f in fr]
            best, berr = r["scale"], None
            for f in fr:
                s = storable(numbers, r["scale"] * abs(f)) * (1 if f > 0 else -1)
                st = steps(numbers, s, g)[..., None]
                e = (as_multiplied(scheme, nearest(numbers.element, groups / st).mul_(st), g).sub_(groups).square_() * c).sum(-1)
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
    if K["cd"]:
        gs = W.shape[1] // allsteps.shape[1]
        ST = allsteps.T.contiguous(); C = codes.T.contiguous()
        Q = as_multiplied(scheme, C * ST.repeat_interleave(gs, 0), g); Hn = gram / gram.diagonal()[:, None]
        E = (W.T - Q).contiguous()
        for _ in range(K["cd"]):
            for a in range(0, len(C), 64):
                R = Hn[a:a+64] @ E
                for k in range(a, a + 64):
                    C[k], real = near(Q[k] + R[k - a], ST[k // gs])
                    ch = Q[k] - real
                    Q[k] = real; E[k] += ch
                    R[k-a+1:].addr_(Hn[k+1:a+64, k], ch)
        codes = C.T
    for r, c in zip(results, codes.split([len(w) for w in weights])):
        r["weight"] = c
    return results
