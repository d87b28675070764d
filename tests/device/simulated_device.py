"""Accelerators simulated on the CPU. `SimulatedDevice` is one with memory, and `SimulatedGpus` are several.

On the first, kernels and copies are queued on streams, and a stream runs only when something that depends
on it is read: the latest moment that a real device may choose, so a missing wait shows on every run. The
allocator is CUDA's in small: a freed block goes straight back to the stream that it was made on, unless
`record_stream` named another. New memory is filled with a pattern, and so is freed pinned memory. Time
passes on its streams only by `busy`.
"""

import contextlib
import threading
import types
import weakref
from collections import deque

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE = torch.device("cpu", 1)  # a name that no real tensor has, and for which torch can make a generator
POISON = 0x7B
LOCK = threading.RLock()


class Stream:
    def __init__(self):
        self.queue = deque()
        self.launched = 0
        self.done = 0
        self.running = False
        self.clock = 0.0  # in seconds, once all that was launched has run

    def launch(self, work):
        with LOCK:
            self.queue.append(work)
            self.launched += 1

    def run(self, until=None):
        with LOCK:
            if self.running:  # entered again by a finalizer, or by a wait for this stream's own past
                return
            self.running = True
            try:
                while self.done < (self.launched if until is None else until):
                    self.done += 1
                    self.queue.popleft()()
            finally:
                self.running = False


class Event:
    def __init__(self, device, stream):
        self.device, self.stream, self.position = device, stream, stream.launched
        self.clock = stream.clock

    def query(self):
        return self.stream.done >= self.position

    def synchronize(self):
        self.device.host_waits.append(threading.current_thread())
        self.stream.run(self.position)


class Allocation:
    """A block, for as long as any tensor views it. Queued work holds the block's memory but not this."""

    def __init__(self, device, nbytes):
        self.device, self.stream, self.users = device, device.current, set()
        with LOCK:
            for position, (block, stream, events) in enumerate(list(device.free_blocks)):
                if len(block) == nbytes and stream is self.stream and all(e.query() for e in events):
                    del device.free_blocks[position]
                    device.reuses += 1
                    self.block = block
                    return
        self.block = torch.full((nbytes,), POISON, dtype=torch.uint8)

    def __del__(self):
        events = [Event(self.device, stream) for stream in self.users - {self.stream}]
        self.device.free_blocks.append((self.block, self.stream, events))


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, memory, allocation):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, memory.shape, memory.stride(), memory.storage_offset(), dtype=memory.dtype, device=DEVICE
        )
        tensor.memory, tensor.allocation = memory, allocation
        return tensor

    def __repr__(self):
        return f"DeviceTensor(shape={tuple(self.shape)})"

    def tolist(self):
        return self.to("cpu").tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        aten = torch.ops.aten
        kwargs = dict(kwargs or {})
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        device = first.allocation.device
        target = kwargs.pop("device", None)
        raw_args, raw_kwargs = tree_map_only(cls, lambda tensor: tensor.memory, (args, kwargs))

        def compute():
            return op(*raw_args, **raw_kwargs)

        if op in (aten._local_scalar_dense.default, aten.equal.default) or target not in (None, DEVICE):
            device.record().synchronize()
            return compute()
        if op.is_view:
            return tree_map_only(torch.Tensor, lambda view: cls(view, first.allocation), compute())
        if op.__name__.split(".")[0].endswith("_"):
            device.current.launch(compute)
            return args[0]
        # The layout of the result comes from a trial on copies, whose values are thrown away.
        trial_args, trial_kwargs = tree_map_only(torch.Tensor, torch.clone, (raw_args, raw_kwargs))
        result = tree_map_only(torch.Tensor, device.empty_like, op(*trial_args, **trial_kwargs))
        memory = tree_map_only(cls, lambda tensor: tensor.memory, result)
        device.current.launch(lambda: tree_map(torch.Tensor.copy_, memory, compute()))
        return result


