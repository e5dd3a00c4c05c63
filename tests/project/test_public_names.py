"""What is pinned here is kept working in every later release. Add to it; change nothing in it."""

import dataclasses
import importlib
import inspect

import pytest

import bridges
from bridges._inspect import records, tracking
from bridges._reports import card, snapshot

SIGNATURES = {
    "bridges": {
        "install": (
            "(pool='auto', *, limit=<unchanged>, process_limit=<unchanged>, "
            "libraries=<unchanged>, stream_safe=<unchanged>, "
            "hold_limit=<unchanged>, release_after=<unchanged>, fast_launch=<unchanged>, "
            "check=<unchanged>)"
        ),
        "uninstall": "()",
        "check": "()",
        "pause": "()",
        "resume": "(timeout=None)",
        "current_pool": "()",
        "trim": "(keep=0)",
        "snapshot": "(device=None)",
        "track": "()",
        "holders": "()",
        "capture": "(stream=None, *, pool=None)",
        "device_array": "(shape, dtype=<class 'numpy.float64'>, strides=None, order='C', stream=0)",
        "device_array_from_ptr": (
            "(ptr, nelem, dtype=<class 'numpy.float64'>, finalizer=None, *, owner=None, "
            "strides=None, stream=0)"
        ),
        "to_numba": "(array, *, stream=None)",
        "to_cupy": "(array, *, stream=None)",
        "to_torch": "(array, *, stream=None)",
        "Pool": "()",
        "CupyPool": "(pool=None)",
        "RmmPool": "(resource=None)",
        "TorchPool": "()",
        "DriverPool": "()",
        "DirectPool": "()",
        **dict.fromkeys(["Block", "Snapshot", "BridgesError", "CheckError", "OutOfMemoryError"]),
    },
    "bridges.errors": dict.fromkeys(["BridgesError", "CheckError", "OutOfMemoryError"]),
    "bridges.cupy_pool": {"CupyPool": "(pool=None)", "CupyNumbaManager": "(*, context)"},
    "bridges.rmm_pool": {"RmmPool": "(resource=None)", "RmmNumbaManager": "(*, context)"},
    "bridges.torch_pool": {"TorchPool": "()"},
    "bridges.driver_pool": {"DriverPool": "()", "DriverNumbaManager": "(*, context)"},
    "bridges.direct_pool": {"DirectPool": "()", "DirectNumbaManager": "(*, context)"},
    "bridges.memory": {
        "memory_info": "()",
        "malloc": "(nbytes)",
        "free": "(ptr)",
        "malloc_async": "(nbytes, stream=None)",
        "free_async": "(ptr, stream=None)",
        "malloc_host": "(nbytes)",
        "free_host": "(ptr)",
        "memset": "(ptr, value, nbytes)",
        "memset_async": "(ptr, value, nbytes, stream=None)",
        "memcpy": "(dst, src, nbytes)",
        "memcpy_async": "(dst, src, nbytes, stream=None)",
        "memcpy_peer": "(dst, dst_device, src, src_device, nbytes)",
        "memcpy_peer_async": "(dst, dst_device, src, src_device, nbytes, stream=None)",
    },
    "bridges.graphs": {"capture": "(stream=None, *, pool=None)", "GraphPool": "(device=None)"},
    "bridges.nrt": {"enable": "(heap_size=None)", "stats": "()"},
    "bridges.dask": {"install": "(client, pool='auto', **options)", "snapshots": "(client)"},
    "bridges.pytest_plugin": {"no_gpu_leaks": None, "no_tensor_leaks": None},
}
MEMBERS = {
    bridges.Pool: "allocate(self, nbytes, *, stream=None); on_out_of_memory(self, callback); "
    "remove_callback(self, callback); snapshot(self, device=None); trim(self, keep=0)",
    bridges.Block: "device; library; nbytes; ptr; release(self)",
    bridges.OutOfMemoryError: "card_free_bytes; cause; held_bytes; limit_bytes; live_bytes; "
    "nbytes; reserved_bytes",
    bridges.graphs.Graph: "close(self); launch(self, stream=None)",
    bridges.graphs.GraphPool: "allocate(self, nbytes, *, stream=None); reserved_bytes; "
    "reserved_high_bytes; trim(self); used_bytes; used_high_bytes",
    tracking.Tracker: "peak_bytes; peak_lines; plot(self, ax=None); survivors; timeline",
}
FIELDS = {
    bridges.Snapshot: "pool device live_bytes held_bytes reserved_bytes peak_bytes blocks "
    "libraries native_bytes limit_bytes card_free_bytes card_total_bytes nrt source card",
    card.Part: "name nbytes",
    snapshot.LibraryRecord: "shared stream_safe recovers reason",
    snapshot.BlockRecord: "ptr nbytes library serial line",
    snapshot.HeapStats: "alloc free mi_alloc mi_free",
    snapshot.Group: "library line nbytes blocks",
    records.Holder: "name nbytes library other_names",
    records.Sample: "seconds live_bytes reserved_bytes",
}


def bare(function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(parameters))


@pytest.mark.parametrize("name", SIGNATURES)
def test_names_and_signatures(name):
    module, pinned = importlib.import_module(name), SIGNATURES[name]
    assert {n: pinned.get(n) and bare(getattr(module, n)) for n in module.__all__} == pinned


@pytest.mark.parametrize("kind", MEMBERS)
def test_members(kind):
    members = sorted(item for item in vars(kind).items() if not item[0].startswith("_"))
    shown = [name + (bare(value) if callable(value) else "") for name, value in members]
    assert "; ".join(shown) == MEMBERS[kind]


@pytest.mark.parametrize("kind", FIELDS)
def test_fields(kind):
    names = [field.name for field in dataclasses.fields(kind)]
    assert [name for name in names if not name.startswith("_")] == FIELDS[kind].split()
