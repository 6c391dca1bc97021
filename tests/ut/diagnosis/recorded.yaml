# Errors as they were really logged, cut down to their last frames and their error lines.
# Every patch with `effect: crash` is named under some `cured_by`.

- origin: vllm-ascend 0.18 on the mocked 910B, 440 rows
  machine: --vllm 0.18.0 --vllm-ascend 0.18.0 --device 910b
  cured_by: [launch_grid]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm/v1/worker/gpu/sample/sampler.py", line 72, in __call__
      File "/vllm-workspace/vllm_ascend/worker/v2/sample/sampler.py", line 72, in sample
      File "/vllm-workspace/vllm_ascend/worker/v2/sample/gumbel.py", line 110, in gumbel_sample
    LaunchError: grid should be less than 65536!

- origin: vllm-ascend 0.35 on the mocked 310P, a request for prompt logprobs
  machine: --vllm 0.35.0 --vllm-ascend 0.35.0rc1 --device 310p
  cured_by: [v2_logprobs_310p]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm/v1/worker/gpu/model_runner.py", line 2344, in sample_tokens
      File "/vllm-workspace/vllm/v1/worker/gpu/sample/prompt_logprob.py", line 163, in compute_prompt_logprobs
      File "/vllm-workspace/vllm/v1/worker/gpu/sample/prompt_logprob.py", line 278, in get_prompt_logprobs_token_ids
    TypeError: 'function' object is not subscriptable

- origin: vllm-ascend 0.23 on the mocked 910B, two pipeline stages under external_launcher
  machine: --vllm 0.23.0 --vllm-ascend 0.23.0 --device 910b
  cured_by: [v1_launcher_stages]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm_ascend/worker/model_runner_v1.py", line 2564, in sample_tokens
      File "/vllm-workspace/vllm/v1/worker/gpu_model_runner.py", line 4658, in _pp_broadcast_prev_sampled_token_ids
      File "/vllm-workspace/torch/distributed/distributed_c10d.py", line 2974, in broadcast
    RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:129] Timed out waiting 20000ms for send operation to complete

- origin: vllm-ascend 0.18 on the mocked 910B, top-k for 8 rows
  machine: --vllm 0.18.0 --vllm-ascend 0.18.0 --device 910b
  cured_by: [v2_top_k_top_p]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm/v1/sample/ops/topk_topp_sampler.py", line 252, in apply_top_k_top_p
      File "/vllm-workspace/vllm/v1/sample/ops/topk_topp_triton.py", line 992, in apply_top_k_top_p_triton
      File "/vllm-workspace/vllm/utils/platform_utils.py", line 62, in num_compute_units
      File "/vllm-workspace/vllm/platforms/interface.py", line 782, in num_compute_units
    NotImplementedError: num_compute_units is not implemented for the current platform.

- origin: vLLM 0.26 under the 910B's launch rules, penalties for 3,450 rows
  machine: --vllm 0.26.0 --device 910b
  cured_by: [v2_penalties, launch_grid]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm/v1/worker/gpu/sample/penalties.py", line 93, in apply_penalties
      File "/vllm-workspace/vllm/v1/worker/gpu/sample/penalties.py", line 200, in apply_penalties
    LaunchError: grid should be less than 65536!

- origin: vllm-ascend 0.23 on the mocked 310P, n-gram draft tokens near the length limit
  machine: --vllm 0.23.0 --vllm-ascend 0.23.0 --device 310p
  cured_by: [length_limit]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm_ascend/worker/model_runner_v1.py", line 1683, in propose_draft_token_ids
      File "/vllm-workspace/vllm_ascend/spec_decode/ngram_proposer.py", line 58, in propose
    ValueError: could not broadcast input array from shape (4,) into shape (1,)

- origin: vllm-ascend 0.18 on the mocked 310P, EAGLE and a request that missed a step
  machine: --vllm 0.18.0 --vllm-ascend 0.18.0 --device 310p
  cured_by: [draft_placeholders]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm_ascend/ops/vocab_parallel_embedding.py", line 199, in _forward_origin
      File "/vllm-workspace/vllm/model_executor/layers/vocab_parallel_embedding.py", line 72, in embedding
    IndexError: index out of range in self

- origin: vllm-ascend 0.26 on the mocked 310P, a preemption in the recompute scheduler
  machine: --vllm 0.26.0 --vllm-ascend 0.26.0rc1 --device 310p
  cured_by: [waiting_requests]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm_ascend/core/recompute_scheduler.py", line 1054, in update_from_output
      File "/vllm-workspace/vllm_ascend/patch/platform/patch_async_scheduler.py", line 21, in _update_request_with_output
        assert request.num_output_placeholders >= 0
    AssertionError

- origin: vLLM 0.26 under the 910B's launch rules, bad words for 512 rows
  machine: --vllm 0.26.0 --device 910b
  cured_by: [v2_bad_words, launch_grid]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm/v1/worker/gpu/sample/bad_words.py", line 85, in apply_bad_words
      File "/vllm-workspace/vllm/v1/worker/gpu/sample/bad_words.py", line 179, in apply_bad_words
    LaunchError: grid should be less than 65536!

