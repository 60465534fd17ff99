"""Each operator of the device: check the rules, count any wait, and run the CPU's kernel on the same bytes."""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from tests.devices.simulator import memory, rules, waits

# These have no CPU kernel of their own, and their generic one does not know the device.
_ALSO = ("convolution", "convolution_backward", "copy_", "native_group_norm")
_METADATA_ONLY = ("set_", "as_strided_")

generator = torch.Generator()
_libraries = []  # registrations last as long as these objects


def register():
    _libraries.extend([aten := torch.library.Library("aten", "IMPL"), others := torch.library.Library("_", "IMPL")])
    for operator in _operators():
        only_metadata = operator.is_view or operator._opname in _METADATA_ONLY
        kernel = partial(operator.redispatch, memory.CPU_KEY) if only_metadata else partial(_run, operator)
        aten.impl(operator, kernel, "PrivateUse1")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def _operators():
    """Those that torch does not build from others."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        is_primitive = full_name.startswith("aten::") and not has_kernel(full_name, "CompositeImplicitAutograd")
        if is_primitive and (has_kernel(full_name, "CPU") or name in _ALSO):
            yield getattr(getattr(torch.ops.aten, name), overload or "default")


def _run(operator, *args, **kwargs):
    originals, hosts = {}, []  # by the id of a view on the host: that view, and the tensor of the device

    def on_host(value):
        if isinstance(value, list):
            return list(map(on_host, value))
        if not isinstance(value, torch.Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        if value.is_cpu:
            hosts.append(value)
            return value
        view = memory.to_host(value)
        originals[id(view)] = view, value
        return view

    def on_device(value):
        if isinstance(value, list | tuple):
            return type(value)(map(on_device, value))
        if not isinstance(value, torch.Tensor) or any(value is host for host in hosts):
            return value
        if id(value) in originals:
            return originals[id(value)][1]
        rules.check_result(value)
        return memory.to_device(value)

    with torch._C.DisableTorchFunction():  # the modes of the caller have seen this call already
        host_args, host_kwargs = on_host(list(args)), {name: on_host(value) for name, value in kwargs.items()}
        rules.check_call(operator, args, kwargs, hosts)
        waits.note_call(operator, args, kwargs, hosts)
        with _random_numbers_of_device() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
            result = _overload_for(operator, args)(*host_args, **host_kwargs)
        for view, tensor in originals.values() if operator._schema.is_mutable else ():  # out= and resize_
            if (view.shape, view.stride(), view.data_ptr()) != (tensor.shape, tensor.stride(), tensor.data_ptr()):
                memory.follow(tensor, view)
        return on_device(result)


def _overload_for(operator, args):
    """A number that torch had wrapped in a tensor arrives as a number again, which may need another overload."""
    pairs = zip(args, operator._schema.arguments, strict=False)
    is_unwrapped = any(isinstance(value, int | float) and str(formal.type) == "Tensor" for value, formal in pairs)
    return operator.overloadpacket if is_unwrapped else operator


@contextmanager
def _random_numbers_of_device():
    of_host = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_host)
