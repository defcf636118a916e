"""The parts of a report. Each function turns rounds or their standings into a `Section`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from lm_lightning.checkpoint import load
from lm_lightning.comparison import charts, ranking
from lm_lightning.comparison.report import Section
from lm_lightning.comparison.rounds import Round, factor
from lm_lightning.comparison.scaling import Match, PowerLaw, match
from lm_lightning.comparison.scores import AXES, Standing
from lm_lightning.comparison.verdicts import LEVEL
from lm_lightning.errors import UserError
from lm_lightning.inference.generation import generate

COSTS = {"perf/flops": "FLOPs", "perf/train_seconds": "Time"}
BAND = "A line is the mean of the seeds, and its band their range."

Ranked = list[tuple[Round, list[Standing]]]


def plan(rounds: list[Round], slots: int) -> Section:
    rows, runs, flops = [], 0, 0.0
    for each, arm in ((round_, arm) for round_ in rounds for arm in round_.arms):
        count = each.to_do(arm)
        cost = count * (arm.flops or 0)
        runs, flops = runs + count, flops + cost
        tokens = f"{arm.tokens:,}" if arm.tokens else "timed"
        rows.append([each.terms.label or "all", arm.name, tokens, str(count), f"{cost:.1e}" if cost else ""])
    notes = [note for each in rounds for note in _labelled(each, each.terms.description) + each.terms.left_out]
    if rounds[0].tune:
        notes.append("A search for a rate takes three runs, and one more each time that its best rate is at an edge.")
    notes.append(f"To do: {runs} runs{f' and {flops:.1e} FLOPs' if flops else ''}, {slots} at a time.")
    return Section("", pd.DataFrame(rows, columns=["Plan", "Arm", "Tokens a run", "Runs to do", "FLOPs"]), notes)


def _labelled(each: Round, notes: list[str]) -> list[str]:
    return [f"[{each.terms.label}] {note}" if each.terms.label else note for note in notes]


def all_sections(rounds: list[Round], problems: list[str], extra: Sequence[Section]) -> list[Section]:
    """The report on the runs that have finished. The first arm is the baseline."""
    names = list(dict.fromkeys(arm.name for each in sorted(rounds, key=lambda r: -len(r.arms)) for arm in each.arms))
    ranked = [(each, standings) for each in rounds if (standings := each.standings())]
    ladder = [(each, standings) for each, standings in ranked if not each.terms.probe]
    tasks = [(each, standings) for each, standings in ranked if each.terms.probe]
    parts = [scaling(names, ladder)] if len(ladder) > 1 else []
    if tasks:
        parts.append(probes(tasks))
    parts += [*(ranking.ranking(each, standings) for each, standings in ladder), *extra]
    if parts:
        parts[0].notes += problems
    if parts and rounds[0].tune:
        parts.append(sweeps(names, rounds))
    for each, standings in ladder[-1:]:
        where = f", at {each.terms.label}" if len(ladder) > 1 else ""
        if tasks:
            parts += positions(names, standings, where)
        parts += curves(names, standings, "Validation", each.terms.metrics, where)
        parts += curves(names, standings, "Training", ["train/bpb"], where)
        parts += samples(standings)
    return parts


def curves(names: list[str], standings: list[Standing], split: str, keys: list[str], where: str) -> Iterator[Section]:
    figure, panels = charts.panels(len(AXES))
    for standing in standings:
        seeds = [frame.reindex(columns=[*AXES, *keys]).replace(np.inf, None).dropna() for frame in standing.histories()]
        if split == "Training":  # its first tenth is too steep to set the scale
            seeds = [frame[frame["train/tokens"] >= 0.1 * frame["train/tokens"].max()] for frame in seeds]
        for axes, axis in zip(panels, AXES, strict=True):
            if lines := [(frame[axis], frame[keys].mean(axis=1)) for frame in seeds if len(frame)]:
                charts.draw_seeds(axes, lines, charts.style(names, standing.name))
            charts.label(axes, AXES[axis], f"{split} BPB")
    if panels[0].lines:
        yield Section(split + where, key=BAND, figure=charts.add_legend(figure))


def positions(names: list[str], standings: list[Standing], where: str) -> Iterator[Section]:
    """Only arms with the same tokens have the same positions, and losses that can be compared."""
    tokenizer, losses = min(standings, key=lambda each: names.index(each.name)).arm.identity["tokenizer"], {}
    for standing in (each for each in standings if each.arm.identity["tokenizer"] == tokenizer):
        last = pd.DataFrame(frame.filter(like="val/position/").ffill().iloc[-1] for frame in standing.histories())
        losses[standing.name] = last.rename(columns=lambda key: int(key.rpartition("/")[2])).sort_index(axis=1)
    means = pd.concat(losses.values()).mean()
    figure, panels = charts.panels(2)
    for axes, offset, title in zip(panels, (0, means), ("Validation loss", "Loss minus the arms' mean"), strict=True):
        for name, frame in losses.items():
            if lines := [(row.dropna().index, row.dropna()) for _, row in (frame - offset).iterrows() if row.any()]:
                charts.draw_seeds(axes, lines, charts.style(names, name))
        charts.label(axes, "Tokens of context, from N to 2N - 1", title, log_base=2)
    if panels[0].lines:
        key = f"A model that uses a long context keeps improving to the right. {BAND}"
        yield Section(f"Loss by position in the window{where}", key=key, figure=charts.add_legend(figure))


def samples(standings: list[Standing]) -> Iterator[Section]:
    section = Section("Samples", key="From the first seed's last checkpoint. The prompt is bold.")
    for standing in (each for each in standings if each.arm.config["sample_tokens"]):
        config = standing.arm.config
        prompt = config["sample_prompt"] or "The"
        try:
            model = load(standing.runs["folder"].iloc[0].last, config["model"]["class_path"])
            text = "".join(generate(model, prompt, max_new_tokens=config["sample_tokens"], top_k=40, seed=0))
        except UserError as error:  # the report is still useful without a sample
            prompt, text = "", f"[no sample: {error}]"
        section.samples[standing.name] = prompt, text
    if section.samples:
        yield section


def scaling(names: list[str], ladder: Ranked) -> Section:
    baseline, runs = (
        names[0],
        pd.concat(
            standing.runs.assign(arm=standing.name, size=each.terms.label)
            for each, found in ladder
            for standing in found
        ),
    )
    by_arm = {name: runs[runs["arm"] == name] for name in names if name in set(runs["arm"])}
    table = pd.DataFrame({"Arm": list(by_arm)}, index=list(by_arm))
    for each, standings in ladder:
        table[f"BPB at {each.terms.label}"] = pd.Series({found.name: f"{found.bpb:.3f}" for found in standings})
    figure, panels = charts.panels(len(COSTS))
    level, rows, notes = LEVEL / len(COSTS) / max(1, len(by_arm) - 1), [], []  # the matches share the level
    for axes, (key, cost) in zip(panels, COSTS.items(), strict=True):
        laws = {name: PowerLaw.fit(own[key], own["bpb"], own["size"], level) for name, own in by_arm.items()}
        for name, law in laws.items():
            own, line = by_arm[name], charts.style(names, name)
            axes.scatter(own[key], own["bpb"], s=10, color=line["color"])
            costs = np.geomspace(own[key].min(), own[key].max(), 24 if law else 0)
            fitted, low, high = law.at(costs) if law else [costs] * 3
            axes.plot(costs, fitted, **line)
            axes.fill_between(costs, low, high, color=line["color"], alpha=0.16, linewidth=0)
            if law and cost == "FLOPs":
                table.loc[name, "Exponent"] = f"{law.slope:.3f} ± {law.slope_margin:.3f}".removesuffix(" ± nan")
            found = Match("baseline") if name == baseline else match(law, laws.get(baseline))
            table.loc[name, f"{cost} to match {baseline}"] = str(found)
            if name != baseline:
                notes.append(f"{cost} of {name}, against {baseline}: {found.verdict}.")
            slope = {"exponent": law and law.slope, "exponent_margin": law and law.slope_margin}
            rows.append({"config": name, "cost": key} | slope | asdict(found))
        charts.label(axes, AXES[key], "Validation BPB", log_base=10)
        axes.set_ylim(0.95 * runs["bpb"].min(), 1.05 * runs["bpb"].max())  # a band from few runs can be very wide
    notes.append("The rates are tuned at each size." if ladder[0][0].tune else "The rates are not tuned: see --tune.")
    key = (
        "A dot is a run, and a line is a fitted power law. A match is a multiple of the baseline's cost, in the middle "
        "of the range of BPB that both reached. Together, the intervals have 95% confidence. Nothing is extrapolated."
    )
    return Section("Scaling", table.fillna(""), notes, key, charts.add_legend(figure), {"scaling": pd.DataFrame(rows)})


def sweeps(names: list[str], rounds: list[Round]) -> Section:
    """Every arm's search for its rate, in every round."""
    figure, panels = charts.panels(len(rounds))
    cells, rows, notes, powers = [], [], [], set()
    for each, axes in zip(rounds, panels, strict=True):
        label = each.terms.label
        for arm in each.arms:
            sweep, where = each.sweep(arm), f" in {label}" if label else ""
            bpb = {power: value if math.isfinite(value) else None for power, value in sorted(sweep.bpb.items())}
            powers |= set(bpb)
            cells.append({"Arm": arm.name, "Round": label or "text"})
            for power, value in bpb.items():
                cells[-1][factor(power)] = "diverged" if value is None else f"{value:.3f}"
                facts = {"config": arm.name, "round": label, "factor": 2.0**power, "val/bpb": value}
                rows.append(facts | {"best": power == sweep.best} | arm.config_at(2.0**power)[1])
            axes.plot([2.0**power for power in bpb], list(bpb.values()), marker=".", **charts.style(names, arm.name))
            if sweep.best is None:
                continue
            rates = ", ".join(f"{name} {rate:.3g}" for name, rate in arm.config_at(2.0**sweep.best)[1].items())
            cells[-1] |= {"Best": factor(sweep.best), "Best rates": rates}
            if sweep.at_edge:
                notes.append(f"{arm.name}'s best rate{where} is at the limit of the search: change its config.")
            if len(set(bpb.values())) == 1:
                notes.append(f"The rate made no difference to {arm.name}{where}: does it use `optim.lr`?")
        charts.label(axes, f"Factor on the rates{f', {label}' if label else ''}", "Validation BPB", log_base=2)
    table = pd.DataFrame(cells, columns=["Arm", "Round", *map(factor, sorted(powers)), "Best", "Best rates"]).fillna("")
    key = "Each cell is the BPB of seed 0, with the arm's rates multiplied. Only fresh seeds count in the ranking."
    return Section("Learning rates", table, notes, key, charts.add_legend(figure), {"sweep": pd.DataFrame(rows)})


