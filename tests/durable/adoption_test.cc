// A cache through its service's death, its keeper's, and another release.
#include <cuda_runtime_api.h>

#include "client/inprocess/attnprep.h"
#include "runtime/slab_header.h"
#include "tests/durable/durable_test.h"

namespace attnprep::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

class AdoptionTest : public DurableTest {
 protected:
  // A cache "kv" that begins with `text`.
  void Leave(std::string_view text) {
    const auto client = Join();
    const Cache cache = Must(client->CreateCache("kv", bench::MainJob::Layout()));
    ASSERT_OK(client->Write(Start(cache, text.size()), text));
  }
  std::string Find(size_t bytes) {
    const auto client = Join();
    return Peek(client->device(), Must(client->OpenCache("kv")).slab().data(), bytes);
  }
  Descriptor Part(std::string_view part) {
    const Descriptor keeper = Must(ConnectPacketSocket(kept().keeper_path()));
    for (const std::string& name : kept().Kept()) {
      if (name.ends_with(part))
        return Must(ExchangePackets(keeper.get(), "get " + name)).descriptor;
    }
    return {};
  }
  Ended Command(std::vector<std::string> words) {
    words.insert(words.begin(), ServiceBinary());
    words.push_back("--address=" + kept().address());
    return RunProgram(words);
  }
};
ON_BOTH_DEVICES(AdoptionTest);

TEST_P(AdoptionTest, ACacheOutlivesAKillAndAStopWithNoClientHoldingIt) {
  Leave("still here");
  for (const int signal : {SIGKILL, SIGTERM}) {
    Replace(signal);
    EXPECT_EQ(Find(10), "still here");
  }
  Engine engine(Where());
  engine.cache = Must(engine.client->OpenCache("kv"));
  bench::MainJob job = engine.NewJob(kJob);
  EXPECT_OK(engine.RunAndCheck(job, 1));  // It reads the RoPE table.
  EXPECT_THAT(kept().Kept(), SizeIs(2));
}

TEST_P(AdoptionTest, TheCInterfaceMapsACacheThatOutlivesTheService) {
  Leave("mapped");
  const std::string described = Must(Join()->OpenCache("kv")).proto().SerializeAsString();
  const v1::DeviceInfo info = Join()->server().device();
  const std::string device = info.SerializeAsString();
  attnprep_session* session = nullptr;
  void* slab = nullptr;
  ASSERT_EQ(attnprep_open(device.data(), device.size(), &session), 0);
  EXPECT_NE(attnprep_map(session, "localhost:1", described.data(), described.size(), &slab), 0);
  EXPECT_THAT(attnprep_last_error(), HasSubstr("Unix socket"));
  ASSERT_EQ(
      attnprep_map(session, kept().address().c_str(), described.data(), described.size(), &slab), 0)
      << attnprep_last_error();
  kept().Stop(SIGKILL);
  EXPECT_EQ(attnprep_attach(session, described.data(), described.size(), slab), 0);
  EXPECT_EQ(Peek(*Must(runtime::OpenDevice(info)), slab, 6), "mapped");
  attnprep_unmap(session, slab);
  attnprep_close(session);
}

TEST_P(AdoptionTest, EitherProcessCanDieAndTheDoctorSaysWhichHas) {
  Leave("twice");
  EXPECT_THAT(Command({"doctor"}).output, testing::ContainsRegex("ok +descriptor.*\nok +keeper"));
  kept().keeper().Stop(SIGKILL);
  ASSERT_TRUE(Eventually([&] { return Gauge("attnprep_keeper_lost") == 1; }));
  EXPECT_THAT(Command({"doctor"}).output, testing::ContainsRegex("FAIL +keeper"));
  EXPECT_EQ(Find(5), "twice");
  kept().StartKeeper();
  ASSERT_TRUE(Eventually([&] { return Gauge("attnprep_keeper_lost") == 0; }));
  std::filesystem::remove(kept().folder() + "/socket.memory");
  EXPECT_THAT(Command({"doctor"}).output, testing::ContainsRegex("FAIL +descriptor.*\n +Mount"));
  Replace(SIGKILL);
  EXPECT_EQ(Find(5), "twice");
  EXPECT_THAT(Must(Join()->ListCaches()), SizeIs(1));
}

