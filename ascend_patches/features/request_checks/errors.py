"""The error for a client's mistake. It imports no patch's code, so any patch may load it."""

from collections.abc import Iterable

from ascend_patches.core import gates
from ascend_patches.core.registry import loader
from ascend_patches.patching import process


def client_error(message: str) -> Exception:
    """What vLLM's server answers with status 400."""
    facts = process.manager().facts
    assert facts is not None
    if not gates.holds(loader.condition("client_errors_have_a_class"), facts):
        return ValueError(message)
    from vllm.exceptions import VLLMValidationError

    error: Exception = VLLMValidationError(message)
    return error


def refusal(option: str, fault: str) -> Exception:
    """`fault` is the rest of a sentence that gives the cause and the cure."""
    return client_error(f"{option} {fault}.")


def refuse(errors: Iterable[tuple[str, str]]) -> None:
    for error in errors:
        raise refusal(*error)
