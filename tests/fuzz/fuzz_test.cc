// Damaged requests and files must be refused or served, and leave the service as it was.
// tests/fuzz/operations_fuzz.cc does the same for each operation.
#include <sstream>

#include "absl/synchronization/notification.h"
#include "attnprep/v1/plans.pb.h"
#include "bench/main_job.h"
#include "cli/replay/replayer.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/text_format.h"
#include "grpcpp/generic/generic_stub.h"
#include "service/cache/slab_layout.h"
#include "service/model/model.h"
#include "service/server/declared_caches.h"
#include "service/transfer/export_format.h"
#include "tests/fuzz/mutator.h"
#include "tests/model/toy_engine.h"
#include "tests/service/fixture.h"

namespace attnprep::test {
namespace {

using google::protobuf::Message;

constexpr const char* kModels[] = {"deepseek_v4", "deepseek_v32", "glm_moe_dsa", "glm5_next"};

// Counts how a test's inputs ended. They must not all be refused, nor all be taken.
class Tally {
 public:
  ~Tally() {
    absl::PrintF("Fuzzed %d inputs, of which %d were taken.\n", inputs_, taken_);
    EXPECT_GT(taken_, 0);
    EXPECT_LT(taken_, inputs_);
  }

  void Add(const absl::Status& status) {
    ++inputs_;
    taken_ += status.ok();
    EXPECT_FALSE(absl::IsInternal(status) || absl::IsUnknown(status) || absl::IsUnavailable(status))
        << "input " << inputs_ << ": " << status;
    EXPECT_EQ(status.ok(), status.message().empty()) << "input " << inputs_;
  }

 private:
  int inputs_ = 0;
  int taken_ = 0;
};

absl::Status LayOut(const v1::ModelSpec& spec) {
  const absl::StatusOr<service::ModelLayout> layout = service::LayOutModel(spec);
  return layout.ok() ? service::LayOutSlab(layout->cache).status() : layout.status();
}

TEST(FuzzTest, ModelConfigs) {
  Mutator mutator;
  Tally tally;
  for (int i = 0; i < FuzzInputs(0.2); ++i) {
    v1::ModelSpec spec = ToySpec(kModels[i % std::size(kModels)]);
    switch (mutator.Below(4)) {
      case 0:
        mutator.Mutate(spec);
        break;
      case 1:
        mutator.MutateBytes(*spec.mutable_config_json());
        break;
      default:
        mutator.MutateJson(*spec.mutable_config_json());
    }
    tally.Add(LayOut(spec));
  }
}

TEST(FuzzTest, DeclaredLayouts) {
  Mutator mutator;
  Tally tally;
  for (int i = 0; i < FuzzInputs(0.1); ++i) {
    v1::CreateCacheRequest request;
    *request.mutable_layout() = bench::MainJob::Layout();
    if (i % 2 == 0) mutator.Mutate(*request.mutable_layout());
    std::string text;
    google::protobuf::json::MessageToJsonString(request, &text).IgnoreError();
    text = absl::StrCat(R"({"kv": )", text, "}");
    if (i % 4 == 1) mutator.MutateJson(text);
    if (i % 4 == 3) mutator.MutateBytes(text);
    const auto caches = service::ParseDeclaredCaches(text);
    tally.Add(caches.ok() && !caches->empty()
                  ? service::LayOutSlab(caches->front().layout()).status()
                  : caches.status());
  }
}

class ServiceFuzzTest : public testing::Test {
 protected:
  void TearDown() override {
    Must(Connect()->ListCaches());
    // Under ASan, a leak would change the status.
    EXPECT_EQ(service_->process().Stop(), 0);
  }

  std::shared_ptr<Client> Connect() {
    return Must(Client::Connect({.address = service_->address(), .name = "fuzzer"}));
  }

