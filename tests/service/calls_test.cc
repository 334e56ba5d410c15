// Calls, their results and their errors.
#include <numeric>
#include <random>

#include "tests/service/fixture.h"

namespace attnprep::test {
namespace {

using bench::JobResults;
using bench::JobShape;
using bench::MainJob;
using Stub = v1::AttnPrepService::Stub;
using testing::ElementsAre;

constexpr JobShape kSmall = {.tokens = 4, .heads = 2, .padded_heads = 8, .top_k = 64};

class CallsTest : public ServiceTest {};
ON_BOTH_DEVICES(CallsTest);

std::vector<int32_t> Ints(const std::string& bytes) {
  std::vector<int32_t> values(bytes.size() / sizeof(int32_t));
  std::ranges::copy(bytes, reinterpret_cast<char*>(values.data()));
  return values;
}

// One token of request 0, whose pages are 3 and 5.
v1::RunRequest InlineTopK(const Cache& cache, const std::vector<int32_t>& indices) {
  v1::RunRequest call;
  v1::GlobalTopK& op = *call.add_ops()->mutable_global_topk();
  *op.mutable_indices() = InlineTensor(v1::DATA_TYPE_INT32, indices, {1, std::ssize(indices)});
  *op.mutable_token_to_request() = InlineTensor<int32_t>(v1::DATA_TYPE_INT32, {0});
  *op.mutable_block_table()->mutable_table() =
      InlineTensor<int32_t>(v1::DATA_TYPE_INT32, {3, 5}, {1, 2});
  *op.mutable_view() = cache.View("compressed");
  return call;
}

template <typename T>
int64_t CountDifferences(const std::vector<T>& a, const std::vector<T>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), int64_t{0}, std::plus(),
                            std::not_equal_to());
}

TEST_P(CallsTest, RandomShapesMatchTheFormulasAndTheCpuDevice) {
  const auto cpu_service = Must(LocalService::Start(ServiceBinary(), {"--device=cpu"}));
  Engine cpu({.address = cpu_service->address()});
  Engine engine(Options());
  std::mt19937 random(1);
  for (int seed = 0; seed < (on_gpu() ? 40 : 6); ++seed) {
    JobShape shape = {.tokens = static_cast<int64_t>(1 + random() % (on_gpu() ? 150 : 12)),
                      .padded_heads = 8 << random() % (on_gpu() ? 5 : 2),
                      .top_k = static_cast<int64_t>(1 + random() % 2200),
                      .leased = seed % 2 == 0};
    shape.heads = 1 + random() % shape.padded_heads;
    SCOPED_TRACE(absl::StrCat("seed ", seed, ", ", shape.tokens, " tokens"));
    const auto run = [&](Engine& on) {
      MainJob job = Must(MainJob::Create(*on.client, on.cache, shape));
      const std::span<std::byte> workspace = on.client->workspace().first(32 << 20);
      if (&on == &engine) CHECK_OK(on.stream->Fill(workspace.data(), 0xff, workspace.size()));
      CHECK_OK(job.Randomize(seed, *on.stream));
      const Results leases = Must(on.client->Run(job.call(), on.stream->native()));
      JobResults results = Must(job.Fetch(&leases, *on.stream));
      EXPECT_OK(job.Verify(results));
      return results;
    };
    const JobResults got = run(engine);
    const JobResults want = run(cpu);
    EXPECT_EQ(got.slots, want.slots);
    EXPECT_EQ(got.lengths, want.lengths);
    // Sums, and the angles of the tables, may differ in their last bit.
    EXPECT_LE(CountDifferences(got.q, want.q), 2 + std::ssize(got.q) / 100);
    EXPECT_LE(CountDifferences(got.window, want.window), 2 + std::ssize(got.window) / 1000);
  }
}

TEST_P(CallsTest, TheCheckNoticesAWrongResult) {
  Engine engine(Options());
  MainJob job = engine.NewJob(kSmall);
  const Results leases = Must(engine.client->Send(job.call()));
  const JobResults good = Must(job.Fetch(&leases, *engine.stream));
  ASSERT_OK(job.Verify(good));
  JobResults bad = good;
  bad.q[500] ^= 0x8000;
  EXPECT_FAILS(job.Verify(bad), kDataLoss, "q_out");
  ASSERT_OK(job.Randomize(1, *engine.stream));
  EXPECT_FAILS(job.Check(&leases, *engine.stream), kDataLoss);
}

