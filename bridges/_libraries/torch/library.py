"""How PyTorch shares: we draw on its allocator, or it draws on the driver's pool by itself.

Its pluggable allocator is not used, because with that it loses `record_stream` and more.
"""

from __future__ import annotations

import functools
import sys
import warnings
from typing import Any

from bridges._arrays import routing
from bridges._base.instances import Instances
from bridges._cuda import api
from bridges._cuda.memory import StreamOrderedPool
from bridges._libraries import patches
from bridges._libraries.torch import backend, history, private_pools, source, watching
from bridges._libraries.torch.cap import Cap
from bridges._libraries.torch.source import Calls, TorchSource
from bridges._pool import release
from bridges._pool.budget import Budget
from bridges._pool.installed import installed
from bridges._pool.library import Claim, Library, idle_in_libraries, outside, registry, switching
from bridges._pool.options import SourceKind
from bridges._pool.state import PoolState
from bridges._reports.snapshot import LibraryRecord
from bridges.errors import StateError

_DRAWING = "drawing on its allocator"
_OWN_CACHE = "PyTorch keeps its own cache, which is emptied when the pool runs out"
_ALWAYS = 'install("torch") always shares with it'


class TorchLibrary(Library):
    optional = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        backend.take_back()
        self._torch: Any = sys.modules["torch"]
        self._has_started = False
        self._offer: SourceKind | None = None
        self.calls: Calls | None = None
        self._cap: Cap | None = None
        self._streams = Instances(self._torch.cuda.Stream)
        if backend.current() is None:
            return
        cuda = self._torch.cuda
        with patches.feature(self, patches.CAPTURES):
            for graph in private_pools.graph_classes():
                names = "capture_begin", "capture_end"
                patches.watch_captures(graph, *names, lambda _: cuda.current_stream())
        with patches.feature(self, _DRAWING):
            if patches.CAPTURES in self.features_off:
                raise LookupError("its captures cannot be seen")
            calls = Calls()
            private_pools.watch()
            watching.begin(self, calls)
            self.calls, self._cap = calls, Cap(calls)
            cuda._lazy_call(self._on_start)
        if backend.current() == "native":
            with patches.feature(self, "tracking its tensors"):
                history.watch(self._torch)

    def source_kind(self, automatic: bool) -> SourceKind:
        """Raise StateError if its allocator cannot be a source."""
        if backend.current() is None:
            raise StateError("this PyTorch was built without CUDA. Install a CUDA build.")
        if backend.current() != "native":
            is_async = backend.current() == backend.ASYNC
            remedy = 'install("driver") shares with that' if is_async else "Use its native backend"
            raise StateError(f'its allocator\'s backend is "{backend.current()}". {remedy}.')
        if self.calls is None:
            raise StateError(f"this version does not allow {_DRAWING}")
        return SourceKind("torch", functools.partial(self._open, self.calls, automatic))

    def attach(self, pool: PoolState) -> None:
        self.is_native = backend.current() == backend.ASYNC and pool.draws_on(StreamOrderedPool)
        if self.is_native or pool.name == "torch":
            return
        try:
            kind = self.source_kind(automatic=True)
            if pool.is_named:
                raise StateError(self._remedy_for_a_named_pool(pool))
            if pool.home.is_users() or pool.kind.is_users():
                raise StateError(f"the pool draws on memory that you set up. {_ALWAYS}.")
            if self._has_started and self._has_expandable_segments():
                raise StateError(f"{source.NO_IPC}. {_ALWAYS}.")
        except StateError as error:
            raise StateError(f"{_OWN_CACHE}: {error}") from None
        if self._has_started:
            self._offer = self._offer or kind
            pool.choose_source()

    def detach(self) -> None:
        self.is_native, had_offered, self._offer = False, self._offer, None
        if self.pool is not None and had_offered:
            self.pool.choose_source()

    def follow(self, pool: PoolState | None) -> None:
        if self._cap is None or not self._has_started:
            return
        if pool is None or pool.options.process_limit is None:
            self._cap.end()
        else:
            self._cap.begin(pool)

    def reserved(self, device: int) -> dict[object, int]:
        if self.calls is None or not self._is_counted(device):
            return {}
        if backend.current() == backend.ASYNC:
            drivers = StreamOrderedPool(device, default=True)
            return {int(drivers.handle): drivers.read("RESERVED_MEM_CURRENT")}
        return {source.STORE: self.calls.reserved_and_used(device)[0]}

    def keep_within(self, budget: Budget) -> None:
        if self._cap is None or not self._is_counted(budget.device):
            return
        device, stores = budget.device, budget.by_store()
        is_async = backend.current() == backend.ASYNC
        own = int(StreamOrderedPool(device, default=True).handle) if is_async else source.STORE
        others = sum([nbytes for store, nbytes in stores.items() if store != own])
        if not is_async:  # What JAX has idle goes back when it is in the way.
            others -= idle_in_libraries(device)
        else:  # There its fraction is on its tensors alone.
            others += sum([each.taken_bytes for each in budget.sources() if each.store() == own])
            claims = registry["jax"].claims(device) if "jax" in registry else []
            others += sum([claim.used for claim in claims if claim.store == own])
        self._cap.set(device, budget.nbytes - others)

    def offer(self, pool: PoolState) -> SourceKind | None:
        return self._offer if pool is self.pool else None

    def status(self, pool: PoolState, device: int) -> LibraryRecord:
        if self.is_native:
            reason = "allocates natively, and is not bound by the limit"
            return LibraryRecord(shared=True, stream_safe=False, recovers=False, reason=reason)
        ours = pool.on(device).source
        if not isinstance(ours, TorchSource):
            if self._has_started:
                return outside(
                    f"{_OWN_CACHE}: the pool draws on memory that you set up. {_ALWAYS}."
                )
            return outside("it has not started CUDA. Once it does, the pool draws on its allocator")
        if (why := ours.why_unavailable()) in (source.NO_IPC, source.FRACTION):
            return outside(f"{_OWN_CACHE}: {why}. {_ALWAYS}.")
        if why in (source.RESET, source.NO_CACHE):
            return outside(f"{_OWN_CACHE}: {why}.")
        reason = "the pool draws on its allocator; tensors count in process_limit, not in limit"
        return LibraryRecord(shared=True, stream_safe=False, recovers=False, reason=reason)

    def forget(self, device: int) -> None:
        self._streams.leave_out([stream for _, stream in self.streams(device)])
        if self._torch.cuda.is_initialized():
            source.lost_devices.add(device)

    def empty_cache(self, device: int) -> int:
        cuda = self._torch.cuda
        is_source = self.pool is not None and self.pool.kind.name == "torch"
        if not cuda.is_initialized() or source.lost_devices or routing.under_way:
            return 0
        if backend.current() not in ("native", backend.ASYNC):  # Another keeps no cache or count.
            return 0
        if is_source and self.pool and self.pool.if_open(device):
            return 0  # It is trimmed with the pool.
        before = cuda.memory_reserved(device)
        cuda.empty_cache()
        return 0 if self.is_native else max(0, int(before - cuda.memory_reserved(device)))

    def claims(self, device: int) -> list[Claim]:
        if not self._torch.cuda.is_initialized() or device in source.lost_devices:
            return []
        name = "PyTorch's tensors"
        if backend.current() == backend.ASYNC:
            # It keeps no count of its own there. So it claims all, and gets what the others leave.
            drivers = StreamOrderedPool(device, default=True)
            return [Claim(int(drivers.handle), name, drivers.read("USED_MEM_CURRENT"))]
        figures = self._torch._C._cuda_memoryStats(device)
        used, reserved = (figures[f"{n}_bytes"]["all"]["current"] for n in ("active", "reserved"))
        return [Claim(source.STORE, name, used, reserved, "PyTorch's cache")]

    def _is_counted(self, device: int) -> bool:
        """Any other backend keeps no count."""
        is_running = self._has_started and device not in source.lost_devices
        return is_running and backend.current() in ("native", backend.ASYNC)

    def _open(self, calls: Calls, automatic: bool, device: int) -> TorchSource:
        if not self._has_started:
            self._torch.cuda.init()
        return TorchSource(device, calls, automatic)

    def _on_start(self) -> None:
        """PyTorch is starting CUDA, under a lock of its own. An error here would stop it."""
        self._has_started = True
        pool = installed.pool
        if pool is None:
            return
        try:
            api.start()
            if not pool.is_named or pool.options.process_limit is not None:
                with switching:
                    if not pool.is_named and self.pool is pool:
                        self.join(pool)
                    self.follow(installed.pool)
            release.follow_options()
        except Exception as error:
            warnings.warn(f"bridges could not share with PyTorch: {error}", RuntimeWarning, 1)

    def streams(self, device: int) -> list[tuple[int, object]]:
        """Those that the program has objects for. PyTorch never destroys a stream of its own."""
        found = self._streams.find()
        own = [each for each in found if each.stream_id != each.cuda_stream and each.cuda_stream]
        return [(each.cuda_stream, each) for each in own if each.device_index == device]

    def may_wait_for_peers(self) -> bool:
        """NCCL's kernels run on streams that we never see, and wait there for other processes."""
        distributed = sys.modules.get("torch.distributed")
        return bool(distributed and distributed.is_available() and distributed.is_initialized())

    def _has_expandable_segments(self) -> bool:
        """Where this version cannot say, the source finds out from the first block."""
        with patches.feature(self, "reading its settings"):
            settings = self._torch.cuda.memory._snapshot()["allocator_settings"]
            return bool(settings["expandable_segments"])
        return False

    def _remedy_for_a_named_pool(self, pool: PoolState) -> str:
        remedy = f"you chose the {pool.name} pool. {_ALWAYS}"
        if pool.draws_on(StreamOrderedPool):
            remedy += ', and so does install("driver") before importing torch'
            remedy += " (which numba-cuda-mlir does)" * ("numba_cuda_mlir" in sys.modules)
        return f"{remedy}."
