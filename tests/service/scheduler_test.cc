// What the scheduler must not conclude from a fence that the host has seen reached.
#include "service/scheduler/scheduler.h"

#include <atomic>

#include "tests/service/fixture.h"

namespace attnprep::test {
namespace {

struct SettableEvent final : runtime::Event {
  bool Reached() const override { return reached; }
  double SecondsSince(const Event&) const override { return 0; }
  std::atomic<bool> reached = false;
};

class SchedulerTest : public testing::Test {
 protected:
  void TearDown() override {
    runtime::Store(&kernel_ended_, 1);
    runtime::Store(&word_, 1);
    scheduler_->Close(queue_);
  }

  // Launches a kernel that runs until kernel_ended_ is set, and behind it work after `fence`.
  uint64_t SubmitBehindKernel(const service::Fence& fence) {
    Must(scheduler_->Submit(queue_, {.enqueue = [this](runtime::Stream& stream, const auto&) {
                              return stream.WaitAtLeast(&kernel_ended_, 1);
                            }}));
    return Must(scheduler_->Submit(queue_, {.after = {fence}, .enqueue = [](auto&, const auto&) {
                                              return absl::OkStatus();
                                            }}));
  }
  absl::Status Await(uint64_t number) {
    const absl::Time deadline = absl::Now() + absl::Seconds(30);
    return scheduler_->Wait(*queue_, number, [&] {
      return absl::Now() < deadline ? absl::OkStatus() : absl::DeadlineExceededError("it hangs");
    });
  }
  bool MayUnmap() {
    return scheduler_->WhileNoStreamBlocks([] {});
  }

  uint64_t kernel_ended_ = 0;
  uint64_t word_ = 0;
  const service::Options options_ = {.lanes = 1};
  service::Metrics metrics_;
  const std::unique_ptr<runtime::Device> device_ = runtime::OpenCpuDevice();
  const std::unique_ptr<service::Scheduler> scheduler_ =
      Must(service::Scheduler::Create(*device_, options_, metrics_, nullptr));
  const std::shared_ptr<service::Queue> queue_ =
      Must(scheduler_->NewQueue({.stall_timeout = absl::Milliseconds(300)}));
};

TEST_F(SchedulerTest, AFenceThatIsLoweredAgainIsAStall) {
  const uint64_t number = SubmitBehindKernel({.word = &word_, .value = 1});
  runtime::Store(&word_, 1);
  EXPECT_FALSE(MayUnmap());
  runtime::Store(&word_, 0);
  runtime::Store(&kernel_ended_, 1);
  EXPECT_FAILS(Await(number), kAborted, "300ms");
  EXPECT_TRUE(MayUnmap());
}

// Unmapping would wait for the lane, and hold up the monitor, which has yet to relay the event.
TEST_F(SchedulerTest, NothingIsUnmappedUntilALaneHasPassedItsEvent) {
  const auto event = std::make_shared<SettableEvent>();
  const uint64_t number =
      SubmitBehindKernel({.event = std::make_shared<service::SharedEvent>(event)});
  event->reached = true;
  EXPECT_FALSE(MayUnmap());
  runtime::Store(&kernel_ended_, 1);
  EXPECT_OK(Await(number));
  EXPECT_TRUE(MayUnmap());
}

}  // namespace
}  // namespace attnprep::test