class SimulatedDevice:
    """Stands in for `stoker.device.streams.Streams`."""

    device = DEVICE

    def __init__(self):
        self.default_stream, self.side_stream = Stream(), Stream()
        self.free_blocks = []
        self.reuses = 0
        self.host_waits = []  # the thread of each
        self.pinned = {}  # the size of each live buffer, by address
        self.pinned_allocations = 0
        self._this_thread = threading.local()

    def install(self, monkeypatch):
        from stoker.device import stage

        real = stage.open_streams
        monkeypatch.setattr(stage, "open_streams", lambda device: self if device == DEVICE else real(device))
        to = torch.nn.Module.to

        def module_to(module, *args, **kwargs):
            return self.place(module) if args == (DEVICE,) else to(module, *args, **kwargs)

        monkeypatch.setattr(torch.nn.Module, "to", module_to)
        return self

    @property
    def current(self):
        return getattr(self._this_thread, "stream", self.default_stream)

    @contextlib.contextmanager
    def using(self, stream):
        previous, self._this_thread.stream = self.current, stream
        if previous is not self.side_stream:
            self._this_thread.origin = previous
        try:
            yield
        finally:
            self._this_thread.stream = previous

    def empty_like(self, like):
        allocation = Allocation(self, max(like.nbytes, 16))
        strides = torch.empty_like(like, device="meta").stride()
        return DeviceTensor(
            allocation.block[: like.nbytes].view(like.dtype).as_strided(like.shape, strides), allocation
        )

    def tensor(self, host):
        """Like `host.to(device)`, queued on the current stream."""
        return self.upload(host.detach().clone())

    def side(self):
        return self.using(self.side_stream)

    def record(self):
        return Event(self, self.current)

    def busy(self, seconds):
        """Launch a kernel that takes this long."""
        self.current.clock += seconds
        self.current.launch(lambda: None)

    def wait(self, event):
        self.current.clock = max(self.current.clock, event.clock)
        self.current.launch(lambda: event.stream.run(event.position))

    def has_passed(self, event):
        return event.query()

    def wait_on_host(self, event):
        event.synchronize()

    def seconds_between(self, first, second):
        assert first.query() and second.query()
        return max(0.0, second.clock - first.clock)

    def wait_for_origin(self):
        origin = Event(self, self._this_thread.origin)
        self.side_stream.launch(lambda: origin.stream.run(origin.position))

    def keep(self, tensor):
        tensor.allocation.users.add(self.current)

    def allocate_pinned(self, nbytes, dtype=torch.uint8):
        memory = torch.full((nbytes,), POISON, dtype=torch.uint8)
        self.pinned[memory.data_ptr()] = nbytes
        self.pinned_allocations += 1
        buffer = memory.detach().view(dtype)  # queued copies hold the memory, but not this object
        weakref.finalize(buffer, self._free_pinned, memory)
        return buffer

    def _free_pinned(self, memory):
        del self.pinned[memory.fill_(POISON).data_ptr()]

    def is_pinned(self, tensor):
        return tensor.untyped_storage().data_ptr() in self.pinned

    def upload(self, pinned):
        result = self.empty_like(pinned)
        source, memory = pinned.data, result.memory
        self.current.launch(lambda: memory.copy_(source))
        return result

    def place(self, module):
        for layer in module.modules():
            for table in (layer._parameters, layer._buffers):
                for name, value in table.items():
                    if value is not None and value.device != DEVICE:
                        table[name] = self.tensor(value)
        return module


class _ThisThread(threading.local):
    """CUDA's state for one thread. A new one is on GPU 0 and its default streams."""

    def __init__(self):
        self.selected = 0  # as CUDA knows it
        self.deferred = None  # what torch reports, after it has left a GPU for one without a context
        self.streams = {}


