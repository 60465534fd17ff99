"""A tensor of the device is a view of a CPU tensor's bytes, and the other way round."""

import functools

import torch

CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset


@functools.cache
def device():
    return torch.device("sim:0")


def to_host(tensor):
    storage = getattr(tensor.untyped_storage(), "host", None)
    blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return _pointed_at(torch.UntypedStorage(0) if storage is None else storage, blank, like=tensor)


def to_device(host):
    return follow(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def follow(tensor, host):
    """Give a tensor of the device the bytes and the layout of `host`."""
    return _pointed_at(_device_storage(host.untyped_storage()), tensor, like=host)


def register():
    """The backend has no allocator, which `deepcopy` and `torch.load` would ask for."""
    clone = torch.UntypedStorage.clone

    def clone_either(storage):
        return _device_storage(storage.host.clone()) if hasattr(storage, "host") else clone(storage)

    def restore(storage, location):
        return _device_storage(storage) if location.startswith("sim") else None

    torch.UntypedStorage.clone = clone_either
    torch.serialization.register_package(1, lambda _: None, restore)


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device(), host.nbytes())
    storage.host = host  # keeps the bytes alive
    return storage


def _pointed_at(storage, tensor, like):
    _set_storage.redispatch(CPU_KEY, tensor, storage, like.storage_offset(), like.shape, like.stride())
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(tensor, like.is_conj())
        torch._C._set_neg(tensor, like.is_neg())
    return tensor