- origin: vLLM 0.26 under the 910B's launch rules, 70,000 tokens
  machine: --vllm 0.26.0 --device 910b
  cured_by: [mrope, launch_grid]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm/model_executor/layers/rotary_embedding/mrope.py", line 343, in forward_cuda
      File "/vllm-workspace/vllm/model_executor/layers/rotary_embedding/mrope.py", line 169, in triton_mrope
    LaunchError: grid should be less than 65536!

- origin: vLLM 0.26 under the 310P's launch rules, draft tokens
  machine: --vllm 0.26.0 --device 310p
  cured_by: [v1_no_triton]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm/v1/sample/rejection_sampler.py", line 169, in forward
      File "/vllm-workspace/vllm/v1/sample/rejection_sampler.py", line 539, in apply_sampling_constraints
      File "/vllm-workspace/vllm/v1/sample/rejection_sampler.py", line 599, in expand_batch_to_tokens
    LaunchError: bishengir-compile: for the --target option: Cannot find option named 'Ascend310P3'!

- origin: the testbed, vllm-ascend 0.23 on the 310P with Triton, n-gram draft tokens
  machine: --vllm-ascend 0.23.0 --device 310p
  cured_by: [v1_no_triton]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm_ascend/sample/rejection_sampler.py", line 820, in expand_batch_to_tokens
      File "/vllm-workspace/vllm_ascend/ops/triton/reject_sample.py", line 482, in expand_triton
      File "/vllm-workspace/vllm_ascend/ops/triton/reject_sample.py", line 24, in cal_grid_and_block_size
      File "/vllm-workspace/vllm_ascend/ops/triton/triton_utils.py", line 65, in get_vectorcore_num
    AssertionError: Device properties not initialized. Please call init_device_properties_triton() first.

- origin: triton-ascend 3.2.0, given vLLM 0.18's kernel that counts NaNs
  machine: --vllm 0.18.0 --vllm-ascend 0.18.0 --device 910b
  cured_by: [v2_libdevice]
  log: |
    triton.compiler.errors.CompilationError: at 17:17:
            is_nan = libdevice.isnan(logits).to(tl.int1)
                     ^
    AttributeError("'NoneType' object has no attribute 'to'")

- origin: https://github.com/modelscope/ms-swift/issues/9621
  machine: --vllm 0.18.0 --vllm-ascend 0.18.0 --device 910b
  cured_by: [launch_grid]
  log: |
    [rank0]: RuntimeError: grid should be less than 65536! You can try "export TRITON_ALL_BLOCKS_PARALLEL=1" to avoid this problem.

- origin: https://github.com/sgl-project/sglang/issues/28272
  machine: --vllm 0.18.0 --vllm-ascend 0.18.0 --device 910b
  cured_by: [launch_grid]
  log: |
    _fused_gate_sigmoid_mul_add_kernel launch failed: because value 70218 for parameter coreDim is invalid. Expected value: less than or equal to 65535.
    
    RuntimeError: The Inner error is reported as above.

- origin: https://github.com/sgl-project/sglang/issues/10554
  machine: --vllm 0.18.0 --vllm-ascend 0.18.0 --device 910b
  cured_by: [launch_grid]
  log: |
    EE1001: [PID: 34898] 2025-09-17-06:54:37.316.433 The argument is invalid.Reason: coreDim=123408 can't be greater than UINT16_MAX.

- origin: https://github.com/vllm-project/vllm-ascend/issues/2544
  machine: --vllm-ascend 0.13.0 --device 910b
  cured_by: [v1_penalties]
  log: |
    AttributeError: '_OpNamespace' '_C' object has no attribute 'apply_repetition_penalties_'

- origin: https://github.com/vllm-project/vllm-ascend/issues/7423, where a model's own kernel fails at the start
  machine: --vllm-ascend 0.17.0rc1
  cured_by: []
  log: |
    (EngineCore_DP0 pid=301)   File "/usr/local/python3.11.14/lib/python3.11/site-packages/triton/compiler/compiler.py", line 320, in compile
    (EngineCore_DP0 pid=301) triton.compiler.errors.MLIRCompilationError:
    (EngineCore_DP0 pid=301) ///------------------[ERROR][Triton][BEG]------------------
    (EngineCore_DP0 pid=301) bishengir-compile: for the --target option: Cannot find option named 'Ascend310P3'!

- origin: https://github.com/sgl-project/sglang/issues/16360, the same words for another chip
  machine: --vllm 0.18.0 --vllm-ascend 0.18.0 --device 910b
  cured_by: []
  log: |
    triton.compiler.errors.MLIRCompilationError:
    bishengir-compile: for the --target option: Cannot find option named 'Ascend910B4-1'!

- origin: https://github.com/vllm-project/vllm-ascend/issues/130
  machine: --vllm 0.18.0 --vllm-ascend 0.18.0 --device 910b
  cured_by: []
  log: |
    ERROR 02-23 00:50:05 engine.py:387] Traceback (most recent call last):
    RuntimeError: Failed to infer device type