TEST_P(AdoptionTest, DeletingAnAdoptedCacheFreesItsMemory) {
  v1::CacheLayout layout = bench::MainJob::Layout();
  v1::Weight& large = *layout.add_weights();
  large.set_name("large");
  large.set_dtype(v1::DATA_TYPE_UINT8);
  large.add_shape(1 << 30);
  Must(Join()->CreateCache("kv", layout));
  Replace(SIGKILL);
  const auto client = Join();
  const auto free_bytes = [] {
    size_t free = 0, total = 0;
    CHECK_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
    return free;
  };
  const size_t before = on_gpu() ? free_bytes() : 0;
  ASSERT_OK(client->DeleteCache("kv"));
  EXPECT_THAT(kept().Kept(), IsEmpty());
  EXPECT_TRUE(Eventually([&] {
    if (on_gpu()) return free_bytes() >= before + (900 << 20);
    const std::string process = absl::StrCat("/proc/", kept().service().process().pid());
    return !absl::StrContains(RunProgram({"ls", "-l", process + "/fd"}).output, "memfd:") &&
           !absl::StrContains(RunProgram({"cat", process + "/maps"}).output, "memfd:");
  }));
  Replace(SIGKILL);
  EXPECT_THAT(Must(Join()->ListCaches()), IsEmpty());
}

TEST_P(AdoptionTest, ACacheOfAnotherLayoutVersionIsReportedAndLeftAsItIs) {
  Leave("untouched");
  const auto client = Join();
  const Cache cache = Must(client->OpenCache("kv"));
  const auto set_version = [&](uint32_t version) {
    Poke(client->device(), cache.slab().data() + cache.info().header_offset(),
         {reinterpret_cast<const char*>(&version), sizeof(version)});
  };
  set_version(runtime::kLayoutVersion + 1);
  Replace(SIGKILL);
  EXPECT_EQ(Gauge("attnprep_refused_caches"), 1);
  EXPECT_FAILS(Join()->OpenCache("kv"), kFailedPrecondition, "layout version");
  EXPECT_FAILS(Join()->CreateCache("kv", bench::MainJob::Layout()), kFailedPrecondition, "adopt");
  set_version(runtime::kLayoutVersion);
  Replace(SIGTERM);
  EXPECT_EQ(Find(9), "untouched");
}

TEST_P(AdoptionTest, RecordsOfAnotherVersionOrWithDamageAreRefusedUntilTheCacheIsDeleted) {
  Leave("kept");
  const Descriptor records = Part("records");
  ASSERT_EQ(pwrite(records.get(), "\x63", 1, 0), 1);
  Replace(SIGKILL);
  EXPECT_THAT(Command({"caches"}).output, HasSubstr("cannot adopt: its records have version 99"));
  ASSERT_EQ(pwrite(records.get(), "\x01", 1, 0), 1);
  ASSERT_EQ(pwrite(records.get(), "\x08", 1, 8), 1);  // The first journal's end.
  Replace(SIGKILL);
  EXPECT_FAILS(Join()->OpenCache("kv"), kFailedPrecondition, "damaged");
  EXPECT_THAT(kept().Kept(), SizeIs(2));
  EXPECT_EQ(Command({"caches", "delete", "kv"}).exit_code, 0);
  EXPECT_THAT(kept().Kept(), IsEmpty());
  Leave("new");
}

TEST_P(AdoptionTest, ADeclaredCacheIsAdoptedAndAnotherDeclarationLeavesItAlone) {
  const auto declare = [](int pages) {
    return absl::StrCat(R"(--caches={"kv": {"layout": {"views": [{"name": "v", "pages": )", pages,
                        R"(, "format": "PAGE_FORMAT_BF16", "page_rows": 64}]}}})");
  };
  Replace(SIGTERM, {declare(2)});
  {
    const auto client = Join();
    ASSERT_OK(client->Write(Start(Must(client->OpenCache("kv")), 4), "mine"));
  }
  const std::vector<std::string> flags = {"--keeper=" + kept().keeper_address(),
                                          "--device=" + GetParam(), "--workspace_mib=1",
                                          "--memory_wait=300ms", declare(3)};
  EXPECT_TRUE(RefusesToStart(flags, "another service has the keeper"));
  kept().Stop(SIGKILL);
  EXPECT_TRUE(RefusesToStart(flags, "exists with another layout"));
  kept().Start({declare(2)});
  EXPECT_EQ(Find(4), "mine");
}

TEST(KeeperFlagTest, ItNamesARunningKeeper) {
  const TemporaryFolder folder;
  EXPECT_TRUE(RefusesToStart({"--keeper=" + folder / "none"}, "must be unix:PATH"));
  EXPECT_TRUE(RefusesToStart({"--keeper=unix:" + folder / "none", "--memory_wait=0"},
                             "needs an `attnprep-keeper"));
}

}  // namespace
}  // namespace attnprep::test
