"""The pluggy markers for plugin hooks."""

from collections.abc import Callable

import pluggy

GROUP = "mimir_dlm"
hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)
Register = Callable[..., None]
