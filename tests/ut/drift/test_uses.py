"""`drift` watches the upstream names that a patch reads, and no more of their classes."""

import pytest

from tests.support.fake_releases import REGISTRY, SITE, release

STATES = """\
LIMITS: dict[str, int] = {}
if TYPE_CHECKING:
    platform: Platform

class Base:
    def __init__(self, size):
        self.size = size

class RequestState(Base):
    def __init__(self, size):
        with lock:
            self.prompt_len = Buffer(size)
        self.other = 0

    def add(self, slot, length=0):
        self.prompt_len = self.prompt_len.resized(length)

    @property
    def count(self) -> int:
        return 1

@dataclass
class Metadata:
    temperature: Tensor | None
    spare: int = 0
"""
USES = """\
    uses:
      - vllm.states:RequestState.{prompt_len, size,
        add, count}
      - &shared [vllm.states:LIMITS, vllm.states:platform]
      - vllm.states:{Metadata, Metadata.temperature}
    watches:"""


@pytest.fixture
def edited(pin, drift, build, tmp_path):
    (tmp_path / "registry.yaml").write_text(REGISTRY.replace("    watches:", USES))
    (tmp_path / "held/vllm-0.20.0/vllm/states.py").write_text(STATES)
    assert pin("--folder", tmp_path / "held") == 0

    def edited(old, new):
        assert old in STATES
        code, report = drift(build("0.20.0", states=STATES.replace(old, new)))
        reads = [found for found in report["patches"][0]["symbols"] if found["kind"] == "use"]
        assert len(reads) == 8
        return code, report, [found for found in reads if found["state"] != "unchanged"]

    return edited


@pytest.mark.parametrize(
    ("old", "new", "path"),
    [
        ("self.prompt_len", "self.prompt_length", "RequestState.prompt_len"),
        ("self.prompt_len = Buffer", "self.prompt_length = Buffer", "RequestState.prompt_len"),
        ("Buffer(size)", "torch.zeros(size)", "RequestState.prompt_len"),
        ("self.size = size", "pass", "RequestState.size"),
        ("slot, length=0", "slot, request, length=0", "RequestState.add"),
        ("length=0", "extent=0", "RequestState.add"),
        ("    @property\n", "", "RequestState.count"),
        ("Tensor | None", "list[float]", "Metadata.temperature"),
        ("spare: int = 0", "spare: int", "Metadata"),
        ("dict[str, int]", "dict[int, int]", "LIMITS"),
        ("platform:", "device:", "platform"),
    ],
)
def test_a_name_that_is_gone_or_of_another_kind_is_changed(edited, old, new, path):
    code, report, (found,) = edited(old, new)
    assert (code, report["patches"][0]["state"]) == (1, "changed")
    assert (found["symbol"], found["state"]) == (f"vllm.states:{path}", "changed")
    assert "the patch reads it" in found["detail"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.other = 0", "self.another = 1"),
        ("Buffer(size)", "buffers.Buffer(size + 1)"),
        ("length=0", "length=0, *, fast=False"),
        ("return 1", "return 2"),
        ("spare: int = 0", "spare: int = 0\n    more: int = 1"),
        ("self.other = 0", "self.size = size"),
        ("class RequestState(Base):", "class RequestState(Impl): pass\nclass Impl(Base):"),
    ],
)
def test_other_edits_of_its_class_are_no_alarm(edited, old, new):
    code, _, alarms = edited(old, new)
    assert (code, alarms) == (0, [])


def test_a_class_that_inherits_from_itself_ends_the_search(edited):
    _, _, alarms = edited("RequestState(Base)", "RequestState(RequestState)")
    assert [found["symbol"] for found in alarms] == ["vllm.states:RequestState.size"]


def test_a_sites_target_declares_what_it_reads(drift, site, tmp_path):
    uses = 'wrap: "m:f", uses: ["vllm.sampler:Sampler.apply"]'
    (tmp_path / "site.yaml").write_text(SITE.replace('wrap: "m:f"', uses))
    _, report = drift(release(tmp_path / "new", "0.20.0", sampler="class Sampler: pass"))
    assert report["patches"][-1]["state"] == "changed"
