"""Times the patches' own code inside a call of the release's, such as a request's joining."""

import time
from collections.abc import Callable
from typing import Any

from ascend_patches.patching import binding, layers


class OwnTime:
    """Make it once the patches have bound. Work that replaces the release's counts in full."""

    def __init__(self) -> None:
        self._depth, self._since, self._seconds = 0, 0.0, 0.0
        self._metered = {
            site: self._moving(1, layers.stacked(site.layers, self._moving(-1, site.original)))
            for site in binding.sites()
        }

    @property
    def is_ours(self) -> bool:
        return self._depth > 0

    def seconds_in(self, function: Callable[..., object], *arguments: Any) -> float:
        plain, self._seconds = {site: site.call for site in self._metered}, 0.0
        for site, call in self._metered.items():
            site.call = call
        try:
            function(*arguments)
        finally:
            for site, call in plain.items():
                site.call = call
        return self._seconds

    def _moving(self, by: int, function: layers.Function) -> layers.Function:
        def moved(*args: Any, **kwargs: Any) -> Any:
            self._move(by)
            try:
                return function(*args, **kwargs)
            finally:
                self._move(-by)

        return moved

    def _move(self, by: int) -> None:
        now = time.perf_counter()
        if self._depth > 0:
            self._seconds += now - self._since
        self._depth, self._since = self._depth + by, now
