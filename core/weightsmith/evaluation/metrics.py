"""Scores logits against those of the source: KL, top-1 agreement and perplexity."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..report import Quality

_SCORED_AT_ONCE = 32


def scores(expected: Iterator[Tensor], found: list[Iterator[Tensor]], targets: Tensor, text: str) -> list[Quality]:
    """The quality of each model in `found`. Every iterator yields logits [positions, vocabulary] for the same tokens.

    `targets` are the next tokens. Perplexity leaves out the positions whose target is -1.
    """
    sums, done = torch.zeros(len(found), 4, dtype=torch.float64, device=targets.device), 0
    by_run: list[list[Tensor]] = [[] for _ in found]  # the mean KL of each run of neighbouring tokens
    for source, *others in zip(expected, *found, strict=True):
        for start in range(0, len(source), _SCORED_AT_ONCE):
            part = slice(start, start + _SCORED_AT_ONCE)
            log_odds, wanted = source[part].log_softmax(-1), targets[done : done + len(source)][part]
            odds, likeliest, loss = log_odds.exp(), log_odds.max(-1).indices, _loss(log_odds, wanted)
            for total, runs, other in zip(sums, by_run, (other[part].log_softmax(-1) for other in others), strict=True):
                agreed = (likeliest == other.max(-1).indices).sum().float()
                other_loss = _loss(other, wanted)
                runs.append((kl := other.neg_().add_(log_odds).mul_(odds).sum()) / len(odds))
                total += torch.stack([kl, agreed, loss, other_loss])
        done += len(source)
    means, perplexities = sums[:, :2] / done, (sums[:, 2:] / (targets >= 0).sum().clamp(min=1)).exp()
    # Neighbouring tokens are alike, so the standard error comes from the spread of the runs' means.
    errors = [float(torch.stack(runs).std() / len(runs) ** 0.5) if len(runs) > 1 else None for runs in by_run]
    return [
        Quality(
            kl=max(mean, 0),
            kl_error=error,
            top1=top1,
            source_perplexity=before,
            perplexity=after,
            tokens=done,
            text=text,
        )
        for (mean, top1), (before, after), error in zip(means.tolist(), perplexities.tolist(), errors, strict=True)
    ]


def _loss(log_odds: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.nll_loss(log_odds, targets, ignore_index=-1, reduction="sum")
