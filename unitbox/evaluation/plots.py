"""ROC and precision-recall figures, drawn without pyplot so that no display is needed."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from unitbox.evaluation.fddb import Roc
from unitbox.evaluation.wider import PrecisionRecall
from unitbox.media.files import write_atomically


def create_panels(count: int, title: str) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(max(6.5, 5.5 * count), 4.6), layout="constrained")
    figure.suptitle(title, fontsize=10, wrap=True, parse_math=False)
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for panel in axes:
        panel.grid(alpha=0.3)
    return figure, axes


def save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)


def plot_roc(path: Path, roc: Roc, title: str, published: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    figure, axes = create_panels(2, title)
    for panel, (measure, rates) in zip(
        axes, {"discrete": roc.discrete, "continuous": roc.continuous}.items(), strict=True
    ):
        panel.plot(roc.false_positives, rates, "k", linewidth=2.2, label="this run", zorder=3)
        for name, rows in published.get(measure, {}).items():
            panel.plot(rows[:, 1], rows[:, 0], linewidth=1, label=name.replace("$", r"\$"))
        panel.set(xlim=(0, 2000), ylim=(0, 1), xlabel="false positives", ylabel=f"true positive rate, {measure}")
        panel.legend(loc="lower right", fontsize=8, ncols=2)
    save_figure(figure, path)


def plot_precision_recall(path: Path, curves: Mapping[str, PrecisionRecall], title: str) -> None:
    figure, (panel,) = create_panels(1, title)
    for level, curve in curves.items():
        has_recall = curve.recall > 0
        panel.plot(
            curve.recall[has_recall], curve.precision[has_recall], label=f"{level}: {100 * curve.average_precision:.1f}"
        )
    panel.set(xlim=(0, 1), ylim=(0, 1.01), xlabel="recall", ylabel="precision")
    panel.legend(loc="lower left")
    save_figure(figure, path)
