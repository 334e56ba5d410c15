#ifndef ATTNPREP_BASE_BACKOFF_H_
#define ATTNPREP_BASE_BACKOFF_H_

#include <algorithm>
#include <chrono>
#include <thread>

namespace attnprep {

// Paces a loop that polls a word, since a GPU's write wakes no thread. It spins for about as long
// as a hand-off takes, then sleeps for a small share of the time waited so far.
class Backoff {
 public:
  Backoff() = default;
  explicit Backoff(std::chrono::nanoseconds longest) : longest_(longest) {}

  void Pause() {
    using std::chrono::microseconds;
    const auto waited = std::chrono::steady_clock::now() - start_;
    if (waited < microseconds(500)) return std::this_thread::yield();
    std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 16, longest_));
  }

 private:
  std::chrono::nanoseconds longest_ = std::chrono::milliseconds(2);
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace attnprep

#endif  // ATTNPREP_BASE_BACKOFF_H_
