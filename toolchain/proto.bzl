"""C++ messages and gRPC stubs from the SDK's protoc."""

load("@sdk//:defs.bzl", "FINGERPRINT", "PREFIX")
load(":cc.bzl", "CORE", "RPC")
load(":objects.bzl", "BUILT_ONCE", "built_once_library", "exec_path", "host_objects")

def _codegen_impl(ctx):
    root = exec_path(ctx.label.package)
    options = "additional_header_includes=proto/bounded_parse.h:" if ctx.attr.generator == "grpc" else ""
    ctx.actions.run(
        executable = PREFIX + "/bin/protoc",
        arguments = [
            "-I" + root,
            "-I%s/include" % PREFIX,
            "--plugin=protoc-gen-grpc=%s/bin/grpc_cpp_plugin" % PREFIX,
            "--%s_out=%s%s/%s" % (ctx.attr.generator, options, ctx.bin_dir.path, root),
            ctx.file.src.path,
        ],
        inputs = [ctx.file.src] + ctx.files.imports,
        outputs = ctx.outputs.outs,
        env = {"SDK_FINGERPRINT": FINGERPRINT},
        mnemonic = "Protoc",
    )

_codegen = rule(
    implementation = _codegen_impl,
    attrs = {
        "generator": attr.string(values = ["cpp", "grpc"]),
        "imports": attr.label_list(allow_files = [".proto"]),
        "outs": attr.output_list(),
        "src": attr.label(allow_single_file = [".proto"]),
    },
)

def _generated_library(kind, name, src, generator, suffix, deps):
    cc, h = [src.removesuffix(".proto") + suffix + extension for extension in (".cc", ".h")]
    _codegen(name = name + "_codegen", src = src, imports = native.glob(["**/*.proto"]), generator = generator, outs = [cc, h])
    host_objects(
        name = name + "_objects",
        srcs = [cc],
        hdrs = [h],
        copts = kind.copts + ["-w", "-I$(BINDIR)/" + exec_path(native.package_name())],
        deps = deps + kind.deps,
        tags = [BUILT_ONCE],
    )
    built_once_library(name, name + "_objects", deps + kind.libraries, hdrs = [h], includes = ["."])

def message_library(name, src, deps = []):
    """The messages of one file. Its path below this package is its import and include path."""
    _generated_library(CORE, name, src, "cpp", ".pb", deps)

def stub_library(name, src, deps):
    """The services of one file. `deps` names its message_library."""
    _generated_library(RPC, name, src, "grpc", ".grpc.pb", deps + [Label("//proto:bounded_parse")])
