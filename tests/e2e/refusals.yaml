# Every refusal that the conformance suite may meet with the package. Any other fails it.
# `hosts`, `engines` and `rows` are patterns of names in results/. With no `rows`, the engine
# does not start.
- hosts: ["*"]
  engines: [sync]
  rows: [thinking_token_budget]
  reason: A thinking budget needs a reasoning parser, which says where a thought begins and ends.
- hosts: [0.13-*]
  engines: ["*"]
  rows: [logits_processors]
  reason: A request cannot carry a Python function to the engine. Later releases drop the field.
- hosts: [0.13-*]
  engines: [eagle]
  rows: ["*_penalty", bad_words, structured_outputs]
  reason: >-
    With draft tokens and async scheduling together, vLLM 0.13 does not know a request's latest
    tokens. Serve with `--no-async-scheduling`.
- hosts: [0.26-*-v2]
  engines: [async, eagle]
  rows: [thinking_token_budget]
  reason: This V2 sampler has no thinking budget, and its histories are on the device. V1 serves it.
- hosts: [0.26-*-v2, 0.35-310p-v2]
  engines: [extras]
  rows: [extra_args]
  reason: >-
    These samplers call no custom logits processor, so an engine that is given one does not start.
- hosts: [0.35-310p-v2]
  engines: [watermark]
  rows: [watermarking]
  reason: The watermark is written by a Triton sampler, which the 310P cannot run.
- hosts: [0.26-*-v2]
  engines: ["*ngram"]
  reason: The V2 runner of 0.26 has no n-gram drafter.
- hosts: [0.35-310p-v2]
  engines: ["*ngram", "*eagle"]
  reason: The 310P's V2 runner takes draft tokens only from MTP.
