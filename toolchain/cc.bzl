"""The rules for host code.

A library's .cc files are compiled as one unit, because most of a file's time goes into templates
that its neighbours instantiate too. Their file-local names must therefore differ.
"""

load(":objects.bzl", "BUILT_ONCE", "built_once_library", "exec_path", "host_objects")

def _unit_impl(ctx):
    paths = [f.path.removeprefix(exec_path("")) for f in ctx.files.parts]
    lines = ['#include "%s"  // NOLINT(bugprone-suspicious-include)\n' % path for path in paths]
    ctx.actions.write(ctx.outputs.out, "".join(lines))

one_unit = rule(
    doc = "Writes a source file that includes all its parts.",
    implementation = _unit_impl,
    attrs = {"out": attr.output(), "parts": attr.label_list(allow_files = [".cc", ".cu"])},
)

def _as_one_unit(name, srcs):
    """Returns the sources that compile `srcs` as one unit, its parts, and the headers in `srcs`."""
    parts = [src for src in srcs if src.endswith(".cc")]
    if parts:
        one_unit(name = name + "_unit", parts = parts, out = name + ".unit.cc")
    return [name + ".unit.cc"] if parts else [], parts, [src for src in srcs if src not in parts]

def _precompiled(pch, copts, libraries):
    return struct(
        copts = ["-Winvalid-pch", "-include", "$(BINDIR)/" + exec_path("toolchain/%s_pch.h" % pch)] + copts,
        deps = ["//toolchain:%s_pch" % pch] + libraries,
        libraries = libraries,
    )

CORE = _precompiled("core", [], ["@sdk//:protobuf"])
RPC = _precompiled("rpc", [], ["@sdk//:grpc++"])
_TEST = _precompiled("test", ["-O0"], ["@sdk//:grpc++", "@sdk//:gtest"])

# GCC takes the parts of a unit for headers, where a member of a file-local type would be a mistake.
_UNIT_COPTS = ["-Wno-subobject-linkage"]

def plain_library(name, srcs = [], copts = [], **kwargs):
    """A library that uses only the standard library."""
    unit, parts, headers = _as_one_unit(name, srcs)
    native.cc_library(
        name = name,
        srcs = unit + headers,
        additional_compiler_inputs = parts,
        copts = copts + _UNIT_COPTS,
        alwayslink = True,  # Objects that are built once need it, and come later in the link.
        linkstatic = True,
        **kwargs
    )

def core_library(name, deps = [], **kwargs):
    """A library that may use Abseil and protobuf, and links no gRPC."""
    plain_library(name = name, copts = CORE.copts, deps = deps + CORE.deps, **kwargs)

def rpc_library(name, deps = [], **kwargs):
    """A library that may use gRPC too."""
    plain_library(name = name, copts = RPC.copts, deps = deps + RPC.deps, **kwargs)

def test_library(name, srcs, hdrs = [], deps = [], **kwargs):
    """Test code. It is neither optimized nor sanitized, which saves most of its build time."""
    unit, parts, headers = _as_one_unit(name, srcs)
    host_objects(
        name = name + "_objects",
        testonly = True,
        srcs = unit,
        hdrs = hdrs + headers,
        additional_compiler_inputs = parts,
        copts = _TEST.copts + _UNIT_COPTS,
        deps = deps + _TEST.deps,
        tags = [BUILT_ONCE],
    )
    built_once_library(name, name + "_objects", deps + _TEST.libraries, testonly = True, hdrs = hdrs, **kwargs)

def gtest(name, srcs, deps = [], **kwargs):
    """A GoogleTest program."""
    test_library(name = name + "_lib", srcs = srcs, deps = deps)
    native.cc_test(name = name, deps = [name + "_lib", "@sdk//:gtest_main"], **kwargs)
