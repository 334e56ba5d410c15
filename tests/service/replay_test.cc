// The replay format, and the parser under it.
#include "cli/replay/replayer.h"
#include "tests/service/fixture.h"

namespace attnprep::test {
namespace {

using cli::Array;
using cli::Safetensors;

template <typename T>
Array ArrayOf(v1::DataType dtype, std::vector<int64_t> shape, const std::vector<T>& values) {
  return {dtype, std::move(shape), InlineTensor(dtype, values).data()};
}

Array Int32s(std::vector<int64_t> shape, const std::vector<int32_t>& values) {
  return ArrayOf(v1::DATA_TYPE_INT32, std::move(shape), values);
}

Array Int64s(const std::vector<int64_t>& values) {
  return ArrayOf(v1::DATA_TYPE_INT64, {std::ssize(values)}, values);
}

std::string File(std::string_view header, std::string_view body) {
  const uint64_t size = header.size();
  return absl::StrCat(std::string_view(reinterpret_cast<const char*>(&size), 8), header, body);
}

TEST(SafetensorsTest, ReadsAWorkedExampleAndWhatItWrote) {
  const std::string file = File(R"({"__metadata__": {"op": "x"}, "want.y": 1,
      "a": {"dtype": "BF16", "shape": [1, 2], "data_offsets": [1, 5]}})",
                                "-abcd");
  const Safetensors first = Must(cli::ParseSafetensors(file, "want."));
  for (const auto& read : {first, Must(cli::ParseSafetensors(cli::SerializeSafetensors(first)))}) {
    EXPECT_EQ(read.metadata.at("op"), "x");
    EXPECT_EQ(read.tensors.at("a").dtype, v1::DATA_TYPE_BFLOAT16);
    EXPECT_THAT(read.tensors.at("a").shape, testing::ElementsAre(1, 2));
    EXPECT_EQ(read.tensors.at("a").data, "abcd");
  }
}

TEST(SafetensorsTest, NamesWhatIsWrong) {
  const auto parse = [](std::string_view dtype, std::string_view shape, std::string_view offsets) {
    return cli::ParseSafetensors(
        File(absl::StrFormat(R"({"a": {"dtype": %s, "shape": %s, "data_offsets": %s}})", dtype,
                             shape, offsets),
             "abcd"));
  };
  EXPECT_FAILS(cli::ParseSafetensors(""), kInvalidArgument, "not a safetensors file");
  EXPECT_FAILS(cli::ParseSafetensors("some text of another kind"), kInvalidArgument, "8 bytes");
  EXPECT_FAILS(cli::ParseSafetensors(File(std::string(100000, '['), "")), kInvalidArgument, "JSON");
  EXPECT_FAILS(cli::ParseSafetensors(File(R"({"__metadata__": {"eps": 1}})", "")), kInvalidArgument,
               "eps");
  EXPECT_FAILS(parse("\"F64\"", "[1]", "[0, 8]"), kInvalidArgument, "\"a\"", "F64");
  EXPECT_FAILS(parse("3", "[1]", "[0, 1]"), kInvalidArgument, "dtype");
  EXPECT_FAILS(parse("\"U8\"", "[-1]", "[0, 1]"), kInvalidArgument, "shape");
  EXPECT_FAILS(parse("\"U8\"", "[4294967296, 4294967296]", "[0, 0]"), kInvalidArgument, "shape");
  EXPECT_FAILS(parse("\"U8\"", "[2]", "[3, 1]"), kInvalidArgument, "data_offsets");
  EXPECT_FAILS(parse("\"U8\"", "[2]", "[3, 5]"), kInvalidArgument, "cut short");
}

class ReplayTest : public ServiceTest {};
ON_BOTH_DEVICES(ReplayTest);

TEST_P(ReplayTest, AnyOperationGoesByItsFieldNames) {
  const auto client = Connect();
  Safetensors file = {
      {{"op", "window_indices"}, {"window", "3"}, {"page_rows", "2"}, {"pages", "9"}},
      {{"positions", Int64s({2})},
       {"token_to_request", Int32s({1}, {0})},
       {"block_table", Int32s({1, 2}, {8, 3})}}};
  EXPECT_EQ(Must(cli::ReplayCall(*client, file)).tensors.at("slots_out").data,
            Int32s({3}, {16, 17, 6}).data);

  const auto with = [&](const std::string& setting, const std::string& value) {
    Safetensors changed = file;
    changed.metadata[setting] = value;
    return cli::ReplayCall(*client, changed);
  };
  EXPECT_FAILS(with("op", "nothing"), kInvalidArgument, "\"nothing\"", "window_indices");
  EXPECT_FAILS(with("window", "-3"), kInvalidArgument, "window is \"-3\"");
  EXPECT_FAILS(with("layout", "kv"), kInvalidArgument, "layout", "kv584");
  file.tensors["dump_pages"] = Int32s({1}, {-1});
  EXPECT_FAILS(cli::ReplayCall(*client, file), kInvalidArgument, "dump_pages[0] is -1");
  file.tensors["position"] = Int64s({2});
  EXPECT_FAILS(cli::ReplayCall(*client, file), kInvalidArgument, "\"position\"");
  EXPECT_THAT(Must(client->ListCaches()), testing::IsEmpty());
}

TEST_P(ReplayTest, ASmallFileCannotAskForAHugeOutput) {
  const auto client = Connect();
  Safetensors file = {{{"op", "gather"}, {"out_rows", "8000000"}},
                      {{"block_table", Int32s({1, 1}, {0})}, {"seq_lens", Int32s({1}, {1})}}};
  EXPECT_FAILS(cli::ReplayCall(*client, file), kResourceExhausted, "out_rows", "8192000000");
  file.metadata = {{"op", "gather"}, {"out_rows", "1"}, {"page_stride", "37440000"}};
  file.tensors["dump_pages"] = Int32s({100}, std::vector<int32_t>(100));
  EXPECT_FAILS(cli::ReplayCall(*client, file), kResourceExhausted, "dump_pages");
}

TEST_P(ReplayTest, ReachesAPagePastTwoGiB) {
  const std::string row(512, 'r');
  const Safetensors file = {
      {{"op", "move_rows"}, {"layout", "fp8"}, {"page_rows", "1"}, {"pages", "5000000"}},
      {{"cache", {v1::DATA_TYPE_UINT8, {1, 512}, row}},
       {"sources", Int64s({0})},
       {"destinations", Int64s({4999999})},
       {"dump_pages", Int64s({4999998, 4999999})}}};
  EXPECT_EQ(Must(cli::ReplayCall(*Connect(), file)).tensors.at("cache").data,
            std::string(512, '\0') + row);
}

}  // namespace
}  // namespace attnprep::test
