"""One chart of the latency table: how far each policy is from the best, on every row."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.routing.runner import DEFAULT, Runner
from benchmarks.routing.tables import POLICIES, mean, rows

_STYLES = {
    "random": ("x", "#777777"),
    "blend": ("s", "#e69f00"),
    "llm-d": ("^", "#009e73"),
    "product": ("D", "#cc79a7"),
    "sum": ("v", "#d55e00"),
    DEFAULT: ("o", "#0050b0"),
}


def plot(runner: Runner, path: Path) -> None:
    scenarios = rows(runner)
    times = {p: [mean(runner, p, each, "ttft_mean_s") for each in scenarios.values()] for p in POLICIES}
    best = [min(row) for row in zip(*times.values(), strict=True)]
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(scenarios)), layout="constrained")
    axes = figure.subplots()
    for policy, (marker, colour) in _STYLES.items():
        ratios = [seconds / least for seconds, least in zip(times[policy], best, strict=True)]
        ours = policy == DEFAULT
        label = "kv-picker's default" if ours else policy
        axes.plot(
            ratios, list(scenarios), marker, color=colour, label=label, fillstyle="full" if ours else "none"
        )
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Mean time to first token, over the best policy's on that row (log scale)")
    axes.invert_yaxis()
    axes.grid(color="#e4e4e4")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("Eight simulated pods, mean of three seeds")
    figure.legend(loc="outside lower center", ncols=len(_STYLES), frameon=False)
    figure.savefig(path, dpi=110)
