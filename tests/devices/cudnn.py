"""cuDNN's RNNs, emulated: the CPU's values, with the refusals of `RNN.cpp` and `derivatives.yaml` in torch."""

from contextlib import contextmanager
from functools import partial

import torch

NO_BACKWARD = "cudnn RNN backward can only be called in training mode"
NO_SECOND = (
    "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not supported for CuDNN RNNs "
    "due to limitations in the CuDNN API."
)


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, train, output):
        ctx.train = train
        ctx.save_for_backward(output)
        return output.clone()

    @staticmethod
    def backward(ctx, gradient):
        if not ctx.train:
            raise RuntimeError(NO_BACKWARD)
        return None, _Gradients.apply(gradient, *ctx.saved_tensors)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gradient, _output):
        return gradient.clone()

    @staticmethod
    def backward(ctx, _):
        raise NotImplementedError(NO_SECOND)


@contextmanager
def emulated_cudnn():
    """It replaces the operators themselves, so TorchScript and exported graphs meet it too."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            for overload in ("input", "data"):
                operator = getattr(getattr(torch.ops.aten, name), overload)
                library.impl(operator, partial(_run, operator), "AutogradCPU")
        yield
    finally:
        library._destroy()


def _run(operator, *args):
    outputs = operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args)
    if not torch.backends.cudnn.enabled:
        return outputs
    train = args[[formal.name for formal in operator._schema.arguments].index("train")]
    return tuple(_Outputs.apply(train, output) for output in outputs)
