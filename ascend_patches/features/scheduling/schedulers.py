"""vllm-ascend has several copies of the scheduler, so a fix subclasses the one that is in use."""

from collections.abc import Callable
from typing import Any

from ascend_patches.patching import kept

_Choose = Callable[[Any], Any]


def embed_whole_length(original: Any, self: Any) -> type:
    """The scheduler keeps the last place for a sampled token, which a pooling model never has."""
    base = original(self)

    def start(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(scheduler, *args, **kwargs)
        if scheduler.vllm_config.model_config.runner_type == "pooling":
            scheduler.max_model_len += 1

    return _subclass(base, __init__=start)


def pad_only_with_room(original: Any, self: Any) -> type:
    """A request with one token to compute is padded with draft tokens, even past the limit."""

    def for_step(scheduler: Any, count: int) -> _Choose:
        return lambda request: count if request.num_tokens + count < scheduler.max_model_len else 0

    return _vary_by_waiting_request(original(self), "num_spec_tokens", for_step)


class _NoRoom:
    """A LoRA config whose limit has been reached, whatever the scheduler's own count is."""

    max_loras = property(lambda self: self)

    def __eq__(self, count: object) -> bool:
        return True


def count_idle_adapters(original: Any, self: Any) -> type:
    """The scheduler forgets the adapter of a running request that is left out of this step."""

    def for_step(scheduler: Any, config: Any) -> _Choose:
        adapters: set[int] = set()
        counted = 0

        def choose(request: Any) -> Any:
            nonlocal counted
            for each in scheduler.running[counted:]:
                if each.lora_request:
                    adapters.add(each.lora_request.lora_int_id)
            counted = len(scheduler.running)
            is_new = request.lora_request and request.lora_request.lora_int_id not in adapters
            return _NoRoom() if is_new and len(adapters) >= config.max_loras else config

        return choose

    return _vary_by_waiting_request(original(self), "lora_config", for_step)


class _Preempted(list[tuple[Any, int]]):
    """Each request, with the steps for which its result may still be under way."""


def resume_after_results(original: Any, self: Any) -> type:
    """With three steps under way, a preempted request can restart before its last token is back."""
    base = original(self)

    def preempt(scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        base._preempt_request(scheduler, request, *args, **kwargs)
        # No result takes more steps than that, so a count that is wrong cannot block the queue.
        steps = scheduler.parallel_config.pipeline_parallel_size
        kept.of(scheduler, _Preempted).append((request, steps))

    def schedule(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        most, preempted = scheduler.max_num_running_reqs, kept.of(scheduler, _Preempted)
        preempted[:] = [
            (request, steps - 1)
            for request, steps in preempted
            if steps and request.num_output_placeholders
        ]
        if preempted:
            scheduler.max_num_running_reqs = len(scheduler.running)
        try:
            return base.schedule(scheduler, *args, **kwargs)
        finally:
            scheduler.max_num_running_reqs = most

    return _subclass(base, _preempt_request=preempt, schedule=schedule)


def keep_one_queue(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM puts a request with a grammar in a second queue, which these schedulers never read."""
    original(self, *args, **kwargs)
    self._enqueue_waiting_request = self.waiting.add_request


def keep_pending_tokens(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """A preemption forgets the pending tokens, which this scheduler subtracts as they arrive."""
    original(self, *args, **kwargs)
    preempt = self._preempt_request

    def preempt_request(request: Any, timestamp: float, drop_stale_output: bool = False) -> None:
        pending = request.num_output_placeholders
        preempt(request, timestamp, drop_stale_output)
        request.num_output_placeholders = pending

    self._preempt_request = preempt_request


def leave_out_the_preempted(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """By priority, this scheduler can preempt a request that it has put in the step already."""
    original(self, *args, **kwargs)
    update = self._update_after_schedule

    def update_after_schedule(step: Any) -> None:
        for name in step.num_scheduled_tokens.keys() - {each.request_id for each in self.running}:
            step.total_num_scheduled_tokens -= step.num_scheduled_tokens.pop(name)
            step.scheduled_spec_decode_tokens.pop(name, None)
            step.scheduled_encoder_inputs.pop(name, None)
        update(step)

    self._update_after_schedule = update_after_schedule


def _vary_by_waiting_request(base: Any, name: str, for_step: Callable[[Any, Any], _Choose]) -> type:
    """Give a setting of the scheduler its own value for each waiting request that a step tries.

    The loop over those asks for a queue before each one, and the step's data are made after it.
    """
    kept = f"_ascend_{name}"

    def select(scheduler: Any) -> Any:
        queue, state = base._select_waiting_queue_for_scheduling(scheduler), vars(scheduler)
        if kept not in state and state[name]:
            state[kept] = state[name], for_step(scheduler, state[name])
        if kept in state and queue:
            state[name] = state[kept][1](queue.peek_request())
        return queue

    def restore(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if kept in (state := vars(scheduler)):
            state[name] = state.pop(kept)[0]
        return base._make_cached_request_data(scheduler, *args, **kwargs)

    return _subclass(
        base, _select_waiting_queue_for_scheduling=select, _make_cached_request_data=restore
    )


def _subclass(base: Any, **methods: Any) -> type:
    """Another plugin's scheduler need not be like vLLM's, and is then left alone."""
    is_known = hasattr(base, "_make_cached_request_data")
    return type(base.__name__, (base,), methods) if is_known else base
