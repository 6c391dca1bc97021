"""Generate with penalties and bad words through the patched V2 sampler, with no NPU.

A real vLLM engine runs a small model on the CPU. The patches take the 910B's profile, and their
Triton kernels run in the interpreter: this shows what they compute, not how fast.

It needs vLLM, ascend_patches and the repository's testbed/ installed.
"""

import os

import ascend_patches_testbed as testbed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
STEERING = {
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.25,
    "bad_words": ["Paris", "City of Light"],
}


def main() -> None:
    # On an Ascend machine, leave out the testbed and the profile: the chip is detected.
    testbed.set_environment(runner="v2")
    os.environ.setdefault("ASCEND_PATCHES_DEVICE", "910b")
    # Calls are counted in the process that samples, so keep the engine in this one.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_COMPUTE_NANS_IN_LOGITS", "1")  # gives v2_libdevice its work

    # Both read the environment as they are imported. Either may come first.
    from vllm import LLM, SamplingParams

    import ascend_patches

    print(f"Starting vLLM with {MODEL} on the CPU; this takes about a minute.", flush=True)
    llm = LLM(MODEL, **testbed.engine_arguments())
    greedy = {"temperature": 0, "max_tokens": 16}
    plain, steered = llm.generate(
        [PROMPT, PROMPT],
        [SamplingParams(**greedy), SamplingParams(**greedy, **STEERING)],
        use_tqdm=False,
    )

    print(f"\nprompt    {PROMPT!r}")
    print(f"plain     {plain.outputs[0].text!r}")
    print(f"steering  {STEERING}")
    print(f"steered   {steered.outputs[0].text!r}")
    print(f"\n{'patch':<26}{'state':<10}{'back end':<10}calls")
    for patch in ascend_patches.status():
        print(f"{patch.id:<26}{patch.state:<10}{patch.backend or '-':<10}{patch.calls:>5}")
    print("\n`ascend-patches explain PATCH` says what each is for.")


if __name__ == "__main__":
    main()
