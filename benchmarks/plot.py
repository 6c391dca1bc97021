"""Draws the sweep: `python -m benchmarks.plot sweep.jsonl sweep.png`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

results = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
results = [row for row in results if row["benchmark"] == "v2_penalties"]
vocabularies, drafts, batches = (
    sorted({row[key] for row in results}) for key in ("vocab", "drafts", "requests")
)
figure, panels = plt.subplots(
    len(drafts), len(vocabularies), figsize=(11, 8), sharex=True, sharey=True, layout="constrained"
)
for panel_row, draft_count in zip(panels, drafts, strict=True):
    for panel, vocab in zip(panel_row, vocabularies, strict=True):
        for requests in batches:
            shape = {"vocab": vocab, "drafts": draft_count, "requests": requests}
            rows = [row for row in results if shape.items() <= row.items()]
            points = ([row[key] for row in rows] for key in ("history", "speedup"))
            panel.loglog(*points, marker="o", label=f"{requests:,}")
        panel.axhline(1, color="grey", linestyle="--")
        panel.set_title(f"vocabulary {vocab:,}, {draft_count} drafts", fontsize=10)
        panel.yaxis.set_major_formatter("{x:g}x")
        panel.grid(alpha=0.3)
panels[0][0].legend(title="requests", fontsize=8)
figure.supxlabel("tokens of history")
figure.supylabel("speed-up over the faster of vLLM and vllm-ascend")
figure.suptitle("A V2 penalties step on a GPU (not an NPU)")
figure.savefig(sys.argv[2], dpi=90)