TEST_P(CallsTest, PipelinedCallsKeepTheirOwnResults) {
  Engine engine(Options());
  std::vector<MainJob> jobs;
  std::vector<Results> results;
  std::vector<Cache> caches;
  for (int i = 0; i < 8; ++i) {
    caches.push_back(Must(engine.client->CreateCache(absl::StrCat("c", i), MainJob::Layout())));
    jobs.push_back(Must(MainJob::Create(*engine.client, caches.back(), kSmall)));
  }
  for (int i = 0; i < 8; ++i) {
    ASSERT_OK(jobs[i].Randomize(i, *engine.stream));
    results.push_back(Must(engine.client->Submit(jobs[i].call(), engine.stream->native())));
  }
  for (int i = 7; i >= 0; --i) {
    ASSERT_OK(results[i].WaitOn(engine.stream->native()));
    EXPECT_OK(jobs[i].Check(&results[i], *engine.stream));
  }
}

TEST_P(CallsTest, APlainStubGetsDataAndFaultsAreCounted) {
  Engine engine(Options());
  v1::RunRequest call = InlineTopK(engine.cache, {INT32_MAX, 65, -1, 2});
  call.set_reply(v1::REPLY_DATA);
  const Results results = Must(engine.client->Send(call));
  EXPECT_THAT(Ints(results.Find(0, "slots_out")->tensor().data()),
              ElementsAre(5 * 64 + 1, 3 * 64 + 2, -1, -1));
  EXPECT_THAT(Ints(results.Find(0, "lengths_out")->tensor().data()), ElementsAre(2));
  EXPECT_EQ(Metric("attnprep_faults_total{kind=\"index\"}"), 1);
  EXPECT_EQ(Metric("attnprep_tokens_total"), 0) << "it stored none";
  EXPECT_EQ(Metric("attnprep_leases"), 0);
  EXPECT_EQ(Metric("attnprep_rpcs_total{code=\"OK\",method=\"Run\"}"), 1);
  EXPECT_TRUE(MetricBecomes("attnprep_device_seconds_count", 1));
  EXPECT_TRUE(MetricBecomes("attnprep_workspace_used_bytes", 0));
}

TEST_P(CallsTest, ALeaseIsAnInputOfLaterCallsAndNoLargerThanItself) {
  Engine engine(Options());
  v1::RunRequest first = InlineTopK(engine.cache, {1, 64});
  const Results results = Must(engine.client->Send(first));
  v1::Tensor leased = results.Find(0, "slots_out")->tensor();
  EXPECT_THAT(Ints(Must(engine.client->Read(leased))), ElementsAre(193, 320));

  v1::RunRequest second = InlineTopK(engine.cache, {0, 0});
  v1::GlobalTopK& op = *second.mutable_ops(0)->mutable_global_topk();
  *op.mutable_indices() = leased;
  *op.mutable_block_table()->mutable_table() =
      InlineTensor<int32_t>(v1::DATA_TYPE_INT32, {0, 0, 0, 7, 0, 1}, {1, 6});
  const Results again = Must(engine.client->Send(second));
  EXPECT_THAT(Ints(Must(engine.client->Read(again.Find(0, "slots_out")->tensor()))),
              ElementsAre(7 * 64 + 1, 64));
  leased.set_shape(1, 3);
  EXPECT_FAILS(engine.client->Read(leased), kInvalidArgument, "region's 8");
}

TEST_P(CallsTest, UnusualTopKWidthsAreExact) {
  Engine engine(Options());
  for (const int width : {1, 192, 2176, 4224}) {
    std::vector<int32_t> indices;
    std::vector<int32_t> slots;
    for (int i = 0; i < width; ++i) {
      const int32_t index = indices.emplace_back(i % 7 == 3 ? -1 : i * 37 % 128);
      if (index >= 0) slots.push_back((index < 64 ? 3 : 5) * 64 + index % 64);
    }
    slots.resize(width, -1);
    v1::RunRequest call = InlineTopK(engine.cache, indices);
    const Results results = Must(engine.client->Send(call));
    EXPECT_EQ(Ints(Must(engine.client->Read(results.Find(0, "slots_out")->tensor()))), slots);
  }
}

TEST_P(CallsTest, EmptyCallsAndBatchesSucceed) {
  Engine engine(Options());
  v1::RunRequest nothing;
  EXPECT_EQ(Must(engine.client->Send(nothing)).response().done().value(), 1);
  MainJob job = Must(MainJob::Create(*engine.client, engine.cache, {.tokens = 0}));
  const Results results = Must(engine.client->Send(job.call()));
  EXPECT_THAT(results.Find(0, "q_out")->tensor().shape(), ElementsAre(0, 64, 512));
}