- origin: vllm-ascend 0.26 on the mocked 910B, 1,025 allowed ids on the V2 runner
  machine: --vllm-ascend 0.26.0 --device 910b
  cured_by: [request_checks]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm/v1/worker/gpu/sample/sampler.py", line 59, in add_request
      File "/vllm-workspace/vllm/v1/worker/gpu/sample/logit_bias.py", line 63, in add_request
    ValueError: Too many allowed token IDs: 1025. The max size is 1024.

- origin: vllm-ascend 0.23 on the mocked 910B, a stop id outside the vocabulary
  machine: --vllm-ascend 0.23.0 --device 910b
  cured_by: [min_tokens]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm/v1/sample/sampler.py", line 405, in apply_logits_processors
      File "/vllm-workspace/vllm/v1/sample/logits_processor/builtin.py", line 237, in apply
    IndexError: index 3 is out of bounds for dimension 1 with size 3

- origin: vllm-ascend 0.23 on the mocked 910B, draft tokens with enable_async_exponential
  machine: --vllm-ascend 0.23.0 --device 910b
  cured_by: [v1_draft_bounds]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm/v1/sample/sampler.py", line 286, in sample
      File "/vllm-workspace/vllm_ascend/sample/sampler.py", line 190, in forward_native
        return probs.div_(self.q)...
    RuntimeError: The size of tensor a (3) must match the size of tensor b (6) at non-singleton dimension 0

- origin: vllm-ascend 0.23 on the mocked 910B, a large top-k with enable_reduce_sample
  machine: --vllm-ascend 0.23.0 --device 910b
  cured_by: [v1_reduce_sample]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm_ascend/worker/model_runner_v1.py", line 2458, in sample_tokens
      File "/vllm-workspace/vllm_ascend/worker/model_runner_v1.py", line 2624, in _sample
        max_topk = ...
    ValueError: zero-size array to reduction operation maximum which has no identity

- origin: the testbed, vllm-ascend 0.18 on the 910B, n-gram draft tokens and logprobs
  machine: --vllm-ascend 0.18.0 --device 910b
  cured_by: [v1_logprobs]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm/v1/core/sched/scheduler.py", line 1404, in update_from_output
      File "/vllm-workspace/vllm/v1/outputs.py", line 45, in slice_request
    TypeError: only integer scalar arrays can be converted to a scalar index

- origin: vllm-ascend 0.18 on the mocked 910B, a good grammar and then one that defines root twice
  machine: --vllm-ascend 0.18.0 --device 910b
  cured_by: [grammar_errors]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm/v1/structured_output/request.py", line 42, in _check_grammar_completion
      File "/vllm-workspace/vllm/v1/structured_output/backend_xgrammar.py", line 89, in compile_grammar
    RuntimeError: [14:20:22] /project/cpp/grammar_parser.cc:820: EBNF parser error at line 2, column 1: Rule "root" is defined multiple times

- origin: vllm-ascend 0.13 on the mocked 910B, a grammar beside a free request
  machine: --vllm-ascend 0.13.0 --device 910b
  cured_by: [v1_grammar_rows]
  log: |
    TypeError: apply_token_bitmask_inplace_cpu(): incompatible function arguments. The following argument types are supported:

- origin: vllm-ascend 0.35's batch-job scheduler on the mocked 910B, with one job more than max_jobs
  machine: --vllm-ascend 0.35.0 --device 910b
  cured_by: [batch_jobs]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm_ascend/core/batch_job_aware_scheduler.py", line 425, in add_request
      File "/vllm-workspace/vllm_ascend/core/batch_job_aware_scheduler.py", line 503, in _get_or_create_job_bucket
    RuntimeError: Maximum number of jobs (2) exceeded. Cannot create new job 'c'. Current number of jobs: 2.

- origin: vllm-ascend 0.23 on the mocked 310P, an idle replica's MTP drafter with a shared LM head
  machine: --vllm-ascend 0.23.0 --device 310p
  cured_by: [v1_shared_lm_head]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm_ascend/worker/worker.py", line 987, in execute_dummy_batch
      File "/vllm-workspace/vllm_ascend/spec_decode/llm_base_proposer.py", line 705, in dummy_run
      File "/vllm-workspace/vllm_ascend/spec_decode/llm_base_proposer.py", line 1331, in _run_merged_draft
    RuntimeError: The expanded size of the tensor (64) must match the existing size (32) at non-singleton dimension 0.  Target sizes: [64].  Tensor sizes: [32]

- origin: vllm-ascend 0.35 on the mocked 910B, prompt logprobs with a shared LM head
  machine: --vllm-ascend 0.35.0 --device 910b
  cured_by: [v2_shared_lm_head]
  log: |
    Traceback (most recent call last):
      File "/vllm-workspace/vllm_ascend/worker/v2/model_runner.py", line 456, in sample_tokens
    NotImplementedError: prompt logprobs and fixed-token prompt scoring are not supported with lmhead TP.
