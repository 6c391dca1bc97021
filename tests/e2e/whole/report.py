"""Fails a test of many requests with the smallest one for each kind of fault."""

import pytest


def assert_no_faults(requests, faults):
    """`faults` has a text or None for each request. A text's first word is its kind."""
    assert requests
    found = [(each, fault) for each, fault in zip(requests, faults, strict=True) if fault]
    found.sort(key=lambda entry: -len(str(entry[0])))
    smallest = {fault.split()[0]: (each, fault) for each, fault in found}
    lines = [
        f"{fault[:600]}\n    for {len(x.prompt)} characters ending {x.prompt[-48:]!r}, {x.options}"
        for x, fault in smallest.values()
    ]
    if found:
        pytest.fail("\n".join([f"{len(found)} of {len(requests)} are wrong", *lines]), False)
