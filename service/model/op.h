#ifndef ATTNPREP_SERVICE_MODEL_OP_H_
#define ATTNPREP_SERVICE_MODEL_OP_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "attnprep/v1/model.pb.h"

namespace attnprep::service {

// A view of the layer that is being built.
struct PoolView {
  std::string role;
  std::string pool;
  uint32_t ratio;  // Tokens in a row.
  v1::View view;
};

// Adds an operation to a template, and then its holes. Fields are dotted paths within it.
template <typename Message>
class Op {
 public:
  explicit Op(v1::OpTemplate& list) : list_(list), index_(list.ops_size()) {
    for (int i = 0; kind_ == nullptr || kind_->message_type() != Message::descriptor(); ++i) {
      kind_ = v1::Operation::descriptor()->field(i);
    }
    message_ = static_cast<Message*>(
        v1::Operation::GetReflection()->MutableMessage(list.add_ops(), kind_));
  }

  Message* operator->() { return message_; }

  Op& In(std::string_view field, std::string_view name) {
    Hole(field, name);
    return *this;
  }
  Op& In(std::string_view name) { return In(name, name); }
  // The service's own tensor, which no value of a batch replaces.
  Op& Own(std::string_view field, std::string_view name) {
    Hole(field, name).set_cache_first(true);
    return *this;
  }
  Op& Optional(std::string_view field, std::string_view name) {
    Hole(field, name).set_optional(true);
    return *this;
  }
  Op& Out(std::string_view field, std::string_view name) {
    v1::Hole& hole = Hole(field, name);
    hole.set_optional(true);
    hole.set_output(true);
    return *this;
  }
  Op& View(const PoolView& view) {
    message_->mutable_view()->set_name(view.view.name());
    return Own("view.cache", "cache");
  }
  // One table serves all views of a pool, so the size of its entries is in tokens.
  Op& Lookup(const PoolView& view) {
    if (view.ratio > 1) message_->mutable_block_table()->set_ratio(view.ratio);
    return View(view).Table(view);
  }
  Op& Table(const PoolView& view, std::string_view field = "block_table") {
    return In(field, absl::StrCat(view.pool, ".table"));
  }
  Op& Slots(const PoolView& view, std::string_view field = "slots") {
    return In(field, absl::StrCat(view.pool, ".slots"));
  }

 private:
  v1::Hole& Hole(std::string_view field, std::string_view name) {
    v1::Hole& hole = *list_.add_holes();
    hole.set_op(index_);
    hole.add_path(kind_->name());
    for (const std::string_view part : absl::StrSplit(field, '.')) hole.add_path(part);
    hole.set_name(name);
    return hole;
  }

  v1::OpTemplate& list_;
  const int index_;
  const google::protobuf::FieldDescriptor* kind_ = nullptr;
  Message* message_;
};

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_MODEL_OP_H_
