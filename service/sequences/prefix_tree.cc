#include "service/sequences/prefix_tree.h"

#include <openssl/sha.h>

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace attnprep::service {
namespace {

// In a last use. Without it a node has only been made, and goes before all that have it.
constexpr uint64_t kUsed = uint64_t{1} << 63;

std::string RootName(const Content& content) {
  return absl::StrCat(content.block_hashes.empty() ? "t" : "h", *content.salt);
}

std::string Sha256(std::string_view bytes) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(),
         reinterpret_cast<uint8_t*>(digest.data()));
  return digest;
}

bool IsLeaf(const PrefixTree::Node& node) { return node.children == 0 && node.tips == 0; }

}  // namespace

PrefixTree::PrefixTree(Pools& pools)
    : pools_(pools), block_(pools.rule(kernels::kContextPool).page_tokens()) {
  for (uint32_t p = 0; p < pools.size(); ++p) needs_points_ |= pools.rule(p).First(block_) < block_;
}

template <typename Change>
void PrefixTree::Update(Node& node, const Change& change) {
  evictable_.erase({node.last_use, &node});
  change();
  if (changes_ != nullptr) (*changes_)[node.id] = &node;
  if (IsLeaf(node) || !node.point.empty()) evictable_.emplace(node.last_use, &node);
}

void PrefixTree::Touch(Node& node) {
  Update(node, [&] { node.last_use = ++clock_ | kUsed; });
}

std::string_view PrefixTree::Name(const Content& content, uint32_t begin, uint32_t tokens) const {
  if (!content.block_hashes.empty()) {
    if (tokens < block_ || begin / block_ >= content.block_hashes.size()) return {};
    return content.block_hashes[begin / block_];
  }
  if (begin + tokens > content.token_ids.size()) return {};
  return {reinterpret_cast<const char*>(content.token_ids.data() + begin),
          tokens * sizeof(uint32_t)};
}

PrefixTree::Node* PrefixTree::Child(Node* parent, std::string_view name) const {
  if (parent != nullptr && parent->last_found != nullptr && parent->last_found->name == name) {
    return parent->last_found;
  }
  const auto found = nodes_.find(Key(parent, name));
  if (found == nodes_.end()) return nullptr;
  if (parent != nullptr) parent->last_found = found->second.get();
  return found->second.get();
}

PrefixTree::Node* PrefixTree::LongestShortChild(Node& parent, const Content& content,
                                                uint32_t limit) const {
  if (parent.short_children == 0) return nullptr;
  for (uint32_t tokens = std::min(block_ - 1, limit - parent.length); tokens > 0; --tokens) {
    if (Node* child = Child(&parent, Name(content, parent.length, tokens))) return child;
  }
  return nullptr;
}

ResumePoint PrefixTree::Find(const Content& content, uint32_t limit, std::vector<int32_t>& pages,
                             Node*& tip) {
  Node* block = Child(nullptr, RootName(content));
  while (block != nullptr && block->length + block_ <= limit) {
    Node* child = Child(block, Name(content, block->length, block_));
    if (child == nullptr) break;
    pages.push_back(child->page);
    block = child;
  }
  Node* end = nullptr;
  for (; block != nullptr; block = block->parent) {
    end = LongestShortChild(*block, content, limit);
    if (end == nullptr && block->resumable) end = block;
    if (end != nullptr) break;
  }
  ++(end != nullptr ? counts_.hits : counts_.misses);
  counts_.asked_tokens += std::max(content.token_ids.size(), content.block_hashes.size() * block_);
  pages.resize(end != nullptr ? block->length / block_ : 0);
  if (end == nullptr) return {};
  counts_.found_tokens += end->length;
  Touch(*end);
  tip = block;
  Update(*tip, [&] { ++tip->tips; });
  return {end->length, {end->point.begin(), end->point.end()}};
}

PrefixTree::Node& PrefixTree::Add(Node* parent, std::string_view name, uint32_t tokens) {
  auto owned = std::make_unique<Node>(parent, std::string(name));
  Node& node = *owned;
  node.id = ++last_id_;
  nodes_.emplace(Key(parent, node.name), std::move(owned));
  Update(node, [&] { node.last_use = ++clock_; });
  if (parent == nullptr) return node;
  node.length = parent->length + tokens;
  parent->last_found = &node;
  parent->short_children += tokens < block_ ? 1 : 0;
  Update(*parent, [&] { ++parent->children; });
  if (parent->children > 1) Touch(*parent);  // Prompts part here, so others may too.
  return node;
}

PrefixTree::Node& PrefixTree::RootOf(const Content& content) {
  const std::string name = RootName(content);
  if (Node* root = Child(nullptr, name)) return *root;
  Node& root = Add(nullptr, name, 0);
  root.hash = Sha256(*content.salt);
  return root;
}

