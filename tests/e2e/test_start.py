"""What an engine does with our step while it starts. This file is also the engine's script."""

import json
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from tests.e2e.operating.processes import clean_environment, record_reached_targets

REHEARSALS = {"_dummy_sampler_run", "warmup_kernels"}


@pytest.mark.vllm(">=0.35")
def test_the_release_profiles_and_warms_up_its_own_step_and_then_ours_serves(tmp_path):
    command = [sys.executable, "-m", __name__, tmp_path]
    root = Path(__file__).parents[2]
    subprocess.run(command, cwd=root, env=clean_environment(), check=True, timeout=600)
    served = json.loads((tmp_path / "served.json").read_text())
    assert served == {"release": sorted(REHEARSALS), "ours": ["generate"]}


def main(folder):
    from tests.e2e import suite

    record_reached_targets()
    suite.start_host("910b", "v2", True, folder)
    suite.tiny_model.write_model(folder / "model")

    from vllm import LLM, SamplingParams
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    from ascend_patches.features.step import handing_back, rows

    served = {"release": set(), "ours": set()}

    def noting(side, function):
        def noted(*args, **kwargs):
            callers = {frame.name for frame in traceback.extract_stack()}
            served[side] |= callers & {*REHEARSALS, "generate"}
            return function(*args, **kwargs)

        return noted

    # The step would leave a sampler with a foreign method to the release.
    handing_back._TRUSTED += (__name__,)
    Sampler.sample, rows.sample = noting("release", Sampler.sample), noting("ours", rows.sample)
    # `enforce_eager` would turn the warm-up off too.
    eager = {"enforce_eager": False, "compilation_config": {"mode": 0, "cudagraph_mode": "NONE"}}
    llm = LLM(str(folder / "model"), **suite.testbed.engine_arguments(max_num_seqs=2, **eager))
    llm.generate(
        {"prompt_token_ids": [1, 2]}, SamplingParams(top_k=5, max_tokens=2), use_tqdm=False
    )
    (folder / "served.json").write_text(json.dumps({k: sorted(v) for k, v in served.items()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
