#ifndef ATTNPREP_SERVICE_SEQUENCES_PAGE_POOL_H_
#define ATTNPREP_SERVICE_SEQUENCES_PAGE_POOL_H_

#include <algorithm>
#include <cstdint>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "service/model/pool_rule.h"

namespace attnprep::service {

// Counts the references to a pool's pages. Page 0 is never handed out. Not thread-safe.
//
// A page may be freed while scheduled steps still use it. Steps run in order, so a later step can
// take it at once; any other writer must wait until those steps have ended.
class PagePool {
 public:
  PagePool(std::string name, PoolRule rule, bool state, uint32_t pages)
      : name_(std::move(name)), rule_(rule), state_(state), references_(pages) {
    for (uint32_t page = pages - 1; page > 0; --page)
      free_.push_back({static_cast<int32_t>(page), 0});
  }

  const std::string& name() const { return name_; }
  const PoolRule& rule() const { return rule_; }
  bool state() const { return state_; }
  uint32_t capacity() const { return references_.size() - 1; }
  uint32_t free() const { return free_.size(); }
  // The free pages that no step after `ended` uses.
  uint32_t idle(uint64_t ended) const {
    return std::ranges::upper_bound(free_, ended, {}, &Free::last_step) - free_.begin();
  }

  // These need a free page, and an idle one. The page has one reference.
  int32_t TakeForStep() {
    const int32_t page = free_.back().page;
    free_.pop_back();
    references_[page] = 1;
    return page;
  }
  int32_t TakeIdle() {
    const int32_t page = free_.front().page;
    free_.pop_front();
    references_[page] = 1;
    return page;
  }

  void Ref(int32_t page) { ++references_[page]; }
  // `last_step` is the latest step that has been scheduled.
  void Unref(int32_t page, uint64_t last_step) {
    if (--references_[page] == 0) free_.push_back({page, last_step});
  }
  // The steps after `last_step` will never run.
  void Unschedule(uint64_t last_step) {
    for (auto it = free_.rbegin(); it != free_.rend() && it->last_step > last_step; ++it)
      it->last_step = last_step;
  }

 private:
  struct Free {
    int32_t page;
    uint64_t last_step;
  };

  std::string name_;
  PoolRule rule_;
  bool state_;
  std::vector<uint32_t> references_;
  std::deque<Free> free_;  // Ascending by last_step.
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SEQUENCES_PAGE_POOL_H_
