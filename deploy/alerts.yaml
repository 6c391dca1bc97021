# Prometheus alert rules. docs/rollout.md says what to do about each.
groups:
  - name: ascend_patches
    rules:
      - alert: AscendPatchesAuditMismatch
        expr: ascend_patches_audit_mismatches_total > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.patch }} gave a wrong result on rank {{ $labels.rank }}."
      - alert: AscendPatchesTokensDiffer
        expr: max without (rank) (ascend_patches_disagreements_total) > 0
        labels: {severity: critical}
        annotations:
          summary: "The ranks of engine {{ $labels.engine }} drew different tokens."
      - alert: AscendPatchesFailed
        expr: ascend_patches_state{state="failed"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.patch }} should apply on rank {{ $labels.rank }}, and does not."
      - alert: AscendPatchesRanksDisagree
        # A patch that is pending has not been reached, so it changes no token.
        expr: >-
          count without (state) (
            count without (rank) (ascend_patches_state{state!="pending"})
          ) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The ranks of one engine differ on {{ $labels.patch }}."
      - alert: AscendPatchesMissing
        expr: >-
          ascend_patches_up == 0
          or (
            count by (job, instance) (vllm:num_requests_running)
            unless count by (job, instance) (ascend_patches_up)
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A vLLM server, or one of its ranks, runs unpatched.
      - alert: AscendPatchesStale
        expr: time() - (ascend_patches_report_timestamp_seconds > 0) > 120
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Engine {{ $labels.engine }} does not answer, so its other series are old."
      - alert: AscendPatchesFallback
        expr: ascend_patches_fallback == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.patch }} has fallen back on rank {{ $labels.rank }}."
      - alert: AscendPatchesErrors
        expr: increase(ascend_patches_errors_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Errors pass through {{ $labels.patch }} on rank {{ $labels.rank }}."
