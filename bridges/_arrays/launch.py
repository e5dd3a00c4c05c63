"""The short way to launch a kernel, for either Numba.

The first launch with each kind of arguments is Numba's own, so Numba compiles, warns and raises as
ever. We then note which kernel it chose, in a plan. Later launches follow that plan. Whatever is
unusual, or fails, is left to Numba.
"""

from __future__ import annotations

from typing import Any

from bridges._arrays import tensors
from bridges._arrays.arguments import Arguments
from bridges._arrays.contexts import Contexts
from bridges._arrays.ordering import order
from bridges._arrays.parameters import Call, Reader

_PLANS = "_bridges_plans"  # The attribute of a dispatcher under which its plans are kept.


class Plan:
    """How to launch one compiled kernel on one device. Each Numba has a subclass."""

    twins: Any  # Those of the short way, when it made this plan.

    def holds(self, dispatcher: Any, device: int) -> bool:
        """Whether Numba would still choose this kernel, and do nothing but launch it."""
        raise NotImplementedError

    def launch(self, config: Any, stream: int, call: Call, arguments: tuple[Any, ...]) -> bool:
        """Returns whether the kernel was launched."""
        raise NotImplementedError


class ShortWay:
    """Each Numba has a subclass. A `config` is what `kernel[grid, block]` gives there."""

    def __init__(self, reader: Reader, contexts: Contexts, arguments: Arguments) -> None:
        self._reader = reader
        self._contexts = contexts
        self._arguments = arguments
        self.twins: Any = None  # In the checking mode, a plan launches the twin of its kernel.

    def dispatcher_of(self, config: Any) -> Any:
        """None if launches of this `config` do more than pass their arguments to a kernel."""
        raise NotImplementedError

    def plan_for(self, config: Any, arguments: tuple[Any, ...], device: int) -> Plan | None:
        raise NotImplementedError

    def read(self, arguments: tuple[Any, ...]) -> Call | None:
        try:
            return self._reader.read(arguments, self._contexts.current()[1])
        except Exception:  # Numba will raise its own error for the same cause, or else cope.
            return None

    def launch(self, config: Any, arguments: tuple[Any, ...], stream: int) -> Call | None:
        """Return the call for `Arguments.after`; or None, with nothing launched, if Numba must."""
        dispatcher = self.dispatcher_of(config)
        plans = getattr(dispatcher, _PLANS, None)
        call = None if plans is None else self.read(arguments)
        if plans is None or call is None:
            return None
        try:
            plan = plans.get(tuple(call.key))
            if plan is None or plan.twins is not self.twins:
                return None
            if not plan.holds(dispatcher, call.device):
                return None
            self._wait_for_producers(call, stream)
            self._arguments.before(call, stream)
            return call if plan.launch(config, stream, call, arguments) else None
        except Exception:  # Numba meets the same error.
            return None

    def learn(self, config: Any, arguments: tuple[Any, ...]) -> None:
        """Numba has just made this launch. Make a plan for the next, if it is a plain one."""
        dispatcher = self.dispatcher_of(config)
        call = None if dispatcher is None else self.read(arguments)
        plan = None if call is None else self.plan_for(config, arguments, call.device)
        if call is not None and plan is not None:
            plan.twins = self.twins
            vars(dispatcher).setdefault(_PLANS, {})[tuple(call.key)] = plan

    def _wait_for_producers(self, call: Call, stream: int) -> None:
        """Numba's own launch waits for these streams too."""
        if call.has_cupys:
            producer = self._reader.cupy_stream(call.device).ptr
            if producer != stream:
                order(producer, stream, call.device)
        if call.tensors:
            producer = tensors.loaded().current_stream(call.device)
            if producer != stream:
                order(producer, stream, call.device)
        for producer in call.producers or ():
            order(producer, stream, call.device)
