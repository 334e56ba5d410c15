// A whole decode step, from the model's own lists of operations.
#include <algorithm>
#include <bit>
#include <random>
#include <vector>

#include "absl/hash/hash.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "bench/plans.h"
#include "client/cpp/layers.h"
#include "client/cpp/scratch_cache.h"
#include "runtime/slab_header.h"

namespace attnprep::bench {
namespace {

constexpr int64_t kSequences = 32;
constexpr int64_t kContext = 8192;

// Lays out an engine's tensors, each layer's apart, so that together they exceed the L2 cache.
class StepInputs {
 public:
  StepInputs(Client& client, Region region)
      : region_(std::move(region)), stream_(client.device().BorrowStream(nullptr)) {}

  // The sequences are 4 apart modulo 128 and take each place in a group of 4, so a quarter of them
  // close a ratio-4 group and one closes a ratio-128 group.
  Batch MakeBatch(const v1::Model& model) {
    Batch batch = {.tokens = std::vector<uint32_t>(kSequences, 1), .decode_requests = kSequences};
    for (int64_t b = 0; b < kSequences; ++b) batch.starts.push_back(kContext - 1 - 4 * b - b % 4);
    const auto per_sequence = [&](auto value) {
      std::vector<decltype(value(0))> values(kSequences);
      for (int b = 0; b < kSequences; ++b) values[b] = value(b);
      return Put(sizeof(values[0]) == 8 ? v1::DATA_TYPE_INT64 : v1::DATA_TYPE_INT32, {kSequences},
                 values);
    };
    batch.values["positions"] = per_sequence([&](int b) { return int64_t{batch.starts[b]}; });
    batch.values["token_to_request"] = per_sequence([](int b) { return b; });
    for (const v1::Pool& pool : model.pools()) {
      // Each sequence uses its share of the pool as a ring.
      const int64_t share = (pool.pages() - 1) / kSequences;
      const int64_t width = kContext / pool.page_tokens();
      std::vector<int32_t> pages(kSequences * width);
      for (size_t i = 0; i < pages.size(); ++i)
        pages[i] = 1 + i / width * share + i % width % share;
      v1::BlockTable table;
      *table.mutable_table() = Put(v1::DATA_TYPE_INT32, {kSequences, width}, pages);
      batch.values[pool.name() + ".table"] = table;
      batch.values[pool.name() + ".slots"] = per_sequence([&](int b) {
        const int64_t rows = pool.page_tokens();
        return pages[b * width + batch.starts[b] / rows] * rows + batch.starts[b] % rows;
      });
    }
    return batch;
  }

  Values MakeRowSlots() {
    const std::vector<int64_t> zeros(kSequences);
    return {{"ratio4.slots", Put(v1::DATA_TYPE_INT64, {kSequences}, zeros)},
            {"ratio128.slots", Put(v1::DATA_TYPE_INT64, {kSequences}, zeros)}};
  }

  Values MakeLayer(const v1::Model& model, const v1::Layer& layer) {
    Values given = {{"q", Random<uint16_t>({kSequences, model.heads(), 512})},
                    {"kv", Random<uint16_t>({kSequences, 512})}};
    if (layer.type() == v1::LAYER_TYPE_RATIO128)
      given["kv_score"] = Random<uint32_t>({kSequences, 1024});
    if (layer.type() != v1::LAYER_TYPE_RATIO4) return given;
    const int64_t heads = model.config().index_n_heads();
    given["kv_score"] = Random<uint32_t>({kSequences, 2048});
    given["index_kv_score"] = Random<uint32_t>({kSequences, 512});
    given["index_q"] = Random<uint16_t>({kSequences, heads, 128});
    given["index_weights"] = Random<uint16_t>({kSequences, heads});
    return given;
  }

  Values MakeTopK(const v1::Layer& layer) {
    std::vector<int32_t> rows(kSequences * layer.top_k());
    for (int32_t& row : rows) row = random_() % ((kContext - 256) / 4);
    return {{"top_k", Put(v1::DATA_TYPE_INT32, {kSequences, layer.top_k()}, rows)}};
  }

  const absl::Status& status() const { return status_; }

 private:
  // bf16 or fp32 values from -1 to 1.
  template <typename Bits>
  v1::Tensor Random(absl::Span<const int64_t> shape) {
    const v1::DataType dtype = sizeof(Bits) == 2 ? v1::DATA_TYPE_BFLOAT16 : v1::DATA_TYPE_FLOAT32;
    std::vector<Bits> values(*runtime::DenseBytes(dtype, shape) / sizeof(Bits));
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (Bits& value : values) {
      value = std::bit_cast<uint32_t>(uniform(random_)) >> (32 - 8 * sizeof(Bits));
    }
    return Put(dtype, shape, values);
  }

  template <typename T>
  v1::Tensor Put(v1::DataType dtype, absl::Span<const int64_t> shape,
                 const std::vector<T>& values) {
    const uint64_t bytes = values.size() * sizeof(T);
    const uint64_t offset = std::exchange(end_, end_ + (bytes + 255) / 256 * 256);
    status_.Update(end_ <= region_.size()
                       ? stream_->Copy(region_.data() + offset, values.data(), bytes)
                       : absl::InternalError("the inputs have outgrown their region"));
    status_.Update(stream_->Synchronize());
    return region_.Tensor(dtype, shape, offset);
  }

