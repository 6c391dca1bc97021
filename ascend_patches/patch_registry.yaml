# Every patch, declared once. docs/adding-a-patch.md describes the keys.
format: 1

# To support a release whose targets did not change, widen these.
tested: {vllm: ">=0.13,<0.36", vllm_ascend: ">=0.13,<0.36"}

# Each fact about a release is stated here, once. Entries name it under `skip` or `when`.
conditions:
  v1_is_gone:
    vllm: ">=0.34"
    reason: "no such target: this release has no V1 sampler"
  ascend_v1_is_gone:
    vllm_ascend: ">=0.35"
    reason: "no such target: this vllm-ascend has no V1 sampler"
  v1_is_forced:
    vllm_ascend: ">=0.20,<0.25"
    reason: this vllm-ascend forces the V1 runner, so the V2 sampler never runs
  310p_has_only_v1:
    vllm_ascend: "<0.27"
    device: [310p]
    reason: on the 310P this vllm-ascend has only the V1 runner, so the V2 sampler never runs
  310p_has_its_own_v2:
    vllm_ascend: ">=0.27"
    device: [310p]
    reason: on the 310P this vllm-ascend has a V2 sampler of its own, so vLLM's never runs
  v2_has_no_states:
    vllm: "<0.17"
    reason: "no such target: this release's V2 sampler keeps no state for each option"
  engine_can_pause: {vllm: ">=0.17"}
  v2_states_take_tensors: {vllm: "<0.31"}
  v2_states_take_a_context: {vllm: ">=0.31"}
  # vllm-ascend 0.31 to 0.34 were never published, so their V1 sampler is unknown.
  ascend_v1_is_known: {vllm_ascend: "<0.31"}
  ascend_ignores_async_outputs: {vllm_ascend: "<0.19"}
  # Our kernels stay off an unknown chip, but the release's run there, and so need their fixes.
  release_runs_its_kernels: {device: [910b, 910c, "950", "960", unknown, cuda]}
  ascend_config_holds_vllms: {vllm_ascend: "<0.27"}
  v1_exists: {vllm: "<0.34"}
  v1_has_chosen_logprobs: {vllm: ">=0.20"}
  310p_v2_has_options: {vllm_ascend: ">=0.35", device: [310p]}
  # request_checks refuses what a release with one of these would ignore, or die of.
  v2_drafts_lack_min_p_and_bias: {vllm: "<0.25"}
  # vLLM means to refuse this, but asks before the words have their tokens.
  async_drafts_ignore_bad_words: {vllm: "<0.14"}
  v1_holds_no_thinking_budgets:
    vllm: "<0.21"
    reason: "no such target: this release's batch holds no thinking budgets"
  v2_has_no_bias: {vllm: "<0.15"}
  v2_has_no_chosen_logprobs: {vllm: "<0.26"}
  v2_has_no_thinking_budgets: {vllm: "<0.28"}
  v2_drafts_lack_chosen_ids: {vllm: ">=0.27,<0.34"}
  processor_checks_grammars: {vllm: "<0.17"}
  grammar_checks_take_the_model: {vllm: ">=0.24"}
  front_end_bounds_prompts: {vllm: ">=0.35"}
  client_errors_have_a_class: {vllm: ">=0.27"}
  ascend_v2_cannot_start: {vllm_ascend: "==0.18.*"}
  ascend_has_reduce_sample: {vllm_ascend: ">=0.20,<0.30"}
  stages_hold_requests_back: {vllm_ascend: ">=0.24"}
  async_stages_lose_tokens: {vllm_ascend: "<0.21"}
  async_stages_lose_tokens_on_310p: {vllm_ascend: ">=0.21,<0.23", device: [310p]}
  v2_cannot_share_the_lm_head:
    vllm_ascend: "<0.27"
    reason: "no such target: this V2 runner lacks the LM head's own tensor parallelism"
  310p_v2_is_only_greedy:
    when: [310p_has_its_own_v2]
    vllm_ascend: "<0.28"
    reason: on the 310P this vllm-ascend's V2 sampler is only greedy
  310p_v2_has_no_options: {when: [310p_has_its_own_v2], vllm_ascend: "<0.35"}
  # request_checks watches that sampler, so `drift` reports the release in which this may end.
  310p_v2_lacks_extras: {when: [310p_has_its_own_v2]}
  v2_has_min_tokens: {vllm_ascend: ">=0.15"}
  v2_noise_knows_drafts: {vllm: ">=0.29"}
  v2_has_entropy_verify: {vllm_ascend: ">=0.35"}
  v2_is_mature: {vllm: ">=0.25"}
  ascend_has_a_rank_kernel: {vllm_ascend: "<0.31"}
  # The releases between these two refuse logprob_token_ids with draft tokens.
  v2_drafts_ignore_chosen_ids: {vllm: ">=0.26,<0.27"}
  v2_drafts_score_chosen_ids: {vllm: ">=0.34"}