void PrefixTree::Extend(const Content& content, std::span<const int32_t> pages, Node*& tip) {
  Node* last = tip;
  for (uint32_t i = tip != nullptr ? tip->length / block_ : 0; i < pages.size(); ++i) {
    const std::string_view name = Name(content, i * block_, block_);
    if (name.empty()) break;
    Node* parent = last != nullptr ? last : Child(nullptr, RootName(content));
    Node* node = parent != nullptr ? Child(parent, name) : nullptr;
    // A fork may have given other ids for a page that it shares.
    if (const auto owner = blocks_.find(pages[i]);
        owner != blocks_.end() && owner->second != node) {
      break;
    }
    if (node == nullptr) {
      node = &Add(parent != nullptr ? parent : &RootOf(content), name, block_);
      node->resumable = !needs_points_;
      node->hash = content.block_hashes.empty() ? Sha256(absl::StrCat(node->parent->hash, name))
                                                : std::string(name);
    }
    // Of two pages with the same tokens, one that is in use anyway costs nothing to keep.
    if (node->page == 0 || pools_.references(kernels::kContextPool, node->page) == 0) {
      if (blocks_.erase(node->page) > 0) pools_.Unkeep(kernels::kContextPool, node->page);
      Update(*node, [&] { node->page = pages[i]; });
      pools_.Keep(kernels::kContextPool, node->page);
      blocks_.emplace(node->page, node);
    }
    last = node;
  }
  if (last == tip) return;
  Update(*last, [&] { ++last->tips; });
  if (tip != nullptr) Update(*tip, [&] { --tip->tips; });
  tip = last;
}

void PrefixTree::Offer(const Content& content, const ResumePoint& point, bool useful, Node* tip) {
  const uint32_t rest = point.length % block_, begin = point.length - rest;
  Node* node = tip;
  while (node != nullptr && node->length > begin) node = node->parent;
  if (!content.salt.has_value() || point.length == 0 ||
      (node != nullptr ? node->length : 0) < begin)
    return;
  if (rest > 0) {
    const std::string_view name = Name(content, begin, rest);
    if (name.empty()) return;
    Node* parent = node != nullptr ? node : &RootOf(content);
    node = Child(parent, name);
    if (node == nullptr) node = &Add(parent, name, rest);
  }
  if (!node->resumable) {
    for (const kernels::PageEntry& entry : point.entries) pools_.Keep(entry.pool, entry.page);
    Update(*node, [&] { node->point.assign(point.entries.begin(), point.entries.end()); });
    node->resumable = true;
  }
  if (useful || node->children > 1) Touch(*node);
}

void PrefixTree::Leave(Node*& tip) {
  if (tip == nullptr) return;
  Touch(*tip);
  Update(*tip, [&] { --tip->tips; });
  tip = nullptr;
}

void PrefixTree::DropPoint(Node& node) {
  for (const kernels::PageEntry& entry : node.point) pools_.Unkeep(entry.pool, entry.page);
  Update(node, [&] { node.point.clear(); });
  node.resumable = false;
}

bool PrefixTree::Evict() {
  if (evictable_.empty()) return false;
  Node& node = *evictable_.begin()->second;
  DropPoint(node);
  if (!IsLeaf(node)) return true;
  evictable_.erase({node.last_use, &node});
  if (blocks_.erase(node.page) > 0) pools_.Unkeep(kernels::kContextPool, node.page);
  if (Node* parent = node.parent) {
    ++counts_.evicted_blocks;
    if (parent->last_found == &node) parent->last_found = nullptr;
    parent->short_children -= node.page == 0 ? 1 : 0;
    Update(*parent, [&] {
      --parent->children;
      parent->last_use = std::max(parent->last_use, node.last_use);
    });
  }
  if (changes_ != nullptr) (*changes_)[node.id] = nullptr;
  nodes_.erase(nodes_.find(Key(node.parent, node.name)));
  return true;
}

void PrefixTree::Renumber(const Pools::Numbers& numbers) {
  blocks_.clear();
  for (const auto& [key, node] : nodes_) {
    for (kernels::PageEntry& entry : node->point) Pools::Renumber(numbers, entry.pool, entry.page);
    Pools::Renumber(numbers, kernels::kContextPool, node->page);
    if (node->page != 0) blocks_.emplace(node->page, node.get());
  }
}

void PrefixTree::ForEach(absl::FunctionRef<void(const Node&)> visit) const {
  for (const auto& [key, node] : nodes_) visit(*node);
}

PrefixTree::Node* PrefixTree::Restore(Node saved) {
  if (nodes_.contains(Key(saved.parent, saved.name)) || blocks_.contains(saved.page))
    return nullptr;
  auto owned = std::make_unique<Node>(std::move(saved));
  Node& node = *owned;
  nodes_.emplace(Key(node.parent, node.name), std::move(owned));
  last_id_ = std::max(last_id_, node.id);
  clock_ = std::max(clock_, node.last_use & ~kUsed);
  Update(node, [] {});
  for (const kernels::PageEntry& entry : node.point) pools_.Keep(entry.pool, entry.page);
  if (node.page != 0) {
    pools_.Keep(kernels::kContextPool, node.page);
    blocks_.emplace(node.page, &node);
  }
  if (Node* parent = node.parent) {
    parent->short_children += node.page == 0 ? 1 : 0;
    Update(*parent, [&] { ++parent->children; });
  }
  return &node;
}

void PrefixTree::Clear() {
  while (Evict()) {
  }
}

}  // namespace attnprep::service
