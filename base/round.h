#ifndef ATTNPREP_BASE_ROUND_H_
#define ATTNPREP_BASE_ROUND_H_

#include <cstdint>

namespace attnprep {

constexpr uint64_t RoundUp(uint64_t value, uint64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace attnprep

#endif  // ATTNPREP_BASE_ROUND_H_
