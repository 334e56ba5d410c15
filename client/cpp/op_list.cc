#include "client/cpp/op_list.h"

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace attnprep {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// A singular field of a message.
struct Field {
  absl::Status Set(const Message& value) const {
    if (field->message_type() != value.GetDescriptor()) return Mismatch();
    message->GetReflection()->MutableMessage(message, field)->MergeFrom(value);
    return absl::OkStatus();
  }
  absl::Status Set(uint32_t value) const {
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
      message->GetReflection()->SetBool(message, field, value != 0);
      return absl::OkStatus();
    }
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_ENUM) {
      message->GetReflection()->SetEnumValue(message, field, static_cast<int>(value));
      return absl::OkStatus();
    }
    if (field->cpp_type() != FieldDescriptor::CPPTYPE_UINT32) return Set(static_cast<float>(value));
    message->GetReflection()->SetUInt32(message, field, value);
    return absl::OkStatus();
  }
  absl::Status Set(uint64_t value) const {
    if (field->cpp_type() != FieldDescriptor::CPPTYPE_UINT64) return Mismatch();
    message->GetReflection()->SetUInt64(message, field, value);
    return absl::OkStatus();
  }
  absl::Status Set(float value) const {
    if (field->cpp_type() != FieldDescriptor::CPPTYPE_FLOAT) return Mismatch();
    message->GetReflection()->SetFloat(message, field, value);
    return absl::OkStatus();
  }
  absl::Status Mismatch() const {
    return absl::InvalidArgumentError(absl::StrCat(
        "\"", name, "\" must be a ",
        field->message_type() != nullptr ? field->message_type()->name() : field->type_name()));
  }

  Message* message;
  const FieldDescriptor* field;
  std::string_view name;
};

absl::StatusOr<Field> FindField(const v1::Hole& hole, v1::Operation& op) {
  Message* message = &op;
  for (int i = 0; i < hole.path_size(); ++i) {
    const FieldDescriptor* field = message->GetDescriptor()->FindFieldByName(hole.path(i));
    if (field == nullptr || field->is_repeated()) break;
    if (i + 1 == hole.path_size()) return Field{message, field, hole.name()};
    if (field->message_type() == nullptr) break;
    message = message->GetReflection()->MutableMessage(message, field);
  }
  return absl::UnimplementedError(absl::StrCat("the service uses the field ",
                                               absl::StrJoin(hole.path(), "."),
                                               ", which this client lacks; upgrade the client"));
}

}  // namespace

absl::Status OpList::Add(const v1::OpTemplate& list, const v1::Cache& cache,
                         std::initializer_list<const Values*> values) {
  const int first = ops.size();
  ops.MergeFrom(list.ops());
  const auto fill = [&](const v1::Hole& hole) -> absl::Status {
    const std::string& name = hole.name();
    ABSL_ASSIGN_OR_RETURN(const Field field, FindField(hole, ops[first + hole.op()]));
    if (name == "cache") return field.Set(cache.region().id());
    if (const auto it = outputs.find(name); it != outputs.end()) {
      v1::Tensor earlier;
      *earlier.mutable_output() = it->second;
      return field.Set(earlier);
    }
    if (hole.output()) {
      v1::OutputRef& ref = outputs[name];
      ref.set_op(first + hole.op());
      ref.set_name(field.field->name());
    }
    for (const Values* given : values) {
      if ((hole.output() || hole.cache_first()) && given != *values.begin()) break;
      const auto it = given->find(name);
      if (it == given->end()) continue;
      return std::visit([&](const auto& value) { return field.Set(value); }, it->second);
    }
    if (const auto it = cache.tensors().find(name); it != cache.tensors().end()) {
      return field.Set(it->second);
    }
    if (hole.optional()) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("\"", name, "\" is missing; it goes into ", absl::StrJoin(hole.path(), ".")));
  };
  for (const v1::Hole& hole : list.holes()) ABSL_RETURN_IF_ERROR(fill(hole));
  return absl::OkStatus();
}

}  // namespace attnprep
