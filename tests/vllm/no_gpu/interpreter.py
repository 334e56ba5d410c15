"""Mends Triton's interpreter, which truncates to bf16 and computes on a bf16's raw bits."""

import numpy as np
import torch

FP8 = torch.float8_e4m3fn


def mend_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    narrow = {tl.bfloat16: (torch.bfloat16, np.uint16), tl.float8e4nv: (FP8, np.uint8)}
    builder, binary = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.binary_op

    def cast(self, value, kind, rounding=None):
        data, source, target = value.data, value.dtype.scalar, kind.scalar
        if source in narrow:
            data = torch.from_numpy(np.array(data)).view(narrow[source][0]).float().numpy()
        if target not in narrow:
            return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(kind)), target)
        wide = torch.from_numpy(np.array(data, np.float32))
        wide = wide.clamp(-448, 448) if target == tl.float8e4nv else wide
        return interpreter.TensorHandle(
            wide.to(narrow[target][0]).view(torch.uint8).numpy().view(narrow[target][1]), target
        )

    def binary_op(self, left, right, op):
        if left.dtype.scalar != tl.bfloat16:
            return binary(self, left, right, op)
        result = binary(self, cast(self, left, tl.float32), cast(self, right, tl.float32), op)
        return result if result.data.dtype == bool else cast(self, result, tl.bfloat16)

    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.binary_op = binary_op
    # Most of its time goes into patching the whole language on each call of a device function.
    patch, seen = interpreter._patch_lang, set()

    def call(self, *args, **kwargs):
        if self.fn not in seen:
            seen.add(self.fn)
            patch(self.fn)
        return self.rewrite()(*args, **kwargs)

    def launch(self, *args, run=interpreter.GridExecutor.__call__, **kwargs):
        seen.clear()
        return run(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__ = call, launch
