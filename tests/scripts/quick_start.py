"""Starting workers is most of what the tests spend, and this takes two thirds of it away.

The garbage collector rests during the imports, and parts of torch that the scripts do not use are
left out, above all its compiler. Scripts that need them set WHOLE_TORCH. The demo and the examples
do not come here.
"""

import gc
import importlib
import os
import sys
import types

_UNUSED = "_meta_registrations", "_native", "export", "masked", "quantization"
_IS_TRIMMED = not os.environ.get("WHOLE_TORCH") and "torch" not in sys.modules


def _leave_out(name):
    module = sys.modules[f"torch.{name}"] = types.ModuleType(f"torch.{name}")
    return module


gc.disable()
for _name in _UNUSED * _IS_TRIMMED:
    _leave_out(_name)


def finish(torch, paceline):
    if _IS_TRIMMED:
        torch._dynamo = _leave_out("_dynamo")
        torch._dynamo.disable = lambda function, *_, **__: function
        torch._dynamo.graph_break = lambda: None
        torch._dynamo.OptimizedModule = type("OptimizedModule", (), {})
        # One of the parts that are left out would have done this, and `Generator` needs it.
        if set_metaclass := getattr(torch._C, "_set_generator_metaclass", None):
            set_metaclass(importlib.import_module("torch._opaque_base").OpaqueBaseMeta)
    assert paceline.Run
    gc.freeze()
    gc.enable()