  const std::unique_ptr<LocalService> service_ = Must(LocalService::Start(
      ServiceBinary(), {"--device=cpu", "--workspace_mib=16", "--staging_mib=16"}));
  Mutator mutator_;
  Tally tally_;
};

uint32_t UsedPages(const Sequences& sequences) {
  uint32_t used = 0;
  const v1::CacheStatus status = Must(sequences.Status());
  for (const v1::PoolStatus& pool : status.pools()) used += pool.used_pages();
  return used;
}

TEST_F(ServiceFuzzTest, Exports) {
  v1::ModelSpec spec = ToySpec();
  spec.set_first_layer(2);
  ToyEngine engine(Connect(), "cache", spec);
  Sequences& sequences = engine.sequences();
  const uint64_t id = Must(sequences.Create("original")).id();
  engine.Extend(id, Ids(1, 3));
  engine.Extend(id, Ids(4, 2));
  std::stringstream file;
  ASSERT_OK(sequences.Export(Sequences::Source(id), file));
  ASSERT_OK(sequences.Release({id}));
  const std::string good = file.str();
  const size_t prologue = Must(service::PrologueBytes(good));

  for (int i = 0; i < FuzzInputs(0.1); ++i) {
    std::string bad = good;
    const bool resealed = i % 3 != 0;
    if (resealed) {  // With a checksum that fits, to reach the checks behind it.
      v1::ExportHeader header = Must(service::ReadPrologue(good.substr(0, prologue))).header;
      mutator_.Mutate(header);
      bad = service::WritePrologue(header) + good.substr(prologue);
    } else {
      mutator_.MutateBytes(bad);
    }
    std::istringstream in(bad);
    const absl::StatusOr<v1::ImportResponse> imported = sequences.Import({}, in);
    tally_.Add(imported.status());
    EXPECT_TRUE(resealed || imported.ok() == (bad == good)) << "input " << i;
    if (imported.ok()) {
      ASSERT_OK(sequences.Release({imported->sequence()}));
    }
    ASSERT_EQ(UsedPages(sequences), 0) << "input " << i;
  }
}

std::vector<cli::Safetensors> ReplaySeeds() {
  const auto array = [](v1::DataType dtype, const std::vector<int64_t>& shape) {
    return cli::Array{dtype, shape, std::string(Must(runtime::DenseBytes(dtype, shape)), '\0')};
  };
  const auto i32 = [&](const std::vector<int64_t>& s) { return array(v1::DATA_TYPE_INT32, s); };
  const auto f32 = [&](const std::vector<int64_t>& s) { return array(v1::DATA_TYPE_FLOAT32, s); };
  const auto bf16 = [&](const std::vector<int64_t>& s) { return array(v1::DATA_TYPE_BFLOAT16, s); };
  const cli::Array i64 = array(v1::DATA_TYPE_INT64, {2});
  std::vector<cli::Safetensors> files = {
      {{{"op", "global_topk"}},
       {{"indices", i32({2, 3})}, {"token_to_request", i32({2})}, {"block_table", i32({2, 2})}}},
      {{{"op", "qnorm_rope_kv_insert"}, {"eps", "1e-6"}, {"padded_heads", "2"}},
       {{"q", bf16({2, 1, 512})},
        {"kv", bf16({2, 512})},
        {"positions", i64},
        {"slots", i64},
        {"rope_table", f32({2, 64})},
        {"dump_pages", i32({1})}}},
      {{{"op", "gather"}, {"offset", "1"}, {"out_rows", "4"}},
       {{"cache", array(v1::DATA_TYPE_UINT8, {2, 1728})},
        {"block_table", i32({1, 2})},
        {"seq_lens", i32({1})}}},
      {{{"op", "compress"}, {"ratio", "4"}, {"chunks", "[3, 2]"}, {"eps", "1e-6"}},
       {{"kv_score", f32({5, 2048})},
        {"ape", f32({4, 1024})},
        {"norm_weight", f32({512})},
        {"rope_table", f32({5, 64})},
        {"block_table", i32({1, 1})},
        {"dump_pages", i32({1})}}}};
  for (cli::Safetensors& file : files) {
    file.metadata.insert({{"pages", "2"}, {"page_rows", "2"}, {"page_stride", "1728"}});
  }
  return files;
}

TEST_F(ServiceFuzzTest, ReplayFiles) {
  const std::shared_ptr<Client> client = Connect();
  std::vector<std::string> seeds;
  for (const cli::Safetensors& file : ReplaySeeds()) {
    Must(cli::ReplayCall(*client, file));
    seeds.push_back(cli::SerializeSafetensors(file));
  }
  for (int i = 0; i < FuzzInputs(0.1); ++i) {
    std::string bad = seeds[i % seeds.size()];
    if (mutator_.Below(3) == 0) {
      mutator_.MutateBytes(bad);
    } else {
      uint64_t size = 0;
      std::memcpy(&size, bad.data(), sizeof(size));
      std::string header = bad.substr(sizeof(size), size);
      mutator_.MutateJson(header);
      bad.replace(sizeof(size), size, header);
      size = header.size();
      std::memcpy(bad.data(), &size, sizeof(size));
    }
    const absl::StatusOr<cli::Safetensors> file = cli::ParseSafetensors(bad);
    tally_.Add(file.ok() ? cli::ReplayCall(*client, *file).status() : file.status());
  }
  EXPECT_THAT(Must(client->ListCaches()), testing::IsEmpty());
}

// Valid requests of most methods, over a fresh connection and fresh caches.
class Seeds {
 public:
  explicit Seeds(const std::shared_ptr<Client>& client)
      : client_(client),
        stub_(client->channel()),
        engine_(client, "managed", ToySpec("deepseek_v32")),
        plain_(Must(client->CreateCache("plain", bench::MainJob::Layout()))),
        job_(Must(bench::MainJob::Create(
            *client, plain_, {.tokens = 2, .heads = 1, .padded_heads = 1, .top_k = 8}))) {
    const uint64_t sequence = Must(engine_.sequences().Create("a")).id();
    engine_.Extend(sequence, Ids(1, 3));
    std::string ops;
    CHECK(google::protobuf::TextFormat::PrintToString(job_.call(), &ops));
    const std::string on = absl::StrCat("connection: ", client->connection(), " ");
    const std::string tensor =
        absl::StrCat("{ region: ", job_.region().id(), " dtype: DATA_TYPE_UINT8 shape: 4096 }");
    const std::string managed = "cache: 'managed' ";
    const std::string one = absl::StrCat(managed, "sequence: ", sequence, " ");
    const auto pages = [](int page) {
      return absl::StrCat("{ pool: 'window' pages: ", page, " }");
    };

    Add("AttnPrepService.Run", on + ops + "after { timeline: 0 } reply: REPLY_QUEUED");
    Add("AttnPrepService.Run", on + ops + "reply: REPLY_DATA");
    Add("AttnPrepService.AllocateRegion", on + "bytes: 64");
    Add("AttnPrepService.RegisterEvent", on + "cuda_ipc: 'x'");
    Add("AttnPrepService.Release", on + "release { after { timeline: 16 } }");
    Add("AttnPrepService.UnregisterRegions", on);
    Add("AttnPrepService.OpenCache", on + "name: 'plain'");
    Add("AttnPrepService.ReadTensor", on + "tensor" + tensor);
    Add("AttnPrepService.WriteTensor",
        on + "tensor" + tensor + "data: '" + std::string(4096, 'x') + "'");
    Add("PlanService.CreatePlan",
        on + "stages {" + ops + "} stages { in_process: true " + ops + "}");
    Add("SequenceService.CreateSequence", managed + "key: 'b'");
    Add("SequenceService.ListSequences", managed);
    Add("SequenceService.ReleaseSequences", managed + "sequences: 1");
    Add("SequenceService.Append", absl::StrCat(managed, "step: 2 tokens: 2 sequences: ", sequence));
    Add("SequenceService.Commit", managed + "step: 2 accepted: 1 timeout_ms: 1");
    Add("SequenceService.Fork", one + "key: 'c' length: 2");
    Add("SequenceService.Truncate", one + "length: 3");
    Add("SequenceService.Pin", one + "length: 3");
    Add("SequenceService.RecordTokens", one + "token_ids: [7, 8]");
    Add("SequenceService.DeclareWeights", managed + "id: 'w'");
    Add("SequenceService.ExportTo", on + "source {" + one + "} target" + tensor);
    Add("SequenceService.ExportTo", "source { cache: 'plain' pages" + pages(1) + "}");
    Add("SequenceService.ImportFrom", on + "target {" + managed + "} source" + tensor);
    Add("SequenceService.CopyPages",
        "cache: 'plain' sources" + pages(1) + "destinations" + pages(2));
    Add("SequenceService.SignalLayer", managed + "transfer: 't' layer: 1");
    Add("SequenceService.WaitLayer", managed + "transfer: 't' timeout_ms: 1");
  }

