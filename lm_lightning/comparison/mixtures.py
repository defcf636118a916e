"""`compare --mixtures`: train drawn mixtures, fit a law to their scores, and test the best mixture that it predicts.

The law gives each validation set's BPB as c + sum(a_i * sqrt(share_i)). The target is the mean over the sets.
"""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import yaml
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import optimize, stats

from lm_lightning import storage
from lm_lightning.comparison import charts
from lm_lightning.comparison.report import Section
from lm_lightning.comparison.rounds import Round
from lm_lightning.comparison.session import Comparison
from lm_lightning.data import MixedStream
from lm_lightning.data.cache import digest
from lm_lightning.data.text.running import RunningText
from lm_lightning.errors import UserError, require

RUNS_PER_COEFFICIENT = 3
LEAST_SHARE = 0.001
LEAST_ROOM = 1.1  # the caps must add up to this much, or all mixtures within them are nearly the same
WEAK_CORRELATION = 0.7


@dataclass
class Law:
    coefficients: NDArray  # (1 + sources, sets): c, and then each a_i

    @classmethod
    def fit(cls, shares: NDArray, scores: NDArray) -> Self:
        """Least squares. `shares` is (runs, sources), and `scores` is (runs, sets)."""
        return cls(np.linalg.lstsq(np.insert(np.sqrt(shares), 0, 1, axis=1), scores, rcond=None)[0])

    def predict(self, shares: NDArray) -> NDArray:
        return self.coefficients[0] + np.sqrt(shares) @ self.coefficients[1:]

    def best(self, caps: NDArray, starts: NDArray) -> NDArray:
        """The shares within the caps that have the lowest target. The law has local minima, hence several starts."""
        slopes = self.coefficients[1:].mean(1)
        slopes = slopes / (np.abs(slopes).max() or 1)
        bounds = optimize.Bounds(np.sqrt(np.minimum(LEAST_SHARE, caps)), np.sqrt(caps))
        whole = optimize.NonlinearConstraint(lambda roots: roots @ roots, 1, 1)
        candidates = list(starts)
        for start in starts:
            found = optimize.minimize(slopes.dot, np.sqrt(start), method="SLSQP", bounds=bounds, constraints=whole)
            candidates.append(_within(found.x**2, caps))
        return min(candidates, key=lambda shares: self.predict(shares).mean())


def predict_unseen(shares: NDArray, scores: NDArray) -> NDArray:
    """Predict each run's scores with a law that was fitted to all of the other runs."""
    laws = (Law.fit(np.delete(shares, run, 0), np.delete(scores, run, 0)) for run in range(len(shares)))
    return np.array([law.predict(own) for law, own in zip(laws, shares, strict=True)])


def draw(own: NDArray, caps: NDArray, count: int) -> NDArray:
    """Different mixtures, around a point halfway between `own` and equal shares. A larger count only adds to them."""
    rng = np.random.default_rng(0)
    drawn: dict[tuple[float, ...], None] = {}
    for shares in rng.dirichlet((len(own) * own + 1) / 2, 100 * count):
        drawn[tuple(_within(shares, caps))] = None
        if len(drawn) == count:
            return np.array(list(drawn))
    raise UserError(f"--max_passes leaves room for only {len(drawn)} different mixtures: raise it")


def _within(shares: NDArray, caps: NDArray) -> NDArray:
    """Cut the shares to their caps, and scale the others up to fill the rest. The result has four digits."""
    shares = np.maximum(shares, LEAST_SHARE)
    scale = optimize.brentq(lambda scale: np.minimum(scale * shares, caps).sum() - 1, 0, 1 / LEAST_SHARE)
    return np.array([float(f"{share:.4g}") for share in np.minimum(scale * shares, caps)])


