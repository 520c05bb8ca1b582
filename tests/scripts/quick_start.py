"""Starting workers is most of what the tests spend, and this takes over half of it away.

The garbage collector rests during the imports, and torch's compiler is left out, which the first
optimizer would load. Scripts that need it set WHOLE_TORCH. The demo and the examples do not come
here.
"""

import gc
import os
import sys
import types

gc.disable()


def finish(torch, paceline):
    if not os.environ.get("WHOLE_TORCH"):
        torch._dynamo = sys.modules["torch._dynamo"] = types.ModuleType("torch._dynamo")
        torch._dynamo.disable = lambda function, *_, **__: function
        torch._dynamo.graph_break = lambda: None
        torch._dynamo.OptimizedModule = type("OptimizedModule", (), {})
    assert paceline.Run
    gc.freeze()
    gc.enable()
