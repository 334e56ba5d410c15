workspace(name = "attnprep")

load("//toolchain:sdk.bzl", "conda_sdk")

# Bazel 7's built-in WORKSPACE suffix registers Java toolchains whose BUILD files
# load these three repositories. Stand-ins stop it from downloading them.
local_repository(
    name = "rules_cc",
    path = "toolchain/stubs/rules_cc",
)

local_repository(
    name = "bazel_skylib",
    path = "toolchain/stubs/bazel_skylib",
)

local_repository(
    name = "rules_python",
    path = "toolchain/stubs/rules_python",
)

conda_sdk(name = "sdk")

register_toolchains("@sdk//:toolchain")
