"""Keeps a process group that is stuck from ever being destroyed.

Gloo cannot interrupt its work, and a group's destructor waits for it, which against a frozen peer
takes until the timeout. Python destroys at exit whatever a module still holds, so the process
would hang there. Only a reference that nothing owns prevents that.
"""

import ctypes


def leak(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
