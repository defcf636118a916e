"""The parts of a report. Each function turns finished runs into a table, charts and notes."""

import math
from dataclasses import asdict, dataclass, field

import numpy as np

from lm_lightning.comparison import chart, tables
from lm_lightning.comparison.chart import Chart, Series
from lm_lightning.comparison.rounds import Round, factor
from lm_lightning.comparison.scaling import Match, PowerLaw, match
from lm_lightning.comparison.scores import AXES, Standing, findings
from lm_lightning.comparison.tables import Table

AXIS_TITLES = dict(zip(AXES, ("Training tokens", "Training FLOPs", "Seconds of training"), strict=True))
COSTS = {"perf/flops": "FLOPs", "perf/train_seconds": "Time"}
SEEDS_BAND = "A line is the mean of the seeds, and its band their range."

Ranked = list[tuple[Round, list[Standing]]]


@dataclass
class Section:
    title: str = ""
    caption: str = ""
    description: str = ""
    charts: list[Chart] = field(default_factory=list)
    table: Table | None = None
    notes: list[str] = field(default_factory=list)
    rows: list[dict[str, object]] = field(default_factory=list)  # the same facts for a spreadsheet


def ranking(title: str, description: str, standings: list[Standing]) -> Section:
    table, notes = tables.ranking(standings), findings(standings)
    return Section(title, description=description, table=table, notes=notes, rows=tables.ranking_rows(standings))


def curves(standings: list[Standing], where: str = "") -> list[Section]:
    """BPB during the runs. The first tenth of the training curve is too steep to set the scale."""
    sections = []
    for split, key, ignored in (("Validation", "val/bpb", 0), ("Training", "train/bpb", 0.1)):
        groups = {standing.name: group for standing in standings if (group := standing.curves(key))}
        tops = [
            each[key][each[AXES[0]] >= ignored * each[AXES[0]][-1]].max() for group in groups.values() for each in group
        ]
        charts = []
        for axis, title in AXIS_TITLES.items() if tops else ():
            series = {
                name: chart.mean_of([(each[axis], each[key]) for each in group]) for name, group in groups.items()
            }
            charts.append(Chart(series, title, f"{split} BPB", max(tops)))
        sections += [Section(split + where, SEEDS_BAND, charts=charts)] if charts else []
    return sections


def positions(standings: list[Standing], where: str) -> list[Section]:
    """Only configs with the same tokens have the same positions, and losses that can be compared."""
    groups = {each.name: found for each in standings if each.entrant.same_tokens and (found := each.loss_by_position())}
    if not groups:
        return []
    series = {name: chart.mean_of(group) for name, group in groups.items()}
    means = np.mean([each.ys for each in series.values()], 0)
    gaps = {name: chart.mean_of([(xs, ys - means) for xs, ys in group]) for name, group in groups.items()}
    axis = "Tokens of context, from N to 2N - 1"
    charts = [
        Chart(series, axis, "Validation loss", log_ticks=chart.octaves),
        Chart(gaps, axis, "Loss minus the mean of the configs", log_ticks=chart.octaves),
    ]
    caption = f"A model that uses a long context keeps improving to the right. {SEEDS_BAND}"
    return [Section(f"Loss by position in the window{where}", caption, charts=charts)]


def scaling(names: list[str], ladder: Ranked) -> Section:
    """The first of `names` is the baseline."""
    rungs = {name: [each for _, standings in ladder for each in standings if each.name == name] for name in names}
    rungs = {name: found for name, found in rungs.items() if found}
    labels = [each.terms.label for each, _ in ladder]
    headings = ["Config", *(f"BPB at {label}" for label in labels), "Exponent"]
    cells = {name: [name, *(_bpb_cell(name, standings) for _, standings in ladder)] for name in rungs}
    bold = {([*rungs].index(standings[0].name), column) for column, (_, standings) in enumerate(ladder, 1)}
    section = Section("Scaling", "A dot is a run, a line is a fitted power law, and its band is a 95% interval.")

    for key, cost in COSTS.items():
        points = {name: [_points(each, key) for each in found] for name, found in rungs.items()}
        laws = {name: PowerLaw.fit(each) for name, each in points.items()}
        series = {name: _fitted(laws[name], points[name]) for name in rungs}
        section.charts.append(Chart(series, AXIS_TITLES[key], "Validation BPB", log_ticks=chart.decades))
        headings.append(f"{cost} to match {names[0]}")
        for name, law in laws.items():
            found = Match("baseline") if name == names[0] else match(law, laws.get(names[0]))
            cells[name] += [_exponent_cell(law)] if key == "perf/flops" else []
            cells[name].append(_match_cell(found))
            slope = {"exponent": law and law.slope, "exponent_margin": law and law.slope_margin}
            section.rows.append({"config": name, "cost": key} | slope | asdict(found))
            section.notes += _match_notes(name, cost.replace("Time", "time"), names[0], found)
    key_text = (
        "BPB is the mean of the seeds, and falls as FLOPs to the power of the exponent. A match is a multiple of the "
        f"cost of {names[0]}, with its 95% interval, in the middle of the range of BPB that both reached. Nothing is "
        "extrapolated, so none of this says what happens at other sizes."
    )
    section.table = Table(headings, list(cells.values()), key_text, bold)
    return section


def _points(standing: Standing, key: str) -> list[tuple[float, float]]:
    return [(results[key], results["val/bpb"]) for results in standing.results.values()]


def _fitted(law: PowerLaw | None, rungs: list[list[tuple[float, float]]]) -> Series:
    costs, bpbs = np.array([point for rung in rungs for point in rung]).T
    if law is None:
        return Series(costs[:0], bpbs[:0], bpbs[:0], bpbs[:0], (costs, bpbs))
    xs = np.geomspace(costs.min(), costs.max(), 24)
    return Series(xs, *law.at(xs), (costs, bpbs))


