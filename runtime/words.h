// Words in host memory that other threads, processes and GPUs read and write.
#ifndef ATTNPREP_RUNTIME_WORDS_H_
#define ATTNPREP_RUNTIME_WORDS_H_

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace attnprep::runtime {

template <typename Word>
Word Load(const Word* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

template <typename Word>
void Store(Word* word, std::type_identity_t<Word> value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

// A connection's timelines, as sharing.proto describes them.
inline constexpr uint32_t kDoneTimeline = 0;
inline constexpr uint32_t kFailedTimeline = 1;
inline constexpr uint32_t kFirstClientTimeline = 16;
inline constexpr uint32_t kTimelines = 512;
inline constexpr size_t kTimelineBytes = kTimelines * sizeof(uint64_t);
// Above every fence's value. Storing it lets all waits on a timeline through.
inline constexpr uint64_t kEndOfTime = uint64_t{1} << 62;

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_WORDS_H_
