"""Plots batch size over time beside the limit, from `cargo xtask bench-batch --json --timeline`."""

import argparse
import json
import sys

import matplotlib.pyplot as plt

PANELS = {
    ("doubling", False): "Doubling",
    ("adaptive", False): "Adaptive, outcomes alone",
    ("adaptive", True): "Adaptive, with readings",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", help="the name of the job to plot")
    parser.add_argument("out", help="the image to write")
    args = parser.parse_args()
    rows = {
        (row["policy"], row["readings"]): row
        for row in json.load(sys.stdin)["rows"]
        if row["scenario"] == args.scenario and "timeline" in row
    }
    if not rows:
        parser.error(f"the input has no timeline of {args.scenario!r}")

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "batches", "font.size": 9})
    figure, panels = plt.subplots(
        len(PANELS), sharex=True, sharey=True, figsize=(8, 6), layout="constrained"
    )
    for axes, (key, title) in zip(panels, PANELS.items(), strict=True):
        row = rows[key]
        calls = row["timeline"]
        edges = [call["start_us"] / 1e6 for call in calls] + [row["time_us"] / 1e6]
        limits = [call["largest"] for call in calls]
        sizes = [call["size"] for call in calls]
        top = 1.5 * max(limits)
        failed = [at for at, call in enumerate(calls) if call["failed"]]
        axes.stairs(limits, edges, fill=True, color="0.88", label="what fits")
        axes.stairs(sizes, edges, baseline=None, color="C0", label="batch size")
        heights = [min(sizes[at], top) for at in failed]
        axes.plot([edges[at] for at in failed], heights, "C3x", clip_on=False, label="failed call")
        axes.set(ylim=(0, top), ylabel="items")
        axes.set_title(title, loc="left")
    panels[0].legend(loc="upper right", ncols=3, frameon=False)
    panels[-1].set_xlabel("simulated seconds")
    figure.savefig(args.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
