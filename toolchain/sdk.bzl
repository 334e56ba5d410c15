"""Exposes the locked conda-forge environment as the repository @sdk."""

_TRIPLE = "x86_64-conda-linux-gnu"

def _conda_sdk_impl(ctx):
    checkout = ctx.path(ctx.attr.lock).realpath.dirname.dirname  # Not always the main workspace.
    prefix = checkout.get_child(".tools/sdk")
    if not prefix.get_child("conda-meta").exists:
        fail("%s is missing: run `./dev bazel version` in %s" % (prefix, checkout))
    prefix = prefix.realpath

    # The SDK is used by absolute path, so Bazel does not see its files. The lock's
    # hash goes on every command line instead: a new lock rebuilds everything.
    fingerprint = "%x" % (hash(ctx.read(ctx.attr.lock)) & 0xffffffff)

    absl = sorted([
        "-l" + f.basename[3:-3]
        for f in prefix.get_child("lib").readdir()
        if f.basename.startswith("libabsl_") and f.basename.endswith(".so")
    ])
    ctx.template("BUILD.bazel", ctx.attr._build, {
        "\"%{absl}\"": ", ".join([repr(lib) for lib in absl]),
        "%{fingerprint}": fingerprint,
        "%{prefix}": str(prefix),
        "%{triple}": _TRIPLE,
    })
    cuda = "%s/targets/x86_64-linux" % prefix
    constants = {
        "CLANG_CUDA_FLAGS": ["-x", "cuda", "--cuda-host-only", "--cuda-path=" + cuda, "-nocudalib", "-Wno-unknown-cuda-version", "-isystem%s/toolchain/stubs/curand" % checkout, "-isystem%s/include/cccl" % cuda],
        "CLANG_FLAGS": [
            "--target=" + _TRIPLE,
            "--sysroot=%s/%s/sysroot" % (prefix, _TRIPLE),
            "--gcc-install-dir=%s" % prefix.get_child("lib", "gcc", _TRIPLE).readdir()[0],
            "-isystem%s/include" % prefix,
            "-isystem%s/include" % cuda,
            "-std=c++20",
            "-DNDEBUG",
            "-DPROTOBUF_USE_DLLS",
        ],
        "FINGERPRINT": fingerprint,
        "LINT_PREFIX": "%s/lint" % prefix.dirname,
        "PREFIX": str(prefix),
        "TRIPLE": _TRIPLE,
    }
    ctx.file("defs.bzl", "".join(["%s = %r\n" % item for item in constants.items()]))

conda_sdk = repository_rule(
    implementation = _conda_sdk_impl,
    local = True,
    attrs = {
        "lock": attr.label(default = "//toolchain:sdk.lock"),
        "_build": attr.label(default = "//toolchain:sdk.BUILD.tpl"),
    },
)
