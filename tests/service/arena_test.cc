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

}  // namespace
}  // namespace attnprep::test
