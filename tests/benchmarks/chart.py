"""The chart of the docs: our speed as a multiple of each peer's."""

import matplotlib.pyplot as plt


def draw(results, path):
    plt.switch_backend("agg")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chamvi", "font.size": 9})
    shown = [result for result in reversed(results) if result.row.timed]
    ratios = [result.ratio for result in shown]
    labels = [
        f"{result.row.work.replace('`', '')}, against {result.peer.partition(',')[0]}" for result in shown
    ]
    figure, axes = plt.subplots(figsize=(9, 0.3 * len(shown) + 0.8), layout="constrained")
    bars = axes.barh(labels, ratios, color=["#2a6f97" if ratio >= 1 else "#999999" for ratio in ratios])
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Our speed as a multiple of theirs (1 is level)")
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