def search(comparison: Comparison, count: int, max_passes: float) -> None:
    require(0 < max_passes < math.inf, f"--max_passes must be a number above 0, not {max_passes:g}")
    (arm,) = comparison.round("test", {"own": []}, range(1)).arms
    text, sets, budget = arm.corpus.text, list(arm.corpus.validation_sets), arm.tokens
    if not (isinstance(arm.corpus, MixedStream) and isinstance(text, RunningText) and len(text.names) > 1):
        raise UserError("--mixtures needs a MixedStream with two or more --data.sources, as in configs/data/mixed.yaml")
    if not budget or arm.config["max_seconds"]:
        raise UserError("--mixtures needs a budget in tokens, to count how often a source repeats: pass --max_tokens")
    require(sets, "a mixture is best only for some target text: name it, as in --data.validation_sets '{wiki: PATH}'")
    fewest = RUNS_PER_COEFFICIENT * (len(text.names) + 1)
    require(count >= fewest, f"a law for {len(text.names)} sources needs --mixtures {fewest} or more, not {count}")

    own, caps = np.array(text.tokens_of_each(budget)) / budget, _caps(text, budget, max_passes)
    mixtures = {f"mix-{number:02}": shares for number, shares in enumerate(draw(own, caps, count), 1)}
    drawn = comparison.round("drawn", {name: _flags(text, shares) for name, shares in mixtures.items()}, range(1))
    print(f"After these runs, the proposal and the config's own weights get {comparison.seeds} fresh seeds each.")
    comparison.train([drawn])
    if comparison.dry_run:
        return
    runs = drawn.runs()
    if len(runs) < fewest:
        comparison.report([drawn])  # raises the failures of the missing runs

    shares, scores = np.array([mixtures[name] for name in runs["arm"]]), runs[drawn.terms.metrics].to_numpy()
    law = Law.fit(shares, scores)
    best = law.best(caps, shares)
    arms: dict[str, list[str]] = {"own": []}
    if len(text.phases) > 1 or not np.allclose(best, own, rtol=1e-3, atol=0):
        arms[f"proposed-{digest(best.tolist())[:4]}"] = _flags(text, best)  # a later proposal is then another arm
    test = comparison.round("test", arms, range(1, 1 + comparison.seeds))
    comparison.train([test])

    path, verdict = comparison.output / "mixture.yaml", _verdict(test)
    overlay = {"data": {"class_path": arm.config["data"]["class_path"], "init_args": {"sources": _entries(text, best)}}}
    storage.write_text(path, f"# {verdict}\n{yaml.safe_dump(overlay, sort_keys=False, allow_unicode=True)}")
    proposal = Section(
        "The proposed mixture",
        pd.DataFrame({"Source": text.names, "Own": own, "Proposed": best, "Cap": caps}).map(_percent),
        [verdict, f"The weights are in {path}. Pass it to fit as a further --config."],
        f"A cap is the share at which {budget:,} tokens reach --max_passes {max_passes:g} over a source. "
        "The best weights may differ for a larger model or a longer run.",
        _picture(text.names, law, best, shares, scores),
    )
    sheet = pd.DataFrame(shares, columns=[f"share/{each}" for each in text.names])
    accuracy = _accuracy(sets, shares, scores)
    accuracy.notes.append(f"For the proposal, the law predicted a BPB of {law.predict(best).mean():.4f}.")
    accuracy.sheets["mixtures"] = runs[["arm", "bpb", *drawn.terms.metrics]].join(sheet)
    comparison.report([test], [proposal, accuracy])


def _caps(text: RunningText, budget: int, max_passes: float) -> NDArray:
    """The largest share that each source can supply in `max_passes` passes. A stream is taken to be endless."""
    caps = np.ones(len(text.names))
    for index, order in enumerate(text.orders):
        if order.capped or not order.collection.streamed:
            enough = budget / order.seq_len / max_passes  # windows, with which a source could fill the whole run
            caps[index] = min(1, order.build(enough, check=False) / enough)
    require(
        caps.sum() >= LEAST_ROOM,
        f"{max_passes:g} passes over every source are only {caps.sum():.0%} of the budget, which leaves no choice of "
        "weights: lower --max_tokens, or raise --max_passes",
    )
    return caps