def probes(tasks: Ranked) -> Section:
    """The grid of arms by probes."""
    columns: dict[str, dict[str, str]] = {}
    sheets, notes = [], []
    for each, standings in tasks:
        probe = Path(each.terms.probe).stem
        keys = {key for standing in standings for key in standing.runs.filter(like="val/accuracy")}
        for key in sorted(keys, key=lambda key: (len(key), key)):
            cells = {standing.name: _accuracy(standing, key) for standing in standings}
            chance = f"{standings[0].mean('val/chance'):.2f}"
            columns[f"{probe} {key.partition('_')[2]}".strip()] = cells | {"chance": chance}
        notes += _labelled(each, each.terms.description)
        sheets.append(ranking.sheet(standings, []).assign(probe=probe))
    key = (
        "Accuracy on sequences that were never trained on: the mean of the seeds and, where they differ by more than "
        "0.1, their range. The 2x and 4x columns are for sequences that many times as long; n/a means that the model "
        "refuses that length. A low score may only mean that the budget was too short."
    )
    table = pd.DataFrame(columns).fillna("").reset_index(names="Arm")
    return Section("Probes", table, notes, key, sheets={"probes": pd.concat(sheets)})


def _accuracy(standing: Standing, key: str) -> str:
    if math.isnan(standing.mean(key)):
        return "n/a"
    low, high = standing.runs[key].min(), standing.runs[key].max()
    return f"{standing.mean(key):.2f}" + (f" ({low:.2f} to {high:.2f})" if high - low > 0.1 else "")
