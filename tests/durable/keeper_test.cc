#include <fcntl.h>
#include <sys/stat.h>

#include <fstream>

#include "tests/operate/operate_test.h"
#include "tests/service/kept_service.h"

namespace attnprep::test {
namespace {

class KeeperTest : public testing::Test {
 protected:
  Descriptor Connect() const { return Must(ConnectPacketSocket(kept_.keeper_path())); }
  static std::string Ask(const Descriptor& keeper, std::string_view text, int descriptor = -1) {
    return Must(ExchangePackets(keeper.get(), text, descriptor)).text;
  }

  KeptService kept_{ServiceBinary(), "cpu"};
};

TEST_F(KeeperTest, ItHoldsADescriptorUntilAnOwnerDropsIt) {
  int ends[2];
  ASSERT_EQ(pipe2(ends, O_NONBLOCK | O_CLOEXEC), 0);
  const Descriptor reader(ends[0]);
  char byte = 0;
  {
    const Descriptor writer(ends[1]), owner = Connect(), other = Connect();
    EXPECT_EQ(Ask(owner, "put a", writer.get()), "no");
    EXPECT_EQ(Ask(owner, "claim"), "ok ");
    EXPECT_EQ(Ask(owner, "put a"), "no");
    EXPECT_EQ(Ask(owner, "put a", writer.get()), "ok a");
    for (const char* request : {"claim", "drop a", "get b", "next a", "nonsense"}) {
      EXPECT_EQ(Ask(other, request), "no") << request;
    }
  }
  const Descriptor next = Connect();
  ASSERT_TRUE(Eventually([&] { return Ask(next, "claim") == "ok "; }));
  ASSERT_EQ(write(Must(ExchangePackets(next.get(), "get a")).descriptor.get(), "x", 1), 1);
  EXPECT_EQ(read(reader.get(), &byte, 1), 1);
  EXPECT_EQ(read(reader.get(), &byte, 1), -1);
  EXPECT_EQ(Ask(next, "drop a"), "ok a");
  EXPECT_EQ(read(reader.get(), &byte, 1), 0);
}

TEST_F(KeeperTest, SilentPeersKeepNobodyOutAndDoNotUnseatTheOwner) {
  const Descriptor owner = Connect();
  ASSERT_EQ(Ask(owner, "claim"), "ok ");
  std::vector<Descriptor> silent(100);
  for (Descriptor& peer : silent) peer = Connect();
  EXPECT_EQ(Ask(Connect(), "claim"), "no");
  EXPECT_EQ(Ask(owner, "drop a"), "ok a");
}

TEST_F(KeeperTest, ItsSocketIsItsOwnAndItLoadsNeitherCudaNorGrpc) {
  struct stat file{};
  ASSERT_EQ(stat(kept_.keeper_path().c_str(), &file), 0);
  EXPECT_EQ(file.st_mode & 0777, 0600);
  const std::string process = absl::StrCat("/proc/", kept_.keeper().pid());
  const Ended second = RunProgram({std::filesystem::read_symlink(process + "/exe"),
                                   kept_.keeper_address(), "--until_stdin_closes"});
  EXPECT_EQ(second.exit_code, 1);
  EXPECT_THAT(second.output, testing::HasSubstr("another process"));
  std::ifstream maps(process + "/maps");
  EXPECT_THAT(std::string(std::istreambuf_iterator<char>(maps), {}),
              testing::Not(testing::ContainsRegex("libcuda|libgrpc")));
}

}  // namespace
}  // namespace attnprep::test