class SimulatedGpus:
    """Stands in for `torch.cuda` and `torch.accelerator` with four GPUs, and notes which get a context.

    It holds no tensors. As in CUDA 12, selecting another GPU makes a context there. A guard, such as
    `torch.cuda.device` or the one in each call of a `torch.cuda.Event`, goes back to the thread's GPU only
    if that has a context, and otherwise defers it. A `torch.Event` always goes back, also when it is freed.
    """

    COUNT = 4

    def __init__(self):
        self.contexts = {}  # by GPU, the name of the thread that made it
        self.is_initialized = False
        self._thread = _ThisThread()
        self._default_streams = [NamedStream(index, "default") for index in range(self.COUNT)]

    def install(self, monkeypatch):
        cuda = {
            "is_initialized": lambda: self.is_initialized,
            "device_count": lambda: self.COUNT,
            "current_device": self.current_device,
            "set_device": self.set_device,
            "device": self.guard,
            "current_stream": self.current_stream,
            "set_stream": self.set_stream,
            "Stream": self._new_stream,
            "Event": lambda **_: NamedEvent(self, self.guard),
            "get_rng_state": lambda device: torch.zeros(16, dtype=torch.uint8),
            "set_rng_state": lambda state, device: None,
        }
        for name, value in cuda.items():
            monkeypatch.setattr(torch.cuda, name, value)
        accelerator = types.SimpleNamespace(
            is_available=self._initialize,  # as in torch 2.6
            current_accelerator=lambda: torch.device("cuda"),
            current_device_index=self.current_device,
            set_device_index=self.set_device,
            current_stream=self.current_stream,
            set_stream=self.set_stream,
        )
        monkeypatch.setattr(torch, "accelerator", accelerator)
        monkeypatch.setattr(torch, "get_device_module", lambda *_: torch.cuda)
        monkeypatch.setattr(torch, "Stream", self._new_stream)
        monkeypatch.setattr(torch, "Event", lambda *_, **__: NamedEvent(self, self._there_and_back))
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", self.contexts.__contains__, raising=False)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: self._pin(tensor))
        return self

    def use(self, index=None):
        """Run a kernel on that GPU, or on a bare "cuda". Returns the GPU."""
        index = self.current_device() if index is None else index
        with self.guard(index):
            self.call_driver()
        return index

    def call_driver(self):
        """A call for which torch selects no GPU."""
        self.contexts.setdefault(self._thread.selected, threading.current_thread().name)

    def current_device(self):
        self._initialize()
        return self._thread.selected if self._thread.deferred is None else self._thread.deferred

    def set_device(self, index):
        self._initialize()
        self._thread.deferred = None
        if index != self._thread.selected:
            self._thread.selected = index
            self.call_driver()

    @contextlib.contextmanager
    def guard(self, index):
        before = self.current_device()
        self.set_device(index)
        try:
            yield
        finally:
            if before in self.contexts or before == self._thread.selected:
                self.set_device(before)
            else:
                self._thread.deferred = before

    def current_stream(self, index):
        self._initialize()
        return self._thread.streams.get(index, self._default_streams[index])

    def set_stream(self, stream):
        self.set_device(stream.index)
        self._thread.streams[stream.index] = stream

    @contextlib.contextmanager
    def _there_and_back(self, index):
        before = self.current_device()
        self.set_device(index)
        yield
        self.set_device(before)

    def _initialize(self):
        self.is_initialized = True
        return True

    def _new_stream(self, device):
        return NamedStream(self.use(device.index), "side")

    def _pin(self, tensor):
        """torch's allocator for pinned memory takes any GPU that has a context."""
        if not self.contexts:
            self.use()
        return tensor.clone()


class NamedStream:
    def __init__(self, index, name):
        self.index, self.name, self.waited_for = index, name, []

    def wait_stream(self, other):
        self.waited_for.append(other.name)


class NamedEvent:
    """An event of `SimulatedGpus`, which has always been passed. `visit` takes its calls to its GPU."""

    def __init__(self, gpus, visit):
        self._gpus, self._visit, self._stream = gpus, visit, None

    def record(self, stream):
        with self._visit(stream.index):
            self._stream = stream

    def wait(self, stream):
        with self._visit(stream.index):
            stream.waited_for.append(f"event on {self._stream.name}")

    def query(self):
        self._gpus.call_driver()
        return True

    def synchronize(self):
        self._gpus.call_driver()

    def elapsed_time(self, other):
        with self._visit(self._stream.index):
            return 0.0

    def __del__(self):
        with self._visit(self._stream.index):
            pass