def _entries(text: RunningText, shares: NDArray) -> list[dict[str, Any]]:
    """The value of --data.sources with these weights."""
    entries = [asdict(source) | {"weight": float(share)} for source, share in zip(text.sources, shares, strict=True)]
    return [{name: value for name, value in entry.items() if value is not None} for entry in entries]


def _flags(text: RunningText, shares: NDArray) -> list[str]:
    return [f"--data.sources={json.dumps(_entries(text, shares), ensure_ascii=False)}"]


def _percent(cell: Any) -> str:
    return cell if isinstance(cell, str) else f"{cell:.1%}"


def _verdict(test: Round) -> str:
    if len(test.arms) == 1:
        return "The law proposes the weights that the config already has."
    standings = test.standings()
    gap = standings[1].gap if len(standings) == 2 else None
    if gap is None:
        return "The proposal is untested, because runs failed."
    if gap.verdict != "worse":
        return "The test on fresh seeds could not tell the proposal from the config's own weights."
    if standings[0].name == "own":
        return f"On fresh seeds, the proposal lost to the config's own weights by {gap.size:.4f} BPB: keep those."
    return f"On fresh seeds, the proposal beat the config's own weights by {gap.size:.4f} BPB."


def _accuracy(sets: list[str], shares: NDArray, scores: NDArray) -> Section:
    unseen = predict_unseen(shares, scores)
    columns = list(zip(sets, unseen.T, scores.T, strict=True))
    if len(sets) > 1:
        columns.append(("their mean", unseen.mean(1), scores.mean(1)))
    rows = []
    for name, predicted, measured in columns:
        correlation = stats.spearmanr(predicted, measured).statistic
        error = np.sqrt(np.mean((predicted - measured) ** 2))
        rows.append([name, f"{correlation:.2f}", f"{error:.4f}", f"{measured.std():.4f}"])
    section = Section(
        "How well the law predicts",
        pd.DataFrame(rows, columns=["Set", "Rank correlation", "Error", "Spread"]),
        key=f"Each of the {len(shares)} drawn runs is predicted by a law that was fitted to the others. The error is "
        "the root mean square, in BPB. The spread is the runs' standard deviation, which a useful law is well below.",
    )
    if not correlation >= WEAK_CORRELATION:  # of the last row, which is the target. It is NaN if all runs tie
        section.notes.append("The law ranks unseen runs poorly: raise the budget, or --mixtures.")
    return section


def _picture(names: list[str], law: Law, best: NDArray, shares: NDArray, scores: NDArray) -> Figure:
    """The law around the proposal, and its predictions of unseen runs."""
    figure, (around, unseen) = charts.panels(2)
    for index, name in enumerate(names):
        line = charts.style(names, name)
        own = np.union1d(np.linspace(shares[:, index].min(), shares[:, index].max()), best[index])
        mixtures = np.outer(1 - own, best / (best.sum() - best[index]))  # the others keep their proportions
        mixtures[:, index] = own
        around.plot(100 * own, law.predict(mixtures).mean(1), **line)
        around.scatter(100 * best[index], law.predict(best).mean(), color=line["color"], zorder=3)
    charts.label(around, "Share of one source, in % (dots: the proposal)", "Predicted BPB")

    measured, predicted = scores.mean(1), predict_unseen(shares, scores).mean(1)
    ends = (measured.min(), measured.max())
    unseen.fill_between(ends, ends, ends, color="grey")  # the diagonal; a line would enter the legend
    unseen.scatter(measured, predicted, color="black", s=14, zorder=3)
    charts.label(unseen, "Measured BPB of a drawn mixture", "Predicted from the other runs")
    return charts.add_legend(figure)
