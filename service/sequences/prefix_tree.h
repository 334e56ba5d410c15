// Finds the pages of a managed cache by the tokens that they hold.
#ifndef ATTNPREP_SERVICE_SEQUENCES_PREFIX_TREE_H_
#define ATTNPREP_SERVICE_SEQUENCES_PREFIX_TREE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "service/sequences/pools.h"

namespace attnprep::service {

// A length that a sequence can go on from, with the pages that PoolRule::Needed names, sorted by
// pool and index.
struct ResumePoint {
  uint32_t length = 0;
  absl::InlinedVector<kernels::PageEntry, 8> entries;
};

// What a sequence's tokens are, from the first on. The hashes count if there are any.
struct Content {
  bool operator==(const Content&) const = default;

  std::optional<std::string> salt;  // Unset if the sequence is not to be found.
  std::vector<uint32_t> token_ids;
  std::vector<std::string> block_hashes;
};

// A node is a block of tokens behind its parent's, and keeps that block's context page. It is found
// by the tokens themselves, so no collision can give another prompt's rows. A node may also keep a
// resume point at its end, and a released sequence's last tokens are a shorter node with only that.
//
// A point that no sequence has shown a use for is evicted before all else. The rest goes least
// recently used first, and a block only after those behind it. Not thread-safe.
class PrefixTree {
 public:
  struct Node {
    Node* parent;      // Null for a root, which stands for a salt.
    std::string name;  // The bytes of its token ids, or the caller's hash.
    uint32_t length;   // At its end.
    int32_t page = 0;  // 0 for a root and for a short node.
    bool resumable = false;
    Node* last_found = nullptr;  // The child to try first.
    uint32_t children = 0;
    uint32_t short_children = 0;
    uint32_t tips = 0;  // Sequences whose last block in the tree it is.
    uint64_t last_use = 0;
    std::vector<kernels::PageEntry> point;
    std::string hash;  // For routers.
    uint64_t id = 0;   // Counts up from 1.
  };
  // By id: the nodes that are new or have changed, and null for those that are gone.
  using Changes = absl::flat_hash_map<uint64_t, const Node*>;
  struct Counts {
    uint64_t hits = 0;
    uint64_t misses = 0;
    uint64_t asked_tokens = 0;
    uint64_t found_tokens = 0;
    uint64_t evicted_blocks = 0;
  };

  explicit PrefixTree(Pools& pools);

  // The longest prefix of up to `limit` tokens that a sequence can go on from. It appends the full
  // pages to `pages`, takes no references, and makes `tip`, which is null, the last of their nodes.
  ResumePoint Find(const Content& content, uint32_t limit, std::vector<int32_t>& pages, Node*& tip);
  // Adds those of a sequence's full `pages` that lie behind `tip`, and moves that.
  void Extend(const Content& content, std::span<const int32_t> pages, Node*& tip);
  // Keeps a point of the sequence that has `tip`, if all of its tokens are known.
  void Offer(const Content& content, const ResumePoint& point, bool useful, Node* tip);
  // The sequence no longer ends there. `tip` becomes null.
  void Leave(Node*& tip);

  // Returns false if nothing can go.
  bool Evict();
  void Renumber(const Pools::Numbers& numbers);
  // No sequence may have a tip.
  void Clear();
  bool empty() const { return nodes_.empty(); }
  // Whether a sequence needs any page but its full ones to go on from a block's end.
  bool needs_points() const { return needs_points_; }
  // The nodes of full blocks, by page.
  const absl::btree_map<int32_t, const Node*>& blocks() const { return blocks_; }
  // Since the last call.
  Counts TakeCounts() { return std::exchange(counts_, {}); }

  // For a journal.
  void ReportChangesTo(Changes* changes) { changes_ = changes; }
  uint64_t last_id() const { return last_id_; }
  void ForEach(absl::FunctionRef<void(const Node&)> visit) const;
  // Adds a node of an earlier service, after its parent. Null if the tree has it, or its page.
  Node* Restore(Node saved);

 private:
  using Key = std::pair<const Node*, std::string_view>;

  // Of the block from `begin`, with `tokens` of them. Empty if they are not all known.
  std::string_view Name(const Content& content, uint32_t begin, uint32_t tokens) const;
  Node* Child(Node* parent, std::string_view name) const;
  Node* LongestShortChild(Node& parent, const Content& content, uint32_t limit) const;
  Node& Add(Node* parent, std::string_view name, uint32_t tokens);
  Node& RootOf(const Content& content);
  // Changes a node, and with that its place among those that can be evicted.
  template <typename Change>
  void Update(Node& node, const Change& change);
  void Touch(Node& node);
  void DropPoint(Node& node);

  Pools& pools_;
  const uint32_t block_;
  bool needs_points_ = false;
  absl::flat_hash_map<Key, std::unique_ptr<Node>> nodes_;
  absl::btree_map<int32_t, const Node*> blocks_;
  absl::btree_set<std::pair<uint64_t, Node*>> evictable_;  // By last use.
  uint64_t clock_ = 0;
  uint64_t last_id_ = 0;
  Changes* changes_ = nullptr;
  Counts counts_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_SEQUENCES_PREFIX_TREE_H_
