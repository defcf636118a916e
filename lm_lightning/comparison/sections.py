"""The parts of a report. Each function turns rounds or their standings into a `Section`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from lm_lightning.checkpoint import load
from lm_lightning.comparison import charts, record
from lm_lightning.comparison.report import Section
from lm_lightning.comparison.rounds import Round
from lm_lightning.comparison.scaling import Match, PowerLaw, match
from lm_lightning.comparison.scores import AXES, Standing, history
from lm_lightning.comparison.verdicts import LEVEL, MOST_SEEDS, Gap
from lm_lightning.data import leaks
from lm_lightning.errors import UserError
from lm_lightning.inference.generation import generate
from lm_lightning.training.console import short

COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {  # a key of result.json, and how to show its mean
    "xz BPB": ("val/xz_bpb", "{:.2f}".format),
    "Accuracy": ("val/accuracy", "{:.3f}".format),
    "Parameters": ("parameters/total", short),
    "Non-embedding": ("parameters/non_embedding", short),
    "Scored tokens": ("train/tokens", short),
    "FLOPs": ("perf/flops", short),
    "Tokens/s": ("perf/tokens_per_s", short),
    "Memory": ("perf/memory_gb", "{:.2f} GB".format),
}
LONG_WAIT = 0.1  # the share of time spent waiting for data that is worth a note
COSTS = {"perf/flops": "FLOPs", "perf/train_seconds": "Time"}


def plan(rounds: list[Round], slots: int) -> Section:
    rows, runs, flops = [], 0, 0.0
    for each, arm in ((round_, arm) for round_ in rounds for arm in round_.arms):
        count = each.to_do(arm)
        cost = count * (arm.tokens or 0) * arm.flops_per_token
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
    ladder = [each for each in rounds if not each.terms.probe and each.standings()]
    tasks = [each for each in rounds if each.terms.probe and each.standings()]
    parts = [scaling(names, ladder)] if len(ladder) > 1 else []
    parts += [*map(ranking, ladder), *extra, Section(notes=problems)]
    if rounds[0].tune:
        parts.append(sweeps(rounds))
    if tasks:
        parts.append(probes(tasks))
    for each in ladder[-1:]:
        standings, where = each.standings(), f", at {each.terms.label}" if len(ladder) > 1 else ""
        if tasks:
            parts.append(positions(names, standings, where))
        parts.append(curves(names, standings, "Validation", each.terms.metrics, where))
        parts += [curves(names, standings, "Training", ["train/bpb"], where), samples(standings)]
    return parts


def ranking(each: Round) -> Section:
    standings, sets, label = each.standings(), list(each.arms[0].corpus.validation_sets), each.terms.label
    table = pd.DataFrame([_cells(standing, sets) for standing in standings]).fillna("")
    notes = [*_verdicts(standings), *_cautions(standings, sets), *record.earlier_results(each), *each.terms.description]
    key = (
        "BPB is bits per byte after training, as the mean ± standard deviation over seeds. Lower is better. A gap's ± "
        "is the margin for noise: among equal arms, at most one table in twenty calls any arm worse."
    )
    return Section(label and f"At {label}", table, notes, key, sheets={"table": _sheet(standings).assign(size=label)})


def _cells(standing: Standing, sets: list[str]) -> dict[str, str]:
    gap, runs = standing.gap, standing.runs
    cells = {"Arm": standing.name, "Seeds": str(len(runs)), "BPB": f"{standing.bpb:.4f}", "Gap to best": ""}
    if len(runs) > 1:
        cells["BPB"] += f" ± {runs['bpb'].std():.4f}"
    if standing.mean("val/partial") > 0 and not sets:
        cells["BPB"] += " (partial)"
    if gap:
        cells["Gap to best"] = f"{gap.size:+.4f}" + ("" if gap.margin is None else f" ± {gap.margin:.4f}")
    cells["Verdict"] = gap.verdict if gap else "lowest"
    cells |= {f"BPB on {name}": f"{standing.mean(f'val/{name}/bpb'):.4f}" for name in sets}
    for heading, (key, show) in COLUMNS.items():
        if standing.mean(key) >= 0 and not (sets and key == "val/xz_bpb"):
            cells[heading] = show(standing.mean(key))
    return cells


def _sheet(standings: list[Standing]) -> pd.DataFrame:
    """Unrounded values, under the names that result.json uses. `bpb` is the score that ranks the arms."""
    rows = []
    for standing in standings:
        gap, runs = standing.gap or Gap(float("nan")), standing.runs
        row = {"config": standing.name, "seeds": len(runs), "val/bpb": standing.mean("val/bpb")}
        row |= {"spread": runs["bpb"].std(), "gap": gap.size, "gap_margin": gap.margin}
        row |= {"verdict": gap.verdict if standing.gap else "lowest", "bpb": standing.bpb}
        row |= {"tokenizer": standing.arm.corpus.tokenizer.name}
        keys = runs.filter(regex="^(val/.*(bpb|accuracy|chance|partial)|parameters/|perf/|train/tokens)")
        rows.append(row | {key: standing.mean(key) for key in keys})
    return pd.DataFrame(rows)


def _verdicts(standings: list[Standing]) -> list[str]:
    best, gaps = standings[0].name, {each.name: each.gap for each in standings if each.gap}
    notes = []
    if worse := "; ".join(name for name, gap in gaps.items() if gap.verdict == "worse"):
        notes.append(f"{best} is ahead of {worse} by more than the noise between seeds.")
    for name, gap in gaps.items():
        if gap.size == gap.margin == 0:
            notes.append(f"{name} and {best} scored exactly the same on every seed, so their difference has no effect.")
        elif gap.verdict == "within noise":
            seeds = f"about {gap.seeds_needed}" if gap.seeds_needed else f"over {MOST_SEEDS}"
            notes.append(f"The gap from {best} to {name} is within the noise. If it is real, {seeds} seeds are needed.")
    if unsure := "; ".join(name for name, gap in gaps.items() if gap.verdict == "cannot tell"):
        notes.append(f"One seed cannot tell the gap from {best} to {unsure} from noise: pass --seeds 3 or more.")
    return notes


def _cautions(standings: list[Standing], sets: list[str]) -> list[str]:
    """Every reason to be careful with the verdicts."""
    runs, notes = pd.concat(standing.runs for standing in standings), []
    if sets:
        notes.append(f"BPB is the mean over the validation sets: {', '.join(sets)}.")
    elif standings[0].bpb >= standings[0].mean("val/xz_bpb"):
        notes.append("No arm beats the xz compressor on this text, so the ranking says little: raise the budget.")
    if not sets and "val/bytes" in runs and runs["val/bytes"].nunique() > 1:
        notes.append("The runs were scored on different amounts of text: rank them on --data.validation_sets.")
    if "hardware" in runs and runs["hardware"].explode().nunique() > 1:
        devices = "; ".join(sorted(runs["hardware"].explode().dropna().unique()))
        notes.append(f"The runs used different hardware ({devices}), so their times and speeds cannot be compared.")
    if "code/model" not in runs or runs["code/model"].isna().any():
        notes.append("Some runs do not record their code. If it was edited since, rank them again in a new --output.")
    for standing in standings:
        name, wait = standing.name, standing.mean("perf/data_wait")
        if len(standing.runs) < max(len(other.runs) for other in standings):
            notes.append(f"{name}'s mean leaves out its failed runs, which flatters it if they diverged.")
        if sets:
            corpus = standing.arm.corpus
            by_set = leaks.set_shares(corpus, corpus.bookmark.trained_text)
            shares = {f"{name} on {each}": share for each, share in by_set.items()}
        else:
            shares = {name: standing.mean("trained_share")}
        notes += [f"{label}: {leaks.mark(share)}" for label, share in shares.items() if share > leaks.NOTABLE_SHARE]
        if standing.arm.is_trained:
            notes.append(f"{name} starts from trained weights, whose cost is not counted here.")
        if wait > LONG_WAIT:
            notes.append(f"{name} spent {wait:.0%} of its time waiting for data, which lowers its speed.")
    return notes


def curves(names: list[str], standings: list[Standing], split: str, keys: list[str], where: str) -> Section:
    figure, panels = charts.panels(len(AXES))
    for standing in standings:
        for folder in standing.runs["folder"]:
            frame = history(folder).reindex(columns=[*AXES, *keys]).dropna()
            if split == "Training":  # its first tenth is too steep to set the scale
                frame = frame[frame["train/tokens"] >= 0.1 * frame["train/tokens"].max()]
            line, marker = charts.style(names, standing.name), "." if len(frame) < 20 else ""
            for axes, axis in zip(panels, AXES, strict=True):
                axes.plot(frame[axis], frame[keys].mean(axis=1), linewidth=1, marker=marker, **line)
    for axes, title in zip(panels, AXES.values(), strict=True):
        charts.label(axes, title, f"{split} BPB")
    return Section(split + where, key="A line is one seed.", figure=charts.add_legend(figure))


def positions(names: list[str], standings: list[Standing], where: str) -> Section:
    """Only arms with the same tokens have the same positions, and losses that can be compared."""
    figure, (axes,) = charts.panels(1)
    for standing in standings:
        if standing.arm.identity["tokenizer"] == standings[0].arm.identity["tokenizer"]:
            last = pd.DataFrame(history(run).filter(like="val/position/").iloc[-1] for run in standing.runs["folder"])
            losses = last.mean().rename(lambda key: int(key.rpartition("/")[2])).sort_index()
            axes.plot(losses, marker=".", **charts.style(names, standing.name))
    charts.label(axes, "Tokens of context, from N to 2N - 1", "Validation loss", log_base=2)
    key = "A model that uses a long context keeps improving to the right. A line is the mean of the seeds."
    return Section(f"Loss by position in the window{where}", key=key, figure=charts.add_legend(figure))


def samples(standings: list[Standing]) -> Section:
    section = Section("Samples", key="From the first seed's last checkpoint, unless --sample_tokens is 0.")
    for standing in (each for each in standings if each.arm.config["sample_tokens"]):
        config = standing.arm.config
        prompt = config["sample_prompt"] or "The"
        try:
            model = load(standing.runs["folder"].iloc[0].last, config["model"]["class_path"])
            text = "".join(generate(model, prompt, max_new_tokens=config["sample_tokens"], top_k=40, seed=0))
        except UserError as error:  # the report is still useful without a sample
            prompt, text = "", f"[no sample: {error}]"
        section.samples[standing.name] = prompt, text
    return section


def scaling(names: list[str], ladder: list[Round]) -> Section:
    baseline, runs = names[0], pd.concat(each.runs().assign(size=each.terms.label) for each in ladder)
    by_arm = {name: runs[runs["arm"] == name] for name in names if name in set(runs["arm"])}
    table = pd.DataFrame({"Arm": list(by_arm)}, index=list(by_arm))
    for size, means in runs.pivot_table("bpb", "arm", "size", sort=False).items():
        table[f"BPB at {size}"] = means.dropna().map("{:.3f}".format)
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
            ratio = found.ratio and f"{found.ratio:.2f}x ({found.low:.2f} to {found.high:.2f})"
            table.loc[name, f"{cost} to match {baseline}"] = ratio or found.verdict.partition(":")[0]
            if name != baseline:
                notes.append(f"{cost} of {name}, against {baseline}: {found.verdict}.")
            slope = {"exponent": law and law.slope, "exponent_margin": law and law.slope_margin}
            rows.append({"config": name, "cost": key} | slope | asdict(found))
        charts.label(axes, AXES[key], "Validation BPB", log_base=10)
        axes.set_ylim(0.95 * runs["bpb"].min(), 1.05 * runs["bpb"].max())  # a band from few runs can be very wide
    notes.append("The rates are tuned at each size." if ladder[0].tune else "The rates are not tuned: see --tune.")
    key = (
        "A dot is a run, and a line is a fitted power law. A match is a multiple of the baseline's cost, in the middle "
        "of the range of BPB that both reached. Together, the intervals have 95% confidence. Nothing is extrapolated."
    )
    return Section("Scaling", table.fillna(""), notes, key, charts.add_legend(figure), {"scaling": pd.DataFrame(rows)})


def sweeps(rounds: list[Round]) -> Section:
    """Every arm's search for its rate, in every round."""
    cells, rows, notes = [], [], []
    for each, arm in ((round_, arm) for round_ in rounds for arm in round_.arms):
        sweep, label = each.sweep(arm), each.terms.label
        cells.append({"Arm": arm.name, "Round": label or "text"})
        for power, bpb in sorted(sweep.bpb.items()):
            rates, is_best = arm.config_at(2.0**power)[1], power == sweep.best
            cells[-1][f"x{2.0**power:g}"] = f"{bpb:.3f}".replace("inf", "diverged")
            row = {"config": arm.name, "round": label, "factor": 2.0**power, "val/bpb": bpb, "best": is_best}
            rows.append(row | rates)
            if is_best:
                cells[-1]["Best rates"] = ", ".join(f"{name} {rate:.3g}" for name, rate in rates.items())
        if sweep.best is not None and sweep.at_edge:
            notes += _labelled(each, [f"{arm.name}'s best rate is at the limit of the search: change its config."])
        if sweep.best is not None and len(set(sweep.bpb.values())) == 1:
            notes += _labelled(each, [f"The rate made no difference to {arm.name}: does it use `optim.lr`?"])
    sheet = pd.DataFrame(rows).replace(np.inf, np.nan)
    factors = [f"x{value:g}" for value in np.unique(sheet.get("factor", []))]
    table = pd.DataFrame(cells, columns=["Arm", "Round", *factors, "Best rates"]).fillna("")
    key = "Each cell is the BPB of seed 0, with the arm's rates multiplied. Only fresh seeds count in the ranking."
    return Section("Learning rates", table, notes, key, sheets={"sweep": sheet})


def probes(tasks: list[Round]) -> Section:
    """The grid of arms by probes."""
    columns: dict[str, dict[str, str]] = {}
    sheets, notes = [], []
    for each in tasks:
        probe, standings = Path(each.terms.probe).stem, each.standings()
        keys = {key for standing in standings for key in standing.runs.filter(like="val/accuracy")}
        for key in sorted(keys, key=lambda key: (len(key), key)):
            cells = {standing.name: _accuracy(standing, key) for standing in standings}
            chance = f"{standings[0].mean('val/chance'):.2f}"
            columns[f"{probe} {key.partition('_')[2]}".strip()] = cells | {"chance": chance}
        notes += _labelled(each, each.terms.description)
        sheets.append(_sheet(standings).assign(probe=probe))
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
