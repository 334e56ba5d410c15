"""CUDA sources compiled by the SDK's nvcc."""

load("@sdk//:defs.bzl", "FINGERPRINT", "PREFIX", "TRIPLE")
load(":cc.bzl", "one_unit")
load(":objects.bzl", "BUILT_ONCE", "built_once_library", "exec_path")

_HOPPER = "-gencode=arch=compute_90,code=sm_90"
_BLACKWELL = [
    "-gencode=arch=compute_100,code=[sm_100,compute_100]",
    "-gencode=arch=compute_120,code=sm_120",
]

def _cuda_objects_impl(ctx):
    cc = cc_common.merge_cc_infos(cc_infos = [d[CcInfo] for d in ctx.attr.deps]).compilation_context
    objects = []
    for src in ctx.files.srcs:
        obj = ctx.actions.declare_file("_objs/%s/%s.pic.o" % (ctx.label.name, src.path))
        args = ctx.actions.args()
        args.add_all(["-ccbin", "%s/bin/%s-g++" % (PREFIX, TRIPLE), "-std=c++20", "-O3", "-DNDEBUG", "-I" + exec_path(".")])
        args.add_all(["-Xcompiler=-fPIC", "--expt-relaxed-constexpr", "-lineinfo", _HOPPER])

        # Results must not depend on which products the compiler chooses to fuse.
        args.add("--fmad=false")
        if "hopper_only" not in ctx.var:
            args.add_all(_BLACKWELL)
        args.add_all(["-c", src, "-o", obj])

        # The sandbox holds only these inputs, so an undeclared header fails the build.
        ctx.actions.run(
            executable = PREFIX + "/bin/nvcc",
            arguments = [args],
            inputs = depset([src] + ctx.files.hdrs, transitive = [cc.headers]),
            outputs = [obj],
            env = {"PATH": "/usr/bin:/bin", "SDK_FINGERPRINT": FINGERPRINT},
            mnemonic = "Nvcc",
        )
        objects.append(obj)
    return [DefaultInfo(files = depset(objects))]

_cuda_objects = rule(
    implementation = _cuda_objects_impl,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "hdrs": attr.label_list(allow_files = [".h", ".cuh", ".cu"]),
        "srcs": attr.label_list(allow_files = [".cu"]),
    },
)

def cuda_library(name, srcs, apart = [], hdrs = [], deps = [], **kwargs):
    """A library of .cu files. Keep Abseil and protobuf out of them: they triple nvcc's time.

    `srcs` are compiled as one unit, since nvcc takes ten seconds over the headers of any. Each file
    of `apart` is a unit of its own.
    """
    one_unit(name = name + "_unit", parts = srcs, out = name + ".unit.cu")
    _cuda_objects(name = name + "_nvcc", srcs = [name + ".unit.cu"] + apart, hdrs = hdrs + srcs, deps = deps, tags = [BUILT_ONCE])
    built_once_library(name, name + "_nvcc", deps + ["@sdk//:cudart"], hdrs = hdrs, **kwargs)