  const Region region_;
  const std::unique_ptr<runtime::Stream> stream_;
  std::minstd_rand random_;
  uint64_t end_ = 0;
  absl::Status status_;
};

// A stage for each layer, and another after each top-k selection. The first also makes the maps
// that all layers share.
absl::StatusOr<v1::CreatePlanRequest> MakeStages(const Layers& layers, StepInputs& inputs) {
  Batch batch = inputs.MakeBatch(layers.model());
  Values row_slots = inputs.MakeRowSlots();
  ABSL_ASSIGN_OR_RETURN(OpList pending, layers.Begin(batch, row_slots));
  batch.values.merge(row_slots);
  v1::CreatePlanRequest request;
  for (const v1::Layer& layer : layers.model().layers()) {
    ABSL_ASSIGN_OR_RETURN(
        const OpList prepare,
        layers.Prepare(layer.index(), batch, inputs.MakeLayer(layers.model(), layer)));
    pending.ops.MergeFrom(prepare.ops);
    request.add_stages()->mutable_ops()->Swap(&pending.ops);
    if (layer.top_k() == 0) continue;
    ABSL_ASSIGN_OR_RETURN(OpList decode,
                          layers.Decode(layer.index(), batch, inputs.MakeTopK(layer)));
    request.add_stages()->mutable_ops()->Swap(&decode.ops);
  }
  ABSL_RETURN_IF_ERROR(inputs.status());
  return request;
}

// A model's weights are NaN until they are set.
absl::Status SetWeights(Client& client, const Cache& cache) {
  for (const v1::Weight& weight : cache.info().layout().weights()) {
    ABSL_ASSIGN_OR_RETURN(const v1::Tensor tensor, cache.Tensor(weight.name()));
    const std::vector<float> halves(*runtime::DenseBytes(weight.dtype(), weight.shape()) / 4, 0.5);
    ABSL_RETURN_IF_ERROR(client.Write(tensor, InlineTensor(weight.dtype(), halves).data()));
  }
  return absl::OkStatus();
}

// No earlier steps have run, and a compressor would take state of zeros for missing.
absl::Status FillState(Client& client, const Cache& cache) {
  const auto stream = client.device().BorrowStream(nullptr);
  for (const v1::View& view : cache.info().layout().views()) {
    if (!view.name().ends_with("state")) continue;
    ABSL_RETURN_IF_ERROR(
        stream->Fill(cache.slab().data() + view.offset(), 0x3C, view.pages() * view.page_stride()));
  }
  return stream->Synchronize();
}

absl::StatusOr<std::string> Download(Client& client, const std::byte* from, uint64_t bytes) {
  const auto stream = client.device().BorrowStream(nullptr);
  std::string copy(bytes, '\0');
  ABSL_RETURN_IF_ERROR(stream->Copy(copy.data(), from, bytes));
  ABSL_RETURN_IF_ERROR(stream->Synchronize());
  return copy;
}

absl::StatusOr<size_t> HashOutputs(Client& client, const Plan& plan) {
  size_t hash = 0;
  for (const v1::PlannedStage& stage : plan.proto().stages()) {
    for (const v1::Output& output : stage.outputs()) {
      ABSL_ASSIGN_OR_RETURN(const uint64_t bytes,
                            runtime::DenseBytes(output.tensor().dtype(), output.tensor().shape()));
      ABSL_ASSIGN_OR_RETURN(const std::string copy, Download(client, client.Locate(output), bytes));
      hash = absl::HashOf(hash, copy);
    }
  }
  return hash;
}

}  // namespace

absl::Status BenchDecodeStep(Client& client, Report& report) {
  v1::CreateCacheRequest create;
  v1::ModelSpec& spec = *create.mutable_model();
  spec.set_preset("deepseek-v4-flash");
  spec.set_max_sequences(kSequences);
  spec.set_expected_context(kContext);
  spec.set_max_context(kContext);
  ABSL_ASSIGN_OR_RETURN(const Cache cache, CreateScratchCache(client, create));
  ABSL_RETURN_IF_ERROR(SetWeights(client, cache));
  ABSL_RETURN_IF_ERROR(FillState(client, cache));
  ABSL_ASSIGN_OR_RETURN(const Layers layers, Layers::Of(cache.proto()));
  ABSL_ASSIGN_OR_RETURN(const Region region, client.Allocate(128 << 20));
  StepInputs inputs(client, region);
  ABSL_ASSIGN_OR_RETURN(v1::CreatePlanRequest request, MakeStages(layers, inputs));

  std::vector<size_t> hashes;
  for (const bool in_process : {true, false}) {
    request.set_in_process(in_process);
    ABSL_ASSIGN_OR_RETURN(const auto plan, Plan::Create(client, request, {{cache}, {region}}));
    ABSL_ASSIGN_OR_RETURN(const double time, TimeSteps(client, *plan));
    ABSL_ASSIGN_OR_RETURN(hashes.emplace_back(), HashOutputs(client, *plan));
    // A kernel that drops a row does less work.
    const std::byte* counters = cache.slab().data() + cache.info().header_offset() +
                                offsetof(runtime::SlabHeader, counters);
    ABSL_ASSIGN_OR_RETURN(const std::string faults,
                          Download(client, counters, sizeof(kernels::Counters)));
    if (hashes.back() != hashes.front() || faults.find_first_not_of('\0') != std::string::npos) {
      return absl::DataLossError("the step counted faults, or its two ways gave different results");
    }
    report.Add(absl::StrCat("V4-Flash, 32 sequences, ", request.stages_size(),
                            " stages: ", in_process ? "in-process" : "in the service"),
               {{"median_us", time}});
  }
  return absl::OkStatus();
}

}  // namespace attnprep::bench
