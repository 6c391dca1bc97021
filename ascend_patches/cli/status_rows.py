"""Which patches `status` lists, and what it says below its table."""

from collections.abc import Sequence
from typing import Any

# A PatchStatus, with `live.relevance_of` its patch.
Row = dict[str, Any]


def needs_attention(row: Row) -> bool:
    has_failed = row["state"] == "failed" or (row["verdict"] or "").startswith("failed")
    return has_failed or bool(row["fallback"])


def shown(rows: Sequence[Row], show_all: bool) -> list[Row]:
    def matters(row: Row) -> bool:
        if needs_attention(row):
            return True
        if row["state"] == "skipped":
            return bool(row["verdict"])
        if row["state"] == "disabled" and row["is_for_others"]:
            return False  # turning it on would gain nothing
        return bool(row["calls"] or row["handed_back"]) or not row["unused"]

    return [row for row in rows if show_all or matters(row)]


def notes(rows: Sequence[Row], show_all: bool) -> list[str]:
    """What the table leaves out: reasons, the self-check's verdicts, and the other patches."""
    listed = shown(rows, show_all)
    reasons: dict[str, list[str]] = {}
    for row in listed:
        is_routine = row["state"] == "applied" or row["reason"].startswith("will apply")
        if row["fallback"] or not is_routine:
            reasons.setdefault(row["reason"], []).append(row["id"])
        elif row["unused"] and not row["calls"]:
            reasons.setdefault(f"never called: {row['unused']}", []).append(row["id"])
    verdicts = [f"  {row['id']}: {row['verdict']}" for row in rows if row["verdict"]]
    return [
        "\n".join(f"{', '.join(ids)}: {reason}" for reason, ids in reasons.items()),
        "\n".join(["Self-check at the last start:", *verdicts]) if verdicts else "",
        _folded([row for row in rows if row not in listed]),
    ]


def _folded(rows: Sequence[Row]) -> str:
    reasons = {row["reason"] for row in rows}
    if len(rows) > 1 and len(reasons) == 1 and rows[0]["state"] in ("skipped", "disabled"):
        return f"{len(rows)} {rows[0]['state']}, because {reasons.pop()}."
    ids = ", ".join(row["id"] for row in rows)
    return ids and f"Skipped, or never called here (--all says why): {ids}."