TEST_P(CallsTest, ARefusedCallRunsNothingAndHoldsNothing) {
  Engine engine(Options());
  MainJob job = engine.NewJob(kSmall);
  const auto refused = [&](auto change) {
    v1::RunRequest call = job.call();
    change(*call.mutable_ops(1)->mutable_global_topk(), call);
    return engine.client->Send(call).status();
  };
  using Op = v1::GlobalTopK;
  using Call = v1::RunRequest;
  EXPECT_FAILS(refused([](Op& op, Call&) { op.mutable_indices()->set_offset(UINT64_MAX - 7); }),
               kInvalidArgument, "ops[1].indices");
  EXPECT_FAILS(refused([](Op& op, Call&) { op.mutable_indices()->set_region(7); }),
               kInvalidArgument, "ops[1].indices", "7");
  EXPECT_FAILS(refused([](Op& op, Call&) { op.mutable_view()->set_name("no\nsuch"); }), kNotFound,
               "ops[1].view", "no\\nsuch");
  EXPECT_FAILS(refused([&](Op& op, Call&) { op.mutable_view()->set_cache(job.region().id()); }),
               kInvalidArgument, "something else");
  EXPECT_FAILS(refused([](Op&, Call& call) { call.add_after()->set_timeline(512); }),
               kInvalidArgument, "after[0].timeline is 512");
  EXPECT_FAILS(refused([](Op&, Call& call) { call.add_after()->set_value(UINT64_MAX); }),
               kInvalidArgument, "after[0].value");

  const std::string window = Must(engine.client->Read(engine.cache.slab().Tensor(
      v1::DATA_TYPE_UINT8, {std::ssize(Must(engine.cache.Pages("window")))})));
  EXPECT_EQ(window.find_first_not_of('\0'), std::string::npos);
  EXPECT_EQ(Metric("attnprep_workspace_used_bytes"), 0);
  EXPECT_OK(engine.RunAndCheck(job, 1));
}

TEST_P(CallsTest, AFullWorkspaceNamesTheSizesAndRecovers) {
  Start({"--workspace_mib=2"});
  Engine engine(Options());
  MainJob job = engine.NewJob({.tokens = 20, .heads = 1});
  std::optional<Results> held = Must(engine.client->Send(job.call()));
  EXPECT_FAILS(engine.client->Send(job.call()), kResourceExhausted, "q_out", "1310720", "2097152");
  held.reset();
  EXPECT_OK(engine.RunAndCheck(job, 1));
}

TEST_P(CallsTest, LimitsAreRefusedByName) {
  Start({"--max_ops=1", "--max_regions=1", "--max_leases=3", "--max_connections=1",
         "--max_caches=1", "--max_message_mib=1"});
  Engine engine(Options());
  Client& client = *engine.client;
  MainJob job = engine.NewJob(kSmall);
  EXPECT_FAILS(client.Send(job.call()), kResourceExhausted, "--max_ops");
  EXPECT_FAILS(client.Allocate(1), kResourceExhausted, "--max_regions");
  EXPECT_FAILS(Client::Connect(Options()), kResourceExhausted, "--max_connections");
  v1::RunRequest call = InlineTopK(engine.cache, {1});
  const Results held = Must(client.Send(call));
  EXPECT_FAILS(client.Send(call), kResourceExhausted, "--max_leases");
  EXPECT_EQ(Metric("attnprep_leases"), 2);
  const v1::Tensor large = engine.cache.slab().Tensor(v1::DATA_TYPE_UINT8, {2 << 20});
  EXPECT_FAILS(client.Read(large), kResourceExhausted, "--max_message_mib");
  EXPECT_FAILS(client.Write(large, std::string(2 << 20, 'x')), kResourceExhausted);
  EXPECT_FAILS(client.CreateCache("one", {}), kResourceExhausted, "--max_regions");
  EXPECT_THAT(Must(client.ListCaches()), testing::IsEmpty());
}

TEST_P(CallsTest, TensorsCrossTheSocketOnlyWithinTheirRegion) {
  const auto client = Connect();
  const Region region = Must(client->Allocate(64));
  ASSERT_OK(client->Write(region.Tensor(v1::DATA_TYPE_UINT8, {2, 2}, 3), "abcd"));
  EXPECT_EQ(Must(client->Read(region.Tensor(v1::DATA_TYPE_UINT8, {6}, 2))),
            std::string("\0abcd\0", 6));
  EXPECT_FAILS(client->Write(region.Tensor(v1::DATA_TYPE_INT32, {2}), "abcd"), kInvalidArgument,
               "4 bytes", "8");
  // 2^61 - 1 elements of 8 bytes are 2^64 - 8 bytes.
  EXPECT_FAILS(client->Read(region.Tensor(v1::DATA_TYPE_INT64, {(int64_t{1} << 61) - 1}, 16)),
               kInvalidArgument, "tensor.shape");
  EXPECT_FAILS(client->Read(region.Tensor(v1::DATA_TYPE_UINT8, {16}, UINT64_MAX - 7)),
               kInvalidArgument, "tensor.offset");
  v1::Tensor strided = region.Tensor(v1::DATA_TYPE_UINT8, {2});
  strided.add_strides(2);
  EXPECT_FAILS(client->Read(strided), kInvalidArgument, "tensor.strides");
  EXPECT_FAILS(client->Allocate(0), kInvalidArgument, "bytes is 0");
  EXPECT_FAILS(client->Allocate(UINT64_MAX), kResourceExhausted, "18446744073709551615");
}

