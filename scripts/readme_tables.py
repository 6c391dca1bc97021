"""Rewrites the README's tables of symptoms and of releases from the registry."""

import re
from collections.abc import Iterable
from pathlib import Path

from packaging.version import Version

from ascend_patches.core.facts import Facts
from ascend_patches.core.gates import decide
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch
from ascend_patches.core.settings import Settings
from ascend_patches.device.profiles import PROFILES

README = Path(__file__).parent.parent / "README.md"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _releases(patch: Patch, profile: str, beside_vllm_ascend: bool) -> str:
    """List the minor releases that the patch applies to, as runs."""
    runs: list[list[int]] = []
    for minor in range(100):
        version = Version(f"0.{minor}.0")
        facts = Facts(version, PROFILES[profile], version if beside_vllm_ascend else None)
        if decide(patch, facts, Settings()).state == "pending":
            if runs and runs[-1][-1] == minor - 1:
                runs[-1].append(minor)
            else:
                runs.append([minor])
    spans = (" to ".join(dict.fromkeys(f"0.{n}" for n in (run[0], run[-1]))) for run in runs)
    return ", ".join(spans) or "-"


def updated(readme: str) -> str:
    patches = loader.load()
    machines = (("910b", True), ("310p", True), ("910b", False))
    tables = {
        "symptoms": _table(["Without it", "Patch"], ([p.symptom, f"`{p.id}`"] for p in patches)),
        "releases": _table(
            ["Patch", "910B, 910C, 950", "310P", "910B profile, no vllm-ascend"],
            ([f"`{p.id}`", *(_releases(p, *machine) for machine in machines)] for p in patches),
        ),
    }
    return re.sub(
        r"(<!-- (\w+): made by scripts/readme_tables.py -->\n).*?(<!-- end -->)",
        lambda block: block[1] + tables[block[2]] + block[3],
        readme,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    README.write_text(updated(README.read_text()))
