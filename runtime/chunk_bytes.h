#ifndef ATTNPREP_RUNTIME_CHUNK_BYTES_H_
#define ATTNPREP_RUNTIME_CHUNK_BYTES_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "attnprep/v1/model.pb.h"

namespace attnprep::runtime {

// The "chunk." values that are numbers.
using ChunkCounts = std::map<std::string_view, uint64_t>;

// What Layer.chunk_bytes comes to.
inline uint64_t ChunkBytes(const v1::Layer& layer, ChunkCounts counts) {
  uint64_t sum = 0;
  for (const v1::SizeTerm& term : layer.chunk_bytes()) {
    uint64_t product = term.bytes();
    for (const std::string& factor : term.factors()) product *= counts[factor];
    sum += product;
  }
  return sum;
}

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_CHUNK_BYTES_H_
