#include "cli/replay/recording.h"

#include <numeric>
#include <set>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"
#include "nlohmann/json.hpp"
#include "runtime/ops/view.h"
#include "runtime/tensor.h"

namespace attnprep::cli {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

struct IgnoreErrors final : google::protobuf::io::ErrorCollector {
  void RecordError(int, int, std::string_view) override {}
};

template <typename T>
Array Counting(v1::DataType dtype, std::vector<int64_t> shape, T step) {
  std::vector<T> values(shape.back());
  for (size_t i = 0; i < values.size(); ++i) values[i] = i * step;
  return {dtype, std::move(shape),
          std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T))};
}

class Interpreter {
 public:
  explicit Interpreter(Recording& recording)
      : recording_(recording),
        settings_(recording.file.metadata),
        arrays_(recording.file.tensors) {}

  absl::Status Run() {
    std::string kind = settings_["op"];
    const bool gather = kind == "gather";
    if (gather) kind = "gather_padded";
    const FieldDescriptor* field = v1::Operation::descriptor()->FindFieldByName(kind);
    if (field == nullptr) return UnknownOp(kind);
    ABSL_RETURN_IF_ERROR(AddDefaults(kind));
    v1::Operation& op = recording_.op;
    ABSL_RETURN_IF_ERROR(Fill(*op.GetReflection()->MutableMessage(&op, field), ""));
    if (gather && !arrays_.contains("out")) {
      ABSL_RETURN_IF_ERROR(AddZeroOut());
    }

    for (const auto& [name, array] : arrays_) {
      if (recording_.tensors.contains(name) || used_.contains(name)) continue;
      return absl::InvalidArgumentError(absl::StrFormat(
          "the file has a tensor %s, but %s has no such field", Quoted(name), kind));
    }
    for (const auto& [name, value] : settings_) {
      LOG_IF(WARNING, !used_.contains(name)) << "Ignoring the setting " << Quoted(name);
    }
    return absl::OkStatus();
  }

 private:
  static absl::Status UnknownOp(std::string_view kind) {
    std::string message = absl::StrCat("the setting op is ", Quoted(kind), ", but must be gather");
    for (int i = 0; i < v1::Operation::descriptor()->field_count(); ++i) {
      absl::StrAppend(&message, ", ", v1::Operation::descriptor()->field(i)->name());
    }
    return absl::InvalidArgumentError(message);
  }

  // What the short forms of the commonest operations leave out.
  absl::Status AddDefaults(std::string_view kind) {
    if (kind == "global_topk") {
      settings_.try_emplace("layout", "index_mxfp4");  // The smallest: no page is read.
      recording_.renames = {{"slots_out", "slots"}, {"lengths_out", "lengths"}};
    } else if (kind == "index_query") {
      if (arrays_.contains("rope_table")) settings_.try_emplace("rotation", "last_adjacent");
      settings_.try_emplace("layout", "index_fp8");
      recording_.renames = {{"values_out", "values"}, {"scales_out", "scales"}};
    } else if (kind == "compress" && !arrays_.contains("positions")) {
      return AddSequence();
    }
    return absl::OkStatus();
  }

  // One sequence from position 0. Each token has a state slot of its own.
  absl::Status AddSequence() {
    constexpr int64_t kStatePageRows = 8;
    if (!arrays_.contains("kv_score") || arrays_["kv_score"].shape.size() != 2 ||
        arrays_["kv_score"].shape[1] == 0 || !arrays_.contains("block_table")) {
      return absl::InvalidArgumentError(
          "compress needs the tensors kv_score [T, n] and block_table");
    }
    const int64_t tokens = arrays_["kv_score"].shape[0];
    ABSL_RETURN_IF_ERROR(ReadChunks(tokens));
    const int64_t pages = tokens / kStatePageRows + 1;
    arrays_["positions"] = Counting<int64_t>(v1::DATA_TYPE_INT64, {tokens}, 1);
    arrays_["state.slots"] = arrays_["positions"];
    arrays_["token_to_request"] = Counting<int32_t>(v1::DATA_TYPE_INT32, {tokens}, 0);
    arrays_["state.block_table"] = Counting<int32_t>(v1::DATA_TYPE_INT32, {1, pages}, 1);
    if (settings_.try_emplace("state.layout", "state").second) {
      settings_["state.width"] = absl::StrCat(arrays_["kv_score"].shape[1]);
    }
    settings_["state.page_rows"] = absl::StrCat(kStatePageRows);
    settings_["state.pages"] = absl::StrCat(pages);
    recording_.tensors["block_table"] =
        recording_.slots_op.mutable_compressed_slots()->mutable_block_table()->mutable_table();
    return absl::OkStatus();
  }

