load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")

package(default_visibility = ["//visibility:public"])

P = "%{prefix}"

CUDA = P + "/targets/x86_64-linux"

cc_toolchain_config(
    name = "config",
    abi_libc_version = "2.28",
    abi_version = "gcc",
    builtin_sysroot = P + "/%{triple}/sysroot",
    # NDEBUG in every mode: the prebuilt Abseil lacks the debug-only Mutex::Dtor().
    compile_flags = ["-isystem", P + "/include", "-isystem", CUDA + "/include", "-Wall", "-Wextra", "-DNDEBUG", "-DPROTOBUF_USE_DLLS", "-Wno-missing-field-initializers", "-Werror", "-ffp-contract=off", "-fno-omit-frame-pointer", "-DSDK_FINGERPRINT=0x%{fingerprint}"],
    compiler = "gcc",
    cpu = "k8",
    cxx_builtin_include_directories = [P],
    # GCC's garbage collector walks the whole precompiled header, so it waits until 1 GiB is in use.
    cxx_flags = ["-std=c++20", "--param=ggc-min-heapsize=1048576"],
    dbg_compile_flags = ["-g"],
    host_system_name = "local",
    link_flags = ["-L" + P + "/lib", "-Wl,-rpath," + P + "/lib", "-Wl,--as-needed", "-Wl,-z,relro,-z,now"],
    link_libs = ["-lstdc++", "-lm", "-pthread"],
    opt_compile_flags = ["-O2", "-ffunction-sections", "-fdata-sections"],
    opt_link_flags = ["-Wl,--gc-sections"],
    target_libc = "glibc",
    target_system_name = "%{triple}",
    tool_paths = {t: P + "/bin/%{triple}-" + t for t in ["ar", "cpp", "gcc", "gcov", "ld", "llvm-cov", "nm", "objcopy", "objdump", "strip"]},
    toolchain_identifier = "conda-gcc",
)

filegroup(name = "none")

cc_toolchain(
    name = "cc",
    all_files = ":none",
    compiler_files = ":none",
    dwp_files = ":none",
    linker_files = ":none",
    objcopy_files = ":none",
    strip_files = ":none",
    supports_param_files = True,
    toolchain_config = ":config",
)

toolchain(
    name = "toolchain",
    toolchain = ":cc",
    toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
)

cc_library(name = "absl", linkopts = ["%{absl}"])
cc_library(name = "protobuf", linkopts = ["-lprotobuf", "-lutf8_validity"], deps = [":absl"])
cc_library(name = "grpc++", linkopts = ["-lgrpc++", "-lgrpc", "-lgpr"], deps = [":protobuf"])
cc_library(name = "grpc++_reflection", linkopts = ["-lgrpc++_reflection"], deps = [":grpc++"])
cc_library(name = "prometheus", linkopts = ["-lprometheus-cpp-pull", "-lprometheus-cpp-core"])
cc_library(name = "gtest", testonly = True, linkopts = ["-lgmock", "-lgtest"])
cc_library(name = "gtest_main", testonly = True, linkopts = ["-lgmock_main"], deps = [":gtest"])
cc_library(name = "cudart", linkopts = [CUDA + "/lib/libcudart_static.a", "-ldl", "-lrt"])