def _bpb_cell(name: str, standings: list[Standing]) -> str:
    return next((f"{each.bpb:.3f}" for each in standings if each.name == name), "")


def _exponent_cell(law: PowerLaw | None) -> str:
    if law is None:
        return ""
    return f"{law.slope:.3f}" + ("" if math.isnan(law.variance) else f" ± {law.slope_margin:.3f}")


def _match_cell(found: Match) -> str:
    if found.ratio is None:
        return "baseline" if found.verdict == "baseline" else "cannot tell"
    return f"{found.ratio:.2f}x ({found.low:.2f} to {found.high:.2f})"


def _match_notes(name: str, cost: str, baseline: str, found: Match) -> list[str]:
    if found.verdict == "baseline":
        return []
    if found.ratio is None:
        return [f"On the {cost} that {name} needs, the data {found.verdict}."]
    if found.verdict == "within noise":
        return [f"The data cannot tell the {cost} that {name} needs from {baseline}'s."]
    return [f"{name} needs {found.ratio:.2f} times the {cost} of {baseline} to reach {found.bpb:.2f} BPB."]


def sweeps(rounds: list[Round]) -> Section:
    """Every config's search for its rate, in every round."""
    found = [(each, entrant, each.sweep(entrant)) for each in rounds for entrant in each.terms.entrants]
    powers = sorted({power for _, _, sweep in found for power in sweep.bpb})
    key = (
        "Each cell is the validation BPB of seed 0, with all of the config's learning rates multiplied by the column's "
        "factor. The other seeds use the best. Seed 0 both chooses the rate and counts in the mean, which flatters "
        "every config a little."
    )
    table = Table(["Config", "Round", *map(factor, powers), "Best", "Best rates"], [], key)
    section = Section("Learning rates", table=table)
    for each, entrant, sweep in found:
        label = each.terms.label
        scores = [sweep.bpb.get(power) for power in powers]
        cells = ["" if bpb is None else f"{bpb:.3f}" if math.isfinite(bpb) else "diverged" for bpb in scores]
        best = ["", ""]
        if sweep.best is not None:
            rates = entrant.rates_at(2.0**sweep.best)
            best = [factor(sweep.best), ", ".join(f"{name} {rate:.3g}" for name, rate in rates.items())]
            table.bold.add((len(table.rows), 2 + powers.index(sweep.best)))
        table.rows.append([entrant.name, label or "text", *cells, *best])
        for power, bpb in sorted(sweep.bpb.items()):
            facts = {"factor": 2.0**power, "val/bpb": bpb if math.isfinite(bpb) else None, "best": power == sweep.best}
            section.rows.append({"config": entrant.name, "round": label, **facts, **entrant.rates_at(2.0**power)})
        where = f" in {label}" if label else ""
        if sweep.at_edge and sweep.best is not None:
            section.notes.append(f"{entrant.name}'s best rate{where} is at the limit of the search: change its config.")
        if sweep.best is not None and len(set(sweep.bpb.values())) == 1:
            section.notes.append(f"The rate made no difference to {entrant.name}{where}: does it use `optim.lr`?")

    for each in rounds:
        series = {}
        for _, entrant, sweep in (entry for entry in found if entry[0] is each and not each.terms.probe):
            if points := [(2.0**power, bpb) for power, bpb in sorted(sweep.bpb.items()) if math.isfinite(bpb)]:
                series[entrant.name] = chart.mean_of([tuple(np.array(points).T)])
        if series:
            axis = "Factor on the rates" + (f", at {each.terms.label}" if each.terms.label else "")
            section.charts.append(Chart(series, axis, "Validation BPB", log_ticks=chart.octaves))
    return section


def probes(names: list[str], tasks: Ranked) -> Section:
    """The grid of configs by probes."""
    key = (
        "Accuracy on sequences that were never trained on: the mean of the seeds and, where they differ by more than "
        "0.1, their range. The 2x and 4x columns are for sequences that many times as long; n/a means that the model "
        "refuses that length. A low score may only mean that the budget was too short."
    )
    rows = {name: [name] for name in names if any(each.name == name for _, found in tasks for each in found)}
    table = Table(headings := ["Config"], [*rows.values(), chance := ["chance"]], key)
    section = Section("Probes", table=table)
    for each, standings in tasks:
        by_name = {standing.name: standing for standing in standings}
        keys = {key for standing in standings for key in standing.probe_keys if key != "val/chance"}
        for metric in sorted(keys, key=lambda metric: (len(metric), metric)):
            headings.append(f"{each.terms.probe} {metric.partition('_')[2]}".strip())
            for number, (name, row) in enumerate(rows.items()):
                row.append(_accuracy_cell(by_name.get(name), metric))
                if name in by_name and (by_name[name].mean(metric) or 0) >= 0.9:
                    table.bold.add((number, len(row) - 1))
            chance.append(f"{standings[0].mean('val/chance'):.2f}")
        section.notes.append(f"{each.terms.probe}. {each.terms.description}")
        section.rows += [{"probe": each.terms.probe} | row for row in tables.ranking_rows(standings)]
    return section


def _accuracy_cell(standing: Standing | None, key: str) -> str:
    if standing is None:
        return ""
    values = [results[key] for results in standing.results.values() if results.get(key) is not None]
    if not values:
        return "n/a"
    differ = max(values) - min(values) > 0.1
    return f"{standing.mean(key):.2f}" + (f" ({min(values):.2f} to {max(values):.2f})" if differ else "")
