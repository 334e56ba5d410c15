#include "service/scheduler/arena.h"

#include <random>

#include "tests/service/fixture.h"

namespace attnprep::test {
namespace {

using service::Arena;

TEST(ArenaTest, BlocksNeverOverlapAndGapsJoinAgain) {
  constexpr uint64_t kBytes = 64 << 10;
  Arena arena(Must(runtime::OpenCpuDevice()->AllocateHost(kBytes)), "arena", "cure");
  std::vector<std::shared_ptr<Arena::Block>> blocks(40);
  std::mt19937 random(1);
  for (int step = 0; step < 3000; ++step) {
    const size_t i = random() % blocks.size();
    if (blocks[i] != nullptr) {
      const std::span<std::byte> bytes = blocks[i]->bytes();
      ASSERT_EQ(std::ranges::count(bytes, std::byte(i)), std::ssize(bytes));
    }
    blocks[i] = arena.Allocate(random() % 3000).value_or(nullptr);
    if (blocks[i] != nullptr) std::ranges::fill(blocks[i]->bytes(), std::byte(i));
  }
  blocks.clear();
  EXPECT_EQ(arena.used(), 0);
  EXPECT_FAILS(arena.Allocate(UINT64_MAX), kResourceExhausted, "65536 of 65536", "cure");
  EXPECT_OK(arena.Allocate(kBytes));
}

TEST(ArenaTest, TakesTheSmallestGapThatFits) {
  Arena arena(Must(runtime::OpenCpuDevice()->AllocateHost(16 << 10)), "arena", "cure");
  std::vector<std::shared_ptr<Arena::Block>> blocks;
  for (const uint64_t bytes : {1024, 256, 256, 256, 512, 256})
    blocks.push_back(Must(arena.Allocate(bytes)));
  for (const int i : {0, 2, 4}) blocks[i].reset();
  EXPECT_EQ(Must(arena.Allocate(300))->offset(), 1792);
  EXPECT_EQ(Must(arena.Allocate(1))->offset(), 1280);
  EXPECT_EQ(Must(arena.Allocate(1025))->offset(), 2560);
}

}  // namespace
}  // namespace attnprep::test
