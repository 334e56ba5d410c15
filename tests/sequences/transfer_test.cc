#include <unistd.h>

#include <cstring>
#include <future>
#include <random>
#include <sstream>

#include "google/protobuf/text_format.h"
#include "grpcpp/grpcpp.h"
#include "runtime/shared_memory.h"
#include "tests/model/toy_test.h"

namespace attnprep::test {
namespace {

using ::testing::ElementsAre;
using enum absl::StatusCode;

template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  CHECK(google::protobuf::TextFormat::ParseFromString(text, &message));
  return message;
}

std::string Export(const Sequences& sequences, const v1::ExportSource& source) {
  std::ostringstream out;
  CHECK_OK(sequences.Export(source, out));
  return out.str();
}

absl::StatusOr<v1::ImportResponse> Import(const Sequences& sequences, const std::string& file,
                                          const std::string& target = "") {
  std::istringstream in(file);
  return sequences.Import(Parse<v1::ImportTarget>(target), in);
}

// With a checkpoint, and a last commit that ends within a page of every pool.
uint64_t Fill(ToyEngine& engine) {
  const uint64_t sequence = Must(engine.sequences().Create("chat")).id();
  engine.Extend(sequence, Ids(1, 500), 256);
  engine.Extend(sequence, Ids(501, 33));
  return sequence;
}

void ExpectEmpty(const Sequences& sequences) {
  const v1::CacheStatus status = Must(sequences.Status());
  EXPECT_EQ(status.sequences(), 0);
  for (const v1::PoolStatus& pool : status.pools()) EXPECT_EQ(pool.used_pages(), 0) << pool.name();
}

class TransferTest : public ToyTest {
 protected:
  // Two views whose rows interleave, and split pages whose size is no multiple of 16, all of noise.
  Cache NoisyCache(const std::string& name) {
    const Cache cache = Must(client()->CreateCache(name, Parse<v1::CacheLayout>(R"(
        views { name: "even" format: PAGE_FORMAT_FP8 page_rows: 2 pages: 4 row_stride: 1024 }
        views { name: "odd" format: PAGE_FORMAT_FP8 page_rows: 2 pages: 4 row_stride: 1024 offset: 512 }
        views { name: "split" format: PAGE_FORMAT_KV584 page_rows: 3 pages: 4 offset: 9216 })")));
    std::string noise(kNoisyBytes, '\0');
    std::ranges::generate(noise, std::ref(random_));
    CHECK_OK(client()->Write(cache.slab().Tensor(v1::DATA_TYPE_UINT8, {kNoisyBytes}), noise));
    return cache;
  }
  std::string Bytes(const Cache& cache) {
    return Must(client()->Read(cache.slab().Tensor(v1::DATA_TYPE_UINT8, {kNoisyBytes})));
  }
  // What moving page 1 of "even" to page 2, and page 0 of "split" to page 3, should give.
  static std::string Moved(const std::string& from, std::string to) {
    to.replace(2 * 2048, 512, from, 2048, 512);
    to.replace(2 * 2048 + 1024, 512, from, 2048 + 1024, 512);
    return to.replace(9216 + 3 * 2304, 3 * 584, from, 9216, 3 * 584);
  }

  static constexpr int64_t kNoisyBytes = 9216 + 4 * 2304;
  std::mt19937 random_;
};
ON_BOTH_DEVICES(TransferTest);

TEST_P(TransferTest, ASequenceOutlivesTheService) {
  std::string file;
  ToyEngine::Sight at_end;
  ToyEngine::Sight at_checkpoint;
  std::shared_ptr<runtime::SharedMemory> memory = Must(runtime::SharedMemory::Create(4 << 20));
  const auto whole = [](const Region& host) { return host.Tensor(v1::DATA_TYPE_UINT8, {4 << 20}); };
  uint64_t old_id = 0;
  {
    ToyEngine engine(client(), "cache", ToySpec());
    old_id = Fill(engine);
    const v1::ExportSource source = Sequences::Source(old_id);
    file = Export(engine.sequences(), source);
    const Region host = Must(client()->RegisterHost(memory));
    EXPECT_EQ(Must(engine.sequences().ExportBytes(source)), file.size());
    EXPECT_FAILS(
        engine.sequences().ExportTo(source, *client(), host.Tensor(v1::DATA_TYPE_UINT8, {100})),
        kOutOfRange, absl::StrCat(file.size()));
    ASSERT_EQ(Must(engine.sequences().ExportTo(source, *client(), whole(host))), file.size());
    EXPECT_EQ(std::memcmp(host.data(), file.data(), file.size()), 0);
    at_end = engine.Peek(old_id, Ids(600, 107));
    at_checkpoint =
        engine.Peek(Must(engine.sequences().Fork(old_id, "fork", 256)).id(), Ids(600, 5));
  }
  Restart();

  v1::ModelSpec smaller = ToySpec();
  smaller.set_max_sequences(3);
  ToyEngine engine(client(), "another", smaller);
  Sequences& sequences = engine.sequences();
  const uint64_t streamed = Must(Import(sequences, file)).sequence();
  EXPECT_EQ(Must(Import(sequences, file)).sequence(), streamed);
  EXPECT_FAILS(sequences.Truncate(old_id, 0), kNotFound, "restart");
  EXPECT_TRUE(Export(sequences, Sequences::Source(streamed)) == file);
  const Region host = Must(client()->RegisterHost(memory));
  const uint64_t copied =
      Must(sequences.ImportFrom(Parse<v1::ImportTarget>("key: 'copy'"), *client(), whole(host)))
          .sequence();
  EXPECT_EQ(Must(sequences.Get("copy")).previous_length(), 500);
  for (const uint64_t sequence : {streamed, copied}) {
    EXPECT_EQ(engine.Peek(sequence, Ids(600, 107)), at_end);
    Must(sequences.Truncate(sequence, 256));
    EXPECT_EQ(engine.Peek(sequence, Ids(600, 5)), at_checkpoint);
  }
}

TEST_P(TransferTest, TheChecksumsAreAsDocumented) {
  v1::ModelSpec spec = ToySpec();
  spec.set_first_layer(1);
  spec.set_layer_count(1);
  ToyEngine engine(client(), "cache", spec);
  std::string file = Export(engine.sequences(), Sequences::Source(Fill(engine)));
  const auto word = [&](size_t at) {
    uint64_t value = 0;
    std::memcpy(&value, &file[at], 8);
    return value;
  };
  const auto sum = [&](size_t begin, size_t end) {
    uint64_t total = 0;
    for (size_t at = begin; at < end; at += 8) {
      uint64_t x = word(at) + ((at - begin) / 8 + 1) * 0x9E3779B97F4A7C15;
      x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
      x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
      total += x ^ (x >> 31);
    }
    return total;
  };
  ASSERT_EQ(file.substr(0, 12), std::string("ATTNPREP\1\0\0\0", 12));
  const size_t header_bytes = word(8) >> 32;
  const size_t payload = (24 + header_bytes + 255) / 256 * 256;
  v1::ExportHeader header;
  ASSERT_TRUE(header.ParseFromString(file.substr(24, header_bytes)));
  EXPECT_THAT(header.checksums(), ElementsAre(sum(payload, file.size())));
  const uint64_t stated = word(16);
  file.replace(16, 8, 8, '\0');
  EXPECT_EQ(stated, sum(0, payload));
}

TEST_P(TransferTest, ABadExportLeavesNothingBehind) {
  ToyEngine source(client(), "source", ToySpec());
  const std::string file = Export(source.sequences(), Sequences::Source(Fill(source)));
  ToyEngine engine(client(), "cache", ToySpec());
  const Sequences& sequences = engine.sequences();
  const Region region = Must(client()->Allocate(file.size()));
  const auto expect_refused = [&](const std::string& bad, absl::StatusCode code,
                                  const char* message) {
    EXPECT_TRUE(Fails(Import(sequences, bad).status(), code, {message}));
    const v1::Tensor tensor = region.Tensor(v1::DATA_TYPE_UINT8, {std::ssize(bad)});
    ASSERT_OK(client()->Write(tensor, bad));
    EXPECT_TRUE(Fails(sequences.ImportFrom({}, *client(), tensor).status(), code, {message}));
    ExpectEmpty(sequences);
  };
  for (const size_t size : {size_t{0}, size_t{23}, size_t{100}, file.size() / 2, file.size() - 1}) {
    expect_refused(file.substr(0, size), kDataLoss, "truncated");
  }
  const auto flipped = [&](size_t at) {
    std::string bad = file;
    bad[at] ^= 0x10;
    return bad;
  };
  expect_refused(flipped(0), kInvalidArgument, "not an export");
  expect_refused(flipped(8), kFailedPrecondition, "version 17");
  for (const size_t at : {size_t{12}, size_t{15}, size_t{16}, size_t{60}})
    expect_refused(flipped(at), kDataLoss, "header");
  expect_refused(flipped(5000), kDataLoss, "layer 0");
  expect_refused(flipped(file.size() - 1), kDataLoss, "layer 2");
  EXPECT_FAILS(Import(sequences, file + "x"), kDataLoss, "more data");
  ExpectEmpty(sequences);

  v1::ModelSpec spec = ToySpec();
  spec.set_hadamard(true);
  ToyEngine rotated(client(), "rotated", spec);
  EXPECT_FAILS(Import(rotated.sequences(), file), kFailedPrecondition, "hadamard");
  ExpectEmpty(rotated.sequences());
  spec = ToySpec();
  spec.set_max_context(512);
  EXPECT_FAILS(Import(ToyEngine(client(), "short", spec).sequences(), file), kFailedPrecondition,
               "max_context is 512");
}

TEST_P(TransferTest, AConsumerGetsALayerWhileLaterOnesAreInTransit) {
  ToyEngine engine(client(), "cache", ToySpec());
  Sequences& sequences = engine.sequences();
  const std::string file = Export(sequences, Sequences::Source(Fill(engine)));
  for (const bool completes : {true, false}) {
    const std::string name = completes ? "complete" : "cut";
    auto waiter = std::async(std::launch::async, [&] { return sequences.WaitLayer(name, 2); });
    grpc::ClientContext context;
    v1::ImportResponse response;
    const auto stub = v1::SequenceService::NewStub(client()->channel());
    const auto writer = stub->Import(&context, &response);
    auto request = Parse<v1::ImportRequest>(
        absl::StrFormat("target { cache: 'cache' key: '%s' transfer: '%s' }", name, name));
    request.set_data(file.substr(0, file.size() - 7));
    ASSERT_TRUE(writer->Write(request));
    EXPECT_OK(sequences.WaitLayer(name, 1));
    EXPECT_FAILS(sequences.WaitLayer(name, 2, /*timeout_ms=*/1), kDeadlineExceeded, "layer 2");
    EXPECT_TRUE(Must(sequences.Get(name)).arriving());

    request.set_data(file.substr(file.size() - 7));
    if (completes) writer->Write(request);
    writer->WritesDone();
    EXPECT_EQ(writer->Finish().ok(), completes);
    EXPECT_EQ(waiter.get().code(), completes ? kOk : kAborted);
    EXPECT_EQ(sequences.Get(name).ok(), completes);
  }
  ASSERT_OK(sequences.SignalLayer("rdma", 0));
  EXPECT_OK(sequences.WaitLayer("rdma", 0));
  ASSERT_OK(sequences.SignalLayer("rdma", 0, /*failed=*/true));
  EXPECT_FAILS(sequences.WaitLayer("rdma", 1), kAborted, "gave up");
}

TEST_P(TransferTest, PagesMoveWithoutTheirNeighbours) {
  const Cache from = NoisyCache("from");
  const Cache to = NoisyCache("to");
  const Sequences source(client()->channel(), "from");
  const Sequences target(client()->channel(), "to");
  const std::string before = Bytes(to);
  const std::string file = Export(
      source,
      Parse<v1::ExportSource>("pages { pool: 'even' pages: 1 } pages { pool: 'split' pages: 0 }"));
  const std::string pages = "pages { pool: 'split' pages: 3 } pages { pool: 'even' pages: 2 }";
  EXPECT_FAILS(Import(target, file, "pages { pool: 'even' pages: 2 }"), kFailedPrecondition,
               "does not fit");
  EXPECT_TRUE(Bytes(to) == before);
  EXPECT_FAILS(Import(target, file.substr(0, file.size() - 16), pages), kDataLoss, "truncated");
  EXPECT_TRUE(Bytes(to) == Moved(std::string(kNoisyBytes, '\0'), before));
  Must(Import(target, file, pages));
  EXPECT_TRUE(Bytes(to) == Moved(Bytes(from), before));

  const std::string original = Bytes(from);
  const auto copy = [&](const std::string& text) {
    return source.CopyPages(Parse<v1::CopyPagesRequest>(text));
  };
  EXPECT_FAILS(copy("sources { pool: 'even' pages: 4 }"), kInvalidArgument,
               "sources[0].pages holds 4");
  EXPECT_FAILS(copy("sources { pool: 'even' pages: 1 }"), kInvalidArgument, "destinations has 0");
  EXPECT_FAILS(copy("destinations { pool: 'odd' pages: [1, 1] }"), kInvalidArgument, "twice");
  EXPECT_FAILS(
      copy("sources { pool: 'odd' pages: [0, 1] } destinations { pool: 'odd' pages: [1, 2] }"),
      kInvalidArgument, "a source too");
  EXPECT_OK(
      copy("sources { pool: 'even' pages: 1 } sources { pool: 'split' pages: 0 } "
           "destinations { pool: 'even' pages: 2 } destinations { pool: 'split' pages: 3 }"));
  EXPECT_TRUE(Bytes(from) == Moved(original, original));
}

// More than the service moves at a time, in pages that start past 2 GiB on a GPU.
TEST_P(TransferTest, ALargeExportArrivesWhole) {
  const bool gpu = on_gpu();
  const Cache cache = Must(client()->CreateCache(
      "cache", Parse<v1::CacheLayout>(absl::StrFormat(
                   "views { name: 'kv' format: PAGE_FORMAT_BF16 page_rows: 1024 pages: %d }",
                   gpu ? 2100 : 70))));
  const auto page = [&](int64_t n) {
    return cache.slab().Tensor(v1::DATA_TYPE_UINT8, {1 << 20}, n << 20);
  };
  const int last = static_cast<int>(cache.info().layout().views(0).pages()) - 1;
  v1::ExportSource source = Parse<v1::ExportSource>("pages { pool: 'kv' }");
  v1::ImportTarget target = Parse<v1::ImportTarget>("pages { pool: 'kv' }");
  for (int i = 0; i < 66; ++i) {
    source.mutable_pages(0)->add_pages(i % 2 == 0 ? last : last - 1);
    target.mutable_pages(0)->add_pages(i);
  }
  std::string noise(1 << 20, '\0');
  std::ranges::generate(noise, std::ref(random_));
  ASSERT_OK(client()->Write(page(last - 1), noise));
  const Sequences sequences(client()->channel(), "cache");
  const Region region = Must(client()->Allocate(67 << 20));
  const v1::Tensor tensor = region.Tensor(v1::DATA_TYPE_UINT8, {67 << 20});
  Must(sequences.ExportTo(source, *client(), tensor));
  Must(sequences.ImportFrom(target, *client(), tensor));
  for (const int n : {1, 63, 65}) EXPECT_TRUE(Must(client()->Read(page(n))) == noise) << n;
  EXPECT_TRUE(Must(client()->Read(page(64))) == std::string(1 << 20, '\0'));
}

TEST_P(TransferTest, BuffersSayWhereEachLayersPagesAre) {
  v1::ModelSpec spec = ToySpec("deepseek_v32");
  spec.set_first_layer(1);
  ToyEngine engine(client(), "cache", spec);
  const Cache& cache = engine.runner().cache();
  const v1::DescribeBuffersResponse described = Must(engine.sequences().DescribeBuffers());
  EXPECT_EQ(described.handle().SerializeAsString(),
            cache.proto().region().handle().SerializeAsString());
  ASSERT_EQ(described.buffers_size(), 4);
  const v1::Buffer& last = described.buffers(3);
  EXPECT_EQ(last.view(), "layers.2.index");
  EXPECT_EQ(last.layer(), 2);
  EXPECT_EQ(last.page_bytes(), 8448);
  EXPECT_EQ(last.length(), 8448 * cache.info().model().pools(0).pages());
  EXPECT_EQ(cache.slab().data() + last.offset(), Must(cache.Pages(last.view())).data());
  EXPECT_FAILS(
      engine.sequences().CopyPages(Parse<v1::CopyPagesRequest>("sources { pool: 'context' }")),
      kFailedPrecondition, "the service manages");
}

TEST_P(TransferTest, ARegionWhoseFileShrinksFailsOnlyItsOwnCalls) {
  if (on_gpu()) GTEST_SKIP() << "a GPU keeps the pages that it has pinned";
  ToyEngine engine(client(), "kv", ToySpec("deepseek_v32"));
  const v1::ExportSource source = Parse<v1::ExportSource>(absl::StrCat("sequence: ", Fill(engine)));
  const std::string before = Export(engine.sequences(), source);
  const std::shared_ptr memory = Must(runtime::SharedMemory::Create(16 << 20));
  const Region region = Must(client()->RegisterHost(memory));
  ASSERT_EQ(truncate(("/dev/shm" + memory->name()).c_str(), 0), 0);
  EXPECT_FAILS(engine.sequences().ExportTo(source, *client(),
                                           region.Tensor(v1::DATA_TYPE_UINT8, {16 << 20})),
               kDataLoss, "target.region", "shortened");
  EXPECT_FAILS(client()->Read(region.Tensor(v1::DATA_TYPE_UINT8, {1})), kDataLoss);
  EXPECT_TRUE(Export(engine.sequences(), source) == before);
}

TEST_P(TransferTest, AStreamThatStandsStillGivesItsPagesBack) {
  Start({"--stall_timeout=2s"});
  ToyEngine engine(client(), "kv", ToySpec("deepseek_v32"));
  const auto stub = v1::SequenceService::NewStub(client()->channel());
  v1::ExportRequest request;
  request.mutable_source()->set_cache("kv");
  request.mutable_source()->set_sequence(Fill(engine));
  const std::string file = Export(engine.sequences(), request.source());
  const auto used = [&] { return Must(engine.sequences().Status()).pools(0).used_pages(); };

  // A window this small fills with the first piece.
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 1024);
  const auto narrow = v1::SequenceService::NewStub(grpc::CreateCustomChannel(
      service().address(), grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext exporting;
  const auto reader = narrow->Export(&exporting, request);
  v1::ExportResponse first;
  ASSERT_TRUE(reader->Read(&first));
  ASSERT_OK(engine.sequences().Release({request.source().sequence()}));
  EXPECT_TRUE(Eventually([&] { return used() == 0; }));
  while (reader->Read(&first)) {
  }
  EXPECT_FALSE(reader->Finish().ok());

  grpc::ClientContext importing;
  v1::ImportResponse response;
  const auto writer = stub->Import(&importing, &response);
  v1::ImportRequest piece;
  piece.mutable_target()->set_cache("kv");
  piece.set_data(file.substr(0, file.size() / 2));
  ASSERT_TRUE(writer->Write(piece));
  EXPECT_EQ(writer->Finish().error_code(), grpc::CANCELLED);
  EXPECT_TRUE(Eventually([&] { return used() == 0; }));
  EXPECT_OK(Import(engine.sequences(), file));
}

}  // namespace
}  // namespace attnprep::test
