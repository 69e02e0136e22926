"""Pointing entries of CuPy's C interface at Python methods.

CuPy's extension modules reach the CUDA runtime through capsules in ``__pyx_capi__``, which they
read when they are imported. A ctypes callback could not raise, so each entry gets a C function of
the signature that its capsule names.
"""

import ctypes

from .compiler import library

PRELUDE = """
#include <cstddef>
#include <cstdint>
struct PyObject;
extern "C" {
extern PyObject _Py_NoneStruct;
PyObject *PyObject_CallMethod(PyObject *, const char *, const char *, ...);
long long PyLong_AsLongLong(PyObject *);
double PyFloat_AsDouble(PyObject *);
void Py_IncRef(PyObject *), Py_DecRef(PyObject *);
int Py_IsInitialized();
PyObject *handler;
}
template <class T> T unwrapped(PyObject *result, int failed) {
    if (!result) return failed;
    T value = T(0.5) ? PyFloat_AsDouble(result) : T(PyLong_AsLongLong(result));
    Py_DecRef(result);
    return value;
}
template <> PyObject *unwrapped(PyObject *result, int) { return result; }
template <class T> T nothing() { return 0; }
template <> PyObject *nothing() { return Py_IncRef(&_Py_NoneStruct), &_Py_NoneStruct; }
"""

_name_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_repoint = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


def _forwarder(name, capsule):
    returns, _, rest = ctypes.string_at(_name_of(capsule)).decode().partition("(")
    kinds = rest.rstrip(")").partition("int __pyx_skip_dispatch")[0].split(", ")
    kinds = [kind for kind in kinds if kind not in ("", "void")]
    parameters = ", ".join(f"{kind} a{at}" for at, kind in enumerate(kinds))
    codes = "".join("O" if "PyObject" in kind else "L" for kind in kinds)
    values = "".join(
        f", a{at}" if c == "O" else f", (long long)a{at}" for at, c in enumerate(codes)
    )
    failed = 0 if returns.strip() == "intptr_t" else -1  # What makes Cython look for an exception.
    return f"""extern "C" {returns} forward_{name}({parameters}) {{
        if (!Py_IsInitialized()) return nothing<{returns}>();
        PyObject *result = PyObject_CallMethod(handler, "{name}", "({codes})"{values});
        return unwrapped<{returns}>(result, {failed});
    }}"""


def redirect(modules, handler):
    """Send each entry that the handler has a method for to that method, from C and from Python."""
    entries = [(m, name) for m in modules for name in m.__pyx_capi__ if hasattr(handler, name)]
    forwarders = [_forwarder(name, module.__pyx_capi__[name]) for module, name in entries]
    built = library("\n".join([PRELUDE, *forwarders]), "-O1")
    ctypes.c_void_p.in_dll(built, "handler").value = id(handler)
    for module, name in entries:
        _repoint(module.__pyx_capi__[name], ctypes.cast(built[f"forward_{name}"], ctypes.c_void_p))
        setattr(module, name, getattr(handler, name))
