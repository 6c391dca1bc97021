"""Show a fault of vllm-ascend with the patches off, and gone with them on. It needs no NPU.

vllm-ascend's own worker and runner serve a small real model on a mocked 910B. One client may only
answer "yes" or "no". A later client sets no option at all, and gets the first client's limit.

It needs vLLM 0.23, vllm-ascend 0.23, ascend_patches and the repository's testbed/ installed.
"""

import multiprocessing
import os

import ascend_patches_testbed as testbed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Is the sky blue? Answer:"
PROMPT = "The capital of France is"


def serve_three_clients(patches: bool) -> None:
    from vllm import LLM, SamplingParams

    os.environ.update(testbed.environment("v1", patches))
    llm = LLM(MODEL, **testbed.engine_arguments(dtype="float32"))
    engine, encode = llm.llm_engine, llm.get_tokenizer().encode
    answers = {}

    def join(client: str, prompt: str, **options: object) -> None:
        engine.add_request(client, prompt, SamplingParams(temperature=0, **options))

    def step() -> None:
        answers.update({output.request_id: output.outputs[0].text for output in engine.step()})

    # The first client leaves early, so the second moves to its row of the batch.
    join("first", "Hello", max_tokens=1)
    join("second", QUESTION, max_tokens=14, allowed_token_ids=encode(" yes no"))
    for _ in range(4):
        step()
    # The third takes the row that the second left.
    join("third", PROMPT, max_tokens=8)
    while engine.has_unfinished_requests():
        step()
    print(f"patches {'on ' if patches else 'off'}  {PROMPT!r} -> {answers['third']!r}", flush=True)
    if patches:
        import ascend_patches

        own = next(patch for patch in ascend_patches.status() if patch.id == "v1_step")
        print(f"{own.id} served {own.calls} steps, on the {own.backend} back end", flush=True)


def main() -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that this script times the clients
    print(f"Starting vllm-ascend twice with {MODEL}; this takes a minute or two.", flush=True)
    testbed.start("910b", "v1")  # on an Ascend machine, leave the testbed out
    import vllm.entrypoints.llm  # noqa: F401  (once, for both engines)

    for patches in (False, True):
        engine = multiprocessing.get_context("fork").Process(
            target=serve_three_clients, args=[patches]
        )
        engine.start()
        engine.join()
        if engine.exitcode:
            raise SystemExit(engine.exitcode)


if __name__ == "__main__":
    main()
