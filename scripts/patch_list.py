"""Writes docs/patches.md from the registry."""

from collections.abc import Iterable
from pathlib import Path

from packaging.version import Version

from ascend_patches.core.facts import Facts
from ascend_patches.core.gates import decide, holds
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import EFFECTS, Patch
from ascend_patches.core.settings import Settings

PAGE = Path(__file__).parent.parent / "docs" / "patches.md"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _releases(patch: Patch, profile: str, beside_vllm_ascend: bool) -> str:
    """List the minor releases that the patch helps, as runs."""
    runs: list[list[int]] = []
    for minor in range(100):
        version = Version(f"0.{minor}.0")
        facts = Facts(version, PROFILES[profile], version if beside_vllm_ascend else None)
        is_called = not any(holds(unused.when, facts) for unused in patch.unused)
        if is_called and decide(patch, facts, Settings()).state == "pending":
            if runs and runs[-1][-1] == minor - 1:
                runs[-1].append(minor)
            else:
                runs.append([minor])
    spans = (" to ".join(dict.fromkeys(f"0.{n}" for n in (run[0], run[-1]))) for run in runs)
    return ", ".join(spans) or "-"


def can_switch(patch: Patch) -> str:
    return "no" if patch.restart else "yes"


def page() -> str:
    patches = loader.load()
    machines = (("910b", True), ("310p", True), ("910b", False))
    symptoms = _table(
        ["Patch", "Effect", "Without it", "`disable` works"],
        (
            [f"`{p.id}`", EFFECTS.get(p.effect, ""), p.symptom, "no" if p.restart else "yes"]
            for p in patches
        ),
    )
    releases = _table(
        ["Patch", "910B", "310P", "910B profile, no vllm-ascend"],
        ([f"`{p.id}`", *(_releases(p, *machine) for machine in machines)] for p in patches),
    )
    return f"""<!-- Made by scripts/patch_list.py from patch_registry.yaml. -->
# The patches

`ascend-patches explain ID` gives a patch's cause, its upstream link and when it can go.

{symptoms}
## Releases

The first two columns are for vLLM with the vllm-ascend of the same number. For your own pair and
chip, run `ascend-patches status --vllm VERSION --vllm-ascend VERSION --device 910b`.

{releases}"""


if __name__ == "__main__":
    PAGE.write_text(page())