patches:
  - id: v1_step
    since: "0.2"
    effect: speed
    summary: sampling reads the logits once and never sorts them
    symptom: >-
      On the V1 runner, sampling takes a large share of a decode step, above all with top_k or
      top_p. On the 310P it also waits for noise from the host.
    why: >-
      The sampler copies, scales and sorts every logit, and draws noise for each. The patch reads
      the logits once, and then only the blocks that can hold a row's token.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/14138
    remove_when: No release with the V1 runner is in use.
    notes: >-
      A request with a seed keeps its tokens. One without gets other tokens than before, from the
      same distribution. docs/sampling-step.md lists the batches that go to the release's own step.
    operation: step
    needs: [ascend]
    skip: [v1_is_gone, ascend_v1_is_gone]
    watches:
      - vllm.v1.sample.sampler:Sampler.sample
      - vllm.v1.sample.sampler:Sampler.apply_logits_processors
      - vllm.v1.sample.rejection_sampler:RejectionSampler.apply_logits_processors
      - vllm.v1.sample.rejection_sampler:RejectionSampler.parse_output
    uses:
      - &step_warm_up
        - vllm.config.vllm:{_current_vllm_config, VllmConfig.model_config}
        - vllm.config.model:ModelConfig.{dtype, head_dtype}
      - vllm.v1.outputs:{SamplerOutput, SamplerOutput.sampled_token_ids, LogprobsTensors,
        LogprobsTensors.filter}
      - vllm.v1.worker.gpu_input_batch:InputBatch.{num_reqs, vocab_size, sampling_metadata,
        temperature, temperature_cpu, top_k_cpu, top_p_cpu, is_pooling_model, num_logprobs,
        req_id_to_index}
      - vllm.v1.sample.metadata:SamplingMetadata.{temperature, top_k, top_p, generators,
        all_greedy, all_random, repetition_penalties, frequency_penalties, presence_penalties,
        max_num_logprobs, logprob_token_ids, no_penalties, allowed_token_ids_mask,
        bad_words_token_ids, logitsprocs, thinking_budget_state_holder}
      - vllm.v1.sample.thinking_budget_state:ThinkingBudgetStateHolder._state
      - vllm.v1.sample.sampler:Sampler.{logprobs_mode, topk_topp_sampler}
      - vllm.v1.sample.rejection_sampler:RejectionSampler.sampler
      - vllm.v1.sample.logits_processor.state:LogitsProcessors.all
      - vllm.v1.sample.logits_processor.builtin:{MinPLogitsProcessor.min_p_count,
        MinPLogitsProcessor.min_p, MinPLogitsProcessor.min_p_cpu, LogitBiasLogitsProcessor.biases,
        MinTokensLogitsProcessor.min_toks, ThinkingTokenBudgetLogitsProcessor._state}
      - vllm.v1.spec_decode.metadata:SpecDecodeMetadata.{num_draft_tokens, draft_token_ids,
        cu_num_sampled_tokens, logits_indices, max_spec_len}
      - vllm_ascend.ascend_config:{get_ascend_config, AscendConfig.enable_reduce_sample,
        AscendConfig.enable_async_exponential, AscendConfig.rejection_sampler_config,
        RejectionSamplerConfig.enable_block_verify, RejectionSamplerConfig.enable_entropy_verify}
    targets:
      - target: vllm.v1.sample.sampler:Sampler.forward
        params: [self, logits, sampling_metadata, predict_bonus_token, logprobs_mode_override]
        wrap: ascend_patches.features.step.v1:forward
      - target: vllm.v1.worker.gpu_input_batch:InputBatch._make_sampling_metadata
        params: [self]
        wrap: ascend_patches.features.step.v1:make_sampling_metadata
        role: bookkeeping
        optional: true
      - target: vllm.v1.sample.rejection_sampler:RejectionSampler.forward
        params: [self, metadata, draft_probs, logits, sampling_metadata]
        wrap: ascend_patches.features.step.v1:forward_with_drafts
        optional: true
      - target: vllm_ascend.sample.rejection_sampler:AscendRejectionSampler.forward
        vllm_ascend: ">=0.20"
        params: [self, metadata, draft_probs, logits, sampling_metadata]
        wrap: ascend_patches.features.step.v1:forward_with_drafts
        optional: true

  - id: v2_step
    since: "0.2"
    effect: speed
    summary: sampling reads the logits once and never sorts them
    symptom: >-
      On the V2 runner, sampling takes a large share of a decode step, above all with top_k or
      top_p.
    why: >-
      The sampler copies, scales and sorts every logit, and draws over all of them. The patch reads
      the logits once, and then only the blocks that can hold a row's token.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/14138
    remove_when: vllm-ascend's V2 sampler filters and draws without a pass over fp32 logits.
    notes: >-
      A request with a seed keeps its tokens. One without gets other tokens than before, from the
      same distribution. docs/sampling-step.md lists the batches that go to the release's own step.
    operation: step
    needs: [ascend]
    after: [v2_seeded_drafts]  # so that only the seeded requests go there
    skip:
      - v1_is_forced
      - 310p_has_only_v1
      - 310p_has_its_own_v2
      - vllm: "<0.25"
        reason: this release's V2 sampler is an early one, which the step does not cover
    watches:
      - vllm.v1.worker.gpu.sample.sampler:Sampler.sample
      - vllm.v1.worker.gpu.sample.sampler:Sampler.apply_sampling_params
    uses:
      - *step_warm_up
      - vllm.config.vllm:VllmConfig.parallel_config
      - vllm.config.parallel:ParallelConfig.enable_batch_sharded_sampling
      - vllm.v1.outputs:LogprobsTensors
      - vllm.v1.worker.gpu.sample.output:{SamplerOutput, SamplerOutput.sampled_token_ids,
        SamplerOutput.num_sampled}
      - vllm.v1.worker.gpu.sample.sampler:Sampler
      - vllm.v1.worker.gpu.sample.gumbel:gumbel_sample
      - &entropy_rule
        - vllm_ascend.ascend_config:{_ASCEND_CONFIG, AscendConfig.rejection_sampler_config,
          RejectionSamplerConfig.enable_entropy_verify}
      - vllm.v1.worker.gpu.metrics.logits:get_num_nans
      - vllm.v1.worker.gpu.input_batch:get_num_sampled_and_rejected
      - vllm.v1.worker.gpu.input_batch:InputBatch.{num_reqs, idx_mapping, idx_mapping_np,
        expanded_idx_mapping, expanded_local_pos, cu_num_logits, cu_num_logits_np, logits_indices,
        input_ids, positions, seq_lens, seq_lens_cpu_upper_bound}
      - vllm.v1.worker.gpu.states:RequestState.{total_len, prefill_len}
      - vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor.{gpu, np}
      - vllm.v1.worker.gpu.sample.sampler:Sampler.{req_states, sampling_states, logprobs_mode,
        compute_nans, logits_processors, logit_bias_state, penalties_state, bad_words_state,
        thinking_budget_state, logprob_token_ids_state}
      - vllm.v1.worker.gpu.sample.states:SamplingStates.{vocab_size, temperature, top_k, top_p,
        min_p, seeds, seeds_set, num_logprobs, max_num_logprobs, apply_temperature, apply_min_p,
        apply_top_k_top_p}
      - vllm.v1.worker.gpu.sample.logit_bias:LogitBiasState.use_logit_bias
      - vllm.v1.worker.gpu.sample.penalties:PenaltiesState.{use_penalty, repetition_penalty,
        frequency_penalty, presence_penalty, prompt_bin_mask, output_bin_counts}
      - vllm.v1.worker.gpu.sample.bad_words:BadWordsState.num_bad_words
      - vllm.v1.worker.gpu.sample.thinking_budget:ThinkingBudgetState.{enabled, use_thinking_budget}
      - vllm.v1.worker.gpu.sample.logprob:LogprobTokenIdsState.num_token_ids
      - vllm.v1.worker.gpu.spec_decode.rejection_sampler:gather_draft_sampled
      - vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler.{sampler,
        num_speculative_steps}
    targets:
      - target: vllm.v1.worker.gpu.sample.sampler:Sampler.__call__
        params: [self, logits, input_batch]
        wrap: ascend_patches.features.step.v2:call
      - target: vllm.v1.worker.gpu.sample.sampler:Sampler.__init__
        params: [self, ...]
        wrap: ascend_patches.features.step.v2:init
        role: bookkeeping
      - target: vllm.v1.worker.gpu.sample.sampler:Sampler.add_request
        params: [self, req_idx, ...]
        wrap: ascend_patches.features.step.v2:add_request
        role: bookkeeping
      - target: vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler.__call__
        vllm: "!=0.32.*,!=0.33.*"  # these also pass which draft tokens are invalid
        params: [self, logits, input_batch, draft_logits]
        wrap: ascend_patches.features.step.v2:call_with_drafts
        optional: true
      - target: vllm.v1.worker.gpu.model_runner:GPUModelRunner._dummy_sampler_run
        params: [self, ...]
        wrap: ascend_patches.features.step.v2:rehearse
        role: bookkeeping
        optional: true
      - target: vllm.v1.worker.gpu.warmup:warmup_kernels
        params: [model_runner, ...]
        wrap: ascend_patches.features.step.v2:rehearse
        role: bookkeeping
        optional: true

  - id: v2_step_310p
    since: "0.2"
    effect: speed
    summary: sampling reads the logits once and never sorts them
    symptom: >-
      On the 310P's V2 runner, sampling takes a large share of a decode step, above all with top_k,
      top_p or draft tokens.
    why: >-
      The sampler copies, scales and sorts every logit, draws noise for each, and waits for the device
      on the way. The patch finds a row's few candidates, and draws with one random number.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.35.0rc1/vllm_ascend/_310p/worker/v2/sampler.py
    remove_when: The 310P's V2 sampler filters and draws without a pass over fp32 logits.
    notes: >-
      A request with a seed keeps its tokens. One without gets other tokens than before, from the
      same distribution. docs/sampling-step.md lists the batches that go to the release's own step.
    operation: step
    device: [310p]
    needs: [vllm_ascend]
    skip:
      - vllm_ascend: "<0.35"
        reason: this vllm-ascend's V2 sampler for the 310P is missing or early; v1_step serves V1
    watches:
      - vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler._apply_postprocess
      - vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.apply_sampling_params
      - vllm_ascend._310p.worker.v2.sample.temperature:apply_temperature
      - vllm_ascend._310p.worker.v2.sample.min_p:apply_min_p
    uses:
      - *step_warm_up
      - vllm.v1.outputs:LogprobsTensors
      - vllm.v1.worker.gpu.sample.output:{SamplerOutput, SamplerOutput.sampled_token_ids,
        SamplerOutput.num_sampled}
      - vllm.v1.worker.gpu.input_batch:InputBatch.{num_reqs, idx_mapping_np, expanded_idx_mapping,
        expanded_local_pos, cu_num_logits_np, logits_indices, input_ids, seq_lens}
      - vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor.gpu
      - vllm.v1.worker.gpu.sample.states:SamplingStates.{temperature, min_p}
      - vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler.sampler
      - vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.{vocab_size, sampling_states,
        _temperature_np, _top_k_np, _top_p_np, _min_p_np, _seeds_set, _use_allowed, _use_logit_bias,
        _num_logprobs, _batch_max_num_logprobs, _batch_needs_logits_processing, device,
        needs_cpu_token_history}
    targets:
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.__call__
        params: [self, logits, input_batch]
        wrap: ascend_patches.features.step.v2_310p:call
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.__init__
        params: [self, ...]
        wrap: ascend_patches.features.step.v2_310p:init
        role: bookkeeping
      - target: vllm_ascend._310p.worker.v2.rejection_sampler:RejectionSampler310V2.__call__
        params: [self, logits, input_batch, draft_logits]
        wrap: ascend_patches.features.step.v2_310p:call_with_drafts
        optional: true

  - id: v1_grammar_mask
    since: "0.2"
    effect: speed
    summary: structured output does not copy logits to the host
    symptom: >-
      On the V1 runner, one request with structured output makes every step of its batch slow.
    why: >-
      vllm-ascend copies all logits to the host, masks them there and copies them back. The patch
      sends the mask's bits to the device instead, and does not wait for it.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/10858
    remove_when: vllm-ascend's V1 runner masks on the device, or is no longer in use.
    needs: [vllm_ascend]
    when: [ascend_v1_is_known]
    skip: [v1_is_gone, ascend_v1_is_gone]
    watches: [vllm.v1.structured_output.utils:apply_grammar_bitmask]
    uses:
      - vllm.v1.worker.gpu_model_runner:GPUModelRunner.{execute_model_state, input_batch}
      - vllm_ascend.worker.model_runner_v1:ExecuteModelState.{scheduler_output, logits}
      - vllm.v1.worker.gpu_input_batch:InputBatch.req_ids
      - vllm.v1.core.sched.output:{SchedulerOutput.scheduled_spec_decode_tokens,
        GrammarOutput.structured_output_request_ids, GrammarOutput.grammar_bitmask}
    targets:
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner.sample_tokens
        params: [self, grammar_output]
        wrap: ascend_patches.features.structured_output.mask:sample_tokens

  - id: v2_libdevice
    effect: crash
    summary: counting NaNs in logits works
    errors:
      - "libdevice.isnan && CompilationError"
    symptom: >-
      With VLLM_COMPUTE_NANS_IN_LOGITS=1, the V2 runner dies with a Triton `CompilationError` in
      `_num_nans_kernel`, at `libdevice.isnan`.
    why: >-
      vLLM takes `libdevice` from torch inductor, which is CUDA's. The patch binds that name to
      CANN's, and counts in torch.
    upstream: https://github.com/vllm-project/vllm/blob/v0.26.0/vllm/v1/worker/gpu/metrics/logits.py
    remove_when: vLLM picks libdevice by platform, or vllm-ascend 0.26 is the oldest in use.
    skip:
      - v1_is_forced
      - 310p_has_only_v1
      - 310p_has_its_own_v2
      - vllm_ascend: ">=0.26"
        reason: this vllm-ascend has fixed the NaN count itself
    targets:
      - target: vllm.v1.worker.gpu.metrics.logits:get_num_nans
        params: [logits]
        replace: ascend_patches.features.nan_count.v2:get_num_nans
      - target: vllm.v1.worker.gpu.metrics.logits:libdevice
        needs: [cann_libdevice]
        value: ascend_patches.features.nan_count.v2:libdevice

  - id: v2_penalties
    effect: crash
    summary: large batches with penalties run, and faster
    options: [repetition_penalty, frequency_penalty, presence_penalty]
    errors:
      - "grid should be less than 65536 && worker/*/sample/penalties.py"
      - "coreDim is invalid && operator name is _penalties_kernel"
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
    operation: v2_penalties
    skip: [v2_has_no_states, v1_is_forced, 310p_has_only_v1, 310p_has_its_own_v2]
    watches:
      - vllm.v1.worker.gpu.sample.penalties:_penalties_kernel
      - vllm.v1.worker.gpu.input_batch:_post_update_kernel
    uses:
      - &v2_warm_up
        - vllm.v1.worker.gpu.states:RequestState.{total_len, vocab_size}
        - vllm.v1.worker.gpu.buffer_utils:StagedWriteTensor.gpu
        - vllm.config.vllm:{_current_vllm_config, VllmConfig.model_config}
        - vllm.config.model:ModelConfig.dtype
      - &v2_history
        - vllm.v1.worker.gpu.states:RequestState.{all_token_ids, prompt_len}
        - vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor.{gpu, np}
        - vllm.v1.worker.gpu.sample.logits_processor.interface:LogitsContext.{idx_mapping_np,
          expanded_idx_mapping, expanded_local_pos, input_ids}
      - vllm.v1.worker.gpu.sample.penalties:PenaltiesState.{req_states, use_penalty,
        repetition_penalty, frequency_penalty, presence_penalty, prompt_bin_mask, output_bin_counts,
        _new_penalties_reqs}
    targets:
      - target: vllm.v1.worker.gpu.sample.penalties:PenaltiesState.__init__
        params: [self, ...]
        wrap: ascend_patches.features.penalties.v2:init
        role: bookkeeping
      - target: vllm.v1.worker.gpu.sample.penalties:PenaltiesState.add_request
        params: [self, req_idx, sampling_params]
        wrap: ascend_patches.features.penalties.v2:add_request
        role: bookkeeping
      - target: vllm.v1.worker.gpu.sample.penalties:PenaltiesState.apply_staged_writes
        params: [self]
        wrap: ascend_patches.features.penalties.v2:apply_staged_writes
        role: bookkeeping
      - target: vllm.v1.worker.gpu.sample.penalties:PenaltiesState.apply_penalties
        vllm: "<0.22"
        params: [self, logits, expanded_idx_mapping, idx_mapping_np, input_ids, expanded_local_pos,
                 num_speculative_tokens]
        replace: ascend_patches.features.penalties.v2:apply_penalties
      - target: vllm.v1.worker.gpu.sample.penalties:PenaltiesState.apply_penalties
        vllm: ">=0.22"
        when: [v2_states_take_tensors]
        params: [self, logits, expanded_idx_mapping, idx_mapping_np, input_ids, expanded_local_pos]
        replace: ascend_patches.features.penalties.v2:apply_penalties
      - target: vllm.v1.worker.gpu.sample.penalties:PenaltiesState.apply
        when: [v2_states_take_a_context]
        params: [self, logits, ctx]
        replace: ascend_patches.features.penalties.v2:apply

  - id: v2_bad_words
    effect: output
    summary: bad words hold with draft tokens; large batches run
    options: [bad_words]
    errors:
      - "grid should be less than 65536 && worker/*/sample/bad_words.py"
      - "coreDim is invalid && operator name is _bad_words_kernel"
    symptom: >-
      On the V2 runner, bad words appear in the output under speculative decoding, and 512 rows of
      128 words die at launch with `grid should be less than 65536` or `coreDim is invalid`.
    why: >-
      vLLM launches one program for each word of each row, and before 0.28 reads the drafts one
      position early. The patch compares all of a request's words at once, on a fixed grid.
    upstream: https://github.com/vllm-project/vllm/blob/v0.26.0/vllm/v1/worker/gpu/sample/bad_words.py
    remove_when: vLLM 0.28 is the oldest in use, and its grid is bounded.
    notes: >-
      vllm-ascend fixes the grid and the offset itself from 0.26, but walks the words one by one.
    operation: v2_bad_words
    skip: [v2_has_no_states, v1_is_forced, 310p_has_only_v1, 310p_has_its_own_v2]
    watches: [vllm.v1.worker.gpu.sample.bad_words:_bad_words_kernel]
    uses:
      - *v2_warm_up
      - *v2_history
      - vllm.v1.worker.gpu.sample.bad_words:BadWordsState.{req_states, num_bad_words,
        bad_word_token_ids, bad_word_offsets}
      - vllm.sampling_params:SamplingParams.bad_words_token_ids
    targets:
      - target: vllm.v1.worker.gpu.sample.bad_words:BadWordsState.__init__
        params: [self, ...]
        wrap: ascend_patches.features.bad_words.v2:init
        role: bookkeeping
      - target: vllm.v1.worker.gpu.sample.bad_words:BadWordsState.add_request
        params: [self, req_idx, sampling_params]
        wrap: ascend_patches.features.bad_words.v2:add_request
        role: bookkeeping
      - target: vllm.v1.worker.gpu.sample.bad_words:BadWordsState.apply_staged_writes
        params: [self]
        wrap: ascend_patches.features.bad_words.v2:apply_staged_writes
        role: bookkeeping
      - target: vllm.v1.worker.gpu.sample.bad_words:BadWordsState.apply_bad_words
        when: [v2_states_take_tensors]
        params: [self, logits, expanded_idx_mapping, idx_mapping_np, input_ids, expanded_local_pos]
        replace: ascend_patches.features.bad_words.v2:apply_bad_words
      - target: vllm.v1.worker.gpu.sample.bad_words:BadWordsState.apply
        when: [v2_states_take_a_context]
        params: [self, logits, ctx]
        replace: ascend_patches.features.bad_words.v2:apply

  - id: v1_penalties
    effect: speed
    summary: penalties stay fast as outputs grow
    errors:
      - "Cannot find option named 'Ascend310P && /sampler.py*in apply_penalties"
      - "Device properties not initialized && /sampler.py*in apply_penalties"
      - "grid should be less than 65536 && /sampler.py*in apply_penalties"
      - "no attribute 'apply_repetition_penalties_'"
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
    operation: v1_penalties
    skip: [v1_is_gone]
    watches:
      - vllm.v1.sample.sampler:Sampler.apply_logits_processors
      - vllm.model_executor.layers.utils:apply_penalties
    uses:
      - &v1_strengths vllm.v1.sample.metadata:SamplingMetadata.{no_penalties, prompt_token_ids,
        repetition_penalties, frequency_penalties, presence_penalties, logitsprocs}
    targets:
      - target: vllm.v1.sample.sampler:Sampler.apply_penalties
        params: [logits, sampling_metadata, output_token_ids]
        replace: ascend_patches.features.penalties.v1:apply_penalties
      - target: vllm_ascend.sample.sampler:AscendSampler.apply_penalties
        vllm_ascend: ">=0.18"
        params: [logits, sampling_metadata, output_token_ids]
        replace: ascend_patches.features.penalties.v1:apply_penalties
        optional: true
      - &warm_v1_penalties
        target: vllm.v1.sample.sampler:Sampler.__init__
        params: [self, ...]
        wrap: ascend_patches.features.penalties.v1:sampler_init
        role: bookkeeping
        uses:
          - vllm.platforms:current_platform
          - vllm.platforms.interface:Platform.device_type
      - &note_prompts
        target: vllm.v1.worker.gpu_input_batch:InputBatch._make_sampling_metadata
        params: [self]
        wrap: ascend_patches.features.penalties.v1:make_sampling_metadata
        role: bookkeeping
        optional: true
      - &join_all_drafts
        target: vllm.v1.sample.sampler:Sampler._combine_outputs_with_spec_tokens
        params: [output_token_ids, spec_token_ids]
        replace: ascend_patches.features.history.v1:join_all_drafts
        role: bookkeeping
        optional: true
      - &watch_outputs
        target: vllm.v1.worker.gpu_input_batch:InputBatch.add_request
        params: [self, request]
        wrap: ascend_patches.features.history.v1:add_request
        role: bookkeeping
        optional: true
        uses:
          - vllm.v1.worker.gpu_input_batch:CachedRequestState.{sampling_params, prompt_token_ids,
            output_token_ids}
          - vllm.sampling_params:SamplingParams.{repetition_penalty, frequency_penalty,
            presence_penalty}
      - &note_shard
        target: vllm.model_executor.layers.logits_processor:LogitsProcessor.forward
        params: [self, lm_head, ...]
        wrap: ascend_patches.features.history.v1:note_shard
        role: traced
        optional: true
        uses:
          - vllm.model_executor.layers.logits_processor:LogitsProcessor.org_vocab_size
          - vllm.model_executor.layers.vocab_parallel_embedding:{VocabParallelEmbedding.shard_indices,
            VocabParallelEmbeddingShardIndices.org_vocab_start_index}

  - id: v1_rejection_penalties
    effect: output
    summary: draft tokens get their own penalties, and faster
    options: [repetition_penalty, frequency_penalty, presence_penalty]
    errors:
      - "The size of tensor a (*) must match the size && /rejection_sampler.py*in apply_penalties"
      - "Cannot find option named 'Ascend310P && /rejection_sampler.py*in apply_penalties"
      - "Device properties not initialized && /rejection_sampler.py*in apply_penalties"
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
    operation: v1_penalties
    skip: [v1_is_gone]
    watches: [vllm.v1.sample.rejection_sampler:RejectionSampler.apply_logits_processors]
    uses:
      - *v1_strengths
      - vllm.v1.spec_decode.metadata:SpecDecodeMetadata.num_draft_tokens
    targets:
      - target: vllm.v1.sample.rejection_sampler:RejectionSampler.apply_penalties
        params: [logits, sampling_metadata, metadata, repeat_indices, output_token_ids]
        replace: ascend_patches.features.penalties.v1:apply_to_drafts
      - target: vllm_ascend.sample.rejection_sampler:AscendRejectionSampler.apply_penalties
        vllm_ascend: ">=0.20"
        params: [logits, sampling_metadata, metadata, repeat_indices, output_token_ids]
        replace: ascend_patches.features.penalties.v1:apply_to_drafts
        optional: true
      - &join_each_draft
        target: vllm.v1.sample.rejection_sampler:RejectionSampler._combine_outputs_with_spec_tokens
        params: [output_token_ids, spec_token_ids]
        replace: ascend_patches.features.history.v1:join_each_draft
        role: bookkeeping
        optional: true
      - *warm_v1_penalties
      - *note_prompts
      - *watch_outputs
      - *note_shard

  - id: v1_bad_words
    effect: output
    summary: bad words stay with their request, and are faster
    options: [bad_words]
    symptom: >-
      On the V1 runner, steps with bad words are slow. On vLLM 0.13 with speculative decoding, one
      request's words are banned in another's output and appear in its own.
    why: >-
      vLLM checks each word in turn and makes one device write for each ban. The patch looks words
      up by the last token, and makes one write a step.
    upstream: https://github.com/vllm-project/vllm/blob/v0.26.0/vllm/v1/sample/ops/bad_words.py
    remove_when: No release with the V1 runner is in use.
    skip: [v1_is_gone]
    targets:
      - target: vllm.v1.sample.ops.bad_words:apply_bad_words
        params: [logits, bad_words_token_ids, past_tokens_ids]
        replace: ascend_patches.features.bad_words.v1:apply_bad_words
      - target: vllm.v1.sample.ops.bad_words:apply_bad_words_with_drafts
        params: [logits, bad_words_token_ids, past_tokens_ids, num_draft_tokens]
        replace: ascend_patches.features.bad_words.v1:apply_bad_words_with_drafts
      - *join_all_drafts
      - *join_each_draft
      - *watch_outputs
      - *note_shard

  - id: v1_async_history
    effect: output
    summary: penalties and bad words work with async scheduling
    symptom: >-
      With async scheduling, penalties and bad words silently ignore what was generated
      (vllm-ascend up to 0.18), or ignore the drafts of MTP and EAGLE (every release). Custom logits
      processors see -1 in place of the output.
    why: >-
      Async scheduling leaves -1 in place of tokens that are still on the device. vLLM's runner
      fills them in before it samples; vllm-ascend's, which overrides those methods, does not.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/7769
    remove_when: vllm-ascend's V1 runner fills in both, or is no longer in use.
    notes: >-
      A batch with penalties or bad words waits for the last step's tokens, as it does in vLLM.
      vLLM 0.13 itself refuses penalties and bad words with both async scheduling and drafts.
      Outputs are still filled in after `disable`, since `enable` could not fill the gaps.
    needs: [vllm_ascend]
    skip: [v1_is_gone]
    watches: [vllm.v1.worker.gpu_input_batch:InputBatch.update_async_output_token_ids]
    uses:
      - vllm.v1.worker.gpu_input_batch:InputBatch.{logitsprocs, req_output_token_ids}
      - vllm.v1.sample.logits_processor.state:LogitsProcessors.all
      - vllm.v1.worker.gpu_model_runner:GPUModelRunner.{input_batch, use_async_scheduling,
        _draft_token_req_ids, _get_draft_token_ids_cpu}
      - vllm.v1.worker.gpu_model_runner:AsyncGPUModelRunnerOutput.{async_copy_ready_event,
        sampled_token_ids_cpu}
      - vllm.v1.worker.gpu_input_batch:InputBatch.{req_ids, sampling_metadata,
        set_async_sampled_token_ids}
      - vllm.v1.sample.metadata:SamplingMetadata.{output_token_ids, spec_token_ids}
      - vllm.v1.spec_decode.metadata:SpecDecodeMetadata.{draft_token_ids, num_draft_tokens}
    after: [v1_grammar_mask]  # either order works
    targets:
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner.sample_tokens
        when: [ascend_ignores_async_outputs]
        params: [self, grammar_output]
        wrap: ascend_patches.features.history.async_scheduling:keep_sampled_tokens
        role: bookkeeping
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner._sample
        when: [ascend_ignores_async_outputs]
        params: [self, logits, spec_decode_metadata]
        wrap: ascend_patches.features.history.async_scheduling:fill_outputs
        role: bookkeeping
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner._sample
        vllm_ascend: ">=0.14"
        params: [self, logits, spec_decode_metadata]
        wrap: ascend_patches.features.history.async_scheduling:fill_drafts
      - target: vllm.v1.worker.gpu_input_batch:InputBatch._make_sampling_metadata
        params: [self]
        wrap: ascend_patches.features.history.async_scheduling:list_outputs
        role: bookkeeping
        optional: true

  - id: v1_no_triton
    effect: crash
    summary: speculative decoding runs without Triton
    errors:
      - "Cannot find option named 'Ascend310P && sample/rejection_sampler.py"
      - "Device properties not initialized && sample/rejection_sampler.py"
      - "Cannot find option named 'Ascend310P && in triton_mrope"
      - "Cannot find option named 'Ascend310P && in prepare_inputs_padded"
      - "Cannot find option named 'Ascend310P && warmup/kernel_warmup.py"
    symptom: >-
      On a 310P with Triton installed, speculative decoding kills the server with
      `MLIRCompilationError` or `Cannot find option named 'Ascend310P3'`, in `expand_kernel`, a
      rejection kernel or EAGLE's `prepare_inputs_padded_kernel`. On vllm-ascend 0.13, so does
      Qwen3-VL, in `_triton_mrope_forward`. From 0.26, the kernels' warm-up stops the start.
    why: >-
      The rejection sampler launches Triton whenever Triton imports. The patch sends vllm-ascend's
      down its own torch paths, and gives vLLM's, which has none, ours.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/15161
    remove_when: vllm-ascend asks the chip, not the import, whether Triton runs.
    needs: [ascend]
    without: [triton]
    skip: [v1_is_gone]
    uses:
      - vllm.v1.sample.metadata:SamplingMetadata.{all_greedy, generators, temperature}
      - vllm.v1.sample.rejection_sampler:generate_uniform_probs
    targets:
      - target: vllm_ascend.sample.rejection_sampler:HAS_TRITON
        value: ascend_patches.features.drafts.no_triton:no_triton
      - target: vllm_ascend.spec_decode.eagle_proposer:HAS_TRITON
        vllm_ascend: "<0.20"
        value: ascend_patches.features.drafts.no_triton:no_triton
        optional: true
      - target: vllm_ascend.spec_decode.llm_base_proposer:HAS_TRITON
        vllm_ascend: ">=0.20"
        value: ascend_patches.features.drafts.no_triton:no_triton
        optional: true
      - target: vllm_ascend.model_executor.warmup.kernel_warmup:HAS_TRITON
        vllm_ascend: ">=0.26"
        value: ascend_patches.features.drafts.no_triton:no_triton
        optional: true
      - target: vllm_ascend.ops.rotary_embedding:HAS_TRITON
        vllm_ascend: "<0.14"
        value: ascend_patches.features.drafts.no_triton:no_triton
        optional: true
      - target: vllm_ascend.sample.rejection_sampler:rejection_sample
        params: [draft_token_ids, ...]
        wrap: ascend_patches.features.drafts.no_triton:unchanged
      - target: vllm.v1.sample.ops.topk_topp_sampler:HAS_TRITON
        vllm: ">=0.17"
        value: ascend_patches.features.drafts.no_triton:no_triton
      - target: vllm.v1.sample.rejection_sampler:expand_batch_to_tokens
        without: [vllm_ascend]
        params: [x, cu_num_tokens, num_tokens, replace_from, replace_to]
        replace: ascend_patches.features.drafts.no_triton:expand_batch_to_tokens
        role: bookkeeping
      - target: vllm.v1.sample.rejection_sampler:rejection_sample
        vllm: "<0.16"
        without: [vllm_ascend]
        params: [draft_token_ids, num_draft_tokens, max_spec_len, cu_num_draft_tokens, draft_probs,
                 target_probs, bonus_token_ids, sampling_metadata]
        replace: ascend_patches.features.drafts.no_triton:rejection_sample
      - target: vllm.v1.sample.rejection_sampler:rejection_sample
        vllm: ">=0.16"
        without: [vllm_ascend]
        params: [draft_token_ids, num_draft_tokens, max_spec_len, cu_num_draft_tokens, draft_probs,
                 target_logits, bonus_token_ids, sampling_metadata, ...]
        replace: ascend_patches.features.drafts.no_triton:rejection_sample_of_logits

  - id: mrope
    effect: speed
    summary: faster rotary embedding for Qwen-VL models
    errors:
      - "grid should be less than 65536 && in triton_mrope"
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
      Ernie 4.5 VL, whose layer is its own. Under graph replay, only the capture is counted. The
      310P keeps the layer that vllm-ascend gives it, which launches no Triton.
    restart: The model's graph is compiled and captured with it.
    needs: [triton]
    cann: ">=8.5.0"
    operation: mrope
    watches:
      - vllm.model_executor.layers.rotary_embedding.mrope:MRotaryEmbedding.forward_native
    uses:
      - vllm.model_executor.layers.rotary_embedding.mrope:MRotaryEmbedding.{mrope_section,
        mrope_interleaved, is_neox_style, head_size, cos_sin_cache, _match_cos_sin_cache_dtype}
    targets:
      - target: vllm.model_executor.layers.rotary_embedding.mrope:MRotaryEmbedding.forward_cuda
        params: [self, positions, query, key, offsets]
        replace: ascend_patches.features.mrope.layer:forward
        role: traced
      - target: vllm.model_executor.layers.rotary_embedding.mrope:MRotaryEmbedding.forward_cpu
        params: [self, positions, query, key, offsets]
        replace: ascend_patches.features.mrope.layer:forward
        role: traced
      - target: vllm_ascend.ops.rotary_embedding:AscendMRotaryEmbedding.forward_oot
        vllm_ascend: "<0.35"
        params: [self, positions, query, key]
        replace: ascend_patches.features.mrope.layer:forward_oot
        role: traced
        optional: true
      - target: vllm_ascend.ops.rotary_embedding:AscendMRotaryEmbedding.forward_oot
        vllm_ascend: ">=0.35"
        params: [self, positions, query, key]
        replace: ascend_patches.features.mrope.layer:forward_oot_in_place
        role: traced
        optional: true
      - target: vllm.envs:compile_factors
        params: []
        wrap: ascend_patches.features.mrope.layer:compile_factors
        role: traced

  - id: launch_grid
    effect: crash
    summary: large and empty batches launch
    errors:
      - "grid should be less than 65536"
      - "value * for parameter coreDim is invalid"
      - "coreDim=* can't be greater than UINT16_MAX"
    symptom: >-
      A large batch dies at launch with `grid should be less than 65536` or `value N for parameter
      coreDim is invalid`: on the V2 runner, from 440 rows of a 151,936 vocabulary in
      `_gumbel_sample_kernel` or `_resample_kernel`. An empty launch dies with `value 0 for
      parameter coreDim is invalid`.
    why: >-
      Ascend starts 1 to 65,535 programs a launch, and many kernels ask for one a block of each
      row. The patch skips an empty launch, and runs a larger one in parts, through a copy of the
      kernel that is told where each part begins.
    upstream: https://github.com/triton-lang/triton-ascend/issues/984
    remove_when: triton-ascend takes any grid, without TRITON_ALL_BLOCKS_PARALLEL.
    notes: >-
      It covers every Triton kernel of the process, and its calls count only the launches that it
      fixed. The copy compiles at the first launch that needs it. A launch is left for the chip to
      refuse if a device function asks for `program_id`, or if a tensor has 2^31 elements (14,135
      rows of a 151,936 vocabulary), where a kernel's 32-bit offsets would wrap.
    needs: [grid_limit]
    uses:
      - triton.runtime.jit:JITFunction.{arg_names, fn, params}
      - triton.runtime.jit:KernelParam.{is_constexpr, name}
    targets:
      - target: triton.runtime.jit:JITFunction.run
        params: [self, "*args", grid, warmup, "**kwargs"]
        wrap: ascend_patches.features.launch_grid.jit:run
        role: traced

  - id: v1_noise_stream
    effect: output
    summary: no garbled output under load
    options: [temperature]
    symptom: >-
      On the V1 runner, output is now and then garbled at a temperature above 0, under load, with
      no error. Greedy requests are never affected.
    why: >-
      `random_sample` makes its noise on a side stream and frees it while the main stream has yet
      to read it, so the next draw can overwrite it. The patch makes the side stream wait.
    upstream: https://github.com/vllm-project/vllm-ascend/pull/13673
    remove_when: vllm-ascend 0.26 is the oldest in use, and its 310P sampler records the stream too.
    notes: >-
      The race needs a chip. The tests show, on a model of the allocator, that the memory is reused
      before the read is ordered, and that the wait orders it. On the 310P it applies up to 0.30.
    needs: [vllm_ascend]
    when: [ascend_v1_is_known]
    skip:
      - ascend_v1_is_gone
      - vllm_ascend: ">=0.26"
        device: [910b, 910c, "950", "960", unknown]
        reason: this vllm-ascend records the stream itself
    uses:
      - vllm_ascend.utils:global_stream
    targets:
      - target: vllm_ascend.sample.sampler:random_sample
        params: [probs, generators]
        wrap: ascend_patches.features.seeds.noise_stream:random_sample
      - target: vllm_ascend._310p.sample.sampler:_random_sample_310p
        vllm_ascend: ">=0.18"
        optional: true
        params: [probs, generators]
        wrap: ascend_patches.features.seeds.noise_stream:random_sample

  - id: v1_top_k_top_p
    effect: output
    summary: top-p with top-k keeps the right tokens
    options: ["top_k && top_p"]
    symptom: >-
      On the V1 runner, a request with both top_k and top_p gets tokens that vLLM on a GPU never
      draws, with no error.
    why: >-
      vllm-ascend's torch filter measures top-p on the whole vocabulary. vLLM, and the chip's own
      operator, measure it on the tokens that top-k kept.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.26.0rc1/vllm_ascend/sample/sampler.py
    remove_when: vllm-ascend's torch filter renormalises after top-k.
    notes: >-
      From 0.14 to 0.25 the 910B and 910C use the chip's operator, which is right, and never call
      this patch. From 0.27 to 0.30 the V2 runner uses the same filter, and is fixed with it.
    needs: [vllm_ascend]
    when: [ascend_v1_is_known]
    skip: [ascend_v1_is_gone]
    uses:
      - vllm_ascend.ascend_config:{get_ascend_config, AscendConfig.enable_reduce_sample}
    unused:
      - vllm_ascend: ">=0.14,<0.26"
        device: [910b, 910c]
        reason: this vllm-ascend filters with the chip's own operator
    targets:
      - target: vllm_ascend.sample.sampler:apply_top_k_top_p
        vllm_ascend: "<0.14"
        params: [logits, k, p]
        replace: ascend_patches.features.filters.top_k_top_p_v1:apply_top_k_top_p
      - target: vllm_ascend.sample.sampler:_apply_top_k_top_p_pytorch
        vllm_ascend: ">=0.14"
        params: [logits, k, p, ...]
        replace: ascend_patches.features.filters.top_k_top_p_v1:apply_top_k_top_p

  - id: v1_draft_acceptance
    effect: output
    summary: draft tokens are accepted at the right rate
    options: [temperature]
    symptom: >-
      With num_speculative_tokens of 3 or more and a temperature above 0, drafts are accepted too
      often and answers get worse, with no error.
    why: >-
      vllm-ascend then verifies the drafts as a block, by a rule that does not preserve the target
      distribution. The patch sends them to its token-by-token test.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/7807
    remove_when: vllm-ascend 0.18 is the oldest in use.
    notes: The acceptance rate falls, to what the model really agrees with.
    needs: [vllm_ascend]
    skip:
      - vllm_ascend: ">=0.18"
        reason: this vllm-ascend does not verify drafts as a block unless it is told to
    uses:
      - vllm_ascend.sample.rejection_sampler:{rejection_random_sample_kernel,
        rejection_random_sample_pytorch}
    targets:
      - target: vllm_ascend.sample.rejection_sampler:rejection_random_sample_block_verify_kernel
        value: ascend_patches.features.drafts.v1:TokenwiseKernel
      - target: vllm_ascend.sample.rejection_sampler:rejection_random_sample_block_verify_pytorch
        params: [output_token_ids, cu_num_draft_tokens, draft_token_ids, draft_probs, target_probs,
                 bonus_token_ids, recovered_token_ids, uniform_probs, is_greedy, max_spec_len,
                 vocab_size, IS_NGRAM]
        replace: ascend_patches.features.drafts.v1:tokenwise_torch

  - id: v1_seeded_recovery
    effect: output
    summary: a seed gives the same tokens in any batch
    options: [seed]
    symptom: >-
      Under speculative decoding, a request with a seed gives other tokens when other requests
      share its batch.
    why: >-
      `sample_recovered_tokens` draws noise from every seeded generator, and throws it away for a
      request with no drafts. The patch hides those generators from it.
    upstream: https://github.com/vllm-project/vllm-ascend/pull/13608
    remove_when: vllm-ascend skips the draw, as vLLM does.
    needs: [vllm_ascend]
    when: [ascend_v1_is_known]
    skip:
      - ascend_v1_is_gone
      - vllm_ascend: ">=0.26"
        device: [310p]
        reason: on the 310P this vllm-ascend skips the draw itself
    uses:
      - vllm.v1.sample.metadata:SamplingMetadata.generators
    targets:
      - target: vllm_ascend.sample.rejection_sampler:sample_recovered_tokens
        params: [max_spec_len, num_draft_tokens, cu_num_draft_tokens, draft_token_ids, draft_probs,
                 target_probs, sampling_metadata, ...]
        wrap: ascend_patches.features.drafts.v1:sample_recovered_tokens
      - target: vllm_ascend._310p.sample.rejection_sampler:AscendRejectionSampler310.sample_recovered_tokens
        vllm_ascend: ">=0.21,<0.26"
        optional: true
        params: [self, max_spec_len, num_draft_tokens, cu_num_draft_tokens, draft_token_ids,
                 draft_probs, target_probs, sampling_metadata, ...]
        wrap: ascend_patches.features.drafts.v1:sample_recovered_tokens_310p

  - id: v1_seeded_310p
    effect: output
    summary: a seed gives the same tokens in any batch
    options: [seed]
    symptom: >-
      On the 310P, a request with a seed gives other tokens when other requests come and go.
    why: >-
      The 310P draws its noise on the host, from a generator that it starts afresh when the request
      changes rows (before 0.26) or sits out a step (from 0.26). The patch keeps one for each
      request.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.23.0/vllm_ascend/_310p/sample/sampler.py
    remove_when: vllm-ascend keeps the host generator for as long as the request lives.
    restart: Seeded requests in flight would start their random numbers again.
    device: [310p]
    needs: [vllm_ascend]
    when: [ascend_v1_is_known]
    skip:
      - ascend_v1_is_gone
      - vllm_ascend: "<0.18"
        reason: "no such target: this vllm-ascend has no sampler of its own for the 310P"
    uses:
      - vllm_ascend._310p.sample.sampler:_CPU_GENERATOR_CACHE_310P
      - vllm.v1.worker.gpu_input_batch:CachedRequestState.generator
    after: [v1_noise_stream]  # either order works
    targets:
      - target: vllm_ascend._310p.sample.sampler:_random_sample_310p
        vllm_ascend: "<0.26"
        params: [probs, generators]
        wrap: ascend_patches.features.seeds.v1_310p:random_sample
      - target: vllm_ascend._310p.sample.sampler:_prepare_cpu_generators_310p
        vllm_ascend: ">=0.26"
        params: [generators]
        replace: ascend_patches.features.seeds.v1_310p:prepare_generators
      - target: vllm.v1.worker.gpu_input_batch:InputBatch.add_request
        params: [self, request]
        wrap: ascend_patches.features.seeds.host_generators:add_request
        role: bookkeeping
        optional: true

  - id: v2_top_k_top_p
    effect: crash
    summary: top-k and top-p run from 8 rows
    options: [top_k, top_p]
    errors:
      - "_topk_topp_kernel && CompilationError"
      - "num_compute_units is not implemented && in apply_top_k_top_p_triton"
    symptom: >-
      On the V2 runner, top_k or top_p kills the server from 8 rows, with an `MLIRCompilationError`
      (`PassManager::run failed`) for `_topk_topp_kernel`.
    why: >-
      From 8 rows vLLM filters with a Triton kernel that Ascend's compiler rejects. The patch sorts
      in torch at every size, and spares the chip the scatter of vLLM's own torch path.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/12731
    remove_when: vllm-ascend 0.27, which overrides the kernel, is the oldest in use.
    notes: Of equal tokens at the edge of top-p, those with the higher ids are kept.
    needs: [ascend]
    skip:
      - vllm: "<0.17"
        reason: "no such target: this release filters in torch at every size"
      - vllm_ascend: ">=0.27"
        reason: this vllm-ascend overrides the kernel itself
    unused: [v1_is_forced, 310p_has_only_v1]
    targets:
      - target: vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p
        params: [logits, k, p, ...]
        replace: ascend_patches.features.filters.top_k_top_p_v2:apply_top_k_top_p

  - id: v2_draft_acceptance
    effect: output
    summary: draft tokens are accepted at the right rate
    options: [temperature]
    symptom: >-
      On the V2 runner at a temperature above 0, the draft acceptance rate is near 100% and the
      output repeats itself or is nonsense, with no error.
    why: >-
      vllm-ascend's acceptance kernel compares each draft with a random number that is always 0.
      The patch's kernel draws one from the request's seed and position.
    upstream: https://github.com/vllm-project/vllm-ascend/pull/13730
    remove_when: vllm-ascend 0.27 is the oldest in use.
    notes: >-
      With draft_sample_method=probabilistic, the token that replaces a rejected draft would
      be drawn with the very noise that chose the draft, which skews it. It gets noise of its own.
    needs: [vllm_ascend]
    when: [release_runs_its_kernels]
    operation: draft_acceptance
    skip:
      - vllm_ascend: "<0.20"
        reason: "no such target: this vllm-ascend has no acceptance kernel for the V2 runner"
      - v1_is_forced
      - vllm_ascend: ">=0.27"
        reason: this vllm-ascend draws the random number itself
    uses:
      - *v2_warm_up
      - vllm.v1.worker.gpu.sample.sampler:Sampler.penalties_state
      - vllm.v1.worker.gpu.sample.penalties:PenaltiesState.req_states
      - vllm.config.speculative:SpeculativeConfig.{num_speculative_tokens, draft_sample_method}
    targets:
      - target: vllm_ascend.worker.v2.spec_decode.rejection_sampler_utils:rejection_sample
        params: [target_logits, draft_logits, draft_sampled, cu_num_logits, pos, idx_mapping,
                 expanded_idx_mapping, expanded_local_pos, ...]
        wrap: ascend_patches.features.drafts.v2:rejection_sample
        role: bookkeeping
      - target: vllm_ascend.worker.v2.spec_decode.rejection_sampler_utils:_probabilistic_rejection_kernel
        params: [sampled_ptr, sampled_stride, rejected_steps_ptr, target_rejected_logsumexp_ptr,
                 draft_rejected_logsumexp_ptr, target_logits_ptr, target_logits_stride,
                 target_local_argmax_ptr, target_local_argmax_stride, target_local_max_ptr,
                 target_local_max_stride, target_local_sumexp_ptr, target_local_sumexp_stride,
                 draft_sampled_ptr, draft_logits_ptr, draft_logits_stride_0, draft_logits_stride_1,
                 draft_local_max_ptr, draft_local_max_stride, draft_local_sumexp_ptr,
                 draft_local_sumexp_stride, cu_num_logits_ptr, idx_mapping_ptr, temp_ptr, seed_ptr,
                 pos_ptr, vocab_num_blocks, PADDED_VOCAB_NUM_BLOCKS, HAS_DRAFT_LOGITS]
        value: ascend_patches.features.drafts.v2:AcceptanceKernel
      - target: vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler.__init__
        vllm: ">=0.25,<0.27"
        params: [self, sampler, spec_config, device]
        wrap: ascend_patches.features.drafts.v2:sampler_init
        role: bookkeeping
        optional: true

  - id: v2_bad_words_310p
    effect: output
    summary: bad words ignore the prompt
    options: [bad_words]
    symptom: >-
      On the 310P's V2 runner, a token is banned because the prompt ends with the start of a bad
      word, so the output differs from vLLM's on any other device, with no error.
    why: >-
      The 310P's sampler matches words against the prompt and the output together. The patch
      matches the output alone, and makes one device write a step instead of one for each ban.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.35.0rc1/vllm_ascend/_310p/worker/v2/sample/bad_words.py
    remove_when: vllm-ascend's 310P sampler leaves the prompt out.
    device: [310p]
    needs: [vllm_ascend]
    skip:
      - vllm_ascend: "<0.35"
        reason: "no such target: this vllm-ascend has no bad words on the 310P's V2 runner"
    uses:
      - vllm_ascend._310p.worker.v2.states:Ascend310PRequestState.{all_token_ids, prompt_len,
        total_len}
      - vllm_ascend._310p.worker.v2.states:Ascend310PStagedWriteTensor.{cpu, np}
      - vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor.np
    targets:
      - target: vllm_ascend._310p.worker.v2.sample.bad_words:apply_bad_words
        params: [logits, req_states, bad_words_token_ids, use_bad_words, expanded_idx_mapping,
                 input_ids, expanded_local_pos]
        replace: ascend_patches.features.bad_words.v2_310p:apply_bad_words

  - id: request_checks
    since: "0.2"
    effect: crash
    summary: a bad request is refused alone, with the cause
    errors:
      - "Too many allowed token IDs: *. The max size is"
      - "Too many logit bias tokens: *. The max size is"
      - "Too many stop tokens: *. The max size is"
      - "Too many bad words: *. The max number is"
      - "Unsupported sampling parameters on model runner v2 for 310P"
      - "Structured output is not supported by model runner v2 on 310P"
      - "selected index k out of range && torch.topk(log"
    symptom: >-
      One odd request kills the server for everyone: a token id outside the vocabulary, a seed too
      large, or more ids than the V2 runner's tables hold. Other options are ignored with no error.
    why: >-
      vLLM's front end lets through what its worker cannot serve, and knows nothing of what
      vllm-ascend's samplers leave out. The patch refuses that request with status 400, and says why.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/15200
    remove_when: vLLM and vllm-ascend check every request in the front end.
    restart: It acts in the front end, not in the workers.
    notes: >-
      A stop id outside the vocabulary is refused only with min_tokens, since it is harmless
      without. A seed that the worker cannot hold is folded into one that it can. The start is
      refused for vllm-ascend 0.18's V2 runner, which cannot start, and for
      custom logits processors or a watermark that the V2 runner would ignore. So is one with
      `enable_reduce_sample` or `lmhead_tensor_parallel_size` where that gives wrong tokens or hangs, and one
      with n-gram drafts and pipeline stages before vllm-ascend 0.24, unless it is a prefill node. Block and entropy
      verification of draft tokens get a warning: they trade exact sampling for speed.
    needs: [vllm_ascend]
    watches:
      - vllm.renderers.base:BaseRenderer.validate_token_ids
      - vllm.v1.worker.gpu.sample.logit_bias:LogitBiasState.add_request
      - vllm.v1.worker.gpu.sample.bad_words:BadWordsState.add_request
      - vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler._add_request_impl
      - vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.__call__
    uses: &what_the_checks_read
      - vllm.sampling_params:SamplingParams.extra_args
      - vllm.sampling_params:SamplingParams.{temperature, repetition_penalty, presence_penalty,
        frequency_penalty, top_k, top_p, min_p, n, seed, min_tokens, max_tokens, logprobs,
        prompt_logprobs, logprob_token_ids, logit_bias, allowed_token_ids, stop, stop_token_ids,
        all_stop_token_ids, bad_words, bad_words_token_ids, structured_outputs,
        thinking_token_budget, trace_decode_token_ids, prompt_logprob_token_ids, n}
      - vllm.v1.engine.input_processor:InputProcessor.{vllm_config, tokenizer}
      - vllm.v1.engine:EngineCoreRequest.{mm_features, prompt_embeds, prompt_token_ids,
        sampling_params}
      - vllm.config.vllm:VllmConfig.{additional_config, model_config, scheduler_config,
        speculative_config, use_v2_model_runner, watermark_config}
      - vllm.config.model:ModelConfig.{get_vocab_size, logits_processors, logprobs_mode,
        is_multimodal_model, max_model_len, skip_tokenizer_init}
      - vllm.config.scheduler:SchedulerConfig.async_scheduling
      - vllm.config.vllm:VllmConfig.{parallel_config, kv_transfer_config}
      - vllm.config.parallel:ParallelConfig.{tensor_parallel_size, pipeline_parallel_size}
      - vllm.config.kv_transfer:KVTransferConfig.kv_role
      - vllm.config.speculative:SpeculativeConfig.method
      - vllm.envs:VLLM_USE_V2_MODEL_RUNNER
      - vllm.envs:{VLLM_MAX_NUM_BAD_WORDS, VLLM_MAX_BAD_WORDS_TOTAL_TOKENS}
      - vllm.exceptions:VLLMValidationError
      - vllm.tokenizers.protocol:TokenizerLike.encode
      - transformers:PreTrainedTokenizerFast.backend_tokenizer
      - vllm.v1.worker.gpu.sample.logit_bias:MAX_NUM_ALLOWED_TOKEN_IDS
      - vllm.v1.worker.gpu.sample.logit_bias:MAX_NUM_LOGIT_BIAS_TOKENS
      - vllm.v1.worker.gpu.sample.logit_bias:MAX_NUM_STOP_TOKEN_IDS
    targets:
      - target: vllm.v1.engine.input_processor:InputProcessor.process_inputs
        params: [self, request_id, prompt, params, ...]
        value: ascend_patches.features.request_checks.front_end:checked
      - target: vllm.sampling_params:SamplingParams._validate_allowed_token_ids
        vllm: ">=0.17"
        params: [self, ...]
        value: ascend_patches.features.request_checks.front_end:by_the_largest_id
      - target: vllm.sampling_params:SamplingParams._validate_logit_bias
        vllm: ">=0.17"
        params: [self, model_config]
        value: ascend_patches.features.request_checks.front_end:bias_by_the_largest_id
      - target: vllm.v1.engine.input_processor:InputProcessor.__init__
        params: [self, vllm_config, ...]
        wrap: ascend_patches.features.request_checks.front_end:check_engine
        role: bookkeeping

  - id: stops
    since: "0.3"
    effect: output
    summary: an answer ends at its first stop, with nothing after it
    symptom: >-
      With draft tokens, the text holds one stop string and `stop_reason` names a later one, and the
      ids, logprobs and usage run past the stop. An abort repeats all logprobs in its last delta. On
      vLLM 0.35 with the engine in the caller's process, only one of the model's end tokens ends an
      answer.
    why: >-
      vLLM takes the first stop string in the list that matches anywhere in a step, and cuts only
      the text. The patch takes the one that ends first, and cuts everything at its last token. 0.35
      builds its set of stop ids before it adds the model's own, so the patch builds it again.
    upstream: https://github.com/vllm-project/vllm/blob/v0.26.0/vllm/v1/engine/detokenizer.py
    remove_when: vLLM 0.32 is the oldest in use, and its set of stop ids holds the model's own.
    restart: &in_the_front_end It acts in the front end, not in the workers.
    needs: [vllm_ascend]
    skip:
      - vllm: ">=0.32,<0.35"
        reason: this release ends its answers where it should
    watches: [vllm.v1.engine.output_processor:OutputProcessor.process_outputs]
    uses:
      - vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer.{stop, min_tokens, output_text,
        include_stop_str_in_output, decode_next}
      - vllm.v1.engine.detokenizer:IncrementalDetokenizer.{token_ids, output_token_ids}
      - vllm.v1.engine.output_processor:RequestState.{detokenizer, logprobs_processor}
      - vllm.v1.engine.logprobs:LogprobsProcessor.{logprobs, cumulative_logprob}
      - vllm.logprobs:Logprob.logprob
      - vllm.outputs:CompletionOutput.{token_ids, logprobs, routed_experts}
      - vllm.sampling_params:SamplingParams.{stop_token_ids, _stop_token_ids_set}
    targets:
      - target: vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer.update
        vllm: "<0.32"
        params: [self, new_token_ids, stop_terminated]
        value: ascend_patches.features.answers.stops:at_the_first_stop_string
      - target: vllm.v1.engine.output_processor:RequestState._new_completion_output
        vllm: "<0.32"
        params: [self, token_ids, finish_reason, stop_reason, ...]
        value: ascend_patches.features.answers.stops:with_a_row_for_each_token
      - target: vllm.sampling_params:SamplingParams.update_from_generation_config
        vllm: ">=0.35"
        params: [self, generation_config, eos_token_id]
        value: ascend_patches.features.answers.stops:with_the_models_stops

  - id: bad_word_spelling
    since: "0.3"
    effect: output
    summary: a bad word is banned with a space before it, and without
    options: [bad_words]
    symptom: >-
      A word in `bad_words` appears in the answer, with no error: after a space, or with a
      SentencePiece tokenizer after a quote, a new line or Chinese text. On older releases, such as
      0.18, a request with `bad_words` can also fail under load with "Already borrowed".
    why: >-
      vLLM bans the spelling after a space only if it has as many tokens as the bare one, and
      SentencePiece gives it no bare one. The patch bans both. It makes the V2 sampler's tables
      three times as large, so that a list which fitted still does. It tokenises the words apart
      from the prompts, whose thread may be using the tokenizer.
    upstream: https://github.com/vllm-project/vllm/issues/32557
    remove_when: vLLM bans both spellings of every word.
    restart: *in_the_front_end
    notes: >-
      A ban is on tokens. The model can still put the word together from other pieces than the
      tokenizer would choose.
    needs: [vllm_ascend]
    watches:
      - vllm.v1.worker.gpu.sample.bad_words:BadWordsState.__init__
      - vllm.v1.worker.gpu.sample.bad_words:BadWordsState.add_request
    uses:
      - vllm.sampling_params:SamplingParams.{bad_words, bad_words_token_ids}
      - vllm.tokenizers.protocol:TokenizerLike.{encode, max_token_id}
      - transformers:PreTrainedTokenizerFast.backend_tokenizer
    targets:
      - target: vllm.sampling_params:SamplingParams.update_from_tokenizer
        params: [self, tokenizer]
        value: ascend_patches.features.bad_words.spelling:in_both_spellings
      - target: vllm.v1.worker.gpu.sample.bad_words:MAX_NUM_BAD_WORDS
        vllm: ">=0.17,<0.28"
        value: ascend_patches.features.bad_words.spelling:with_room
        optional: true
      - target: vllm.v1.worker.gpu.sample.bad_words:MAX_BAD_WORDS_TOTAL_TOKENS
        vllm: ">=0.17,<0.28"
        value: ascend_patches.features.bad_words.spelling:with_room
        optional: true
      - target: vllm.v1.worker.gpu.sample.bad_words:envs
        vllm: ">=0.28"
        value: ascend_patches.features.bad_words.spelling:SettingsWithRoom
        optional: true

  - id: logprob_text
    since: "0.3"
    effect: output
    summary: each logprob has its own token's text
    symptom: >-
      Among the logprobs, the tokens of Chinese text and emoji are empty or mixed with their rivals.
      With a SentencePiece tokenizer, " true" and "true" are both "true". On `/v1/completions`, of
      two tokens with one text the less likely is shown.
    why: >-
      vLLM decodes each token alone, takes its neighbour in the top list for the token before it,
      and lets the last of two equal texts win. The patch decodes a part of a character after the
      parts that were chosen, puts back the space, and keeps the higher logprob.
    upstream: https://github.com/vllm-project/vllm/blob/v0.18.0/vllm/v1/engine/logprobs.py
    remove_when: vLLM 0.35 is the oldest in use.
    restart: *in_the_front_end
    notes: vLLM 0.13 shows each part of a character as U+FFFD, and the patch leaves that.
    vllm: "<0.35"
    needs: [vllm_ascend]
    uses:
      - vllm.v1.engine.logprobs:LogprobsProcessor.tokenizer
      - vllm.tokenizers.protocol:TokenizerLike.{decode, get_vocab}
      - vllm.logprobs:Logprob.{logprob, decoded_token}
      - vllm.entrypoints.openai.completion.protocol:CompletionLogProbs.top_logprobs
    targets:
      - target: vllm.v1.engine.logprobs:LogprobsProcessor._verify_tokens
        vllm: ">=0.14,<0.20"
        params: [self, decoded_tokens_list, tokens]
        value: ascend_patches.features.answers.logprob_text:after_the_chosen_tokens
        optional: true
      - target: vllm.v1.engine.logprobs:LogprobsProcessor._update_prompt_logprobs
        vllm: ">=0.14,<0.20"
        params: [self, prompt_logprobs_tensors]
        wrap: ascend_patches.features.answers.logprob_text:update_prompt_logprobs
        optional: true
      - target: vllm.tokenizers.detokenizer_utils:convert_ids_list_to_tokens
        vllm: "<0.26"
        params: [tokenizer, token_ids]
        value: ascend_patches.features.answers.logprob_text:with_leading_spaces
      - target: vllm.entrypoints.openai.serving_completion:OpenAIServingCompletion._create_completion_logprobs
        vllm: "<0.15"
        params: [self, token_ids, top_logprobs, ...]
        value: ascend_patches.features.answers.logprob_text:with_the_best_of_equal_texts
        optional: true
      - target: vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion._create_completion_logprobs
        vllm: ">=0.15,<0.26"
        params: [self, token_ids, top_logprobs, ...]
        value: ascend_patches.features.answers.logprob_text:with_the_best_of_equal_texts
        optional: true
      - target: vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion._create_completion_logprobs
        vllm: ">=0.26"
        params: [self, token_ids, top_logprobs, ...]
        value: ascend_patches.features.answers.logprob_text:with_the_best_of_equal_texts

  - id: whole_streams
    since: "0.3"
    effect: output
    summary: a stream has the whole answer's logprobs, offsets and ending
    symptom: >-
      With a reasoning or tool parser, a streamed chat has fewer logprobs than the whole answer. A
      stream that is aborted or fails before its first token ends with no finish reason. With `stop`
      or `echo`, a streamed `text_offset` falls behind. With `stop` or draft tokens, a reasoning
      parser repeats or drops streamed text, or lets a part of `</think>` through.
    why: >-
      vLLM skips a chunk with no text, whatever else it holds, and counts offsets in the text that
      it has sent. The patch has those chunks sent, and counts in the tokens. It also gives the
      parser each marker's id and text together, in a delta of their own.
    upstream: https://github.com/vllm-project/vllm/blob/v0.26.0/vllm/entrypoints/openai/chat_completion/serving.py
    remove_when: vLLM 0.33 is the oldest in use, and its parsers allow for text that is held back.
    restart: *in_the_front_end
    needs: [vllm_ascend]
    watches:
      - vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat.chat_completion_stream_generator
    uses:
      - vllm.outputs:{RequestOutput.outputs, CompletionOutput.index, CompletionOutput.text,
        CompletionOutput.token_ids, CompletionOutput.finish_reason, CompletionOutput.logprobs,
        CompletionOutput.stop_reason}
      - vllm.tokenizers.protocol:TokenizerLike.{decode, get_added_vocab, get_vocab}
      - vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion._create_completion_logprobs
      - vllm.entrypoints.openai.completion.protocol:CompletionLogProbs.tokens
      - vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest.{logprobs,
        include_reasoning, return_token_ids, skip_special_tokens, stop}
    targets:
      - target: vllm.entrypoints.openai.serving_completion:OpenAIServingCompletion.completion_stream_generator
        vllm: "<0.15"
        params: [self, request, engine_prompts, result_generator, ...]
        wrap: ascend_patches.features.answers.streams:completion_stream
        optional: true
      - target: vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion.completion_stream_generator
        vllm: ">=0.15,<0.19"
        params: [self, request, engine_prompts, result_generator, ...]
        wrap: ascend_patches.features.answers.streams:completion_stream
        optional: true
      - target: vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion.completion_stream_generator
        vllm: ">=0.19,<0.33"
        params: [self, request, engine_inputs, result_generator, ...]
        wrap: ascend_patches.features.answers.streams:completion_stream
        optional: true
      - target: vllm.entrypoints.openai.serving_chat:OpenAIServingChat.__init__
        vllm: "<0.15"
        params: [self, ...]
        wrap: ascend_patches.features.answers.streams:init_chat
        role: bookkeeping
      - target: vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat.__init__
        vllm: ">=0.15,<0.33"
        params: [self, ...]
        wrap: ascend_patches.features.answers.streams:init_chat
        role: bookkeeping
      - target: vllm.entrypoints.openai.serving_chat:OpenAIServingChat.__init__
        vllm: "<0.15"
        params: [self, ...]
        wrap: ascend_patches.features.answers.markers:init_chat
        role: bookkeeping
      - target: vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat.__init__
        vllm: ">=0.15"
        params: [self, ...]
        wrap: ascend_patches.features.answers.markers:init_chat
        role: bookkeeping

  - id: echoed_prompts
    since: "0.3"
    effect: output
    summary: an echoed prompt keeps its first character, and survives an abort
    symptom: >-
      If a prompt's first character has several tokens, the prompt's logprobs lack that character,
      and `echo` shows U+FFFD in its place. With `echo` and `logprobs`, a request that is aborted
      before its first token gets status 500.
    why: >-
      vLLM names a part of a character by the logprobs before it, and the first token has none. The
      patch gives it a row while the others are named, and gives null for logprobs never computed.
    upstream: https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/engine/logprobs.py
    remove_when: vLLM's logprobs processor knows the prompt's first token, and its route allows for an abort.
    restart: *in_the_front_end
    after: [whole_streams]
    needs: [vllm_ascend]
    vllm: ">=0.15"
    uses:
      - vllm.v1.engine.logprobs:LogprobsProcessor.{tokenizer, prompt_logprobs,
        _update_prompt_logprobs}
      - vllm.v1.engine:EngineCoreRequest.{prompt_token_ids, sampling_params}
      - vllm.sampling_params:SamplingParams.prompt_logprobs
      - vllm.tokenizers.protocol:TokenizerLike.decode
      - vllm.entrypoints.openai.completion.protocol:CompletionLogProbs.{tokens, token_logprobs,
        text_offset}
      - vllm.entrypoints.openai.completion.protocol:CompletionRequest.echo
      - vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion._create_completion_logprobs
    targets:
      - target: vllm.v1.engine.logprobs:LogprobsProcessor.from_new_request
        params: [cls, tokenizer, request]
        value: ascend_patches.features.answers.echo:knowing_the_prompt
      - target: vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion.completion_stream_generator
        params: [self, request, ...]
        wrap: ascend_patches.features.answers.echo:completion_stream
        optional: true
      - target: vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion.request_output_to_completion_response
        params: [self, final_res_batch, request, ...]
        wrap: ascend_patches.features.answers.echo:completion
        optional: true

  - id: api_options
    since: "0.3"
    effect: output
    summary: null fields, bad_words and the server's penalties work in the API
    errors:
      - "AssertionError && assert request.max_tokens is not None"
    symptom: >-
      `/v1/completions` answers `"max_tokens": null` with status 500, and ignores `bad_words`. A
      chat with `"top_logprobs": null` gets no logprobs. A presence or frequency penalty in the
      model's or the server's generation config is ignored. A request that cannot be sent to the
      engine, as with a huge integer in `vllm_xargs`, gets status 500 and is never freed.
    why: >-
      The routes do not pass these on. The patch reads a null as the field's default, and passes on
      the rest, as vLLM 0.35 does. It aborts a request that was not sent.
    upstream: https://github.com/vllm-project/vllm/blob/v0.23.0/vllm/entrypoints/openai/completion/protocol.py
    remove_when: vLLM 0.32 is the oldest in use.
    restart: *in_the_front_end
    notes: >-
      If a generation config names one of those penalties, it now changes the answers of requests
      that do not set it. To keep the old answers, set it to 0 in `--override-generation-config`.
    vllm: "<0.32"
    needs: [vllm_ascend]
    uses:
      - vllm.config.model:ModelConfig.{generation_config, override_generation_config,
        try_get_generation_config}
      - vllm.sampling_params:SamplingParams.bad_words
      - vllm.entrypoints.openai.completion.protocol:CompletionRequest.{max_tokens, logprobs,
        presence_penalty, frequency_penalty}
      - vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest.{logprobs,
        top_logprobs, presence_penalty, frequency_penalty}
      - vllm.v1.engine.async_llm:AsyncLLM.{abort, errored}
      - vllm.v1.engine:EngineCoreRequest.request_id
      - vllm.exceptions:VLLMValidationError
    targets:
      - target: vllm.v1.engine.async_llm:AsyncLLM._add_request
        params: [self, request, prompt, parent_req, index, queue]
        value: ascend_patches.features.answers.unsent:forgetting_failures
        optional: true
      - target: vllm.config.model:ModelConfig.get_diff_sampling_param
        params: [self]
        wrap: ascend_patches.features.answers.api_options:get_diff_sampling_param
        role: bookkeeping
      - target: vllm.entrypoints.openai.protocol:CompletionRequest.to_sampling_params
        vllm: "<0.15"
        params: [self, max_tokens, ...]
        value: ascend_patches.features.answers.api_options:with_every_field
        optional: true
      - target: vllm.entrypoints.openai.protocol:ChatCompletionRequest.to_sampling_params
        vllm: "<0.15"
        params: [self, max_tokens, ...]
        value: ascend_patches.features.answers.api_options:with_every_field
        optional: true
      - target: vllm.entrypoints.openai.serving_completion:OpenAIServingCompletion.create_completion
        vllm: "<0.15"
        params: [self, request, raw_request]
        wrap: ascend_patches.features.answers.api_options:create_completion
        optional: true
      - target: vllm.entrypoints.openai.completion.protocol:CompletionRequest.to_sampling_params
        vllm: ">=0.15"
        params: [self, max_tokens, ...]
        value: ascend_patches.features.answers.api_options:with_every_field
        optional: true
      - target: vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest.to_sampling_params
        vllm: ">=0.15"
        params: [self, max_tokens, ...]
        value: ascend_patches.features.answers.api_options:with_every_field
        optional: true
      - target: vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion.create_completion
        vllm: ">=0.15,<0.24"
        params: [self, request, raw_request]
        wrap: ascend_patches.features.answers.api_options:create_completion
        optional: true

  - id: v1_allowed_tokens
    since: "0.2"
    effect: output
    summary: allowed_token_ids bind only their own request
    options: [allowed_token_ids]
    symptom: >-
      On the V1 runner, a request with no options can say only another client's `allowed_token_ids`,
      or a request loses its own, with no error. Before vLLM 0.18, the option kills the server under
      speculative decoding.
    why: >-
      When requests move in the batch, vLLM leaves the old row's mask behind, and swaps two masks
      through views of one tensor. The patch clears the vacated rows, and swaps copies.
    upstream: https://github.com/vllm-project/vllm/issues/43894
    remove_when: vLLM 0.31 is the oldest in use.
    notes: The masks stay in order after `disable`, since `enable` could not put them back.
    needs: [vllm_ascend]
    skip:
      - vllm: ">=0.31"
        reason: this release moves the masks correctly itself
    uses:
      - vllm.v1.worker.gpu_input_batch:InputBatch.{allowed_token_ids_mask_cpu_tensor,
        has_allowed_token_ids, num_reqs, req_ids}
      - vllm.v1.sample.metadata:SamplingMetadata.output_token_ids
      - vllm.v1.spec_decode.metadata:SpecDecodeMetadata.num_draft_tokens
    targets:
      - target: vllm.v1.worker.gpu_input_batch:InputBatch.condense
        params: [self]
        wrap: ascend_patches.features.filters.allowed_tokens:condense
        role: bookkeeping
      - target: vllm.v1.worker.gpu_input_batch:InputBatch.swap_states
        params: [self, i1, i2]
        wrap: ascend_patches.features.filters.allowed_tokens:swap_states
        role: bookkeeping
      - target: vllm.v1.sample.rejection_sampler:RejectionSampler.apply_logits_processors
        vllm: "<0.18"
        params: [self, logits, sampling_metadata, metadata]
        wrap: ascend_patches.features.filters.allowed_tokens:apply_to_drafts

  - id: min_tokens
    since: "0.2"
    effect: output
    summary: min_tokens holds exactly, with grammars and draft tokens
    options: [min_tokens]
    errors:
      - "IndexError: index * is out of bounds for dimension 1 && logits_processor/builtin.py"
      - "IndexError: index out of range in self && in step_with_batch_queue && in embed_input_ids"
    symptom: >-
      `min_tokens` is ignored (the 310P's V2 runner; draft tokens before vLLM 0.17), holds a token
      too long, or bans every token once a grammar has finished. With a stop id outside the
      vocabulary, it kills the server or changes another request's logits. With async scheduling, it
      lasts too long once another request with penalties or bad words has joined.
    why: >-
      The samplers ban stop tokens by a length that leaves draft tokens out, and whatever else is
      banned. The patch counts each row's own length, lets a finished grammar
      stop, and drops ids outside the vocabulary.
    upstream: https://github.com/vllm-project/vllm/pull/53665
    remove_when: No release with the V1 runner is in use, and the 310P's V2 sampler has min_tokens.
    restart: It changes how the V1 runner's logits processor is built.
    notes: >-
      Under async scheduling with draft tokens, a batch with min_tokens waits for the last step's
      tokens, as one with penalties does.
    needs: [vllm_ascend]
    skip:
      - vllm: ">=0.34"
        device: [910b, 910c, "950", "960", unknown]
        reason: this release's V2 sampler gets min_tokens right itself
    watches: [vllm.v1.worker.gpu.sample.logit_bias:_bias_kernel]
    uses:
      - vllm.sampling_params:SamplingParams.{min_tokens, all_stop_token_ids, structured_outputs}
      - vllm.v1.worker.gpu_input_batch:InputBatch.{logitsprocs, req_output_token_ids,
        sampled_token_ids_cpu, spec_token_ids, vocab_size}
      - vllm.v1.worker.gpu_input_batch:CachedRequestState.sampling_params
      - vllm.v1.sample.metadata:SamplingMetadata.{logitsprocs, output_token_ids}
      - vllm.v1.spec_decode.metadata:SpecDecodeMetadata.num_draft_tokens
      - vllm.v1.sample.logits_processor.builtin:MinTokensLogitsProcessor
      - vllm.v1.sample.logits_processor.builtin:MinTokensLogitsProcessor.min_toks
      - vllm.v1.sample.logits_processor.state:LogitsProcessors.non_argmax_invariant
      - vllm.config.vllm:VllmConfig.speculative_config
      - vllm.config.speculative:SpeculativeConfig.num_speculative_tokens
      - vllm.v1.worker.gpu.sample.sampler:Sampler.{logit_bias_state, sampling_states}
      - vllm.v1.worker.gpu.sample.states:SamplingStates.vocab_size
      - vllm.v1.worker.gpu.sample.logit_bias:LogitBiasState.max_num_reqs
      - vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor.np
      - vllm.v1.worker.gpu.states:RequestState.{prompt_len, total_len}
      - vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.{req_states, vocab_size}
    after:
      - v1_async_history  # it corrects the outputs that this lists for a custom logits processor
      # With these, either order works.
      - v1_penalties
      - v1_rejection_penalties
      - v1_bad_words
      - v1_allowed_tokens
    targets:
      - target: vllm.v1.sample.logits_processor:build_logitsprocs
        when: [v1_exists]
        params: [vllm_config, device, is_pin_memory, ...]
        wrap: ascend_patches.features.min_tokens.v1:build_logitsprocs
        role: bookkeeping
      - target: vllm.v1.worker.gpu_input_batch:InputBatch.add_request
        when: [v1_exists]
        params: [self, request]
        wrap: ascend_patches.features.min_tokens.v1:add_request
        role: bookkeeping
      - target: vllm.v1.worker.gpu_input_batch:InputBatch._make_sampling_metadata
        vllm: ">=0.19"
        when: [v1_exists]
        params: [self]
        wrap: ascend_patches.features.min_tokens.v1:list_outputs
        role: bookkeeping
      - target: vllm.v1.sample.logits_processor.builtin:MinTokensLogitsProcessor.add_request
        when: [v1_exists]
        params: [params, _, output_tok_ids]
        wrap: ascend_patches.features.min_tokens.v1:make_entry
        role: bookkeeping
      - target: vllm.v1.sample.logits_processor.builtin:MinTokensLogitsProcessor.update_state
        when: [v1_exists]
        params: [self, batch_update]
        wrap: ascend_patches.features.min_tokens.v1:update_state
        role: bookkeeping
      - target: vllm.v1.sample.logits_processor.builtin:MinTokensLogitsProcessor.apply
        when: [v1_exists]
        params: [self, logits]
        wrap: ascend_patches.features.min_tokens.v1:apply
      - target: vllm.v1.sample.logits_processor.builtin:MinTokensLogitsProcessor.apply_with_spec_decode
        vllm: ">=0.17"
        when: [v1_exists]
        params: [self, logits, num_draft_tokens]
        replace: ascend_patches.features.min_tokens.v1:apply_to_drafts
      - target: vllm.v1.sample.rejection_sampler:RejectionSampler.apply_logits_processors
        vllm: "<0.17"
        params: [self, logits, sampling_metadata, metadata]
        wrap: ascend_patches.features.min_tokens.v1:process_drafts
      - target: vllm.v1.worker.gpu.sample.sampler:Sampler.add_request
        vllm: ">=0.15"
        when: [v2_states_take_tensors]
        params: [self, req_idx, prompt_len, sampling_params]
        wrap: ascend_patches.features.min_tokens.v2:add_request
        role: bookkeeping
        optional: true
      - target: vllm.v1.worker.gpu.sample.logit_bias:LogitBiasState.add_request
        vllm: ">=0.15,<0.24"
        params: [self, req_idx, prompt_len, sampling_params]
        wrap: ascend_patches.features.min_tokens.v2:end_one_sooner
        role: bookkeeping
        optional: true
      - target: vllm.v1.worker.gpu.sample.logit_bias:LogitBiasState.apply_logit_bias
        vllm: ">=0.15,<0.29"
        params: [self, logits, ...]
        wrap: ascend_patches.features.min_tokens.v2:apply_logit_bias
        optional: true
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.add_request
        when: [310p_v2_has_options]
        params: [self, req_idx, sampling_params]
        wrap: ascend_patches.features.min_tokens.v2_310p:add_request
        role: bookkeeping
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.needs_cpu_token_history
        when: [310p_v2_has_options]
        params: [self, idx_mapping_np]
        wrap: ascend_patches.features.min_tokens.v2_310p:or_is_too_short
        role: bookkeeping
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler._batch_needs_logits_processing
        when: [310p_v2_has_options]
        params: [self, idx_mapping_np]
        wrap: ascend_patches.features.min_tokens.v2_310p:or_is_too_short
        role: bookkeeping
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler._apply_postprocess
        when: [310p_v2_has_options]
        params: [self, logits, expanded_idx_mapping, idx_mapping_np, input_ids, expanded_local_pos]
        wrap: ascend_patches.features.min_tokens.v2_310p:apply_postprocess

  # Apart from min_tokens, since an engine with several ranks loads no sampler where it schedules.
  - id: min_tokens_end
    since: "0.3"
    effect: output
    summary: a request short of min_tokens ends when it must
    options: [min_tokens]
    symptom: >-
      A request that is short of `min_tokens` runs on after its grammar has finished, or past the
      model's length.
    why: >-
      The scheduler ends no such request, whatever the reason. The patch lets a full context, or a
      stop token that the sampler had to give, end it.
    upstream: https://github.com/vllm-project/vllm/pull/53665
    remove_when: vLLM 0.29 is the oldest in use.
    restart: It acts in the scheduler, not in the workers.
    needs: [vllm_ascend]
    skip:
      - vllm: ">=0.29"
        reason: this release's scheduler ends such a request itself
    uses:
      - vllm.sampling_params:SamplingParams.{min_tokens, all_stop_token_ids}
      - vllm.v1.request:Request.{num_tokens, output_token_ids, sampling_params}
    targets:
      - target: vllm.v1.core.sched.utils:check_stop
        params: [request, max_model_len]
        value: ascend_patches.features.min_tokens.scheduler:stop_when_it_must

  - id: v1_logprobs
    since: "0.2"
    effect: output
    summary: logprobs follow their mode, ids and draft tokens
    options: [logprobs, prompt_logprobs, logprob_token_ids]
    errors:
      - "only integer scalar arrays can be converted && in slice_request"
      - "shape mismatch: value tensor of shape * && in _get_logprobs_tensors"
    symptom: >-
      On the V1 runner, `--logprobs-mode` is ignored, and one request's `logprob_token_ids` replace
      the other requests' top logprobs. Under speculative decoding, logprobs are wrong (0.13) or kill
      the server (0.14 to 0.18, and `logprob_token_ids` from 0.20).
    why: >-
      vllm-ascend builds its samplers with the default mode, and misreads what vLLM's rejection
      sampler returns. vLLM gives the whole batch either chosen ids or the best tokens. The patch
      passes the mode on, and fills each request's columns with what it asked for.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/8643
    remove_when: No release with the V1 runner is in use.
    restart: The samplers keep the mode that it gave them.
    needs: [vllm_ascend]
    when: [ascend_v1_is_known]
    skip: [v1_is_gone, ascend_v1_is_gone]
    watches: [vllm.v1.sample.sampler:Sampler.forward]
    uses:
      - vllm.v1.worker.gpu_model_runner:GPUModelRunner.{model_config, num_prompt_logprobs,
        rejection_sampler, sampler}
      - vllm.config.model:ModelConfig.logprobs_mode
      - vllm.v1.sample.sampler:Sampler.{compute_logprobs, logprobs_mode, topk_topp_sampler}
      - vllm.v1.sample.ops.topk_topp_sampler:TopKTopPSampler.logprobs_mode
      - vllm.v1.sample.rejection_sampler:RejectionSampler.{is_logits_logprobs_mode,
        is_processed_logprobs_mode}
      - vllm.v1.worker.gpu_input_batch:InputBatch.{device, num_reqs}
      - vllm.v1.sample.metadata:SamplingMetadata.{logprob_token_ids, max_num_logprobs}
      - vllm.v1.spec_decode.metadata:SpecDecodeMetadata.target_logits_indices
      - vllm.v1.outputs:LogprobsTensors.{logprob_token_ids, logprobs}
      - vllm.v1.outputs:LogprobsLists.cu_num_generated_tokens
    after: [min_tokens]  # either order works
    targets:
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner._sample
        params: [self, logits, spec_decode_metadata]
        wrap: ascend_patches.features.logprobs.v1_modes:take_the_engines_mode
      - target: vllm.v1.worker.gpu_model_runner:GPUModelRunner._get_prompt_logprobs_dict
        vllm: "<0.26"
        params: [self, hidden_states, num_scheduled_tokens]
        wrap: ascend_patches.features.logprobs.v1_modes:score_prompts
      - target: vllm.v1.sample.rejection_sampler:RejectionSampler._get_logprobs_tensors
        vllm: "<0.14"
        params: [self, max_num_logprobs, metadata, logits, target_logits, ...]
        wrap: ascend_patches.features.logprobs.v1_modes:score_raw_drafts
      - target: vllm.v1.sample.rejection_sampler:RejectionSampler._get_logprobs_tensors
        vllm_ascend: ">=0.20"
        params: [self, max_num_logprobs, metadata, logits, target_logits, ...]
        wrap: ascend_patches.features.logprobs.v1_modes:score_drafts
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner._bookkeeping_sync
        vllm_ascend: ">=0.14,<0.19"
        params: [self, scheduler_output, sampler_output, ...]
        wrap: ascend_patches.features.logprobs.v1_modes:unwrap_draft_logprobs
      - target: vllm.v1.worker.gpu_input_batch:InputBatch._make_sampling_metadata
        when: [v1_has_chosen_logprobs]
        params: [self]
        wrap: ascend_patches.features.logprobs.v1_chosen:make_sampling_metadata
        role: bookkeeping
      - target: vllm.v1.sample.sampler:Sampler.gather_specific_token_logprobs
        when: [v1_has_chosen_logprobs]
        params: [self, ...]
        wrap: ascend_patches.features.logprobs.v1_chosen:gather_specific
        role: bookkeeping
      - target: vllm.v1.sample.sampler:Sampler.gather_logprobs
        when: [v1_has_chosen_logprobs]
        params: [logprobs, num_logprobs, token_ids]
        wrap: ascend_patches.features.logprobs.v1_chosen:gather_logprobs
        role: bookkeeping

  - id: v2_logprobs
    since: "0.2"
    effect: output
    summary: right ranks, and chosen logprobs with draft tokens
    options: [logprobs, prompt_logprobs, logprob_token_ids]
    symptom: >-
      On the V2 runner under speculative decoding, `logprob_token_ids` are ignored (0.26), and a
      prompt can get more logprobs than it has tokens. The best token has rank 0 on the 310P, and on
      other chips before 0.26.
    why: >-
      vLLM's rejection sampler does not pass the ids on, its runner takes the padding after a prompt
      for more prompt, and vllm-ascend's samplers count only the better tokens. The patch passes the ids
      on, drops the padding, and counts from 1 as vLLM does.
    upstream: https://github.com/vllm-project/vllm/issues/42592
    remove_when: vLLM leaves the padding out, and the 310P's V2 sampler counts from 1.
    notes: From 0.27 to 0.33, request_checks refuses logprob_token_ids with draft tokens.
    needs: [vllm_ascend]
    skip: [v1_is_forced, 310p_has_only_v1]
    uses:
      - vllm.v1.worker.gpu.input_batch:InputBatch.{cu_num_logits_np, expanded_idx_mapping,
        expanded_local_pos, idx_mapping_np, req_ids, num_computed_prefill_tokens_np,
        num_scheduled_tokens}
      - vllm.v1.outputs:LogprobsTensors.{logprobs, selected_token_ranks}
      - vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler.sampler
      - vllm.v1.worker.gpu.sample.sampler:Sampler.{logprob_token_ids_state, logprobs_mode,
        sampling_states}
      - vllm.v1.worker.gpu.sample.states:SamplingStates.max_num_logprobs
      - vllm.v1.worker.gpu.sample.logprob:LogprobTokenIdsState.max_num_token_ids
      - vllm.v1.worker.gpu.sample.logprob:compute_topk_scores
      - vllm.v1.outputs:LogprobsTensors
    targets:
      - target: vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler._get_logprobs_tensors
        when: [v2_drafts_ignore_chosen_ids]
        params: [self, input_batch, sampled, num_sampled, logits]
        wrap: ascend_patches.features.logprobs.v2:score_drafts
      - target: vllm.v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker.compute_prompt_logprobs
        when: [v2_is_mature]
        params: [self, logits_fn, hidden_states, input_batch, all_token_ids, num_computed_tokens,
                 prompt_lens]
        wrap: ascend_patches.features.logprobs.v2:score_prompts
      - target: vllm_ascend.worker.v2.sample.logprob:compute_topk_logprobs
        vllm_ascend: ">=0.19,<0.31"
        when: [release_runs_its_kernels]
        params: [logits, num_logprobs, sampled_token_ids, ...]
        wrap: ascend_patches.features.logprobs.v2:rank_from_one
      - target: vllm_ascend._310p.worker.v2.sample.logprob:gather_logprobs
        when: [310p_v2_has_options]
        params: [logprobs, num_logprobs, token_ids]
        replace: ascend_patches.features.logprobs.v2:gather_logprobs_310p

  - id: v2_logprobs_310p
    since: "0.3"
    effect: crash
    summary: every kind of logprobs works on the 310P's V2 runner
    options: [logprobs, prompt_logprobs, logprob_token_ids, prompt_logprob_token_ids]
    errors: ["object is not subscriptable && prompt_logprob.py"]
    symptom: >-
      On the 310P's V2 runner, a request for its prompt's logprobs kills the server.
      `--logprobs-mode` and `logprob_token_ids` are ignored, with no error.
    why: >-
      vLLM scores a prompt with Triton kernels, which this chip lacks, and its own sampler knows only
      raw logprobs of the best tokens. The patch computes the others in torch.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.35.0rc1/vllm_ascend/_310p/worker/v2/sampler.py
    remove_when: The 310P's V2 runner reports logprobs as vLLM's does.
    notes: A step that filters a row and reports processed logprobs is the release's own.
    device: [310p]
    needs: [vllm_ascend]
    when: [310p_v2_has_options]
    watches:
      - vllm.v1.worker.gpu.sample.prompt_logprob:compute_prompt_logprobs_with_chunking
      - vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.apply_sampling_params
    uses:
      - vllm.sampling_params:SamplingParams.logprob_token_ids
      - vllm.config.model:ModelConfig.logprobs_mode
      - vllm.v1.outputs:LogprobsTensors
      - vllm.v1.worker.gpu.model_runner:GPUModelRunner.{model_config, prompt_logprobs_worker,
        req_states, sampler}
      - vllm.v1.worker.gpu.input_batch:InputBatch.{cu_num_logits_np, idx_mapping_np,
        num_computed_prefill_tokens_np, query_start_loc_np}
      - vllm.v1.worker.gpu.sample.output:SamplerOutput.{logprobs_tensors, sampled_token_ids}
      - vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler.sampler
      - vllm_ascend._310p.worker.v2.states:{Ascend310PRequestState.all_token_ids,
        Ascend310PStagedWriteTensor.np}
      - vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.{_apply_postprocess,
        _batch_max_num_logprobs, _batch_needs_logits_processing}
    after:
      - v2_step_310p  # it would report raw logprobs itself
      # With these, either order works.
      - v2_logprobs
      - v2_seeded_prefill_310p
    targets:
      - target: vllm_ascend._310p.worker.v2.model_runner:NPUModelRunner310V2.sample
        params: [self, ...]
        wrap: ascend_patches.features.logprobs.v2_310p:sample
        role: bookkeeping
        optional: true
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.add_request
        params: [self, req_idx, sampling_params]
        wrap: ascend_patches.features.logprobs.v2_310p:add_request
        role: bookkeeping
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.__call__
        params: [self, logits, input_batch]
        wrap: ascend_patches.features.logprobs.v2_310p:call
      - target: vllm_ascend._310p.worker.v2.rejection_sampler:RejectionSampler310V2.__call__
        params: [self, logits, input_batch, draft_logits]
        wrap: ascend_patches.features.logprobs.v2_310p:call
        optional: true
      - target: vllm.v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker.compute_prompt_logprobs
        params: [self, logits_fn, hidden_states, input_batch, all_token_ids, num_computed_tokens,
                 prompt_lens]
        wrap: ascend_patches.features.logprobs.v2_310p:score_prompts
        optional: true
      - target: vllm.v1.worker.gpu.sample.prompt_logprob:get_prompt_logprobs_token_ids
        params: [num_tokens, query_start_loc, idx_mapping, num_computed_tokens, all_token_ids]
        replace: ascend_patches.features.logprobs.v2_310p:next_tokens
        optional: true
      - target: vllm.v1.worker.gpu.sample.logprob:compute_topk_scores
        params: [logits, num_logprobs, sampled_token_ids, ...]
        replace: ascend_patches.features.logprobs.v2_310p:score_best
        optional: true
      - target: vllm.v1.worker.gpu.sample.logprob:compute_token_logprobs
        params: [logits, token_ids]
        replace: ascend_patches.features.logprobs.v2_310p:score_chosen
        optional: true

  - id: v2_forced_tokens_310p
    since: "0.3"
    effect: output
    summary: thinking budgets and traces work on the 310P's V2 runner
    options: [thinking_token_budget, trace_decode_token_ids]
    symptom: >-
      On the 310P's V2 runner, `thinking_token_budget` and `trace_decode_token_ids` are ignored, with
      no error.
    why: >-
      The chip's own sampler has neither. The patch follows each such request's tokens on the host,
      and forces the one that is due.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.35.0rc1/vllm_ascend/_310p/worker/v2/sampler.py
    remove_when: The 310P's V2 sampler has both.
    restart: The runner keeps a request's tokens only while a patch asks for them.
    notes: >-
      A batch with such a request waits for its tokens at each step, as one with penalties does.
      request_checks refuses a trace in a processed logprobs mode, whose values forcing would change.
    device: [310p]
    needs: [vllm_ascend]
    when: [310p_v2_has_options]
    uses:
      - vllm.sampling_params:SamplingParams.{thinking_token_budget, trace_decode_token_ids}
      - vllm.config.vllm:VllmConfig.reasoning_config
      - &markers_of_thought
        - vllm.config.reasoning:ReasoningConfig.{reasoning_end_token_ids,
          reasoning_start_token_ids, natural_reasoning_end_token_ids}
      - vllm.v1.worker.gpu.model_states.interface:ModelState.vllm_config
      - vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor.np
      - vllm.v1.worker.gpu.states:RequestState.{all_token_ids, prompt_len, total_len}
      - vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.req_states
    after: [min_tokens]  # either order works
    targets:
      - target: vllm_ascend._310p.worker.v2.model_state:_Ascend310PModelStateMixin.custom_sampler
        params: [self, sampler]
        wrap: ascend_patches.features.forced_tokens.v2_310p:custom_sampler
        role: bookkeeping
        optional: true
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.add_request
        params: [self, req_idx, sampling_params]
        wrap: ascend_patches.features.forced_tokens.v2_310p:add_request
        role: bookkeeping
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.needs_cpu_token_history
        params: [self, idx_mapping_np]
        wrap: ascend_patches.features.forced_tokens.v2_310p:or_has_a_script
        role: bookkeeping
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler._batch_needs_logits_processing
        params: [self, idx_mapping_np]
        wrap: ascend_patches.features.forced_tokens.v2_310p:or_has_a_script
        role: bookkeeping
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler._apply_postprocess
        params: [self, logits, expanded_idx_mapping, idx_mapping_np, input_ids, expanded_local_pos]
        wrap: ascend_patches.features.forced_tokens.v2_310p:apply_postprocess

  - id: draft_options
    since: "0.3"
    effect: output
    summary: min_p and logit_bias work with draft tokens
    options: [min_p, logit_bias]
    symptom: >-
      Under speculative decoding, a request with `min_p` or `logit_bias` is refused. vLLM 0.13 ignores
      both, with no error.
    why: >-
      The V1 runner leaves their logits processors out, since those know only one row a request. The
      patch puts them back, and applies both to the draft tokens' rows. The V2 sampler needs only the
      refusal lifted.
    upstream: https://github.com/vllm-project/vllm/blob/v0.23.0/vllm/v1/sample/logits_processor/__init__.py
    remove_when: vLLM 0.35 is the oldest in use.
    restart: It acts in the front end, and changes how the V1 runner's logits processors are built.
    notes: vLLM 0.14 to 0.16 go on refusing both.
    needs: [vllm_ascend]
    when: [ascend_v1_is_known]
    skip: [v1_is_gone, ascend_v1_is_gone]
    watches: [vllm.v1.sample.logits_processor.builtin:LogitBiasLogitsProcessor.update_state]
    uses:
      - vllm.sampling_params:SamplingParams.{min_p, logit_bias}
      - vllm.config.vllm:VllmConfig.speculative_config
      - vllm.v1.sample.logits_processor.builtin:{LogitBiasLogitsProcessor, MinPLogitsProcessor}
      - vllm.v1.sample.logits_processor.builtin:LogitBiasLogitsProcessor.{biases, bias_tensor}
      - vllm.v1.sample.logits_processor.builtin:MinPLogitsProcessor.{min_p, min_p_count}
      - vllm.v1.sample.logits_processor.state:LogitsProcessors.{argmax_invariant,
        non_argmax_invariant}
      - vllm.v1.sample.metadata:SamplingMetadata.{all_greedy, logitsprocs, temperature}
      - vllm.v1.spec_decode.metadata:SpecDecodeMetadata.num_draft_tokens
    # min-p comes after every other edit.
    after: [min_tokens, v1_thinking_budget, v1_allowed_tokens, v1_rejection_penalties]
    targets:
      # A front end loads only the first one's module.
      - target: vllm.sampling_params:SamplingParams._validate_spec_decode
        vllm: ">=0.17"
        params: [self, speculative_config]
        value: ascend_patches.features.draft_options.v1:let_through
      - target: vllm.v1.sample.logits_processor:build_logitsprocs
        vllm: "<0.17"
        params: [vllm_config, device, is_pin_memory, ...]
        wrap: ascend_patches.features.draft_options.v1:build_logitsprocs
        role: bookkeeping
      - target: vllm.v1.sample.logits_processor:build_logitsprocs
        vllm: ">=0.17"
        params: [vllm_config, device, is_pin_memory, ...]
        wrap: ascend_patches.features.draft_options.v1:build_logitsprocs
        role: bookkeeping
        optional: true
      - target: vllm.v1.sample.rejection_sampler:RejectionSampler.apply_logits_processors
        params: [self, logits, sampling_metadata, metadata]
        wrap: ascend_patches.features.draft_options.v1:process_drafts
        optional: true
      - target: vllm_ascend.sample.rejection_sampler:AscendRejectionSampler.apply_logits_processors
        vllm_ascend: ">=0.23"
        params: [self, logits, sampling_metadata, metadata]
        wrap: ascend_patches.features.draft_options.v1:process_drafts
        optional: true

  - id: v1_thinking_budget
    since: "0.2"
    effect: output
    summary: thinking ends when its token budget is spent
    options: [thinking_token_budget]
    symptom: >-
      On the V1 runner, `thinking_token_budget` is ignored, with no error. From vllm-ascend 0.27 it
      can end another request's thinking instead.
    why: >-
      vllm-ascend's batch has no holder for the budgets, and vLLM's holder keeps a budget in the old
      row when two requests swap. The patch brings its own, which counts as vLLM's V2 sampler does.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/13060
    remove_when: No release with the V1 runner is in use.
    restart: The batch keeps the holder that it gave it.
    notes: A batch with a budget waits for the last step's tokens, as it does in vLLM.
    needs: [vllm_ascend]
    when: [ascend_v1_is_known]
    skip:
      - v1_is_gone
      - ascend_v1_is_gone
      - v1_holds_no_thinking_budgets
    watches: [vllm.v1.sample.sampler:Sampler.apply_logits_processors]
    uses:
      - vllm.sampling_params:SamplingParams.thinking_token_budget
      - vllm.v1.worker.gpu_input_batch:CachedRequestState.sampling_params
      - vllm.v1.worker.gpu_input_batch:InputBatch.{req_output_token_ids,
        thinking_budget_state_holder}
      - vllm.v1.sample.metadata:SamplingMetadata.{output_token_ids, spec_token_ids,
        thinking_budget_state_holder}
      - vllm.v1.sample.logits_processor.builtin:process_dict_updates
      - vllm.v1.sample.thinking_budget_state:ThinkingBudgetStateHolder.{apply_to_logits,
        has_tracked_requests, sync_batch, update_state}
      - vllm.config.vllm:VllmConfig.reasoning_config
      - *markers_of_thought
      - vllm_ascend.ascend_config:{get_ascend_config, _INIT_VLLM_CONFIG}
      - vllm_ascend.ascend_config:AscendConfig.vllm_config
    after: [v1_seeded_310p, min_tokens]  # either order works
    targets:
      - target: vllm.v1.worker.gpu_input_batch:InputBatch.add_request
        params: [self, request]
        wrap: ascend_patches.features.thinking.v1:add_request
      - target: vllm.v1.worker.gpu_input_batch:InputBatch._make_sampling_metadata
        vllm: "<0.24"
        params: [self]
        wrap: ascend_patches.features.thinking.v1:list_outputs
        role: bookkeeping
      - target: vllm_ascend.sample.rejection_sampler:AscendRejectionSampler.apply_logits_processors
        vllm_ascend: ">=0.23,<0.27"
        params: [self, logits, sampling_metadata, metadata]
        wrap: ascend_patches.features.thinking.v1:process_drafts

  - id: v2_thinking_budget
    since: "0.3"
    effect: output
    summary: a thinking budget leaves a tool call alone
    options: [thinking_token_budget]
    symptom: >-
      On the V2 runner, a model goes from thinking straight into a tool call, and the end of
      thinking is forced into the middle of that call when `thinking_token_budget` runs out.
    why: >-
      vLLM looks only for the closing tag, though parsers such as Qwen3's also end a thought at a tool
      call. The patch runs vLLM's own search for each token that the parser takes for an end.
    upstream: https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/worker/gpu/sample/thinking_budget.py
    remove_when: vLLM's V2 budget knows a parser's implicit ends.
    restart: It builds its tables with the sampler.
    needs: [vllm_ascend]
    skip:
      - 310p_has_its_own_v2
      - vllm: "<0.28"
        reason: "no such target: this release's V2 sampler has no thinking budget"
    watches: [vllm.v1.worker.gpu.sample.thinking_budget:apply_thinking_budget]
    uses:
      - *markers_of_thought
      - vllm.v1.worker.gpu.sample.thinking_budget:{_COLD_SCAN_BLOCK,
        _update_committed_marker_cache_kernel}
      - vllm.v1.worker.gpu.sample.thinking_budget:ThinkingBudgetState.{_reset_reqs, device, enabled,
        max_num_reqs, reasoning_start_token_ids, req_states, thinking_token_budget,
        use_thinking_budget}
      - vllm.v1.worker.gpu.sample.logits_processor:LogitsContext.{idx_mapping, idx_mapping_np,
        input_ids}
      - vllm.v1.worker.gpu.states:RequestState.{all_token_ids, total_len}
      - vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor.gpu
    targets:
      - target: vllm.v1.worker.gpu.sample.thinking_budget:ThinkingBudgetState.apply
        params: [self, logits, ...]
        wrap: ascend_patches.features.thinking.v2:apply
      - target: vllm.v1.worker.gpu.sample.thinking_budget:ThinkingBudgetState.__init__
        params: [self, req_states, reasoning_config]
        wrap: ascend_patches.features.thinking.v2:init
        role: bookkeeping
      - target: vllm.v1.worker.gpu.sample.thinking_budget:ThinkingBudgetState.apply_staged_writes
        params: [self]
        wrap: ascend_patches.features.thinking.v2:apply_staged_writes
        role: bookkeeping

  - id: real_tokens
    since: "0.2"
    effect: output
    summary: a row of NaN still gives a real token
    symptom: >-
      When a row of logits is NaN, or all of its tokens are banned, the sampled id is -1 or lies
      past the vocabulary. The request then stalls, or gets that id, with no error.
    why: >-
      No token wins the draw, so the kernel that replaces a rejected draft token, and the 310P's
      search, return where they started or ended. The patch moves such an id into the vocabulary.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/14098
    remove_when: No release with the V1 runner is in use.
    notes: The token means nothing, as on any device; the other requests are served.
    needs: [vllm_ascend]
    when: [ascend_v1_is_known]
    skip:
      - ascend_v1_is_gone
      - vllm_ascend: "<0.26"
        device: [310p]
        reason: on the 310P this vllm-ascend draws by argmax, which always gives a real token
    after: [v1_seeded_recovery]  # either order works
    targets:
      - target: vllm_ascend.sample.rejection_sampler:sample_recovered_tokens
        params: [max_spec_len, num_draft_tokens, cu_num_draft_tokens, draft_token_ids, draft_probs,
                 target_probs, ...]
        wrap: ascend_patches.features.drafts.real_tokens:sample_recovered_tokens
      - target: vllm_ascend._310p.sample.sampler:_sample_from_cdf_310p
        vllm_ascend: ">=0.26"
        device: [310p]
        params: [weights, uniforms]
        wrap: ascend_patches.features.drafts.real_tokens:sample_from_cdf

  - id: v1_draft_bounds
    since: "0.2"
    effect: crash
    summary: steps with draft tokens stay inside their tensors
    errors: ["The size of tensor a (*) must match the size of tensor b (*) && probs.div_(self.q)"]
    symptom: >-
      On the V1 runner, speculative decoding can kill the server with an address error in a
      rejection kernel. With `enable_async_exponential`, a random request always kills it.
    why: >-
      vllm-ascend's kernels read the 4 bytes before their table of draft counts, which faults if the
      table begins a block of device memory. Its early noise has a row for each draft token too. The
      patch puts a margin before the table, and cuts the noise to the requests.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.30.0rc2/vllm_ascend/ops/triton/reject_sample.py
    remove_when: vllm-ascend 0.27 is the oldest in use.
    notes: >-
      The address error needs a chip. The tests show, in Triton's interpreter, the read outside the
      table's memory, and that the margin holds it.
    needs: [vllm_ascend, triton]
    skip:
      - v1_is_gone
      - vllm_ascend: ">=0.27"
        reason: this vllm-ascend masks the read itself, and draws no early noise
    uses:
      - vllm.v1.spec_decode.metadata:SpecDecodeMetadata.cu_num_draft_tokens
      - vllm_ascend.sample.sampler:AscendTopKTopPSampler.q
    targets:
      - target: vllm.v1.spec_decode.metadata:SpecDecodeMetadata.__post_init__
        vllm_ascend: "!=0.18.*"
        params: [self]
        wrap: ascend_patches.features.drafts.bounds:add_margin
      - target: vllm_ascend.sample.sampler:AscendTopKTopPSampler.forward_native
        vllm_ascend: "<0.25"
        params: [self, logits, ...]
        wrap: ascend_patches.features.drafts.bounds:trim_noise

  - id: length_limit
    since: "0.3"
    effect: crash
    summary: a request can run up to the length limit
    errors:
      - "could not broadcast input array from shape && ngram_proposer.py"
    symptom: >-
      A request that comes near `max_model_len` kills the server or never ends: with n-gram draft
      tokens, on the 310P with EAGLE, MTP or pipeline stages, or as an embedding of exactly that
      length. An EAGLE head with fewer positions than the model fails once a request outgrows it.
    why: >-
      The n-gram drafter writes past the request's row. The 310P subtracts rejected draft tokens
      twice, so it drops a short step's tokens or attends to too few; its early pipeline stages
      count a token for each chunk of a prompt. The scheduler pads a request past the limit, and keeps
      a place for a token that an embedding never has. The patch corrects each count, and
      lengthens the drafter's rotary table.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.23.0/vllm_ascend/spec_decode/ngram_proposer.py
    remove_when: vLLM 0.32 is the oldest in use.
    notes: A drafter whose rotary embedding depends on its length, as with YaRN, is not lengthened.
    restart: The engine builds its scheduler and its drafter at the start.
    needs: [vllm_ascend]
    skip:
      - vllm: ">=0.32"
        reason: this release keeps requests within the limit itself
    uses:
      - vllm.v1.core.sched.scheduler:Scheduler.{vllm_config, max_model_len, num_spec_tokens,
        _select_waiting_queue_for_scheduling, _make_cached_request_data}
      - vllm.v1.core.sched.request_queue:RequestQueue.peek_request
      - vllm.v1.request:Request.num_tokens
      - vllm.config.vllm:VllmConfig.model_config
      - vllm.config.model:ModelConfig.{runner_type, max_model_len, hf_config}
      - transformers:PretrainedConfig.{rope_parameters, max_position_embeddings}
      - vllm.config.speculative:SpeculativeConfig.{draft_model_config, target_model_config}
      - vllm.v1.worker.gpu_model_runner:GPUModelRunner.{use_async_spec_decode, input_batch,
        requests, optimistic_seq_lens_cpu, discard_request_mask}
      - vllm_ascend.worker.model_runner_v1:NPUModelRunner.{discard_request_indices,
        num_discarded_requests}
      - vllm.v1.worker.gpu_input_batch:{InputBatch.num_computed_tokens_cpu, InputBatch.num_reqs,
        InputBatch.req_ids, CachedRequestState.num_tokens}
      - vllm.v1.utils:CpuGpuBuffer.{np, copy_to_gpu}
    targets:
      - target: &scheduler_class vllm.config.scheduler:SchedulerConfig.get_scheduler_cls
        params: [self]
        wrap: ascend_patches.features.scheduling.schedulers:embed_whole_length
      - target: *scheduler_class
        vllm: ">=0.25,<0.29"
        params: [self]
        wrap: ascend_patches.features.scheduling.schedulers:pad_only_with_room
      - target: vllm.config.speculative:SpeculativeConfig.__post_init__
        vllm: "<0.27"
        params: [self]
        wrap: ascend_patches.features.scheduling.length:lengthen_drafter
      - target: vllm_ascend.spec_decode.ngram_proposer:NgramProposer.generate_token_ids
        vllm_ascend: "<0.16"
        params: [self, valid_sampled_token_ids, ...]
        wrap: ascend_patches.features.scheduling.length:propose_ngrams
        optional: true
      - target: vllm_ascend.spec_decode.ngram_proposer:AscendNgramProposer.propose
        vllm_ascend: ">=0.16,<0.24"
        params: [self, ...]
        wrap: ascend_patches.features.scheduling.length:propose_ngrams
        optional: true
      - target: vllm_ascend._310p.model_runner_310p:NPUModelRunner310._prepare_inputs
        vllm_ascend: ">=0.23,<0.31"
        device: [310p]
        params: [self, scheduler_output, num_scheduled_tokens]
        wrap: ascend_patches.features.scheduling.length:prepare_inputs_310p
        optional: true

  - id: draft_placeholders
    since: "0.3"
    effect: crash
    summary: a draft token of -1 is rejected, and never reaches the model
    errors: ["index out of range in self && vocab_parallel_embedding.py"]
    symptom: >-
      With EAGLE or MTP, a request that misses a step, as happens near the length limit, kills the
      server in the embedding. At a temperature above 0 it can lose a token.
    why: >-
      The scheduler writes -1 for draft tokens, and the runner fills them in only for requests of the
      step before. The model and the rejection sampler use -1 as an index. The patch gives them
      token 0, and ends the step's output there.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.21.0rc1/vllm_ascend/sample/rejection_sampler.py
    remove_when: vllm-ascend 0.21 is the oldest in use.
    after: [v1_no_triton]  # either order works
    needs: [vllm_ascend]
    skip:
      - vllm_ascend: ">=0.21"
        reason: this vllm-ascend hides and rejects the placeholders itself
    uses:
      - vllm.v1.worker.gpu_model_runner:GPUModelRunner.input_ids
      - vllm.v1.utils:CpuGpuBuffer.gpu
      - vllm.v1.sample.metadata:SamplingMetadata.all_greedy
    targets:
      - target: vllm_ascend.sample.rejection_sampler:rejection_sample
        params: [draft_token_ids, num_draft_tokens, max_spec_len, cu_num_draft_tokens, draft_probs, ...]
        wrap: ascend_patches.features.scheduling.placeholders:rejection_sample
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner._calc_spec_decode_metadata
        params: [self, num_draft_tokens, ...]
        wrap: ascend_patches.features.scheduling.placeholders:hide_from_model
        optional: true

  - id: pause_and_reset
    since: "0.3"
    effect: output
    summary: a pause or a cache reset loses no token
    errors:
      - "assert not prompt_logprobs_tensors"
    symptom: >-
      After `reset_prefix_cache(reset_running_requests=True)`, or a pause or sleep with
      `mode="keep"`, answers lack tokens, with no error. Prompt logprobs are lost, or kill the
      server, and a seeded answer changes. After `wake_up(["weights"])`, requests run without their
      KV cache. The dynamic-batch scheduler starts requests during a pause.
    why: >-
      A reset throws away the results of steps that are under way, and counts them wrongly. The patch
      lets those steps finish first. It also keeps the scheduler paused until all memory is back.
    upstream: https://github.com/vllm-project/vllm/blob/v0.23.0/vllm/v1/core/sched/async_scheduler.py
    remove_when: vLLM 0.34 is the oldest in use.
    restart: It acts in the engine core.
    needs: [vllm_ascend]
    skip:
      - vllm: ">=0.34"
        reason: this release has only the V2 runner, which computes again what a reset throws away
    uses:
      - vllm.v1.engine.core:EngineCore.{batch_queue, scheduler, resume_scheduler, model_executor}
      - vllm.v1.core.sched.scheduler:Scheduler.{running, update_from_output, schedule, _pause_state}
      - vllm_ascend.core.scheduler_dynamic_batch:SchedulerDynamicBatch
      - vllm.v1.request:Request.discard_latest_async_tokens
      - vllm.v1.executor.abstract:Executor.is_sleeping
    watches: [vllm.v1.engine.core:EngineCore.step_with_batch_queue]
    targets:
      - target: vllm.v1.engine.core:EngineCore.reset_prefix_cache
        params: [self, reset_running_requests, reset_connector]
        wrap: ascend_patches.features.scheduling.pause:reset_prefix_cache
      - target: vllm.v1.engine.core:EngineCore.wake_up
        when: [engine_can_pause]
        vllm: "<0.24"
        params: [self, tags]
        wrap: ascend_patches.features.scheduling.pause:wake_up
      - target: vllm_ascend.core.scheduler_dynamic_batch:SchedulerDynamicBatch.schedule
        when: [engine_can_pause]
        vllm_ascend: "<0.24"
        params: [self]
        wrap: ascend_patches.features.scheduling.pause:schedule_dynamic_batch
        optional: true

  - id: v1_launcher_stages
    since: "0.3"
    effect: crash
    summary: pipeline stages run under external_launcher
    errors:
      - "Timed out waiting && in _pp_broadcast_prev_sampled_token_ids"
    symptom: >-
      With `external_launcher`, pipeline stages and async scheduling, which is the default, the
      first request hangs.
    why: >-
      Every stage samples under that launcher, so none waits for the last stage's tokens.
      vllm-ascend broadcasts them all the same. The patch leaves that broadcast out, as vLLM does.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.23.0/vllm_ascend/worker/model_runner_v1.py
    remove_when: vllm-ascend 0.24 is the oldest in use.
    needs: [vllm_ascend]
    skip:
      - vllm_ascend: "<0.17"
        reason: this vllm-ascend does not broadcast the last stage's tokens
      - vllm_ascend: ">=0.24"
        reason: this vllm-ascend does not broadcast the last stage's tokens
    uses: [vllm.v1.worker.gpu_model_runner:GPUModelRunner.broadcast_pp_output]
    targets:
      - target: vllm.v1.worker.gpu_model_runner:GPUModelRunner._pp_broadcast_prev_sampled_token_ids
        params: [self, sampled_token_ids]
        wrap: ascend_patches.features.launcher_stages.v1:send_tokens

  - id: waiting_requests
    since: "0.3"
    effect: crash
    summary: a waiting or preempted request starts, and not too soon
    errors:
      - "assert len(scheduled_loras) <= self.lora_config.max_loras"
      - "assert request.num_output_placeholders >= 0 && recompute_scheduler.py"
    symptom: >-
      With balanced scheduling or dynamic batches, a request with a grammar never starts. With LoRA
      and pipeline stages or draft tokens, more adapters run than `max_loras`, and the server dies.
      A preemption kills vllm-ascend 0.26's recompute scheduler, and with three or more pipeline
      stages it can repeat a token. With dynamic batches and priorities, a preempted request still runs.
    why: >-
      vLLM puts a request with a grammar in a queue that those schedulers never read, counts only one
      step's adapters, and loses count of a preempted request's pending tokens. The patch uses the
      queue that is read, counts all running adapters, and resumes a request once its tokens are back.
    upstream: https://github.com/vllm-project/vllm/blob/v0.33.0/vllm/v1/core/sched/scheduler.py
    remove_when: vLLM 0.33, which counts all adapters, is the oldest in use.
    restart: The engine builds its scheduler at the start.
    after: [length_limit]  # either order works
    needs: [vllm_ascend]
    skip:
      - vllm: "<0.18"
        reason: "no such target: this release's scheduler has other queues"
      - vllm: ">=0.31"
        reason: "no such target: this release's scheduler has other queues"
    uses:
      - vllm.v1.core.sched.scheduler:Scheduler.{running, waiting, lora_config,
        _enqueue_waiting_request, _select_waiting_queue_for_scheduling, _make_cached_request_data,
        _preempt_request, schedule, max_num_running_reqs, parallel_config}
      - vllm.config.parallel:ParallelConfig.pipeline_parallel_size
      - vllm.v1.core.sched.request_queue:RequestQueue.{add_request, peek_request}
      - vllm.v1.request:Request.{lora_request, num_output_placeholders}
      - vllm.lora.request:LoRARequest.lora_int_id
      - vllm.config.lora:LoRAConfig.max_loras
    targets:
      - target: *scheduler_class
        params: [self]
        wrap: ascend_patches.features.scheduling.schedulers:count_idle_adapters
      - target: *scheduler_class
        vllm: "<0.27"
        params: [self]
        wrap: ascend_patches.features.scheduling.schedulers:resume_after_results
      - target: vllm_ascend.patch.platform.patch_balance_schedule:BalanceScheduler.__init__
        vllm_ascend: "<0.22"
        params: [self, ...]
        wrap: ascend_patches.features.scheduling.schedulers:keep_one_queue
        optional: true
      - target: vllm_ascend.core.scheduler_dynamic_batch:SchedulerDynamicBatch.__init__
        vllm_ascend: "<0.22"
        params: [self, ...]
        wrap: ascend_patches.features.scheduling.schedulers:keep_one_queue
        optional: true
      - target: vllm_ascend.core.scheduler_dynamic_batch:SchedulerDynamicBatch.__init__
        vllm_ascend: "<0.20"  # after that, no engine can build it
        params: [self, ...]
        wrap: ascend_patches.features.scheduling.schedulers:leave_out_the_preempted
        optional: true
        uses:
          - vllm.v1.core.sched.scheduler:Scheduler._update_after_schedule
          - vllm.v1.request:Request.request_id
          - vllm.v1.core.sched.output:SchedulerOutput.{num_scheduled_tokens, scheduled_encoder_inputs,
            scheduled_spec_decode_tokens, total_num_scheduled_tokens}
      - target: vllm_ascend.core.recompute_scheduler:RecomputeScheduler.__init__
        vllm_ascend: "==0.26.*"
        params: [self, ...]
        wrap: ascend_patches.features.scheduling.schedulers:keep_pending_tokens
        optional: true

  - id: batch_jobs
    since: "0.3"
    effect: crash
    summary: the batch-job scheduler survives aborts and many jobs
    errors:
      - "Maximum number of jobs"
      - "Invalid request status: FINISHED_ABORTED"
    symptom: >-
      With `batch_job_sched_config`, the server dies at the first job beyond `max_jobs` since its
      start, or when a client that waits for room hangs up. A tiny cache starts no request.
    why: >-
      The scheduler raises an error for one job too many, remembers an aborted request as the next,
      and reserves blocks when nothing runs. The patch keeps the statistics of the newest `max_jobs`
      jobs, serves all, forgets that request, and reserves only for running ones.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.35.0rc1/vllm_ascend/core/batch_job_aware_scheduler.py
    remove_when: vllm-ascend 0.35 is the oldest in use, and a job beyond the limit harms no other.
    restart: The engine builds its scheduler at the start.
    after: [length_limit, waiting_requests]  # either order works
    vllm_ascend: ">=0.25"
    needs: [vllm_ascend]
    uses:
      - vllm_ascend.core.batch_job_aware_scheduler:BatchJobAwareRequestQueue.{_config, _peeked,
        remove_request}
      - vllm_ascend.core.batch_job_aware_scheduler:JobDecodeEstimator.{_config, _job_stats, observe}
      - vllm_ascend.core.batch_job_aware_scheduler:RunningBlockReserver.predict
      - vllm_ascend.core.batch_job_aware_scheduler:BatchJobAwareScheduler.{waiting, _block_reserver,
        _job_decode_estimator}
      - vllm_ascend.ascend_config:BatchJobSchedConfig.max_jobs
      - vllm.v1.core.sched.scheduler:Scheduler.running
    targets:
      - target: *scheduler_class
        params: [self]
        wrap: ascend_patches.features.scheduling.batch_jobs:scheduler_class

  - id: v1_reduce_sample
    since: "0.2"
    effect: output
    summary: every option works with enable_reduce_sample
    errors:
      - "zero-size array to reduction operation maximum && max_topk"
      - "index * is out of bounds for dimension 1 && in gather_logprobs"
    symptom: >-
      With `enable_reduce_sample`, logprobs cover one rank's tokens; bias, masks and grammars hit the
      wrong tokens or kill the server, as does a large top-k; and the last rank's ids are shifted if
      the vocabulary was padded. On some starts, any top-k kills it. With EAGLE, the server does not
      start.
    why: >-
      Each rank keeps its own slice of the logits, but only greedy and top-k sampling know that. The
      patch gives the slices one width, and gathers the logits for any step that needs more.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/13468
    remove_when: vllm-ascend 0.30, which has no such setting, is the oldest in use.
    notes: >-
      A step keeps its slices if every request is greedy, or every one has a top-k below a slice's
      width, and none has another option than temperature, top-p and penalties. There, top-k may drop
      a token that ties with the k-th. Without the setting the patch does nothing.
    needs: [vllm_ascend]
    skip:
      - vllm_ascend: "<0.20"
        reason: "no such target: this vllm-ascend has no enable_reduce_sample"
      - vllm_ascend: ">=0.30"
        reason: "no such target: this vllm-ascend has no enable_reduce_sample"
    watches: [vllm_ascend.worker.model_runner_v1:NPUModelRunner._sample]
    uses:
      - vllm.v1.worker.gpu_model_runner:GPUModelRunner.{execute_model_state, input_batch,
        num_prompt_logprobs, sampler}
      - vllm_ascend.worker.model_runner_v1:ExecuteModelState.logits
      - vllm.v1.worker.gpu_input_batch:InputBatch.{all_greedy, num_reqs, sampling_metadata,
        top_k_cpu, vocab_size}
      - vllm.v1.sample.metadata:SamplingMetadata.{allowed_token_ids_mask, bad_words_token_ids,
        generators, logitsprocs, logprob_token_ids, max_num_logprobs, thinking_budget_state_holder}
      - vllm.v1.sample.logits_processor.state:LogitsProcessors.all
      - vllm.v1.sample.logits_processor.builtin:MinPLogitsProcessor.min_p_count
      - vllm.v1.sample.logits_processor.builtin:LogitBiasLogitsProcessor.biases
      - vllm.v1.sample.logits_processor.builtin:MinTokensLogitsProcessor.min_toks
      - vllm.v1.sample.thinking_budget_state:ThinkingBudgetStateHolder.has_tracked_requests
      - vllm.distributed.parallel_state:get_tp_group
      - vllm.distributed.parallel_state:GroupCoordinator.{all_gather, rank_in_group}
      - vllm.model_executor.layers.logits_processor:LogitsProcessor.org_vocab_size
      - vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding.shard_indices
      - vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbeddingShardIndices.num_org_elements_padded
      - vllm_ascend.ascend_config:get_ascend_config
      - vllm_ascend.ascend_config:AscendConfig.enable_reduce_sample
      - vllm_ascend.sample.sampler:AscendSampler.prepare_sampling
    after:
      - v1_grammar_mask  # the mask needs the gathered logits, and hides the grammar from those below
      - v1_async_history  # either order works
    targets:
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner.sample_tokens
        params: [self, grammar_output]
        wrap: ascend_patches.features.reduce_sample.v1:sample_tokens
      - target: vllm_ascend.ops.vocab_parallel_embedding:AscendLogitsProcessor._get_logits_normal
        params: [self, hidden_states, lm_head, embedding_bias]
        wrap: ascend_patches.features.reduce_sample.v1:pad_shard
        role: traced
      - target: vllm_ascend.spec_decode.llm_base_proposer:AscendSpecDecodeBaseProposer.load_model
        params: [self, model]
        wrap: ascend_patches.features.reduce_sample.v1:load_drafter
        role: bookkeeping
        uses:
          - vllm.model_executor.models.llama_eagle:EagleLlamaForCausalLM.{logits_processor, model}

  - id: v1_pipeline_chunks
    since: "0.3"
    effect: output
    summary: with pipeline stages, the first stage reads the right tokens
    symptom: >-
      With pipeline stages and async scheduling, an answer can repeat tokens or go wrong if its
      prompt was split between steps. Before vllm-ascend 0.24, so can one that misses a step, with
      three or more stages. From 0.24, so can one with draft tokens and no async scheduling, as
      with n-grams.
    why: >-
      From vllm-ascend 0.24, the first stage learns a request's last token from the scheduler, so
      the request must wait for it. That wait ends at the output of an earlier chunk, which has no
      token. The patch keeps the request waiting while any of its steps is under way, and tells that
      stage of the accepted draft tokens. Earlier
      releases have no wait, so the patch adds one for a request that has missed a step. Before 0.21,
      and on the 310P before 0.23, an early stage also takes a chunk's sample for a token of the
      prompt. There the patch turns async scheduling off, with a warning.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.26.0rc1/vllm_ascend/patch/platform/patch_pp_mtp.py
    remove_when: No release with the V1 runner is in use.
    restart: It acts in the engine too, not only in the workers.
    needs: [vllm_ascend]
    when: [ascend_v1_is_known]
    skip:
      - v1_is_gone
      - ascend_v1_is_gone
      - vllm_ascend: "<0.16"
        reason: with pipeline stages, this release waits for each token itself
    watches: [vllm_ascend.patch.platform.patch_pp_mtp:_patch_scheduler_update_from_output]
    uses:
      - vllm_ascend.patch.platform.patch_pp_mtp:{_PP_IN_FLIGHT_STEP, _use_pp_ipc_runtime_patch}
      - vllm.v1.engine.core:EngineCore.{batch_queue, scheduler}
      - vllm.v1.core.sched.scheduler:Scheduler.{requests, use_pp, vllm_config, update_from_output}
      - vllm.v1.core.sched.output:SchedulerOutput.num_scheduled_tokens
      - vllm.v1.request:Request.{is_prefill_chunk, next_decode_eligible_step, max_tokens,
        num_output_placeholders, num_output_tokens}
      - vllm.config.vllm:VllmConfig.{parallel_config, scheduler_config}
      - vllm.config.parallel:ParallelConfig.pipeline_parallel_size
      - vllm.config.scheduler:SchedulerConfig.async_scheduling
    targets:
      - target: vllm.v1.engine.core:EngineCore.step_with_batch_queue
        when: [stages_hold_requests_back]
        params: [self]
        wrap: ascend_patches.features.pipeline.engine:step
        role: traced  # so that the workers' errors are not counted as ours
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner._update_states
        when: [stages_hold_requests_back]
        params: [self, scheduler_output]
        wrap: ascend_patches.features.pipeline.v1:update_states
        role: traced
        optional: true
        uses:
          - vllm.distributed.parallel_state:get_pp_group
          - vllm.distributed.parallel_state:GroupCoordinator.is_last_rank
          - vllm.v1.worker.gpu_model_runner:GPUModelRunner.{speculative_config,
            use_async_scheduling, requests}
          - vllm.v1.core.sched.output:{SchedulerOutput.scheduled_cached_reqs,
            CachedRequestData.all_token_ids}
          - vllm.v1.worker.gpu_input_batch:CachedRequestState.{output_token_ids, num_prompt_tokens}
      - target: vllm.v1.engine.core:EngineCore.step_with_batch_queue
        vllm_ascend: ">=0.21,<0.24"
        params: [self]
        wrap: ascend_patches.features.pipeline.engine:step_after_missed_results
        role: traced
      - target: vllm.config.vllm:VllmConfig.__post_init__
        when: [async_stages_lose_tokens]
        params: [self]
        wrap: ascend_patches.features.pipeline.config:schedule_synchronously
        role: traced  # so that a bad setting is not counted as our error
      - target: vllm.config.vllm:VllmConfig.__post_init__
        when: [async_stages_lose_tokens_on_310p]
        params: [self]
        wrap: ascend_patches.features.pipeline.config:schedule_synchronously
        role: traced

  - id: v1_shared_lm_head
    since: "0.3"
    effect: crash
    summary: prompt logprobs work with the LM head's own tensor parallelism
    options: [prompt_logprobs]
    symptom: &shared_lm_head_symptom >-
      With `lmhead_tensor_parallel_size`, one request for `prompt_logprobs`, or for `echo` with
      logprobs, hangs or kills every replica.
    errors:
      - "in _get_prompt_logprobs_dict && in _get_logits_lmheadtp"
      - "value cannot be converted to type && in _align_tensor_and_indices"
      - "The expanded size of the tensor && in _run_merged_draft && in execute_dummy_batch"
    why: &shared_lm_head_why >-
      Each call of that head is a collective of several replicas, and only one of them makes the
      calls for a prompt. With the patch they agree on those calls, and all take part.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.23.0/vllm_ascend/ops/vocab_parallel_embedding.py
    remove_when: No release with the V1 runner is in use.
    restart: &shared_lm_head_restart Replicas cannot all switch at the same step.
    notes: >-
      Each step has one more all-reduce, of one number, between the replicas' hosts. The patch also
      keeps an idle replica's drafter within the rows that the head takes, which another replica's
      long prompt would exceed. Without that setting it does nothing.
    needs: [vllm_ascend]
    when: [ascend_v1_is_known]
    skip: [v1_is_gone, ascend_v1_is_gone]
    watches: [vllm_ascend.worker.model_runner_v1:NPUModelRunner.sample_tokens]
    uses:
      - &what_turns_read
        - vllm_ascend.utils:lmhead_tp_enable
        - vllm_ascend.distributed.parallel_state:get_lmhead_tp_group
        - vllm.distributed.parallel_state:GroupCoordinator.cpu_group
        - vllm.model_executor.models.interfaces_base:VllmModelForTextGeneration.compute_logits
      - vllm.v1.worker.gpu_model_runner:GPUModelRunner.{drafter, max_num_reqs, model,
        uniform_decode_query_len}
      - vllm_ascend.spec_decode.llm_base_proposer:AscendSpecDecodeBaseProposer._runnable
    after: [v1_logprobs]  # either order works
    targets:
      - target: vllm.v1.worker.gpu_model_runner:GPUModelRunner._get_prompt_logprobs_dict
        params: [self, hidden_states, num_scheduled_tokens]
        wrap: ascend_patches.features.lm_head.v1:score_prompts
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner._dummy_run
        params: [self, num_tokens, ...]
        wrap: ascend_patches.features.lm_head.v1:dummy_run
        role: traced  # so that the model's errors are not counted as ours

  - id: v2_shared_lm_head
    since: "0.3"
    effect: crash
    summary: prompt logprobs work with the LM head's own tensor parallelism
    options: [prompt_logprobs, prompt_logprob_token_ids]
    symptom: *shared_lm_head_symptom
    errors:
      - "not supported with lmhead TP"
    why: *shared_lm_head_why
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.35.0rc1/vllm_ascend/worker/v2/model_runner.py
    remove_when: vllm-ascend's V2 runner scores prompts with that head.
    restart: *shared_lm_head_restart
    notes: >-
      Each step has one more all-reduce, of one number, between the replicas' hosts. Without that
      setting the patch does nothing.
    needs: [vllm_ascend]
    skip:
      - v2_cannot_share_the_lm_head
      - when: [310p_has_its_own_v2]
        reason: the 310P's V2 runner has no data parallelism
    watches: [vllm.v1.worker.gpu.model_runner:GPUModelRunner.sample_tokens]
    uses:
      - *what_turns_read
      - vllm.v1.worker.gpu.model_runner:GPUModelRunner.{model, prompt_logprobs_worker}
      - vllm.v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker.{compute_prompt_logprobs,
        compute_prompt_token_id_logprobs, uses_prompt_logprobs}
    targets:
      - target: vllm_ascend.worker.v2.model_runner:NPUModelRunner.sample_tokens
        params: [self, grammar_output]
        wrap: ascend_patches.features.lm_head.v2:sample_tokens
      - target: vllm_ascend.worker.v2.model_runner:NPUModelRunner._dummy_run
        params: [self, num_tokens, ...]
        wrap: ascend_patches.features.lm_head.turns:dummy_run
        role: traced  # so that the model's errors are not counted as ours

  - id: v2_fp32_logits
    since: "0.2"
    effect: output
    summary: small biases count; low temperatures do not overflow
    symptom: >-
      On vLLM 0.26's V2 runner, a small bias or penalty is rounded away, and a low temperature turns
      fp16 logits into infinity, with no error.
    why: >-
      That release writes each stage's result back in the model's dtype. The patch gives those steps
      an fp32 copy, as the releases before and after do.
    upstream: https://github.com/vllm-project/vllm/blob/v0.27.0/vllm/v1/worker/gpu/sample/sampler.py
    remove_when: vLLM 0.27 is the oldest in use.
    needs: [vllm_ascend]
    vllm: ">=0.26,<0.27"
    skip: [310p_has_only_v1]
    uses:
      - vllm.v1.worker.gpu.sample.sampler:Sampler.{logit_bias_state, penalties_state,
        sampling_states}
      - vllm.v1.worker.gpu.sample.states:SamplingStates.temperature
      - vllm.v1.worker.gpu.sample.logit_bias:LogitBiasState.use_logit_bias
      - vllm.v1.worker.gpu.sample.penalties:PenaltiesState.use_penalty
      - vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor.np
    targets:
      - target: vllm.v1.worker.gpu.sample.sampler:Sampler.apply_sampling_params
        params: [self, logits, expanded_idx_mapping, idx_mapping_np, ...]
        wrap: ascend_patches.features.filters.fp32_logits:apply_sampling_params

  - id: replica_seeds
    since: "0.3"
    effect: output
    summary: data-parallel replicas draw different tokens
    options: [temperature]
    symptom: >-
      With data parallelism, requests that have no seed can get the same random answer from two
      replicas. So can the `n` choices of one request.
    why: >-
      vllm-ascend's worker gives every replica the server's seed. The patch gives each replica after
      the first a seed of its own, made from that one.
    upstream: https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/worker/gpu_worker.py
    remove_when: vllm-ascend's worker passes its replica's index to `set_random_seed`, as vLLM's does.
    restart: It acts once, as a worker starts.
    notes: A request's own seed gives the same answer on every replica, as before.
    needs: [vllm_ascend]
    uses:
      - vllm.v1.worker.worker_base:WorkerBase.{model_config, vllm_config}
      - vllm.config.vllm:VllmConfig.parallel_config
      - vllm.config.parallel:ParallelConfig.{data_parallel_index, data_parallel_rank}
      - vllm.config.model:ModelConfig.seed
    targets:
      - target: vllm_ascend.worker.worker:NPUWorker.compile_or_warm_up_model
        params: [self]
        wrap: ascend_patches.features.replica_seeds.worker:warm_up
        role: traced  # so that the model's errors are not counted as ours

  - id: v1_seeded_prefill
    since: "0.2"
    effect: output
    summary: a seed's tokens do not depend on the load
    options: [seed]
    symptom: >-
      On the V1 runner, a request with a seed gives other tokens when its prompt takes several
      steps, or after it was preempted. So its tokens depend on the server's load.
    why: >-
      Each such step draws a token that is discarded. The runner takes the draw back by 4, as on a
      GPU, but older torch_npu moves by 12, and the 310P draws on the host. The patch puts the
      generators back where they were.
    upstream: https://github.com/Ascend/op-plugin/blob/master/op_plugin/ops/opapi/UniformKernelNpuOpApi.cpp
    remove_when: No release with the V1 runner is in use.
    notes: >-
      A prompt that takes one step keeps its tokens. On the 310P it needs v1_seeded_310p too.
    needs: [vllm_ascend]
    when: [ascend_v1_is_known]
    skip: [ascend_v1_is_gone]
    watches: [vllm_ascend.worker.model_runner_v1:NPUModelRunner._bookkeeping_sync]
    uses:
      - vllm.v1.worker.gpu_model_runner:GPUModelRunner.{input_batch, sampler}
      - vllm.v1.worker.gpu_input_batch:InputBatch.generators
      - vllm.v1.utils:CpuGpuBuffer.np
      - vllm_ascend.worker.model_runner_v1:NPUModelRunner.{discard_request_indices,
        num_discarded_requests}
    after: [v1_logprobs]  # either order works
    targets:
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner._sample
        params: [self, logits, spec_decode_metadata]
        wrap: ascend_patches.features.seeds.prefill_v1:sample
      - target: vllm_ascend.sample.sampler:AscendSampler.do_async_exponential
        vllm_ascend: "<0.25"
        params: [self, b_s, head_dim, generators]
        wrap: ascend_patches.features.seeds.prefill_v1:draw_ahead
        role: bookkeeping

  - id: v2_seeded_prefill_310p
    since: "0.2"
    effect: output
    summary: a seed's tokens do not depend on the load
    options: [seed]
    symptom: >-
      On the 310P's V2 runner, a request with a seed gives other tokens when its prompt takes several
      steps, or after it was preempted. So its tokens depend on the server's load.
    why: >-
      Each step of a prompt draws a token, and a request that comes back starts its random numbers
      again. While the prompt is read, the patch sets the generator by the length of the output.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.35.0rc1/vllm_ascend/_310p/worker/v2/sampler.py
    remove_when: The 310P's V2 sampler draws by seed and position, as vLLM's does.
    notes: >-
      From vllm-ascend 0.35, a prompt that takes one step keeps its tokens. Earlier releases draw on
      the host, and need v1_seeded_310p too.
    device: [310p]
    needs: [vllm_ascend]
    skip: [310p_has_only_v1, 310p_v2_is_only_greedy]
    uses:
      - vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.{_source_generators, req_states}
      - vllm_ascend._310p.worker.v2.states:Ascend310PRequestState.prompt_len
      - vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor.np
      - vllm.v1.worker.gpu.input_batch:InputBatch.{idx_mapping_np, is_prefilling_np, prefill_len_np}
      - vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler.sampler
    after: [v2_step_310p]  # the step may draw without calling what it wraps
    targets:
      - target: vllm_ascend._310p.worker.v2.sampler:Ascend310PSampler.__call__
        params: [self, logits, input_batch]
        wrap: ascend_patches.features.seeds.prefill_v2_310p:sample
      - target: vllm_ascend._310p.worker.v2.rejection_sampler:RejectionSampler310V2.__call__
        params: [self, logits, input_batch, draft_logits]
        wrap: ascend_patches.features.seeds.prefill_v2_310p:sample_with_drafts
        optional: true

  - id: v2_seeded_drafts
    since: "0.3"
    effect: output
    summary: a seed's tokens do not depend on the draft tokens
    options: [seed]
    symptom: >-
      On the V2 runner with speculative decoding, a request with a seed can give other tokens from
      one run to the next, as after sleep or under load.
    why: >-
      The token that a seed draws depends on the draft token that it is tested against. Drafts
      vary: after a rejection, vllm-ascend's drafter reads cells of the KV cache that the request
      has not written. The patch draws each token as with no drafter, and keeps a draft that equals it.
    upstream: https://github.com/vllm-project/vllm-ascend/blob/v0.35.0rc1/vllm_ascend/worker/v2/spec_decode/target_dependent_ar/speculator.py
    remove_when: vllm-ascend's acceptance draws a seed's tokens without regard to the drafts.
    notes: >-
      The distribution and the rate of acceptance stay the same. Probabilistic drafts and the other
      rules of acceptance are left to the release.
    needs: [vllm_ascend]
    when: [release_runs_its_kernels]
    skip:
      - v1_is_forced
      - vllm: "<0.25"
        reason: this release's V2 sampler is an early one, which the patch does not cover
    uses:
      - vllm.v1.worker.gpu.sample.gumbel:gumbel_sample
      - vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils:rejection_sample
      - vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler.sampler
      - vllm.v1.worker.gpu.sample.sampler:Sampler.sampling_states
      - vllm.v1.worker.gpu.sample.states:SamplingStates.{seeds_set, temperature}
      - vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor.np
      - vllm.v1.worker.gpu.input_batch:InputBatch.idx_mapping_np
      - *entropy_rule
    targets:
      - target: vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler.__call__
        params: [self, logits, input_batch, ...]
        wrap: ascend_patches.features.seeds.drafts_v2:call

  - id: v1_grammar_rows
    since: "0.2"
    effect: crash
    summary: structured output works beside other requests
    options: [structured_outputs]
    errors: ["apply_token_bitmask_inplace_cpu(): incompatible function arguments"]
    symptom: >-
      With the xgrammar that vLLM pins, a request with structured output kills the server as soon as
      a request without it shares the batch.
    why: >-
      vllm-ascend applies the grammar's mask on the host, and vLLM names the rows in a tensor. Before
      0.1.30, xgrammar's host code takes only a list. The patch gives it one.
    upstream: https://github.com/vllm-project/vllm-ascend/issues/6820
    remove_when: vLLM 0.18 is the oldest in use.
    needs: [vllm_ascend]
    skip:
      - vllm: ">=0.18"
        reason: this release requires an xgrammar that takes a tensor
    watches: [vllm.v1.structured_output.utils:apply_grammar_bitmask]
    targets:
      - target: vllm.v1.structured_output.utils:xgr
        value: ascend_patches.features.structured_output.rows:Xgrammar

  - id: grammar_after_reasoning
    since: "0.2"
    effect: output
    summary: structured output holds with reasoning and draft tokens
    options: [structured_outputs]
    symptom: >-
      With a reasoning parser and speculative decoding, an answer now and then breaks its JSON schema
      or grammar, with no error. On vLLM 0.13 with async scheduling, it always does.
    why: >-
      When a draft token ends the reasoning, vLLM leaves the step's later tokens free, may miss the
      end altogether, and does not show those tokens to the grammar. The patch starts the grammar at
      the very next token.
    upstream: https://github.com/vllm-project/vllm/blob/v0.30.0/vllm/v1/structured_output/__init__.py
    remove_when: vllm-ascend 0.26 is the oldest in use.
    restart: It acts in the scheduler, not in the workers.
    needs: [vllm_ascend]
    skip:
      - vllm: ">=0.27"
        reason: this release starts the grammar in the middle of a step itself
      - vllm_ascend: ">=0.26"
        reason: this vllm-ascend starts the grammar in the middle of a step itself
    uses:
      - vllm.v1.structured_output:StructuredOutputManager.{_get_reasoner, _grammar_bitmask, reasoner,
        should_fill_bitmask}
      - vllm.v1.structured_output.request:StructuredOutputRequest.{grammar, reasoning_ended}
      - vllm.v1.structured_output.backend_types:StructuredOutputGrammar.{accept_tokens, fill_bitmask,
        is_terminated, rollback, validate_tokens}
      - vllm.v1.request:Request.{_all_token_ids, all_token_ids, num_prompt_tokens, request_id,
        structured_output_request, use_structured_output}
      - vllm.reasoning.abs_reasoning_parsers:ReasoningParser.is_reasoning_end_streaming
    targets:
      - target: vllm.v1.structured_output:StructuredOutputManager.grammar_bitmask
        vllm: "<0.25"
        params: [self, requests, structured_output_request_ids, scheduled_spec_decode_tokens]
        wrap: ascend_patches.features.structured_output.reasoning:grammar_bitmask
      - target: vllm.v1.structured_output:StructuredOutputManager.should_advance
        params: [self, request]
        value: ascend_patches.features.structured_output.reasoning:noting_the_end

  - id: grammar_errors
    since: "0.3"
    effect: crash
    summary: a bad grammar is refused alone, with the cause
    options: [structured_outputs]
    errors:
      - "No valid structured output parameter found"
      - "EBNF parser error at line && _check_grammar_completion"
      - "Failed to parse JSON && _check_grammar_completion"
    symptom: >-
      A JSON schema or grammar that does not compile kills the server for everyone, or gets status
      500. A grammar that defines a rule twice loses the first definition, with no error.
    why: >-
      vLLM's front end lets some through and trips over others, and its scheduler does not expect
      the compiler to fail. The patch refuses that request with status 400, and says why.
    upstream: https://github.com/vllm-project/vllm/blob/v0.23.0/vllm/v1/structured_output/request.py
    remove_when: vLLM answers every bad grammar with status 400.
    restart: It acts in the front end and the scheduler, not in the workers.
    notes: >-
      A grammar that fails only in the engine costs its request's prefill. In a script, that request
      ends with the finish reason "error", and its `stop_reason` gives the cause.
    needs: [vllm_ascend]
    uses:
      - &failed_grammars
        - vllm.exceptions:VLLMValidationError
        - vllm.v1.request:Request.stop_reason
        - vllm.v1.structured_output.backend_types:StructuredOutputGrammar
        - vllm.v1.engine:{EngineCoreOutput, EngineCoreOutput.request_id,
          EngineCoreOutput.stop_reason, FinishReason, FinishReason.ERROR}
        - vllm.v1.engine.output_processor:{OutputProcessor.request_states, RequestState.queue,
          RequestState.parent_req, RequestOutputCollector.put, OutputProcessorOutput.reqs_to_abort}
        - vllm.v1.engine.parallel_sampling:ParentRequest.child_requests
      - vllm.sampling_params:{SamplingParams.structured_outputs, StructuredOutputsParams.grammar}
    targets:
      - &end_failed_requests
        target: vllm.v1.engine.output_processor:OutputProcessor.process_outputs
        params: [self, engine_core_outputs, ...]
        wrap: ascend_patches.features.structured_output.errors:end_failed_requests
        role: bookkeeping
        optional: true
      - target: vllm.v1.engine.input_processor:InputProcessor._validate_structured_output
        vllm: "<0.17"
        value: ascend_patches.features.structured_output.errors:checked
        optional: true
      - target: vllm.sampling_params:SamplingParams._validate_structured_outputs
        vllm: ">=0.17"
        value: ascend_patches.features.structured_output.errors:checked
      - target: vllm.v1.structured_output:StructuredOutputManager._create_grammar
        vllm: "<0.33"
        params: [self, request]
        wrap: ascend_patches.features.structured_output.errors:create_grammar

  - id: grammar_holds
    since: "0.3"
    effect: output
    summary: a structured answer ends only where its grammar does
    after: [grammar_errors, v1_pipeline_chunks]
    options: [structured_outputs]
    symptom: >-
      A structured answer is cut short with "stop" if the model has several end tokens, or loses
      characters to special tokens. With `ignore_eos`, or with `allowed_token_ids` that the grammar
      rules out, it gets status 500. So it does after a pause, with speculative decoding. An answer
      can fail its JSON schema, as with `not` or `oneOf`, and still end with "stop". With three
      or more pipeline stages on the V1 runner, an answer breaks its grammar or gets status 500.
    why: >-
      A back end knows only the tokenizer's end token, and takes the others for text. The patch
      allows each just where the text is complete, and leaves what follows free. If the options leave
      no token, or the finished answer fails its schema, the request gets status 400. Before 0.35,
      vLLM waits for only one earlier step before it makes a mask. The patch waits for all that count.
    upstream: https://github.com/vllm-project/vllm/blob/v0.28.0/vllm/v1/structured_output/backend_xgrammar.py
    remove_when: Every back end of vLLM knows a request's end tokens.
    restart: It acts in the front end and the scheduler, not in the workers.
    needs: [vllm_ascend]
    watches: [vllm.v1.structured_output:StructuredOutputManager.grammar_bitmask]
    uses:
      - *failed_grammars
      - vllm.sampling_params:SamplingParams.{all_stop_token_ids, allowed_token_ids,
        skip_special_tokens}
      - vllm.v1.request:Request.{num_output_placeholders, sampling_params, spec_token_ids,
        structured_output_request}
      - vllm.v1.structured_output:StructuredOutputManager.backend
      - vllm.v1.structured_output.request:StructuredOutputRequest.structured_output_key
      - vllm.v1.structured_output.backend_types:{StructuredOutputBackend.tokenizer,
        StructuredOutputBackend.vocab_size, StructuredOutputOptions,
        StructuredOutputOptions.STRUCTURAL_TAG, StructuredOutputOptions.GRAMMAR,
        StructuredOutputOptions.JSON}
      - vllm.v1.structured_output.backend_types:StructuredOutputGrammar.{accept_tokens, fill_bitmask,
        rollback, validate_tokens}
      - vllm.v1.structured_output.backend_guidance:GuidanceGrammar.ll_matcher
      - vllm.v1.structured_output.backend_outlines:OutlinesGrammar.guide
      - vllm.tokenizers.protocol:TokenizerLike.{decode, eos_token_id, convert_ids_to_tokens,
        convert_tokens_to_string}
    targets:
      - target: vllm.v1.structured_output:StructuredOutputManager._create_grammar
        vllm: "<0.35"
        params: [self, request]
        wrap: ascend_patches.features.structured_output.guard:create_grammar
        role: traced  # so that the compiler's errors are not reported as the patch's
      - target: vllm.v1.structured_output:StructuredOutputManager._create_grammar
        vllm: ">=0.35"
        params: [request, backend]
        wrap: ascend_patches.features.structured_output.guard:create_grammar_with
        role: traced
      - target: vllm.v1.engine.core:EngineCore.step_with_batch_queue
        vllm: ">=0.15,<0.34"  # the V1 runner can have async scheduling and pipeline stages
        params: [self]
        wrap: ascend_patches.features.structured_output.pipeline:step_with_batch_queue
        role: traced
        optional: true
        uses:
          - vllm.v1.engine.core:EngineCore.{batch_queue, batch_queue_size, scheduler}
          - vllm.v1.core.sched.scheduler:Scheduler.{requests, update_from_output,
            get_grammar_bitmask, update_draft_token_ids_in_output}
          - vllm.v1.core.sched.output:SchedulerOutput.{num_scheduled_tokens,
            pending_structured_output_tokens, scheduled_spec_decode_tokens}
          - vllm.v1.request:Request.use_structured_output
      - *end_failed_requests

  - id: grammar_backends
    since: "0.3"
    effect: output
    summary: each JSON schema goes to a back end that enforces it
    options: [structured_outputs]
    errors: ["only supports one backend per engine"]
    symptom: >-
      A server's first schema picks the back end for all clients. Other schemas are then refused, not
      enforced, or kill the server. Some limits, such as `maxLength` beside `pattern`, are ignored
      with no error, and a NUL in a pattern crashes the server.
    why: >-
      vLLM chooses xgrammar or guidance for each request, but its engine keeps only the first. The
      patch keeps one of each, and gives guidance the schemas that xgrammar would read only in part.
    upstream: https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/structured_output/__init__.py
    remove_when: vLLM keeps each back end, and knows all that xgrammar ignores.
    restart: It acts in the front end and the scheduler, not in the workers.
    notes: >-
      Such a schema moves even if the back end is set to xgrammar, and keeps xgrammar's rule that an
      object has only the keys that it names. If guidance refuses it, xgrammar serves it as before.
    needs: [vllm_ascend]
    uses:
      - *failed_grammars
      - vllm.v1.structured_output.request:StructuredOutputRequest.{grammar, structured_output_key}
      - vllm.sampling_params:{SamplingParams, StructuredOutputsParams}
      - vllm.sampling_params:{SamplingParams.structured_outputs, StructuredOutputsParams._backend,
        StructuredOutputsParams.json, StructuredOutputsParams.regex,
        StructuredOutputsParams.structural_tag, StructuredOutputsParams.choice}
      - vllm.v1.request:Request.{sampling_params, structured_output_request}
      - vllm.v1.structured_output:StructuredOutputManager.{backend, backend_name}
      - vllm.v1.structured_output.backend_types:StructuredOutputBackend.vocab_size
      - vllm.v1.structured_output.backend_guidance:{validate_guidance_grammar,
        GuidanceGrammar.ll_tokenizer}
    targets:
      - target: vllm.v1.structured_output:StructuredOutputManager.grammar_init
        vllm: "<0.35"
        params: [self, request]
        wrap: ascend_patches.features.structured_output.backends:grammar_init
      - target: vllm.v1.structured_output:StructuredOutputManager.grammar_init
        vllm: ">=0.35"
        params: [self, request]
        wrap: ascend_patches.features.structured_output.backends:route
      - target: vllm_ascend.patch.platform.patch_structured_output:_raise_mixed_backend
        vllm_ascend: ">=0.23,<0.31"
        params: [initialized_backend, request_backend]
        replace: ascend_patches.features.structured_output.backends:allow_mixed_backends
        optional: true
      - target: vllm.v1.structured_output.backend_guidance:GuidanceBackend.allocate_token_bitmask
        vllm: ">=0.16,<0.35"
        params: [self, max_num_seqs]
        wrap: ascend_patches.features.structured_output.backends:allocate_for_the_model
      - target: vllm.v1.structured_output.backend_guidance:GuidanceGrammar.fill_bitmask
        vllm: ">=0.16,<0.35"
        params: [self, bitmask, idx]
        wrap: ascend_patches.features.structured_output.backends:fill_what_fits
      - target: vllm.v1.structured_output.backend_guidance:GuidanceBackend.compile_grammar
        params: [self, request_type, grammar_spec, ...]
        value: ascend_patches.features.structured_output.caches:with_a_cache
        uses: [vllm.v1.structured_output.backend_guidance:GuidanceGrammar.ll_matcher]
      - target: vllm.v1.structured_output.backend_xgrammar:validate_xgrammar_grammar
        params: [sampling_params]
        value: ascend_patches.features.structured_output.backends:without_nul
      - target: vllm.v1.structured_output.utils:choice_as_grammar
        vllm: "<0.31"
        params: [choice]
        wrap: ascend_patches.features.structured_output.backends:choice_as_grammar
      - *end_failed_requests

# The package's own hooks. They serve whenever some patch does, and ASCEND_PATCHES_ONLY keeps them.
services:
  - id: self_check
    symptom: A kernel may be wrong, slow or hang on a chip on which it has never run.
    why: As a worker starts, each operation is held to its reference and timed on the real device.
    uses:
      - vllm.config:get_current_vllm_config
      - vllm.config.vllm:VllmConfig.{model_config, parallel_config, speculative_config,
        use_v2_model_runner}
      - vllm.config.model:ModelConfig.{dtype, hf_text_config, max_model_len, runner_type,
        get_head_size, get_num_attention_heads, get_num_kv_heads, get_vocab_size}
      - vllm.config.parallel:ParallelConfig.distributed_executor_backend
      - vllm.distributed.parallel_state:{get_tp_group, get_pp_group, _PCP,
        GroupCoordinator.cpu_group, GroupCoordinator.world_size}
      - vllm.envs:{VLLM_USE_V2_MODEL_RUNNER, VLLM_COMPUTE_NANS_IN_LOGITS}
      - transformers:PretrainedConfig.{rope_parameters, rope_scaling}
      - vllm_ascend.ascend_config:{_ASCEND_CONFIG, AscendConfig.enable_async_exponential,
        AscendConfig.enable_reduce_sample, AscendConfig.rejection_sampler_config}
      - vllm_ascend.distributed.parallel_state:_LMTP
    targets:
      - target: vllm.v1.worker.workspace:init_workspace_manager
        params: [device, ...]
        wrap: ascend_patches.server.worker:check
        role: bookkeeping

  - id: tuning
    symptom: A saved tuning file names its chip, which is unknown until the worker has chosen it.
    why: Asking the runtime any earlier can put two ranks on one card.
    targets:
      - target: vllm.v1.worker.workspace:init_workspace_manager
        params: [device, ...]
        wrap: ascend_patches.server.worker:read_the_chip
        role: bookkeeping

  - id: sleep_tables
    symptom: Sleep mode discards a table that a patch has built while the model loaded.
    why: The allocator saves our tensors too. From 0.35 it saves all but the weights and the KV cache.
    needs: [vllm_ascend]
    targets:
      - target: vllm_ascend.device_allocator.camem:CaMemAllocator.use_memory_pool
        vllm_ascend: "<0.35"
        params: [self, ...]
        wrap: ascend_patches.server.sleep:use_memory_pool
        role: bookkeeping
        uses: [vllm_ascend.device_allocator.camem:CaMemAllocator.current_tag]
      - target: vllm_ascend.device_allocator.camem:CaMemAllocator.sleep
        vllm_ascend: "<0.35"
        params: [self, offload_tags]
        wrap: ascend_patches.server.sleep:sleep
        role: bookkeeping
        uses:
          - vllm_ascend.device_allocator.camem:CaMemAllocator.{default_tag, pointer_to_data}
          - vllm_ascend.device_allocator.camem:AllocationData.{handle, tag}

  - id: thought_ends
    symptom: A thinking budget does not know that a tool call can end a thought.
    why: >-
      Only the front end can ask the reasoning parser, and it never loads the samplers that the
      budgets' patches wait for.
    needs: [vllm_ascend]
    uses:
      - vllm.config.reasoning:ReasoningConfig.{reasoning_parser, reasoning_start_token_ids}
      - vllm.reasoning.abs_reasoning_parsers:{ReasoningParser.is_reasoning_end,
        ReasoningParser.reasoning_end_str, ReasoningParserManager.get_reasoning_parser}
      - vllm.tokenizers.registry:cached_tokenizer_from_config
      - vllm.tokenizers.protocol:TokenizerLike.{encode, get_added_vocab}
    targets:
      - target: vllm.config.reasoning:ReasoningConfig.initialize_token_ids
        vllm: ">=0.21"
        params: [self, model_config]
        wrap: ascend_patches.features.thinking.ends:note_own_ends
        role: bookkeeping

  - id: engine_checks
    symptom: Another front end, such as vLLM's Rust one, lets through requests that kill the engine.
    why: The engine core runs request_checks on each request that has not passed it.
    needs: [vllm_ascend]
    uses: *what_the_checks_read
    # Before 0.14, an error in a request's preprocessing ends the thread that reads them all.
    targets:
      - target: vllm.v1.engine.core:EngineCore.preprocess_add_request
        vllm: ">=0.14"
        params: [self, request]
        value: ascend_patches.features.request_checks.engine:guarded
        uses:
          - vllm.v1.engine:EngineCoreRequest.{request_id, client_index}
          - vllm.v1.engine.core:EngineCoreProc._handle_request_preproc_error
      - target: vllm.v1.serial_utils:MsgpackDecoder.decode
        vllm: ">=0.14"
        params: [self, bufs]
        value: ascend_patches.features.request_checks.engine:forgiving
        uses:
          - vllm.v1.serial_utils:MsgpackDecoder.decoder
          - msgspec.msgpack:Decoder.type
          - msgspec:Struct.__struct_fields__
      - target: vllm.v1.engine.core:EngineCore._initialize_kv_caches
        vllm: ">=0.22"
        params: [self, vllm_config]
        value: ascend_patches.features.request_checks.engine:checking_settings
        uses: [vllm.envs:VLLM_USE_RUST_FRONTEND]

  - id: live_switch
    symptom: A patch can be turned off only by a restart.
    why: The engine takes `disable` and `enable` to all of its ranks between two steps.
    uses:
      - &engine_reaches_ranks
        - vllm.v1.engine.core:EngineCoreProc.input_queue
        - vllm.v1.engine.core:EngineCore.{batch_queue, model_executor}
        - vllm.v1.executor.abstract:Executor.collective_rpc
        - vllm.v1.executor.ray_executor:RayDistributedExecutor.forward_dag
    targets:
      - target: &engine_has_started vllm.v1.engine.core:EngineCoreProc.process_input_sockets
        params: [self, ...]
        wrap: ascend_patches.server.engine:take_orders
        role: bookkeeping
      - &engine_takes_our_requests
        target: vllm.v1.engine.core:EngineCoreProc._handle_client_request
        params: [self, request_type, request]
        wrap: ascend_patches.server.engine:handle_request
        role: bookkeeping
      - target: vllm.v1.engine.core_client:InprocClient.__init__
        params: [self, ...]
        wrap: ascend_patches.server.engine:refuse_orders
        role: traced
        optional: true

  - id: rank_reports
    symptom: A front end cannot see what its ranks have patched, and no rank can tell the others.
    why: >-
      The engine gathers their reports for the metrics. What an audit finds on one rank, it takes
      out on all, between two steps.
    uses:
      - *engine_reaches_ranks
      - vllm.v1.core.sched.interface:SchedulerInterface.has_requests
      - vllm.v1.core.sched.scheduler:Scheduler.requests
      - &engine_ends_requests
        - vllm.v1.engine.core:{EngineCore.scheduler, EngineCoreProc.output_queue}
        - vllm.v1.engine:{EngineCoreOutput, EngineCoreOutputs, FinishReason, FinishReason.ERROR}
        - vllm.v1.request:{RequestStatus, RequestStatus.FINISHED_ERROR}
        - vllm.v1.request:Request.{client_index, is_finished, request_id, sampling_params}
        - vllm.v1.core.sched.interface:SchedulerInterface.finish_requests
        - vllm.sampling_params:SamplingParams.temperature
    targets:
      - target: *engine_has_started
        params: [self, ...]
        wrap: ascend_patches.server.rounds:start
        role: bookkeeping
      - *engine_takes_our_requests

  - id: refusals
    symptom: A fix that cannot serve would leave its requests to code that is known to be wrong.
    why: The front end refuses those requests, and the engine ends any that it has.
    uses:
      - *engine_reaches_ranks
      - *engine_ends_requests
      - *what_the_checks_read
      - vllm.v1.engine.core_client:{MPClient.core_engines, AsyncMPClient._call_utility_async,
        SyncMPClient.call_utility, InprocClient.engine_core}
      - vllm.v1.engine.async_llm:AsyncLLM.{engine_core, generate, vllm_config}
      - vllm.v1.engine.llm_engine:LLMEngine.{engine_core, vllm_config}
      - fastapi:FastAPI.{exception_handlers, middleware_stack, state}
      - starlette.middleware.exceptions:ExceptionMiddleware.{add_exception_handler, app}
      - starlette.datastructures:State.engine_client
      - vllm.v1.engine.async_llm:AsyncLLM
      - vllm.sampling_params:{RequestOutputKind, RequestOutputKind.DELTA, SamplingParams.output_kind}
    targets:
      - target: vllm.v1.engine.core:EngineCore.add_request
        params: [self, request, ...]
        value: ascend_patches.server.refusals:in_engine
        role: bookkeeping
      - target: vllm.v1.engine.async_llm:AsyncLLM.add_request
        params: [self, request_id, prompt, params, ...]
        value: ascend_patches.server.refusals:in_async_front_end
        optional: true
      - target: vllm.v1.engine.llm_engine:LLMEngine.add_request
        params: [self, request_id, prompt, params, ...]
        value: ascend_patches.server.refusals:in_front_end
        optional: true
      - target: vllm.entrypoints.launcher:serve_http
        vllm: "<0.29"
        params: [app, ...]
        wrap: ascend_patches.server.refusals:in_http_server
        role: bookkeeping
        optional: true
      - target: vllm.entrypoints.launchers.launcher:serve_http
        vllm: ">=0.29"
        params: [app, ...]
        wrap: ascend_patches.server.refusals:in_http_server
        role: bookkeeping
        optional: true

  - id: rank_audit
    symptom: Ranks that draw different tokens corrupt the model's answers, and nothing shows it.
    why: >-
      Each rank keeps a digest of some steps' tokens, for the engine to compare, or under
      `external_launcher` the other ranks. A rank that has no engine, or no other rank, acts on its
      own audit before its next step.
    uses:
      - vllm.distributed.parallel_state:{get_tp_group, GroupCoordinator.first_rank,
        GroupCoordinator.world_size}
      - vllm.v1.outputs:SamplerOutput.sampled_token_ids
      - vllm.v1.worker.gpu.sample.output:SamplerOutput.sampled_token_ids
      - vllm.v1.worker.worker_base:WorkerWrapperBase.vllm_config
      - vllm.config.vllm:VllmConfig.parallel_config
      - vllm.config.parallel:ParallelConfig.{world_size, data_parallel_size,
        distributed_executor_backend}
    targets:
      - target: vllm.v1.worker.worker_base:WorkerWrapperBase.execute_model
        params: [self, ...]
        wrap: ascend_patches.server.rank:before_step
        role: traced
      - target: vllm_ascend.worker.model_runner_v1:NPUModelRunner._sample
        when: [ascend_v1_is_known]
        params: [self, ...]
        wrap: ascend_patches.server.draws:after_v1
        role: bookkeeping
        optional: true
      - target: vllm.v1.worker.gpu.async_utils:AsyncOutput.__init__
        params: [self, model_runner_output, sampler_output, num_sampled_tokens, ...]
        wrap: ascend_patches.server.draws:after_v2
        role: traced
        optional: true

  - id: metrics
    symptom: There is nothing to alert on.
    why: The ranks' reports join vLLM's own /metrics.
    uses:
      - vllm.v1.engine.core_client:MPClient.core_engines
      - vllm.v1.engine.core_client:MPClient.engine_ranks_managed
      - vllm.v1.engine.core_client:AsyncMPClient._call_utility_async
      - vllm.v1.engine.async_llm:AsyncLLM.engine_core
      - fastapi:FastAPI.get
    targets:
      - target: prometheus_fastapi_instrumentator.instrumentation:PrometheusFastApiInstrumentator.expose
        params: [self, app, ...]
        wrap: ascend_patches.server.metrics:expose
        role: bookkeeping
