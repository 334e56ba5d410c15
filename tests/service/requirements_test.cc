#include "runtime/cuda/requirements.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace attnprep::runtime {
namespace {

TEST(RequirementsTest, OnlyAMissingGpuLetsTheServiceTakeTheCpu) {
  EXPECT_TRUE(absl::IsUnavailable(CheckDriver(cudaErrorInsufficientDriver, 0)));
  EXPECT_TRUE(absl::IsUnavailable(CheckDriver(cudaErrorNoDevice, 13000)));
  EXPECT_TRUE(absl::IsFailedPrecondition(CheckDriver(cudaErrorMpsConnectionFailed, 13000)));
  EXPECT_THAT(CheckDriver(cudaErrorInsufficientDriver, 12040).ToString(),
              testing::StartsWith("FAILED_PRECONDITION: the NVIDIA driver supports CUDA 12.4,"));
  EXPECT_TRUE(CheckDriver(cudaSuccess, 13000).ok());
}

TEST(RequirementsTest, ACardWithoutKernelsIsNamed) {
  EXPECT_EQ(CheckCard({.name = "NVIDIA A100", .major = 8}, cudaSuccess).message(),
            "the NVIDIA A100 is sm_80, but attnprep needs Hopper (sm_90) or newer");
  const cudaDeviceProp blackwell = {.name = "NVIDIA B200", .major = 10};
  EXPECT_EQ(CheckCard(blackwell, cudaErrorNoKernelImageForDevice).message(),
            "the NVIDIA B200 is sm_100, for which this build has no kernels");
  EXPECT_TRUE(CheckCard(blackwell, cudaSuccess).ok());
}

}  // namespace
}  // namespace attnprep::runtime
