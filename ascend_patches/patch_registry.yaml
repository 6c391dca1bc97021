# Every patch, declared once. docs/adding-a-patch.md describes the keys.
format: 1

# To support a release whose targets did not change, widen these.
tested: {vllm: ">=0.13,<0.36", vllm_ascend: ">=0.13,<0.36"}

patches:
  - id: v2_libdevice
    symptom: >-
      With VLLM_COMPUTE_NANS_IN_LOGITS=1, the V2 runner dies with a Triton `CompilationError` in
      `_num_nans_kernel`, at `libdevice.isnan`.
    why: >-
      vLLM takes `libdevice` from torch inductor, which is CUDA's. The patch binds that name to
      CANN's, and counts with a kernel whose grid does not grow with the batch.
    upstream: https://github.com/vllm-project/vllm/blob/v0.26.0/vllm/v1/worker/gpu/metrics/logits.py
    remove_when: vLLM picks libdevice by platform, or vllm-ascend 0.26 is the oldest in use.
    notes: Where triton-ascend is absent, the kernel finds a NaN by comparing it with itself.
    operation: nan_count
    check: ascend_patches.checks.v2_nan_count:CHECK
    skip:
      - &v2_never_runs
        vllm_ascend: ">=0.20,<0.24"
        reason: this vllm-ascend forces the V1 runner, so the V2 sampler never runs
      - &v2_own_310p_sampler
        vllm_ascend: ">=0.27"
        needs: [ascend]
        without: [grid_limit]
        reason: on the 310P this vllm-ascend has a V2 sampler of its own, so vLLM's never runs
      - vllm_ascend: ">=0.26"
        reason: this vllm-ascend has mended the NaN count itself
    targets:
      - target: vllm.v1.worker.gpu.metrics.logits:get_num_nans
        params: [logits]
        replace: ascend_patches.patches.v2_libdevice:get_num_nans
      - target: vllm.v1.worker.gpu.metrics.logits:libdevice
        needs: [cann_libdevice]
        value: ascend_patches.patches.v2_libdevice:libdevice
      - target: vllm.v1.worker.gpu.sample.sampler:Sampler.__init__
        vllm: ">=0.17"
        params: [self, ...]
        wrap: ascend_patches.patches.v2_libdevice:sampler_init
        role: upkeep
        optional: true

  - id: v2_penalties
    symptom: >-
      On the V2 runner, a large batch with penalties dies at launch with `grid should be less than
      65536` or `coreDim is invalid` (from 3,450 rows of a 151,936 vocabulary), and a small one is
      slow.
    why: >-
      vLLM launches one program for each 8,192 logits of each row, and its bincount writes wherever
      an id points. The patch visits only the tokens that a request has seen, on a fixed grid, and
      ignores ids outside the vocabulary.
    upstream: https://github.com/vllm-project/vllm/blob/v0.26.0/vllm/v1/worker/gpu/sample/penalties.py
    remove_when: vLLM's penalties are sparse and their grid is bounded.
    notes: >-
      vllm-ascend bounds the grid itself from 0.26, but still sweeps the whole vocabulary.
    vllm: ">=0.17"
    operation: slot_penalties
    check: ascend_patches.checks.v2_penalties:CHECK
    skip:
      - vllm: "<0.17"
        reason: "no such target: this release has no PenaltiesState that holds a request's history"
      - *v2_never_runs
      - *v2_own_310p_sampler
    watches:
      - vllm.v1.worker.gpu.sample.penalties:_penalties_kernel
      - vllm.v1.worker.gpu.input_batch:_post_update_kernel
    targets:
      - target: vllm.v1.worker.gpu.sample.penalties:PenaltiesState.__init__
        params: [self, ...]
        wrap: ascend_patches.patches.v2_penalties:init
        role: upkeep
      - target: vllm.v1.worker.gpu.sample.penalties:PenaltiesState.add_request
        params: [self, req_idx, sampling_params]
        wrap: ascend_patches.patches.v2_penalties:add_request
        role: upkeep
      - target: vllm.v1.worker.gpu.sample.penalties:PenaltiesState.apply_staged_writes
        params: [self]
        wrap: ascend_patches.patches.v2_penalties:apply_staged_writes
        role: upkeep
      - target: vllm.v1.worker.gpu.sample.penalties:PenaltiesState.apply_penalties
        vllm: "<0.22"
        params: [self, logits, expanded_idx_mapping, idx_mapping_np, input_ids, expanded_local_pos,
                 num_speculative_tokens]
        replace: ascend_patches.patches.v2_penalties:apply_penalties
      - target: vllm.v1.worker.gpu.sample.penalties:PenaltiesState.apply_penalties
        vllm: ">=0.22,<0.31"
        params: [self, logits, expanded_idx_mapping, idx_mapping_np, input_ids, expanded_local_pos]
        replace: ascend_patches.patches.v2_penalties:apply_penalties
      - target: vllm.v1.worker.gpu.sample.penalties:PenaltiesState.apply
        vllm: ">=0.31"
        params: [self, logits, ctx]
        replace: ascend_patches.patches.v2_penalties:apply

  - id: v2_bad_words
    symptom: >-
      On the V2 runner, bad words appear in the output under speculative decoding, and 512 rows of
      128 words die at launch with `grid should be less than 65536` or `coreDim is invalid`.
    why: >-
      vLLM launches one program for each word of each row, and before 0.28 reads the drafts one
      position early. The patch compares all of a request's words at once, on a fixed grid.
    upstream: https://github.com/vllm-project/vllm/blob/v0.26.0/vllm/v1/worker/gpu/sample/bad_words.py
    remove_when: vLLM 0.28 is the oldest in use, and its grid is bounded.
    notes: >-
      vllm-ascend mends the grid and the offset itself from 0.26, but walks the words one by one.
    vllm: ">=0.17"
    operation: slot_bad_words
    check: ascend_patches.checks.v2_bad_words:CHECK
    skip:
      - vllm: "<0.17"
        reason: "no such target: this release's V2 sampler has no bad words"
      - *v2_never_runs
      - *v2_own_310p_sampler
    watches: [vllm.v1.worker.gpu.sample.bad_words:_bad_words_kernel]
    targets:
      - target: vllm.v1.worker.gpu.sample.bad_words:BadWordsState.__init__
        params: [self, ...]
        wrap: ascend_patches.patches.v2_bad_words:init
        role: upkeep
      - target: vllm.v1.worker.gpu.sample.bad_words:BadWordsState.add_request
        params: [self, req_idx, sampling_params]
        wrap: ascend_patches.patches.v2_bad_words:add_request
        role: upkeep
      - target: vllm.v1.worker.gpu.sample.bad_words:BadWordsState.apply_staged_writes
        params: [self]
        wrap: ascend_patches.patches.v2_bad_words:apply_staged_writes
        role: upkeep
      - target: vllm.v1.worker.gpu.sample.bad_words:BadWordsState.apply_bad_words
        vllm: "<0.31"
        params: [self, logits, expanded_idx_mapping, idx_mapping_np, input_ids, expanded_local_pos]
        replace: ascend_patches.patches.v2_bad_words:apply_bad_words
      - target: vllm.v1.worker.gpu.sample.bad_words:BadWordsState.apply
        vllm: ">=0.31"
        params: [self, logits, ctx]
        replace: ascend_patches.patches.v2_bad_words:apply

  - id: v1_penalties
    symptom: >-
      On the V1 runner, steps with penalties get slower as outputs grow. On a 310P with Triton
      installed, a request with penalties kills the server with `MLIRCompilationError` or
      `Cannot find option named 'Ascend310P3'`.
    why: >-
      vLLM turns every request's whole history into a tensor at each step, then sweeps the
      vocabulary; vllm-ascend does so in Triton whenever Triton imports. The patch counts only the
      new tokens, visits only those seen, and uses Triton only on a chip that runs it.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/15161
    remove_when: No release with the V1 runner is in use.
    vllm: "<0.34"
    operation: paged_penalties
    check: ascend_patches.checks.v1_penalties:CHECK
    skip:
      - &v1_is_gone
        vllm: ">=0.34"
        reason: "no such target: this release has no V1 sampler"
    watches:
      - vllm.v1.sample.sampler:Sampler.apply_logits_processors
      - vllm.model_executor.layers.utils:apply_penalties
    targets:
      - target: vllm.v1.sample.sampler:Sampler.apply_penalties
        params: [logits, sampling_metadata, output_token_ids]
        replace: ascend_patches.patches.v1_penalties:apply_penalties
      - target: vllm_ascend.sample.sampler:AscendSampler.apply_penalties
        vllm_ascend: ">=0.18"
        params: [logits, sampling_metadata, output_token_ids]
        replace: ascend_patches.patches.v1_penalties:apply_penalties
        optional: true
      - &warm_v1_penalties
        target: vllm.v1.sample.sampler:Sampler.__init__
        params: [self, ...]
        wrap: ascend_patches.patches.v1_penalties:sampler_init
        role: upkeep
      - target: vllm.v1.sample.sampler:Sampler._combine_outputs_with_spec_tokens
        params: [output_token_ids, spec_token_ids]
        wrap: ascend_patches.patches.v1_common:join_all_drafts
        role: upkeep
      - &watch_outputs
        target: vllm.v1.worker.gpu_input_batch:InputBatch.add_request
        params: [self, request]
        wrap: ascend_patches.patches.v1_common:add_request
        role: upkeep
        optional: true
      - &note_shard
        target: vllm.model_executor.layers.logits_processor:LogitsProcessor.forward
        params: [self, lm_head, ...]
        wrap: ascend_patches.patches.v1_common:note_shard
        role: traced
        optional: true

  - id: v1_rejection_penalties
    symptom: >-
      On the V1 runner with speculative decoding, penalties are slow. Without Triton, vllm-ascend
      gives drafts another request's penalties, or dies with `The size of tensor a must match the
      size of tensor b`.
    why: >-
      The rejection sampler has one row a draft. vLLM copies each history once a draft, and
      vllm-ascend's path without Triton does not expand the prompts and penalties to the rows. The
      patch gives each row its own request's, and copies nothing.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/15161
    remove_when: No release with the V1 runner is in use.
    notes: On a 310P, v1_no_triton keeps the rest of the step off Triton.
    vllm: "<0.34"
    operation: paged_penalties
    check: ascend_patches.checks.v1_penalties:REJECTION_CHECK
    skip: [*v1_is_gone]
    watches: [vllm.v1.sample.rejection_sampler:RejectionSampler.apply_logits_processors]
    targets:
      - target: vllm.v1.sample.rejection_sampler:RejectionSampler.apply_penalties
        params: [logits, sampling_metadata, metadata, repeat_indices, output_token_ids]
        replace: ascend_patches.patches.v1_rejection_penalties:apply_penalties
      - target: vllm_ascend.sample.rejection_sampler:AscendRejectionSampler.apply_penalties
        vllm_ascend: ">=0.20"
        params: [logits, sampling_metadata, metadata, repeat_indices, output_token_ids]
        replace: ascend_patches.patches.v1_rejection_penalties:apply_penalties
        optional: true
      - target: vllm.v1.sample.rejection_sampler:RejectionSampler._combine_outputs_with_spec_tokens
        params: [output_token_ids, spec_token_ids]
        wrap: ascend_patches.patches.v1_common:join_each_draft
        role: upkeep
      - *warm_v1_penalties
      - *watch_outputs
      - *note_shard

  - id: v1_bad_words
    symptom: >-
      On the V1 runner, steps with bad words are slow. On vLLM 0.13 with speculative decoding, one
      request's words are banned in another's output and appear in its own.
    why: >-
      vLLM checks each word in turn and makes one device write for each ban. The patch looks words
      up by the last token, and makes one write a step.
    upstream: https://github.com/vllm-project/vllm/blob/v0.26.0/vllm/v1/sample/ops/bad_words.py
    remove_when: No release with the V1 runner is in use.
    vllm: "<0.34"
    check: ascend_patches.checks.v1_bad_words:CHECK
    skip: [*v1_is_gone]
    targets:
      - target: vllm.v1.sample.ops.bad_words:apply_bad_words
        params: [logits, bad_words_token_ids, past_tokens_ids]
        replace: ascend_patches.patches.v1_bad_words:apply_bad_words
      - target: vllm.v1.sample.ops.bad_words:apply_bad_words_with_drafts
        params: [logits, bad_words_token_ids, past_tokens_ids, num_draft_tokens]
        replace: ascend_patches.patches.v1_bad_words:apply_bad_words_with_drafts
      - target: vllm.v1.sample.sampler:Sampler._combine_outputs_with_spec_tokens
        params: [output_token_ids, spec_token_ids]
        wrap: ascend_patches.patches.v1_common:join_all_drafts
        role: upkeep
        optional: true
      - target: vllm.v1.sample.rejection_sampler:RejectionSampler._combine_outputs_with_spec_tokens
        params: [output_token_ids, spec_token_ids]
        wrap: ascend_patches.patches.v1_common:join_each_draft
        role: upkeep
        optional: true
      - *note_shard

  - id: v1_async_history
    symptom: >-
      With async scheduling, penalties and bad words silently ignore what was generated
      (vllm-ascend up to 0.18), or ignore the drafts of MTP and EAGLE (every release).
    why: >-
      Async scheduling leaves -1 in place of tokens that are still on the device. vLLM's runner
      fills them in before it samples; vllm-ascend's, which overrides those methods, does not.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/7769
    remove_when: vllm-ascend's V1 runner fills in both, or is no longer in use.
    notes: >-
      A batch with penalties or bad words waits for the last step's tokens, as it does in vLLM.
      vLLM 0.13 itself refuses penalties and bad words with both async scheduling and drafts.
    vllm: "<0.34"
    needs: [vllm_ascend]
    check: ascend_patches.checks.v1_async_history:CHECK
    skip: [*v1_is_gone]
    watches: [vllm.v1.worker.gpu_input_batch:InputBatch.update_async_output_token_ids]
    targets:
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner.sample_tokens
        vllm_ascend: "<0.19"
        params: [self, grammar_output]
        wrap: ascend_patches.patches.v1_async_history:keep_sampled_tokens
        role: upkeep
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner._sample
        vllm_ascend: "<0.19"
        params: [self, logits, spec_decode_metadata]
        wrap: ascend_patches.patches.v1_async_history:fill_outputs
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner._sample
        vllm_ascend: ">=0.14"
        params: [self, logits, spec_decode_metadata]
        wrap: ascend_patches.patches.v1_async_history:fill_drafts

  - id: v1_no_triton
    symptom: >-
      On a 310P with Triton installed, speculative decoding kills the server with
      `MLIRCompilationError` or `Cannot find option named 'Ascend310P3'`, in `expand_kernel` or a
      rejection kernel.
    why: >-
      The rejection sampler launches Triton whenever Triton imports. The patch sends vllm-ascend's
      down its own torch paths, and gives vLLM's, which has none, ours.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/15161
    remove_when: vllm-ascend asks the chip, not the import, whether Triton runs.
    vllm: "<0.34"
    needs: [ascend]
    without: [triton]
    check: ascend_patches.checks.v1_no_triton:CHECK
    skip: [*v1_is_gone]
    targets:
      - target: vllm_ascend.sample.rejection_sampler:HAS_TRITON
        value: ascend_patches.patches.v1_no_triton:no_triton
      - target: vllm_ascend.sample.rejection_sampler:rejection_sample
        params: [draft_token_ids, ...]
        wrap: ascend_patches.patches.v1_no_triton:unchanged
      - target: vllm.v1.sample.ops.topk_topp_sampler:HAS_TRITON
        vllm: ">=0.17"
        value: ascend_patches.patches.v1_no_triton:no_triton
      - target: vllm.v1.sample.rejection_sampler:expand_batch_to_tokens
        without: [vllm_ascend]
        params: [x, cu_num_tokens, num_tokens, replace_from, replace_to]
        replace: ascend_patches.patches.v1_no_triton:expand_batch_to_tokens
        role: upkeep
      - target: vllm.v1.sample.rejection_sampler:rejection_sample
        vllm: "<0.16"
        without: [vllm_ascend]
        params: [draft_token_ids, num_draft_tokens, max_spec_len, cu_num_draft_tokens, draft_probs,
                 target_probs, bonus_token_ids, sampling_metadata]
        replace: ascend_patches.patches.v1_no_triton:rejection_sample
      - target: vllm.v1.sample.rejection_sampler:rejection_sample
        vllm: ">=0.16"
        without: [vllm_ascend]
        params: [draft_token_ids, num_draft_tokens, max_spec_len, cu_num_draft_tokens, draft_probs,
                 target_logits, bonus_token_ids, sampling_metadata, ...]
        replace: ascend_patches.patches.v1_no_triton:rejection_sample_of_logits

  - id: mrope
    symptom: >-
      Qwen-VL models spend several passes on each rotary embedding, and a batch of more than 65,535
      tokens dies with `grid should be less than 65536`.
    why: >-
      vLLM's kernel launches one program a token, and needs cos and sin gathered beforehand. The
      patch gathers inside one kernel, on a fixed grid, and keeps nothing between calls.
    upstream: https://github.com/vllm-project/vllm/blob/v0.26.0/vllm/model_executor/layers/rotary_embedding/mrope.py
    remove_when: The chip's native operator handles every layout of sections.
    notes: >-
      Contiguous sections [16, 24, 24] (Qwen2-VL, Qwen2.5-VL), and [8, 12, 12] from vllm-ascend 0.35,
      stay on the native npu_mrope. From vllm-ascend 0.18, the attention of Qwen3-VL, Qwen3-VL-MoE
      and Qwen3.5 uses a fused operator and bypasses the layer, so their call count stays 0; so does
      Ernie 4.5 VL, whose layer is its own. Under graph replay, only the capture is counted.
    needs: [triton]
    cann: ">=8.5.0"
    operation: mrope
    check: ascend_patches.checks.mrope:CHECK
    watches:
      - vllm.model_executor.layers.rotary_embedding.mrope:MRotaryEmbedding.forward_native
    targets:
      - target: vllm.model_executor.layers.rotary_embedding.mrope:MRotaryEmbedding.forward_cuda
        params: [self, positions, query, key, offsets]
        replace: ascend_patches.patches.mrope:forward
        role: traced
      - target: vllm.model_executor.layers.rotary_embedding.mrope:MRotaryEmbedding.forward_cpu
        params: [self, positions, query, key, offsets]
        replace: ascend_patches.patches.mrope:forward
        role: traced
      - target: vllm_ascend.ops.rotary_embedding:AscendMRotaryEmbedding.forward_oot
        vllm_ascend: "<0.35"
        params: [self, positions, query, key]
        replace: ascend_patches.patches.mrope:forward_oot
        role: traced
        optional: true
      - target: vllm_ascend.ops.rotary_embedding:AscendMRotaryEmbedding.forward_oot
        vllm_ascend: ">=0.35"
        params: [self, positions, query, key]
        replace: ascend_patches.patches.mrope:forward_oot_in_place
        role: traced
        optional: true
      - target: vllm.envs:compile_factors
        params: []
        wrap: ascend_patches.patches.mrope:compile_factors
        role: upkeep
