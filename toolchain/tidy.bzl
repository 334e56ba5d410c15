"""An aspect that runs clang-tidy on every unit of compilation, so that Bazel caches the verdicts."""

load("@sdk//:defs.bzl", "CLANG_CUDA_FLAGS", "CLANG_FLAGS", "LINT_PREFIX")
load(":pch.bzl", "ClangPchInfo")

def _tidy_impl(target, ctx):
    sources = [f for f in getattr(ctx.rule.files, "srcs", []) if f.basename.endswith((".unit.cc", ".cu"))]
    unlinted = [f for f in getattr(ctx.rule.files, "srcs", []) if f.is_source and f.extension == "cc"]
    if unlinted:
        fail("%s must use a rule of toolchain/cc.bzl" % ctx.label)
    deps = getattr(ctx.rule.attr, "deps", [])
    compiled = [t[CcInfo] for t in [target] + deps if CcInfo in t]
    headers = cc_common.merge_cc_infos(cc_infos = compiled).compilation_context.headers.to_list()
    inputs = [h for h in headers if h.extension != "gch"] + getattr(ctx.rule.files, "hdrs", []) + [ctx.file._config]
    inputs += getattr(ctx.rule.files, "additional_compiler_inputs", [])

    # Generated headers count as system headers, so that they are not linted.
    flags = CLANG_FLAGS + ["-iquote", ".", "-isystem", ctx.bin_dir.path, "-isystem", ctx.bin_dir.path + "/proto"]
    for dep in deps:
        if ClangPchInfo in dep:
            inputs += dep[ClangPchInfo].files
            flags += ["-include-pch", dep[ClangPchInfo].files[0].path]

    stamps = []
    for source in sources:
        stamp = ctx.actions.declare_file("_tidy/%s/%s.ok" % (ctx.label.name, source.short_path))
        ctx.actions.run_shell(
            command = 'stamp="$1"; shift; "$@" >"$stamp" 2>&1 || { cat "$stamp"; exit 1; }',
            arguments = [stamp.path, LINT_PREFIX + "/bin/clang-tidy", "--quiet", "--config-file=" + ctx.file._config.path] +
                        [source.path, "--"] + flags + (CLANG_CUDA_FLAGS if source.extension == "cu" else []),
            inputs = inputs + [source],
            outputs = [stamp],
            execution_requirements = {"no-sandbox": "1"},
            mnemonic = "ClangTidy",
            progress_message = "Linting " + source.path,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(tidy = depset(stamps))]

tidy = aspect(
    implementation = _tidy_impl,
    attrs = {"_config": attr.label(default = "//:.clang-tidy", allow_single_file = True)},
)
