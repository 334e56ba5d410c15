#ifndef ATTNPREP_SERVICE_MODEL_POOL_RULE_H_
#define ATTNPREP_SERVICE_MODEL_POOL_RULE_H_

#include <algorithm>
#include <bit>
#include <cstdint>

namespace attnprep::service {

// Which of a pool's pages a sequence needs in order to go on. See Pool in model.proto. For the
// context pool, whose full pages never change, it describes only the page that is being filled.
class PoolRule {
 public:
  // The page indices [begin, end).
  struct Range {
    bool Contains(uint32_t index) const { return index - begin < end - begin; }

    uint32_t begin;
    uint32_t end;
  };

  // `pool` is a v1::Pool.
  template <typename Pool>
  static PoolRule Of(const Pool& pool) {
    const uint32_t page = pool.page_tokens();
    if (pool.group() == 0) return {page, page, 0, page - 1};
    return {page, pool.group(), pool.overlap(), pool.history()};
  }

  uint32_t page_tokens() const { return 1U << shift_; }
  uint32_t Index(uint32_t position) const { return position >> shift_; }
  // The pages that the first `tokens` positions touch.
  uint32_t Pages(uint32_t tokens) const { return Index(tokens + page_tokens() - 1); }

  // The first position that is needed after `length` tokens. It is `length` if none is.
  uint32_t First(uint32_t length) const {
    return length - std::min({(length & group_mask_) + overlap_, history_, length});
  }
  Range Needed(uint32_t length) const { return Needed(length, length); }
  // What any length from `least` to `length` needs.
  Range Needed(uint32_t least, uint32_t length) const {
    const uint32_t first = First(least);
    return first == length ? Range{0, 0} : Range{Index(first), Pages(length)};
  }
  // The most pages that Needed gives. What is needed starts on a page if groups are whole pages.
  uint32_t MostNeeded() const {
    const bool aligned = page_tokens() <= group_mask_ + 1;
    return Pages(history_) + (aligned ? 0 : 1);
  }

 private:
  PoolRule(uint32_t page_tokens, uint32_t group, uint32_t overlap, uint32_t history)
      : shift_(std::countr_zero(page_tokens)),
        group_mask_(group - 1),
        overlap_(overlap),
        history_(history) {}

  uint32_t shift_;
  uint32_t group_mask_;
  uint32_t overlap_;
  uint32_t history_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_POOL_RULE_H_
