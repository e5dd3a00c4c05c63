"""Other libraries' memory, lent to a view. Its owner is kept until a fence has passed."""

from __future__ import annotations

from bridges._core import captures
from bridges._core.block import Chunk
from bridges._core.driver.context import gpus
from bridges._core.holding import Holding, holdings
from bridges._core.options import Options

_options = Options()


class _Desk:
    """The loans of one kind of memory on one device."""

    def __init__(self, device: int, host_visible: bool) -> None:
        self.out: set[Chunk] = set()
        self.holding = Holding(device, self._give, self.out.copy)
        self.holding.host_visible = host_visible
        self.configure()
        holdings.add(self.holding)

    def configure(self) -> None:
        card_bytes = gpus[self.holding.device].total_bytes
        self.holding.configure(_options.hold_bytes(card_bytes), _options.stream_safe)

    @staticmethod
    def _give(chunk: Chunk) -> None:
        chunk.handle = None


_desks: dict[tuple[int, bool], _Desk] = {}


class Loan:
    """Keeps `owner` alive, and after its own death until the GPU is done with that memory."""

    __slots__ = ("_chunk", "_desk", "owner")

    def __init__(self, owner: object, nbytes: int, device: int, host_visible: bool) -> None:
        key = device, host_visible
        desk = _desks.get(key) or _desks.setdefault(key, _Desk(device, host_visible))
        # The chunk gets the owner only at the end, or an owner that refers to its own view could
        # never be collected.
        chunk = Chunk(0, nbytes, None, False)
        self.owner, self._chunk, self._desk = owner, chunk, desk
        desk.out.add(chunk)
        if captures.active:
            self._pin()

    def __del__(self) -> None:
        try:
            chunk, holding = self._chunk, self._desk.holding
        except AttributeError:  # __init__ failed
            return
        chunk.handle = self.owner
        if not holding.frozen and captures.active:
            self._pin()
        holding.pending_bytes += chunk.nbytes
        holding.pending.append(chunk)
        self._desk.out.discard(chunk)
        if holding.pending_bytes >= holding.batch_bytes or len(holding.pending) >= holding.most:
            holding.advance()

    def _pin(self) -> None:
        for capture in captures.in_progress():
            self._chunk.pin(capture.life)


def configure(options: Options) -> None:
    global _options
    _options = options
    for desk in tuple(_desks.values()):
        desk.configure()


def poll() -> None:
    for desk in tuple(_desks.values()):
        desk.holding.poll()


def drain(*, wait: bool = True) -> None:
    for desk in tuple(_desks.values()):
        desk.holding.drain(wait=wait)


def forget(device: int) -> None:
    for key in [key for key in _desks if key[0] == device]:
        del _desks[key]
