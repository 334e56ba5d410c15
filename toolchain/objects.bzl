"""Objects that are compiled once, without sanitizers, and linked in every configuration."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")

def exec_path(path):
    """A path of this repository as actions see it, also if another workspace depends on it."""
    root = Label("//toolchain").workspace_root
    return root + "/" + path if root else path

def _host_objects_impl(ctx):
    toolchain = find_cpp_toolchain(ctx)
    _, outputs = cc_common.compile(
        name = ctx.label.name,
        actions = ctx.actions,
        cc_toolchain = toolchain,
        feature_configuration = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain),
        srcs = ctx.files.srcs,
        private_hdrs = ctx.files.hdrs,
        additional_inputs = ctx.files.additional_compiler_inputs,
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
        user_compile_flags = [ctx.expand_make_variables("copts", flag, {}) for flag in ctx.attr.copts],
        disallow_nopic_outputs = True,
    )
    return [DefaultInfo(files = depset(outputs.pic_objects))]

host_objects = rule(
    doc = "Compiles as cc_library does, and links nothing.",
    implementation = _host_objects_impl,
    attrs = {
        "additional_compiler_inputs": attr.label_list(allow_files = True),
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "hdrs": attr.label_list(allow_files = [".h"]),
        "srcs": attr.label_list(allow_files = [".cc"]),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)

def _link_last_impl(ctx):
    # Of an inline function's copies the linker keeps the first, which must be a sanitized one if
    # there is any. As flags, these objects come after every library.
    objects = cc_common.create_linker_input(
        owner = ctx.label,
        user_link_flags = [f.path for f in ctx.files.objects],
        additional_inputs = depset(ctx.files.objects),
    )
    deps = [dep[CcInfo].linking_context.linker_inputs for dep in ctx.attr.deps]
    inputs = depset([objects], transitive = deps, order = "topological")
    return [CcInfo(linking_context = cc_common.create_linking_context(linker_inputs = inputs))]

_link_last = rule(
    implementation = _link_last_impl,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "objects": attr.label(cfg = "exec"),  # The one configuration that --config=asan leaves alone.
    },
)

# The tag of a target that makes such objects. It keeps `//...` from compiling them a second time.
BUILT_ONCE = "built_once"

def built_once_library(name, objects, deps, testonly = False, **kwargs):
    """A library of the files of `objects`, a target that is tagged BUILT_ONCE."""
    _link_last(name = name + "_link", objects = objects, deps = deps, testonly = testonly)
    native.cc_library(name = name, deps = [name + "_link"] + deps, testonly = testonly, **kwargs)