TEST_P(CallsTest, BadHandlesNameTheCauseAndTheCure) {
  const auto client = Connect();
  const auto refused = [&](std::string_view cuda_ipc, std::string_view uuid, std::string_view shm) {
    v1::RegisterRegionRequest request;
    request.mutable_handle()->set_gpu_uuid(uuid);
    if (!cuda_ipc.empty()) request.mutable_handle()->set_cuda_ipc(cuda_ipc);
    if (!shm.empty()) request.mutable_handle()->set_shm_name(shm);
    return client->Call(client->stub(), &Stub::RegisterRegion, request).status();
  };
  const std::string& uuid = client->server().device().gpu_uuid();
  const std::string zeros(64, '\0');
  if (on_gpu()) {
    EXPECT_FAILS(refused(zeros + "01", uuid, ""), kInvalidArgument, "66 bytes", "PyTorch");
    EXPECT_FAILS(refused(zeros, "GPU-other", ""), kInvalidArgument, "GPU-other", uuid);
    EXPECT_FAILS(refused(zeros, uuid, ""), kInvalidArgument, "cannot be opened");
    EXPECT_FAILS(refused("", "", "/attnprep-absent"), kInvalidArgument, "/dev/shm");
  } else {
    EXPECT_FAILS(refused(zeros, "", ""), kInvalidArgument, "--device=cuda");
    EXPECT_FAILS(refused("", "", "/attnprep-absent"), kInvalidArgument, "/dev/shm");
    EXPECT_FAILS(refused("", "", "/other"), kInvalidArgument, "must start with");
  }
  EXPECT_FAILS(client->Register(zeros.data()), kInvalidArgument, "allocate a region");
  EXPECT_OK(client->Allocate(1));
}

TEST_P(CallsTest, CachesAreNamedListedAndDeleted) {
  v1::CacheLayout layout = MainJob::Layout();
  v1::Weight& weight = *layout.add_weights();
  weight.set_name("norm");
  weight.set_dtype(v1::DATA_TYPE_UINT8);
  weight.add_shape(3);
  {
    const auto first = Connect();
    const Cache cache = Must(first->CreateCache("kv", layout));
    ASSERT_OK(first->Write(Must(cache.Tensor("norm")), "abc"));
  }
  const auto client = Connect();
  const Cache cache = Must(client->OpenCache("kv"));
  EXPECT_EQ(Must(client->Read(Must(cache.Tensor("norm")))), "abc");
  EXPECT_EQ(Must(client->ListCaches()).at(0).layout().views(0).page_stride(), 37440);
  EXPECT_FAILS(client->CreateCache("kv", layout), kAlreadyExists, "kv");
  EXPECT_FAILS(client->CreateCache("a b", layout), kInvalidArgument, "name is \"a b\"");

  v1::CreateCacheRequest request;
  request.set_name("kv");
  request.set_open_existing(true);
  *request.mutable_layout() = layout;
  EXPECT_OK(client->CreateCache(request));
  request.mutable_layout()->mutable_views(1)->set_pages(7);
  EXPECT_FAILS(client->CreateCache(request), kFailedPrecondition, "views[1].pages");
  layout.mutable_views(1)->set_name("window");
  EXPECT_FAILS(client->CreateCache("twice", layout), kInvalidArgument, "layout.views[1].name");

  ASSERT_OK(client->DeleteCache("kv"));
  EXPECT_FAILS(client->OpenCache("kv"), kNotFound, "kv");
  EXPECT_EQ(Must(client->Read(Must(cache.Tensor("norm")))), "abc");
}

TEST_P(CallsTest, TheSocketIsPrivateAndALiveOneIsKept) {
  const std::string path = service().address().substr(std::size("unix:") - 1);
  using std::filesystem::perms;
  EXPECT_EQ(std::filesystem::status(path).permissions() & (perms::group_all | perms::others_all),
            perms::none);
  EXPECT_FAILS(LocalService::Start(ServiceBinary(), {"--address=" + service().address()}),
               kUnavailable);
  EXPECT_OK(Client::Connect(Options()));
}

}  // namespace
}  // namespace attnprep::test
