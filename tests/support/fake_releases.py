"""Small made-up releases of vLLM and vllm-ascend, and a registry for them."""

import zipfile

SAMPLER = """\
from vllm.flags import HAS_TRITON, OTHER

class Base:
    pass

class Sampler(Base):
    def apply(self, logits, counts):
        scale = counts.sum()
        if scale:
            logits = logits / scale
        logits.clamp_(0)
        return logits

def ban(logits, words):
    for word in words:
        logits[word] = 0
    logits.sync()
    return logits
"""
NEWER = SAMPLER.replace("clamp_(0)", "clamp_(1)")
REGISTRY = """\
tested: {vllm: ">=0.20,<0.23"}
conditions: {ascend_v1_is_known: {}, ascend_v1_is_gone: {}}
patches:
  - id: penalties
    symptom: s
    why: w
    watches: [vllm.kernels:kernel]
    targets:
      - {target: "vllm.sampler:Sampler.apply", params: [self, logits, counts], replace: "m:f"}
      - {target: "vllm.sampler:HAS_TRITON", value: "m:f"}
      - {target: "vllm.late:start", vllm: ">=0.30,<0.31", params: [], wrap: "m:f"}
      - {target: "triton.runtime.jit:JITFunction.run", params: [self, ...], wrap: "m:f"}
  - id: words
    symptom: s
    why: w
    skip:
      - {vllm: ">=0.40", reason: no such target}
      - {vllm: ">=0.21", needs: [triton], reason: fixed on some chips}
    targets: [{target: "vllm.sampler:ban", params: [logits, ...], replace: "m:f"}]
  - id: runner
    symptom: s
    why: w
    targets: [{target: "vllm_ascend.runner:sample", params: [logits], replace: "m:f"}]
"""
SITE = """\
patches:
  - id: ours
    symptom: s
    why: w
    targets: [{target: "vllm.site:hook", params: [x], wrap: "m:f"}]
"""
APPLY, BAN, HOOK = "vllm.sampler:Sampler.apply", "vllm.sampler:ban", "vllm.site:hook"


def release(folder, version, package="vllm", **modules):
    defaults = {
        "vllm": {"sampler": SAMPLER, "site": "def hook(x):\n    return x\n"},
        "vllm_ascend": {"runner": "def sample(logits):\n    return logits\n"},
    }
    (folder / package).mkdir(parents=True)
    modules = {"__init__": "raise SystemExit('imported')", **defaults[package], **modules}
    for name, text in modules.items():
        if text is not None:
            (folder / package / f"{name}.py").write_text(text)
    if version:
        info = folder / f"{package}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
        )
        (info / "WHEEL").write_text("Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
    return folder


def wheel(folder, path):
    with zipfile.ZipFile(path, "w") as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
    return path