  absl::Status ReadChunks(int64_t tokens) {
    used_.insert("chunks");
    const std::string& text =
        settings_.try_emplace("chunks", absl::StrCat("[", tokens, "]")).first->second;
    const auto list = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
    uint64_t left = tokens;
    bool valid = list.is_array();
    for (size_t i = 0; valid && i < list.size(); ++i) {
      valid = list[i].is_number_unsigned() && list[i].get<uint64_t>() <= left;
      if (valid) left -= recording_.chunks.emplace_back(list[i]);
    }
    if (recording_.chunks.empty()) recording_.chunks = {0};
    if (valid && left == 0) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrFormat(
        "the setting chunks is %s, but must list lengths that add up to kv_score's %d tokens",
        Quoted(text), tokens));
  }

  absl::Status AddZeroOut() {
    v1::GatherPadded& gather = *recording_.op.mutable_gather_padded();
    if (!arrays_.contains("seq_lens") || arrays_["seq_lens"].shape.size() != 1) {
      return absl::InvalidArgumentError("gather needs the tensor seq_lens [B]");
    }
    Array out = {
        v1::DATA_TYPE_BFLOAT16,
        {arrays_["seq_lens"].shape[0], gather.out_rows(), recording_.views[0].view.width()}};
    ABSL_ASSIGN_OR_RETURN(const uint64_t bytes, runtime::DenseBytes(out.dtype, out.shape));
    if (bytes > kMaxMadeBytes) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("out_rows makes an output of %d bytes, but the most is %d unless the "
                          "file has the tensor out",
                          bytes, kMaxMadeBytes));
    }
    out.data.resize(bytes);
    arrays_["out"] = std::move(out);
    recording_.tensors["out"] = gather.mutable_out();
    return absl::OkStatus();
  }

  bool Mentions(const std::string& prefix) const {
    const auto has = [&](const auto& map) {
      const auto next = map.lower_bound(prefix);
      return next != map.end() && next->first.starts_with(prefix);
    };
    return has(settings_) || has(arrays_);
  }

  absl::Status Fill(Message& message, const std::string& prefix) {
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
      const FieldDescriptor* field = message.GetDescriptor()->field(i);
      const std::string name = absl::StrCat(prefix, field->name());
      const auto child = [&]() -> Message& {
        return field->is_repeated() ? *reflection.AddMessage(&message, field)
                                    : *reflection.MutableMessage(&message, field);
      };
      const auto* type = field->message_type();
      if (type == nullptr) {
        ABSL_RETURN_IF_ERROR(Set(message, *field, name));
      } else if (type == v1::Tensor::descriptor()) {
        if (arrays_.contains(name)) recording_.tensors[name] = &static_cast<v1::Tensor&>(child());
      } else if (type == v1::ViewRef::descriptor()) {
        ABSL_RETURN_IF_ERROR(AddView(static_cast<v1::ViewRef&>(child()), prefix));
      } else if (type == v1::BlockTable::descriptor() && arrays_.contains(name)) {
        auto& table = static_cast<v1::BlockTable&>(child());
        recording_.tensors[name] = table.mutable_table();
        ABSL_RETURN_IF_ERROR(Fill(table, name + "."));
      } else if (Mentions(name + ".")) {
        ABSL_RETURN_IF_ERROR(Fill(child(), name + "."));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Set(Message& message, const FieldDescriptor& field, const std::string& name) {
    const auto setting = settings_.find(name);
    if (setting == settings_.end()) return absl::OkStatus();
    used_.insert(name);
    std::string text = setting->second;
    std::string wanted = absl::StrCat("of type ", field.type_name());
    if (const auto* values = field.enum_type()) {
      // Its values go by their names, less the prefix that they share with the first.
      const size_t shared = values->value(0)->name().rfind('_') + 1;
      wanted = "one of";
      for (int i = 0; i < values->value_count(); ++i) {
        const std::string_view full = values->value(i)->name();
        if (absl::EqualsIgnoreCase(text, full.substr(shared))) text = full;
        absl::StrAppend(&wanted, " ", absl::AsciiStrToLower(full.substr(shared)));
      }
    }
    IgnoreErrors quiet;
    google::protobuf::TextFormat::Parser parser;
    parser.RecordErrorsTo(&quiet);
    if (parser.ParseFieldValueFromString(text, &field, &message)) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrFormat("the setting %s is %s, but must be %s", name,
                                                      Quoted(setting->second), wanted));
  }

  absl::Status AddView(v1::ViewRef& ref, const std::string& prefix) {
    v1::View view;
    view.set_name(prefix + "cache");
    view.set_format(v1::PAGE_FORMAT_KV584);
    view.set_page_rows(64);
    view.set_pages(1);
    for (const std::string_view field : {"format", "width", "page_rows", "pages", "page_stride",
                                         "row_stride", "scale_rule", "hadamard"}) {
      ABSL_RETURN_IF_ERROR(Set(view, *v1::View::descriptor()->FindFieldByName(field),
                               absl::StrCat(prefix, field == "format" ? "layout" : field)));
    }
    if (!recording_.views.empty()) {
      const v1::View& last = recording_.views.back().view;
      view.set_offset((last.offset() + last.pages() * last.page_stride() + 255) / 256 * 256);
    }
    absl::StatusOr<v1::View> complete = runtime::CompleteView(std::move(view));
    ABSL_RETURN_IF_ERROR(Prefixed("the setting " + prefix, complete.status()));
    used_.insert({prefix + "cache", prefix + "dump_pages"});
    recording_.views.push_back({prefix, &ref, *std::move(complete)});
    return absl::OkStatus();
  }

  Recording& recording_;
  std::map<std::string, std::string>& settings_;
  std::map<std::string, Array>& arrays_;
  // "format" is what PyTorch's writer adds.
  std::set<std::string> used_ = {"op", "compare", "expected_from", "format"};
};

}  // namespace

absl::Status Interpret(Recording& recording) { return Interpreter(recording).Run(); }

}  // namespace attnprep::cli