  ~Seeds() {
    CHECK_OK(client_->DeleteCache("managed"));
    CHECK_OK(client_->DeleteCache("plain"));
  }

  absl::Status SendDamaged(Mutator& mutator) {
    const auto& [method, seed] = seeds_[mutator.Below(seeds_.size())];
    const std::unique_ptr<Message> request(seed->New());
    request->CopyFrom(*seed);
    mutator.Mutate(*request);
    const grpc::Slice slice(request->SerializeAsString());
    const grpc::ByteBuffer bytes(&slice, 1);
    grpc::ByteBuffer reply;
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + absl::Milliseconds(100)));
    absl::Status status;
    absl::Notification done;
    stub_.UnaryCall(&context,
                    absl::StrCat("/", method->service()->full_name(), "/", method->name()), {},
                    &bytes, &reply, [&](const grpc::Status& result) {
                      status = FromGrpc(result);
                      done.Notify();
                    });
    done.WaitForNotification();
    return status;
  }

 private:
  void Add(const std::string& name, const std::string& text) {
    const auto* method =
        google::protobuf::DescriptorPool::generated_pool()->FindMethodByName("attnprep.v1." + name);
    CHECK(method != nullptr) << name;
    Message* request = google::protobuf::MessageFactory::generated_factory()
                           ->GetPrototype(method->input_type())
                           ->New();
    seeds_.emplace_back(method, request);
    CHECK(google::protobuf::TextFormat::ParseFromString(text, request)) << name;
  }

  const std::shared_ptr<Client> client_;
  grpc::GenericStub stub_;
  ToyEngine engine_;
  const Cache plain_;
  bench::MainJob job_;
  std::vector<std::pair<const google::protobuf::MethodDescriptor*, std::unique_ptr<Message>>>
      seeds_;
};

TEST_F(ServiceFuzzTest, Requests) {
  constexpr int kPerConnection = 150;
  google::protobuf::LinkMessageReflection<v1::CreatePlanRequest>();
  for (int sent = 0; sent < FuzzInputs(0.2) && !HasFailure(); sent += kPerConnection) {
    Seeds seeds(Connect());
    for (int i = 0; i < kPerConnection; ++i) tally_.Add(seeds.SendDamaged(mutator_));
  }
}

}  // namespace
}  // namespace attnprep::test
