"""The table of a round, and what may be concluded from it."""

import pandas as pd

from lm_lightning.comparison import record
from lm_lightning.comparison.report import Section
from lm_lightning.comparison.rounds import Round
from lm_lightning.comparison.scores import Standing
from lm_lightning.comparison.verdicts import MOST_SEEDS, Gap
from lm_lightning.data import leaks
from lm_lightning.training.console import short

COUNTS = {"Parameters": "parameters/total", "Non-embedding": "parameters/non_embedding"}
COUNTS |= {"Tokens": "train/tokens", "FLOPs": "perf/flops", "Tokens/s": "perf/tokens_per_s"}
EXPORTED = (*COUNTS.values(), "parameters/active", "perf/train_seconds", "perf/memory_gb", "val/xz_bpb", "val/partial")
LONG_WAIT = 0.1  # the share of time spent waiting for data that is worth a note
KEY = (
    "BPB is bits per byte after training, as the mean ± standard deviation over seeds. Lower is better. A gap's ± is "
    "the margin for noise: among equal arms, at most one table in twenty calls any arm worse."
)


def ranking(each: Round, standings: list[Standing]) -> Section:
    sets, title = each.terms.sets, f"At {each.terms.label}" if each.terms.label else ""
    table = pd.DataFrame([_cells(standing, sets) for standing in standings]).fillna("")
    notes = [*verdicts(standings), *cautions(standings, sets), *record.earlier_results(each), *each.terms.description]
    rows = sheet(standings, each.terms.metrics)
    return Section(title, table, notes, KEY, sheets={"table": rows.assign(size=each.terms.label) if title else rows})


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
    if standing.mean("val/xz_bpb") > 0 and not sets:
        cells["xz BPB"] = f"{standing.mean('val/xz_bpb'):.2f}"
    if standing.mean("val/chance") > 0:
        cells |= {"Accuracy": f"{standing.mean('val/accuracy'):.3f}", "Chance": f"{standing.mean('val/chance'):.3g}"}
    cells |= {heading: short(standing.mean(key)) for heading, key in COUNTS.items()}
    if standing.mean("perf/memory_gb") > 0:
        cells["Memory"] = f"{standing.mean('perf/memory_gb'):.2f} GB"
    return cells


def sheet(standings: list[Standing], metrics: list[str]) -> pd.DataFrame:
    """Unrounded values, under the names that result.json uses. `bpb` is the score that ranks the arms."""
    rows = []
    for standing in standings:
        gap, runs = standing.gap or Gap(float("nan")), standing.runs
        row = {"config": standing.name, "seeds": len(runs), "val/bpb": standing.mean("val/bpb")}
        row |= {"spread": runs["bpb"].std(), "gap": gap.size, "gap_margin": gap.margin}
        row |= {"verdict": gap.verdict if standing.gap else "lowest", "bpb": standing.bpb}
        row |= {"tokenizer": standing.arm.corpus.tokenizer.name}
        keys = [*metrics, *EXPORTED, *runs.filter(regex="^val/(accuracy|chance)")]
        rows.append(row | {key: standing.mean(key) for key in keys})
    return pd.DataFrame(rows)


def verdicts(standings: list[Standing]) -> list[str]:
    best, gaps = standings[0].name, {each.name: each.gap for each in standings if each.gap}
    notes = []
    if worse := "; ".join(name for name, gap in gaps.items() if gap.verdict == "worse"):
        notes.append(f"{best} is ahead of {worse} by more than the noise between seeds.")
    for name, gap in gaps.items():
        if gap.size == gap.margin == 0:
            notes.append(f"{name} and {best} scored exactly the same on every seed, so their difference has no effect.")
        elif gap.verdict == "within noise":
            seeds = f"about {gap.seeds_needed}" if gap.seeds_needed else f"over {MOST_SEEDS}"
            notes.append(f"The gap from {best} to {name} is within the noise. If it is real, {seeds} seeds could tell.")
    if unsure := "; ".join(name for name, gap in gaps.items() if gap.verdict == "cannot tell"):
        notes.append(f"One seed cannot tell the gap from {best} to {unsure} from noise: pass --seeds 3 or more.")
    return notes


def cautions(standings: list[Standing], sets: list[str]) -> list[str]:
    """Every reason to be careful with the verdicts."""
    runs, notes = pd.concat(standing.runs for standing in standings), []
    if sets:
        notes.append(f"BPB is the mean over the validation sets: {', '.join(sets)}.")
    elif standings[0].bpb >= standings[0].mean("val/xz_bpb"):
        notes.append("No arm beats the xz compressor on this text, so the ranking says little: raise the budget.")
    if not sets and any(standing.mean("val/partial") > 0 for standing in standings):
        notes.append("A score marked partial covers only a part of the validation text.")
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
        if standing.mean("trained_share") > leaks.NOTABLE_SHARE:
            notes.append(f"{name}: {leaks.mark(standing.mean('trained_share'))}")
        if standing.arm.is_trained:
            notes.append(f"{name} starts from trained weights, whose cost is not counted here.")
        if wait > LONG_WAIT:
            notes.append(f"{name} spent {wait:.0%} of its time waiting for data, which lowers its speed.")
    return notes
